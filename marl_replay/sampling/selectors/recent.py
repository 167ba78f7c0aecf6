"""Drawing from the newest steps."""

import numpy as np

from marl_replay.common import whole_number
from marl_replay.sampling.selectors.selector import Selector
from marl_replay.sampling.selectors.steps import Steps


class Recent(Selector):
    """Uniform over the newest `k` steps of each agent and lane.

    Examples:
        >>> mr.AgentSampler(store, "a", selector=mr.Recent(1)).sample(4).obs.tolist()
        [2, 2, 2, 2]
    """

    def __init__(self, k: int) -> None:
        self.k = whole_number("k", k, 1)

    def select(self, steps: Steps, n: int, rng: np.random.Generator) -> np.ndarray:
        """`n` indices from `steps.newest(k)`, with replacement."""
        recent = steps.newest(self.k)
        return recent[rng.integers(len(recent), size=n)]

    def __repr__(self) -> str:
        return f"Recent({self.k})"
