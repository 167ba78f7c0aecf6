"""Pending writes: a call's checked values, laid out for the kernel that commits them.

Filling one touches no row, so a refusal or an interrupt leaves the store as it was. `pending_dtype` is the one
definition of the layout. Python and kernels both reach it through views of its fields.
"""

from typing import Annotated, Any, TypeAlias

import numpy as np

from marl_replay.kernels import ArrayOf, Bound, Strided, number_code
from marl_replay.rings.owners import own_token
from marl_replay.rings.pages import zeros
from marl_replay.schema import LABELS, Column, Schema, Table, refusal

# A pending write's operation.
ADD = 0  # A step.
CHAIN = 1  # A step after which a flagged agent lives on at once. Its next life's first observation is the final one.
BEGIN = 2  # Truncate the open lives, and start new ones.
END = 3  # Truncate the open lives, but for those of the agents that are marked as `given`.
AMEND = 4  # Replace the observation in the newest row.
CLEAR = 5  # Make every held step undrawable.
RESUME = 6  # Start lives, if any, in an episode in which nobody is alive just now. Only a copy of episodes needs it.

ACTION_LIMIT = np.dtype(
    [
        ("offset", np.int64),  # Of one element of an action, in a pending write.
        ("code", np.int64),  # Its `number_code`, or 0 beyond the agent's last element.
        ("low", np.float64),
        ("high", np.float64),
    ],
    align=True,
)

_Flags: TypeAlias = Annotated[np.ndarray, ArrayOf(bool, 2, strided=True)]


def pending_dtype(schema: Schema) -> np.dtype:
    """One operation on one lane. A column's field is `[agents of its table, *shape]`."""
    per_agent = (len(schema.agents),)
    fields: dict[str, Any] = {
        "operation": np.int64,
        "lane": np.int64,
        "reward": (np.float64, per_agent),
        "terminated": (bool, per_agent),
        "truncated": (bool, per_agent),
        "given": (bool, per_agent),  # Whether the agent is given an observation.
    }
    for columns in schema.columns:
        for column in columns:
            members = len(column.table.agents)
            fields[field_name(column)] = (column.leaf.dtype, (members, *column.leaf.shape))
            if column.table.compressed:
                fields[_keys_name(column.table)] = (np.int64, (members,))
    return np.dtype(list(fields.items()), align=True)


def field_name(column: Column) -> str:
    """In `pending_dtype`."""
    return f"{column.table.name}/{column.name}" if column.table.dtype.fields else column.table.name


def _keys_name(table: Table) -> str:
    return f"{table.name}/key"


class PendingArrays(Bound):
    operation: Strided
    lane: Strided
    reward: Annotated[np.ndarray, ArrayOf(np.float64, 2, strided=True)]  # [writes, agents], as are the flags.
    terminated: _Flags
    truncated: _Flags
    given: _Flags
    address: int  # Of the first write. Columns are reached from here, by their offsets.
    nbytes: int  # Of one write.
    limits: Annotated[np.ndarray, ArrayOf(ACTION_LIMIT, 2)]  # [agents, elements of an action]
    token: int  # Of the thread that fills them.


class PendingWrites:
    """One thread's room for a pending write per lane. A call fills as many as it names lanes, from the first on.

    Attributes:
        writes: the array of `pending_dtype`.
        bytes: the same memory.
        arrays: views of the fields that every write has.
        targets: `targets[kind][agent]` has a view `[writes, *shape]` for each leaf.
        group_targets: `group_targets[kind][group]` has a view `[writes, agents, *shape]` for each leaf.
    """

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.writes = writes = zeros((schema.lanes,), pending_dtype(schema), schema.lanes)
        self.bytes = writes.view(np.uint8).data
        self._fields = {name: writes[name] for name in writes.dtype.names or ()}
        self._offsets = {name: field[1] for name, field in (writes.dtype.fields or {}).items()}
        self.targets = {kind: [self._views(agent, kind) for agent in schema.numbers.values()] for kind in LABELS}
        self.group_targets = {
            kind: [[self.values(column) for column in schema.columns_of(group[0], kind)] for group in schema.groups]
            for kind in LABELS
        }
        self.arrays = PendingArrays(
            writes,
            operation=writes["operation"],
            lane=writes["lane"],
            reward=writes["reward"],
            terminated=writes["terminated"],
            truncated=writes["truncated"],
            given=writes["given"],
            address=writes.ctypes.data,
            nbytes=writes.itemsize,
            limits=self._action_limits(),
            token=own_token(),
        )

    def start(self, operation: int, lanes: int | np.ndarray, count: int = 1) -> None:
        self.arrays.operation[:count] = operation
        self.arrays.lane[:count] = lanes

    def values(self, column: Column) -> np.ndarray:
        """`[writes, agents of the column's table, *shape]`."""
        return self._fields[field_name(column)]

    def values_and_keys(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """Of a compressed table. Only the keys go into the rows."""
        return self._fields[table.name], self._fields[_keys_name(table)]

    def value_offset(self, agent: int, column: Column) -> int:
        """Where an agent's value of a column is in a write."""
        return self._offsets[field_name(column)] + column.table.member(agent) * column.leaf.nbytes

    def stored_offset(self, agent: int, column: Column) -> int:
        """Where the bytes for the row are: the value, or its key if the column is compressed."""
        table = column.table
        if not table.compressed:
            return self.value_offset(agent, column)
        return self._offsets[_keys_name(table)] + table.member(agent) * table.stored_dtype.itemsize

    def _views(self, agent: int, kind: str) -> list[np.ndarray]:
        return [self.values(column)[:, column.table.member(agent)] for column in self.schema.columns_of(agent, kind)]

    def _action_limits(self) -> np.ndarray:
        by_agent = [self._limits_of(agent) for agent in self.schema.numbers.values()]
        limits = np.zeros((len(by_agent), max(map(len, by_agent))), ACTION_LIMIT)
        for agent, own in enumerate(by_agent):
            limits[agent, : len(own)] = own
        return limits

    def _limits_of(self, agent: int) -> list[tuple[int, int, float, float]]:
        entries: list[tuple[int, int, float, float]] = []
        for column in self.schema.columns_of(agent, "action"):
            leaf = column.leaf
            if limits := leaf.limits():
                lows, highs = (np.broadcast_to(limit, leaf.shape).ravel().tolist() for limit in limits)
                start = self.value_offset(agent, column)
                offsets = range(start, start + leaf.nbytes, leaf.dtype.itemsize)
                entries += zip(offsets, [number_code(leaf.dtype)] * len(offsets), lows, highs, strict=True)
        return entries


def no_episode(lane: int) -> ValueError:
    return refusal(f"add was called outside an episode: no agent of lane {lane} is alive, so call begin first")
