"""The backend of a store on disk: a memory-mapped `.npy` file for each array, and who may write to them."""

import contextlib
import errno
import math
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_replay.common import size_in_words
from marl_replay.files import npy
from marl_replay.files.atomic import atomic_write
from marl_replay.files.lock import FileLock
from marl_replay.files.manifest import LIVE, damaged, read_manifest, write_manifest
from marl_replay.files.mapping import flush, mapped_bytes, require_room, reserve
from marl_replay.rings import Backend, Rings
from marl_replay.schema import Agent, Schema

SETTINGS = np.dtype(
    [
        ("ring_size", np.int64),
        ("turn_based", np.int64),
        ("durable", np.int64),
        ("pending_nbytes", np.int64),
        ("version", np.int64),  # It changes whenever the store is opened for writing. Only this one is still used.
        ("writing", np.int64),  # In format 1: the number of pending writes of an unfinished commit.
    ],
    align=True,
)

READ_ONLY = "This store is read-only, because it was opened with readonly=True"
_INT64 = np.dtype(np.int64)


class MappedFiles(Backend):
    """The process that creates or opens a store may write to it, and so may those that it hands the store to.

    Each of them holds a shared lock on `writer.lock` from its first write on. Opening needs that lock alone.

    Attributes:
        opening: the `version` of the settings under which this store may be written.
        outdated: the error for reading after the next opening, if that is one.
        stand_ins: arrays to use in place of files.
    """

    is_shared = True
    durable = True

    def __init__(self, directory: Path, refusal: str | None = None) -> None:
        if sys.platform == "win32":
            raise ValueError("A store on disk needs Linux or macOS. Use store.save instead.")
        super().__init__(warns_of_size=False)
        self.directory = directory
        self.refusal = refusal
        self.opening = 0
        self.outdated: str | None = None
        self.stand_ins: dict[str, np.ndarray] = {}
        self.has_made_directory = False
        self._pages: dict[str, np.ndarray] = {}
        self._writers = FileLock(directory / "writer.lock", create=True)
        self._is_writer = False
        self._is_only_writer = False

    def file_of(self, name: str) -> Path:
        return self.directory / f"{name}.npy"

    def map_settings(self, is_new: bool) -> None:
        self.settings = self.array("settings", (SETTINGS.itemsize // _INT64.itemsize,), _INT64, is_new).view(SETTINGS)
        self._version = self.settings["version"].data

    # Who may write

    def become_only_writer(self) -> None:
        try:
            self._writers.acquire(wait=False)
        except BlockingIOError:
            raise RuntimeError(
                f"{self.directory} already has a writer. Close that store first, or open this one with readonly=True."
            ) from None
        self._is_writer = True
        self._is_only_writer = True

    def admit_other_writers(self) -> None:
        self._is_only_writer = False
        self._writers.acquire(shared=True)

    def join_writers(self) -> None:
        if self._is_writer or self.refusal:
            return
        self._writers.acquire(shared=True)
        self._is_writer = self._version[0] == self.opening
        if not self._is_writer:
            self.refusal = f"{self.directory} has been opened again since this process got the store"
            self._writers.close()

    @contextlib.contextmanager
    def without_writers(self) -> Iterator[bool]:
        with contextlib.closing(FileLock(self.directory / "writer.lock")) as lock:
            has_lock = False
            with contextlib.suppress(OSError):
                lock.acquire(wait=False)
                has_lock = True
            yield has_lock

    def forked(self) -> None:
        self._is_writer = False

    def check_readable(self) -> None:
        if self.outdated and self._version[0] != self.opening:
            raise ValueError(self.outdated)

    def for_other_process(self, rings: Rings) -> tuple[Any, ...]:
        state = {name: vars(self)[name] for name in ("refusal", "opening", "outdated", "stand_ins")}
        return _arrive, (self.directory, rings.schema, rings.identity, state)

    def close(self) -> None:
        if self.refusal:
            return
        self.refusal = "This store was closed"
        self.outdated = f"This store was closed, and {self.directory} has been opened again. Use the new store."
        try:
            self.flush()
        finally:
            self._writers.release()
            self._writers.close()

    # The files

    def too_large(self, nbytes: int, error: Exception) -> Exception:
        if getattr(error, "errno", None) in (errno.EACCES, errno.EPERM, errno.EROFS):
            return error
        problem = f"{self.directory} has no room for a store of {size_in_words(nbytes)} ({error})"
        return OSError(getattr(error, "errno", None), f"{problem}. Lower the capacity, or free some space.")

    def array(self, name: str, shape: tuple[int, ...], dtype: np.dtype, is_new: bool, streams: int = 1) -> np.ndarray:
        if name in self.stand_ins:
            return self.stand_ins[name]
        file = self.file_of(name)
        if is_new:
            _create(file, npy.header(shape, dtype), math.prod(shape) * dtype.itemsize)
        stream, dtype_in_file = npy.open_checked(file, shape, dtype, "rb" if self.refusal else "r+b")
        with stream:
            if dtype_in_file != dtype.base:
                raise damaged(file, "is big-endian, which only a checkpoint may be")
            found = os.fstat(stream.fileno())
            if is_new or self._is_only_writer:  # A new file is one hole, and copying tools make holes of zeros.
                require_room(self.directory, found.st_size - 512 * found.st_blocks)
                reserve(stream, found.st_size)
            self._pages[name] = mapped_bytes(stream)
        return npy.data_of(self._pages[name], shape, dtype)

    def publish(self, schema: Schema) -> None:
        write_manifest(self.directory, LIVE, schema)

    def published_masks(self) -> Mapping[Agent, spaces.Space]:
        return read_manifest(self.directory, LIVE)[0].info_masks

    def flush(self) -> None:
        for pages in list(self._pages.values()):
            flush(pages)


def _create(file: Path, header: bytes, nbytes: int) -> None:
    require_room(file.parent, nbytes)
    with atomic_write(file, durable=False) as draft, open(draft, "wb") as stream:
        stream.write(header)
        stream.truncate(len(header) + nbytes)


def _arrive(directory: Path, schema: Schema, identity: str, state: dict[str, Any]) -> Rings:
    files = MappedFiles(directory)
    vars(files).update(state)
    files.map_settings(is_new=False)
    return Rings(schema, files, identity=identity)
