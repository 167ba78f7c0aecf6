"""The three samplers, over all shards.

A draw takes two round trips. The first asks each shard for its total; each place in the batch is then given to a
shard in proportion; the second asks for that many draws. So the distribution is that of one big store.
"""

import contextlib
import functools
import threading
import uuid
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NoReturn, Unpack

import numpy as np

from marl_replay import sampling
from marl_replay.batch import Batch
from marl_replay.common import held_here, names_in_words, whole_number
from marl_replay.distributed.cluster import answers, running_ray
from marl_replay.distributed.merging import lane_in_service, merge
from marl_replay.distributed.service import ShardedStore, actors_of, schema_of
from marl_replay.errors import NotEnoughData
from marl_replay.rings import Backend, Rings
from marl_replay.sampling import (
    DAMAGED_STATE,
    MOST_PRIORITY,
    NO_PRIORITIES,
    Options,
    Prefetcher,
    Prioritized,
    checked_update,
    parts_of,
    transformed,
)
from marl_replay.schema import Agent
from marl_replay.store import Store


def _not_on_ray(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f"{name} does not work on a ShardedStore. Use Store.load on a shard's checkpoint.")

    return refuse


class _RemoteSampler:
    """The methods and options are those of `marl_replay.Sampler`. A shard that is down is left out meanwhile."""

    _kind: Any

    get = _not_on_ray("get")
    get_sequences = _not_on_ray("get_sequences")
    can_get = _not_on_ray("can_get")
    indices = _not_on_ray("indices")
    moments = _not_on_ray("moments")
    stats = _not_on_ray("stats")
    priorities = _not_on_ray("priorities")
    rollout = _not_on_ray("rollout")
    write_back = _not_on_ray("write_back")

    def __init__(self, store: ShardedStore, agents: Any, options: Options) -> None:
        if not isinstance(store, ShardedStore):
            raise TypeError(f"This sampler reads a ShardedStore, but got a {type(store).__name__}.")
        if options.get("selector") is not None:
            raise ValueError("selector does not work on a ShardedStore: no process has all its steps to choose from.")
        self.store = store
        # An ordinary sampler on an empty store checks the options, and has the layout of a batch.
        empty = Rings(replace(schema_of(store), lanes=1), Backend(warns_of_size=False))
        self._model: sampling.Sampler = self._kind(Store.from_rings(empty), agents, **options)
        self._parts = parts_of(self._model)
        width = schema_of(store).lanes // store.collectors
        lane_of = functools.partial(lane_in_service, shards=store.shards, collectors=store.collectors, width=width)
        self._layout = replace(self._parts.layout, lane_of=lane_of)
        model = self._model
        self._given_agents = (
            agents if self._kind is sampling.AgentSampler and not isinstance(agents, list) else model.agents
        )
        kind = self._kind
        pools = [self._given_agents]
        if kind is sampling.IndependentSampler:
            kind = sampling.AgentSampler
            pools = model.agents
        self._key = uuid.uuid4().hex
        self._description = running_ray().cloudpickle.dumps(
            (kind, pools, {**options, "device": None, "transform": None})
        )
        self._random = np.random.default_rng(self._parts.options["seed"])
        self._highest = np.ones(len(pools))
        self._updates: dict[int, Any] = {}
        self._lock = threading.RLock()
        weakref.finalize(self, _forget, actors_of(store), self._key).atexit = False

    @property
    def agents(self) -> list[Any]:
        return self._model.agents

    @property
    def beta(self) -> float:
        return self._model.beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._model.beta = value

    @property
    def transform(self) -> Callable[[Batch], Batch] | None:
        """It runs in this process, on the whole batch."""
        return self._model.transform

    @transform.setter
    def transform(self, transform: Callable[[Batch], Batch] | None) -> None:
        self._model.transform = transform

    def __repr__(self) -> str:
        return f"distributed.{self._model!r}"

    def _call(self, shard: int, method: str, *arguments: Any) -> Any:
        return actors_of(self.store)[shard].ask.remote(self._key, self._description, method, *arguments)

    def _finish_updates(self) -> None:
        updates, self._updates = self._updates, {}
        for highest in answers(updates, self.store.timeout).values():
            self._highest = np.maximum(self._highest, highest)

    def _totals(self, what: str, without: Iterable[int] = ()) -> np.ndarray:
        """`[pools, shards]`; zeros for a shard that is down."""
        self._finish_updates()
        totals = np.zeros((len(self._highest), self.store.shards))
        calls = {
            shard: self._call(shard, "totals", what, self._highest)
            for shard in range(self.store.shards)
            if shard not in without
        }
        for shard, values in answers(calls, self.store.timeout).items():
            totals[:, shard] = values
        return totals

    def __len__(self) -> int:
        with self._lock:
            return int(self._totals("steps").sum(1).min())

    def sample(self, batch_size: int) -> Batch:
        return self._draw("sample", "mass", whole_number("batch_size", batch_size, 1))

    def sample_sequences(self, batch_size: int, length: int, *, burn_in: int = 0) -> Batch:
        batch_size = whole_number("batch_size", batch_size, 1)
        burn_in = whole_number("burn_in", burn_in, 0)
        length = whole_number("length", length, 1)
        return self._draw("sample_sequences", "mass", batch_size, length=length, burn_in=burn_in)

    def sample_episodes(self, batch_size: int, *, length: int | None = None, prioritized: bool = False) -> Batch:
        batch_size = whole_number("batch_size", batch_size, 1)
        length = None if length is None else whole_number("length", length, 1)
        if prioritized and not isinstance(self._parts.selection, Prioritized):
            raise ValueError(NO_PRIORITIES)
        what = "episode_mass" if prioritized else "episodes"
        return self._draw("sample_episodes", what, batch_size, length=length, prioritized=prioritized)

    def prefetch(self, batch_size: int, depth: int = 2) -> Prefetcher:
        """An endless iterator of batches, fetched while the learner computes."""
        draw = functools.partial(self.sample, whole_number("batch_size", batch_size, 1))
        return Prefetcher(draw, depth, self._parts.options["device"], held_here(self._lock))

    def on(self, store: Store) -> sampling.Sampler:
        """An ordinary sampler with these options, on a local store or a collector's writer, for its `latest()`."""
        return self._model.on(store)

    def _draw(self, method: str, what: str, size: int | None, **arguments: Any) -> Batch:
        """`size` draws for each pool, or all steps. `what` is the total by which the shards get their shares."""
        if size is not None:
            time = (arguments.get("length") or 0) + arguments.get("burn_in", 0)
            self._parts.fetcher.check_size(size, *([time] if time else []))
        with self._lock:
            owners, drawn = self._ask_shards(method, what, size, arguments)
        if size is None:
            owners = np.repeat(list(drawn), [own[0].shape[0] for own in drawn.values()])[None]
        batch = merge(self._layout, drawn, owners, self.store.shards, getattr(self, "beta", 0.0))
        device = self._parts.options["device"]
        return transformed(batch if device is None else batch.to(device), self.transform)

    def _ask_shards(
        self, method: str, what: str, size: int | None, arguments: dict[str, Any]
    ) -> tuple[np.ndarray, dict[int, Any]]:
        """The shard of each place in the batch, `[pools, size]`, and each shard's draws."""
        down: set[int] = set()
        while True:  # Each round but the last finds one more shard down.
            totals = self._totals(what, down)
            if not totals.sum(1).all():
                raise NotEnoughData(f"No shard that is up has anything to draw for {names_in_words(self.agents)} yet.")
            owners = np.array([self._random.choice(len(row), size or 0, p=row / row.sum()) for row in totals])
            shares = np.array([np.bincount(row, minlength=self.store.shards) for row in owners])
            counts = totals.astype(int) if size is None else shares
            seeds = self._random.integers(2**62, size=self.store.shards)
            calls = {
                shard: self._call(shard, "draw", method, own.tolist(), int(seeds[shard]), arguments)
                for shard, own in enumerate(counts.T)
                if own.any()
            }
            drawn = answers(calls, self.store.timeout)
            missing = {shard for shard in calls if drawn.get(shard) is None}
            if not missing:
                return owners, drawn
            down |= missing

    def update_priorities(self, index: Any, errors: Any) -> None:
        """Send each error to its shard, without waiting. Steps drawn before a shard's restart are passed over."""
        selection = self._parts.selection
        if not isinstance(selection, Prioritized):
            raise ValueError(NO_PRIORITIES)
        index, errors = checked_update(index, errors)
        selection.check_errors(errors)
        index, owner = np.divmod(index, self.store.shards)
        with self._lock:
            self._finish_updates()
            self._updates = {
                shard: self._call(shard, "update", index[owner == shard], errors[owner == shard], self._highest)
                for shard in range(self.store.shards)
            }

    def _everywhere(self, method: str, arguments: list[tuple[Any, ...]]) -> list[Any]:
        self._finish_updates()
        results = answers({s: self._call(s, method, *own) for s, own in enumerate(arguments)}, self.store.timeout)
        if len(results) < len(arguments):
            raise RuntimeError("A shard is down. Try again once Ray has restarted it.")
        return list(results.values())

    def state_dict(self) -> dict[str, Any]:
        """The random state, `beta` and all shards' priorities. Take it before saving the store."""
        with self._lock:
            shards = self._everywhere("state", [()] * self.store.shards)
            own = {"random": self._random.bit_generator.state, "highest": self._highest.tolist()}
            return {**own, "model": self._model.state_dict(), "shards": shards}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random = np.random.default_rng(0)
        try:
            if len(state["shards"]) != self.store.shards:
                raise ValueError(f"it is not of a sampler over {self.store.shards} shards")
            random.bit_generator.state = state["random"]
            highest = np.array(state["highest"], np.float64).reshape(self._highest.shape)
            if not ((highest >= 1) & (highest <= MOST_PRIORITY)).all():
                raise ValueError("its priorities are damaged")
            shards = list(state["shards"])
            model_state = state["model"]
        except DAMAGED_STATE as error:
            raise ValueError(f"This state cannot be loaded: {error}. The sampler is unchanged.") from None
        with self._lock:
            self._everywhere("restore", [(own, False) for own in shards])
            self._model.load_state_dict(model_state)
            self._everywhere("restore", [(own, True) for own in shards])
            self._random = random
            self._highest = highest

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), self.store, self._given_agents, self._parts.options, self.state_dict())


