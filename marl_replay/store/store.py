"""The store: every agent's raw trajectory, each observation once."""

import dataclasses
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from marl_replay.batch import Device
from marl_replay.common import cached_property, names_in_words, size_in_words
from marl_replay.files import (
    SharedMemory,
    create_on_disk,
    follow_on_disk,
    load_checkpoint,
    reopen_on_disk,
    save_checkpoint,
)
from marl_replay.rings import (
    ADD,
    BEGIN,
    CLEAR,
    END,
    Backend,
    ColumnStorage,
    Rings,
    Snapshot,
    capture,
    moved,
    on_host,
    restore,
    stage_dicts,
)
from marl_replay.schema import DECLINED, Agent, Tree, make_schema, store_arguments
from marl_replay.store import bulk
from marl_replay.store.episodes import Episode, whole_episodes
from marl_replay.store.from_batches import masks_like_batch, write_arrays
from marl_replay.store.from_dicts import (
    AgentDict,
    Step,
    masks_in,
    stage_declined_step,
    stage_observations,
)
from marl_replay.store.views import Group, Views

PathLike = str | os.PathLike[str]


class Store(Views):
    """Replay memory for several agents: `[agents, capacity, ...]`, overwritten oldest first.

    A call stores everything or nothing. One writer per lane and any number of samplers may use a store at once,
    from different threads. With `shared` or `path`, they may be in the processes that `multiprocessing` hands it to.

    Memory is taken as the store fills. A store is also a context manager, which calls `close`.

    Args:
        observation_spaces: a Gymnasium space of fixed size for each agent. An agent's name is any hashable.
        action_spaces: likewise, for the same agents.
        capacity: rows per agent, rounded down to an equal share per lane. A step takes one row, and an
            episode's final observation one more.
        lanes: how many copies of the environment write here.
        state_space: the space of the global state, if it is recorded.
        extras: a space for each further field of an agent's step.
        turn_based: give each agent its own write position; `add` then names only those whose turn has come.
        path: a new directory, for a store that lives in memory-mapped files.
        shared: keep the store in shared memory, all of which is taken now.
        compress: keep observations of more than 512 bytes compressed, without loss.
        storage: a subclass of `ColumnStorage`, which keeps those observations in a way of its own instead.
        device: keep observations, state and extras in tensors on this torch device. All that memory is taken now.
            Samplers then return tensors there. Not with `path`, `shared`, `compress` or `storage`.
            See docs/device.md.

    Attributes:
        device (torch.device | None): where observations, state and extras are kept, or None for NumPy arrays.
        rings: the store's inside, for adapters (docs/architecture.md#packages). It may change between releases.

    Raises:
        MemoryError: the capacity cannot be reserved. Without `shared` or `device`, one beyond the machine's
            memory is only a warning.

    Examples:
        >>> store = mr.Store({"a": spaces.Discrete(9)}, {"a": spaces.Discrete(2)}, capacity=100)
        >>> store.begin({"a": 3})
        >>> store.add({"a": 1}, {"a": 4}, {"a": 0.5}, {"a": False}, {"a": False})
        >>> len(store), store.obs[0, :2].tolist()
        (1, [3, 4])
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
        shared: bool = False,
        compress: bool = False,
        storage: type[ColumnStorage] | None = None,
        device: Any = None,
    ) -> None:
        _check_storage(storage)
        device = _checked_device(device, path=path, shared=shared, compress=compress, storage=storage)
        schema = make_schema(
            observation_spaces,
            action_spaces,
            capacity,
            lanes=lanes,
            state_space=state_space,
            extras=extras,
            turn_based=turn_based,
            compress=compress or storage is not None,
        )
        if device is not None:
            schema = dataclasses.replace(schema, device=device)
        if path is not None:
            self.rings = create_on_disk(schema, path)
        else:
            self.rings = Rings(schema, SharedMemory.for_schema(schema) if shared else Backend(), storage)

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        ForkingPickler.register(cls, _for_other_process)

    @classmethod
    def for_env(
        cls, env: Any, capacity: float, *, state: bool = False, agents: Iterable[Agent] | None = None, **options: Any
    ) -> Self:
        """A store with an environment's agents and spaces: turn-based for AEC, a lane for each vector copy.

        Args:
            state: also take the environment's `state_space`.
            agents: as for `record`.
            **options: those of `Store`.

        Examples:
            >>> from marl_replay.envs import Counting
            >>> store = mr.Store.for_env(Counting(agents=2), capacity=100, lanes=4)
            >>> store.agents, store.lanes
            (['agent_0', 'agent_1'], 4)
        """
        observation_spaces, action_spaces, options = store_arguments(env, state, agents, options)
        return cls(observation_spaces, action_spaces, capacity, **options)

    @classmethod
    def from_arrays(
        cls,
        obs: Tree,
        action: Tree,
        reward: Any,
        terminated: Any,
        truncated: Any = None,
        *,
        agents: Iterable[Agent] | None = None,
        next_obs: Tree = None,
        alive: Any = None,
        action_mask: Tree = None,
        next_action_mask: Tree = None,
        state: Tree = None,
        next_state: Tree = None,
        extras: Mapping[Any, Tree] | None = None,
        observation_space: Any = None,
        action_space: Any = None,
        capacity: float | None = None,
        progress: bool = False,
        **store_options: Any,
    ) -> Self:
        """A store just large enough for episodes that are laid end to end.

        Without `agents`, the arrays are one agent's, `[T, ...]`. With them, each is `[T, A, ...]`, or a dict by agent
        of `[T, ...]`. They are read a few megabytes at a time, so they may be memory-mapped.
        docs/offline.md#from-arrays says where an episode ends.

        Args:
            reward: `[T]` is everyone's. The same holds for `terminated`, `truncated` and `alive`.
            terminated: like the other flags, 0 or 1 in any dtype.
            next_obs: without it, a truncated life's last row is its final observation, and no step.
            state: `[T, ...]`, as is `next_state`.
            extras: `{name: array}`.
            observation_space: one for all, or a dict by agent. Without one, it is inferred, with floats as float32.
            action_space: likewise, but integer actions need theirs.
            capacity: for a store with room for more. One that is too small is refused.
            progress: show a bar on a terminal.
            **store_options: those of `Store`. With a `device`, the store is filled on the host and then moved.

        Raises:
            ValueError: an array does not fit the others or its space. The message names it.

        Examples:
            >>> ends = [False, True, True]
            >>> store = mr.Store.from_arrays([10, 11, 20], [0, 1, 1], [1, 2, 3], ends, action_space=spaces.Discrete(2))
            >>> [episode["agent_0"].obs.tolist() for episode in store.episodes()]
            [[10, 11, 0], [20, 0]]
        """
        fields = {
            "obs": obs,
            "action": action,
            "reward": reward,
            "terminated": terminated,
            "truncated": truncated,
            "next_obs": next_obs,
            "alive": alive,
            "action_mask": action_mask,
            "next_action_mask": next_action_mask,
            "state": state,
            "next_state": next_state,
        }
        arrays = bulk.Arrays(fields, extras, agents, observation_space, action_space, capacity, progress)
        others = {name: store_options.get(name) for name in ("path", "shared", "compress", "storage")}
        device = _checked_device(store_options.pop("device", None), **others)
        store = bulk.read_arrays(arrays, cls, store_options)
        if device is not None:
            store.rings = moved(store.rings, device)
        return store

    @classmethod
    def from_rings(cls, rings: Rings) -> Self:
        """A store around existing rings. This is for adapters, as is `store.rings`, and may change between releases."""
        store = object.__new__(cls)
        store.rings = rings
        return store

    # What it holds

    @property
    def agents(self) -> list[Any]:
        """The agents' names, in the order of the agent axis of `add_batch`."""
        return list(self.rings.schema.agents)

    @property
    def observation_spaces(self) -> dict[Any, spaces.Space]:
        """Each agent's observation space."""
        return dict(self.rings.schema.observation_spaces)

    @property
    def action_spaces(self) -> dict[Any, spaces.Space]:
        """Each agent's action space."""
        return dict(self.rings.schema.action_spaces)

    @property
    def state_space(self) -> spaces.Space | None:
        """The space of the global state, or None if it is not recorded."""
        return self.rings.schema.state_space

    @property
    def extra_spaces(self) -> dict[str, spaces.Space]:
        """The space of each extra, by name. It is empty if none are declared."""
        return dict(self.rings.schema.extras)

    @property
    def turn_based(self) -> bool:
        """Whether each agent has its own write position."""
        return self.rings.schema.turn_based

    @property
    def lanes(self) -> int:
        """How many copies of the environment write here."""
        return self.rings.schema.lanes

    @property
    def capacity(self) -> int:
        """Rows per agent, over all lanes. It is a multiple of `lanes`."""
        return self.rings.schema.capacity

    @cached_property  # So a subclass may still have an attribute of this name.
    def device(self) -> Any:
        """The `torch.device` that keeps observations, state and extras, or None."""
        return None if self.rings.schema.device is None else self.rings.device_columns.device.device

    @property
    def nbytes(self) -> int:
        """The bytes when full, on the host and a device. Compressed observations count with the size they have now."""
        self.rings.catch_up()
        return self.rings.schema.nbytes + self.rings.schema.device_nbytes + self.rings.storages.nbytes

    def __len__(self) -> int:
        """The environment steps held, over all lanes; in a turn-based store, all agents' steps."""
        return self.rings.steps_held

    @property
    def total_steps(self) -> int:
        """All steps ever added, counted as `len` does. Overwritten and cleared ones count too."""
        return self.rings.steps_ever

    @property
    def groups(self) -> list[Group]:
        """One `Group` for each set of agents whose observations and actions agree in shape and dtype."""
        return [Group(self.rings, number) for number in range(len(self.rings.schema.groups))]

    def group(self, agent: Agent) -> Group:
        """The views of the agents whose shapes and dtypes are this one's.

        Examples:
            >>> seen = {"a": spaces.Discrete(9), "b": spaces.Box(0, 1, (4,))}
            >>> store = mr.Store(seen, store.action_spaces, capacity=100)
            >>> store.group("b").obs.shape
            (1, 100, 4)
        """
        schema = self.rings.schema
        return Group(self.rings, schema.groups.index(schema.records[schema.number_of(agent)].agents))

    def episodes(self) -> Iterator[Episode]:
        """Copies of the episodes that have ended and are wholly held: lane by lane, oldest first.

        Examples:
            >>> list(store.episodes())  # The only episode is still open.
            []
            >>> store.end()
            >>> [episode["a"].reward.tolist() for episode in store.episodes()]
            [[1.0, 2.0, 3.0]]
        """
        return whole_episodes(self.rings)

    def __repr__(self) -> str:
        schema = self.rings.schema
        traits = {
            "turn-based": schema.turn_based,
            "state": schema.state_space is not None,
            f"extras {names_in_words(schema.extras)}": schema.extras,
            "compressed": schema.compress,
            f"on {schema.device}": schema.device is not None,
            "on disk": self.rings.backend.durable,
            "shared": isinstance(self.rings.backend, SharedMemory),
        }
        lines = [
            f"Store({len(self):,} steps, capacity {self.capacity:,}, {self.lanes} lane{'s' * (self.lanes > 1)}, "
            + ", ".join([size_in_words(self.nbytes), *(trait for trait, holds in traits.items() if holds)])
            + ")"
        ]
        for (first, *_), names in zip(schema.groups, schema.group_names, strict=True):
            obs = schema.specs["obs"][first]
            action = schema.specs["action"][first]
            lines.append(f"  {names_in_words(names)}: obs {obs}, action {action}")
        return "\n".join(lines)

    # Writing one lane

    def begin(
        self, observations: AgentDict, infos: AgentDict | None = None, *, state: Tree = None, lane: int = 0
    ) -> None:
        """Start an episode with what `reset()` returned. The lane's open lives are truncated.

        Args:
            observations: `{agent: observation}`, for the agents that are there at the start.
            infos: `{agent: info}`. An "action_mask" is read from it.
            state: the global state, if the store has a `state_space`.

        Examples:
            >>> store.begin({"a": 7, "b": 8})
            >>> sampler = mr.JointSampler(store)
            >>> sampler.latest().obs.tolist(), sampler.all()["a"].truncated.tolist()
            ([7, 8], [False, False, True])
        """
        rings = self.rings
        lane = rings.schema.checked_lane(lane)
        with rings.settling(lambda: rings.schema.masks_like(masks_in(rings.schema, observations, infos))):
            writer = rings.writer()
            with writer.in_use:
                stage_observations(writer, BEGIN, lane, observations, infos, state)
                rings.commit(writer)

    def add(
        self,
        actions: AgentDict,
        observations: AgentDict,
        rewards: AgentDict,
        terminations: AgentDict,
        truncations: AgentDict,
        infos: AgentDict | None = None,
        *,
        state: Tree = None,
        extras: AgentDict | None = None,
        lane: int = 0,
    ) -> None:
        """Store what `step()` took and returned. Values are copied.

        An agent that is not alive starts a life if it is given an observation and no flag; otherwise its
        entries are ignored. `extras` is `{agent: {name: value}}`; what it lacks is read from `infos`. The key
        `"__all__"` in either dict of flags is every living agent's. An agent that terminates needs no observation.

        In a turn-based store, name only those whose turn has come round: the action that each took last, what it sees
        now, and its reward in between.

        Raises:
            ValueError: a value is missing or does not fit, or no episode is open. Nothing was stored.

        Examples:
            >>> store.add({"a": 0, "b": 1}, {"a": 4}, {"a": 0.5, "b": -1}, {"b": True}, {})  # "b" terminates.
            >>> mr.JointSampler(store, gamma=0.5).all().discount[:, -1].tolist()
            [0.5, 0.0]
        """
        rings = self.rings
        schema = rings.schema
        if type(lane) is not int or not 0 <= lane < schema.lanes:
            lane = schema.checked_lane(lane)
        writer = rings.writer()
        with writer.in_use:
            path = writer.dict_path
            staged = stage_dicts.run(
                path, ADD, lane, actions, observations, rewards, terminations, truncations, infos, extras, state
            )
            if staged == DECLINED:
                step = Step(actions, observations, rewards, terminations, truncations, infos, extras)
                stage_declined_step(writer, lane, step, state)
            rings.commit(writer)

    def end(self, *, lane: int = 0) -> None:
        """Truncate the lane's open lives at their last stored observation, without starting an episode.

        Examples:
            >>> store.end()
            >>> mr.AgentSampler(store, "a").all().truncated.tolist()
            [False, False, True]
        """
        self.rings.commit_without_values(END, np.array([self.rings.schema.checked_lane(lane)]))

    def clear(self) -> None:
        """Make every held step undrawable. Open lives go on, with their history.

        Examples:
            >>> store.clear()
            >>> len(store), mr.AgentSampler(store, "a", history=2).latest().obs.tolist()
            (0, [2, 3])
        """
        self.rings.commit_without_values(CLEAR, np.arange(self.lanes))

    # Writing many lanes

    def begin_batch(
        self,
        observations: Tree,
        *,
        action_masks: Tree = None,
        state: Tree = None,
        present: Any = None,
        lanes: Any = None,
    ) -> None:
        """`begin` for many lanes at once. The arguments are those of `add_batch`.

        Examples:
            >>> store = mr.Store(store.observation_spaces, store.action_spaces, capacity=100, lanes=3)
            >>> store.begin_batch(np.array([[1, 2], [3, 4], [5, 6]]))  # [lanes, agents]
            >>> mr.AgentSampler(store, "b").latest(lane=None).obs.tolist()
            [2, 4, 6]
        """
        rings = self.rings
        arrays = (lanes, present, observations, action_masks, state, None, None, None, None, None)
        with rings.settling(lambda: masks_like_batch(rings.schema, action_masks)):
            write_arrays(rings, BEGIN, arrays)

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

        Each may also be a dict by agent of `[N, ...]`. An agent that the observations leave out is not `present`.
        Observations, state and extras that are tensors on the store's device stay there. The other tensors there come
        to the host together, so the call waits for the device once at most.

        Args:
            actions: `[N, A, *shape]`, or dicts and tuples of such arrays. If the store has several groups, a list
                with one entry per group of `groups`.
            observations: likewise.
            action_masks: likewise.
            rewards: `[N, A]`, or `[N]` for the whole team.
            terminations: likewise.
            truncations: likewise.
            extras: `{name: [N, A, *shape]}`, or a list of those per group.
            state: `[N, *shape]`.
            present: bool `[N, A]`, who is given an observation; by default everyone. Clear it for a dead
                agent, or its placeholder starts a new life.
            lanes: the `N` lanes, each once; by default all, in order. With a bool mask over all lanes, an array may
                also have a row for every lane, of which only the chosen ones are read.

        Raises:
            ValueError: as `add`. Nothing was stored, in any lane.

        Examples:
            >>> store = mr.Store(store.observation_spaces, store.action_spaces, capacity=100, lanes=3)
            >>> zeros = np.zeros((3, 2), int)  # [lanes, agents]
            >>> store.begin_batch(zeros)
            >>> store.add_batch(zeros, zeros + 1, [10, 20, 30], [False] * 3, [False] * 3)
            >>> mr.AgentSampler(store, "a").all().reward.tolist()
            [10.0, 20.0, 30.0]
        """
        write_arrays(
            self.rings,
            ADD,
            (lanes, present, observations, action_masks, state, actions, rewards, terminations, truncations, extras),
        )

    # Writing whole episodes

    def extend(self, source: "Store | Iterable[Episode]", *, fill: Mapping[str, Tree] | None = None) -> int:
        """Copy whole episodes, each into the lane with the fewest rows written of those without an open life.

        A store's open episodes arrive truncated. Those whose start is gone are left out, with a warning. An extra or
        a state that this store does not declare is not copied. A full store gives up its oldest rows.

        Args:
            source: a store, or any iterable of episodes. See docs/offline.md#merging-filtering-and-splitting.
            fill: a value for each extra that the source lacks.

        Returns:
            The steps copied, as `len` counts them.

        Raises:
            ValueError: a value is missing or does not fit, or every lane has an open life. Nothing was stored.

        Examples:
            >>> wider = mr.Store(store.observation_spaces, store.action_spaces, capacity=100, lanes=4)
            >>> wider.extend(store)
            3
        """
        return bulk.extend(self.rings, source.rings if isinstance(source, Store) else source, fill)

    # Keeping it

    def to(self, device: Any) -> "Store":
        """A copy of the store as of one moment, on a torch device, or with None in NumPy arrays in memory.

        Raises:
            MemoryError: the device has no room for it.

        Examples:
            >>> mr.AgentSampler(store.to("cpu"), "a").all().obs
            tensor([0, 1, 2])
        """
        return Store.from_rings(moved(self.rings, _checked_device(device)))

    def save(self, path: PathLike) -> None:
        """Write a checkpoint directory, atomically: whatever happens, an earlier one at `path` stays whole.

        Writers go on meanwhile. It holds the store as of one moment, less the oldest rows that they overwrite first.
        Observations that `compress` or a `storage` keeps are saved in LZ4. A store on a device is first copied to the
        host, and writers wait for that.

        Raises:
            FileExistsError: `path` holds something that is not a checkpoint.

        Examples:
            >>> store.save("checkpoint")
            >>> len(mr.Store.load("checkpoint"))
            3
        """
        save_checkpoint(on_host(self.rings), path)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        capacity: float | None = None,
        mmap: bool = False,
        storage: type[ColumnStorage] | None = None,
        shared: bool = False,
        device: Any = None,
    ) -> Self:
        """Read a checkpoint. `add` then continues an open episode, and `begin` truncates it.

        Args:
            capacity: grow the store, or shrink it to its newest rows.
            mmap: map the files instead of reading them. Such a store is read-only. Compressed observations are
                unpacked into a temporary file first.
            storage: as for `Store`. Any checkpoint loads into any kind of column.
            shared: as for `Store`.
            device: as for `Store`.

        Raises:
            CheckpointError: a file is damaged, missing or of a newer format.

        Examples:
            >>> store.save("checkpoint")
            >>> smaller = mr.Store.load("checkpoint", capacity=3)  # Two steps, and the newest observation.
            >>> mr.AgentSampler(smaller, "a").all().obs.tolist()
            [1, 2]
        """
        _check_storage(storage)
        device = _checked_device(device, mmap=mmap, storage=storage, shared=shared)
        rings = load_checkpoint(path, capacity, mmap, storage, shared)
        return cls.from_rings(rings if device is None else moved(rings, device))

    @classmethod
    def open(cls, path: PathLike, *, readonly: bool = False) -> Self:
        """Reopen a store made with `path=`, with every `add` that had returned before its process ended.

        Args:
            readonly: change no file, and follow what another program writes. See docs/processes.md.

        Raises:
            RuntimeError: the store has a writer, and `readonly` is false.

        Examples:
            >>> with mr.Store(store.observation_spaces, store.action_spaces, 100, path="replay") as on_disk:
            ...     on_disk.extend(store)
            3
            >>> with mr.Store.open("replay") as again:
            ...     len(again)
            3
        """
        return cls.from_rings(follow_on_disk(path) if readonly else reopen_on_disk(path))

    def close(self) -> None:
        """Flush a store on disk and stop writing to it in this process. Other stores need no closing."""
        self.rings.backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a store in memory with the same rows, wherever the original lives. It keeps a device."""
        if get_spawning_popen() is not None and self.rings.backend.is_shared:  # As with cloudpickle, for a new process.
            return _arrive, self.rings.backend.for_other_process(self.rings)
        return _from_snapshot, (capture(on_host(self.rings)), self.rings.schema.device)


