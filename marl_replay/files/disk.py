"""A store that lives in memory-mapped files, and survives the death of its process."""

import errno
import math
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np

from marl_replay.common import size_in_words
from marl_replay.files import npy
from marl_replay.files.atomic import atomic_write
from marl_replay.files.cursors import check_cursors, check_rows
from marl_replay.files.lock import FileLock
from marl_replay.files.manifest import LIVE, check_loadable, damaged, read_manifest, write_manifest
from marl_replay.files.mapping import flush, mapped_bytes
from marl_replay.files.paths import as_path, is_vacant, own_entries
from marl_replay.rings import (
    CURSOR,
    PIECE_NBYTES,
    RESUME,
    SETTINGS,
    WORDS_PER_CURSOR,
    Backend,
    Rings,
    recount,
)
from marl_replay.schema import Schema

_INT64 = np.dtype(np.int64)


class _Turns:
    """The store's lock. It also holds against other processes that see the same files: forked ones, and a next writer.

    Attributes:
        followed: the store's settings, once this process only reads them.
        closed_at: their version when the store was closed. A new writer changes it.
    """

    followed: np.ndarray | None = None
    closed_at: int | None = None

    def __init__(self, thread_lock: Any, directory: Path) -> None:
        self._thread_lock = thread_lock
        self._file_lock = FileLock(directory / "turns.lock", create=True)
        self._directory = directory
        self.depth = 0

    def __enter__(self) -> None:
        self._thread_lock.acquire()
        try:
            self.depth += 1
            if self.depth == 1:
                self._file_lock.acquire()
                if self.followed is not None:
                    self._check_readable(self.followed[0])
        except BaseException:
            self.__exit__()
            raise

    def _check_readable(self, settings: np.void) -> None:
        if self.closed_at not in (None, settings["version"]):
            raise ValueError(f"This store was closed, and {self._directory} has been opened again. Use the new store.")
        if settings["writing"]:
            raise RuntimeError(f"The writer of {self._directory} died in the middle of a write. Open the store again.")

    def __exit__(self, *_: object) -> None:
        try:
            self.depth -= 1
            if self.depth == 0:
                self._file_lock.release()
        finally:
            self._thread_lock.release()


class _MappedFiles(Backend):
    """One `.npy` file for each array.

    Attributes:
        existing: the arrays' files are there already.
        may_be_unsettled: the store holds nothing, and may have died while its first begin was settling the masks.
    """

    durable = True
    may_be_unsettled = False
    has_made_directory = False
    lock: _Turns

    def __init__(self, directory: Path, existing: bool) -> None:
        if sys.platform == "win32":
            raise ValueError("A store on disk needs Linux or macOS. Use store.save instead.")
        super().__init__(warns_of_size=False)
        self.directory = directory
        self.existing = existing
        self._pages: dict[str, np.ndarray] = {}
        self.lock = _Turns(self.thread_lock, directory)
        self._only_writer = FileLock(directory / "writer.lock", create=True)
        try:
            self._only_writer.acquire(wait=False)
        except BlockingIOError:
            raise RuntimeError(f"{directory} already has a writer. Close that store first.") from None
        with self.lock:  # This opens the file now, while the directory is surely there.
            pass

    def file_of(self, name: str) -> Path:
        return self.directory / f"{name}.npy"

    def too_large(self, nbytes: int, error: Exception) -> Exception:
        if getattr(error, "errno", None) in (errno.EACCES, errno.EPERM, errno.EROFS):
            return error
        problem = f"{self.directory} has no room for a store of {size_in_words(nbytes)} ({error})"
        return OSError(getattr(error, "errno", None), f"{problem}. Lower the capacity, or free some space.")

    def array(self, name: str, shape: tuple[int, ...], dtype: np.dtype, streams: int = 1) -> np.ndarray:
        file = self.file_of(name)
        is_unsettled = (
            self.may_be_unsettled and name.startswith(("masks", "stage")) and not npy.fits(file, shape, dtype)
        )
        if not self.existing or is_unsettled:
            _create(file, npy.header(shape, dtype), math.prod(shape) * dtype.itemsize)
        with npy.open_checked(file, shape, dtype, "r+b")[0] as stream:
            _fill_holes(file, stream.fileno())
            self._pages[name] = mapped_bytes(stream)
        return npy.data_of(self._pages[name], shape, dtype)

    def schema_changed(self, schema: Schema) -> None:
        if not self.existing:
            write_manifest(self.directory, LIVE, schema)

    def _follow(self) -> None:
        if "settings" in self._pages:
            self.lock.followed = self._pages["settings"][-SETTINGS.itemsize :].view(SETTINGS)

    def forked(self) -> None:
        if not self.is_locked_here():
            self.lock.depth = 0
        super().forked()
        self.refusal = self.refusal or f"{self.directory} already has a writer, the process that this was forked from"
        self._follow()

    def flush(self) -> None:
        for pages in self._pages.values():
            flush(pages)

    def close(self) -> None:
        if self.refusal:
            return
        with self.lock:
            self.refusal = "This store was closed"
            self._follow()
            if self.lock.followed is not None:
                self.lock.closed_at = int(self.lock.followed["version"][0])
            try:
                self.flush()
            finally:
                self._only_writer.release()
                self._only_writer.close()

    def delete(self) -> None:
        for file in own_entries(self.directory):
            file.unlink()
        if self.has_made_directory:
            self.directory.rmdir()


