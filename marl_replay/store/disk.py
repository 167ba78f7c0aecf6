"""A store that lives in memory-mapped files, and survives the death of its process."""

import math
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np

from marl_replay._util import size_in_words
from marl_replay.errors import CheckpointError
from marl_replay.store import commit, manifest, npy, rows
from marl_replay.store.core import Core
from marl_replay.store.layout import Layout, Schema
from marl_replay.store.memory import Quiet
from marl_replay.store.snapshot import recount

if sys.platform != "win32":
    import fcntl


class _SharedLock:
    """The store's lock, held against forked children too: they see the same files."""

    def __init__(self, thread_lock: Any, file: Any) -> None:
        self._thread_lock, self._file, self._depth = thread_lock, file, 0

    def __enter__(self) -> None:
        self._thread_lock.acquire()
        try:
            self._depth += 1
            if self._depth == 1:
                fcntl.lockf(self._file, fcntl.LOCK_EX)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._depth -= 1
            if self._depth == 0:
                fcntl.lockf(self._file, fcntl.LOCK_UN)
        finally:
            self._thread_lock.release()


class _Files(Quiet):
    durable = True

    def __init__(self, directory: Path, existing: bool) -> None:
        if sys.platform == "win32":
            raise ValueError("A store on disk needs Linux or macOS. Use store.save instead.")
        super().__init__()
        self.directory, self.existing = directory, existing
        self._arrays: dict[str, np.ndarray] = {}
        # The system frees this lock when the process ends, however it ends.
        self._writer = open(directory / "writer.lock", "ab", buffering=0)  # noqa: SIM115
        try:
            fcntl.flock(self._writer, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._writer.close()
            raise RuntimeError(f"{directory} already has a writer. Close that store first.") from None
        self._turns = open(directory / "turns.lock", "ab", buffering=0)  # noqa: SIM115
        self.lock = _SharedLock(self.thread_lock, self._turns)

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

    def describe(self, layout: Layout) -> None:
        if not self.existing:
            manifest.write(self.directory, manifest.LIVE, layout)

    def forked(self) -> None:
        self._writer.close()
        self.refusal = f"{self.directory} already has a writer, the process that this one was forked from"

    def close(self) -> None:
        with self.lock:
            if not self._writer.closed:
                self.refusal = "This store was closed"
                for array in self._arrays.values():
                    array.base.flush()  # type: ignore[union-attr]
                self._writer.close()

    def __del__(self) -> None:
        for name in ("_writer", "_turns"):
            if hasattr(self, name):
                getattr(self, name).close()


def _reserve(file: Path, header: bytes, nbytes: int) -> None:
    """Take all of a file's disk space now: a write to a mapped hole on a full disk would kill the process."""
    draft = file.with_suffix(".new")
    try:
        if nbytes > shutil.disk_usage(file.parent).free:
            raise OSError(28, os.strerror(28))
        with open(draft, "wb") as stream:
            stream.write(header)
            stream.flush()
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(stream.fileno(), 0, len(header) + nbytes)
            else:
                for start in range(0, nbytes, 1 << 22):
                    stream.write(bytes(min(1 << 22, nbytes - start)))
        os.replace(draft, file)
    finally:
        draft.unlink(missing_ok=True)


def create(schema: Schema, path: Any) -> Core:
    directory = Path(path).absolute()
    if schema.compress:
        raise ValueError("compress=True keeps its frames in memory, so it cannot be combined with path=.")
    Layout(schema), manifest.schema_to_json(schema)  # Both may refuse; nothing has been created yet.
    existed = directory.exists()
    if existed and (not directory.is_dir() or any(directory.iterdir())):
        raise FileExistsError(f"{path} exists and is not empty. To go on with a store there, use Store.open.")
    directory.mkdir(parents=True, exist_ok=True)
    files = _Files(directory, existing=False)
    try:
        return Core(schema, files)
    except BaseException:
        shutil.rmtree(directory, ignore_errors=True)
        if existed:
            directory.mkdir(exist_ok=True)
        raise


def reopen(path: Any) -> Core:
    directory = Path(path).absolute()
    manifest.read(directory, manifest.LIVE)  # Leave no lock file in a directory that is not ours.
    files = _Files(directory, existing=True)
    try:
        schema, _ = manifest.read(directory, manifest.LIVE)
        shape = (2, schema.lanes, len(schema.observation_spaces), rows.CURSOR_SIZE)
        if not files.array("cursors", shape, np.dtype(np.int64))[..., rows.EPISODES].any():
            files.existing = False  # It holds nothing, and may have died while settling its masks.
        core = Core(schema, files)
        files.existing = False
        _recover(core, directory)
    except (CheckpointError, OSError):
        files.close()
        raise
    return core


def _recover(core: Core, directory: Path) -> None:
    """Run again the commit that the process died in, from the cursors that it started with."""
    slots = int(core.settings[commit.WRITING])
    lanes = core.stage.fields["lane"][:slots]
    if not 0 <= slots <= core.lanes or ((lanes < 0) | (lanes >= core.lanes)).any():
        raise manifest.damaged(directory / "stage.npy", "is damaged: it names impossible lanes")
    core.cursors[lanes] = core.journal[1, lanes]
    npy.check_cursors(directory / "cursors.npy", core.cursors, core.block, core.layout.schema.turn_based)
    if slots:
        core.commit(slots)
        recount(core)
