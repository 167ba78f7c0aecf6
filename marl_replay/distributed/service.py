"""The handle of a sharded store."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from gymnasium import spaces

from marl_replay.common import number_between, whole_number
from marl_replay.distributed.cluster import answers, insist, running_ray
from marl_replay.distributed.shard import Setup, Shard
from marl_replay.distributed.writer import Writer
from marl_replay.files import (
    SERVICE,
    as_path,
    check_loadable,
    damaged,
    is_vacant,
    read_manifest,
    saved_kind,
    write_manifest,
)
from marl_replay.schema import Agent, Schema, make_schema, store_arguments
from marl_replay.store import PathLike

_COUNTS = ("steps", "total_steps", "lost_steps", "repeated_chunks", "takeovers", "restarts")


class ShardedStore:
    """Stores in Ray actors. Collector `i` has its own lanes in shard `i % shards`. The handle can be pickled.

    It is also a context manager, which calls `close`.

    Args:
        observation_spaces: as for `Store`.
        action_spaces: as for `Store`.
        capacity: rows per agent in all, split equally among the collectors' lanes.
        collectors: how many write here.
        shards: how many actors keep the rows. Every shard needs a collector.
        lanes: lanes per collector, for one that steps several environments.
        path: a new directory that all nodes can reach. A shard that dies restarts from what it kept there;
            without a path it restarts empty.
        checkpoint_every: seconds between a shard's checkpoints under `path`.
        on_disk: keep the stores in mapped files under `path` instead, so that the death of a shard's process loses
            next to nothing. They are flushed every `checkpoint_every` seconds.
        timeout: seconds after which a shard that does not answer counts as down.
        actor_options: for Ray's `.options(...)`. By default shards are spread, and reserve no CPU.
        **store_options: `state_space`, `extras`, `turn_based` and `compress`, as for `Store`.

    Raises:
        RuntimeError: Ray has not been started.

    Examples:
        >>> seen, actions = store.observation_spaces, store.action_spaces
        >>> with distributed.ShardedStore(seen, actions, capacity=100, collectors=2) as sharded:
        ...     for collector in range(2):
        ...         with sharded.writer(collector) as writer:
        ...             steps = writer.extend(store)
        ...     len(sharded)
        6
    """

    def __init__(
        self,
        observation_spaces: Mapping[Any, spaces.Space],
        action_spaces: Mapping[Any, spaces.Space],
        capacity: float,
        *,
        collectors: int,
        shards: int = 1,
        lanes: int = 1,
        path: PathLike | None = None,
        checkpoint_every: float = 300,
        on_disk: bool = False,
        timeout: float = 60,
        actor_options: Mapping[str, Any] | None = None,
        **store_options: Any,
    ) -> None:
        shards = whole_number("shards", shards, 1)
        lanes = whole_number("lanes", lanes, 1)
        collectors = whole_number("collectors", collectors, shards)
        schema = make_schema(observation_spaces, action_spaces, capacity, lanes=collectors * lanes, **store_options)
        if on_disk and path is None:
            raise ValueError("on_disk=True needs a path.")
        plan = {"collectors": collectors, "shards": shards, "on_disk": bool(on_disk)}
        self._start(schema, plan, path, None, checkpoint_every, timeout, actor_options)

    @classmethod
    def for_env(
        cls, env: Any, capacity: float, *, state: bool = False, agents: Iterable[Agent] | None = None, **options: Any
    ) -> Self:
        """A sharded store for collectors that each step an environment like this one.

        `state` and `agents` are as for `Store.for_env`, and `options` are those of `ShardedStore`.
        """
        observation_spaces, action_spaces, options = store_arguments(env, state, agents, options)
        return cls(observation_spaces, action_spaces, capacity, **options)

    @classmethod
    def load(
        cls,
        directory: PathLike,
        *,
        path: PathLike | None = None,
        checkpoint_every: float = 300,
        timeout: float = 60,
        actor_options: Mapping[str, Any] | None = None,
    ) -> Self:
        """Start a service from what `save` wrote, or from an earlier service's `path`.

        `path` is where this one keeps its own checkpoints. It may be `directory`, and must be if that was `on_disk`.

        Examples:
            >>> service.save("sharded")
            >>> with distributed.ShardedStore.load("sharded") as again:
            ...     len(again)
            3
        """
        source = as_path(directory)
        schema, body = read_manifest(source, SERVICE)
        _check_plan(source, body.get("plan"), schema)
        if body["plan"]["on_disk"] and (path is None or as_path(path) != source):
            raise ValueError(
                f"The stores in {directory} live on disk, so they go on there: pass path={str(directory)!r}."
            )
        service = object.__new__(cls)
        service._start(schema, body["plan"], path, source, checkpoint_every, timeout, actor_options)
        return service

    def _start(
        self,
        schema: Schema,
        plan: dict[str, Any],
        path: Any,
        source: Path | None,
        every: float,
        timeout: float,
        options: Any,
    ) -> None:
        ray = running_ray()
        self._schema = schema
        self._plan = plan
        self.shards = plan["shards"]
        self.collectors = plan["collectors"]
        self.timeout = number_between("timeout", timeout, 0, 1e9)
        every = number_between("checkpoint_every", every, 0, float("inf"))
        self._home = None if path is None else as_path(path)
        if self._home and self._home != source:
            self._describe(self._home, plan, replacing=False)
        actor = ray.remote(Shard).options(
            **{"num_cpus": 0, "scheduling_strategy": "SPREAD", "max_restarts": -1, **(options or {})}
        )
        self._shards = []
        for number in range(self.shards):
            seats = len(range(number, self.collectors, self.shards))
            width = schema.lanes // self.collectors
            home, seed_from = (place and place / f"shard-{number}" for place in (self._home, source))
            setup = Setup(replace(schema, lanes=seats * width), seats, home, plan["on_disk"], every, seed_from)
            self._shards.append(actor.remote(*setup.as_arguments(ray.cloudpickle.dumps)))
        try:
            ray.get([shard.start.remote() for shard in self._shards])
        except ray.exceptions.RayError as error:
            self.close()
            raise getattr(error, "cause", error) from None

    def _describe(self, directory: Path, plan: dict[str, Any], replacing: bool) -> None:
        check_loadable(self._schema, 0)
        if not is_vacant(directory):
            ours = replacing and saved_kind(directory) == SERVICE
            if not ours or read_manifest(directory, SERVICE)[1]["plan"] != plan:
                raise FileExistsError(
                    f"{directory} is not empty{' or a like service' * replacing}, so it was left alone."
                )
        directory.mkdir(parents=True, exist_ok=True)
        write_manifest(directory, SERVICE, self._schema, plan=plan)

    @property
    def agents(self) -> list[Any]:
        """The agents' names."""
        return list(self._schema.observation_spaces)

    @property
    def capacity(self) -> int:
        """Rows per agent, over all shards."""
        return self._schema.capacity

    def _seat(self, collector: int) -> tuple[Any, int]:
        if whole_number("collector", collector, 0) >= self.collectors:
            raise ValueError(f"collector must be from 0 to {self.collectors - 1}, but is {collector}.")
        seat, shard = divmod(int(collector), self.shards)
        return self._shards[shard], seat

    def writer(self, collector: int, *, chunk: int = 128, in_flight: int = 4, keep: int = 64) -> Writer:
        """The store that collector number `collector` records into.

        Args:
            chunk: calls per message. One is also sent at 8 MB, or by the first call a second after the last.
            in_flight: the most messages that the shard has yet to store; beyond, the collector waits.
            keep: rows per lane that stay in the collector, for `latest()` with history or delay.
        """
        sizes = (
            whole_number("keep", keep, 2),
            whole_number("chunk", chunk, 1),
            whole_number("in_flight", in_flight, 1),
        )
        return Writer(self._schema, *self._seat(collector), self._schema.lanes // self.collectors, *sizes)

    def release(self, collector: int) -> None:
        """Truncate the open episodes of a collector that has died and gets no replacement."""
        shard, seat = self._seat(collector)
        insist("claim", {shard: seat})

    def stats(self) -> dict[str, Any]:
        """Counts over the shards that are up, each shard's own under "shards", and the others under "down".

        The counts are "steps", "total_steps", "lost_steps", "repeated_chunks", "takeovers" and "restarts". Lost steps
        reached a shard, or were on their way, and are not in its store. See docs/distributed.md#when-something-dies.

        Examples:
            >>> stats = service.stats()
            >>> stats["steps"], stats["lost_steps"], stats["down"]
            (3, 0, [])
        """
        found = answers({number: shard.stats.remote() for number, shard in enumerate(self._shards)}, self.timeout)
        return {
            **{name: sum(shard[name] for shard in found.values()) for name in _COUNTS},
            "down": [number for number in range(self.shards) if number not in found],
            "shards": found,
        }

    def __len__(self) -> int:
        """The steps held by the shards that are up."""
        return self.stats()["steps"]

    @property
    def total_steps(self) -> int:
        """All steps ever added, over the shards that are up."""
        return self.stats()["total_steps"]

    def save(self, path: PathLike | None = None) -> None:
        """Checkpoint every shard, each atomically, under a directory that all nodes can reach; by default `path`."""
        target = self._home if path is None else as_path(path)
        if target is None:
            raise ValueError("This service was made without a path, so save needs one.")
        if target != self._home:
            self._describe(target, {**self._plan, "on_disk": False}, replacing=True)
        insist("save", {shard: target / f"shard-{number}" for number, shard in enumerate(self._shards)})

    def close(self) -> None:
        """End the shards. What they have not saved is gone."""
        for shard in self._shards:
            running_ray().kill(shard)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"ShardedStore({self.shards} shards, {self.collectors} collectors, capacity {self.capacity:,})"


def _check_plan(directory: Path, plan: Any, schema: Schema) -> None:
    kinds = {name: type(value) for name, value in plan.items()} if isinstance(plan, dict) else None
    is_plan = kinds == {"collectors": int, "shards": int, "on_disk": bool} and 0 < plan["shards"] <= plan["collectors"]
    if not is_plan or schema.lanes % plan["collectors"]:
        raise damaged(directory / "manifest.json", "does not describe a sharded store")
    if not all((directory / f"shard-{number}").is_dir() for number in range(plan["shards"])):
        raise damaged(directory, "lacks the folder of a shard")


def schema_of(store: ShardedStore) -> Schema:
    return store._schema  # noqa: SLF001


def actors_of(store: ShardedStore) -> list[Any]:
    """The Ray handle of each shard."""
    return store._shards  # noqa: SLF001
