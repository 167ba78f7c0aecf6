"""What a commit must put into the columns on a device. It is worked out before the rows change."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from marl_replay.kernels import ArrayOf, Integers, kernel
from marl_replay.rings.device_columns import SPARE_ROW, DeviceColumns, Put
from marl_replay.rings.pending import AMEND, CHAIN, CLEAR, END, PendingArrays, PendingWrites, field_name
from marl_replay.rings.rows import RingArrays, position_of
from marl_replay.schema import SHARED, WITH_OBSERVATION, WITH_STEP, Column, DeviceValue


class GivenTensor(NamedTuple):
    """Values of a call that are on the device already, so that its pending writes do not have them."""

    column: Column
    members: range
    """Of the column's table."""
    value: DeviceValue
    """`[writes, members, *shape]`, or `[writes, *shape]` for each of those members."""


class GivenTensors(NamedTuple):
    tensors: Sequence[GivenTensor] = ()
    unseen: np.ndarray | None = None
    """`[writes, agents]`: who gets zeros for an observation, whatever the tensors have."""


def puts_for(
    columns: DeviceColumns, rings: RingArrays, pending: PendingWrites, writes: int, given: GivenTensors
) -> list[Put]:
    """For the first `writes` pending writes. Call it in the turn of their commit."""
    puts = []
    listed: dict[object, tuple[np.ndarray, np.ndarray]] = {}
    for column in pending.schema.device_columns:
        key = (column.table.agents, column.kind)
        if key not in listed:
            listed[key] = _rows_of(columns, rings, pending, writes, column, given.unseen)
        filled, cleared = listed[key]
        if cleared.max(initial=SPARE_ROW) > SPARE_ROW:
            puts.append(Put(column, cleared, None))
        if filled.max(initial=SPARE_ROW) > SPARE_ROW:
            tensors = [own for own in given.tensors if field_name(own.column) == field_name(column)]
            puts += _puts_of_values(column, filled, pending.values(column)[:writes], tensors)
    return puts


def _puts_of_values(column: Column, rows: np.ndarray, staged: np.ndarray, tensors: list[GivenTensor]) -> Iterator[Put]:
    """`staged` has the values of the members without a tensor."""
    is_staged = np.ones(rows.shape[1], bool)
    for _, members, value in tensors:
        is_staged[members.start : members.stop] = False
        own: Any = rows if len(members) == rows.shape[1] else rows[:, members.start : members.stop]
        if value.chosen is not None:
            of_all_lanes = np.full((len(value.chosen), len(members)), SPARE_ROW)
            of_all_lanes[value.chosen] = own
            own = of_all_lanes
        has_members = value.tensor.ndim == 2 + len(column.leaf.shape)
        yield Put(column, own, value.tensor if has_members else value.tensor[:, None])
    if not tensors:
        yield Put(column, rows, staged)
    elif is_staged.any():
        yield Put(column, rows[:, is_staged], staged[:, is_staged])


def _rows_of(
    columns: DeviceColumns,
    rings: RingArrays,
    pending: PendingWrites,
    writes: int,
    column: Column,
    unseen: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """`[writes, members]` of row numbers, twice: where each value goes, and which row gets zeros."""
    agents = np.array(column.table.agents)
    filled, cleared = rows = np.full((2, writes, len(agents)), SPARE_ROW)
    _list_rows.run(rings, pending.arrays, column.role, agents, columns.first_row(np.arange(len(agents))), rows)
    if unseen is not None and column.kind == "obs":
        is_blank = unseen[:, agents]
        cleared[is_blank] = filled[is_blank]
        filled[is_blank] = SPARE_ROW
    return filled, cleared


@kernel
def _list_rows(
    rings: RingArrays,
    pending: PendingArrays,
    role: int,
    agents: Integers,
    first_rows: Integers,
    rows: Annotated[np.ndarray, ArrayOf(np.int64, 3)],
) -> None:
    """It follows what `apply` in `commit.py` does to a column of this role."""
    filled = rows[0]
    cleared = rows[1]
    for write in range(len(filled)):
        operation = pending.operation[write]
        stepping = operation <= CHAIN
        for member in range(0 if operation in (END, CLEAR) else len(agents)):
            agent = agents[member]
            cursor = rings.cursors[pending.lane[write], agent]
            newest = first_rows[member] + position_of(cursor, rings.ring_size, cursor.head - 1)
            new = first_rows[member] + position_of(cursor, rings.ring_size, cursor.head)
            given = pending.given[write, agent]
            if operation == AMEND:
                if given and role == WITH_OBSERVATION:
                    filled[write, member] = newest
                continue
            ended = stepping and (pending.terminated[write, agent] or pending.truncated[write, agent])
            acts = stepping and given and cursor.alive != 0
            is_observed = acts or (given and not ended)
            if role == WITH_STEP and acts:
                filled[write, member] = newest
            if role == SHARED or (role == WITH_OBSERVATION and is_observed):
                filled[write, member] = new
            elif is_observed or not rings.turn_based:
                cleared[write, member] = new
