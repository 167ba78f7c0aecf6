"""Drawing from given steps."""

from typing import Any

import numpy as np

from marl_replay.errors import NotEnoughData
from marl_replay.sampling.indices import as_index
from marl_replay.sampling.selectors.selector import Selector
from marl_replay.sampling.selectors.steps import Steps


class Subset(Selector):
    """Uniform over those of these steps that are still drawable. `index` may have any shape, and repeats.

    Examples:
        >>> batch = mr.AgentSampler(store, "a").all()
        >>> selector = mr.Subset(batch.index[batch.reward == 2])
        >>> mr.AgentSampler(store, "a", selector=selector).sample(4).reward.tolist()
        [2.0, 2.0, 2.0, 2.0]
    """

    def __init__(self, index: Any) -> None:
        self.index = np.unique(as_index(index))

    def select(self, steps: Steps, n: int, rng: np.random.Generator) -> np.ndarray:
        """`n` of the given indices that are among `steps`, with replacement.

        Raises:
            NotEnoughData: none of them is.
        """
        tries = 2 * n
        while tries < len(self.index):  # Usually most are held, and there is no need to look at all.
            index = self.index[rng.integers(len(self.index), size=tries)]
            held = index[steps.holds(index)]
            if len(held) >= n:
                return held[:n]
            tries *= 4
        held = self.index[steps.holds(self.index)]
        if not len(held):
            raise NotEnoughData(
                f"None of the {len(self.index)} steps of this Subset can be drawn. They may have been overwritten or "
                "cleared, be another agent's, or lie off the sampler's stride."
            )
        return held[rng.integers(len(held), size=n)]

    def __repr__(self) -> str:
        return f"Subset(<{len(self.index):,} steps>)"
