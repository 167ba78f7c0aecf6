"""Moving a store's filled rows into a new store, of the same capacity or another."""

from collections.abc import Callable
from typing import Any

import numpy as np

from marl_replay.store import rows
from marl_replay.store.core import Core
from marl_replay.store.layout import Schema, Table
from marl_replay.store.memory import Memory

CHUNK = 1 << 22
"""Rows move in pieces of about this many bytes."""


def capture(core: Core) -> tuple[Any, ...]:
    with core.lock:
        tables = {
            table.name: [as_bytes(part).copy() for *_, part in core.filled(table)] for table in core.layout.tables
        }
        frames = {name: frames.copy() for name, frames in core.frames.items()}
        return core.layout.schema, core.cursors.copy(), tables, frames


def restore(schema: Schema, cursors: np.ndarray, tables: dict[str, Any], frames: dict[str, Any]) -> Core:
    core = Core(schema, Memory())
    set_cursors(core, cursors, schema.block)
    core.frames = frames
    for table in core.layout.tables:
        for (*_, target), part in zip(core.filled(table), tables[table.name], strict=True):
            as_bytes(target)[:] = part
    return core


def as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def set_cursors(core: Core, saved: np.ndarray, saved_block: int) -> None:
    """Take over another store's cursors. With another block size, each ring restarts at its oldest kept row."""
    starts = core.cursors[:, :, rows.START].copy()
    core.cursors[:] = saved
    core.cursors[:, :, rows.START] = starts
    if core.block != saved_block:
        tails = np.maximum(saved[:, :, rows.TAIL], saved[:, :, rows.HEAD] - core.block)
        core.cursors[:, :, rows.TAIL] = core.cursors[:, :, rows.ORIGIN] = tails


def pour(core: Core, table: Table, saved: np.ndarray, read_into: Callable[[np.ndarray], None]) -> None:
    """Fill a table from a stream of its tracks' rows, each in the ring order of the `saved` cursors."""
    rows_at_once = max(CHUNK // max(table.dtype.itemsize, 1), 1)
    scratch = np.empty(min(rows_at_once, int(saved[:, :, rows.HEAD].max())), table.dtype)
    for member, lane, target in core.filled(table):
        agent = table.agents[member]
        head, tail, origin = saved[lane, agent, [rows.HEAD, rows.TAIL, rows.ORIGIN]].tolist()
        kept, new_origin = core.cursors[lane, agent, [rows.TAIL, rows.ORIGIN]].tolist()
        wrapped = head - (tail - origin)  # The newest rows of a ring that has wrapped come first.
        for first, last in ((wrapped, head), (tail, wrapped)):
            count = first
            while count < last:
                size = min(rows_at_once, (kept if count < kept < last else last) - count)
                position = (count - new_origin) % core.block
                if count >= kept and not table.compressed:
                    read_into(target[position : position + size])
                else:
                    read_into(scratch[:size])
                    for i in range(size if count >= kept else 0):
                        target[position + i] = core.frames[table.name].put(member, lane, count + i, scratch[i])
                count += size


def recount(core: Core) -> None:
    """Count the held steps of each lane anew."""
    turn_based = core.layout.schema.turn_based
    for lane in range(core.lanes):
        steps: Any = 0
        for agent, record in core.layout.records.items():
            start, head, tail = core.cursors[lane, agent, [rows.START, rows.HEAD, rows.TAIL]]
            flags = core.tables[record.name][record.member(agent)][start : start + head - tail]["header"]["is_step"]
            steps = steps + np.count_nonzero(flags) if turn_based else steps | flags
        core.cursors[lane, 0, rows.STEPS_HELD] = steps if turn_based else np.count_nonzero(steps)
