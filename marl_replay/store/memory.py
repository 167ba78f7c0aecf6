"""Where a store's arrays live when they are not in files."""

import math
import mmap
import sys
import threading
import warnings
from typing import Any

import numpy as np
import psutil

from marl_replay._util import size_in_words

_HUGE_PAGE = 2 << 20
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def zeros(shape: tuple[int, ...], dtype: Any, streams: int = 1) -> np.ndarray:
    """Zeros that take memory only once written, from `streams` places that each fill in order."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if nbytes < mmap.PAGESIZE or sys.platform == "win32":
        return np.zeros(shape, dtype)
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    # Huge pages make random reads faster, but the first write to each stream takes a whole one.
    if hasattr(mmap, "MADV_HUGEPAGE") and min(nbytes, streams * _HUGE_PAGE) <= max(256 << 20, nbytes // 4):
        try:  # noqa: SIM105
            pages.madvise(mmap.MADV_HUGEPAGE)
        except OSError:  # The system has none.
            pass
    return np.ndarray(shape, dtype, pages)


class Memory:
    """Gives a store its arrays and its lock. Subclasses keep the arrays in files."""

    durable = False
    refusal: str | None = None
    """Why this store cannot be written, if it cannot."""

    def __init__(self) -> None:
        self.thread_lock = threading.RLock()
        self.lock: Any = self.thread_lock

    def announce(self, nbytes: int) -> None:
        """Hear how large the store will grow, once its arrays are reserved."""
        machine = psutil.virtual_memory().total
        if nbytes > machine:
            warnings.warn(
                f"When full, this store takes {size_in_words(nbytes)}, but the machine has "
                f"{size_in_words(machine)} of memory. Lower the capacity, or pass path= or compress=True.",
                stacklevel=4,
            )

    def too_large(self, nbytes: int, error: Exception) -> Exception:
        return MemoryError(f"A store of {size_in_words(nbytes)} cannot be reserved ({error}). Lower the capacity.")

    def array(self, name: str, shape: tuple[int, ...], dtype: np.dtype, streams: int = 1) -> np.ndarray:
        return zeros(shape, dtype, streams)

    def describe(self, layout: Any) -> None:
        """Hear that the arrays now follow this layout."""

    def forked(self) -> None:
        """Hear that this is a new child process."""

    def close(self) -> None:
        """Let go of any files."""


class Quiet(Memory):
    """For a store that will not fill the machine's memory, and so need not warn of its size."""

    def announce(self, nbytes: int) -> None:
        pass
