"""What the three samplers share. A draw is: select -> expand -> relabel -> gather -> transform."""

import copy
import functools
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from marl_replay.batch import Batch, BatchLayout, Member, Orders, values_of
from marl_replay.common import names_in_words, number_between, whole_number
from marl_replay.rings import Reader, lane_of
from marl_replay.sampling.drawable import DrawableSteps
from marl_replay.sampling.episodes import draw_episodes, list_episodes, require_episodes
from marl_replay.sampling.fetching import Fetcher
from marl_replay.sampling.indices import as_index, not_drawable
from marl_replay.sampling.moments import moments
from marl_replay.sampling.options import (
    Options,
    Transform,
    changed_options,
    check_against_store,
    checked_options,
    delay_of,
    lookback_of,
)
from marl_replay.sampling.picks import Picks
from marl_replay.sampling.prefetch import Prefetcher
from marl_replay.sampling.randomness import RandomStream
from marl_replay.sampling.rollouts import UnreadSteps
from marl_replay.sampling.selectors import (
    NO_PRIORITIES,
    EachPool,
    Prioritized,
    Selection,
    Selector,
    Uniform,
    checked_update,
    importance_weights,
    replace_at_risk,
)
from marl_replay.sampling.write_back import write_back
from marl_replay.schema import Tree
from marl_replay.store import Store

_STATE_VERSION = 1
DAMAGED_STATE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)
"""What reading a state that is not ours may raise."""


