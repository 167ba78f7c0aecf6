"""The values that a store keeps apart from its rows: their keys, and the turns that threads take on them."""

import copy
import time

import numpy as np

from marl_replay.common import new_lock
from marl_replay.rings.compressed import LZ4Storage, block_of
from marl_replay.rings.device_columns import DeviceColumns
from marl_replay.rings.pending import AMEND, PendingWrites
from marl_replay.rings.storage import ColumnStorage
from marl_replay.schema import Schema, Table

_NO_VALUE = 0
"""The key of zeros in every `ColumnStorage`. A row without an observation has it."""

_TAKEN_AT_ONCE_NBYTES = 1 << 20
_PAUSE_SECONDS = 1e-4


class Storages:
    """One `ColumnStorage` for each compressed table, or the columns on a device.

    Attributes:
        by_table: these, by their tables' names.
        on_device: the columns of a store with a device.
        lock: held around any call of one. A writer holds it from its `put` until its commit.
        has_waiting_writer: Python's locks are not fair, so readers pause for one.
    """

    def __init__(self, schema: Schema, by_table: dict[str, ColumnStorage]) -> None:
        self._schema = schema
        self.by_table = by_table
        self.on_device: DeviceColumns | None = None
        self.lock = new_lock()
        self.has_waiting_writer = False

    @classmethod
    def empty(cls, schema: Schema, kind: type[ColumnStorage] | None, commits: memoryview) -> "Storages":
        by_table = {}
        for table in schema.tables:
            if table.compressed:
                by_table[table.name] = storage = (kind or LZ4Storage)(table.dtype.shape, table.dtype.base)
                storage.put(_NO_VALUE, np.zeros(table.dtype.shape, table.dtype.base))
        storages = cls(schema, by_table)
        if schema.device is not None:
            storages.on_device = DeviceColumns(schema, storages.lock, commits)
        return storages

    @property
    def are_used(self) -> bool:
        """If so, Python has to see each write."""
        return bool(self.by_table) or self.on_device is not None

    def copy(self) -> "Storages":
        """Of the compressed values."""
        with self.lock:
            return Storages(self._schema, copy.deepcopy(self.by_table))

    @property
    def nbytes(self) -> int:
        with self.lock:
            return sum(storage.nbytes for storage in self.by_table.values())

    def put_pending_values(self, pending: PendingWrites, writes: int, heads: np.ndarray) -> None:
        """Give the first `writes` pending writes their keys. `heads` is `[lanes, agents]`."""
        arrays = pending.arrays
        for table in pending.schema.tables:
            if not table.compressed:
                continue
            values, keys = pending.values_and_keys(table)
            for write, member in np.argwhere(arrays.given[:writes, table.agents]).tolist():
                lane = int(arrays.lane[write])
                count = int(heads[lane, table.agents[member]]) - int(arrays.operation[write] == AMEND)
                keys[write, member] = self.put(table, member, lane, count, values[write, member])

    def put(
        self, table: Table, member: int, lane: int, count: int, value: np.ndarray, block: bytes | None = None
    ) -> int:
        """Hand over the value of a row, and return its key. Its LZ4 `block`, if at hand, is not made again."""
        # A ring has one key more than rows, so that a value can be put before its row is committed.
        keys_per_ring = self._schema.ring_size + 1
        key = _NO_VALUE + 1 + (member * self._schema.lanes + lane) * keys_per_ring + count % keys_per_ring
        storage = self.by_table[table.name]
        if block is not None and type(storage) is LZ4Storage:
            storage.put_block(key, block)
        else:
            storage.put(key, value)
        return key

    def blocks_of_keys(self, table: Table, keys: np.ndarray) -> list[bytes]:
        """What these keys, `[n]`, stand for, as LZ4 blocks."""
        storage = self.by_table[table.name]
        if type(storage) is not LZ4Storage:
            return [block_of(value) for value in self.values_of_keys(table, keys)]
        self._give_way()
        with self.lock:
            return storage.take_blocks(keys)

    def values_of_keys(self, table: Table, keys: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """What these keys stand for: `[*keys.shape, *shape]`."""
        out = np.empty(keys.shape, table.dtype) if out is None else out
        values = out.reshape(keys.size, *table.dtype.shape)
        size = max(_TAKEN_AT_ONCE_NBYTES // table.dtype.itemsize, 1)
        for start in range(0, keys.size, size):
            self._give_way()
            with self.lock:
                self.by_table[table.name].take(keys.reshape(-1)[start : start + size], values[start : start + size])
        return out

    def _give_way(self) -> None:
        if self.has_waiting_writer:
            time.sleep(_PAUSE_SECONDS)
