"""Writing a checkpoint. New files get the next generation's names, and the manifest then switches to them."""

import contextlib
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import xxhash

from marl_replay.files import npy
from marl_replay.files.atomic import atomic_write, sync
from marl_replay.files.cursors import as_integers, packed_starts, rows_per_member
from marl_replay.files.lock import FileLock
from marl_replay.files.manifest import CHECKPOINT, saved_generation, saved_kind, write_manifest
from marl_replay.files.schema_json import schema_to_json
from marl_replay.rings import PIECE_NBYTES, Rings, as_bytes
from marl_replay.schema import Table

_OUR_FILE = re.compile(r"(\d+)-(cursors|(group|masks|state|episode)\d+(\.[a-z]+\d+)?)\.npy")


def check_target(target: Path) -> bool:
    """Whether there is a checkpoint to replace. Anything else but an empty directory is refused."""
    if saved_kind(target) == CHECKPOINT:
        return True
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{target} exists and is not a checkpoint, so it was left alone.")
    return False


def save_checkpoint(rings: Rings, path: str | os.PathLike[str]) -> None:
    target = Path(path).resolve()
    schema_to_json(rings.schema)  # Refuses names that cannot be written.
    target.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(FileLock(target.parent)) as only_saver:
        with contextlib.suppress(OSError):  # Some network file systems cannot lock a directory.
            only_saver.acquire()
        if check_target(target):
            _write_generation(rings, target)
            return
        with atomic_write(target, durable=True) as draft:
            draft.mkdir()
            _write_generation(rings, draft)


def _write_generation(rings: Rings, directory: Path) -> None:
    generation = _delete_other_generations(directory) + 1
    for file in directory.glob(f"{generation - 1}-*.npy"):
        _drop_from_page_cache(file)

    def file_of(name: str) -> Path:
        return directory / f"{generation}-{name}.npy"

    try:
        with rings.lock:
            schema = rings.schema
            cursors = rings.cursors.copy()
            cursors["start"] = packed_starts(cursors)
            integers = as_integers(cursors)
            checksums = {"cursors": _write_array(file_of("cursors"), integers.shape, integers.dtype, [integers])}
            for table in schema.tables:
                shape = (rows_per_member(cursors, table).sum(),)
                checksums[table.name] = _write_array(file_of(table.name), shape, table.dtype, _pieces(rings, table))
        for name in checksums:  # Waiting for the disk needs no lock.
            sync(file_of(name))
        write_manifest(directory, CHECKPOINT, schema, generation=generation, xxh3_64=checksums)
    finally:
        _delete_other_generations(directory)


def _delete_other_generations(directory: Path) -> int:
    """Delete our files that the manifest does not name, and return its generation."""
    generation = saved_generation(directory)
    for file in directory.iterdir():
        if (match := _OUR_FILE.fullmatch(file.name)) and int(match[1]) != generation:
            file.unlink()
    return generation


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
    with open(file, "wb") as stream:
        size = stream.write(npy.header(shape, dtype)) + math.prod(shape) * dtype.itemsize
        with contextlib.suppress(AttributeError, OSError):  # Only for speed: a write finds a full disk too.
            os.posix_fallocate(stream.fileno(), 0, size)
        for piece in map(as_bytes, pieces):
            digest.update(piece.data)
            stream.write(piece.data)
    return digest.hexdigest()
