"""Reading rows by a set of cursors."""

from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np

from marl_replay.kernels import Records
from marl_replay.rings.device_columns import DeviceColumns
from marl_replay.rings.pending import PendingWrites
from marl_replay.rings.rows import COLUMN, RingArrays, Rows, take_column
from marl_replay.rings.storages import Storages
from marl_replay.schema import HEADER, Column, Schema, Table, Tree, to_numpy


class RingView:
    """The rows that some cursors name. Agents are numbers here.

    Attributes:
        schema: what the rows hold.
        tables: the arrays `[agents, capacity]`, by their names in the schema.
        cursors: `[lanes, agents]` of `CURSOR`.
        arrays: all that a kernel needs to find a row.
        storages: the `ColumnStorage` of each compressed table.
    """

    schema: Schema
    tables: dict[str, np.ndarray]
    cursors: Records
    arrays: RingArrays
    storages: Storages

    @property
    def device_columns(self) -> DeviceColumns:
        """Of a store that has a device."""
        return cast(DeviceColumns, self.storages.on_device)

    @property
    def rows_held(self) -> np.ndarray:
        """`[lanes, agents]`."""
        return self.cursors["head"] - self.cursors["tail"]

    @property
    def nbytes_held(self) -> int:
        """On the host. Compressed values count with their keys."""
        by_agent = self.rows_held.sum(0)
        return sum(int(by_agent[list(own.agents)].sum()) * own.stored_dtype.itemsize for own in self.schema.tables)

    def headers(self, rows: Rows) -> np.ndarray:
        """Copies of held rows' headers."""
        return self._take(0, rows, HEADER)

    def read_column(self, column: Column, rows: Rows) -> np.ndarray:
        """Copies of one leaf of held rows, whose agents must all have this column."""
        table = column.table
        if column.on_device:
            return to_numpy(self._take_on_device(column, rows))
        if table.compressed:
            return self.storages.values_of_keys(table, self._take(column.number, rows, table.stored_dtype))
        return self._take(column.number, rows, column.leaf.row_dtype)

    def read(self, kind: str, agent: int, rows: Rows) -> Tree:
        """Copies of one kind of field of held rows, whose agents are laid out like `agent`. None if it has none."""
        spec = self.schema.specs[kind][agent]
        return spec and spec.build(self.read_column(column, rows) for column in self.schema.columns_of(agent, kind))

    def read_in_place(self, kind: str, agent: int, rows: Rows) -> Tree:
        """As `read`, but the copies of a column on a device stay there."""
        columns = self.schema.columns_of(agent, kind)
        leaves = (self._take_on_device(own, rows) if own.on_device else self.read_column(own, rows) for own in columns)
        return self.schema.specs[kind][agent].build(leaves)

    def row_numbers(self, table: Table, rows: Rows) -> np.ndarray:
        """Of held rows of a table's agents, in its columns on the device."""
        members = 0 if table.shared else np.searchsorted(table.agents, rows["agent"])
        return self.device_columns.first_row(members) + self.positions_of(rows)

    def positions_of(self, rows: Rows) -> np.ndarray:
        """Of held rows, among all rows of their agents."""
        ring = (rows["lane"], rows["agent"])
        return self.cursors["start"][ring] + (rows["count"] - self.cursors["origin"][ring]) % self.schema.ring_size

    def _take_on_device(self, column: Column, rows: Rows) -> Any:
        columns = self.device_columns
        numbers = columns.device.move(self.row_numbers(column.table, rows))
        with columns.lock:
            columns.catch_up()
            return columns.take(column, numbers)

    def _take(self, column_number: int, rows: Rows, dtype: np.dtype) -> np.ndarray:
        out = np.empty(len(rows), dtype)
        take_column.run_for(len(rows))(self.arrays, column_number, rows, out.reshape(-1).view(np.uint8))
        return out

    def filled(self, table: Table) -> Iterator[tuple[int, int, np.ndarray]]:
        """For each ring of a table: its member, its lane, and a view of its filled rows in the order of memory."""
        array = self.tables[table.name]
        starts = self.cursors["start"].T.tolist()
        sizes = self.rows_held.T.tolist()
        for member, agent in enumerate(table.agents):
            for lane, (start, size) in enumerate(zip(starts[agent], sizes[agent], strict=True)):
                yield member, lane, array[member][start : start + size]

    def recount(self, lanes: np.ndarray) -> None:
        """Count the held steps of these lanes anew."""
        schema = self.schema
        for lane in lanes.tolist():
            by_agent = []
            for agent, cursor in enumerate(self.cursors[lane]):
                table = schema.records[agent]
                ring = self.tables[table.name][table.member(agent)][cursor["start"] :]
                by_agent.append(ring["header"]["is_step"][: cursor["head"] - cursor["tail"]])
            steps = np.concatenate(by_agent) if schema.turn_based else np.any(by_agent, axis=0)
            self.cursors["steps_held"][lane, 0] = np.count_nonzero(steps)


def column_addresses(tables: Mapping[str, Any], pending: PendingWrites) -> np.ndarray:
    """`RingArrays.columns`. `tables[name][member]` are that member's rows. A column on a device is all zeros."""
    schema = pending.schema

    def address(table: Table, agent: int, field: str) -> int:
        return tables[table.name][table.member(agent)].ctypes.data + table.offset(field)

    entries = np.zeros((len(schema.agents), 1 + max(map(len, schema.columns))), COLUMN)
    for agent, columns in enumerate(schema.columns):
        record = schema.records[agent]
        entries[agent, 0] = (address(record, agent, "header"), record.stored_dtype.itemsize, HEADER.itemsize, 0, 0)
        for column in columns:
            if column.on_device:
                continue
            stride = column.table.stored_dtype.itemsize
            nbytes = stride if column.table.compressed else column.leaf.nbytes
            start = address(column.table, agent, column.name)
            entries[agent, column.number] = (start, stride, nbytes, column.role, pending.stored_offset(agent, column))
    return entries
