"""A store's rows and cursors: what writers, samplers and files share."""

import contextlib
import dataclasses
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from gymnasium import spaces

from marl_replay.common import is_within_another_call, new_lock
from marl_replay.rings.backend import Backend
from marl_replay.rings.commit import commit, commit_many, explain
from marl_replay.rings.device_writes import GivenTensors, puts_for
from marl_replay.rings.owners import (
    ALL_TAKEN,
    FIRST_WRITE,
    KEPT,
    REPAIRING,
    is_dead,
    lanes_shape,
    own_token,
    replace_owner,
    split_lanes,
    stop_keeping,
    try_to_keep,
)
from marl_replay.rings.pending import PendingWrites, no_episode
from marl_replay.rings.repairing import repair
from marl_replay.rings.rows import CURSOR, WORDS_PER_CURSOR, RingArrays
from marl_replay.rings.storage import ColumnStorage
from marl_replay.rings.storages import Storages
from marl_replay.rings.view import RingView, column_addresses
from marl_replay.rings.writer import ThreadWriter
from marl_replay.schema import Agent, Schema, refusal

_Masks = Callable[[], Mapping[Agent, spaces.Space]]
_NOTHING_TO_SETTLE = contextlib.nullcontext()
_INT64 = np.dtype(np.int64)
_PAUSE_SECONDS = 1e-4
_MANY_LANES = 2
_IN_ANOTHER_CALL = (
    "A signal handler or a callback cannot write to a store in the middle of another call that writes to it. "
    "Set a flag there, and write afterwards. Nothing was stored."
)


class _Threads(threading.local):
    writer: ThreadWriter | None = None