def _for_other_process(store: Store) -> Any:
    """How `multiprocessing` pickles a store. One that other processes can see arrives as the same store."""
    rings = store.rings
    has_own_way = type(store).__reduce__ is not Store.__reduce__ or type(store).__reduce_ex__ is not Store.__reduce_ex__
    if has_own_way or not rings.backend.is_shared:
        return store.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    return _arrive, rings.backend.for_other_process(rings)


ForkingPickler.register(Store, _for_other_process)


def _arrive(function: Callable[..., Rings], arguments: tuple[Any, ...]) -> Store:
    return Store.from_rings(function(*arguments))


def _from_snapshot(snapshot: Snapshot, device: str | None = None) -> Store:
    rings = restore(snapshot)
    return Store.from_rings(rings if device is None else moved(rings, device))


def _checked_device(device: Any, **others: object) -> str | None:
    """Its full name. `others` are the options that a store on a device cannot have."""
    if device is None:
        return None
    if given := [f"{name}=" for name, value in others.items() if value]:
        raise ValueError(f"device= keeps values in tensors, so it cannot be combined with {' or '.join(given)}.")
    return Device(device).name


def _check_storage(storage: object) -> None:
    if storage is not None and not (isinstance(storage, type) and issubclass(storage, ColumnStorage)):
        raise ValueError(f"storage must be a subclass of mr.ColumnStorage or None, but is {storage!r}.")
