"""Locks between threads that are safe under forks, signal handlers and callbacks."""

import inspect
import itertools
import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any

_FORK_WAITS_SECONDS = 1.0
_LOCKS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_FORKING = threading.local()


def new_lock() -> Any:
    """An `RLock` that is free in a forked child, unless the forking thread holds it.

    A fork waits for it, so that the child does not inherit half of a change. It waits only for a while: the holder
    may be waiting for the fork.
    """
    lock = threading.RLock()
    _LOCKS[id(lock)] = lock
    return lock


def _all_locks() -> list[Any]:
    return [lock for reference in _LOCKS.valuerefs() if (lock := reference()) is not None]


def _before_fork() -> None:
    deadline = time.monotonic() + _FORK_WAITS_SECONDS
    _FORKING.locked = []
    for lock in _all_locks():
        if lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
            _FORKING.locked.append(lock)


def _after_fork(in_child: bool) -> None:
    while _FORKING.locked:
        _FORKING.locked.pop().release()
    for lock in _all_locks() if in_child else ():
        if not held_here(lock)():
            lock._at_fork_reinit()  # noqa: SLF001  The standard library's own way.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
    )


def held_here(lock: Any) -> Callable[[], bool]:
    """A function that tells whether the calling thread holds this `RLock`."""
    return lock._is_owned  # noqa: SLF001  It has no public name, but `threading.Condition` relies on it too.


def is_within_another_call() -> bool:
    """Whether the user's code that called this package was itself called, or has interrupted a call, from there."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    modules = (str(frame.f_globals.get("__name__")) for frame in frames)
    are_ours = (module.startswith("marl_replay.") for module in modules if module != "contextlib")
    return any(itertools.dropwhile(bool, are_ours))
