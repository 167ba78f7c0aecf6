"""Writing a checkpoint."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import xxhash

from marl_replay.files import npy
from marl_replay.files.atomic import sync
from marl_replay.files.cursors import as_integers, packed_starts, rows_per_member
from marl_replay.files.manifest import CHECKPOINT, check_loadable, write_manifest
from marl_replay.files.paths import as_path
from marl_replay.files.targets import Busy, array_file, next_generation
from marl_replay.rings import PIECE_NBYTES, Rings, as_bytes
from marl_replay.schema import Table


def save_checkpoint(rings: Rings, path: str | os.PathLike[str]) -> None:
    """It never waits for the store while it has the directory, nor for the directory while it has the store.

    Either could close a circle with a signal handler, which needs the store while its thread has either.
    """
    while True:
        try:
            return _save(rings, as_path(path).resolve())
        except Busy as other_save:
            other_save.wait()


def _save(rings: Rings, target: Path) -> None:
    with contextlib.ExitStack() as stack:
        with rings.lock:
            schema = rings.schema
            check_loadable(schema, _nbytes_held(rings))
            directory, generation = stack.enter_context(next_generation(target))
            for file in directory.glob(f"{generation - 1}-*.npy"):
                _drop_from_page_cache(file)
            checksums = _write_arrays(rings, directory, generation)
        for name in checksums:  # Waiting for the disk needs no lock.
            sync(array_file(directory, generation, name))
        write_manifest(directory, CHECKPOINT, schema, generation=generation, xxh3_64=checksums)


def _nbytes_held(rings: Rings) -> int:
    return sum(int(rows_per_member(rings.cursors, table).sum()) * table.dtype.itemsize for table in rings.schema.tables)


def _write_arrays(rings: Rings, directory: Path, generation: int) -> dict[str, str]:
    """Returns each one's checksum."""
    cursors = rings.cursors.copy()
    cursors["start"] = packed_starts(cursors)
    integers = as_integers(cursors)
    file = array_file(directory, generation, "cursors")
    checksums = {"cursors": _write_array(file, integers.shape, integers.dtype, [integers])}
    for table in rings.schema.tables:
        file = array_file(directory, generation, table.name)
        shape = (rows_per_member(cursors, table).sum(),)
        checksums[table.name] = _write_array(file, shape, table.dtype, _pieces(rings, table))
    return checksums


def _drop_from_page_cache(file: Path) -> None:
    """The new files then take the old ones' place there, instead of twice the memory."""
    with contextlib.suppress(AttributeError, OSError), open(file, "rb") as stream:
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _pieces(rings: Rings, table: Table) -> Iterator[np.ndarray]:
    rows_at_once = max(PIECE_NBYTES // max(table.dtype.itemsize, 1), 1)
    for *_, rows in rings.filled(table):
        for start in range(0, len(rows), rows_at_once):
            piece = rows[start : start + rows_at_once]
            yield rings.values_of_keys(table, piece) if table.compressed else piece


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
