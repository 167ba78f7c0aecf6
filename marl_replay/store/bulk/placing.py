"""Which write and which lane each life of a bulk copy gets."""

from typing import NamedTuple

import numpy as np

from marl_replay.kernels import Integers, kernel
from marl_replay.rings import Lives


class Placement(NamedTuple):
    lives: Lives
    """By agent, then in order. `start` is counted from the very first write."""
    begins: np.ndarray
    """Each episode's first write, and at the end the number of all writes."""
    lanes: np.ndarray
    """Each episode's."""
    most_rows: int
    """That any one ring gets."""


def place(lives: Lives, agents: int, turn_based: bool, free_lanes: np.ndarray, rows_written: np.ndarray) -> Placement:
    """Give each episode the lane that has the fewest rows by then.

    Args:
        lives: at least one, in the order of their episodes. Each agent's are in order among themselves.
        rows_written: for each of `free_lanes`, over all agents.
    """
    is_first = np.diff(lives["episode"], prepend=-1) != 0
    firsts = np.flatnonzero(is_first)
    episode = is_first.cumsum() - 1
    rows = lives["steps"] + 1
    earliest = np.minimum.reduceat(lives["start"], firsts)
    writes = np.maximum.reduceat(lives["start"] + rows, firsts) - earliest
    begins = np.concatenate([[0], writes.cumsum()])

    chosen = np.empty(len(firsts), np.int64)
    _choose.run(np.add.reduceat(rows, firsts) if turn_based else writes * agents, rows_written.copy(), chosen)
    if turn_based:
        rows_by_ring = np.bincount(chosen[episode] * agents + lives["agent"], rows)
    else:
        rows_by_ring = np.bincount(chosen, writes)

    order = np.argsort(lives["agent"], kind="stable")
    placed = lives.take(order)
    placed["start"] += (begins[:-1] - earliest)[episode[order]]
    return Placement(placed, begins, free_lanes[chosen], int(rows_by_ring.max()))


@kernel
def _choose(rows: Integers, rows_written: Integers, chosen: Integers) -> None:
    for episode in range(len(rows)):
        best = 0
        for lane in range(len(rows_written)):
            if rows_written[lane] < rows_written[best]:
                best = lane
        rows_written[best] += rows[episode]
        chosen[episode] = best
