"""The `[agents, capacity, ...]` views of a store."""

from typing import Any

import numpy as np

from marl_replay.common import names_in_words
from marl_replay.errors import NoSuchView
from marl_replay.rings import Rings, zeros
from marl_replay.schema import Agent, Table, Tree


def field_view(rings: Rings, kind: str, agent: int, *, writable: bool = False) -> Tree:
    """One kind of field of an agent's group. Writes to a `writable` view are neither checked nor locked."""
    leaves = []
    for column in rings.schema.columns_of(agent, kind):
        if column.on_device:
            leaves.append(rings.device_columns.view(column))
            continue
        table = _table_view(rings, column.table, writable)
        leaves.append(table[column.name] if table.dtype.fields else table)
    return rings.schema.specs[kind][agent].build(leaves)


def header_view(rings: Rings, name: str, agent: int, *, writable: bool = False) -> np.ndarray:
    """As `field_view`, for one field of the rows' headers."""
    return _table_view(rings, rings.schema.records[agent], writable)["header"][name]


def _table_view(rings: Rings, table: Table, writable: bool) -> np.ndarray:
    if table.compressed:
        raise NoSuchView("A compressed store has no obs view: read it through a sampler or episodes().")
    rings.catch_up()
    array = rings.tables[table.name]
    if isinstance(array, list):  # A mapped checkpoint holds only the filled rows, and never changes.
        array = zeros((len(table.agents), rings.schema.capacity), table.dtype)
        for member, lane, rows in rings.filled(table):
            array[member, lane * rings.schema.ring_size :][: len(rows)] = rows
    view = array.view()
    view.flags.writeable = writable
    return view


class Views:
    """Read-only arrays `[agents, capacity, ...]` in ring order, lane after lane. They show later writes.

    A row that is no step has zeros for its action, reward and flags. Of a store with a device, `obs` is a tensor
    there, which torch cannot make read-only.
    """

    rings: Rings

    def _first_agent(self) -> int:
        schema = self.rings.schema
        if len(schema.groups) > 1:
            firsts = names_in_words(names[0] for names in schema.group_names)
            raise NoSuchView(f"The agents' shapes or dtypes differ: use store.group(agent), as with {firsts}.")
        return 0

    @property
    def obs(self) -> Any:
        """A read-only view `[agents, capacity, ...]` of the observations, in ring order, lane after lane.

        Like the other views, it shows later writes. If a store has several groups, read all views from a `Group`.
        A compressed store has no `obs`. On a device it is a tensor there, which torch cannot make read-only.
        """
        return field_view(self.rings, "obs", self._first_agent())

    @property
    def action(self) -> Any:
        """A read-only view `[agents, capacity, ...]` of the actions. It has zeros in a row that is no step."""
        return field_view(self.rings, "action", self._first_agent())

    @property
    def reward(self) -> np.ndarray:
        """A read-only view `[agents, capacity]` of the rewards, float32. It is 0 in a row that is no step."""
        return header_view(self.rings, "reward", self._first_agent())

    @property
    def terminated(self) -> np.ndarray:
        """A read-only view `[agents, capacity]`: whether the row's step ended its life by termination."""
        return header_view(self.rings, "terminated", self._first_agent())

    @property
    def truncated(self) -> np.ndarray:
        """A read-only view `[agents, capacity]`: whether the row's step ended its life by truncation."""
        return header_view(self.rings, "truncated", self._first_agent())

    @property
    def is_step(self) -> np.ndarray:
        """A read-only view `[agents, capacity]`: whether the agent acted there, and `clear()` has not dropped it."""
        return header_view(self.rings, "is_step", self._first_agent())


class Group(Views):
    """Agents whose observations and actions agree in shape and dtype, and their views.

    `store.group(agent)` and `store.groups` give them.

    Examples:
        >>> group = store.group("a")
        >>> group.agents, group.reward[0, :4].tolist()
        (['a', 'b'], [1.0, 2.0, 3.0, 0.0])
    """

    def __init__(self, rings: Rings, number: int) -> None:
        self.rings = rings
        self._number = number

    def _first_agent(self) -> int:
        return self.rings.schema.groups[self._number][0]

    @property
    def agents(self) -> list[Agent]:
        """The agents along the first axis of the views."""
        return list(self.rings.schema.group_names[self._number])

    def __repr__(self) -> str:
        return f"Group({names_in_words(self.agents)})"
