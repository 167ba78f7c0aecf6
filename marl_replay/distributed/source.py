"""A remote sampler's part in one shard: ordinary samplers, one per pool, that draw as many as they are told."""

from typing import Any

import numpy as np

from marl_replay.errors import NotEnoughData
from marl_replay.sampling import Batch, Sampler
from marl_replay.sampling import plan as requests
from marl_replay.store import Store

RUNS = 1024
"""An index tells apart this many runs of a shard."""

Fields = dict[str, list[list[np.ndarray]]]
"""A batch's gathered arrays: for each field its parts, and for each part its leaves."""


class Source:
    def __init__(self, store: Store, run: int, kind: Any, pools: list[Any], options: dict[str, Any]) -> None:
        self.run, self.lock = run % RUNS, store._core.lock
        self.samplers: list[Sampler] = [kind(store, agents, **options) for agents in pools]

    def _catch_up(self, highest: np.ndarray) -> None:
        """New steps enter with the highest priority given in any shard."""
        for sampler, value in zip(self.samplers, highest, strict=True):
            sampler._catalog.refresh()
            if priorities := sampler._priorities:
                priorities.highest[0] = max(priorities.highest[0], value)
                priorities.enter()

    def totals(self, what: str, highest: np.ndarray) -> list[float]:
        """Each pool's "steps" or "episodes", or the "mass" by which its steps are drawn."""
        with self.lock:
            if what == "episodes":
                return [sampler._whole_episodes()[0] for sampler in self.samplers]
            if what == "mass":
                self._catch_up(highest)
            return [s._priorities.totals()[0] if what == "mass" and s._priorities else len(s) for s in self.samplers]

    def draw(self, method: str, counts: list[int], seed: int, *arguments: int) -> list[Any] | None:
        """For each pool with a count: its batch's fields, and the priorities that its steps were drawn with.

        None if what was counted is gone: the shard has restarted or been cleared since.
        """
        drawn: list[tuple[Fields, Any] | None] = []
        seeds = np.random.SeedSequence(seed).generate_state(len(counts), np.uint64)
        for sampler, count, own_seed in zip(self.samplers, counts, seeds, strict=True):
            sampler._random[0] = own_seed
            try:
                with self.lock:
                    drawn.append(self._draw(sampler, method, count, *arguments) if count else None)
            except NotEnoughData:
                return None
        return drawn

    def _draw(self, sampler: Sampler, method: str, count: int, *arguments: int) -> tuple[Fields, Any]:
        priorities = None
        if method == "all":
            batch = sampler._all()
        elif method == "sample_episodes":
            batch = sampler.sample_episodes(count)
        else:
            picks, priorities = sampler._draw(count)
            if arguments:
                batch = sampler._unroll(requests.SEQUENCES, picks, arguments[0], arguments[1], priorities)
            else:
                batch = sampler._gather(sampler._size(requests.STEPS, (count,)), picks, picks, priorities)
        batch.index[:] = batch.index * RUNS + self.run
        return _fields(batch), priorities

    def update(self, index: np.ndarray, errors: np.ndarray, highest: np.ndarray) -> list[float]:
        """Returns each pool's highest priority."""
        index, run = np.divmod(index, RUNS)
        with self.lock:
            self._catch_up(highest)
            for sampler in self.samplers:
                core = sampler._core
                agent = index // core.lanes % len(core.layout.agents)
                own = (run == self.run) & (sampler._catalog.first_track[agent] >= 0)
                sampler.update_priorities(index[own], errors[own])
            return [float(sampler._prioritised().highest[0]) for sampler in self.samplers]

    def state(self) -> list[dict[str, Any]]:
        return [sampler.state_dict() for sampler in self.samplers]

    def restore(self, states: list[dict[str, Any]], commit: bool) -> None:
        """Without `commit`, only check that the states can be loaded."""
        for sampler, state in zip(self.samplers, states, strict=True):
            (sampler if commit else sampler.on(sampler.store)).load_state_dict(state)


def _fields(batch: Batch) -> Fields:
    sheet, _, arrays, *_ = batch._held
    return {name: [[arrays[n] for n in part.outputs] for part in parts] for name, parts in sheet.form.fields.items()}
