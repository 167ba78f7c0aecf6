"""The directory of a checkpoint: who may write it, and which of its files may go.

A save writes the next generation's files, and the manifest then switches to them. Savers take turns. A reader holds
a shared lock on its generation's cursors, and a saver leaves such a generation for a later save to delete.
"""

import contextlib
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from marl_replay.files.atomic import atomic_write
from marl_replay.files.lock import FileLock
from marl_replay.files.manifest import CHECKPOINT, saved_generation, saved_kind
from marl_replay.files.paths import as_path, is_vacant

_OUR_FILE = re.compile(r"(\d+)-(cursors|(group|masks|state|episode)\d+(\.[a-z]+\d+)?(\.lz4|\.sizes)?)\.npy")
_FIRST_SAVE = ".marl-replay-first-save"
"""It marks a folder that was empty, until that has a manifest. What a killed save leaves there may be replaced."""


class _Saves(threading.local):
    def __init__(self) -> None:
        self.locked: dict[Path, Path] = {}
        """For each target that this thread is saving to, the folder that it has locked."""


_SAVES = _Saves()


class Busy(Exception):
    """Its arguments are the target, and the folder that another saver has locked."""

    def wait(self) -> None:
        with _only_saver(*self.args, wait=True):
            pass


def array_file(directory: Path, generation: int, name: str) -> Path:
    return directory / f"{generation}-{name}.npy"


def check_target(path: str | os.PathLike[str]) -> None:
    """Raise what a save to this path would, as far as that can be told without one."""
    target = as_path(path).resolve()
    _refuse_foreign(target)
    missing = [folder for folder in (target, *target.parents) if not folder.exists()]
    try:
        target.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=target).close()
    except OSError as error:
        raise OSError(error.errno, f"A checkpoint cannot be written to {target}: {error.strerror}.") from None
    finally:
        for folder in missing:
            with contextlib.suppress(OSError):
                folder.rmdir()


def _refuse_foreign(target: Path) -> None:
    if not (is_vacant(target) or saved_kind(target) == CHECKPOINT or (target / _FIRST_SAVE).exists()):
        raise FileExistsError(f"{target} exists and is not a checkpoint, so it was left alone.")


@contextlib.contextmanager
def next_generation(target: Path) -> Iterator[tuple[Path, int]]:
    """Yield the directory and the generation to write, manifest last. A new directory appears only when it is whole.

    Raises:
        Busy: another saver is at work there.
    """
    if target in _SAVES.locked:
        raise RuntimeError(f"This save has interrupted another to {target}, which will go on. Nothing was saved.")
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with _only_saver(target, target.parent):
            if not target.exists():
                with atomic_write(target, durable=True) as draft:
                    draft.mkdir()
                    yield draft, 1
                return
    # A folder that is there stays the same folder: it may be a mount point, or somebody's working directory.
    with _only_saver(target, target):
        _refuse_foreign(target)
        try:
            if saved_kind(target) is None:
                (target / _FIRST_SAVE).touch()
            yield target, _delete_other_generations(target) + 1
        finally:
            _delete_other_generations(target)
            (target / _FIRST_SAVE).unlink(missing_ok=True)


@contextlib.contextmanager
def _only_saver(target: Path, folder: Path, *, wait: bool = False) -> Iterator[None]:
    is_locked = folder in _SAVES.locked.values()  # By the save that a signal handler has interrupted.
    try:
        _SAVES.locked[target] = folder
        with contextlib.closing(FileLock(folder)) as lock:
            try:
                if not is_locked:
                    lock.acquire(wait=wait)
            except BlockingIOError:
                raise Busy(target, folder) from None
            except OSError:  # Some network file systems cannot lock a directory.
                pass
            yield
    finally:
        _SAVES.locked.pop(target, None)


@contextlib.contextmanager
def reading(directory: Path, generation: int) -> Iterator[None]:
    """Keep savers from deleting a generation, unless they have begun to. Its cursors are the first to go."""
    with contextlib.closing(FileLock(array_file(directory, generation, "cursors"))) as lock:
        with contextlib.suppress(OSError):
            lock.acquire(shared=True)
        yield


def _delete_other_generations(directory: Path) -> int:
    """Delete our files that the manifest does not name and nobody reads, and return the manifest's generation."""
    current = saved_generation(directory)
    others: dict[int, list[Path]] = {}
    for file in directory.iterdir():
        if (match := _OUR_FILE.fullmatch(file.name)) and int(match[1]) != current:
            others.setdefault(int(match[1]), []).append(file)
    for generation, files in others.items():
        cursors = array_file(directory, generation, "cursors")
        with contextlib.closing(FileLock(cursors)) as lock:
            try:
                if generation < current:  # Nobody reads a later one.
                    lock.acquire(wait=False)
            except BlockingIOError:
                continue
            except OSError:  # It has no cursors, or the file system has no such locks.
                pass
            for file in (cursors, *files):
                file.unlink(missing_ok=True)
    return current
