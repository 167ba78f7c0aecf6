"""A remote sampler's part in one shard: ordinary samplers, one per pool, that draw as many as they are told."""

from typing import Any, NamedTuple

import numpy as np

from marl_replay.batch import values_of
from marl_replay.errors import NotEnoughData
from marl_replay.sampling import Prioritized, count_episodes, list_episodes, parts_of
from marl_replay.schema import Tree
from marl_replay.store import Store

RUNS = 1024
"""An index tells apart this many runs of a shard."""


class Draws(NamedTuple):
    """One pool's batch from one shard, without the layout, which the learner has."""

    shape: tuple[int, ...]
    fields: dict[str, Tree]
    priorities: np.ndarray | None


class Source:
    def __init__(self, store: Store, run: int, kind: Any, pools: list[Any], options: dict[str, Any]) -> None:
        self.run = run % RUNS
        self.samplers = [kind(store, agents, **options) for agents in pools]
        selections = [parts_of(sampler).selection for sampler in self.samplers]
        self._prioritized = [selection for selection in selections if isinstance(selection, Prioritized)]

    def _raise_highest(self, highest: np.ndarray) -> None:
        """New steps enter with the highest priority given in any shard."""
        for selection, value in zip(self._prioritized, highest, strict=False):
            selection.highest[0] = max(selection.highest[0], value)

    def totals(self, what: str, highest: np.ndarray) -> list[float]:
        """Each pool's "steps" or "episodes", or the "mass" or "episode_mass" by which they are drawn."""
        if what == "episodes":
            return [count_episodes(parts_of(sampler).drawable)[0] for sampler in self.samplers]
        if what == "episode_mass":
            self._raise_highest(highest)
            return [own.priorities(list_episodes(parts_of(own).drawable)[0]).sum() for own in self.samplers]
        if what == "mass" and self._prioritized:
            self._raise_highest(highest)
            return [selection.totals()[0] for selection in self._prioritized]
        return [len(sampler) for sampler in self.samplers]

    def draw(self, method: str, counts: list[int], seed: int, arguments: dict[str, Any]) -> list[Draws | None] | None:
        """Call a method of each pool's sampler that has a count.

        Returns None if what was counted is gone: the shard has restarted or been cleared since.
        """
        drawn = []
        seeds = np.random.SeedSequence(seed).generate_state(len(counts), np.uint64)
        for sampler, count, own_seed in zip(self.samplers, counts, seeds.tolist(), strict=True):
            parts_of(sampler).random.restart(own_seed)
            try:
                drawn.append(self._draw(sampler, method, count, arguments) if count else None)
            except NotEnoughData:
                return None
        return drawn

    def _draw(self, sampler: Any, method: str, count: int, arguments: dict[str, Any]) -> Draws:
        batch = sampler.all() if method == "all" else getattr(sampler, method)(count, **arguments)
        priorities = None if batch.weight is None else sampler.priorities(batch.index)
        values = values_of(batch)
        values["index"] = batch.index * RUNS + self.run
        return Draws(values.shape, values.stored, priorities)

    def update(self, index: np.ndarray, errors: np.ndarray, highest: np.ndarray) -> list[float]:
        """Returns each pool's highest priority."""
        index, run = np.divmod(index, RUNS)
        self._raise_highest(highest)
        for sampler in self.samplers:
            own = (run == self.run) & sampler.can_get(index)
            sampler.update_priorities(index[own], errors[own])
        return [float(selection.highest[0]) for selection in self._prioritized]

    def state(self) -> list[dict[str, Any]]:
        return [sampler.state_dict() for sampler in self.samplers]

    def restore(self, states: list[dict[str, Any]], commit: bool) -> None:
        """Without `commit`, only check that the states can be loaded."""
        if not isinstance(states, list) or len(states) != len(self.samplers):
            raise ValueError("This state cannot be loaded: it is of other agents. The sampler is unchanged.")
        for sampler, state in zip(self.samplers, states, strict=True):
            (sampler if commit else sampler.on(sampler.store)).load_state_dict(state)
