"""Reading a checkpoint into memory, or mapping it."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import numpy as np

from marl_replay.errors import CheckpointError
from marl_replay.files.cursors import check_cursors, check_rows, packed_starts, rows_per_member
from marl_replay.files.manifest import (
    CHECKPOINT,
    NAME,
    UNCOMPRESSED,
    damaged,
    is_generation,
    read_manifest,
    saved_generation,
)
from marl_replay.files.paths import as_path
from marl_replay.files.scratch import scratch_near
from marl_replay.files.shared_memory import SharedMemory
from marl_replay.files.table_files import ArrayFile, BlockFiles
from marl_replay.files.targets import array_file, reading
from marl_replay.rings import (
    CURSOR,
    WORDS_PER_CURSOR,
    Backend,
    ColumnStorage,
    Rings,
    load_rows,
    set_cursors,
)
from marl_replay.schema import Schema, Table, ring_size_for


class _MappedCheckpoint(Backend):
    """A checkpoint's own files as the tables. A table that is not full is a list of its members' rows."""

    refusal = "This store is read-only, because it was loaded with mmap=True"

    def __init__(self, tables: dict[str, Any]) -> None:
        super().__init__(warns_of_size=False)
        self._tables = tables

    def array(self, name: str, shape: tuple[int, ...], dtype: np.dtype, is_new: bool, streams: int = 1) -> np.ndarray:
        return self._tables[name] if name in self._tables else super().array(name, shape, dtype, is_new, streams)


def load_checkpoint(
    path: str | os.PathLike[str], capacity: float | None, mmap: bool, storage: type[ColumnStorage] | None, shared: bool
) -> Rings:
    directory = as_path(path)
    while True:
        generation = saved_generation(directory)
        try:
            with reading(directory, generation):
                return _load(directory, capacity, mmap, storage, shared)
        except (CheckpointError, FileNotFoundError):
            if saved_generation(directory) == generation:  # Otherwise a saver was faster than the lock.
                raise


def _load(
    directory: Path, capacity: float | None, mmap: bool, storage: type[ColumnStorage] | None, shared: bool
) -> Rings:
    saved, body = read_manifest(directory, CHECKPOINT)
    if not is_generation(body.get("generation")):
        raise damaged(directory / NAME, "does not list the generation of its arrays")
    ring_size = saved.ring_size if capacity is None else ring_size_for(capacity, saved.lanes)
    if mmap and (ring_size != saved.ring_size or storage or shared):
        raise ValueError(
            "mmap=True shows a checkpoint as it is, so it cannot change the capacity or the storage, or be shared."
        )

    shape = (saved.lanes, len(saved.agents), WORDS_PER_CURSOR)
    with ArrayFile(directory, body, "cursors", shape, np.dtype(np.int64)) as file:
        words = np.empty(shape, np.int64)
        file.read_into(words)
    cursors = words.view(CURSOR)[..., 0]
    check_cursors(file.path, cursors, saved, was_resized=True)
    # Every file's size is checked before anything is allocated for it.
    files = {table.name: _files_of(directory, body, table, cursors) for table in saved.tables}
    if mmap:
        rings = _map(directory, saved, cursors, files)
    else:
        compress = storage is not None or (saved.compress and not shared)
        schema = dataclasses.replace(saved, ring_size=ring_size, compress=compress)
        rings = Rings(schema, SharedMemory.for_schema(schema) if shared else Backend(), storage)
        set_cursors(rings, cursors, saved.ring_size)
        for table in schema.tables:
            with files[table.name] as source:
                load_rows(rings, table, cursors, source.read_into)
    if ring_size < saved.ring_size:
        rings.recount(np.arange(saved.lanes))
    check_rows(rings, functools.partial(array_file, directory, body["generation"]))
    return rings


def _files_of(directory: Path, body: dict[str, Any], table: Table, cursors: np.ndarray) -> ArrayFile | BlockFiles:
    rows = int(rows_per_member(cursors, table).sum())
    if table.compressed and body["version"] != UNCOMPRESSED:
        return BlockFiles(directory, body, table, rows)
    return ArrayFile(directory, body, table.name, (rows,), table.dtype)


def _map(directory: Path, schema: Schema, cursors: np.ndarray, files: dict[str, ArrayFile | BlockFiles]) -> Rings:
    """Views need plain arrays, so compressed tables are unpacked."""
    unpacked_nbytes = sum(file.unpacked_nbytes for file in files.values() if isinstance(file, BlockFiles))
    allocate = scratch_near(directory, unpacked_nbytes)
    tables: dict[str, Any] = {}
    for table in schema.tables:
        with files[table.name] as file:
            array = file.unpacked(allocate) if isinstance(file, BlockFiles) else file.mapped()
        held = rows_per_member(cursors, table)
        if (held == schema.capacity).all():
            tables[table.name] = array.reshape(len(held), schema.capacity, *array.shape[1:])
        else:
            tables[table.name] = np.split(array, held.cumsum()[:-1])
    rings = Rings(dataclasses.replace(schema, compress=False), _MappedCheckpoint(tables))
    rings.cursors[:] = cursors
    rings.cursors["start"] = packed_starts(cursors)
    rings.after_lost_step[:, : len(schema.agents)] = cursors["tail"]
    return rings
