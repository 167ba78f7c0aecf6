"""A store that lives in memory-mapped files, and survives the death of its process."""

import errno
import math
import os
import shutil
import sys
import threading
from pathlib import Path

import numpy as np

from marl_replay.common import size_in_words
from marl_replay.errors import CheckpointError
from marl_replay.files import npy
from marl_replay.files.atomic import atomic_write
from marl_replay.files.cursors import check_cursors
from marl_replay.files.lock import FileLock
from marl_replay.files.manifest import LIVE, damaged, read_manifest, write_manifest
from marl_replay.files.schema_json import schema_to_json
from marl_replay.rings import CURSOR, PIECE_NBYTES, WORDS_PER_CURSOR, Backend, Rings, recount
from marl_replay.schema import Schema


class _ThreadAndFileLock:
    """The store's lock. It also holds against forked children, which see the same files."""

    def __init__(self, thread_lock: "threading.RLock", file_lock: FileLock) -> None:
        self._thread_lock = thread_lock
        self._file_lock = file_lock
        self._depth = 0

    def __enter__(self) -> None:
        self._thread_lock.acquire()
        try:
            self._depth += 1
            if self._depth == 1:
                self._file_lock.acquire()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._depth -= 1
            if self._depth == 0:
                self._file_lock.release()
        finally:
            self._thread_lock.release()


class _MappedFiles(Backend):
    """`existing` says that the arrays' files are there already, and are to be kept."""

    durable = True

    def __init__(self, directory: Path, existing: bool) -> None:
        if sys.platform == "win32":
            raise ValueError("A store on disk needs Linux or macOS. Use store.save instead.")
        super().__init__(warns_of_size=False)
        self.directory = directory
        self.existing = existing
        self._arrays: dict[str, np.ndarray] = {}
        self._only_writer = FileLock(directory / "writer.lock")
        try:
            self._only_writer.acquire(wait=False)
        except BlockingIOError:
            raise RuntimeError(f"{directory} already has a writer. Close that store first.") from None
        self.lock = _ThreadAndFileLock(self.thread_lock, FileLock(directory / "turns.lock"))
        with self.lock:  # This opens the file now, while the directory is surely there.
            pass

    def too_large(self, nbytes: int, error: Exception) -> Exception:
        problem = f"{self.directory} has no room for a store of {size_in_words(nbytes)} ({error})"
        return OSError(getattr(error, "errno", None), f"{problem}. Lower the capacity, or free some space.")

    def array(self, name: str, shape: tuple[int, ...], dtype: np.dtype, streams: int = 1) -> np.ndarray:
        file = self.directory / f"{name}.npy"
        if not self.existing:
            _reserve(file, npy.header(shape, dtype), math.prod(shape) * dtype.itemsize)
        with npy.open_checked(file, shape, dtype, "r+b") as stream:
            self._arrays[name] = npy.mapped(stream, shape, dtype)
        return self._arrays[name]

    def schema_changed(self, schema: Schema) -> None:
        if not self.existing:
            write_manifest(self.directory, LIVE, schema)

    def forked(self) -> None:
        self.refusal = f"{self.directory} already has a writer, the process that this one was forked from"

    def close(self) -> None:
        with self.lock:
            if self.refusal:
                return
            self.refusal = "This store was closed"
            for array in self._arrays.values():
                array.base.flush()  # type: ignore[union-attr]
            self._only_writer.release()
            self._only_writer.close()


def _reserve(file: Path, header: bytes, nbytes: int) -> None:
    """Take all of a file's disk space now: a write to a mapped hole on a full disk would kill the process."""
    if nbytes > shutil.disk_usage(file.parent).free:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with atomic_write(file, durable=False) as draft, open(draft, "wb") as stream:
        stream.write(header)
        stream.flush()
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(stream.fileno(), 0, len(header) + nbytes)
        else:
            for start in range(0, nbytes, PIECE_NBYTES):
                stream.write(bytes(min(PIECE_NBYTES, nbytes - start)))


def create_on_disk(schema: Schema, path: str | os.PathLike[str]) -> Rings:
    directory = Path(path).absolute()
    if schema.compress:
        raise ValueError("compress=True and storage= keep values in memory, so they cannot be combined with path=.")
    schema_to_json(schema)  # Refuses names that cannot be written, before anything is created.
    existed = directory.exists()
    if existed and (not directory.is_dir() or any(directory.iterdir())):
        raise FileExistsError(f"{path} exists and is not empty. To go on with a store there, use Store.open.")
    directory.mkdir(parents=True, exist_ok=True)
    files = _MappedFiles(directory, existing=False)
    try:
        return Rings(schema, files)
    except BaseException:
        shutil.rmtree(directory, ignore_errors=True)
        if existed:
            directory.mkdir(exist_ok=True)
        raise


def reopen_on_disk(path: str | os.PathLike[str]) -> Rings:
    directory = Path(path).absolute()
    read_manifest(directory, LIVE)  # Leave no lock file in a directory that is not ours.
    files = _MappedFiles(directory, existing=True)
    try:
        schema, _ = read_manifest(directory, LIVE)
        cursors = files.array("cursors", (2, schema.lanes, len(schema.agents), WORDS_PER_CURSOR), np.dtype(np.int64))
        if not cursors.view(CURSOR)["episodes"].any():
            files.existing = False  # It holds nothing, and may have died while settling its masks.
        rings = Rings(schema, files)
        files.existing = False
        _finish_last_commit(rings, directory)
    except (CheckpointError, OSError):
        files.close()
        raise
    return rings


def _finish_last_commit(rings: Rings, directory: Path) -> None:
    """Run again the commit that the process died in, from the cursors that it started with."""
    writes = int(rings.settings["writing"][0])
    lanes = rings.pending.arrays.lane[:writes]
    if not 0 <= writes <= rings.schema.lanes or ((lanes < 0) | (lanes >= rings.schema.lanes)).any():
        raise damaged(directory / "stage.npy", "is damaged: it names impossible lanes")
    rings.cursors[lanes] = rings.journal[lanes]
    check_cursors(directory / "cursors.npy", rings.cursors, rings.schema)
    if writes:
        rings.commit(writes)
        recount(rings)
