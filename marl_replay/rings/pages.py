"""Arrays of zeros that take memory only where they are written."""

import contextlib
import math
import mmap
import sys

import numpy as np

from marl_replay.common import size_in_words

_HUGE_PAGE = 2 << 20
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def sparse_zeros(shape: tuple[int, ...], dtype: np.dtype | type) -> np.ndarray:
    """In small pages, for an array that may stay nearly empty."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if nbytes < mmap.PAGESIZE or sys.platform == "win32":
        return np.zeros(shape, dtype)
    try:
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    except (OSError, OverflowError):
        raise MemoryError(f"the system has refused an array of {size_in_words(nbytes)}") from None
    array = np.ndarray(shape, dtype, pages)
    _advise(array, "MADV_NOHUGEPAGE")
    return array


def zeros(shape: tuple[int, ...], dtype: np.dtype | type, streams: int = 1) -> np.ndarray:
    """For an array that fills in order, from `streams` places."""
    array = sparse_zeros(shape, dtype)
    if min(array.nbytes, streams * _HUGE_PAGE) <= max(256 << 20, array.nbytes // 4):
        use_huge_pages(array)
    return array


def use_huge_pages(array: np.ndarray) -> None:
    """They make random reads faster, but the first write to one takes all of it."""
    _advise(array, "MADV_HUGEPAGE")


def give_back_pages(array: np.ndarray) -> None:
    """Of an array from here whose values are no longer needed."""
    _advise(array, "MADV_DONTNEED")


def _advise(array: np.ndarray, advice: str) -> None:
    if isinstance(array.base, mmap.mmap) and hasattr(mmap, advice):
        with contextlib.suppress(OSError):  # The system has no huge pages.
            array.base.madvise(getattr(mmap, advice))
