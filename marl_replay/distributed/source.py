"""A remote sampler's part in one shard: ordinary samplers, one per pool, that draw as many as they are told."""

from typing import Any, NamedTuple

import numpy as np

from marl_replay.batch import values_of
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


class News(NamedTuple):
    """What a learner tells a shard with each call."""

    highest: np.ndarray
    """For each pool, the highest priority given in any shard. New steps enter with it."""
    updates: list[tuple[np.ndarray, np.ndarray]]
    """The indices and errors that it has been given since its last call, oldest first."""


class Answer(NamedTuple):
    totals: list[float]
    """Of each pool, as of these draws."""
    draws: list[Draws | None]


class Source:
    def __init__(self, store: Store, run: int, kind: Any, pools: list[Any], options: dict[str, Any]) -> None:
        self.run = run % RUNS
        self.samplers = [kind(store, agents, **options) for agents in pools]
        selections = [parts_of(sampler).selection for sampler in self.samplers]
        self._prioritized = [selection for selection in selections if isinstance(selection, Prioritized)]

    def hear(self, news: News) -> None:
        for selection, value in zip(self._prioritized, news.highest, strict=False):
            selection.highest[0] = max(selection.highest[0], value)
        if news.updates:
            self._update(*map(np.concatenate, zip(*news.updates, strict=True)))

    def totals(self, what: str) -> list[float]:
        """Each pool's "steps" or "episodes", or the "mass" or "episode_mass" by which they are drawn."""
        if what == "mass" and self._prioritized:
            return [float(selection.totals()[0]) for selection in self._prioritized]
        steps = [len(sampler) for sampler in self.samplers]  # This also lets each look at the store.
        if what == "episodes":
            return [int(count_episodes(parts_of(sampler).drawable)[0]) for sampler in self.samplers]
        if what == "episode_mass":
            return [float(own.priorities(list_episodes(parts_of(own).drawable)[0]).sum()) for own in self.samplers]
        return list(map(float, steps))

    def draw(self, what: str, method: str, counts: list[int], seed: int, arguments: dict[str, Any]) -> Answer:
        """Call a method of each pool's sampler that has a count, and anything to draw."""
        totals = self.totals(what)
        drawn = []
        seeds = np.random.SeedSequence(seed).generate_state(len(counts), np.uint64).tolist()
        for sampler, total, count, own_seed in zip(self.samplers, totals, counts, seeds, strict=True):
            parts_of(sampler).random.restart(own_seed)
            drawn.append(self._draw(sampler, method, count, arguments) if count and total else None)
        return Answer(totals, drawn)

    def _draw(self, sampler: Any, method: str, count: int, arguments: dict[str, Any]) -> Draws:
        batch = sampler.all() if method == "all" else getattr(sampler, method)(count, **arguments)
        priorities = None if batch.weight is None else sampler.priorities(batch.index)
        values = values_of(batch)
        values["index"] = batch.index * RUNS + self.run
        return Draws(values.shape, {name: values[name] for name in values.stored}, priorities)

    def update(self, index: np.ndarray, errors: np.ndarray) -> list[float]:
        """Returns each pool's highest priority."""
        self._update(index, errors)
        return [float(selection.highest[0]) for selection in self._prioritized]

    def _update(self, index: np.ndarray, errors: np.ndarray) -> None:
        index, run = np.divmod(index, RUNS)
        for sampler in self.samplers:
            own = (run == self.run) & sampler.can_get(index)
            sampler.update_priorities(index[own], errors[own])

    def state(self) -> list[dict[str, Any]]:
        return [sampler.state_dict() for sampler in self.samplers]

    def restore(self, states: list[dict[str, Any]], commit: bool) -> None:
        """Without `commit`, only check that the states can be loaded."""
        if not isinstance(states, list) or len(states) != len(self.samplers):
            raise ValueError("This state cannot be loaded: it is of other agents. The sampler is unchanged.")
        for sampler, state in zip(self.samplers, states, strict=True):
            (sampler if commit else sampler.on(sampler.store)).load_state_dict(state)