def _create(file: Path, header: bytes, nbytes: int) -> None:
    _require_room(file, nbytes)
    with atomic_write(file, durable=False) as draft, open(draft, "wb") as stream:
        stream.write(header)
        stream.truncate(len(header) + nbytes)


def _require_room(file: Path, nbytes: int) -> None:
    if nbytes > shutil.disk_usage(file.parent).free:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _fill_holes(file: Path, descriptor: int) -> None:
    """Take all of a file's disk space now: a write to a mapped hole on a full disk would kill the process.

    A new file is one hole, and copying tools make holes of zeros.
    """
    found = os.fstat(descriptor)
    missing = found.st_size - 512 * found.st_blocks
    _require_room(file, missing)
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, found.st_size)
    elif missing > 0:
        for start in range(0, found.st_size, PIECE_NBYTES):
            os.pwrite(descriptor, os.pread(descriptor, PIECE_NBYTES, start), start)


def create_on_disk(schema: Schema, path: str | os.PathLike[str]) -> Rings:
    directory = as_path(path)
    if schema.compress:
        raise ValueError("compress=True and storage= keep values in memory, so they cannot be combined with path=.")
    check_loadable(schema, schema.nbytes)
    existed = directory.exists()
    if not is_vacant(directory):
        raise FileExistsError(f"{path} exists and is not empty. To go on with a store there, use Store.open.")
    directory.mkdir(parents=True, exist_ok=True)
    files = _MappedFiles(directory, existing=False)
    files.has_made_directory = not existed
    try:
        return Rings(schema, files)
    except BaseException:
        files.delete()
        raise


def discard_on_disk(rings: Rings) -> None:
    """Undo `create_on_disk`. Other rings have no files."""
    if isinstance(rings.backend, _MappedFiles):
        rings.backend.close()
        rings.backend.delete()


def reopen_on_disk(path: str | os.PathLike[str]) -> Rings:
    directory = as_path(path)
    read_manifest(directory, LIVE)  # Leave no lock file in a directory that is not ours.
    files = _MappedFiles(directory, existing=True)
    try:
        with files.lock:
            return _reopen(files)
    except BaseException:
        files.close()
        raise


def _reopen(files: _MappedFiles) -> Rings:
    schema, _ = read_manifest(files.directory, LIVE)
    try:
        settings = files.array("settings", (SETTINGS.itemsize // _INT64.itemsize,), _INT64).view(SETTINGS)
        cursors = files.array("cursors", (2, schema.lanes, len(schema.agents), WORDS_PER_CURSOR), _INT64).view(CURSOR)
    except OSError as error:
        raise files.too_large(schema.nbytes, error) from None
    settings["version"] = (int(settings["version"][0]) + 1) % 2**62  # This tells a closed store of its new writer.
    files.may_be_unsettled = not (cursors["head"].any() or cursors["episodes"].any() or settings["writing"].any())
    rings = Rings(schema, files)
    files.existing = False
    _finish_last_commit(rings, files)
    check_rows(rings, files.file_of)
    return rings


def _finish_last_commit(rings: Rings, files: _MappedFiles) -> None:
    """Run again the commit that the process died in, from the cursors that it started with."""
    writes = int(rings.settings["writing"][0])
    pending = rings.pending.arrays
    lanes = pending.lane[:writes]
    rules: list[Any] = [
        0 <= writes == len(set(lanes.tolist())),
        (lanes >= 0) & (lanes < rings.schema.lanes),
        (pending.operation[:writes] >= 0) & (pending.operation[:writes] <= RESUME),
        *(flags[:writes].view(np.uint8) <= 1 for flags in (pending.terminated, pending.truncated, pending.given)),
    ]
    impossible = damaged(files.file_of("stage"), "or settings.npy is damaged: the unfinished write is impossible")
    if not all(np.all(rule) for rule in rules):
        raise impossible
    cursors = rings.cursors.copy()
    cursors[lanes] = rings.journal[lanes]
    cursors["start"] = rings.cursors["start"]
    check_cursors(files.file_of("cursors"), cursors, rings.schema, was_resized=False)
    if writes:
        rings.cursors[lanes] = cursors[lanes]
        try:
            rings.commit(writes)
        except ValueError:
            raise impossible from None
        recount(rings)
