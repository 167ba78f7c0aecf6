"""Reading a checkpoint into memory, or mapping it."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from marl_replay.errors import CheckpointError
from marl_replay.files import npy
from marl_replay.files.cursors import check_cursors, check_rows, packed_starts, rows_per_member
from marl_replay.files.manifest import CHECKPOINT, NAME, damaged, is_generation, read_manifest, saved_generation
from marl_replay.files.mapping import mapped_bytes
from marl_replay.files.paths import as_path
from marl_replay.files.shared_memory import SharedMemory
from marl_replay.files.targets import array_file, reading
from marl_replay.rings import (
    CURSOR,
    PIECE_NBYTES,
    WORDS_PER_CURSOR,
    Backend,
    ColumnStorage,
    Rings,
    as_bytes,
    load_rows,
    set_cursors,
)
from marl_replay.schema import Schema, ring_size_for


class _ArrayFile:
    """One array's file. In a `with` block it is read front to back, and at the end checked against its checksum."""

    def __init__(self, directory: Path, body: dict[str, Any], name: str, shape: tuple[int, ...], dtype: np.dtype):
        try:
            self._checksum = body["xxh3_64"][name]
        except (KeyError, TypeError):
            raise damaged(directory / NAME, f"does not list the array {name}") from None
        # The name is built, never read, so no manifest can point elsewhere.
        self.path = array_file(directory, body["generation"], name)
        self._shape = shape
        self._dtype = dtype
        self._digest = xxhash.xxh3_64()
        npy.check_size(self.path, shape, dtype)

    def __enter__(self) -> "_ArrayFile":
        self._stream, self._dtype_in_file = npy.open_checked(self.path, self._shape, self._dtype)
        self._is_swapped = self._dtype_in_file != self._dtype.base
        return self

    def read_into(self, array: np.ndarray) -> None:
        view = as_bytes(array).data
        filled = 0
        while filled < len(view):
            if not (size := self._stream.readinto(view[filled:])):
                raise damaged(self.path, "is truncated")
            filled += size
        self._digest.update(view)
        if self._is_swapped:
            array[...] = array.view(self._dtype_in_file).copy()

    def mapped(self) -> np.ndarray:
        array = npy.data_of(mapped_bytes(self._stream), self._shape, self._dtype)
        return array.view(self._dtype_in_file).astype(array.dtype) if self._is_swapped else array

    def __exit__(self, failure: object, *_: object) -> None:
        with self._stream:
            while not failure and (piece := self._stream.read(PIECE_NBYTES)):
                self._digest.update(piece)
        if not failure and self._digest.hexdigest() != self._checksum:
            raise damaged(self.path, "is damaged: its checksum does not match")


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
    with _ArrayFile(directory, body, "cursors", shape, np.dtype(np.int64)) as file:
        words = np.empty(shape, np.int64)
        file.read_into(words)
    cursors = words.view(CURSOR)[..., 0]
    check_cursors(file.path, cursors, saved, was_resized=True)
    # Every file's size is checked before anything is allocated for it.
    files = {
        table.name: _ArrayFile(directory, body, table.name, (int(rows_per_member(cursors, table).sum()),), table.dtype)
        for table in saved.tables
    }
    if mmap:
        rings = _map(saved, cursors, files)
    else:
        compress = storage is not None or (saved.compress and not shared)
        schema = dataclasses.replace(saved, ring_size=ring_size, compress=compress)
        rings = Rings(schema, SharedMemory.for_schema(schema) if shared else Backend(), storage)
        set_cursors(rings, cursors, saved.ring_size)
        for table in schema.tables:
            with files[table.name] as file:
                load_rows(rings, table, cursors, file.read_into)
    if ring_size < saved.ring_size:
        rings.recount(np.arange(saved.lanes))
    check_rows(rings, functools.partial(array_file, directory, body["generation"]))
    return rings


def _map(schema: Schema, cursors: np.ndarray, files: dict[str, _ArrayFile]) -> Rings:
    tables: dict[str, Any] = {}
    for table in schema.tables:
        with files[table.name] as file:
            array = file.mapped()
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
