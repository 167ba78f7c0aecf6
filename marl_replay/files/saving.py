"""Writing a checkpoint."""

import contextlib
import functools
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import xxhash

from marl_replay.common import held_here
from marl_replay.files import npy
from marl_replay.files.atomic import sync
from marl_replay.files.cursors import as_integers, packed_starts, rows_per_member
from marl_replay.files.manifest import CHECKPOINT, UNCOMPRESSED, check_loadable, checkpoint_version, write_manifest
from marl_replay.files.paths import as_path
from marl_replay.files.scratch import scratch_for
from marl_replay.files.table_files import BLOCK_SIZE, BYTE, block_array_names
from marl_replay.files.targets import Busy, array_file, next_generation
from marl_replay.rings import PIECE_NBYTES, Reader, Rings, as_bytes
from marl_replay.schema import Schema, Table


def save_checkpoint(rings: Rings, path: str | os.PathLike[str]) -> None:
    while True:
        try:
            return _save(Reader(rings), as_path(path).resolve())
        except Busy as other_save:
            if held_here(rings.storages.lock)():  # The other save may be waiting for that lock.
                raise RuntimeError(
                    "A signal handler or a callback cannot wait for another save. Nothing was saved."
                ) from None
            other_save.wait()


def _save(reader: Reader, target: Path) -> None:
    reader.refresh()
    check_loadable(reader.schema, _nbytes_in_files(reader))
    with next_generation(target) as (directory, generation):
        for file in directory.glob(f"{generation - 1}-*.npy"):
            _drop_from_page_cache(file)
        write = functools.partial(_write_arrays, reader, directory, generation)
        schema, version, checksums = reader.as_of_one_moment(write, scratch_for(reader.rings, directory))
        for name in checksums:
            sync(array_file(directory, generation, name))
        write_manifest(directory, CHECKPOINT, schema, version, generation=generation, xxh3_64=checksums)


def _nbytes_in_files(reader: Reader) -> int:
    tables = reader.schema.tables
    return sum(int(rows_per_member(reader.cursors, table).sum()) * table.dtype.itemsize for table in tables)


def _write_arrays(reader: Reader, directory: Path, generation: int) -> tuple[Schema, int, dict[str, str]]:
    """Returns their schema, the version of their format, and each one's checksum."""
    for file in directory.glob(f"{generation}-*.npy"):  # Of a try that a writer has spoiled.
        file.unlink()
    cursors = reader.cursors.copy()
    cursors["start"] = packed_starts(cursors)
    integers = as_integers(cursors)
    file = array_file(directory, generation, "cursors")
    checksums = {"cursors": _write_array(file, integers.shape, integers.dtype, [integers])}
    version = checkpoint_version(reader.schema)
    for table in reader.schema.tables:
        pieces = _pieces(reader, table)
        if table.compressed and version != UNCOMPRESSED:
            blocks = (reader.storages.blocks_of_keys(table, keys) for keys in pieces)
            checksums |= _write_blocks(directory, generation, table, blocks)
            continue
        if table.compressed:
            pieces = (reader.storages.values_of_keys(table, keys) for keys in pieces)
        file = array_file(directory, generation, table.name)
        shape = (rows_per_member(cursors, table).sum(),)
        checksums[table.name] = _write_array(file, shape, table.dtype, pieces)
    reader.check_unchanged()
    return reader.schema, version, checksums


def _write_blocks(directory: Path, generation: int, table: Table, pieces: Iterable[list[bytes]]) -> dict[str, str]:
    """Returns the checksums of the table's two arrays."""
    sizes = [np.empty(0, BLOCK_SIZE)]

    def joined(blocks: list[bytes]) -> np.ndarray:
        sizes.append(np.fromiter(map(len, blocks), BLOCK_SIZE))
        return np.frombuffer(b"".join(blocks), BYTE)

    blocks_name, sizes_name = block_array_names(table)
    file = array_file(directory, generation, blocks_name)
    checksums = {blocks_name: _write_array(file, (0,), BYTE, map(joined, pieces))}
    all_sizes = np.concatenate(sizes)
    with open(file, "r+b") as stream:  # Only now is the length known. The header's own does not depend on it.
        stream.write(npy.header((int(all_sizes.sum(dtype=np.int64)),), BYTE))
    file = array_file(directory, generation, sizes_name)
    checksums[sizes_name] = _write_array(file, all_sizes.shape, BLOCK_SIZE, [all_sizes])
    return checksums


def _drop_from_page_cache(file: Path) -> None:
    """The new files then take the old ones' place there, instead of twice the memory."""
    with contextlib.suppress(AttributeError, OSError), open(file, "rb") as stream:
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _pieces(reader: Reader, table: Table) -> Iterator[np.ndarray]:
    """The filled rows, which of a compressed table are keys. It gives up early if a writer is at work."""
    rows_at_once = max(PIECE_NBYTES // max(table.dtype.itemsize, 1), 1)
    unchecked_rows = 0
    for *_, rows in reader.filled(table):
        for start in range(0, len(rows), rows_at_once):
            piece = rows[start : start + rows_at_once]
            yield piece
            unchecked_rows += len(piece)
            if unchecked_rows >= rows_at_once:
                reader.check_unchanged()
                unchecked_rows = 0


def _write_array(file: Path, shape: tuple[int, ...], dtype: np.dtype, pieces: Iterable[np.ndarray]) -> str:
    """Returns the checksum of the data."""
    digest = xxhash.xxh3_64()
    with open(file, "xb") as stream:
        size = stream.write(npy.header(shape, dtype)) + math.prod(shape) * dtype.itemsize
        with contextlib.suppress(AttributeError, OSError):  # Only for speed: a write finds a full disk too.
            os.posix_fallocate(stream.fileno(), 0, size)
        for piece in map(as_bytes, pieces):
            digest.update(piece.data)
            stream.write(piece.data)
    return digest.hexdigest()
