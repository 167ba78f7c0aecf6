"""The `[agents, capacity, ...]` views of a store."""

from typing import Any

import numpy as np

from marl_replay._util import names_in_words
from marl_replay.errors import NoSuchView
from marl_replay.store.core import Core
from marl_replay.store.layout import Table
from marl_replay.store.memory import zeros
from marl_replay.store.spaces import Agent, Tree


class Views:
    """Read-only arrays `[agents, capacity, ...]` in ring order, lane after lane. They show later writes.

    A row that is no step has zeros for its action, reward and flags.
    """

    _core: Core

    def _members(self) -> tuple[int, ...]:
        groups = self._core.layout.groups
        if len(groups) > 1:
            firsts = names_in_words(self._core.layout.agents[members[0]] for members in groups)
            raise NoSuchView(f"The agents' shapes or dtypes differ: use store.group(agent), as with {firsts}.")
        return groups[0]

    def _table(self, table: Table) -> np.ndarray:
        core = self._core
        if table.compressed:
            raise NoSuchView("A compressed store has no obs view: read it through a sampler or episodes().")
        array = core.tables[table.name]
        if isinstance(array, list):  # A mapped checkpoint holds only the filled rows, and never changes.
            array = zeros((len(table.agents), core.lanes * core.block), table.dtype)
            for member, lane, filled in core.filled(table):
                array[member, lane * core.block :][: len(filled)] = filled
        view = array.view()
        view.flags.writeable = False
        return view

    def _field(self, kind: str) -> Tree:
        layout, agent = self._core.layout, self._members()[0]
        tables = [(self._table(column.table), column) for _, column in layout.find(agent, kind)]
        return layout.specs[kind][agent].build(t[c.name] if t.dtype.fields else t for t, c in tables)

    def _header(self, name: str) -> np.ndarray:
        return self._table(self._core.layout.records[self._members()[0]])["header"][name]

    @property
    def obs(self) -> Any:
        return self._field("obs")

    @property
    def action(self) -> Any:
        return self._field("action")

    @property
    def reward(self) -> np.ndarray:
        return self._header("reward")

    @property
    def terminated(self) -> np.ndarray:
        return self._header("terminated")

    @property
    def truncated(self) -> np.ndarray:
        return self._header("truncated")

    @property
    def is_step(self) -> np.ndarray:
        """Whether the agent acted on the row's observation, and `clear()` has not dropped that step."""
        return self._header("is_step")


class Group(Views):
    """Agents whose observations and actions agree in shape and dtype, and their views."""

    def __init__(self, core: Core, number: int) -> None:
        self._core, self._number = core, number

    def _members(self) -> tuple[int, ...]:
        return self._core.layout.groups[self._number]

    @property
    def agents(self) -> list[Agent]:
        return [self._core.layout.agents[member] for member in self._members()]

    def __repr__(self) -> str:
        return f"Group({names_in_words(self.agents)})"
