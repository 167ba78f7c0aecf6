"""The random orders of `minibatches`, for calls without a seed."""

import zlib
from typing import Any

import numpy as np

from marl_replay.common import whole_number


class Orders:
    """All batches of one sampler share one. It is apart from the sampler's draws, which it never changes."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._calls = 0

    def next_generator(self, steps: np.ndarray) -> np.random.Generator:
        """It also depends on the batch's `steps`, since a batch sent to another process counts its calls alone."""
        self._calls += 1
        return np.random.default_rng([self._calls, zlib.crc32(steps.tobytes()), self._seed])

    def state(self) -> dict[str, Any]:
        return {"seed": hex(self._seed), "calls": self._calls}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Orders":
        orders = cls(whole_number("seed", int(state["seed"], 16), 0))
        orders._calls = whole_number("calls", state["calls"], 0)
        return orders

    def restart(self, other: "Orders") -> None:
        """Go on as `other` would."""
        vars(self).update(vars(other))
