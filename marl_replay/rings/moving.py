"""Copying a store from the host to a device, or back."""

import dataclasses
import functools

import numpy as np

from marl_replay.batch import as_tensor
from marl_replay.rings.backend import Backend
from marl_replay.rings.copying import PIECE_NBYTES, set_cursors
from marl_replay.rings.pending import field_name
from marl_replay.rings.reader import Reader
from marl_replay.rings.rings import Rings
from marl_replay.rings.view import RingView
from marl_replay.schema import Column, to_numpy


def moved(rings: Rings, device: str | None) -> Rings:
    """A copy as of one moment, uncompressed. With None, all of it is on the host."""
    reader = Reader(rings)
    return reader.as_of_one_moment(functools.partial(_copy, reader, device))


def on_host(rings: Rings) -> Rings:
    """These rings, or a copy if they have a device."""
    return rings if rings.schema.device is None else moved(rings, None)


def _copy(source: Reader, device: str | None) -> Rings:
    schema = dataclasses.replace(source.schema, device=device, compress=False)
    target = Rings(schema, Backend(warns_of_size=False))
    set_cursors(target, source.cursors, schema.ring_size)
    for old, new in zip(source.schema.tables, schema.tables, strict=True):
        if new.dtype.fields:
            for (*_, rows), (*_, copies) in zip(source.filled(old), target.filled(new), strict=True):
                copies["header"] = rows["header"]
    old_columns = {field_name(column): column for own in source.schema.columns for column in own}
    new_columns = {field_name(column): column for own in schema.columns for column in own}
    for name, column in old_columns.items():
        _copy_column(source, column, target, new_columns[name])
    source.check_unchanged()
    return target


def _copy_column(source: Reader, old: Column, target: Rings, new: Column) -> None:
    rows_at_once = max(PIECE_NBYTES // max(old.leaf.nbytes, 1), 1)
    for values, copies in zip(_rings_of(source, old), _rings_of(target, new), strict=True):
        for start in range(0, len(values), rows_at_once):
            piece = values[start : start + rows_at_once]
            if old.table.compressed:
                piece = source.storages.values_of_keys(old.table, piece)
            if new.on_device:
                is_array = isinstance(piece, np.ndarray)
                piece = as_tensor(piece.copy()) if is_array else piece  # Torch takes only some strides.
            copies[start : start + rows_at_once] = piece if new.on_device else to_numpy(piece)
            source.check_unchanged()


def _rings_of(view: RingView, column: Column) -> list[np.ndarray]:
    """For each ring, a view of the column's filled rows: an array, or a tensor."""
    table = column.table
    if not column.on_device:
        return [rows[column.name] if table.dtype.fields else rows for *_, rows in view.filled(table)]
    tensor = view.device_columns.view(column)
    starts = view.cursors["start"][:, table.agents].T.tolist()
    return [tensor[member, starts[member][lane] :][: len(rows)] for member, lane, rows in view.filled(table)]
