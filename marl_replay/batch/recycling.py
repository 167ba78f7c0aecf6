"""Large arrays whose memory is used again, once nothing refers to it.

The allocator gives tens of megabytes back to the system when a batch is dropped, and the page faults of the next
batch then take longer than filling it.
"""

import math
import weakref

import numpy as np
from numpy.typing import DTypeLike

_LEAST_NBYTES = 1 << 18
_MOST_SPARE_NBYTES = 1 << 27
_spare: dict[int, np.ndarray] = {}
"""By their `id`, oldest first. Threads share it without a lock, since only one can `pop` an entry."""


class _Loan:
    """The base of an array and of all its views, so it lasts as long as any of them."""

    def __init__(self, memory: np.ndarray) -> None:
        self.__array_interface__ = memory.__array_interface__
        weakref.finalize(self, _keep, memory).atexit = False


def recycled_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """As `np.empty`."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if not _LEAST_NBYTES <= nbytes <= _MOST_SPARE_NBYTES // 2:
        return np.empty(shape, dtype)
    memory = _memory_of_size(1 << (nbytes - 1).bit_length())  # The pages beyond `nbytes` are not touched.
    return np.ndarray(shape, dtype, np.asarray(_Loan(memory)))


def _memory_of_size(nbytes: int) -> np.ndarray:
    for key, memory in reversed(_spare.copy().items()):
        if len(memory) == nbytes and _spare.pop(key, None) is not None:
            return memory
    return np.empty(nbytes, np.uint8)


def _keep(memory: np.ndarray) -> None:
    """The oldest make room for it."""
    _spare[id(memory)] = memory
    nbytes = 0
    for key, spare in reversed(_spare.copy().items()):
        nbytes += len(spare)
        if nbytes > _MOST_SPARE_NBYTES:
            _spare.pop(key, None)
