"""A store's arrays and its lock: what the writer, the samplers and the checkpoint code share.

The threading rule: hold `lock` while reading or changing anything here.
"""

import os
import weakref
from collections.abc import Iterator

import numpy as np

from marl_replay.store import commit, quick, rows
from marl_replay.store.frames import Frames
from marl_replay.store.layout import Layout, Schema, Table
from marl_replay.store.memory import Memory
from marl_replay.store.spaces import Tree
from marl_replay.store.stage import Stage, column_table, slot_dtype


class Core:
    layout: Layout
    stage: Stage
    columns: np.ndarray
    limits: np.ndarray
    quick: np.ndarray

    def __init__(self, schema: Schema, memory: Memory) -> None:
        self.memory = memory
        self.lock = memory.lock
        self.block, self.lanes = schema.block, schema.lanes
        self.tables: dict[str, np.ndarray] = {}
        self.frames: dict[str, Frames] = {}
        self.layout = layout = Layout(schema)
        try:
            shape = (2, self.lanes, len(layout.agents), rows.CURSOR_SIZE)
            self.journal = memory.array("cursors", shape, np.dtype(np.int64))
            self.settings = memory.array("settings", (6,), np.dtype(np.int64))
            self.cursors = self.journal[0]
            self.cursors[:, :, rows.START] = np.arange(self.lanes)[:, None] * self.block
            self.settings[: commit.SLOT_SIZE] = self.block, schema.turn_based, memory.durable
            self.adopt(layout)
        except (OSError, OverflowError, MemoryError) as error:
            raise memory.too_large(self.full_size(), error) from None
        memory.announce(self.full_size())
        _CORES.add(self)

    def adopt(self, layout: Layout) -> None:
        """Take a layout that differs from the present one in its masks at most."""
        tables = {}
        for table in layout.tables:
            if table.name in self.tables and not table.name.startswith("masks"):
                tables[table.name] = self.tables[table.name]
                continue
            shape, streams = (len(table.agents), self.lanes * self.block), len(table.agents) * self.lanes
            tables[table.name] = self.memory.array(table.name, shape, table.stored_dtype, streams)
            if table.compressed:
                self.frames[table.name] = Frames(table.dtype, self.lanes, self.block)
        dtype = slot_dtype(layout)
        slots = self.memory.array("stage", (self.lanes * dtype.itemsize,), np.dtype(np.uint8), self.lanes)
        stage = Stage(layout, slots.view(dtype))
        columns, limits, recipe = column_table(layout, stage, tables), stage.limits(), quick.recipe(stage)
        self.settings[commit.SLOT_SIZE] = dtype.itemsize
        self.memory.describe(layout)
        # One assignment, so that an interrupt cannot leave half of each layout.
        vars(self).update(layout=layout, tables=tables, stage=stage, columns=columns, limits=limits, quick=recipe)

    def row_size(self) -> int:
        """The bytes of one row of all agents, uncompressed."""
        return sum(len(table.agents) * table.dtype.itemsize for table in self.layout.tables)

    def full_size(self) -> int:
        row = sum(len(table.agents) * table.stored_dtype.itemsize for table in self.layout.tables)
        return row * self.lanes * self.block

    @property
    def started(self) -> bool:
        return bool(self.cursors[:, 0, rows.EPISODES].any())

    def commit(self, slots: int = 1) -> None:
        """Store what the first `slots` slots hold, or raise and store nothing."""
        if self.memory.refusal:
            raise ValueError(f"{self.memory.refusal}. Nothing was stored.")
        if self.frames:
            self._compress(slots)
        fault = commit.commit.call(self.stage.address, slots, self.settings, self.journal, self.columns, self.limits)
        if fault:
            raise self.stage.explain(fault)

    def _compress(self, slots: int) -> None:
        fields = self.stage.fields
        for table in self.layout.tables:
            if not table.compressed:
                continue
            values, handles = fields[table.name], fields[f"{table.name}/handle"]
            for slot, member in np.argwhere(fields["given"][:slots, table.agents]).tolist():
                lane, amending = int(fields["lane"][slot]), int(fields["operation"][slot] == commit.AMEND)
                count = int(self.cursors[lane, table.agents[member], rows.HEAD]) - amending
                handles[slot, member] = self.frames[table.name].put(member, lane, count, values[slot, member])

    def filled(self, table: Table) -> Iterator[tuple[int, int, np.ndarray]]:
        """For each track of a table: its member number, its lane, and its filled rows in ring order."""
        array = self.tables[table.name]
        for member, agent in enumerate(table.agents):
            cursors = self.cursors[:, agent]
            starts, held = cursors[:, rows.START], cursors[:, rows.HEAD] - cursors[:, rows.TAIL]
            for lane, (start, size) in enumerate(zip(starts.tolist(), held.tolist(), strict=True)):
                yield member, lane, array[member][start : start + size]

    def read(self, kind: str, places: np.ndarray, agent: int) -> Tree:
        """One field of held rows, each an (agent, lane, count) of agents laid out like `agent`; or None."""
        spec = self.layout.specs[kind][agent]
        if spec is None:
            return None
        arrays = []
        for number, column in self.layout.find(agent, kind):
            table = column.table
            dtype = table.stored_dtype if table.compressed else np.dtype((column.leaf.dtype, column.leaf.shape))
            array = self.take(number, places, dtype)
            arrays.append(self.frames[table.name].read(array) if table.compressed else array)
        return spec.build(arrays)

    def take(self, column: int, places: np.ndarray, dtype: np.dtype) -> np.ndarray:
        out = np.empty(len(places), dtype)
        rows.take(self.cursors, self.columns, self.block, column, places, out.reshape(-1).view(np.uint8))
        return out


def places_of(agent: int, lane: int, start: int, stop: int) -> np.ndarray:
    """The rows `start` to `stop` of a track, for `Core.read`."""
    places = np.empty((max(stop - start, 0), 3), np.int64)
    places[:, :2], places[:, 2] = (agent, lane), np.arange(start, stop)
    return places


# A fork waits until no store is being changed, so that the child inherits whole rows and free locks.
_CORES: "weakref.WeakSet[Core]" = weakref.WeakSet()
_HELD: list[Core] = []


def _before_fork() -> None:
    for core in list(_CORES):
        core.memory.thread_lock.acquire()
        _HELD.append(core)


def _after_fork(child: bool) -> None:
    while _HELD:
        memory = _HELD.pop().memory
        memory.thread_lock.release()
        if child:
            memory.forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
    )
