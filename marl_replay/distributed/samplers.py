"""The three samplers, over all shards.

A draw takes two round trips. The first asks each shard for its total; each place in the batch is then given to a
shard in proportion; the second asks for that many draws. So the distribution is that of one big store.
"""

import contextlib
import functools
import threading
import uuid
import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from marl_replay import sampling
from marl_replay._util import names_in_words, whole_number
from marl_replay.distributed import merge
from marl_replay.distributed.cluster import answers, running_ray
from marl_replay.distributed.service import ShardedStore
from marl_replay.errors import NotEnoughData
from marl_replay.sampling import Batch
from marl_replay.sampling import plan as requests
from marl_replay.sampling.options import Keywords
from marl_replay.sampling.plan import Request
from marl_replay.sampling.prefetch import Prefetcher
from marl_replay.sampling.priority import check_errors, checked_update, weigh
from marl_replay.store import Store
from marl_replay.store.core import Core
from marl_replay.store.layout import Layout
from marl_replay.store.memory import Quiet
from marl_replay.store.spaces import Agent


class _RemoteSampler:
    """The methods and options are those of `marl_replay.Sampler`. A shard that is down is left out meanwhile."""

    _kind: Any

    def __init__(self, store: ShardedStore, agents: Any, options: Keywords) -> None:
        if not isinstance(store, ShardedStore):
            raise TypeError(f"This sampler reads a ShardedStore, but got a {type(store).__name__}.")
        self.store = store
        # An ordinary sampler on an empty store checks the options, and knows the form of a batch.
        self._model: sampling.Sampler = self._kind(
            Store._around(Core(replace(store._schema, lanes=1), Quiet())), agents, **options
        )
        model, self._masks_known = self._model, False
        independent = self._kind is sampling.IndependentSampler
        kind, pools = (sampling.AgentSampler, model.agents) if independent else (self._kind, [model._listed])
        self._key = uuid.uuid4().hex
        self._recipe = running_ray().cloudpickle.dumps((kind, pools, {**options, "device": None}))
        self._random, self._highest = np.random.default_rng(model._options.seed), np.ones(len(pools))
        self._updates: dict[int, Any] = {}
        self._lock = threading.RLock()
        weakref.finalize(self, _forget, store._shards, self._key).atexit = False

    @property
    def agents(self) -> list[Any]:
        return self._model.agents

    @property
    def beta(self) -> float:
        return self._model.beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._model.beta = value

    def __repr__(self) -> str:
        return f"distributed.{self._model!r}"

    def _call(self, shard: int, method: str, *arguments: Any) -> Any:
        return self.store._shards[shard].ask.remote(self._key, self._recipe, method, *arguments)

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
        return self._draw("sample", requests.STEPS, "mass", whole_number("batch_size", batch_size, 1))

    def sample_sequences(self, batch_size: int, length: int, *, burn_in: int = 0) -> Batch:
        sizes = (
            whole_number("batch_size", batch_size, 1),
            whole_number("burn_in", burn_in, 0),
            whole_number("length", length, 1),
        )
        return self._draw("sample_sequences", requests.SEQUENCES, "mass", *sizes)

    def sample_episodes(self, batch_size: int) -> Batch:
        return self._draw("sample_episodes", requests.EPISODES, "episodes", whole_number("batch_size", batch_size, 1))

    def prefetch(self, batch_size: int, depth: int = 2) -> Prefetcher:
        """An endless iterator of batches, fetched while the learner computes."""
        draw = functools.partial(self.sample, whole_number("batch_size", batch_size, 1))
        return Prefetcher(draw, whole_number("depth", depth, 1))

    def on(self, store: Store) -> sampling.Sampler:
        """An ordinary sampler with these options, on a local store or a collector's writer, for its `latest()`."""
        return self._model.on(store)

    def _draw(self, method: str, request: Request, what: str, size: int | None, *arguments: int) -> Batch:
        """`size` draws for each pool, or all steps."""
        down: set[int] = set()
        with self._lock:
            while True:  # Each round but the last finds one more shard down.
                totals = self._totals(what, down)
                if not totals.sum(1).all():
                    raise NotEnoughData(
                        f"No shard that is up has anything to draw for {names_in_words(self.agents)} yet."
                    )
                owners = np.array([self._random.choice(len(row), size or 0, p=row / row.sum()) for row in totals])
                counts = (
                    totals.astype(int)
                    if size is None
                    else np.array([np.bincount(row, minlength=totals.shape[1]) for row in owners])
                )
                seeds = self._random.integers(2**62, size=self.store.shards)
                calls = {
                    shard: self._call(shard, "draw", method, own.tolist(), int(seeds[shard]), *arguments)
                    for shard, own in enumerate(counts.T)
                    if own.any()
                }
                drawn = answers(calls, self.store.timeout)
                missing = {shard for shard in calls if drawn.get(shard) is None}
                if not missing and self._learn_masks(next(iter(drawn))):
                    break
                down |= missing or {next(iter(drawn))}
            if size is None:
                owners = np.repeat(list(drawn), [len(own[0][0]["index"][0][0]) for own in drawn.values()])[None]
            return self._merge(request, owners, drawn)

    def _learn_masks(self, shard: int) -> bool:
        """Masks that come in infos are only known once something has been written."""
        if not self._masks_known:
            for masks in answers({shard: self.store._shards[shard].masks.remote()}, self.store.timeout).values():
                core, self._masks_known = self._model._core, True
                core.adopt(Layout(replace(core.layout.schema, info_masks=masks)))
        return self._masks_known

    def _merge(self, request: Request, owners: np.ndarray, drawn: dict[int, Any]) -> Batch:
        model, shards = self._model, self.store.shards
        pieces: list[Any] = [
            (shard, pool, *piece) for shard, own in drawn.items() for pool, piece in enumerate(own) if piece
        ]
        time = [max(fields["valid"][0][0].shape[-1] for _, _, fields, _ in pieces)] if request.timed else []
        sheet = model._size(request, (owners.shape[1], *time)).sheet
        block = np.empty(sheet.nbytes, np.uint8)
        arrays, priorities = sheet.cut(block), np.empty(owners.shape)
        if request is requests.EPISODES:
            merge.pad(sheet.form, arrays)
        for shard, pool, fields, mass in pieces:
            positions = np.flatnonzero(owners[pool] == shard)
            merge.place(sheet.form, arrays, fields, pool, positions)
            if mass is not None:
                priorities[pool, positions] = mass[0]
        index = arrays[sheet.numbers["index"]].reshape(owners.shape)
        index[:] = index * shards + owners
        if "weight" in sheet.numbers:
            weigh(priorities, self.beta, arrays[sheet.numbers["weight"]].reshape(owners.shape))
        return Batch(sheet, block, arrays, model._device)

    def update_priorities(self, index: Any, errors: Any) -> None:
        """Send each error to its shard, without waiting. Steps drawn before a shard's restart are passed over."""
        options = self._model._prioritised().options
        index, errors = checked_update(index, errors)
        check_errors(errors, options)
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
        if len(state.get("shards", ())) != self.store.shards:
            raise ValueError(
                f"This state is not of a sampler over {self.store.shards} shards. The sampler is unchanged."
            )
        with self._lock:
            for commit in (False, True):
                self._everywhere("restore", [(own, commit) for own in state["shards"]])
            self._model.load_state_dict(state["model"])
            self._random.bit_generator.state, self._highest = state["random"], np.array(state["highest"])

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), self.store, self._model._listed, vars(self._model._options), self.state_dict())


def _rebuild(kind: Any, store: ShardedStore, agents: Any, options: Keywords, state: dict[str, Any]) -> Any:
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

    def __init__(
        self, store: ShardedStore, agent: Agent | list[Any] | None = None, **options: Unpack[Keywords]
    ) -> None:
        super().__init__(store, agent, options)

    def all(self) -> Batch:
        """Every drawable step once, shard after shard."""
        return self._draw("all", requests.ALL, "steps", None)


class IndependentSampler(_RemoteSampler):
    """`marl_replay.IndependentSampler` over a `ShardedStore`."""

    _kind = sampling.IndependentSampler

    def __init__(self, store: ShardedStore, agents: Iterable[Agent] | None = None, **options: Unpack[Keywords]) -> None:
        super().__init__(store, agents, options)


class JointSampler(_RemoteSampler):
    """`marl_replay.JointSampler` over a `ShardedStore`."""

    _kind = sampling.JointSampler

    def __init__(self, store: ShardedStore, agents: Iterable[Agent] | None = None, **options: Unpack[Keywords]) -> None:
        super().__init__(store, agents, options)

    def all(self) -> Batch:
        """Every drawable step once, shard after shard."""
        return self._draw("all", requests.ALL, "steps", None)
