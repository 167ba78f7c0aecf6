"""The three samplers. They differ only in what one draw is; the stages are shared.

catalog -> uniform or priority -> windows -> hindsight -> gather -> Batch
"""

import functools
import sys
from collections.abc import Iterable
from typing import Any, Self, Unpack

import numpy as np

from marl_replay._util import names_in_words, number_between, whole_number
from marl_replay.errors import NotEnoughData
from marl_replay.sampling import plan as requests
from marl_replay.sampling import uniform, windows
from marl_replay.sampling.batch import Batch
from marl_replay.sampling.catalog import Catalog
from marl_replay.sampling.device import Device
from marl_replay.sampling.gather import gather
from marl_replay.sampling.hindsight import Relabeller, check_goals
from marl_replay.sampling.large import copy_large
from marl_replay.sampling.options import Keywords, Options
from marl_replay.sampling.picks import AGENT, random_state
from marl_replay.sampling.plan import Plan, Request, Sized
from marl_replay.sampling.prefetch import Prefetcher
from marl_replay.sampling.priority import Priorities, weigh
from marl_replay.store import Store, rows
from marl_replay.store.spaces import Agent

_NO_GOALS = np.empty((0, 0), np.int64)
_STATE_VERSION = 1


class Sampler:
    """What the three samplers share. Each takes these options, by keyword:

    Args:
        history: stack this many observations on a new axis, oldest first.
        padding: before a life's first observation stand "zeros", or with "repeat" that observation.
        n_step, gamma: sum up to `n_step` discounted rewards, within one life.
        delay: the agent sees the world this many steps late; or a dict with every agent's delay.
        prev_action: add the flattened previous action.
        hindsight: an `mr.Hindsight`, to relabel goals.
        priority: an `mr.Priority`, to draw by priority.
        seed: equal seeds, data and calls give equal batches.
        device: None for NumPy arrays, a torch device for tensors.
    """

    _joint = False
    _agent_axis = True

    def __init__(self, store: Store, agents: list[Any], listed: Any, options: Keywords) -> None:
        if not isinstance(store, Store):
            raise TypeError(f"A sampler reads a Store, but got a {type(store).__name__}. A recorder's is env.store.")
        if unknown := options.keys() - Keywords.__annotations__.keys():
            known = ", ".join(Keywords.__annotations__)
            raise TypeError(f"{type(self).__name__} has no option {names_in_words(unknown)}; it has {known}.")
        self.store, self._core = store, store._core
        core, layout = self._core, self._core.layout
        agents = agents or store.agents
        self._numbers = [layout.number_of(agent) for agent in agents]
        if len(set(self._numbers)) < len(agents):
            raise ValueError(f"Name each agent once, not {names_in_words(agents)}.")
        self._listed, self._options = listed, Options(**options)
        self._options.check_against(layout, agents)
        self._n_step = min(self._options.n_step, core.block)
        self._device = None if self._options.device is None else Device(self._options.device)
        self._random = random_state(self._options.seed)

        self._lookback = np.zeros(len(layout.agents), np.int64)
        self._lookback[self._numbers] = [self._options.lookback(agent) for agent in agents]
        alone = [[number] for number in self._numbers]
        self._pools = len(alone) if self._agent_axis and not self._joint else 1
        teams = [self._numbers] if self._joint else alone
        self._catalog = Catalog(core, teams, self._pools, self._lookback, self._joint)
        priority, hindsight = self._options.priority, self._options.hindsight
        self._priorities = Priorities(self._catalog, priority) if priority else None
        self._relabeller = None
        if hindsight:
            check_goals(layout, self._numbers)
            lives = Catalog(core, alone, 1, 0 * self._lookback, False) if self._joint else self._catalog
            self._relabeller = Relabeller(core, self._numbers, self._joint, lives, hindsight, self._options.gamma)
        self._gamma = self._options.gamma
        self._plans: dict[Request, Plan] = {}
        self._sized: dict[Any, Sized] = {}
        with core.lock:
            self._size(requests.STEPS, (1,))  # Agents that cannot be pooled are refused now.

    @property
    def agents(self) -> list[Any]:
        return [self._core.layout.agents[number] for number in self._numbers]

    def __len__(self) -> int:
        """The number of drawable steps; for an `IndependentSampler`, the least over its agents."""
        with self._core.lock:
            self._catalog.refresh()
            return self._catalog.least

    def __repr__(self) -> str:
        default = Options()
        changed = [f"{k}={v!r}" for k, v in vars(self._options).items() if v != getattr(default, k)]
        return f"{type(self).__name__}({', '.join([names_in_words(self.agents), *changed])})"

    # Drawing

    def sample(self, batch_size: int) -> Batch:
        """Draw steps with replacement: all drawable ones equally likely, unless prioritised.

        Returns:
            obs, next_obs: `[..., *obs_shape]`, or `[..., history, *obs_shape]`, oldest frame first.
            reward, discount: float32. `discount` is 0 after a termination, not after a truncation.

        Raises:
            NotEnoughData: no step can be drawn yet.
        """
        if type(batch_size) is not int or batch_size < 1:
            batch_size = whole_number("batch_size", batch_size, 1)
        with self._core.lock:
            picks, priorities = self._draw(batch_size)
            return self._gather(self._size(requests.STEPS, (batch_size,)), picks, picks, priorities)

    def sample_sequences(self, batch_size: int, length: int, *, burn_in: int = 0) -> Batch:
        """Draw steps as `sample` does, each with its neighbours in the same life (joint: episode).

        The time axis has `burn_in + length` positions, and the drawn step stands at `burn_in`. `valid` marks
        the real steps; the rest are zeros, with masks all true.
        """
        batch_size, length = whole_number("batch_size", batch_size, 1), whole_number("length", length, 1)
        burn_in = whole_number("burn_in", burn_in, 0)
        with self._core.lock:
            picks, priorities = self._draw(batch_size)
            return self._unroll(requests.SEQUENCES, picks, burn_in, length, priorities)

    def sample_episodes(self, batch_size: int) -> Batch:
        """Draw lives (joint: episodes) that have ended and are wholly held, padded to the longest drawn."""
        picks = np.empty((self._pools, whole_number("batch_size", batch_size, 1), 4), np.int64)
        catalog = self._catalog
        with self._core.lock:
            self._need(self._whole_episodes(), "episode that has ended and is wholly held")
            uniform.draw_episodes(catalog.tracks, catalog.spans, self._random, self._n_step, picks)
            return self._unroll(requests.EPISODES, picks, 0, None, None)

    def _whole_episodes(self) -> np.ndarray:
        with self._core.lock:
            self._catalog.refresh()
            return uniform.count_episodes(self._catalog)

    def _all(self) -> Batch:
        with self._core.lock:
            self._catalog.refresh()
            self._need(self._catalog.totals())
            picks = uniform.every_step(self._catalog, self._n_step)
            return self._gather(self._size(requests.ALL, picks.shape[1:2]), picks, picks, None)

    def latest(self, lane: int | None = 0) -> Batch:
        """What to act on now, built as training inputs are. An agent that is not `alive` is zeros.

        Gives `obs`, `action_mask`, `state`, `prev_action`, the delay fields and `alive`. There is no `B` axis,
        unless `lane=None` asks for all lanes. Several agents give an `A` axis.
        """
        core, teams = self._core, self._catalog.teams
        first = 0 if lane is None else self.store._lane(lane)
        picks = np.empty((len(teams), core.lanes if lane is None else 1, 4), np.int64)
        with core.lock:
            short = uniform.newest_rows(core.cursors, core.columns, core.block, teams, self._lookback, first, picks)
            if short >= 0:
                raise NotEnoughData(f"The store no longer holds the history of {core.layout.agents[short]!r}.")
            return self._gather(self._size(requests.LATEST, (core.lanes,) if lane is None else ()), picks, picks, None)

    def prefetch(self, batch_size: int, depth: int = 2) -> Prefetcher:
        """An endless iterator of `sample(batch_size)`, drawn up to `depth` ahead on a background thread."""
        draw = functools.partial(self.sample, whole_number("batch_size", batch_size, 1))
        return Prefetcher(draw, whole_number("depth", depth, 1))

    def on(self, store: Store) -> Self:
        """A new sampler with the same agents and options on another store, such as an evaluation's."""
        build: Any = type(self)
        return build(store, self._listed if self._listed is not None else self._same_agents(), **vars(self._options))

    def _same_agents(self) -> Any:
        return self.agents

    def _need(self, totals: np.ndarray, what: str = "step that can be drawn") -> None:
        if not totals.all():
            who = self.agents if len(totals) == 1 else [self.agents[pool] for pool in np.flatnonzero(totals == 0)]
            raise NotEnoughData(f"The store has no {what} for {names_in_words(who)} yet.")

    def _draw(self, batch_size: int) -> tuple[np.ndarray, np.ndarray | None]:
        catalog = self._catalog
        catalog.refresh()
        if not catalog.least:
            self._need(catalog.totals())
        picks = np.empty((self._pools, batch_size, 4), np.int64)
        if self._priorities:
            return picks, self._priorities.draw(self._random, self._n_step, picks)
        uniform.draw_steps(catalog.tracks, catalog.spans, catalog.bits, self._random, self._n_step, picks)
        return picks, None

    def _unroll(self, request: Request, picks: np.ndarray, burn_in: int, length: int | None, priorities: Any) -> Batch:
        """Sequences from `picks`, of `length` or else to their episodes' ends."""
        catalog, bounds = self._catalog, np.empty((*picks.shape[:2], 2), np.int64)
        longest = windows.episode_bounds(catalog.tracks, catalog.spans, catalog.first_track, picks, bounds)
        time = burn_in + (length or longest)
        cells = np.empty((len(picks), picks.shape[1] * time, 4), np.int64)
        windows.unroll(catalog.bits, catalog.first_track, picks, bounds, burn_in, cells)
        return self._gather(self._size(request, (picks.shape[1], time)), picks, cells, priorities)

    def _size(self, request: Request, cells: tuple[int, ...]) -> Sized:
        sized = self._sized.get((request, cells))
        if sized is None or sized.plan.columns is not self._core.columns:  # The first begin may add masks.
            plan = self._plans.get(request)
            if plan is None or plan.columns is not self._core.columns:
                listed = isinstance(self._listed, list) and not self._agent_axis
                axis = self._agent_axis or (request.now and listed)
                plan = Plan(self._core, self._numbers, self._joint, axis, self._options, request)
                if listed and not axis:
                    plan.add_agent_index()
                self._plans[request] = plan
            if len(self._sized) > 256:
                self._sized.clear()
            sized = self._sized[request, cells] = plan.at(cells)
        return sized

    def _gather(self, sized: Sized, picks: np.ndarray, cells: np.ndarray, priorities: np.ndarray | None) -> Batch:
        core, plan, sheet, device = self._core, sized.plan, sized.sheet, self._device
        if self._joint and self._n_step > 1 and not plan.request.now:
            windows.stop_where_team_changes(core.cursors, core.columns, core.block, self._catalog.teams[0], cells)
        goals, correct = _NO_GOALS, None
        if self._relabeller and plan.request.drawn:
            goals, correct = self._relabeller.prepare(self._random, picks, cells)

        pinned = device.pinned(sheet.nbytes) if device and device.pins else None
        block = np.empty(sheet.nbytes, np.uint8) if pinned is None else pinned.numpy()
        gather(core.cursors, core.columns, sized.constants, sized.copies, self._gamma, picks, cells, goals, block)
        if sized.jobs is not None:
            copy_large(sized.jobs, block)
        arrays = sheet.cut(block)
        if not sized.complete:
            self._complete(sized, arrays, picks, priorities)
        if correct:
            correct(lambda name: arrays[sheet.numbers[name]])
        return Batch(sheet, block, arrays, device, pinned)

    def _complete(self, sized: Sized, arrays: Any, picks: np.ndarray, priorities: Any) -> None:
        """Fill in the outputs that do not come from the store's rows as they are."""
        numbers = sized.sheet.numbers
        for frames, handles, output, where in sized.plan.compressed:
            frames.expand(arrays[handles][where], arrays[output][where])
        if "agent_index" in numbers:
            arrays[numbers["agent_index"]][:] = self._catalog.first_track[picks[0, :, AGENT]] // self._core.lanes
        if priorities is not None:
            weigh(priorities, self.beta, arrays[numbers["weight"]].reshape(priorities.shape))

    # Priorities

    def _prioritised(self) -> Priorities:
        if self._priorities is None:
            raise ValueError("This sampler has no priorities: build it with priority=mr.Priority().")
        return self._priorities

    @property
    def beta(self) -> float:
        """The exponent of the importance weights. Set it to anneal them."""
        if self._priorities is None:
            raise AttributeError("This sampler has no beta: build it with priority=mr.Priority().")
        return self._priorities.beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._prioritised().beta = number_between("beta", value, 0, sys.float_info.max)

    def update_priorities(self, index: Any, errors: Any) -> None:
        """Set the priorities of `batch.index` from `errors` of the same shape, arrays or tensors.

        A step that can no longer be drawn is passed over, and of repeated indices the last wins.

        Raises:
            ValueError: an error is NaN or infinite, or the shapes differ. No priority was changed.
        """
        with self._core.lock:
            self._catalog.refresh()
            self._prioritised().update(index, errors)

    # Resuming

    def _identity(self) -> list[Any]:
        priority = self._options.priority
        return [type(self).__name__, self._numbers, self._core.lanes, priority is not None]

    def state_dict(self) -> dict[str, Any]:
        """The random state, the priorities and `beta`, as plain Python values."""
        with self._core.lock:
            return {
                "version": _STATE_VERSION,
                "sampler": self._identity(),
                "rows_written": self._core.cursors[:, self._numbers, rows.HEAD].tolist(),
                "random": hex(self._random[0]),
                "priorities": self._priorities.state() if self._priorities else None,
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on where `state_dict()` was taken. The store must hold at least the steps that it had then."""
        with self._core.lock:
            try:
                if state["version"] > _STATE_VERSION:
                    raise ValueError("it is from a newer release")
                if list(state["sampler"]) != self._identity():
                    raise ValueError("it is of another sampler class, or other agents, lanes or priority")
                if (np.array(state["rows_written"]) > self._core.cursors[:, self._numbers, rows.HEAD]).any():
                    raise ValueError("it is ahead of the store; load the store that was saved with it")
                random = np.array([int(state["random"], 16)], np.uint64)
                priorities = self._priorities and Priorities(self._catalog, self._priorities.options)
                if priorities:
                    priorities.restore(state["priorities"])
            except (ValueError, KeyError, TypeError, OverflowError) as error:
                raise ValueError(f"This state cannot be loaded: {error}. The sampler is unchanged.") from None
            self._random, self._priorities = random, priorities

    def __reduce__(self) -> tuple[Any, ...]:
        # The state is taken before the store is copied, so a writer cannot put it ahead of the copy.
        return _rebuild, (type(self), self.store, self._listed, vars(self._options), self.state_dict())


def _rebuild(kind: Any, store: Store, agents: Any, options: Keywords, state: dict[str, Any]) -> Sampler:
    sampler = kind(store, agents, **options)
    sampler.load_state_dict(state)
    return sampler


def _as_list(agents: Iterable[Agent] | None) -> list[Any] | None:
    if isinstance(agents, str | bytes) or not isinstance(agents, Iterable | None):
        raise ValueError(f"agents must be a list of names, but is {agents!r}.")
    names = None if agents is None else list(agents)
    if names == []:
        raise ValueError("agents must name at least one agent.")
    return names


class AgentSampler(Sampler):
    """Draws steps of one agent: leading axes `[B]`.

    No name is needed if the store has one agent. Given a `list` of one group's agents, it draws a step of any
    of them, for shared parameters, and `batch.agent_index` says whose. The options are those of `Sampler`.
    """

    _agent_axis = False

    def __init__(self, store: Store, agent: Agent | list[Any] | None = None, **options: Unpack[Keywords]) -> None:
        agents = _as_list(agent) if isinstance(agent, list) else None if agent is None else [agent]
        if isinstance(store, Store):
            layout = store._core.layout
            if agents is None and len(layout.agents) > 1:
                raise ValueError(f"Name an agent, or a list of them: the store has {names_in_words(layout.agents)}.")
            if len({layout.records[layout.number_of(name)].name for name in agents or ()}) > 1:
                raise ValueError(f"{names_in_words(agents)} cannot be pooled: they are not of one group of spaces.")
        super().__init__(store, agents or [], agents if isinstance(agent, list) else agent, options)

    def _same_agents(self) -> Any:
        return None

    def all(self) -> Batch:
        """Every drawable step once: by agent, then lane, oldest first. Never relabelled or weighted."""
        return self._all()


class IndependentSampler(Sampler):
    """Draws for each agent steps of its own: leading axes `[A, B]`. The options are those of `Sampler`."""

    def __init__(self, store: Store, agents: Iterable[Agent] | None = None, **options: Unpack[Keywords]) -> None:
        names = _as_list(agents)
        super().__init__(store, names or [], names, options)


class JointSampler(Sampler):
    """Draws environment steps in which one of `agents` acted, for all of them: leading axes `[A, B]`.

    `alive` says who acted. A window also stops where one of them leaves or joins. The options are those of
    `Sampler`.
    """

    _joint = True

    def __init__(self, store: Store, agents: Iterable[Agent] | None = None, **options: Unpack[Keywords]) -> None:
        if isinstance(store, Store) and store.turn_based:
            raise ValueError(
                "A JointSampler needs agents that act at the same moments, but this store is turn-based. "
                "Use an AgentSampler, with a list of agents for self-play, or an IndependentSampler."
            )
        names = _as_list(agents)
        super().__init__(store, names or [], names, options)

    def all(self) -> Batch:
        """Every drawable step once: by lane, oldest first. Never relabelled or weighted."""
        return self._all()
