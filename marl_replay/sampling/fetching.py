"""From picks to a batch: expand them into windows, relabel their goals, and gather.

Call a `Fetcher` within an attempt of its reader. It raises `Overwritten` if a writer has spoiled the batch.
"""

import dataclasses
import math

import numpy as np

from marl_replay.batch import Batch, BatchLayout, Device
from marl_replay.common import names_in_words
from marl_replay.sampling import windows
from marl_replay.sampling.drawable import DrawableSteps
from marl_replay.sampling.gather import BatchOutputs, Block, GatherPlan, Request
from marl_replay.sampling.goals import NO_GOALS
from marl_replay.sampling.hindsight import Relabeller
from marl_replay.sampling.options import Options
from marl_replay.sampling.picks import Picks
from marl_replay.sampling.randomness import RandomStream
from marl_replay.sampling.return_to_go import sum_to_life_end
from marl_replay.sampling.spans import ring_of
from marl_replay.schema import Schema

_STEPS = Request()
_LATEST = Request(has_steps=False)
_MOST_PLANS = 256
_FEW_PICKS = 1 << 18
_LEAST_PACKED_NBYTES = 1 << 21  # For a smaller batch of episodes, packing takes more time than it saves.


class Fetcher:
    """`is_listed` says that the sampler has no agent axis, but was given a list of agents.

    A call that `is_draw` relabels its steps, and they count in `drawn`. Otherwise the user has named them.
    """

    def __init__(
        self, drawable: DrawableSteps, random: RandomStream, layout: BatchLayout, options: Options, is_listed: bool
    ) -> None:
        self._reader = drawable.reader
        self._drawable = drawable
        self._layout = layout
        self._options = options
        self._is_listed = is_listed
        of_store = self._reader.schema.device
        device = of_store if options["device"] is None else options["device"]
        self.device = None if device is None else Device(device)
        hindsight = options["hindsight"]
        self._relabeller = hindsight and Relabeller(drawable, random, hindsight, options["gamma"])
        self._stops_teams = layout.joint and layout.n_step > 1
        self._copies_only = not (self._stops_teams or hindsight or is_listed or options["return_to_go"])
        on_host = of_store is None and (self.device is None or self.device.on_host)
        self._may_pack = on_host and layout.n_step == 1 and not hindsight
        self.lookback = int(drawable.arrays.lookback.max())
        self._n_step = drawable.arrays.n_step
        self.drawn = 0
        """The steps of all pools that were drawn or rolled out so far, without padding and burn-in."""
        self.few_cells = _FEW_PICKS // drawable.pools
        self._schema = self._reader.schema
        self._nbytes_of_rows = _nbytes_of_rows(self._schema, layout)
        self._outputs: dict[tuple[Request, bool], BatchOutputs] = {}
        self._plans: dict[tuple[object, ...], GatherPlan] = {}
        first_plan = self._plan((1,), _STEPS)  # Agents that cannot be pooled are refused now.
        self._last_plain: tuple[tuple[int, ...], object, GatherPlan] = ((), None, first_plan)
        """The picks' shape, the reader's arrays and the plan of the last plain draw. Most draws are like it."""

    def check_size(self, *shape: int) -> None:
        """Raise a `MemoryError` for a batch of `B` or `B, time` that is too large. It takes the reader's lock.

        A plan does that too, but only after the picks are made. Those of `few_cells` take little memory.
        """
        with self._reader.lock:
            self._plan(shape, _STEPS._replace(has_time=len(shape) == 2))

    def nbytes_of(self, batch_size: int) -> int:
        """Of a batch of so many steps. It takes the reader's lock."""
        with self._reader.lock:
            return self._plan((batch_size,), _STEPS).nbytes

    def steps(self, picks: Picks, weights: np.ndarray | None, is_draw: bool = True) -> Batch:
        if self._copies_only and weights is None:
            shape, arrays, plan = self._last_plain
            if shape != picks.shape or arrays is not self._reader.arrays:
                plan = self._plan(picks.shape[1:], _STEPS)
                self._last_plain = picks.shape, self._reader.arrays, plan
            block = plan.new_block()
            plan.fill(block, picks, picks, NO_GOALS)
            batch = Batch(plan.values(block))
            self._reader.check(picks, self.lookback, self._n_step)
        else:
            batch = self._gather(picks, picks, picks.shape[1:], weights, is_draw)
        if is_draw:
            self.drawn += picks.size
        return batch

    def sequences(
        self, picks: Picks, weights: np.ndarray | None, burn_in: int, length: int, is_draw: bool = True
    ) -> Batch:
        return self._with_time(picks, weights, burn_in, burn_in + length, is_draw, packs=False)

    def _with_time(
        self, picks: Picks, weights: np.ndarray | None, burn_in: int, time: int, is_draw: bool, packs: bool
    ) -> Batch:
        if picks.shape[1] * time > self.few_cells:
            self.check_size(picks.shape[1], time)
        cells = windows.sequence_cells(self._drawable, picks, burn_in, time)
        batch = self._gather(picks, cells, (picks.shape[1], time), weights, is_draw, packs=packs)
        if is_draw:
            self.drawn += windows.count_steps.run(cells, burn_in, time)
        return batch

    def episodes(self, firsts: Picks, weights: np.ndarray | None, length: int | None) -> Batch:
        """Padded to `length`, or to the longest."""
        longest = windows.longest_rest.run(self._drawable.arrays, firsts)
        if length is not None and longest > length:
            self._reader.check(firsts)
            raise ValueError(
                f"An episode of {names_in_words(self._layout.agents)} has {longest} steps, but length is {length}. "
                "Raise length, or draw parts of episodes with sample_sequences."
            )
        time = length or longest
        packs = self._may_pack and firsts.shape[1] * time * self._nbytes_of_rows >= _LEAST_PACKED_NBYTES
        return self._with_time(firsts, weights, 0, time, is_draw=True, packs=packs)

    def rollout(self, cells: Picks) -> Batch:
        """`cells` are `[B, time]`."""
        picks = np.ascontiguousarray(cells[None, :, 0])
        in_one_pool = cells.reshape(1, -1)
        batch = self._gather(picks, in_one_pool, cells.shape, None, is_draw=False, is_rollout=True)
        self.drawn += windows.count_steps.run(in_one_pool, 0, 1)
        return batch

    def latest(self, lane: int | None) -> Batch:
        """It makes its own attempt."""
        return self._reader.attempt(self._latest, lane)

    def _latest(self, lane: int | None) -> Batch:
        lanes = self._schema.lanes if lane is None else 1
        picks = windows.newest_rows(self._drawable, lane or 0, lanes)
        plan = self._plan((lanes,) if lane is None else (), _LATEST)
        block = plan.new_block()
        plan.fill(block, picks, picks, NO_GOALS)
        batch = Batch(plan.values(block))
        self._reader.check(picks, self.lookback)
        return batch

    def field_names(self) -> set[str]:
        """Of a batch without weights or new goals. It takes the reader's lock."""
        with self._reader.lock:
            self._reader.refresh()
            return set(self._plan((1,), _STEPS).outputs.fields)

    def plan_for_mix(self, shape: tuple[int, ...], weighted: bool, source: int, sources: int) -> GatherPlan | None:
        """For `fill_share`, or None if this sampler can only fill whole batches. It takes the reader's lock."""
        if self._relabeller or self._reader.storages.are_used:
            return None
        with self._reader.lock:
            return self._plan(
                shape, Request(has_time=len(shape) == 2, weighted=weighted, source=source, sources=sources)
            )

    def fill_share(
        self, plan: GatherPlan, block: Block, first_draw: int, burn_in: int, picks: Picks, weights: np.ndarray | None
    ) -> None:
        """Put some draws into a batch that other samplers fill too. Their weights get a mean of 1."""
        if weights is not None:  # They are from priorities, so the largest is 1.
            weights *= weights.shape[1] / weights.sum(1, keepdims=True)
        if self._reader.is_detached:  # The rows are elsewhere, but the block is laid out alike.
            plan = self._plan(plan.shape, plan.outputs.request)
        cells = picks if len(plan.shape) == 1 else windows.sequence_cells(self._drawable, picks, burn_in, plan.time)
        if self._stops_teams:
            self._stop_teams(cells)
        plan.fill(block, picks, cells, NO_GOALS, first_draw)
        if not plan.gathers_all:
            self._finish(plan, plan.plain_fields(block), first_draw, picks, cells, weights)
        self._reader.check(cells, self.lookback, self._n_step)
        self.drawn += picks.size if cells is picks else windows.count_steps.run(cells, burn_in, plan.time)

    def _stop_teams(self, cells: Picks) -> None:
        windows.stop_where_team_changes.run_for(cells.size)(self._reader.arrays, self._drawable.arrays, cells)

    def _gather(
        self,
        picks: Picks,
        cells: Picks,
        shape: tuple[int, ...],
        weights: np.ndarray | None,
        is_draw: bool,
        is_rollout: bool = False,
        packs: bool = False,
    ) -> Batch:
        if self._stops_teams:
            self._stop_teams(cells)
        relabelling = self._relabeller.prepare(picks, cells) if is_draw and self._relabeller else None
        request = Request(
            has_time=len(shape) == 2,
            relabels=relabelling is not None,
            weighted=weights is not None,
            is_rollout=is_rollout,
            packs=packs,
        )
        plan = self._plan(shape, request)
        block = plan.new_block()
        packed = plan.fill(block, picks, cells, relabelling.goals if relabelling else NO_GOALS)
        if not plan.gathers_all:
            fields = plan.plain_fields(block)
            self._finish(plan, fields, 0, picks, cells, weights)
            if relabelling and self._relabeller:
                self._relabeller.check(relabelling, cells)
                self._relabeller.correct(relabelling, fields)
        values = plan.values(block)
        self._reader.check(cells, self.lookback, self._n_step)
        values.stored.update(packed)
        return Batch(values)

    def _finish(
        self,
        plan: GatherPlan,
        fields: dict[str, np.ndarray],
        first_draw: int,
        picks: Picks,
        cells: Picks,
        weights: np.ndarray | None,
    ) -> None:
        """Fill in the fields that do not come from the store's rows as they are."""
        drawable = self._drawable.arrays
        draws = slice(first_draw, first_draw + picks.shape[1])
        if "weight" in fields:
            fields["weight"][..., draws] = 1 if weights is None else weights
        if "agent_index" in fields:
            fields["agent_index"][draws] = ring_of(drawable, picks["agent"][0], 0) // drawable.lanes
        if "team_first" in fields:
            team_first = fields["team_first"][draws].ravel()
            windows.mark_episode_starts.run_for(cells.size)(self._reader.arrays, drawable, cells, team_first)
        if "return_to_go" in fields:
            by_agent = fields["return_to_go"].reshape(len(plan.outputs.positions), math.prod(plan.shape))
            gamma = self._options["gamma"]
            sum_to_life_end.run(self._reader.arrays, drawable, cells, gamma, first_draw * plan.time, by_agent)

    def _plan(self, shape: tuple[int, ...], request: Request) -> GatherPlan:
        if self._schema is not self._reader.schema:  # The first begin has added masks.
            self._outputs.clear()
            self._plans.clear()
            self._schema = self._reader.schema
        key = (shape, request, self._reader.is_detached)
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = GatherPlan(self._outputs_for(request), shape, self.device)
        return plan

    def _outputs_for(self, request: Request) -> BatchOutputs:
        key = (request, self._reader.is_detached)
        if key not in self._outputs:
            layout = self._layout if request.has_steps else self._layout.without_steps
            if request.is_rollout:
                layout = dataclasses.replace(layout, is_rollout=True)
            if request.source is not None:
                layout = dataclasses.replace(layout, store=None)
            if self._is_listed and not request.has_steps:  # All the listed agents act at once.
                layout = layout.with_agent_axis(layout.members)
            with_agent_index = self._is_listed and request.has_steps
            self._outputs[key] = BatchOutputs(self._reader, layout, self._options, request, with_agent_index)
        return self._outputs[key]


def _nbytes_of_rows(schema: Schema, layout: BatchLayout) -> int:
    """What the store holds of one cell, for the whole agent axis."""
    agents = layout.agents if layout.agent_axis else layout.agents[:1]
    numbers = {schema.numbers[agent] for agent in agents}
    return sum(own.dtype.itemsize * (own.shared or len(numbers.intersection(own.agents))) for own in schema.tables)
