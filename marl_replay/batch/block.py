"""Several arrays in one block of memory, which is one allocation and reaches a device in one transfer."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from marl_replay.common import cached_property

_ALIGNMENT = 64


class BlockLayout:
    """Shapes, dtypes and offsets of the arrays of a block. Even an empty array has an address of its own."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], dtypes: Sequence[np.dtype]) -> None:
        self.shapes = shapes
        self.dtypes = dtypes
        self.array_nbytes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
        self.piece_nbytes = [max(nbytes + -nbytes % _ALIGNMENT, _ALIGNMENT) for nbytes in self.array_nbytes]
        *self.offsets, self.nbytes = itertools.accumulate(self.piece_nbytes, initial=0)

    @cached_property
    def strides(self) -> list[tuple[int, ...]]:
        """Each array's, in elements."""
        return [tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))) for shape in self.shapes]

    @cached_property
    def _record(self) -> np.dtype | None:
        """The whole block as one record, where NumPy can express that. Its `item()` makes all views in one call."""
        if self.nbytes >= 2**31 or not all(self.shapes):
            return None
        formats = list(zip(self.dtypes, self.shapes, strict=True))
        names = [f"f{number}" for number in range(len(formats))]
        return np.dtype({"names": names, "formats": formats, "offsets": self.offsets})

    def cut(self, block: np.ndarray) -> Sequence[np.ndarray]:
        """The arrays, as views of the bytes `block`."""
        if self._record is not None:
            return np.ndarray((), self._record, block).item()
        pieces = zip(self.shapes, self.dtypes, self.offsets, strict=True)
        return [np.ndarray(shape, dtype, block, offset) for shape, dtype, offset in pieces]


@functools.lru_cache(maxsize=256)
def block_layout(shapes: tuple[tuple[int, ...], ...], dtypes: tuple[np.dtype, ...]) -> BlockLayout:
    """For callers that keep no layout of their own."""
    return BlockLayout(shapes, dtypes)
