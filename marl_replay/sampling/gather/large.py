"""Copying large values, such as pixels, from the addresses that `gather` has listed.

One stream of reads gets only a part of the memory's speed, so several cells are copied in step, a piece of
each in turn. A field and its `next_` twin go together, one frame apart: what they share is then read once.
"""

from typing import Annotated

import numpy as np

from marl_replay.kernels import (
    ArrayOf,
    Bound,
    Bytes,
    Parts,
    Record,
    Records,
    address_of,
    helper,
    load_i64,
    long_kernel,
    memcpy,
    on_stack,
    prefetch,
)

LARGE_COPY = np.dtype(
    [
        ("agents", np.int64),
        ("frames", np.int64),
        ("nbytes", np.int64),  # Of one frame.
        # Offsets in the block, for the field and for its twin. They are -1 if it has no twin.
        ("addresses", np.int64, (2,)),
        ("target", np.int64, (2,)),
    ],
    align=True,
)


class LargeCopies(Bound):
    jobs: Annotated[np.ndarray, ArrayOf(LARGE_COPY)]
    cells: int  # For each agent.


_CELLS_IN_STEP = 4  # More gain a little at most sizes, but crowd one set of the cache at powers of two.
_PIECE = 128
_PREFETCH_AHEAD = 1536

_MOVE = np.dtype([("source", np.int64), ("target", np.int64), ("next_source", np.int64)], align=True)
_moves = on_stack(_MOVE, 2 * _CELLS_IN_STEP)


@helper
def _copy_in_step(moves: Records, count: int, nbytes: int) -> None:
    """A value is longer than a piece, and its last piece overlaps the one before."""
    for piece in range(0, nbytes, _PIECE):
        offset = min(piece, nbytes - _PIECE)
        ahead = piece + min(_PREFETCH_AHEAD, nbytes)
        coming = moves.source if ahead < nbytes else moves.next_source
        ahead -= 0 if ahead < nbytes else nbytes
        for i in range(count):
            prefetch(coming[i] + ahead)
            prefetch(coming[i] + ahead + 64)
            memcpy(moves[i].target + offset, moves[i].source + offset, _PIECE)


@helper
def _copy_cells(job: Record, start: int, stop: int, out: int, moves: Records) -> None:
    for first in range(start, stop, _CELLS_IN_STEP):
        for turn in range(job.frames + 1):
            count = 0
            for cell in range(first, min(first + _CELLS_IN_STEP, stop)):
                for twin in range(2):
                    frame = turn - twin
                    if job.addresses[twin] < 0 or not 0 <= frame < job.frames:
                        continue
                    value = cell * job.frames + frame
                    next_cell = min(cell + _CELLS_IN_STEP, stop - 1)
                    later = value + 1 if frame + 1 < job.frames else next_cell * job.frames
                    moves[count].source = load_i64(out + job.addresses[twin] + 8 * value)
                    moves[count].next_source = load_i64(out + job.addresses[twin] + 8 * later)
                    moves[count].target = out + job.target[twin] + value * job.nbytes
                    count += 1
            _copy_in_step(moves, count, job.nbytes)


@long_kernel
def copy_large(copies: LargeCopies, first_cell: int, cells: int, block: Bytes, outputs: Parts) -> None:
    """For so many of each agent's cells."""
    moves = _moves()
    for job in copies.jobs:
        for position in range(job.agents):
            start = position * copies.cells + first_cell
            _copy_cells(job, start, start + cells, address_of(block), moves)
