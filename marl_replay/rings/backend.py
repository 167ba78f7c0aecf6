"""Where a store's arrays live, and the lock that its users take turns on."""

import contextlib
import os
import threading
import time
import warnings
import weakref
from typing import Any

import numpy as np

from marl_replay.common import held_here, limit_exceeded_by, size_in_words
from marl_replay.rings.pages import zeros
from marl_replay.schema import Schema

_FORK_WAITS_SECONDS = 1.0


class Backend:
    """Keeps a store's arrays in this process's memory. Subclasses keep them in files.

    Attributes:
        lock: hold it while reading or changing the store. A thread may take it again.
        is_locked_here: tells whether this thread holds the lock.
        durable: whether the arrays outlive the process, so that each commit needs a journal.
        refusal: why the store cannot be written, if it cannot.
    """

    durable = False
    refusal: str | None = None

    def __init__(self, *, warns_of_size: bool = True) -> None:
        self.thread_lock: Any = threading.RLock()
        self.is_locked_here = held_here(self.thread_lock)
        self.lock: contextlib.AbstractContextManager[object] = self.thread_lock
        self._warns_of_size = warns_of_size
        _BACKENDS[id(self)] = self

    def array(self, name: str, shape: tuple[int, ...], dtype: np.dtype, streams: int = 1) -> np.ndarray:
        """The store's array of this name. A new one is all zeros."""
        return zeros(shape, dtype, streams)

    def check_size(self, nbytes: int) -> None:
        """Called once the arrays are reserved, with their size when full."""
        if self._warns_of_size and (limit := limit_exceeded_by(nbytes)) is not None:
            warnings.warn(
                f"When full, this store takes {size_in_words(nbytes)}, but the machine or its container has "
                f"{size_in_words(limit)} of memory. Lower the capacity, or pass path= or compress=True.",
                stacklevel=4,
            )

    def too_large(self, nbytes: int, error: Exception) -> Exception:
        """The error for arrays that could not be reserved."""
        return MemoryError(f"A store of {size_in_words(nbytes)} cannot be reserved ({error}). Lower the capacity.")

    def schema_changed(self, schema: Schema) -> None:
        """Called when the arrays of a schema have all been made."""

    def forked(self) -> None:
        """Called in a new child process, where the thread that held the lock may be gone."""
        if not self.is_locked_here():
            self.thread_lock._at_fork_reinit()  # noqa: SLF001  The standard library's own way.

    def flush(self) -> None:
        """Wait until any files are on the disk."""

    def close(self) -> None:
        """Let go of any files."""


# A child always inherits whole rows, since a commit keeps the GIL. A fork still waits for the stores' locks, so that it
# does not fall between the commits of one call. It waits only for a while: their holders may be waiting for the fork.
_BACKENDS: weakref.WeakValueDictionary[int, Backend] = weakref.WeakValueDictionary()
_FORKING = threading.local()


def _all_backends() -> list[Backend]:
    return [backend for reference in _BACKENDS.valuerefs() if (backend := reference()) is not None]


def _before_fork() -> None:
    deadline = time.monotonic() + _FORK_WAITS_SECONDS
    _FORKING.locked = []
    for backend in _all_backends():
        if backend.thread_lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
            _FORKING.locked.append(backend)


def _after_fork(in_child: bool) -> None:
    while _FORKING.locked:
        _FORKING.locked.pop().thread_lock.release()
    for backend in _all_backends() if in_child else ():
        backend.forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
    )
