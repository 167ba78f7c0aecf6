"""What signal handlers and callbacks need to know, since they run in the middle of another call."""

import inspect
import itertools
import traceback
from collections.abc import Callable
from typing import Any


def held_here(lock: Any) -> Callable[[], bool]:
    """A function that tells whether the calling thread holds this `RLock`."""
    return lock._is_owned  # noqa: SLF001  It has no public name, but `threading.Condition` relies on it too.


def is_within_another_call() -> bool:
    """Whether the user's code that called this package was itself called, or has interrupted a call, from there."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    are_ours = (str(frame.f_globals.get("__name__")).startswith("marl_replay.") for frame in frames)
    return any(itertools.dropwhile(bool, are_ours))
