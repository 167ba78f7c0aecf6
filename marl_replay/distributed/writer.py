"""A collector's end of a sharded store."""

import time
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from marl_replay.distributed.cluster import insist, running_ray, will_pass
from marl_replay.rings import Backend, GivenTensors, Rings, ThreadWriter
from marl_replay.schema import Schema
from marl_replay.store import Store

_MOST_BYTES = 8 << 20
_MOST_SECONDS = 1.0


@dataclass(frozen=True)
class Chunk:
    """Checked calls of one collector, as the pending writes that a store commits."""

    seat: int
    """The collector's number within its shard."""
    epoch: int
    """Which of the collectors that have had this seat."""
    number: int
    """It counts the epoch's chunks, so that the shard sees a repeat or a gap."""
    steps: int
    """The epoch's steps, up to the end of this chunk."""
    masks: dict[Any, Any]
    writes: np.ndarray
    """Their bytes."""


class _SendingRings(Rings):
    """Keeps a copy of each pending write that it commits, and sends them in chunks."""

    rewrite_refusal = "A writer's steps have gone to its shard, where write_back cannot reach them"
    sends_writes = True

    def __init__(self, schema: Schema, shard: Any, seat: int, chunk: int, in_flight: int) -> None:
        super().__init__(schema, Backend())
        self.shard = shard
        self._write_until_done = shard.write.options(max_task_retries=-1)
        self.seat = seat
        self.chunk = chunk
        self.in_flight = in_flight
        self.epoch: int | None = None
        self.number = 0
        self.waiting: list[bytes] = []
        self.sent: list[tuple[Chunk, Any]] = []
        """The chunks that the shard has yet to confirm, each with the call that delivers it."""
        self.since = time.monotonic()
        self.torn = False
        """True while an interrupt would leave `waiting` and the rows in disagreement."""

    def commit(self, writer: ThreadWriter, writes: int = 1, tensors: GivenTensors | None = None) -> None:
        with self.adapter_lock:
            if self.epoch is None:
                (self.epoch,) = insist("claim", {self.shard: self.seat})
            if self.torn:  # An interrupt may have cost a write. Skip a number, so that the shard sees a gap.
                self.waiting.clear()
                self.number += 1
            self.torn = True
            try:
                super().commit(writer, writes, tensors)
            except ValueError:
                self.torn = False
                raise
            pending = writer.pending
            waiting = self.waiting
            waiting.append(pending.bytes[: writes * pending.arrays.nbytes].tobytes())
            self.torn = False
            is_large = len(waiting) * len(waiting[0]) >= _MOST_BYTES
            if len(waiting) >= self.chunk or is_large or time.monotonic() - self.since > _MOST_SECONDS:
                self.send()

    def send(self) -> None:
        if not self.waiting or self.torn or self.epoch is None:
            return
        self.settle(self.in_flight - 1)
        writes = np.frombuffer(b"".join(self.waiting), np.uint8)
        steps = self.steps_ever
        chunk = Chunk(self.seat, self.epoch, self.number, steps, self.schema.info_masks, writes)
        self.torn = True
        self.sent.append((chunk, self._deliver(chunk, oldest=not self.sent)))
        # One assignment, so that an interrupt cannot come between them.
        vars(self).update(waiting=[], number=self.number + 1, since=time.monotonic(), torn=False)

    def _deliver(self, chunk: Chunk, oldest: bool) -> Any:
        return self._write_until_done.remote(chunk, oldest)

    def settle(self, most: int) -> None:
        """Wait until at most so many chunks are on their way. This is what lets a slow shard slow a collector."""
        ray = running_ray()
        while len(self.sent) > most:
            try:
                is_stored = ray.get(self.sent[0][1])
            except ray.exceptions.RayError as error:
                if not will_pass(error):
                    self._refuse(error)
                is_stored = False
            if is_stored:
                del self.sent[0]
            else:  # It was lost, or it overtook another, as Ray's retries can. Send them all again, in order.
                self.sent = [(chunk, self._deliver(chunk, not i)) for i, (chunk, _) in enumerate(self.sent)]

    def _refuse(self, error: Any) -> NoReturn:
        if not isinstance(error, running_ray().exceptions.RayTaskError):
            raise error
        self.backend.refusal = f"The shard has refused this writer: {error.cause}".rstrip(".")
        raise error.cause from None


class Writer(Store):
    """What `ShardedStore.writer` returns: pass it to a collector, and there to `mr.record(env, store=writer)`.

    It is a small store that also sends what it is given to its shard. So bad input is refused in the collector,
    and an ordinary sampler's `latest()` on it tells what to act on. Its first write takes over the collector's
    lanes, and truncates the episodes that an earlier writer left open.

    Examples:
        >>> writer = service.writer(1)
        >>> writer.begin({"a": 7, "b": 8})
        >>> mr.JointSampler(writer).latest().obs.tolist()
        [7, 8]
        >>> writer.close()
    """

    rings: _SendingRings

    def __init__(
        self, schema: Schema, shard: Any, seat: int, lanes: int, keep: int, chunk: int, in_flight: int
    ) -> None:
        self._arguments = schema, shard, seat, lanes, keep, chunk, in_flight
        local = replace(schema, ring_size=keep, lanes=lanes, compress=False)
        self.rings = _SendingRings(local, shard, seat, chunk, in_flight)

    def flush(self) -> None:
        """Send what is waiting, and return once the shard has stored it all."""
        with self.rings.writer().in_use, self.rings.adapter_lock:
            self.rings.send()
            self.rings.settle(0)

    def close(self) -> None:
        """Truncate the open episodes, and flush. The writer then takes no more steps."""
        if self.rings.started and not self.rings.backend.refusal:
            for lane in range(self.lanes):
                self.end(lane=lane)
            self.flush()
        self.rings.backend.refusal = self.rings.backend.refusal or "This writer was closed"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a new writer for the same lanes."""
        return Writer, self._arguments
