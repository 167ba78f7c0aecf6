"""One shard: the class of the Ray actor around an ordinary store."""

import json
import os
import pickle
import shutil
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from marl_replay.distributed.source import Source
from marl_replay.distributed.writer import Chunk
from marl_replay.files import LIVE, atomic_write, create_on_disk, saved_kind
from marl_replay.rings import BEGIN, CLEAR, Backend, Rings, pending_dtype
from marl_replay.schema import Schema
from marl_replay.store import Store

LEDGER = "ledger.json"


@dataclass
class Seat:
    """What a shard knows of one collector's lanes."""

    epoch: int = 0
    next_chunk: int = 0
    steps_before: int = 0
    """Steps that the seat's earlier collectors sent."""
    steps: int = 0
    """Steps that its present collector has sent."""
    rows: int = 0
    """The lanes' write counts after the last chunk, or -1 while one is being stored."""


@dataclass
class Ledger:
    """Kept in a file beside the store. It may be ahead of the store, but is never behind it."""

    seats: list[Seat] = field(default_factory=list)
    restarts: int = 0
    takeovers: int = 0
    repeats: int = 0


class Shard:
    def __init__(
        self, schema: Schema, seats: int, home: Path | None, on_disk: bool, every: float, seed_from: Path | None
    ) -> None:
        """Ray runs this again after a crash, and it then finds its last store in `home`."""
        self.home = home
        self.on_disk = on_disk
        self.every = every
        self.width = schema.lanes // seats
        self.saved_at = time.monotonic()
        self.sources: dict[str, Source] = {}
        kept = next((place for place in (home, seed_from) if place and saved_kind(place / "store")), None)
        if kept:
            live = saved_kind(kept / "store") == LIVE
            self.store = (Store.open if live else Store.load)(kept / "store")
        elif on_disk and home:
            shutil.rmtree(home / "store", ignore_errors=True)  # The last start died before it had a manifest.
            self.store = Store.from_rings(create_on_disk(schema, home / "store"))
        else:
            self.store = Store.from_rings(Rings(schema, Backend()))

        self.ledger = Ledger([Seat() for _ in range(seats)])
        if known := next((place for place in (home, seed_from) if place and (place / LEDGER).exists()), None):
            saved = json.loads((known / LEDGER).read_text())
            self.ledger = Ledger(**{**saved, "seats": [Seat(**seat) for seat in saved["seats"]]})
            self.ledger.restarts += known == home
        self._broken = {lane for lane in range(self.store.lanes) if not any(self.store.rings.alive(lane))}
        """Lanes that wait for their next episode. After a gap the rest of one is dropped: its history is gone."""
        for number, seat in enumerate(self.ledger.seats):
            if seat.rows != self._rows(number):  # Steps are missing, so what comes next must not be joined on.
                self._truncate(number)
        self._note(self.home)
        # Write counts repeat after a restart, so an index also says which run of the shard it is from.
        self.run = self.ledger.restarts if home else time.time_ns() // 1000

    def _lanes(self, seat: int) -> slice:
        return slice(seat * self.width, (seat + 1) * self.width)

    def _rows(self, seat: int) -> int:
        return int(self.store.rings.cursors["head"][self._lanes(seat)].sum())

    def _truncate(self, seat: int) -> None:
        for lane in range(self.store.lanes)[self._lanes(seat)]:
            self.store.end(lane=lane)
            self._broken.add(lane)

    def _note(self, directory: Path | None) -> None:
        if directory:
            directory.mkdir(parents=True, exist_ok=True)
            with atomic_write(directory / LEDGER, durable=False) as draft:
                draft.write_text(json.dumps(asdict(self.ledger)))

    # Writing

    def claim(self, seat: int) -> int:
        """Give a seat to a new collector, and return its epoch. The clock orders epochs across restarts."""
        self._seat_to(seat, max(self.ledger.seats[seat].epoch + 1, time.time_ns()))
        self._note(self.home)
        return self.ledger.seats[seat].epoch

    def _seat_to(self, number: int, epoch: int) -> None:
        old = self.ledger.seats[number]
        self.ledger.takeovers += old.epoch > 0
        self._truncate(number)
        self.ledger.seats[number] = Seat(epoch, 0, old.steps_before + old.steps, 0, self._rows(number))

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
        writes = self._as_own(chunk)
        if chunk.number > seat.next_chunk or seat.rows < 0:
            self._truncate(chunk.seat)
        seat.next_chunk = chunk.number + 1
        seat.steps = chunk.steps
        seat.rows = -1
        self._note(self.home)
        self._store(writes)
        seat.rows = self._rows(chunk.seat)
        self._note(self.home)
        if self.home and not self.on_disk and time.monotonic() - self.saved_at >= self.every:
            self.save(self.home)
        return True

    def _as_own(self, chunk: Chunk) -> np.ndarray:
        """The chunk's pending writes, for this store's schema and lanes."""
        rings = self.store.rings
        if rings.started and chunk.masks != rings.schema.info_masks:
            raise ValueError("This collector's action masks differ from those of the shard's first.")
        rings.adopt_masks(chunk.masks)
        if rings.schema.compress:  # A collector never compresses, so its writes have no room for keys.
            sent = chunk.writes.view(pending_dtype(replace(rings.schema, compress=False)))
            writes = np.zeros(len(sent), rings.pending.writes.dtype)
            for name in sent.dtype.names or ():
                writes[name] = sent[name]
        else:
            writes = chunk.writes.copy().view(rings.pending.writes.dtype)
        writes["lane"] += chunk.seat * self.width
        return writes

    def _store(self, writes: np.ndarray) -> None:
        is_kept = []
        for operation, lane in zip(writes["operation"].tolist(), writes["lane"].tolist(), strict=True):
            if operation == BEGIN:
                self._broken.discard(lane)
            is_kept.append(lane not in self._broken or operation == CLEAR)
        with self.store.rings.lock:
            self.store.rings.apply(writes if all(is_kept) else writes[is_kept])

    def save(self, directory: Path | None) -> None:
        """A checkpoint in `directory`, or at home."""
        target = directory or self.home
        if target and not (self.on_disk and target == self.home):
            self._note(target)
            self.store.save(target / "store")
        self.saved_at = time.monotonic()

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

    def ask(self, key: str, description: bytes, method: str, *arguments: Any) -> Any:
        """Call a method of a remote sampler's `Source` here, which is built from the pickled `description` if new."""
        if key not in self.sources:
            self.sources[key] = Source(self.store, self.run, *pickle.loads(description))
        return getattr(self.sources[key], method)(*arguments)

    def forget(self, key: str) -> None:
        self.sources.pop(key, None)
