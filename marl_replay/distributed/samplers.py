"""The three samplers, over all shards."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NoReturn, Unpack

import numpy as np

from marl_replay import sampling
from marl_replay.batch import Batch
from marl_replay.common import held_here, names_in_words, number_between, whole_number
from marl_replay.distributed.asking import Call, Forecast, Order, Shards
from marl_replay.distributed.cluster import running_ray
from marl_replay.distributed.merging import Merged, agent_in_service, lane_in_service, merge
from marl_replay.distributed.service import ShardedStore, schema_of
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

_CALLS_IN_FLIGHT = 2
_BATCHES_PER_CALL_AND_SHARD = 8
_MOST_BATCHES_PER_CALL = 256
_NBYTES_PER_CALL_AND_SHARD = 2 << 20


def _not_on_ray(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        """This does not work on a `ShardedStore`, and raises `NotImplementedError`."""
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
        description = running_ray().cloudpickle.dumps((kind, pools, {**options, "device": None, "transform": None}))
        self._shards = Shards(store, description, len(pools), self._parts.options["seed"], names_in_words(model.agents))

    @property
    def agents(self) -> list[Any]:
        """The agents that it reads."""
        return self._model.agents

    @property
    def beta(self) -> float:
        """The exponent of the importance weights. It can be set. Only a sampler with `priority` has it."""
        return self._model.beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._model.beta = value

    @property
    def transform(self) -> Callable[[Batch], Batch] | None:
        """The function that every batch goes through. It runs in this process, on the whole batch, and can be set."""
        return self._model.transform

    @transform.setter
    def transform(self, transform: Callable[[Batch], Batch] | None) -> None:
        self._model.transform = transform

    def __repr__(self) -> str:
        return f"distributed.{self._model!r}"

    def __len__(self) -> int:
        """The drawable steps of the shards that are up; for an `IndependentSampler`, the least over its agents."""
        return int(self._shards.totals("steps").sum(1).min())

    def sample(self, batch_size: int) -> Batch:
        """As `mr.Sampler.sample`. The distribution and the weights are those of one store with all shards' steps."""
        return self._draw("sample", "mass", whole_number("batch_size", batch_size, 1))

    def sample_sequences(self, batch_size: int, length: int, *, burn_in: int = 0) -> Batch:
        """As `mr.Sampler.sample_sequences`.

        Examples:
            >>> distributed.AgentSampler(service, "a").sample_sequences(4, length=2, burn_in=1).obs.shape
            (4, 3)
        """
        batch_size = whole_number("batch_size", batch_size, 1)
        burn_in = whole_number("burn_in", burn_in, 0)
        length = whole_number("length", length, 1)
        return self._draw("sample_sequences", "mass", batch_size, length=length, burn_in=burn_in)

    def sample_episodes(self, batch_size: int, *, length: int | None = None, prioritized: bool = False) -> Batch:
        """As `mr.Sampler.sample_episodes`.

        Examples:
            >>> distributed.AgentSampler(service, "a").sample_episodes(1).reward.tolist()
            [[1.0, 2.0, 3.0]]
        """
        batch_size = whole_number("batch_size", batch_size, 1)
        length = None if length is None else whole_number("length", length, 1)
        if prioritized and not isinstance(self._parts.selection, Prioritized):
            raise ValueError(NO_PRIORITIES)
        what = "episode_mass" if prioritized else "episodes"
        return self._draw("sample_episodes", what, batch_size, length=length, prioritized=prioritized)

    def prefetch(self, batch_size: int, depth: int = 2, *, per_call: int | None = None) -> Prefetcher:
        """An endless iterator of batches, fetched while the learner computes.

        A batch is chosen up to `depth + 2 * per_call` batches before its turn, by the steps and priorities of then.

        Args:
            per_call: how many batches one call to the shards fetches. By default 8 for each shard, but at most 256,
                and no more than fit 2 MB a shard.

        Examples:
            >>> with distributed.AgentSampler(service, "a").prefetch(32, per_call=4) as batches:
            ...     next(batches).size
            32
        """
        batch_size = whole_number("batch_size", batch_size, 1)
        per_call = self._batches_per_call(batch_size) if per_call is None else whole_number("per_call", per_call, 1)
        self._parts.fetcher.check_size(batch_size * per_call)
        if type(self).sample is _RemoteSampler.sample:
            batches = self._endless_batches(batch_size, per_call)
        else:  # A subclass that draws in its own way must be asked for each batch.
            batches = map(self.sample, itertools.repeat(batch_size))
        return Prefetcher(batches.__next__, depth, self._parts.fetcher.device, held_here(self._shards.lock))

    def _batches_per_call(self, batch_size: int) -> int:
        shards = self.store.shards
        fitting = _NBYTES_PER_CALL_AND_SHARD * shards // self._parts.fetcher.nbytes_of(batch_size)
        return max(min(_BATCHES_PER_CALL_AND_SHARD * shards, _MOST_BATCHES_PER_CALL, fitting), 1)

    def _endless_batches(self, batch_size: int, per_call: int) -> Iterator[Batch]:
        order = Order("mass", "sample", batch_size * per_call, {})
        calls: collections.deque[Call] = collections.deque()
        while True:
            while len(calls) < _CALLS_IN_FLIGHT:
                calls.append(self._shards.start(order))
            merged = self._merged(calls.popleft())
            for start in range(0, batch_size * per_call, batch_size):
                yield self._as_batch(merged, slice(start, start + batch_size) if per_call > 1 else None)

    def on(self, store: Store) -> sampling.Sampler:
        """An ordinary sampler with these options, on a local store or a collector's writer, for its `latest()`.

        Examples:
            >>> distributed.AgentSampler(service, "a", history=2).on(store).latest().obs.tolist()
            [2, 3]
        """
        return self._model.on(store)

    def _draw(self, method: str, what: str, size: int | None, **arguments: Any) -> Batch:
        """`size` draws for each pool, or all steps. `what` is the total by which the shards get their shares."""
        if size is not None:
            time = (arguments.get("length") or 0) + arguments.get("burn_in", 0)
            self._parts.fetcher.check_size(size, *([time] if time else []))
        return self._as_batch(self._merged(self._shards.start(Order(what, method, size, arguments))), None)

    def _merged(self, call: Call) -> Merged:
        owners, drawn = self._shards.finish(call)
        trims_time = call.order.method == "sample_episodes" and call.order.arguments["length"] is None
        return merge(self._layout, drawn, owners, self.store.shards, trims_time)

    def _as_batch(self, merged: Merged, draws: slice | None) -> Batch:
        batch = merged.weighted(getattr(self, "beta", 0.0), draws)
        device = self._parts.options["device"]
        return transformed(batch if device is None else batch.to(device), self.transform)

    def update_priorities(self, index: Any, errors: Any) -> None:
        """As `mr.Sampler.update_priorities`. The next draw counts them, but this does not wait.

        Steps drawn before a shard's restart are passed over.

        Examples:
            >>> sampler = distributed.AgentSampler(service, "a", priority=mr.Priority(alpha=1, epsilon=0))
            >>> sampler.update_priorities(sampler.all().index, [1e-9, 1.0, 1e-9])
            >>> sampler.sample(4).obs.tolist()
            [1, 1, 1, 1]
        """
        selection = self._parts.selection
        if not isinstance(selection, Prioritized):
            raise ValueError(NO_PRIORITIES)
        index, errors = checked_update(index, errors)
        selection.check_errors(errors)
        priorities = (np.abs(errors) + selection.options.epsilon) ** selection.options.alpha
        self._shards.update(index, errors, may_raise_highest=bool((priorities > self._highest_for(index)).any()))

    def _highest_for(self, index: np.ndarray) -> np.ndarray:
        """The highest priority of each step's pool."""
        highest = self._shards.highest
        if len(highest) == 1:
            return highest
        store = self.store
        schema = schema_of(store)
        by_agent = np.zeros(len(schema.agents))
        by_agent[[schema.numbers[agent] for agent in self.agents]] = highest
        width = schema.lanes // store.collectors
        return by_agent[agent_in_service(index, store.shards, store.collectors, width, len(by_agent))]

    def state_dict(self) -> dict[str, Any]:
        """The random state, `beta` and all shards' priorities. Take it before saving the store."""
        shards = self._shards
        with shards.lock:
            return {
                "shards": shards.ask_each("state", [()] * self.store.shards),
                "random": shards.random.bit_generator.state,
                "highest": shards.highest.tolist(),
                "forecasts": {what: [own.totals.tolist(), own.drift] for what, own in dict(shards.forecasts).items()},
                "model": self._model.state_dict(),
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on where `state_dict()` was taken.

        Raises:
            ValueError: the state is damaged, or of another sampler or number of shards. Nothing was changed.
        """
        random = np.random.default_rng(0)
        try:
            if len(state["shards"]) != self.store.shards:
                raise ValueError(f"it is not of a sampler over {self.store.shards} shards")
            random.bit_generator.state = state["random"]
            highest = np.array(state["highest"], np.float64).reshape(self._shards.highest.shape)
            if not ((highest >= 1) & (highest <= MOST_PRIORITY)).all():
                raise ValueError("its priorities are damaged")
            shape = (len(highest), self.store.shards)
            forecasts = {what: _saved_forecast(own, shape) for what, own in state.get("forecasts", {}).items()}
            shards = list(state["shards"])
            model_state = state["model"]
        except DAMAGED_STATE as error:
            raise ValueError(f"This state cannot be loaded: {error}. The sampler is unchanged.") from None
        with self._shards.lock:
            self._shards.ask_each("restore", [(own, False) for own in shards])
            self._model.load_state_dict(model_state)
            self._shards.ask_each("restore", [(own, True) for own in shards])
            vars(self._shards).update(random=random, highest=highest, forecasts=forecasts)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), self.store, self._given_agents, self._parts.options, self.state_dict())


def _rebuild(kind: Any, store: ShardedStore, agents: Any, options: Options, state: dict[str, Any]) -> Any:
    sampler = kind(store, agents, **options)
    sampler.load_state_dict(state)
    return sampler


def _saved_forecast(saved: Any, shape: tuple[int, int]) -> Forecast:
    totals = np.array(saved[0], np.float64).reshape(shape)
    if not (np.isfinite(totals.sum()) and (totals >= 0).all() and totals.sum(1).all()):
        raise ValueError("its totals of the shards are damaged")
    return Forecast(totals, number_between("drift", saved[1], 0, 1))


class AgentSampler(_RemoteSampler):
    """`mr.AgentSampler` over a `ShardedStore`, with the same options, but no `selector`.

    A shard that is down is left out meanwhile. `get`, `get_sequences`, `can_get`, `indices`, `moments`, `stats`,
    `priorities`, `rollout` and `write_back` raise `NotImplementedError`. For `latest`, use `on(writer)`.

    Examples:
        >>> distributed.AgentSampler(service, "a", n_step=2, gamma=0.5).all().reward.tolist()
        [2.0, 3.5, 3.0]
    """

    _kind = sampling.AgentSampler

    def __init__(self, store: ShardedStore, agent: Agent | list[Any] | None = None, **options: Unpack[Options]) -> None:
        super().__init__(store, agent, options)

    def all(self) -> Batch:
        """Every drawable step once, shard after shard."""
        return self._draw("all", "steps", None)


class IndependentSampler(_RemoteSampler):
    """`mr.IndependentSampler` over a `ShardedStore`. It has the methods of `distributed.AgentSampler`, except `all`.

    Examples:
        >>> distributed.IndependentSampler(service).sample(32).obs.shape
        (2, 32)
    """

    _kind = sampling.IndependentSampler

    def __init__(self, store: ShardedStore, agents: Iterable[Agent] | None = None, **options: Unpack[Options]) -> None:
        super().__init__(store, agents, options)


class JointSampler(_RemoteSampler):
    """`mr.JointSampler` over a `ShardedStore`. It has the methods of `distributed.AgentSampler`.

    Examples:
        >>> distributed.JointSampler(service).all().obs.tolist()
        [[0, 1, 2], [0, 1, 2]]
    """

    _kind = sampling.JointSampler

    def __init__(self, store: ShardedStore, agents: Iterable[Agent] | None = None, **options: Unpack[Options]) -> None:
        super().__init__(store, agents, options)

    def all(self) -> Batch:
        """Every drawable step once, shard after shard."""
        return self._draw("all", "steps", None)
