"""The store: every agent's raw trajectory, each observation once."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from marl_replay._util import names_in_words, size_in_words
from marl_replay.store import checkpoint, commit, disk, rows, snapshot
from marl_replay.store.core import Core
from marl_replay.store.environments import store_arguments
from marl_replay.store.episodes import Episode, walk
from marl_replay.store.layout import MASK, make_schema
from marl_replay.store.masks import settle_masks
from marl_replay.store.memory import Memory
from marl_replay.store.quick import stage_arrays, stage_dicts
from marl_replay.store.spaces import Agent, Tree
from marl_replay.store.stage import no_episode, refusal
from marl_replay.store.views import Group, Views

ByAgent = Mapping[Any, Any]
PathLike = str | os.PathLike[str]


class Store(Views):
    """Replay memory for several agents: `[agents, capacity, ...]`, overwritten oldest first.

    A call stores everything or nothing. One writer per lane and any number of samplers may use a store from
    different threads; they take turns on one lock.

    Args:
        observation_spaces, action_spaces: a Gymnasium space of fixed size for each agent.
        capacity: rows per agent, rounded down to equal blocks per lane. A step takes one row, and an
            episode's final observation one more.
        lanes: how many copies of the environment write here.
        state_space: the space of the global state, if it is recorded.
        extras: a space for each further field of an agent's step.
        turn_based: give each agent its own write position; `add` then names only those whose turn has come.
        path: a new directory, for a store that lives in memory-mapped files.
        compress: keep observations of more than 512 bytes compressed, without loss.

    Raises:
        MemoryError: the capacity cannot be reserved. One beyond the machine's memory is only a warning.
    """

    def __init__(
        self,
        observation_spaces: Mapping[Any, spaces.Space],
        action_spaces: Mapping[Any, spaces.Space],
        capacity: float,
        *,
        lanes: int = 1,
        state_space: spaces.Space | None = None,
        extras: Mapping[str, spaces.Space] | None = None,
        turn_based: bool = False,
        path: PathLike | None = None,
        compress: bool = False,
    ) -> None:
        options: Any = {"state_space": state_space, "extras": extras, "turn_based": turn_based, "compress": compress}
        schema = make_schema(observation_spaces, action_spaces, capacity, lanes=lanes, **options)
        self._core = Core(schema, Memory()) if path is None else disk.create(schema, path)

    @classmethod
    def for_env(
        cls, env: Any, capacity: float, *, state: bool = False, agents: Iterable[Agent] | None = None, **options: Any
    ) -> Self:
        """A store with an environment's agents and spaces: turn-based for AEC, a lane for each vector copy.

        `state=True` takes the environment's `state_space`. `options` are those of `Store`.
        """
        seen, done, options = store_arguments(env, state, agents, options)
        return cls(seen, done, capacity, **options)

    @classmethod
    def _around(cls, core: Core) -> Self:
        store = object.__new__(cls)
        store._core = core
        return store

    # What it holds

    @property
    def agents(self) -> list[Any]:
        return list(self._core.layout.agents)

    @property
    def observation_spaces(self) -> dict[Any, spaces.Space]:
        return dict(self._core.layout.schema.observation_spaces)

    @property
    def action_spaces(self) -> dict[Any, spaces.Space]:
        return dict(self._core.layout.schema.action_spaces)

    @property
    def state_space(self) -> spaces.Space | None:
        return self._core.layout.schema.state_space

    @property
    def extra_spaces(self) -> dict[str, spaces.Space]:
        return dict(self._core.layout.schema.extras)

    @property
    def turn_based(self) -> bool:
        return self._core.layout.schema.turn_based

    @property
    def lanes(self) -> int:
        return self._core.lanes

    @property
    def capacity(self) -> int:
        return self._core.lanes * self._core.block

    @property
    def nbytes(self) -> int:
        """The size of the store when full. Compressed observations count with the size they have now."""
        with self._core.lock:
            return self._core.full_size() + sum(frames.nbytes for frames in self._core.frames.values())

    def __len__(self) -> int:
        """The environment steps held, over all lanes; in a turn-based store, all agents' steps."""
        return sum(self._core.cursors[:, 0, rows.STEPS_HELD].tolist())

    @property
    def total_steps(self) -> int:
        """All steps ever added."""
        return sum(self._core.cursors[:, 0, rows.STEPS_EVER].tolist())

    @property
    def groups(self) -> list[Group]:
        return [Group(self._core, number) for number in range(len(self._core.layout.groups))]

    def group(self, agent: Agent) -> Group:
        """The views of the agents whose shapes and dtypes are this one's."""
        number = self._core.layout.number_of(agent)
        return next(group for group in self.groups if number in group._members())

    def episodes(self) -> Iterator[Episode]:
        """Copies of the episodes that have ended and are wholly held: lane by lane, oldest first."""
        return walk(self._core)

    def __repr__(self) -> str:
        schema = self._core.layout.schema
        traits = {
            "turn-based": schema.turn_based,
            "state": schema.state_space is not None,
            f"extras {names_in_words(schema.extras)}": schema.extras,
            "compressed": schema.compress,
            "on disk": self._core.memory.durable,
        }
        lines = [
            f"Store({len(self):,} steps, capacity {self.capacity:,}, {self.lanes} lane{'s' * (self.lanes > 1)}, "
            + ", ".join([size_in_words(self.nbytes), *(trait for trait, holds in traits.items() if holds)])
            + ")"
        ]
        for agents in (group.agents for group in self.groups):
            obs, action = self._core.layout.specs["obs"], self._core.layout.specs["action"]
            number = self._core.layout.numbers[agents[0]]
            lines.append(f"  {names_in_words(agents)}: obs {obs[number]}, action {action[number]}")
        return "\n".join(lines)

    # Writing one lane

    def _lane(self, lane: Any) -> int:
        if isinstance(lane, bool) or not isinstance(lane, int | np.integer) or not 0 <= lane < self._core.lanes:
            raise ValueError(f"lane must be from 0 to {self._core.lanes - 1}, but is {lane!r}.")
        return int(lane)

    def _alive(self, lane: int) -> list[int]:
        return self._core.cursors[lane, :, rows.ALIVE].tolist()

    def begin(self, observations: ByAgent, infos: ByAgent | None = None, *, state: Tree = None, lane: int = 0) -> None:
        """Start an episode with what `reset()` returned. The lane's open lives are truncated."""
        core, lane = self._core, self._lane(lane)
        with core.lock:
            if not core.memory.refusal and not core.started:
                given = (infos or {}).items()
                settle_masks(core, {agent: info.get(MASK) for agent, info in given if isinstance(info, Mapping)})
            core.stage.observations(commit.BEGIN, lane, observations, infos, state)
            core.commit()

    def add(
        self,
        actions: ByAgent,
        observations: ByAgent,
        rewards: ByAgent,
        terminations: ByAgent,
        truncations: ByAgent,
        infos: ByAgent | None = None,
        *,
        state: Tree = None,
        extras: ByAgent | None = None,
        lane: int = 0,
    ) -> None:
        """Store what `step()` took and returned. Values are copied.

        An agent that is not alive starts a life if it is given an observation and no flag; otherwise its
        entries are ignored. `extras` is `{agent: {name: value}}`; what it lacks is read from `infos`.

        Raises:
            ValueError: a value is missing or does not fit, or no episode is open. Nothing was stored.
        """
        core = self._core
        if type(lane) is not int or not 0 <= lane < core.lanes:
            lane = self._lane(lane)
        with core.lock:
            stage = core.stage
            if extras or not stage_dicts.call(
                core.quick, lane, actions, observations, rewards, terminations, truncations
            ):
                alive = self._alive(lane)
                if not any(alive):
                    raise no_episode(lane)
                stage.step(lane, alive, (actions, observations, rewards, terminations, truncations), infos, extras)
            if state is not None or stage.has_state:
                stage.put_state(state)
            core.commit()

    def end(self, *, lane: int = 0) -> None:
        """Truncate the lane's open lives at their last stored observation, without starting an episode."""
        self._signal(commit.END, self._lane(lane), 1)

    def clear(self) -> None:
        """Make every held step undrawable. Open lives go on, with their history."""
        self._signal(commit.CLEAR, np.arange(self.lanes), self.lanes)

    def _signal(self, operation: int, lanes: Any, count: int) -> None:
        core = self._core
        with core.lock:
            core.stage.start(operation, lanes, count)
            core.stage.fields["given"][:count] = False
            core.commit(count)

    def _amend(self, agent: Agent, observation: Tree, info: Any, state: Tree, lane: int) -> None:
        """Replace the final observation of the turn-based life that ended last."""
        with self._core.lock:
            self._core.stage.observations(commit.AMEND, lane, {agent: observation}, {agent: info}, state)
            self._core.commit()

    # Writing many lanes

    def _start_batch(self, operation: int, lanes: Any, present: Any, masks: Tree, state: Tree) -> int:
        core, stage = self._core, self._core.stage
        if lanes is None:
            lanes = stage.all_lanes
        else:
            lanes = np.asarray(lanes)
            listed = lanes.tolist() if lanes.ndim == 1 and (lanes.dtype.kind in "iu" or not lanes.size) else [-1]
            if listed and (min(listed) < 0 or max(listed) >= core.lanes or len(set(listed)) < len(listed)):
                raise refusal(f"lanes must be different numbers from 0 to {core.lanes - 1}, but is {lanes}")
        count = len(lanes)
        stage.start(operation, lanes, count)
        if present is None:
            stage.fields["given"][:count] = True
        else:
            stage.put_scalars("given", present, count)
        if core.layout.schema.info_masks:
            stage.put_masks(masks, count)
        elif masks is not None:
            raise refusal("action_masks were given, but the store's first begin had none")
        if state is not None or stage.has_state:
            stage.put_state(state, (count,))
        return count

    def begin_batch(
        self,
        observations: Tree,
        *,
        action_masks: Tree = None,
        state: Tree = None,
        present: Any = None,
        lanes: Any = None,
    ) -> None:
        """`begin` for many lanes at once. The arguments are those of `add_batch`."""
        core = self._core
        with core.lock:
            if not core.memory.refusal and not core.started:
                per_group = action_masks if len(self.groups) > 1 and isinstance(action_masks, list) else [action_masks]
                pairs = zip(self.groups, per_group, strict=False)
                settle_masks(core, {agent: masks for group, masks in pairs for agent in group.agents}, lead=2)
            count = self._start_batch(commit.BEGIN, lanes, present, action_masks, state)
            core.stage.put_arrays("obs", observations, count)
            core.commit(count)

    def add_batch(
        self,
        actions: Tree,
        observations: Tree,
        rewards: Any,
        terminations: Any,
        truncations: Any,
        *,
        action_masks: Tree = None,
        state: Tree = None,
        extras: Tree = None,
        present: Any = None,
        lanes: Any = None,
    ) -> None:
        """`add` for `N` lanes at once, from arrays `[N, A, ...]` with agents in the order of `agents`.

        Args:
            actions, observations, action_masks: `[N, A, *shape]`, or dicts and tuples of such arrays. If the
                store has several groups, each is a list with one entry per group of `groups`.
            rewards, terminations, truncations: `[N, A]`.
            extras: `{name: [N, A, *shape]}`, or a list of those per group.
            state: `[N, *shape]`.
            present: bool `[N, A]`, who is given an observation; by default everyone. Clear it for a dead
                agent, or its placeholder starts a new life.
            lanes: the `N` lanes, each once; by default all, in order.

        Raises:
            ValueError: as `add`. Nothing was stored, in any lane.
        """
        core = self._core
        if action_masks is state is extras is present is lanes is None and not core.stage.has_state:
            with core.lock:
                if stage_arrays.call(core.quick, actions, observations, rewards, terminations, truncations):
                    return core.commit(core.lanes)
        self._add_batch(
            commit.ADD,
            actions,
            observations,
            rewards,
            terminations,
            truncations,
            action_masks,
            state,
            extras,
            present,
            lanes,
        )

    def _add_batch(
        self,
        operation: int,
        actions: Tree,
        observations: Tree,
        rewards: Any,
        terminations: Any,
        truncations: Any,
        masks: Tree = None,
        state: Tree = None,
        extras: Tree = None,
        present: Any = None,
        lanes: Any = None,
    ) -> None:
        core = self._core
        with core.lock:
            count, stage = self._start_batch(operation, lanes, present, masks, state), core.stage
            stage.put_arrays("action", actions, count)
            stage.put_arrays("obs", observations, count)
            stage.put_scalars("reward", rewards, count)
            stage.put_scalars("terminated", terminations, count)
            stage.put_scalars("truncated", truncations, count)
            if core.layout.schema.extras:
                stage.put_arrays("extras", extras, count)
            elif extras:
                raise refusal("extras were given, but the store declares none")
            core.commit(count)

    # Keeping it

    def save(self, path: PathLike) -> None:
        """Write a checkpoint directory, atomically: whatever happens, an earlier one at `path` stays whole.

        Raises:
            FileExistsError: `path` holds something that is not a checkpoint.
        """
        checkpoint.save(self._core, path)

    @classmethod
    def load(cls, path: PathLike, *, capacity: float | None = None, mmap: bool = False) -> Self:
        """Read a checkpoint. `add` then continues an open episode, and `begin` truncates it.

        Args:
            capacity: grow the store, or shrink it to its newest rows.
            mmap: map the files instead of reading them. Such a store is read-only.

        Raises:
            CheckpointError: a file is damaged, missing or of a newer format.
        """
        return cls._around(checkpoint.load(path, capacity, mmap))

    @classmethod
    def open(cls, path: PathLike) -> Self:
        """Reopen a store made with `path=`, with every `add` that had returned before its process ended."""
        return cls._around(disk.reopen(path))

    def close(self) -> None:
        """Flush a store on disk and let another writer open it. Other stores need no closing."""
        self._core.memory.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a store in memory with the same rows, wherever the original lives."""
        return _restore, snapshot.capture(self._core)


def _restore(*parts: Any) -> Store:
    return Store._around(snapshot.restore(*parts))