class Sampler:
    """The base class of `AgentSampler`, `IndependentSampler` and `JointSampler`. Build one of those.

    Each takes these options, by keyword. One that makes no sense is refused at once. docs/semantics.md and
    docs/sampling.md define them exactly.

    Keyword Args:
        history (int | None): stack this many observations on a new axis, oldest first. By default there is no axis.
        padding (str): what stands before a life's first observation: "zeros", the default, or with "repeat" that
            observation.
        n_step (int): sum up to so many discounted rewards, within one life. The default is 1.
        gamma (float): the discount. The default is 0.99.
        delay (int | dict | None): the agent sees the world this many steps late; or a dict with every agent's delay.
        prev_action (bool): add the flattened previous action. It is off by default.
        return_to_go (bool): add the discounted sum of the rewards to the end of the life, as far as it is recorded.
            It is off by default. Not with `hindsight`.
        stride (int): draw only the steps with `t % stride == 0`. Their neighbours in a sequence are still all steps.
            The default is 1.
        hindsight (Hindsight | None): relabel goals.
        priority (Priority | None): draw by priority.
        selector (Selector | None): it chooses the steps: `Recent`, `Shuffled`, `Subset` or your own. Not with
            `priority`.
        transform (Callable | None): a function from `Batch` to `Batch`, for every batch that the sampler returns.
        seed (int | None): of the sampler's own random numbers. Equal seeds, data and calls give equal batches.
        device (Any): a torch device, for tensors there. The default, None, means the store's device, or NumPy arrays
            if it has none.

    Attributes:
        store (Store): the store that it reads.

    Examples:
        >>> batch = mr.AgentSampler(store, "a", history=2, n_step=2, gamma=0.5).all()
        >>> batch.obs.tolist()
        [[0, 0], [0, 1], [1, 2]]
        >>> batch.reward.tolist()  # 1 + 2 / 2, 2 + 3 / 2, and 3.
        [2.0, 3.5, 3.0]
        >>> batch.discount.tolist()
        [0.25, 0.25, 0.5]
    """

    _joint = False
    _agent_axis = True

    def __init__(self, store: Store, agents: list[Any] | None, given_agents: Any, options: Options) -> None:
        """`agents` is None for all. `given_agents` is the subclass's own argument, for building another like this."""
        if not isinstance(store, Store):
            raise TypeError(f"A sampler reads a Store, but got a {type(store).__name__}. A recorder's is env.store.")
        self.store = store
        self._options = options = checked_options(type(self).__name__, options)
        self._rings = rings = store.rings
        self._given_agents = given_agents
        agents = agents or store.agents
        self._numbers = [rings.schema.number_of(agent) for agent in agents]
        if len(set(self._numbers)) < len(agents):
            raise ValueError(f"Name each agent once, not {names_in_words(agents)}.")
        check_against_store(options, rings.schema, agents)

        lookback = [lookback_of(options, agent) for agent in agents]
        teams = [self._numbers] if self._joint else [[number] for number in self._numbers]
        pools = len(teams) if self._agent_axis else 1
        n_step = min(options["n_step"], rings.schema.ring_size)
        # Whether a team's episode goes on depends on all agents.
        self._reader = Reader(rings, None if self._joint else range(min(self._numbers), max(self._numbers) + 1))
        self._reader.refresh()
        self._drawable = DrawableSteps(self._reader, teams, pools, lookback, self._joint, n_step)
        self._on_stride = self._drawable if options["stride"] == 1 else self._drawable.twin(options["stride"])
        self._random = RandomStream(options["seed"])
        self._selection = self._new_selection()
        self._layout = self._new_layout()
        self._fetcher = self._new_fetcher(self._drawable, options)
        self._unread = UnreadSteps(self._drawable)
        self._acting: Fetcher | None = None

    def _new_fetcher(self, drawable: DrawableSteps, options: Options) -> Fetcher:
        is_listed = isinstance(self._given_agents, list) and not self._agent_axis
        return Fetcher(drawable, self._random, self._layout, options, is_listed)

    def _new_selection(self) -> Selection:
        if self._options["priority"] is not None:
            return Prioritized(self._on_stride, self._random, self._options["priority"])
        if self._options["selector"] is not None:
            return EachPool(self._on_stride, self._random, self._options["selector"])
        return Uniform(self._on_stride, self._random)

    def _new_layout(self) -> BatchLayout:
        schema = self._rings.schema
        options = self._options
        names = [schema.agents[number] for number in self._numbers]
        return BatchLayout(
            members=tuple(
                Member(name, schema.observation_spaces[name], schema.action_spaces[name], delay_of(options, name))
                for name in names
            ),
            agent_axis=self._agent_axis,
            joint=self._joint,
            has_steps=True,
            history=options["history"],
            padding=options["padding"],
            n_step=options["n_step"],
            state_space=schema.state_space,
            extras_space=spaces.Dict(list(schema.extras.items())),
            lane_of=functools.partial(lane_of, lanes=schema.lanes),
            store=self._rings.identity,
            orders=Orders(int(self._random.state[0])),
        )

    @property
    def agents(self) -> list[Any]:
        """The agents that it reads, in the order of a batch's agent axis or of `agent_index`."""
        return self._layout.agents

    @property
    def transform(self) -> Transform | None:
        """The function that every batch goes through, outside any lock. It can be set."""
        return self._options["transform"]

    @transform.setter
    def transform(self, transform: Transform | None) -> None:
        self._options["transform"] = checked_options(type(self).__name__, {"transform": transform})["transform"]

    @property
    def selectors(self) -> list[Selector]:
        """The copies of `selector` that are at work, one for each pool. Without a selector, none."""
        return self._selection.selectors if isinstance(self._selection, EachPool) else []

    def __len__(self) -> int:
        """The number of drawable steps; for an `IndependentSampler`, the least over its agents."""
        with self._reader.lock:
            self._on_stride.refresh()
            return self._on_stride.least

    def __repr__(self) -> str:
        changed = [f"{name}={value!r}" for name, value in changed_options(self._options).items()]
        return f"{type(self).__name__}({', '.join([names_in_words(self.agents), *changed])})"

    def on(self, store: Store) -> Self:
        """A new sampler with the same agents and options on another store, such as an evaluation's.

        Examples:
            >>> evaluation = mr.Store(store.observation_spaces, store.action_spaces, capacity=10)
            >>> evaluation.begin({"a": 7, "b": 8})
            >>> mr.AgentSampler(store, "a", history=2).on(evaluation).latest().obs.tolist()
            [0, 7]
        """
        agents = self.agents if self._agent_axis else self._given_agents
        build: Any = type(self)
        return build(store, agents, **self._options)

    # Drawing

    def sample(self, batch_size: int) -> Batch:
        """Draw steps with replacement. All drawable ones are equally likely, without `priority` or `selector`.

        Returns:
            A batch with the leading axes `[B]` or `[A, B]`. `obs` and `next_obs` are `[..., *obs_shape]`, or
            `[..., history, *obs_shape]`, oldest frame first. `reward` and `discount` are float32. `discount` is 0
            after a termination, not after a truncation.

        Raises:
            NotEnoughData: no step can be drawn yet.
            MemoryError: the batch would be larger than the memory that this process may use.

        Examples:
            >>> batch = mr.JointSampler(store, history=2).sample(32)
            >>> batch.obs.shape, batch.reward.shape
            ((2, 32, 2), (2, 32))
        """
        if type(batch_size) is not int or not 0 < batch_size <= self._fetcher.few_cells:
            batch_size = self._checked_size(batch_size)
        batch = self._selection.draw(batch_size, self._fetcher.steps, self._fetcher.lookback)
        return batch if self._options["transform"] is None else transformed(batch, self._options["transform"])

    def _checked_size(self, batch_size: int, *time: int) -> int:
        batch_size = whole_number("batch_size", batch_size, 1)
        if math.prod(time, start=batch_size) > self._fetcher.few_cells:
            self._fetcher.check_size(batch_size, *time)
        return batch_size

    def sample_sequences(self, batch_size: int, length: int, *, burn_in: int = 0) -> Batch:
        """Draw steps as `sample` does, each with its neighbours in the same life (joint: episode).

        The time axis has `burn_in + length` positions, and the drawn step stands at `burn_in`. `valid` marks
        the real steps; the rest are zeros, with masks all true.

        Examples:
            >>> sampler = mr.AgentSampler(store, "a", selector=mr.Recent(1))  # It always draws the newest step.
            >>> batch = sampler.sample_sequences(1, length=2, burn_in=1)
            >>> batch.reward.tolist(), batch.valid.tolist()
            ([[2.0, 3.0, 0.0]], [[True, True, False]])
        """
        length = whole_number("length", length, 1)
        burn_in = whole_number("burn_in", burn_in, 0)
        if type(batch_size) is not int or not 0 < batch_size * (burn_in + length) <= self._fetcher.few_cells:
            batch_size = self._checked_size(batch_size, burn_in + length)

        def fetch(picks: Picks, weights: np.ndarray | None) -> Batch:
            return self._fetcher.sequences(picks, weights, burn_in, length)

        batch = self._selection.draw(batch_size, fetch, self._fetcher.lookback + burn_in)
        return transformed(batch, self._options["transform"])

    def sample_episodes(self, batch_size: int, *, length: int | None = None, prioritized: bool = False) -> Batch:
        """Draw lives (joint: episodes) that have ended and are wholly held, all equally likely.

        Args:
            length: pad the time axis to this, instead of to the longest drawn.
            prioritized: draw in proportion to the priority of the first step, and give `weight`. Then
                `update_priorities(batch.index, errors)` takes one error for each episode.

        Raises:
            NotEnoughData: none has ended and is wholly held.
            ValueError: a drawn episode is longer than `length`, or the sampler has no priorities to draw by.

        Examples:
            >>> store.end()
            >>> mr.AgentSampler(store, "a").sample_episodes(1, length=4).reward.tolist()
            [[1.0, 2.0, 3.0, 0.0]]
        """
        length = None if length is None else whole_number("length", length, 1)
        batch_size = self._checked_size(batch_size, length or 1)
        by_priority = self._prioritized() if prioritized else None
        drawable = self._drawable

        def pick(n: int) -> list[np.ndarray]:
            """First steps, and their priorities if any."""
            if by_priority is None:
                return [draw_episodes(drawable, self._random, n)]
            index, priorities = by_priority.draw_among(list_episodes(drawable), n)
            return [drawable.look_up(index)[0], priorities]

        def pick_and_fetch() -> Batch:
            require_episodes(drawable)
            chosen = pick(batch_size)
            if self._reader.margin:
                replace_at_risk(self._reader, self._fetcher.lookback, pick, *chosen)
            weights = None if by_priority is None else importance_weights(chosen[1], by_priority.beta)
            return self._fetcher.episodes(chosen[0], weights, length)

        return self._attempt(pick_and_fetch)

    def _attempt(self, fetch: Callable[[], Batch]) -> Batch:
        return transformed(self._reader.attempt(fetch), self._options["transform"])

    def latest(self, lane: int | None = 0) -> Batch:
        """What to act on now, built as training inputs are. An agent that is not `alive` is zeros.

        Gives `obs`, `action_mask`, `state`, `prev_action`, the delay fields, `t` and `alive`. There is no `B` axis,
        unless `lane=None` asks for all lanes. Several agents give an `A` axis.

        Examples:
            >>> mr.JointSampler(store, history=2).latest().obs.tolist()  # [agents, history]
            [[2, 3], [2, 3]]
        """
        lane = None if lane is None else self._rings.schema.checked_lane(lane)
        if self._acting is None:  # It has a reader of its own, so that a collector never waits for a draw.
            drawable = self._drawable.twin(reader=Reader(self._rings, self._reader.agents))
            self._acting = self._new_fetcher(drawable, {**self._options, "hindsight": None})
        batch = self._acting.latest(lane)
        return transformed(batch, self._options["transform"])

    def prefetch(self, batch_size: int, depth: int = 2) -> Prefetcher:
        """An endless iterator of `sample(batch_size)`, drawn up to `depth` ahead on a background thread.

        End it with `close()`, or use it in a `with` block.

        Examples:
            >>> with mr.AgentSampler(store, "a").prefetch(32) as batches:
            ...     next(batches).size
            32
        """
        draw = functools.partial(self.sample, self._checked_size(batch_size))
        return Prefetcher(draw, depth, self._fetcher.device, self._reader.blocks_others)

    # Steps by their index

    def get(self, index: Any) -> Batch:
        """These steps, as `sample` gives them, but never relabelled or weighted.

        Args:
            index: integers shaped like `batch.index`: `[B]`, or `[A, B]` for an `IndependentSampler`.

        Raises:
            ValueError: `can_get` is false for one of them.

        Examples:
            >>> sampler = mr.AgentSampler(store, "a")
            >>> sampler.get(sampler.indices()[::-1]).obs.tolist()
            [2, 1, 0]
        """
        return self._attempt(lambda: self._fetcher.steps(self._picks_of(index), None, is_draw=False))

    def get_sequences(self, index: Any, length: int, *, burn_in: int = 0) -> Batch:
        """As `get`, for the sequences that `sample_sequences` gives around these steps.

        Examples:
            >>> sampler = mr.AgentSampler(store, "a")
            >>> sampler.get_sequences(sampler.indices(), length=2).reward.tolist()
            [[1.0, 2.0], [2.0, 3.0], [3.0, 0.0]]
        """
        length = whole_number("length", length, 1)
        burn_in = whole_number("burn_in", burn_in, 0)
        return self._attempt(lambda: self._fetcher.sequences(self._picks_of(index), None, burn_in, length, False))

    def can_get(self, index: Any) -> np.ndarray:
        """For any integers, whether `get` would take them now: a bool array of the same shape.

        It is false for a step that is overwritten, cleared or another agent's. On an `IndependentSampler`, the
        first axis is the agents'. An index from another store cannot be recognised.

        Examples:
            >>> sampler = mr.AgentSampler(store, "a")
            >>> index = sampler.indices()[:2]
            >>> sampler.can_get(index).tolist()
            [True, True]
            >>> store.clear()
            >>> sampler.can_get(index).tolist()
            [False, False]
        """
        index = as_index(index)
        pools = self._drawable.pools
        if self._is_independent and index.shape[:1] != (pools,):
            raise ValueError(f"index must have a row for each of the {pools} agents, but has shape {index.shape}.")
        with self._reader.lock:
            self._drawable.refresh()
            picks, _ = self._drawable.look_up(index.reshape(pools, index.size // pools))
        return (picks["count"] >= 0).reshape(index.shape)

    @property
    def _is_independent(self) -> bool:
        return self._agent_axis and not self._joint

    def _picks_of(self, index: Any) -> Picks:
        index = as_index(index)
        rows = index if self._is_independent else index[None]
        if rows.ndim != 2 or len(rows) != self._drawable.pools:
            wanted = f"({self._drawable.pools}, B)" if self._is_independent else "(B,)"
            advice = " Of a rollout, take batch.index[batch.valid]." if rows.ndim == 3 and len(rows) == 1 else ""
            raise ValueError(f"index must have shape {wanted}, as sample gives it, but has {index.shape}.{advice}")
        self._drawable.catch_up()
        picks, all_found = self._drawable.look_up(rows)
        if not all_found:
            raise not_drawable("index", rows, picks)
        return picks

    def write_back(self, batch: Batch, *, reward: Any = None, extras: Mapping[str, Tree] | None = None) -> None:
        """Rewrite the reward, or some extras, of a batch's steps in the store. Every sampler then sees the new values.

        Values are arrays or tensors shaped like the batch's own `reward` and `extras[name]`. Padding, burn-in
        positions, absent agents and steps that are gone are passed over. Of repeats the last wins. If the process
        is killed during the call, a shared store or one on disk may keep the new values of only some rows.

        Raises:
            ValueError: a value does not fit, the batch is from another store, or `reward` comes with a batch of
                `n_step > 1`. Nothing was stored.

        Examples:
            >>> sampler = mr.AgentSampler(store, "a")
            >>> batch = sampler.all()
            >>> sampler.write_back(batch, reward=batch.reward - 1)
            >>> sampler.all().reward.tolist()
            [0.0, 1.0, 2.0]
        """
        write_back(self._rings, values_of(batch), reward, extras)

    # Priorities

    def _prioritized(self) -> Prioritized:
        if not isinstance(self._selection, Prioritized):
            raise ValueError(NO_PRIORITIES)
        return self._selection

    @property
    def beta(self) -> float:
        """The exponent of the importance weights. Set it to anneal them. Only a sampler with `priority` has it."""
        if not isinstance(self._selection, Prioritized):
            raise AttributeError("This sampler has no beta: build it with priority=mr.Priority().")
        return self._selection.beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._prioritized().beta = number_between("beta", value, 0, sys.float_info.max)

    def priorities(self, index: Any) -> np.ndarray:
        """The present priorities of these steps, as float64 of the same shape. It is 0 for a step that is gone.

        Examples:
            >>> sampler = mr.AgentSampler(store, "a", priority=mr.Priority())
            >>> sampler.priorities(sampler.indices()).tolist()  # New steps have the highest so far, and at least 1.
            [1.0, 1.0, 1.0]
        """
        return self._prioritized().priorities(as_index(index))

    def update_priorities(self, index: Any, errors: Any) -> None:
        """Set the priorities of `batch.index` from `errors` of the same shape, arrays or tensors.

        A step that can no longer be drawn is passed over, and of repeated indices the last wins. With a selector,
        this calls its `update`.

        Raises:
            ValueError: an error is NaN or infinite, or the shapes differ. No priority was changed.

        Examples:
            >>> sampler = mr.AgentSampler(store, "a", priority=mr.Priority(alpha=1, epsilon=0))
            >>> index = sampler.indices()
            >>> sampler.update_priorities(index[:2], [0.5, -4.0])
            >>> sampler.priorities(index).tolist()
            [0.5, 4.0, 1.0]
        """
        self._selection.update(*checked_update(index, errors))

    # What it reads, and what it has done

    def moments(self, field: str = "obs") -> Any:
        """`(mean, std)` of "obs", "reward", "action" or "state" in float64, or with an agent axis a dict of those.

        They are of the values as stored, over all held steps in which the agent acted, whatever the sampler's options.
        A list of agents is pooled. For a Dict or Tuple space, `mean` and `std` have its parts.
        `Normalize` takes the result.

        Raises:
            NotEnoughData: an agent has no step.

        Examples:
            >>> mean, std = mr.AgentSampler(store, "a").moments("reward")
            >>> float(mean), round(float(std), 3)
            (2.0, 0.816)
        """
        reader = Reader(self._rings, self._reader.agents)
        reader.refresh()
        if not self._agent_axis:
            return moments(reader, self._numbers, field)
        return {agent: moments(reader, [n], field) for agent, n in zip(self.agents, self._numbers, strict=True)}

    def stats(self) -> dict[str, float]:
        """For a logger: `drawable`, which is `len`, `drawn`, and `replay_ratio`, which is `drawn / store.total_steps`.

        `drawn` counts the steps that the `sample` methods and `rollout` have given, without padding and burn-in. For
        an `IndependentSampler`, it is the mean over its agents.

        Examples:
            >>> sampler = mr.AgentSampler(store, "a")
            >>> batch = sampler.sample(6)
            >>> sampler.stats()
            {'drawable': 3, 'drawn': 6, 'replay_ratio': 2.0}
        """
        with self._reader.lock:
            drawn = self._fetcher.drawn // self._drawable.pools
            return {"drawable": len(self), "drawn": drawn, "replay_ratio": drawn / max(self.store.total_steps, 1)}

    # Resuming

    def _identity(self) -> list[Any]:
        return [type(self).__name__, self._numbers, self.store.lanes, self._options["priority"] is not None]

    def _rows_written(self) -> np.ndarray:
        return self._reader.cursors["head"][:, self._numbers]

    def state_dict(self) -> dict[str, Any]:
        """The random state, the priorities, `beta` and the next rollout's place, as plain Python values.

        It also has the count of `stats`, and what the selectors save.

        Examples:
            >>> sampler = mr.AgentSampler(store, "a")
            >>> state = sampler.state_dict()
            >>> first = sampler.sample(8)
            >>> sampler.load_state_dict(state)
            >>> sampler.sample(8).obs.tolist() == first.obs.tolist()
            True
        """
        with self._reader.lock:
            self._reader.refresh()
            return {
                "version": _STATE_VERSION,
                "sampler": self._identity(),
                "rows_written": self._rows_written().tolist(),
                "random": hex(self._random.state[0]),
                "orders": self._layout.orders.state(),
                "rollout": self._unread.state(),
                "drawn": self._fetcher.drawn,
                "priorities": None,
                **self._selection.state(),
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on where `state_dict()` was taken. The store must hold at least the steps that it had then.

        Raises:
            ValueError: the state is damaged, of another kind of sampler, or ahead of the store. Nothing was changed.
        """
        with self._reader.lock:
            self._reader.refresh()
            try:
                if state["version"] > _STATE_VERSION:
                    raise ValueError("it is from a newer release")
                if list(state["sampler"]) != self._identity():
                    raise ValueError("it is of another sampler class, or other agents, lanes or priority")
                written = self._rows_written()
                if (np.array(state["rows_written"], np.int64).reshape(written.shape) > written).any():
                    raise ValueError("it is ahead of the store; load the store that was saved with it")
                random = int(np.uint64(int(state["random"], 16)))
                # A state without these two is of a sampler that had given no rollout and no minibatches.
                orders = Orders.from_state(state["orders"]) if "orders" in state else Orders(random)
                place = self._unread.place_in(state["rollout"]) if "rollout" in state else self._unread.place
                drawn = whole_number("drawn", state.get("drawn", 0), 0)
                self._selection.load_state(state)
            except DAMAGED_STATE as error:
                raise ValueError(f"This state cannot be loaded: {error}. The sampler is unchanged.") from None
            self._random.restart(random)
            self._layout.orders.restart(orders)
            self._unread.place = place
            self._fetcher.drawn = drawn

    def __reduce__(self) -> tuple[Any, ...]:
        # The state is taken before the store is copied, so a writer cannot put it ahead of the copy.
        with self._reader.lock:
            state = self.state_dict()
            state.pop("selector", None)  # The selectors go themselves, since not all of them can save their state.
            selectors = copy.deepcopy(self.selectors)
        return _rebuild, (type(self), self.store, self._given_agents, self._options, state, selectors)


class SamplerParts(NamedTuple):
    """What adapters build on. It is kept off the sampler, whose names users' subclasses may need."""

    options: Options
    layout: BatchLayout
    drawable: DrawableSteps
    selection: Selection
    random: RandomStream
    fetcher: Fetcher


def parts_of(sampler: Sampler) -> SamplerParts:
    return SamplerParts(
        sampler._options, sampler._layout, sampler._drawable, sampler._selection, sampler._random, sampler._fetcher
    )


def _rebuild(
    kind: Any, store: Store, agents: Any, options: Options, state: dict[str, Any], selectors: list[Selector]
) -> Sampler:
    sampler = kind(store, agents, **options)
    sampler.load_state_dict(state)
    sampler.selectors[:] = selectors
    return sampler


def transformed(batch: Batch, transform: Transform | None) -> Batch:
    if transform is None:
        return batch
    result = transform(batch)
    if not isinstance(result, Batch):
        raise TypeError(f"transform must return a Batch, but returned a {type(result).__name__}.")
    return result
