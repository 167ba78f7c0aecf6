"""A store's rows and cursors: what writers, samplers and files share."""

import dataclasses
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_replay.common import is_within_another_call
from marl_replay.rings.backend import Backend
from marl_replay.rings.commit import commit, explain
from marl_replay.rings.compressed import LZ4Storage
from marl_replay.rings.fast_path import DECLINED, FastPath, fast_path_for, stage_arrays, stage_dicts
from marl_replay.rings.pending import AMEND, PendingWrites, pending_dtype
from marl_replay.rings.rows import COLUMN, CURSOR, SETTINGS, WORDS_PER_CURSOR, RingArrays, Rows, take_column
from marl_replay.rings.storage import ColumnStorage
from marl_replay.schema import HEADER, Agent, Column, Schema, Table, Tree, refusal

_INT64 = np.dtype(np.int64)
_NO_VALUE = 0
"""The key of zeros in every `ColumnStorage`. A row without an observation has it."""


class Rings:
    """One ring of rows for each agent and lane. Agents are numbers here.

    The threading rule: hold `lock` while reading anything, and `lock_for_writing()` while changing it.

    Attributes:
        schema: what the rows hold. `adopt_masks` replaces it, and the next four with it.
        tables: the arrays `[agents, capacity]`, by their names in the schema.
        arrays: all that a kernel needs to find a row.
        pending: the pending writes, which `commit` applies.
        fast_path: None if this schema has none.
        cursors: `[lanes, agents]` of `CURSOR`.
        storages: the `ColumnStorage` of each compressed table.
        identity: differs between any two stores, also between a store and its copy. A forked process keeps it.
    """

    rewrite_refusal: str | None = None
    """Why stored steps cannot be changed, if they cannot even though new ones can be added."""

    sends_writes = False
    """Whether `commit` also hands each write to another store."""

    tables: dict[str, np.ndarray]
    arrays: RingArrays
    pending: PendingWrites
    fast_path: FastPath | None

    def __init__(self, schema: Schema, backend: Backend, storage: type[ColumnStorage] | None = None) -> None:
        self.schema = schema
        self.backend = backend
        self.lock = backend.lock
        self.identity = uuid.uuid4().hex
        self.tables = {}
        self.storages = {
            table.name: _new_storage(storage or LZ4Storage, table) for table in schema.tables if table.compressed
        }
        try:
            # Files have these two as plain integers.
            both = backend.array("cursors", (2, schema.lanes, len(schema.agents), WORDS_PER_CURSOR), _INT64)
            self.cursors, self.journal = both.view(CURSOR)[..., 0]
            self.settings = backend.array("settings", (SETTINGS.itemsize // _INT64.itemsize,), _INT64).view(SETTINGS)
            self.cursors["start"] = np.arange(schema.lanes)[:, None] * schema.ring_size
            self.settings["ring_size"] = schema.ring_size
            self.settings["turn_based"] = schema.turn_based
            self.settings["durable"] = backend.durable
            self._make_arrays(schema)
        except (OSError, OverflowError, MemoryError) as error:
            raise backend.too_large(schema.nbytes, error) from None
        backend.check_size(schema.nbytes)
        self.version = self.settings["version"].data
        """`version[0]` counts the commits."""

    def adopt_masks(self, masks: Mapping[Agent, spaces.Space]) -> None:
        """Give the rows these action masks. Only before the first write."""
        if masks != self.schema.info_masks:
            self._make_arrays(dataclasses.replace(self.schema, info_masks=dict(masks)))

    def _make_arrays(self, schema: Schema) -> None:
        tables = {name: array for name, array in self.tables.items() if not name.startswith("masks")}
        for table in schema.tables:
            if table.name not in tables:
                shape = (len(table.agents), schema.capacity)
                tables[table.name] = self.backend.array(table.name, shape, table.stored_dtype, shape[0] * schema.lanes)
        dtype = pending_dtype(schema)
        writes = self.backend.array("stage", (schema.lanes * dtype.itemsize,), np.dtype(np.uint8), schema.lanes)
        pending = PendingWrites(schema, writes.view(dtype))
        arrays = RingArrays(
            *(member for table in tables.values() for member in (table if isinstance(table, list) else [table])),
            cursors=self.cursors,
            journal=self.journal,
            columns=_column_addresses(schema, tables, pending),
            settings=self.settings,
            gone_without_step=np.zeros(self.cursors.shape, np.int64),
            ring_size=schema.ring_size,
        )
        fast_path = fast_path_for(pending)
        self.settings["pending_nbytes"] = dtype.itemsize
        self.backend.schema_changed(schema)
        # One assignment, so that an interrupt cannot leave half of each schema.
        vars(self).update(schema=schema, tables=tables, arrays=arrays, pending=pending, fast_path=fast_path)

    # What is held

    @property
    def started(self) -> bool:
        return bool(self.cursors["episodes"][:, 0].any())

    def check_readable(self) -> None:
        """For those who read without the lock: raise as taking it would, if the files have gone to another writer."""
        if self.backend.refusal and self.backend.durable:
            with self.lock:
                pass

    @property
    def steps_held(self) -> int:
        self.check_readable()
        return sum(self.cursors["steps_held"][:, 0].tolist())

    @property
    def steps_ever(self) -> int:
        self.check_readable()
        return sum(self.cursors["steps_ever"][:, 0].tolist())

    @property
    def rows_held(self) -> np.ndarray:
        """`[lanes, agents]`."""
        return self.cursors["head"] - self.cursors["tail"]

    @property
    def last_overwritten_step(self) -> np.ndarray:
        """`[lanes, agents]`: the count of the newest overwritten row that may have been a step."""
        return self.cursors["tail"] - self.arrays.gone_without_step - 1

    def alive(self, lane: int) -> list[int]:
        """For each agent, whether it has an open life."""
        return self.cursors["alive"][lane].tolist()

    # Writing

    def lock_for_writing(self) -> AbstractContextManager[object]:
        """`lock`, for a call that changes the store. Such a call must not run in the middle of another."""
        # The second test is for a lock that an earlier KeyboardInterrupt has left with this thread.
        if self.backend.is_locked_here() and is_within_another_call():
            raise RuntimeError(
                "A signal handler or a callback cannot write to a store in the middle of another call on it. "
                "Set a flag there, and write afterwards. Nothing was stored."
            )
        return self.lock

    def check_rewritable(self) -> None:
        """Raise a `ValueError` if stored steps cannot be changed."""
        if reason := self.rewrite_refusal or self.backend.refusal:
            raise refusal(reason)

    def commit(self, writes: int = 1) -> None:
        """Store the first `writes` pending writes, or raise a `ValueError` and store nothing."""
        if self.backend.refusal:
            raise refusal(self.backend.refusal)
        if self.storages:
            self._put_pending_values(writes)
        fault = commit.run(self.arrays, self.pending.arrays, writes)
        if fault:
            raise explain(self.pending, fault)

    def commit_without_values(self, operation: int, lanes: np.ndarray) -> None:
        """`END` or `CLEAR` for these lanes. It takes the lock itself."""
        with self.lock_for_writing():
            self.pending.start(operation, lanes, len(lanes))
            self.pending.arrays.given[: len(lanes)] = False
            self.commit(len(lanes))

    def apply(self, writes: np.ndarray) -> None:
        """Commit, one by one, pending writes that were filled elsewhere for this schema."""
        first = self.pending.writes[:1].view(np.uint8)
        for write in writes.view(np.uint8).reshape(len(writes), len(first)):
            first[:] = write
            self.commit()

    def stage_plain_dicts(
        self, lane: int, actions: Any, observations: Any, rewards: Any, terminations: Any, truncations: Any
    ) -> bool:
        """Fill the first pending write from the five dicts of a step, if the fast path takes them."""
        if self.fast_path is None:
            return False
        return (
            stage_dicts.run(self.fast_path, lane, actions, observations, rewards, terminations, truncations) != DECLINED
        )

    def add_if_plain(
        self, lane: int, ending: int, actions: Any, observations: Any, rewards: Any, terminations: Any, truncations: Any
    ) -> bool:
        """Store a step, if the fast path takes it and it flags `ending` agents. It takes the lock itself."""
        if self.fast_path is None or self.backend.is_locked_here():
            return False
        with self.lock:
            flagged = stage_dicts.run(self.fast_path, lane, actions, observations, rewards, terminations, truncations)
            if flagged == ending:
                self.commit()
        return flagged == ending

    def stage_plain_arrays(
        self, actions: Any, observations: Any, rewards: Any, terminations: Any, truncations: Any
    ) -> bool:
        """Fill all pending writes from the arrays of a step of all lanes, if the fast path takes them."""
        if self.fast_path is None:
            return False
        return stage_arrays.run(self.fast_path, actions, observations, rewards, terminations, truncations)

    def _put_pending_values(self, writes: int) -> None:
        pending = self.pending.arrays
        heads = self.cursors["head"]
        for table in self.schema.tables:
            if not table.compressed:
                continue
            values, keys = self.pending.values_and_keys(table)
            for write, member in np.argwhere(pending.given[:writes, table.agents]).tolist():
                lane = int(pending.lane[write])
                count = int(heads[lane, table.agents[member]]) - int(pending.operation[write] == AMEND)
                keys[write, member] = self.put_value(table, member, lane, count, values[write, member])

    def put_value(self, table: Table, member: int, lane: int, count: int, value: np.ndarray) -> int:
        """Hand the value of a row to a compressed table's storage, and return its key."""
        # A ring has one key more than rows, so that a value can be put before its row is committed.
        keys_per_ring = self.schema.ring_size + 1
        key = _NO_VALUE + 1 + (member * self.schema.lanes + lane) * keys_per_ring + count % keys_per_ring
        self.storages[table.name].put(key, value)
        return key

    # Reading

    def headers(self, rows: Rows) -> np.ndarray:
        """Copies of held rows' headers."""
        return self._take(0, rows, HEADER)

    def read_column(self, column: Column, rows: Rows) -> np.ndarray:
        """Copies of one leaf of held rows, whose agents must all have this column."""
        table = column.table
        if table.compressed:
            return self.values_of_keys(table, self._take(column.number, rows, table.stored_dtype))
        return self._take(column.number, rows, column.leaf.row_dtype)

    def read(self, kind: str, agent: int, rows: Rows) -> Tree:
        """Copies of one kind of field of held rows, whose agents are laid out like `agent`. None if it has none."""
        spec = self.schema.specs[kind][agent]
        return spec and spec.build(self.read_column(column, rows) for column in self.schema.columns_of(agent, kind))

    def _take(self, column_number: int, rows: Rows, dtype: np.dtype) -> np.ndarray:
        out = np.empty(len(rows), dtype)
        take_column.run(self.arrays, column_number, rows, out.reshape(-1).view(np.uint8))
        return out

    def values_of_keys(self, table: Table, keys: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """What these keys of a compressed table stand for: `[*keys.shape, *shape]`."""
        out = np.empty(keys.shape, table.dtype) if out is None else out
        if keys.size:
            self.storages[table.name].take(keys.reshape(-1), out.reshape(keys.size, *table.dtype.shape))
        return out

    def filled(self, table: Table) -> Iterator[tuple[int, int, np.ndarray]]:
        """For each ring of a table: its member, its lane, and a view of its filled rows in the order of memory."""
        array = self.tables[table.name]
        starts = self.cursors["start"].T.tolist()
        sizes = self.rows_held.T.tolist()
        for member, agent in enumerate(table.agents):
            for lane, (start, size) in enumerate(zip(starts[agent], sizes[agent], strict=True)):
                yield member, lane, array[member][start : start + size]


def _new_storage(kind: type[ColumnStorage], table: Table) -> ColumnStorage:
    storage = kind(table.dtype.shape, table.dtype.base)
    storage.put(_NO_VALUE, np.zeros(table.dtype.shape, table.dtype.base))
    return storage


def _column_addresses(schema: Schema, tables: Mapping[str, Any], pending: PendingWrites) -> np.ndarray:
    """`RingArrays.columns`. `tables[name][member]` are that member's rows."""

    def address(table: Table, agent: int, field: str) -> int:
        return tables[table.name][table.member(agent)].ctypes.data + table.offset(field)

    entries = np.zeros((len(schema.agents), 1 + max(map(len, schema.columns))), COLUMN)
    for agent, columns in enumerate(schema.columns):
        record = schema.records[agent]
        entries[agent, 0] = (address(record, agent, "header"), record.dtype.itemsize, HEADER.itemsize, 0, 0)
        for column in columns:
            stride = column.table.stored_dtype.itemsize
            nbytes = stride if column.table.compressed else column.leaf.nbytes
            start = address(column.table, agent, column.name)
            entries[agent, column.number] = (start, stride, nbytes, column.role, pending.stored_offset(agent, column))
    return entries
