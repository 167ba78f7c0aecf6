"""A lock between processes."""

import os
import sys
import weakref
from pathlib import Path

if sys.platform != "win32":
    import fcntl


class FileLock:
    """An exclusive lock on a file or a directory. The system frees it when the process ends, however it ends.

    Two `FileLock`s on one path exclude each other, also within a process. A forked child does not inherit the
    lock. A missing file is made. On Windows nothing is locked.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        _LOCKS.add(self)

    def acquire(self, *, wait: bool = True) -> None:
        """Without `wait`, raises `BlockingIOError` if another holds the lock."""
        if sys.platform == "win32":
            return
        if self._descriptor is None:
            self._descriptor = os.open(
                self._path, os.O_RDONLY if self._path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666
            )
        fcntl.flock(self._descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))

    def release(self) -> None:
        if self._descriptor is not None:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        """Close the file. The next `acquire` opens it again."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def __del__(self) -> None:
        self.close()


_LOCKS: weakref.WeakSet[FileLock] = weakref.WeakSet()


def _close_in_child() -> None:
    """A child's copy of a descriptor would share the parent's lock, and keep it after the parent's death."""
    for lock in _LOCKS:
        lock.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
