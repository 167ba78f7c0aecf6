"""Copying large values, such as pixels, from the addresses that `gather` has listed.

One stream of reads gets only a part of the memory's speed, so several cells are copied in step, a piece of
each in turn. A field and its `next_` twin go together, one frame apart: what they share is then read once.
"""

import math

import numpy as np

from marl_replay._native import helper, load_i64, long_kernel, memcpy, on_stack, prefetch
from marl_replay.sampling.form import Sheet

# A job: CELLS times FRAMES values of SIZE bytes. Then the block's offsets of their ADDRESSES and of their TARGET,
# each for the field and for its twin, or -1 if it has none.
_CELLS, _FRAMES, _SIZE, _ADDRESSES, _TARGET = 0, 1, 2, 3, 5

# More cells together gain a little at most sizes, but crowd one set of the cache at powers of two.
_TOGETHER, _PIECE, _AHEAD = 4, 128, 1536

# moves[m]: from where, to where, and the source that comes after it.
_FROM, _TO, _THEN = range(3)
_moves = on_stack(2 * _TOGETHER, 3)


def job(sheet: Sheet, field: tuple[int, int], twin: tuple[int, int] | None = None) -> list[int]:
    """`field` and `twin` are two outputs each: the one with the addresses, and the one to fill."""
    addresses, values = (sheet.form.outputs[number] for number in field)
    time = len(addresses.shape)
    cells, size = sheet.shapes[field[0]][: -time or None], math.prod(values.shape[time:]) * values.dtype.itemsize
    offsets = [sheet.offsets[side[which]] if side else -1 for which in range(2) for side in (field, twin)]
    return [math.prod(cells), math.prod(addresses.shape), size, *offsets]


@helper
def _in_step(moves: np.ndarray, count: int, size: int) -> None:
    """A value is longer than a piece, and its last piece overlaps the one before."""
    for piece in range(0, size, _PIECE):
        at, ahead = min(piece, size - _PIECE), piece + min(_AHEAD, size)
        column, ahead = (_FROM, ahead) if ahead < size else (_THEN, ahead - size)
        for move in range(count):
            prefetch(moves[move, column] + ahead)
            prefetch(moves[move, column] + ahead + 64)
            memcpy(moves[move, _TO] + at, moves[move, _FROM] + at, _PIECE)


@long_kernel
def copy_large(jobs: np.ndarray, block_out: np.ndarray) -> None:
    out, moves = int(np.int64(block_out.ctypes.data)), _moves()
    for work in jobs:
        cells, frames, size = work[_CELLS], work[_FRAMES], work[_SIZE]
        for first in range(0, cells, _TOGETHER):
            for turn in range(frames + 1):
                count = 0
                for cell in range(first, min(first + _TOGETHER, cells)):
                    for side in range(2):
                        addresses, frame = work[_ADDRESSES + side], turn - side
                        if addresses < 0 or not 0 <= frame < frames:
                            continue
                        value = cell * frames + frame
                        later = value + 1 if frame + 1 < frames else min(cell + _TOGETHER, cells - 1) * frames
                        moves[count, _FROM] = load_i64(out + addresses + 8 * value)
                        moves[count, _THEN] = load_i64(out + addresses + 8 * later)
                        moves[count, _TO] = out + work[_TARGET + side] + value * size
                        count += 1
                _in_step(moves, count, size)
