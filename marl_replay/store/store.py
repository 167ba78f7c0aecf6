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

    Args:
        observation_spaces, action_spaces: a Gymnasium space of fixed size for each agent.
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

    Raises:
        MemoryError: the capacity cannot be reserved. Without `shared` or `device`, one beyond the machine's
            memory is only a warning.

    Example:
        >>> store = Store({"a": spaces.Discrete(9)}, {"a": spaces.Discrete(2)}, capacity=100)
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

        `state=True` takes the environment's `state_space`. `options` are those of `Store`.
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
        """A store just large enough for episodes that are laid end to end. docs/offline.md says where one ends.

        Without `agents`, the arrays are one agent's, `[T, ...]`. With them, each is `[T, A, ...]`, or a dict by agent
        of `[T, ...]`. They are read a few megabytes at a time, so they may be memory-mapped.

        Args:
            reward, terminated, truncated, alive: `[T]` is everyone's. A flag is 0 or 1, in any dtype.
            next_obs: without it, a truncated life's last row is its final observation, and no step.
            state, next_state: `[T, ...]`.
            extras: `{name: array}`.
            observation_space, action_space: one for all, or a dict by agent. Without one, it is inferred, with floats
                as float32. Integer actions need theirs.
            capacity: for a store with room for more. One that is too small is refused.
            progress: show a bar on a terminal.
            store_options: those of `Store`. With a `device`, the store is filled on the host and then moved.

        Raises:
            ValueError: an array does not fit the others or its space. The message names it.

        Example:
            >>> ends = [False, True, True]
            >>> store = Store.from_arrays([10, 11, 20], [0, 1, 1], [1, 2, 3], ends, action_space=spaces.Discrete(2))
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
        """A store around existing rings. This is for adapters, as is `store.rings`."""
        store = object.__new__(cls)
        store.rings = rings
        return store

    # What it holds

    @property
    def agents(self) -> list[Any]:
        return list(self.rings.schema.agents)

    @property
    def observation_spaces(self) -> dict[Any, spaces.Space]:
        return dict(self.rings.schema.observation_spaces)

    @property
    def action_spaces(self) -> dict[Any, spaces.Space]:
        return dict(self.rings.schema.action_spaces)

    @property
    def state_space(self) -> spaces.Space | None:
        return self.rings.schema.state_space

    @property
    def extra_spaces(self) -> dict[str, spaces.Space]:
        return dict(self.rings.schema.extras)

    @property
    def turn_based(self) -> bool:
        return self.rings.schema.turn_based

    @property
    def lanes(self) -> int:
        return self.rings.schema.lanes

    @property
    def capacity(self) -> int:
        return self.rings.schema.capacity

    @cached_property  # So a subclass may still have an attribute of this name.
    def device(self) -> Any:
        """The `torch.device` that keeps observations, state and extras, or None."""
        return None if self.rings.schema.device is None else self.rings.device_columns.device.device

    @property
    def nbytes(self) -> int:
        """The size when full, on the host and a device. Compressed observations count with the size they have now."""
        self.rings.catch_up()
        return self.rings.schema.nbytes + self.rings.schema.device_nbytes + self.rings.storages.nbytes

    def __len__(self) -> int:
        """The environment steps held, over all lanes; in a turn-based store, all agents' steps."""
        return self.rings.steps_held

    @property
    def total_steps(self) -> int:
        """All steps ever added."""
        return self.rings.steps_ever

    @property
    def groups(self) -> list[Group]:
        return [Group(self.rings, number) for number in range(len(self.rings.schema.groups))]

    def group(self, agent: Agent) -> Group:
        """The views of the agents whose shapes and dtypes are this one's."""
        schema = self.rings.schema
        return Group(self.rings, schema.groups.index(schema.records[schema.number_of(agent)].agents))

    def episodes(self) -> Iterator[Episode]:
        """Copies of the episodes that have ended and are wholly held: lane by lane, oldest first."""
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
        """Start an episode with what `reset()` returned. The lane's open lives are truncated."""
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
        "__all__" in either dict of flags is every living agent's. An agent that terminates needs no observation.

        Raises:
            ValueError: a value is missing or does not fit, or no episode is open. Nothing was stored.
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
        """Truncate the lane's open lives at their last stored observation, without starting an episode."""
        self.rings.commit_without_values(END, np.array([self.rings.schema.checked_lane(lane)]))

    def clear(self) -> None:
        """Make every held step undrawable. Open lives go on, with their history."""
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
        """`begin` for many lanes at once. The arguments are those of `add_batch`."""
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
            actions, observations, action_masks: `[N, A, *shape]`, or dicts and tuples of such arrays. If the
                store has several groups, each is a list with one entry per group of `groups`.
            rewards, terminations, truncations: `[N, A]`, or `[N]` for the whole team.
            extras: `{name: [N, A, *shape]}`, or a list of those per group.
            state: `[N, *shape]`.
            present: bool `[N, A]`, who is given an observation; by default everyone. Clear it for a dead
                agent, or its placeholder starts a new life.
            lanes: the `N` lanes, each once; by default all, in order. With a bool mask over all lanes, an array may
                also have a row for every lane, of which only the chosen ones are read.

        Raises:
            ValueError: as `add`. Nothing was stored, in any lane.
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
            fill: a value for each extra that the source lacks.

        Returns:
            The steps copied, as `len` counts them.

        Raises:
            ValueError: a value is missing or does not fit, or every lane has an open life. Nothing was stored.

        Example:
            >>> wider = Store(store.observation_spaces, store.action_spaces, capacity=100, lanes=4)
            >>> wider.extend(store)
            3
        """
        return bulk.extend(self.rings, source.rings if isinstance(source, Store) else source, fill)

    # Keeping it

    def to(self, device: Any) -> "Store":
        """A copy of the store as of one moment, on a torch device, or with None in NumPy arrays in memory.

        Raises:
            MemoryError: the device has no room for it.

        Example:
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
            shared, device: as for `Store`.

        Raises:
            CheckpointError: a file is damaged, missing or of a newer format.
        """
        _check_storage(storage)
        device = _checked_device(device, mmap=mmap, storage=storage, shared=shared)
        rings = load_checkpoint(path, capacity, mmap, storage, shared)
        return cls.from_rings(rings if device is None else moved(rings, device))

    @classmethod
    def open(cls, path: PathLike, *, readonly: bool = False) -> Self:
        """Reopen a store made with `path=`, with every `add` that had returned before its process ended.

        Args:
            readonly: change no file, and follow what another program writes.

        Raises:
            RuntimeError: the store has a writer, and `readonly` is false.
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
