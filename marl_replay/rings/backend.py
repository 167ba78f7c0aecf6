"""Where a store's arrays live, and the lock that its users take turns on."""

import contextlib
import math
import mmap
import os
import sys
import threading
import warnings
import weakref

import numpy as np
import psutil

from marl_replay.common import size_in_words
from marl_replay.schema import Schema

_HUGE_PAGE = 2 << 20
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def zeros(shape: tuple[int, ...], dtype: np.dtype | type, streams: int = 1) -> np.ndarray:
    """Zeros that take memory only once written, from `streams` places that each fill in order."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if nbytes < mmap.PAGESIZE or sys.platform == "win32":
        return np.zeros(shape, dtype)
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    # Huge pages make random reads faster, but the first write to each stream takes a whole one.
    if hasattr(mmap, "MADV_HUGEPAGE") and min(nbytes, streams * _HUGE_PAGE) <= max(256 << 20, nbytes // 4):
        with contextlib.suppress(OSError):  # The system has none.
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, pages)


class Backend:
    """Keeps a store's arrays in this process's memory. Subclasses keep them in files.

    Attributes:
        lock: hold it while reading or changing the store. A thread may take it again.
        durable: whether the arrays outlive the process, so that each commit needs a journal.
        refusal: why the store cannot be written, if it cannot.
    """

    durable = False
    refusal: str | None = None

    def __init__(self, *, warns_of_size: bool = True) -> None:
        self.thread_lock = threading.RLock()
        self.lock: contextlib.AbstractContextManager[object] = self.thread_lock
        self._warns_of_size = warns_of_size
        _BACKENDS.add(self)

    def array(self, name: str, shape: tuple[int, ...], dtype: np.dtype, streams: int = 1) -> np.ndarray:
        """The store's array of this name. A new one is all zeros."""
        return zeros(shape, dtype, streams)

    def check_size(self, nbytes: int) -> None:
        """Called once the arrays are reserved, with their size when full."""
        machine = psutil.virtual_memory().total
        if self._warns_of_size and nbytes > machine:
            warnings.warn(
                f"When full, this store takes {size_in_words(nbytes)}, but the machine has "
                f"{size_in_words(machine)} of memory. Lower the capacity, or pass path= or compress=True.",
                stacklevel=4,
            )

    def too_large(self, nbytes: int, error: Exception) -> Exception:
        """The error for arrays that could not be reserved."""
        return MemoryError(f"A store of {size_in_words(nbytes)} cannot be reserved ({error}). Lower the capacity.")

    def schema_changed(self, schema: Schema) -> None:
        """Called when the arrays of a schema have all been made."""

    def forked(self) -> None:
        """Called in a new child process."""

    def close(self) -> None:
        """Let go of any files."""


# A fork waits until no store is being changed, so that the child inherits whole rows and free locks.
_BACKENDS: weakref.WeakSet[Backend] = weakref.WeakSet()
_LOCKED: list[Backend] = []


def _before_fork() -> None:
    for backend in list(_BACKENDS):
        backend.thread_lock.acquire()
        _LOCKED.append(backend)


def _after_fork(in_child: bool) -> None:
    while _LOCKED:
        backend = _LOCKED.pop()
        backend.thread_lock.release()
        if in_child:
            backend.forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
    )
