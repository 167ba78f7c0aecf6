"""The interface through which a sampler chooses steps, whatever chooses them."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from marl_replay.rings import Reader
from marl_replay.sampling.drawable import DrawableSteps
from marl_replay.sampling.picks import Picks
from marl_replay.sampling.randomness import RandomStream
from marl_replay.schema import to_numpy

Fetched = TypeVar("Fetched")
Fetch: TypeAlias = Callable[[Picks, np.ndarray | None], Fetched]
"""Gathers picks, and gives them these weights, `[pools, n]`, if any."""

MOST_REPLACEMENTS = 12
NO_PRIORITIES = "This sampler has no priorities: build it with priority=mr.Priority()."
FOREIGN_INDEX = (
    "index holds a value that is not from this sampler's batches, or the -1 of a rollout's padding. "
    "No priority was changed."
)
BAD_ERRORS = "errors holds a NaN, or an infinite or overflowing value. No priority was changed."


class Selection(abc.ABC):
    """Chooses steps for all pools of one sampler. Any thread may call it, and `draw` makes its own attempt."""

    learns = False
    """Whether it has a use for `update`."""

    def __init__(self, drawable: DrawableSteps, random: RandomStream) -> None:
        self.drawable = drawable
        self.random = random
        self.reader = drawable.reader

    def has_steps(self) -> bool:
        """Whether every pool has a drawable step just now."""
        if self.reader.is_current(self.drawable.version):
            return self.drawable.least > 0
        with self.reader.lock:
            self.drawable.refresh()
            return self.drawable.least > 0

    @abc.abstractmethod
    def draw(self, batch_size: int, fetch: Fetch[Fetched], back: int) -> Fetched:
        """Pick `batch_size` steps in each pool, and `fetch` them in an attempt of the reader.

        `fetch` reads up to so many rows `back` from a pick.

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


def replace_at_risk(
    reader: Reader, back: int, pick: Callable[[int], Sequence[np.ndarray]], *chosen: np.ndarray
) -> None:
    """Choose again those that a writer is about to overwrite.

    `chosen` are picks, and any further arrays of that shape. `pick(n)` gives more of each, `[pools, n]`.
    """
    for _ in range(MOST_REPLACEMENTS):
        pools, places = np.divmod(reader.at_risk(chosen[0], back), chosen[0].shape[1])
        if not len(pools):
            return
        ranks = np.arange(len(pools)) - pools.searchsorted(pools)
        for old, new in zip(chosen, pick(int(ranks.max()) + 1), strict=True):
            old[pools, places] = new[pools, ranks]


def checked_update(index: Any, errors: Any) -> tuple[np.ndarray, np.ndarray]:
    """The arguments of `update_priorities` as new flat arrays, int64 and float64."""
    index = to_numpy(index)
    errors = to_numpy(errors)
    if index.shape != errors.shape:
        raise ValueError(f"errors has shape {errors.shape}, but index has {index.shape}. No priority was changed.")
    if index.size and (index.dtype.kind not in "iu" or errors.dtype.kind not in "biuf"):
        raise ValueError(f"index must hold integers and errors numbers, not {index.dtype} and {errors.dtype}.")
    return index.astype(np.int64, order="C").ravel(), errors.astype(np.float64, order="C").ravel()
