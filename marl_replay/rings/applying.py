"""Storing pending writes that were filled elsewhere, such as in a collector on another machine."""

from typing import Annotated

import numpy as np

from marl_replay.kernels import ArrayOf, address_of, helper, kernel, memcpy, signed
from marl_replay.rings.commit import commit, explain
from marl_replay.rings.pending import PendingArrays
from marl_replay.rings.rings import Rings
from marl_replay.rings.rows import RingArrays
from marl_replay.rings.writer import ThreadWriter

_commit = helper(commit.function)


def apply_writes(rings: Rings, writer: ThreadWriter, writes: np.ndarray) -> None:
    """Commit them in order, or raise at the first bad one. They are of the writer's dtype. Keep their lanes."""
    pending = writer.pending
    by_write = writes.view(np.uint8).reshape(len(writes), pending.writes.itemsize)
    if not rings.storages.are_used:
        fault = _apply.run(rings.arrays, pending.arrays, by_write)
        if fault:
            raise explain(pending, fault)
        return
    for write in by_write:  # Python has to see each write.
        pending.writes[:1].view(np.uint8)[:] = write
        rings.commit(writer)


@kernel
def _apply(rings: RingArrays, pending: PendingArrays, writes: Annotated[np.ndarray, ArrayOf(np.uint8, 2)]) -> int:
    for number in range(len(writes)):
        memcpy(pending.address, address_of(writes[number]), pending.nbytes)
        fault = _commit(rings, pending, signed(1))
        if fault:
            return fault
    return 0
