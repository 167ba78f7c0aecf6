"""The interface through which a sampler chooses steps, whatever chooses them."""

import abc
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeAlias, TypeVar

import numpy as np

from marl_replay.sampling.drawable import DrawableSteps
from marl_replay.sampling.picks import Picks
from marl_replay.sampling.randomness import RandomStream
from marl_replay.schema import to_numpy

Fetched = TypeVar("Fetched")
Fetch: TypeAlias = Callable[[Picks, np.ndarray | None], Fetched]
"""Gathers picks, and gives them these weights, `[pools, n]`, if any."""

NO_PRIORITIES = "This sampler has no priorities: build it with priority=mr.Priority()."
FOREIGN_INDEX = (
    "index holds a value that is not from this sampler's batches, or the -1 of a rollout's padding. "
    "No priority was changed."
)
BAD_ERRORS = "errors holds a NaN, or an infinite or overflowing value. No priority was changed."


class Selection(abc.ABC):
    """Chooses steps for all pools of one sampler. Any thread may call it, and it takes the locks that it needs."""

    learns = False
    """Whether it has a use for `update`."""

    def __init__(self, drawable: DrawableSteps, random: RandomStream) -> None:
        self.drawable = drawable
        self.random = random

    @property
    def lock(self) -> AbstractContextManager[object]:
        """While it is held, no draw or update runs. Take it before the store's lock, never after."""
        return self.drawable.rings.lock

    def has_steps(self) -> bool:
        """Whether every pool has a drawable step just now."""
        drawable = self.drawable
        with drawable.rings.lock:
            drawable.refresh()
            return drawable.least > 0

    @abc.abstractmethod
    def draw(self, batch_size: int, fetch: Fetch[Fetched]) -> Fetched:
        """Pick `batch_size` steps in each pool, and `fetch` them under the store's lock, with `drawable` fresh.

        Raises:
            NotEnoughData: a pool has nothing to draw.
        """

    def update(self, index: np.ndarray, errors: np.ndarray) -> None:
        """Learn from the errors of some steps, as `checked_update` gives them."""
        raise ValueError(NO_PRIORITIES)

    def check_update(self, index: np.ndarray, errors: np.ndarray) -> None:
        """Refuse what `update` would, and change nothing."""
        if (self.drawable.pool_of(index) < 0).any():
            raise ValueError(FOREIGN_INDEX)
        self.check_errors(errors)

    def check_errors(self, errors: np.ndarray) -> None:
        if not np.isfinite(errors).all():
            raise ValueError(BAD_ERRORS)

    def state(self) -> dict[str, Any]:
        """Its entries in the sampler's `state_dict`."""
        return {}

    def load_state(self, state: dict[str, Any]) -> None:
        """Take its entries from a sampler's `state_dict`, or raise and change nothing."""
        if "selector" in state:
            raise ValueError("it is of a sampler with a selector")


def checked_update(index: Any, errors: Any) -> tuple[np.ndarray, np.ndarray]:
    """The arguments of `update_priorities` as new flat arrays, int64 and float64."""
    index = to_numpy(index)
    errors = to_numpy(errors)
    if index.shape != errors.shape:
        raise ValueError(f"errors has shape {errors.shape}, but index has {index.shape}. No priority was changed.")
    if index.size and (index.dtype.kind not in "iu" or errors.dtype.kind not in "biuf"):
        raise ValueError(f"index must hold integers and errors numbers, not {index.dtype} and {errors.dtype}.")
    return index.astype(np.int64, order="C").ravel(), errors.astype(np.float64, order="C").ravel()