class Rings(RingView):
    """One ring of rows for each agent and lane, as writers see them.

    The threading rule: write through `writer()` and `commit`. Read through a `Reader`, or while `keeping` the lanes.

    The first write settles the masks, and may replace `schema`, `tables` and `arrays` for that. In a shared store it
    may come from another process, so until this one has noticed it, each use looks for it.

    Args:
        identity: given for arrays that the backend has already.

    Attributes:
        identity: differs between any two stores, also between a store and its copy. A forked process keeps it.
        lanes: the `LANE` of each lane, and then those of the further locks.
        commits: `commits[0]` changes with every write of this process.
        adapter_lock: for an adapter that keeps something of its own in step with the rows. Nothing else takes it.
    """

    rewrite_refusal: str | None = None
    """Why stored steps cannot be changed, if they cannot even though new ones can be added."""

    sends_writes = False
    """Whether `commit` also hands each write to another store."""

    def __init__(
        self, schema: Schema, backend: Backend, storage: type[ColumnStorage] | None = None, identity: str | None = None
    ) -> None:
        is_new = identity is None
        self.backend = backend
        self.identity = identity or uuid.uuid4().hex
        self.tables = {}
        self.adapter_lock = new_lock()
        self._has_started = False
        self._may_lag = backend.is_shared
        """Whether another process may give the rows masks."""
        self._commits = np.zeros(1, np.int64)
        self.commits = self._commits.data
        self.storages = Storages.empty(schema, storage, self.commits)
        try:
            # Files have these as plain integers.
            both = backend.array("cursors", (2, schema.lanes, len(schema.agents), WORDS_PER_CURSOR), _INT64, is_new)
            self.cursors, self.journal = both.view(CURSOR)[..., 0]
            lines = backend.array("lanes", lanes_shape(schema), _INT64, is_new)
            self.lanes, self.after_lost_step = split_lanes(lines, schema)
            if is_new:
                self.cursors["start"] = np.arange(schema.lanes)[:, None] * schema.ring_size
            self._make_arrays(schema if is_new else dataclasses.replace(schema, info_masks={}), is_new)
            self._notice_start()
        except (OSError, OverflowError, MemoryError) as error:
            raise backend.too_large(schema.nbytes, error) from None
        backend.check_size(schema.nbytes)
        _ALL_RINGS[id(self)] = self

    def _make_arrays(self, schema: Schema, is_new: bool, has_started: bool = False) -> None:
        """The masks and the stage are made anew by the first write. So only then can another process take them."""
        backend = self.backend
        tables = {name: array for name, array in self.tables.items() if not name.startswith("masks")}
        for table in schema.tables:
            if table.name not in tables:
                shape = (len(table.agents), schema.capacity)
                tables[table.name] = backend.array(
                    table.name, shape, table.stored_dtype, is_new, shape[0] * schema.lanes
                )
        pending = PendingWrites(schema)
        stage = np.empty(0, np.uint8)
        if backend.is_shared and (is_new or has_started):
            stage = backend.array("stage", (pending.writes.nbytes,), stage.dtype, is_new)
        arrays = RingArrays(
            *(member for table in tables.values() for member in (table if isinstance(table, list) else [table])),
            cursors=self.cursors,
            columns=column_addresses(tables, pending),
            ring_size=schema.ring_size,
            turn_based=schema.turn_based,
            is_shared=backend.is_shared,
            lanes=self.lanes,
            journal=self.journal,
            stage=stage.reshape(-1, pending.writes.itemsize),
            after_lost_step=self.after_lost_step,
            commits=self._commits,
        )
        if is_new:
            backend.publish(schema)
        # One assignment, so that an interrupt cannot leave half of each schema.
        vars(self).update(schema=schema, tables=tables, arrays=arrays, _threads=_Threads())

    def _notice_start(self) -> None:
        """Notice the first write, which another process may have made."""
        if self._has_started or not (self.cursors["episodes"][:, 0].any() or self.lanes["sequence"].any()):
            return
        if self._may_lag:
            masks = dict(self.backend.published_masks())
            self._make_arrays(dataclasses.replace(self.schema, info_masks=masks), is_new=False, has_started=True)
        vars(self).update(_has_started=True, _may_lag=False)

    def forked(self) -> None:
        """Called in a new child process."""
        self._threads = _Threads()
        self.backend.forked()
        if not self.backend.is_shared:  # The other threads are gone. They were between two commits.
            self.lanes["owner"] = 0

    # What is held

    @property
    def started(self) -> bool:
        """Whether anything has been written. From then on, the schema stays."""
        self._notice_start()
        return self._has_started

    def follow(self) -> None:
        """Of a shared store: take up the masks that another process has given it, or raise if it cannot be read."""
        self.backend.check_readable()
        self._notice_start()

    def catch_up(self) -> None:
        """`follow` a store that is shared, and repair what a killed writer has left."""
        if self.backend.is_shared:
            self.follow()
            for lane in np.flatnonzero(self.lanes["sequence"] % 2).tolist():
                self.free_if_abandoned(lane)

    @property
    def steps_held(self) -> int:
        self.catch_up()
        return sum(self.cursors["steps_held"][:, 0].tolist())

    @property
    def steps_ever(self) -> int:
        self.catch_up()
        return sum(self.cursors["steps_ever"][:, 0].tolist())

    def alive(self, lane: int) -> list[int]:
        """For each agent, whether it has an open life."""
        return self.cursors["alive"][lane].tolist()

    # Writing

    def writer(self) -> ThreadWriter:
        """This thread's. A call that changes the store must not run in the middle of another that does."""
        if self._may_lag:
            self._notice_start()
        threads = self._threads
        writer = threads.writer
        if writer is None:
            self.backend.join_writers()
            needs_only_kernel = not (self._may_lag or self.sends_writes or self.storages.are_used)
            writer = threads.writer = ThreadWriter(self.arrays, PendingWrites(self.schema), needs_only_kernel)
            if threads is not self._threads:  # Another thread has just added masks.
                return self.writer()
        # The second test is for a lock that an earlier KeyboardInterrupt has left with this thread.
        elif writer.is_in_use() and is_within_another_call():
            raise RuntimeError(_IN_ANOTHER_CALL)
        return writer

    def settling(self, masks: _Masks) -> contextlib.AbstractContextManager[None]:
        """Around a call that begins episodes. If it is the store's first, the rows get its `masks()`."""
        return _NOTHING_TO_SETTLE if self._has_started else self._settling(masks)

    @contextlib.contextmanager
    def _settling(self, masks: _Masks) -> Iterator[None]:
        self.writer()
        with self.keeping_first_write():
            if not (self.backend.refusal or self.started):
                self._adopt_masks(masks())
            yield
        self._notice_start()

    @contextlib.contextmanager
    def beginning(self, masks: _Masks) -> Iterator[ThreadWriter]:
        """`settling`, with a writer in use."""
        with self.settling(masks):
            writer = self.writer()
            with writer.in_use:
                yield writer

    def _adopt_masks(self, masks: Mapping[Agent, spaces.Space]) -> None:
        # In a shared store, another process may have published other masks, and then have stored nothing.
        if self.backend.is_shared or masks != self.schema.info_masks:
            schema = dataclasses.replace(self.schema, info_masks=dict(masks))
            try:
                self._make_arrays(schema, is_new=True)
            except (OSError, OverflowError, MemoryError) as error:
                raise self.backend.too_large(schema.nbytes, error) from None

    def commit(self, writer: ThreadWriter, writes: int = 1, tensors: GivenTensors | None = None) -> None:
        """Store the first `writes` pending writes, or raise a `ValueError` and store nothing."""
        while True:
            if self.backend.refusal:
                raise refusal(self.backend.refusal)
            if writer.arrays is not self.arrays or self._may_lag:
                self._check_masks(writer)
            if self.storages.by_table:
                fault = self._commit_compressed(writer, writes)
            elif self.storages.on_device:
                fault = self._commit_on_device(writer, writes, tensors or GivenTensors())
            else:
                fault = (commit if writes < _MANY_LANES else commit_many).run(self.arrays, writer.staged, writes)
            if not fault:
                return
            if fault > 0:
                raise explain(writer.pending, fault)
            self.wait_for(~fault)

    def _check_masks(self, writer: ThreadWriter) -> None:
        """Only a call that does not begin an episode can have been filled before the store's first write."""
        is_first = self.lanes["owner"][self.schema.lanes + FIRST_WRITE] == writer.staged.token | KEPT
        if not (is_first or (self.started and writer.pending.schema.info_masks == self.schema.info_masks)):
            raise no_episode(writer.staged.lane[0])

    def _commit_compressed(self, writer: ThreadWriter, writes: int) -> int:
        storages = self.storages
        storages.has_waiting_writer = True
        with storages.lock:
            storages.has_waiting_writer = False
            storages.put_pending_values(writer.pending, writes, self.cursors["head"])
            return commit.run(self.arrays, writer.staged, writes)

    def _commit_on_device(self, writer: ThreadWriter, writes: int, tensors: GivenTensors) -> int:
        columns = self.device_columns
        kernel = commit if writes < _MANY_LANES else commit_many
        return columns.commit(
            writes,
            list_puts=lambda: puts_for(columns, self.arrays, writer.pending, writes, tensors),
            change_rows=lambda: kernel.run(self.arrays, writer.staged, writes),
        )

    def commit_without_values(self, operation: int, lanes: np.ndarray) -> None:
        """`END` or `CLEAR` for these lanes."""
        has_started = self.started
        writer = self.writer()
        if has_started or self.backend.refusal:
            with writer.in_use:
                writer.pending.start(operation, lanes, len(lanes))
                writer.staged.given[: len(lanes)] = False
                self.commit(writer, len(lanes))

    # Keeping lanes for longer than a commit

    @property
    def may_write(self) -> bool:
        """Whether this process may change the store, and take its locks."""
        self.backend.join_writers()
        return not self.backend.refusal

    @contextlib.contextmanager
    def keeping(self, lanes: np.ndarray) -> Iterator[None]:
        """No other thread or process changes these lanes during the block."""
        if not self.may_write:
            raise refusal(str(self.backend.refusal))
        token = own_token()
        wanted = lanes[self.lanes["owner"][lanes] != token | KEPT]
        give_back = stop_keeping.run
        try:
            while (busy := try_to_keep.run(self.arrays, wanted, token)) != ALL_TAKEN:
                self.wait_for(busy)
            yield
        finally:
            give_back(self.arrays, wanted, token)

    def kept_here(self) -> np.ndarray:
        """For each lane, whether this thread is `keeping` it."""
        return self.lanes["owner"][: self.schema.lanes] == own_token() | KEPT

    def keeping_lock(self, lock: int) -> contextlib.AbstractContextManager[None]:
        """`keeping`, for one of the further locks."""
        return self.keeping(np.array([self.schema.lanes + lock]))

    def keeping_first_write(self) -> contextlib.AbstractContextManager[None]:
        """Nobody else makes the store's first write during the block. Take this before any lane."""
        return contextlib.nullcontext() if self.backend.refusal or self.started else self.keeping_lock(FIRST_WRITE)

    def wait_for(self, lane: int) -> None:
        """Let a little time pass, for a lane that is another's."""
        if not self.free_if_abandoned(lane):
            time.sleep(_PAUSE_SECONDS)

    def free_if_abandoned(self, lane: int) -> bool:
        """If the lane's owner is dead, finish what it was doing, and free its lanes. Returns whether that was so."""
        owner = int(self.lanes["owner"][lane])
        if not (owner and self.backend.is_shared and is_dead(owner) and self.may_write):
            return False
        if lane >= self.schema.lanes:
            replace_owner.run(self.arrays, lane, owner, 0)
            return True
        with self.keeping_lock(REPAIRING):
            self._notice_start()
            repair(self, owner)
        return True


_ALL_RINGS: weakref.WeakValueDictionary[int, Rings] = weakref.WeakValueDictionary()


def _after_fork() -> None:
    for rings in list(_ALL_RINGS.values()):
        rings.forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