def _rebuild(kind: Any, store: ShardedStore, agents: Any, options: Options, state: dict[str, Any]) -> Any:
    sampler = kind(store, agents, **options)
    sampler.load_state_dict(state)
    return sampler


def _forget(shards: list[Any], key: str) -> None:
    with contextlib.suppress(Exception):  # Ray may be gone already.
        running_ray()
        for shard in shards:
            shard.forget.remote(key)


class AgentSampler(_RemoteSampler):
    """`marl_replay.AgentSampler` over a `ShardedStore`."""

    _kind = sampling.AgentSampler

    def __init__(self, store: ShardedStore, agent: Agent | list[Any] | None = None, **options: Unpack[Options]) -> None:
        super().__init__(store, agent, options)

    def all(self) -> Batch:
        """Every drawable step once, shard after shard."""
        return self._draw("all", "steps", None)


class IndependentSampler(_RemoteSampler):
    """`marl_replay.IndependentSampler` over a `ShardedStore`."""

    _kind = sampling.IndependentSampler

    def __init__(self, store: ShardedStore, agents: Iterable[Agent] | None = None, **options: Unpack[Options]) -> None:
        super().__init__(store, agents, options)


class JointSampler(_RemoteSampler):
    """`marl_replay.JointSampler` over a `ShardedStore`."""

    _kind = sampling.JointSampler

    def __init__(self, store: ShardedStore, agents: Iterable[Agent] | None = None, **options: Unpack[Options]) -> None:
        super().__init__(store, agents, options)

    def all(self) -> Batch:
        """Every drawable step once, shard after shard."""
        return self._draw("all", "steps", None)
