"""Replacing a file or a directory in one step."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def atomic_write(target: Path, *, durable: bool) -> Iterator[Path]:
    """Yield a path at which to make a file or a directory. It takes the place of `target` if the block succeeds.

    If the process dies, `target` is the old one or the new one. With `durable`, that also holds after a power cut.
    One target has one writer at a time.
    """
    draft = target.with_name(f".{target.name[:50]}.marl-replay-draft")
    _remove(draft)
    try:
        yield draft
        if durable:
            sync(draft)
            sync(target.parent)  # The files that the draft refers to may be new as well.
        os.replace(draft, target)
    except BaseException:
        _remove(draft)
        raise
    if durable:
        sync(target.parent)


def sync(path: Path) -> None:
    """Wait until a file, or a directory's list of files, is on the disk."""
    is_directory = path.is_dir()
    if is_directory and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if is_directory else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
