"""A remote sampler's calls to its shards.

Each place of a batch goes to a shard in proportion to the shards' totals, which gives the distribution of one big
store. The totals come back with the draws. So a call asks each shard for its share by the last totals, and a few more,
and the places are then given out by the new totals. Only a shard that falls short is asked a second time.
"""

import contextlib
import math
import threading
import uuid
import weakref
from typing import Any, NamedTuple

import numpy as np

from marl_replay.distributed.cluster import answers, running_ray
from marl_replay.distributed.service import ShardedStore, actors_of
from marl_replay.distributed.source import Answer, Draws, News
from marl_replay.errors import NotEnoughData

_LEAST_SLACK = 0.02
_MOST_WAITING_ERRORS = 1 << 20


class Order(NamedTuple):
    """What to draw: `size` for each pool, or with None everything. `what` names the totals that share it out."""

    what: str
    method: str
    size: int | None
    arguments: dict[str, Any]


class Forecast(NamedTuple):
    totals: np.ndarray
    """`[pools, shards]`."""
    drift: float
    """How far the border between two shards' shares has moved, at most, from the totals before."""


class Call(NamedTuple):
    """An order that is on its way."""

    order: Order
    fractions: np.ndarray
    """`[pools, size]`: for each place, where among the shards' shares it lies."""
    seeds: list[int]
    pending: dict[int, Any]


