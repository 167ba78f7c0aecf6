"""Reading all held steps of an agent, a few at a time, while writers go on."""

from collections.abc import Iterator

import numpy as np

from marl_replay.rings import Reader, rows_between
from marl_replay.schema import Tree, map_tree


def held_steps(reader: Reader, agent: int, kind: str, size: int) -> Iterator[Tree]:
    """One kind of field, or "reward", of at least 1 and at most `size` steps at a time.

    They are the steps as of the reader's last `refresh`, less those that are overwritten or cleared before their turn.
    What the store keeps on a device stays there.
    """
    for lane, cursor in enumerate(reader.cursors[:, agent].copy()):
        newest = int(cursor["head"]) - 1
        start = int(max(cursor["tail"], cursor["floor"]))
        while start < newest:
            rows = rows_between(agent, lane, start, min(start + size, newest))
            headers = reader.headers(rows)
            steps = np.flatnonzero(headers["is_step"])
            values = (
                headers["reward"][steps] if kind == "reward" else reader.read_in_place(kind, agent, rows.take(steps))
            )
            oldest = int(reader.oldest_intact(lane)[agent])
            lost = int(steps.searchsorted(oldest - start))
            if lost < len(steps):
                yield map_tree(lambda array, lost=lost: array[lost:], values)
            start = max(start + size, oldest)
