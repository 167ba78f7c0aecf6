"""Copying a store from the host to a device, or back."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from marl_replay.rings.backend import Backend
from marl_replay.rings.copying import PIECE_NBYTES, capture, restore, set_cursors
from marl_replay.rings.reader import Reader
from marl_replay.rings.rings import Rings
from marl_replay.rings.rows import ROW, Rows
from marl_replay.rings.view import RingView
from marl_replay.schema import Table


def moved(rings: Rings, device: str | None) -> Rings:
    """A copy as of one moment. With None, all of it is on the host. Compressed values stay so only there."""
    if device is None and rings.schema.device is None:
        return restore(capture(rings))
    reader = Reader(rings)
    return reader.as_of_one_moment(functools.partial(_copy, reader, device))


def on_host(rings: Rings) -> Rings:
    """These rings, or a copy if they have a device."""
    return rings if rings.schema.device is None else moved(rings, None)


def _copy(source: Reader, device: str | None) -> Rings:
    schema = dataclasses.replace(source.schema, device=device, compress=False)
    target = Rings(schema, Backend(warns_of_size=False))
    set_cursors(target, source.cursors, schema.ring_size)
    for agent in schema.numbers.values():
        for rows in _held_rows(source, agent):
            _copy_rows(source, target, agent, rows)
            source.check_unchanged()
    source.check_unchanged()
    return target


def _held_rows(view: RingView, agent: int) -> Iterator[Rows]:
    """Those of all lanes, a few megabytes at a time."""
    nbytes = ROW.itemsize + sum(column.leaf.nbytes for column in view.schema.columns[agent])
    size = max(PIECE_NBYTES // nbytes, 1)
    ends = view.rows_held[:, agent].cumsum()
    for start in range(0, ends[-1], size):
        numbers = np.arange(start, min(start + size, ends[-1]))
        rows = np.empty(len(numbers), ROW)
        rows["agent"] = agent
        rows["lane"] = lanes = ends.searchsorted(numbers, side="right")
        rows["count"] = view.cursors["head"][lanes, agent] - (ends[lanes] - numbers)
        yield rows


def _copy_rows(source: RingView, target: Rings, agent: int, rows: Rows) -> None:
    positions = target.positions_of(rows)

    def array_of(table: Table, field: str) -> np.ndarray:
        array = target.tables[table.name][table.member(agent)]
        return array[field] if table.dtype.fields else array

    array_of(target.schema.records[agent], "header")[positions] = source.headers(rows)
    for old, new in zip(source.schema.columns[agent], target.schema.columns[agent], strict=True):
        if agent not in new.table.agents:  # The first agent has the team's.
            continue
        values = source.read_column(old, rows)
        if new.on_device:
            target.device_columns.fill(new, target.row_numbers(new.table, rows), values)
        else:
            array_of(new.table, new.name)[positions] = values
