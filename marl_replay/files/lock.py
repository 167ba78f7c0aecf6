"""A lock between processes."""

import os
import sys
import weakref
from pathlib import Path

if sys.platform != "win32":
    import fcntl


class FileLock:
    """A lock on a file or a directory. The system frees it when the process ends, however it ends.

    Two `FileLock`s on one path exclude each other, also within a process. A forked child does not inherit the
    lock. With `create`, a missing file is made, and a link is not followed. On Windows nothing is locked.
    """

    def __init__(self, path: Path, *, create: bool = False) -> None:
        self._path = path
        self._create = create
        self._descriptor: int | None = None
        _LOCKS.add(self)

    def acquire(self, *, wait: bool = True, shared: bool = False) -> None:
        """Without `wait`, raises `BlockingIOError` if another holds the lock. `shared` locks tolerate each other."""
        if sys.platform == "win32":
            return
        if self._descriptor is None:
            flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW if self._create else os.O_RDONLY | os.O_NONBLOCK
            self._descriptor = os.open(self._path, flags, 0o666)
        fcntl.flock(self._descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))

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
