"""Moving a store's filled rows into a new store, of the same capacity or another."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from marl_replay.rings.backend import Backend
from marl_replay.rings.reader import Reader
from marl_replay.rings.rings import Rings
from marl_replay.rings.storage import ColumnStorage
from marl_replay.schema import Schema, Table

PIECE_NBYTES = 1 << 22
"""Rows move in pieces of about this size."""

ReadRows: TypeAlias = Callable[[np.ndarray], list[bytes] | None]
"""It fills an array with a table's next rows. If they came from LZ4 blocks that can be kept, it returns those."""


class Snapshot(NamedTuple):
    schema: Schema
    cursors: np.ndarray
    tables: dict[str, list[np.ndarray]]
    """The bytes of each ring's filled rows."""
    storages: dict[str, ColumnStorage]


def capture(rings: Rings) -> Snapshot:
    """Of rings without a device."""
    reader = Reader(rings)

    def copy_rows() -> Snapshot:
        schema = reader.schema
        tables = {table.name: [as_bytes(rows).copy() for *_, rows in reader.filled(table)] for table in schema.tables}
        storages = reader.storages.copy()
        reader.check_unchanged()
        return Snapshot(schema, reader.cursors.copy(), tables, storages.by_table)

    return reader.as_of_one_moment(copy_rows)


def restore(snapshot: Snapshot) -> Rings:
    rings = Rings(snapshot.schema, Backend())
    set_cursors(rings, snapshot.cursors, snapshot.schema.ring_size)
    rings.storages.by_table = snapshot.storages
    for table in rings.schema.tables:
        for (*_, target), rows in zip(rings.filled(table), snapshot.tables[table.name], strict=True):
            as_bytes(target)[:] = rows
    return rings


def as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def set_cursors(rings: Rings, saved: np.ndarray, saved_ring_size: int) -> None:
    """Take over another store's cursors. With another ring size, each ring restarts at its oldest kept row."""
    cursors = rings.cursors
    starts = cursors["start"].copy()
    cursors[:] = saved
    cursors["start"] = starts
    if rings.schema.ring_size != saved_ring_size:
        cursors["tail"] = np.maximum(saved["tail"], saved["head"] - rings.schema.ring_size)
        cursors["origin"] = cursors["tail"]
    rings.after_lost_step[:, : cursors.shape[1]] = cursors["tail"]


def load_rows(rings: Rings, table: Table, saved: np.ndarray, read_into: ReadRows) -> None:
    """Fill a table from a stream of its rings' rows, which lie as the `saved` cursors had them in memory."""
    rows_at_once = max(PIECE_NBYTES // max(table.dtype.itemsize, 1), 1)
    scratch = np.empty(min(rows_at_once, int(saved["head"].max())), table.dtype)
    for member, lane, target in rings.filled(table):
        old = saved[lane, table.agents[member]]
        new = rings.cursors[lane, table.agents[member]]
        oldest_kept = int(new["tail"])
        wrapped = int(old["head"] - (old["tail"] - old["origin"]))  # The rows from here on come first in memory.
        for first, stop in ((wrapped, int(old["head"])), (int(old["tail"]), wrapped)):
            count = first
            while count < stop:
                size = min(rows_at_once, (oldest_kept if count < oldest_kept < stop else stop) - count)
                place = (count - int(new["origin"])) % rings.schema.ring_size
                is_kept = count >= oldest_kept
                blocks = read_into(target[place : place + size] if is_kept and not table.compressed else scratch[:size])
                for i in range(size if is_kept and table.compressed else 0):
                    block = blocks[i] if blocks else None
                    target[place + i] = rings.storages.put(table, member, lane, count + i, scratch[i], block)
                count += size
