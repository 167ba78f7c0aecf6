"""Drawing without replacement."""

from typing import Any

import numpy as np

from marl_replay.sampling.selectors.selector import Selector
from marl_replay.sampling.selectors.steps import Steps


class Shuffled(Selector):
    """Passes over the steps in random order.

    No step comes twice before all that were drawable at the start of the pass have come or gone. A batch that
    finishes a pass is filled from the next. It keeps 8 bytes for each step that is still to come.

    Examples:
        >>> sampler = mr.AgentSampler(store, "a", selector=mr.Shuffled())
        >>> sorted(sampler.sample(6).obs.tolist())  # Two passes.
        [0, 0, 1, 1, 2, 2]
    """

    def __init__(self) -> None:
        self._to_come = np.empty(0, np.int64)

    def select(self, steps: Steps, n: int, rng: np.random.Generator) -> np.ndarray:
        """The next `n` indices of the pass. Those that are no longer among `steps` are passed over."""
        chosen = np.empty(0, np.int64)
        while len(chosen) < n:
            if not len(self._to_come):
                self._to_come = steps[:]
            index = self._remove_some(min(n - len(chosen), len(self._to_come)), rng)
            is_held = steps.holds(index)
            chosen = np.concatenate([chosen, index[is_held]])
            if len(index) > 8 and not is_held.any():  # Most are gone, so look at all of them at once.
                self._to_come = self._to_come[steps.holds(self._to_come)]
        return chosen

    def _remove_some(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Take out random entries, and fill their places from the end."""
        positions = rng.choice(len(self._to_come), count, replace=False)
        removed = self._to_come[positions]
        left = len(self._to_come) - count
        stays = np.ones(count, bool)
        stays[positions[positions >= left] - left] = False
        self._to_come[positions[positions < left]] = self._to_come[left:][stays]
        self._to_come = self._to_come[:left]
        return removed

    def state_dict(self) -> dict[str, Any]:
        """The steps of this pass that are still to come. The sampler's `state_dict` includes it."""
        return {"to_come": self._to_come.astype("<i8").tobytes() or None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on with the pass that `state_dict()` saved."""
        self._to_come = np.frombuffer(state["to_come"] or b"", "<i8").astype(np.int64)

    def __repr__(self) -> str:
        return "Shuffled()"
