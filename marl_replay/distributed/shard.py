"""One shard: the class of the Ray actor around an ordinary store."""

import functools
import os
import pickle
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import lz4.frame
import numpy as np

from marl_replay.distributed.cluster import ShardUnavailable
from marl_replay.distributed.ledger import NAME as LEDGER
from marl_replay.distributed.ledger import Ledger, Seat
from marl_replay.distributed.source import News, Source
from marl_replay.distributed.writer import Chunk
from marl_replay.errors import CheckpointError
from marl_replay.files import LIVE, create_on_disk, damaged, is_vacant, saved_kind
from marl_replay.rings import BEGIN, CLEAR, Backend, Rings, apply_writes, pending_dtype
from marl_replay.schema import Schema
from marl_replay.store import Store

_PIECE_NBYTES = 50_000


class Setup(NamedTuple):
    """All that a shard needs to start."""

    schema: Schema
    seats: int
    home: Path | None
    on_disk: bool
    every: float
    """The seconds between checkpoints."""
    seed_from: Path | None

    def as_arguments(self, dumps: Callable[[Any], bytes]) -> list[bytes]:
        """In small pieces. Ray restarts an actor with its arguments, but does not keep one of more than 100 kB."""
        packed = lz4.frame.compress(dumps(self))
        return [packed[start : start + _PIECE_NBYTES] for start in range(0, len(packed), _PIECE_NBYTES)]


def _outline(schema: Schema) -> tuple[object, ...]:
    """What must agree for a store to take a collector's writes. Its masks are settled by the first of those."""
    return schema.agents, schema.lanes, schema.turn_based, pending_dtype(replace(schema, info_masks={}))


