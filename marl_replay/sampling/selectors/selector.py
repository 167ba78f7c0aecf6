"""The class that users derive from, to choose steps their own way."""

import abc
from typing import Any

import numpy as np

from marl_replay.sampling.selectors.steps import Steps


class Selector(abc.ABC):
    """Chooses the steps of `sample` and `sample_sequences`. Pass one to a sampler as `selector=`.

    The sampler makes a deep copy for each pool (each agent, on an `IndependentSampler`), and lists them in
    `sampler.selectors`. It calls them one at a time, and no writer waits for them.

    A subclass may also define:


    - `update(index, errors)`, which `update_priorities` calls with flat arrays of the pool's own steps;
    - `state_dict()` and `load_state_dict(state)`, which the sampler's methods of those names call.

    Examples:
        >>> class Oldest(mr.Selector):
        ...     def select(self, steps, n, rng):
        ...         return steps[np.arange(n) % len(steps)]
        >>> mr.AgentSampler(store, "a", selector=Oldest()).sample(4).obs.tolist()
        [0, 1, 2, 0]
    """

    @abc.abstractmethod
    def select(self, steps: Steps, n: int, rng: np.random.Generator) -> Any:
        """Choose `n` of `steps`, which are never empty.

        It is called again for any that a writer overwrites meanwhile, so `n` may be less than the batch size.

        Args:
            steps: the indices of the pool's drawable steps.
            n: how many to choose. A step may be chosen more than once.
            rng: the sampler seeds it and saves it. Use no other source of randomness.

        Returns:
            Their indices, `[n]`. Or a tuple of these and their weights, `[n]`, which become `batch.weight`.

        Raises:
            NotEnoughData: none of the steps will do yet.
        """