class Shards:
    """Any thread may call it. A shard that is down is left out meanwhile.

    Attributes:
        highest: for each pool, the highest priority that any shard has given.
        forecasts: the newest totals of each kind.
        lock: it is not held while draws are awaited.
    """

    def __init__(self, store: ShardedStore, description: bytes, pools: int, seed: int | None, who: str) -> None:
        self._store = store
        self._description = description
        self._who = who
        self._key = uuid.uuid4().hex
        self.random = np.random.default_rng(seed)
        self.highest = np.ones(pools)
        self.forecasts: dict[str, Forecast] = {}
        self.lock = threading.RLock()
        self._waiting: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in range(store.shards)]
        self._waiting_errors = 0
        self._raising: dict[int, Any] = {}
        weakref.finalize(self, _forget, actors_of(store), self._key).atexit = False

    def _send(self, method: str, arguments: dict[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Call some shards, each with its own arguments, and with the updates that have waited for it."""
        with self.lock:
            raising, self._raising = self._raising, {}
            for highest in answers(raising, self._store.timeout).values():
                self.highest = np.maximum(self.highest, highest)
            calls = {}
            for shard, own in arguments.items():
                news = News(self.highest, self._waiting[shard])
                calls[shard] = actors_of(self._store)[shard].ask.remote(
                    self._key, self._description, news, method, *own
                )
                self._waiting[shard] = []
            self._waiting_errors = sum(len(index) for own in self._waiting for index, _ in own)
            return calls

    def _send_to_all(self, method: str, *arguments: Any) -> dict[int, Any]:
        return self._send(method, dict.fromkeys(range(self._store.shards), arguments))

    def ask_each(self, method: str, arguments: list[tuple[Any, ...]]) -> list[Any]:
        results = answers(self._send(method, dict(enumerate(arguments))), self._store.timeout)
        if len(results) < len(arguments):
            raise RuntimeError("A shard is down. Try again once Ray has restarted it.")
        return list(results.values())

    def totals(self, what: str) -> np.ndarray:
        """`[pools, shards]`, with zeros for a shard that is down."""
        totals = np.zeros((len(self.highest), self._store.shards))
        for shard, values in answers(self._send_to_all("totals", what), self._store.timeout).items():
            totals[:, shard] = values
        return totals

    def update(self, index: np.ndarray, errors: np.ndarray, may_raise_highest: bool) -> None:
        """As a rule, the errors go with the next call. Those that may raise `highest` go now, and that call waits."""
        index, owners = np.divmod(index, self._store.shards)
        parts = {shard: (index[owners == shard], errors[owners == shard]) for shard in range(self._store.shards)}
        with self.lock:
            if may_raise_highest or self._waiting_errors > _MOST_WAITING_ERRORS:
                self._raising = self._send("update", parts)
                return
            for shard, part in parts.items():
                self._waiting[shard].append(part)
            self._waiting_errors += len(index)

    # Drawing

    def start(self, order: Order) -> Call:
        shards = self._store.shards
        with self.lock:
            if order.what not in self.forecasts and order.size is not None:
                self.forecasts[order.what] = Forecast(self._checked(self.totals(order.what)), 0)
            fractions = self.random.random((len(self.highest), order.size or 0))
            seeds = self.random.integers(2**62, size=shards).tolist()
            counts = np.ones((len(self.highest), shards), int)
            if order.size is not None:
                counts = _counts_with_slack(self.forecasts[order.what], fractions)
            return Call(order, fractions, seeds, self._send_draws(order, seeds, dict(enumerate(counts.T))))

    def _send_draws(self, order: Order, seeds: list[int], counts: dict[int, np.ndarray]) -> dict[int, Any]:
        arguments = {
            shard: (order.what, order.method, own.tolist(), seeds[shard], order.arguments)
            for shard, own in counts.items()
        }
        return self._send("draw", arguments)

    def _checked(self, totals: np.ndarray) -> np.ndarray:
        if not totals.sum(1).all():
            raise NotEnoughData(f"No shard that is up has anything to draw for {self._who} yet.")
        return totals

    def finish(self, call: Call) -> tuple[np.ndarray, dict[int, list[Draws | None]]]:
        """The shard of each place in the batch, `[pools, size]`, and each shard's draws. It may have some to spare."""
        order = call.order
        found: dict[int, Answer] = answers(call.pending, self._store.timeout)
        totals = np.zeros((len(self.highest), self._store.shards))
        for shard, answer in found.items():
            totals[:, shard] = answer.totals
        while True:  # Each round but the last two finds one more shard down or empty.
            borders = _borders(self._checked(totals))
            owners = np.array(
                [own.searchsorted(row, "right") for own, row in zip(borders, call.fractions, strict=True)]
            )
            needed = np.array([np.bincount(row, minlength=self._store.shards) for row in owners]).T
            short = {shard: needed[shard] for shard, answer in found.items() if _falls_short(answer, needed[shard])}
            if not short:
                break
            again = answers(self._send_draws(order, call.seeds, short), self._store.timeout)
            for shard in short:
                found[shard] = again.get(shard, Answer([0] * len(totals), [None] * len(totals)))
                totals[:, shard] *= np.array(found[shard].totals) > 0
        last = self.forecasts.get(order.what)
        self.forecasts[order.what] = Forecast(totals, float(abs(borders - _borders(last.totals)).max()) if last else 0)
        drawn = {shard: answer.draws for shard, answer in found.items()}
        if order.size is None:
            sizes = [draws.shape[0] if draws else 0 for (draws,) in drawn.values()]
            owners = np.repeat(list(drawn), sizes)[None]
        return owners, drawn


def _borders(totals: np.ndarray) -> np.ndarray:
    """Where each shard's share ends. The last ends at exactly 1."""
    sums = totals.cumsum(1)
    return sums / sums[:, -1:]


def _counts_with_slack(forecast: Forecast, fractions: np.ndarray) -> np.ndarray:
    """`[pools, shards]`: enough draws even if the borders move a little, or twice as far as they last did."""
    slack = max(_LEAST_SLACK / math.sqrt(forecast.totals.shape[1]), 2 * forecast.drift)
    counts = []
    for ends, row in zip(_borders(forecast.totals), np.sort(fractions), strict=True):
        starts = np.append(0, ends[:-1])
        counts.append(row.searchsorted(ends + slack) - row.searchsorted(starts - slack))
    return np.array(counts)


def _falls_short(answer: Answer, needed: np.ndarray) -> bool:
    return any((draws.shape[0] if draws else 0) < count for draws, count in zip(answer.draws, needed, strict=True))


def _forget(shards: list[Any], key: str) -> None:
    with contextlib.suppress(Exception):  # Ray may be gone already.
        running_ray()
        for shard in shards:
            shard.forget.remote(key)