def _when_open(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(shard: "Shard", *arguments: Any, **keywords: Any) -> Any:
        if not shard.is_open:
            shard.reopen()
        return method(shard, *arguments, **keywords)

    return call


class Shard:
    def __init__(self, *pieces: bytes) -> None:
        """Ray runs this again after a crash, but never again if it raises. So the store is opened by a call."""
        self._setup: Setup = pickle.loads(lz4.frame.decompress(b"".join(pieces)))
        self.home = self._setup.home
        self.width = self._setup.schema.lanes // self._setup.seats
        self.sources: dict[str, Source] = {}
        self.is_open = False
        self._has_lost_count = False

    def start(self) -> None:
        """The first call, which refuses a damaged store."""
        self._open(self._saved_store(), self._ledger_or_new())

    def reopen(self) -> None:
        """After a crash, go on with whatever is left."""
        try:
            self._open(self._store_or_new(), self._ledger_or_new())
        except (OSError, RuntimeError, MemoryError) as error:  # Such as a lock that the dying process still holds.
            raise ShardUnavailable(f"The shard cannot open its store: {error}") from None

    def _saved_store(self) -> Store:
        schema = self._setup.schema
        places = (place for place in (self.home, self._setup.seed_from) if place and not is_vacant(place / "store"))
        if (place := next(places, None)) is None:
            return self._new_store()
        store = (Store.open if saved_kind(place / "store") == LIVE else Store.load)(place / "store")
        if _outline(store.rings.schema) != _outline(schema):
            store.close()
            raise damaged(place / "store", "is not a shard of this sharded store")
        return store

    def _new_store(self) -> Store:
        if not (self._setup.on_disk and self.home):
            return Store.from_rings(Rings(self._setup.schema, Backend()))
        return Store.from_rings(create_on_disk(self._setup.schema, self.home / "store"))

    def _store_or_new(self) -> Store:
        try:
            return self._saved_store()
        except CheckpointError as error:
            warnings.warn(f"A shard restarts empty, and keeps its damaged files beside it: {error}", stacklevel=1)
            if self.home and (self.home / "store").exists():
                (self.home / "store").rename(self.home / f"damaged-{time.time_ns()}")
            return self._new_store()

    def _saved_ledger(self) -> Ledger:
        place = next((own for own in (self.home, self._setup.seed_from) if own and (own / LEDGER).exists()), None)
        if place is None:
            return Ledger([Seat() for _ in range(self._setup.seats)])
        ledger = Ledger.read(place, self._setup.seats)
        ledger.restarts += place == self.home
        return ledger

    def _ledger_or_new(self) -> Ledger:
        """The death of a node can leave the file empty. All seats then count as broken off."""
        try:
            return self._saved_ledger()
        except CheckpointError:
            self._has_lost_count = True
            return Ledger([Seat(rows=-1) for _ in range(self._setup.seats)], restarts=1)

    def _open(self, store: Store, ledger: Ledger) -> None:
        self.store = store
        self.ledger = ledger
        self.saved_at = time.monotonic()
        self._broken = {lane for lane in range(store.lanes) if not any(store.rings.alive(lane))}
        """Lanes that wait for their next episode. After a gap the rest of one is dropped: its history is gone."""
        try:
            for number, seat in enumerate(ledger.seats):
                if seat.rows != self._rows(number):  # Steps are missing, so what comes next must not be joined on.
                    self._truncate(number)
            self._note()
        except BaseException:
            store.close()
            raise
        # Write counts repeat after a restart, so an index also says which run of the shard it is from.
        self.run = ledger.restarts if self.home and not self._has_lost_count else time.time_ns() // 1000
        self.is_open = True

    def _lanes(self, seat: int) -> slice:
        return slice(seat * self.width, (seat + 1) * self.width)

    def _rows(self, seat: int) -> int:
        return int(self.store.rings.cursors["head"][self._lanes(seat)].sum())

    def _truncate(self, seat: int) -> None:
        for lane in range(self.store.lanes)[self._lanes(seat)]:
            self.store.end(lane=lane)
            self._broken.add(lane)

    def _note(self) -> None:
        if self.home:
            self.ledger.write(self.home, durable=False)

    # Writing

    @_when_open
    def claim(self, seat: int) -> int:
        """Give a seat to a new collector, and return its epoch. The clock orders epochs across restarts."""
        self._seat_to(seat, max(self.ledger.seats[seat].epoch + 1, time.time_ns()))
        self._note()
        return self.ledger.seats[seat].epoch

    def _seat_to(self, number: int, epoch: int) -> None:
        old = self.ledger.seats[number]
        self.ledger.takeovers += old.epoch > 0
        self._truncate(number)
        self.ledger.seats[number] = Seat(epoch, 0, old.steps_before + old.steps, 0, self._rows(number))

    @_when_open
    def write(self, chunk: Chunk, oldest: bool) -> bool:
        """Store a chunk once. Returns False for one that is early, unless it is the `oldest` its writer has."""
        if chunk.epoch < self.ledger.seats[chunk.seat].epoch:
            raise RuntimeError("Another writer has taken over this collector's lanes.")
        if chunk.epoch > self.ledger.seats[chunk.seat].epoch:
            self._seat_to(chunk.seat, chunk.epoch)
        seat = self.ledger.seats[chunk.seat]
        if chunk.number < seat.next_chunk:
            self.ledger.repeats += 1
            return True
        if chunk.number > seat.next_chunk and not oldest:
            return False
        if self.store.rings.started and chunk.masks != self.store.rings.schema.info_masks:
            raise ValueError("This collector's action masks differ from those of the shard's first.")
        if chunk.number > seat.next_chunk or seat.rows < 0:
            self._truncate(chunk.seat)
        seat.next_chunk = chunk.number + 1
        seat.steps = chunk.steps
        seat.rows = -1
        self._note()
        self._store(chunk)
        seat.rows = self._rows(chunk.seat)
        self._note()
        if self.home and time.monotonic() - self.saved_at >= self._setup.every:
            self.save(self.home)
        return True

    def _store(self, chunk: Chunk) -> None:
        rings = self.store.rings
        lanes = np.arange(rings.schema.lanes)[self._lanes(chunk.seat)]
        with rings.beginning(lambda: chunk.masks) as writer, rings.keeping(lanes):
            writes = self._as_own(chunk, writer.pending.writes.dtype)
            for lane in self._broken.intersection(lanes.tolist()):
                writes = self._from_next_episode_on(writes, lane)
            apply_writes(rings, writer, writes)

    def _as_own(self, chunk: Chunk, dtype: np.dtype) -> np.ndarray:
        """The chunk's pending writes, for this store's schema and lanes."""
        schema = self.store.rings.schema
        if schema.compress:  # A collector never compresses, so its writes have no room for keys.
            sent = chunk.writes.view(pending_dtype(replace(schema, compress=False)))
            writes = np.zeros(len(sent), dtype)
            for name in sent.dtype.names or ():
                writes[name] = sent[name]
        else:
            writes = chunk.writes.copy().view(dtype)
        writes["lane"] += chunk.seat * self.width
        return writes

    def _from_next_episode_on(self, writes: np.ndarray, lane: int) -> np.ndarray:
        """Without the writes that come before a broken lane's next `BEGIN`."""
        is_own = writes["lane"] == lane
        has_begun = np.logical_or.accumulate(is_own & (writes["operation"] == BEGIN))
        if has_begun.any():
            self._broken.discard(lane)
        is_kept = has_begun | ~is_own | (writes["operation"] == CLEAR)
        return writes if is_kept.all() else writes[is_kept]

    @_when_open
    def save(self, directory: Path) -> None:
        """A checkpoint in `directory`. A store that lives there is flushed instead."""
        self.ledger.write(directory, durable=True)
        if self._setup.on_disk and directory == self.home:
            self.store.rings.backend.flush()
        else:
            self.store.save(directory / "store")
        self.saved_at = time.monotonic()

    @_when_open
    def stats(self) -> dict[str, Any]:
        sent = sum(seat.steps_before + seat.steps for seat in self.ledger.seats)
        return {
            "steps": len(self.store),
            "total_steps": self.store.total_steps,
            "lost_steps": max(sent - self.store.total_steps, 0),
            "repeated_chunks": self.ledger.repeats,
            "takeovers": self.ledger.takeovers,
            "restarts": self.ledger.restarts,
            "pid": os.getpid(),
        }

    # Sampling

    @_when_open
    def ask(self, key: str, description: bytes, news: News, method: str, *arguments: Any) -> Any:
        """Call a method of a remote sampler's `Source` here, which is built from the pickled `description` if new."""
        if key not in self.sources:
            self.sources[key] = Source(self.store, self.run, *pickle.loads(description))
        self.sources[key].hear(news)
        return getattr(self.sources[key], method)(*arguments)

    def forget(self, key: str) -> None:
        self.sources.pop(key, None)
