"""Reading a checkpoint into memory, or mapping it."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from marl_replay.files import npy
from marl_replay.files.cursors import check_cursors, packed_starts, rows_per_member
from marl_replay.files.manifest import CHECKPOINT, NAME, damaged, read_manifest
from marl_replay.rings import (
    CURSOR,
    PIECE_NBYTES,
    WORDS_PER_CURSOR,
    Backend,
    ColumnStorage,
    Rings,
    as_bytes,
    load_rows,
    recount,
    set_cursors,
)
from marl_replay.schema import Schema, ring_size_for


class _ArrayFile:
    """One array's file, which is read front to back and then checked against its checksum."""

    def __init__(self, directory: Path, body: dict[str, Any], name: str, shape: tuple[int, ...], dtype: np.dtype):
        try:
            # The name is built, never read, so no manifest can point elsewhere.
            self.path = directory / f"{int(body['generation'])}-{name}.npy"
            self._checksum = body["xxh3_64"][name]
        except (KeyError, TypeError, ValueError):
            raise damaged(directory / NAME, f"does not list the array {name}") from None
        self.shape = shape
        self.stream = npy.open_checked(self.path, shape, dtype)
        self._digest = xxhash.xxh3_64()

    def read_into(self, array: np.ndarray) -> None:
        view = as_bytes(array).data
        filled = 0
        while filled < len(view):
            if not (size := self.stream.readinto(view[filled:])):
                raise damaged(self.path, "is truncated")
            filled += size
        self._digest.update(view)

    def finish(self) -> None:
        while piece := self.stream.read(PIECE_NBYTES):
            self._digest.update(piece)
        if self._digest.hexdigest() != self._checksum:
            raise damaged(self.path, "is damaged: its checksum does not match")


class _MappedCheckpoint(Backend):
    """A checkpoint's own files as the tables. A table that is not full is a list of its members' rows."""

    refusal = "This store is read-only, because it was loaded with mmap=True"

    def __init__(self, tables: dict[str, Any]) -> None:
        super().__init__(warns_of_size=False)
        self._tables = tables

    def array(self, name: str, shape: tuple[int, ...], dtype: np.dtype, streams: int = 1) -> np.ndarray:
        return self._tables[name] if name in self._tables else super().array(name, shape, dtype, streams)


def load_checkpoint(
    path: str | os.PathLike[str], capacity: float | None, mmap: bool, storage: type[ColumnStorage] | None
) -> Rings:
    directory = Path(path)
    saved, body = read_manifest(directory, CHECKPOINT)
    ring_size = saved.ring_size if capacity is None else ring_size_for(capacity, saved.lanes)
    if mmap and (ring_size != saved.ring_size or storage):
        raise ValueError("mmap=True shows a checkpoint as it is, so it cannot change the capacity or the storage.")
    with contextlib.ExitStack() as open_files:

        def open_array(name: str, shape: tuple[int, ...], dtype: np.dtype) -> _ArrayFile:
            file = _ArrayFile(directory, body, name, shape, dtype)
            open_files.enter_context(file.stream)
            return file

        file = open_array("cursors", (saved.lanes, len(saved.agents), WORDS_PER_CURSOR), np.dtype(np.int64))
        cursors = np.empty(file.shape[:2], CURSOR)
        file.read_into(cursors)
        file.finish()
        check_cursors(file.path, cursors, saved)
        # Every file's size is checked before anything is allocated for it.
        files = {t.name: open_array(t.name, (int(rows_per_member(cursors, t).sum()),), t.dtype) for t in saved.tables}
        if mmap:
            return _map(saved, cursors, files)
        schema = dataclasses.replace(saved, ring_size=ring_size, compress=saved.compress or storage is not None)
        rings = Rings(schema, Backend(), storage)
        set_cursors(rings, cursors, saved.ring_size)
        for table in schema.tables:
            load_rows(rings, table, cursors, files[table.name].read_into)
            files[table.name].finish()
    if ring_size < saved.ring_size:
        recount(rings)
    return rings


def _map(schema: Schema, cursors: np.ndarray, files: dict[str, _ArrayFile]) -> Rings:
    tables: dict[str, Any] = {}
    for table in schema.tables:
        file = files[table.name]
        file.finish()
        array = npy.mapped(file.stream, file.shape, table.dtype)
        held = rows_per_member(cursors, table)
        if (held == schema.capacity).all():
            tables[table.name] = array.reshape(len(held), schema.capacity, *array.shape[1:])
        else:
            tables[table.name] = np.split(array, held.cumsum()[:-1])
    rings = Rings(dataclasses.replace(schema, compress=False), _MappedCheckpoint(tables))
    rings.cursors[:] = cursors
    rings.cursors["start"] = packed_starts(cursors)
    return rings
