"""Saving and loading checkpoints. See docs/format.md."""

import contextlib
import math
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from marl_replay.store import manifest, npy, rows
from marl_replay.store.core import Core
from marl_replay.store.layout import Layout, Table, rows_per_lane
from marl_replay.store.manifest import damaged
from marl_replay.store.memory import Memory, Quiet
from marl_replay.store.snapshot import CHUNK, as_bytes, pour, recount, set_cursors

_INT64 = np.dtype(np.int64)
_OURS = re.compile(r"(\d+)-(cursors|(group|masks|state|episode)\d+(\.[a-z]+\d+)?)\.npy")


def check_target(target: Path) -> bool:
    """Whether there is a checkpoint to replace. Anything else but an empty directory is refused."""
    if manifest.kind_of(target) == manifest.CHECKPOINT:
        return True
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{target} exists and is not a checkpoint, so it was left alone.")
    return False


def save(core: Core, path: Any) -> None:
    """New files are written beside the old under the next generation's names; the manifest then switches."""
    target = Path(path).resolve()
    manifest.schema_to_json(core.layout.schema)  # Refuses names that cannot be written.
    target.parent.mkdir(parents=True, exist_ok=True)
    with _only_saver(target.parent):
        if check_target(target):
            _write_generation(core, target)
            return
        draft = target.with_name(f".{target.name}.marl-replay-draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            _write_generation(core, draft)
            os.replace(draft, target)
            manifest.sync_directory(target.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


@contextlib.contextmanager
def _only_saver(directory: Path) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems cannot lock a directory.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):  # Closing is not enough if a forked child shares the descriptor.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _sweep(directory: Path) -> int:
    """Delete our files that the manifest does not name, and return its generation."""
    generation = manifest.generation_of(directory)
    for file in directory.iterdir():
        if (match := _OURS.fullmatch(file.name)) and int(match[1]) != generation:
            file.unlink()
    (directory / f"{manifest.NAME}.new").unlink(missing_ok=True)
    return generation


def _uncache(file: Path) -> None:
    """Let the new files take the old ones' place in the page cache, instead of twice the memory."""
    with contextlib.suppress(AttributeError, OSError), open(file, "rb") as stream:
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _write_generation(core: Core, directory: Path) -> None:
    generation = _sweep(directory) + 1
    for file in directory.glob(f"{generation - 1}-*.npy"):
        _uncache(file)
    try:
        checksums = {}
        with core.lock:
            layout, cursors = core.layout, core.cursors.copy()
            cursors[:, :, rows.START] = _packed_starts(cursors)
            checksums["cursors"] = _write(directory / f"{generation}-cursors.npy", cursors.shape, _INT64, [cursors])
            for table in layout.tables:
                file, shape = directory / f"{generation}-{table.name}.npy", (_held(cursors, table).sum(),)
                checksums[table.name] = _write(file, shape, table.dtype, _pieces(core, table))
        for name in checksums:  # Waiting for the disk needs no lock.
            with open(directory / f"{generation}-{name}.npy", "r+b") as written:
                os.fsync(written.fileno())
        manifest.write(directory, manifest.CHECKPOINT, layout, generation=generation, xxh3_64=checksums)
    finally:
        _sweep(directory)


def _held(cursors: np.ndarray, table: Table) -> np.ndarray:
    """How many rows each member of a table has, over all lanes."""
    return (cursors[:, :, rows.HEAD] - cursors[:, :, rows.TAIL]).sum(0)[list(table.agents)]


def _packed_starts(cursors: np.ndarray) -> np.ndarray:
    held = cursors[:, :, rows.HEAD] - cursors[:, :, rows.TAIL]
    return held.cumsum(0) - held


def _pieces(core: Core, table: Table) -> Iterator[np.ndarray]:
    step = max(CHUNK // max(table.dtype.itemsize, 1), 1)
    for *_, filled in core.filled(table):
        for start in range(0, len(filled), step):
            piece = filled[start : start + step]
            yield core.frames[table.name].read(piece) if table.name in core.frames else piece


def _write(file: Path, shape: tuple[int, ...], dtype: np.dtype, pieces: Iterable[np.ndarray]) -> str:
    digest = xxhash.xxh3_64()
    with open(file, "wb") as stream:
        size = stream.write(npy.header(shape, dtype)) + math.prod(shape) * dtype.itemsize
        with contextlib.suppress(AttributeError, OSError):  # Only for speed: a write finds a full disk too.
            os.posix_fallocate(stream.fileno(), 0, size)
        for piece in map(as_bytes, pieces):
            digest.update(piece.data)
            stream.write(piece.data)
    return digest.hexdigest()


class _Reader:
    """One array's file, read front to back and checked against its checksum when closed."""

    def __init__(self, directory: Path, body: dict[str, Any], name: str, shape: tuple[int, ...], dtype: np.dtype):
        try:
            # The name is built, never read, so no manifest can point elsewhere.
            self.file = directory / f"{int(body['generation'])}-{name}.npy"
            self._checksum = body["xxh3_64"][name]
        except (KeyError, TypeError, ValueError):
            raise damaged(directory / manifest.NAME, f"does not list the array {name}") from None
        self.shape, self.dtype = shape, dtype
        self.stream = npy.open_checked(self.file, shape, dtype)
        self._digest = xxhash.xxh3_64()

    def read_into(self, array: np.ndarray) -> None:
        view = as_bytes(array).data
        done = 0
        while done < len(view):
            if not (size := self.stream.readinto(view[done:])):
                raise damaged(self.file, "is truncated")
            done += size
        self._digest.update(view)

    def finish(self) -> None:
        while piece := self.stream.read(CHUNK):
            self._digest.update(piece)
        if self._digest.hexdigest() != self._checksum:
            raise damaged(self.file, "is damaged: its checksum does not match")


class _Mapped(Quiet):
    """A checkpoint's own files as the tables. One that is not full is a list of its members' rows."""

    refusal = "This store is read-only, because it was loaded with mmap=True"

    def __init__(self, tables: dict[str, Any]) -> None:
        super().__init__()
        self._tables = tables

    def array(self, name: str, shape: tuple[int, ...], dtype: np.dtype, streams: int = 1) -> np.ndarray:
        return self._tables[name] if name in self._tables else super().array(name, shape, dtype, streams)


def load(path: Any, capacity: float | None, mmap: bool) -> Core:
    directory = Path(path)
    schema, body = manifest.read(directory, manifest.CHECKPOINT)
    block = schema.block if capacity is None else rows_per_lane(capacity, schema.lanes)
    if mmap and block != schema.block:
        raise ValueError("mmap=True shows a checkpoint as it is, so it cannot change the capacity.")
    layout = Layout(schema)
    with contextlib.ExitStack() as stack:

        def reader(name: str, shape: tuple[int, ...], dtype: np.dtype) -> _Reader:
            opened = _Reader(directory, body, name, shape, dtype)
            stack.enter_context(opened.stream)
            return opened

        first = reader("cursors", (schema.lanes, len(layout.agents), rows.CURSOR_SIZE), _INT64)
        cursors = np.empty(first.shape, np.int64)
        first.read_into(cursors)
        first.finish()
        npy.check_cursors(first.file, cursors, schema.block, schema.turn_based)
        # Every file's size is checked before anything is allocated for it.
        readers = [(t, reader(t.name, (int(_held(cursors, t).sum()),), t.dtype)) for t in layout.tables]
        if mmap:
            tables: dict[str, Any] = {}
            for table, source in readers:
                source.finish()
                array, held = npy.mapped(source.stream, source.shape, table.dtype), _held(cursors, table)
                full = (held == block * schema.lanes).all()
                split = np.split(array, held.cumsum()[:-1])
                tables[table.name] = array.reshape(len(held), held[0], *array.shape[1:]) if full else split
            core = Core(replace(schema, compress=False), _Mapped(tables))
            core.cursors[:] = cursors
            core.cursors[:, :, rows.START] = _packed_starts(cursors)
            return core
        core = Core(replace(schema, block=block), Memory())
        set_cursors(core, cursors, schema.block)
        for table, source in readers:
            pour(core, table, cursors, source.read_into)
            source.finish()
    if block < schema.block:
        recount(core)
    return core
