"""Room on the disk, for arrays that need not fit in memory."""

import contextlib
import functools
import math
import sys
import tempfile
from pathlib import Path

import numpy as np

from marl_replay.common import size_in_words
from marl_replay.files.mapping import mapped_part, require_room, reserve
from marl_replay.rings import Allocate, Rings

_MOST_IN_MEMORY_NBYTES = 1 << 26


def scratch_for(rings: Rings, directory: Path | None) -> Allocate | None:
    """For the copy that a long read makes of a store that is being written.

    None if it may as well be in memory. Without a `directory`, it is the system's temporary one.
    """
    return None if _stays_in_memory(rings.nbytes_held) else functools.partial(_in_nameless_file, directory)


def scratch_near(directory: Path, nbytes: int) -> Allocate:
    """For arrays of so many bytes in all: in this directory if it takes them, or else in the system's temporary one."""
    return np.empty if _stays_in_memory(nbytes) else functools.partial(_here_or_in_temporary_directory, directory)


def _stays_in_memory(nbytes: int) -> bool:
    return sys.platform == "win32" or nbytes <= _MOST_IN_MEMORY_NBYTES


def _here_or_in_temporary_directory(directory: Path, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    with contextlib.suppress(OSError):
        return _in_nameless_file(directory, shape, dtype)
    try:
        return _in_nameless_file(None, shape, dtype)
    except OSError as error:
        raise OSError(
            error.errno,
            f"mmap=True unpacks compressed observations into a file of "
            f"{size_in_words(math.prod(shape) * dtype.itemsize)}, but neither {directory} nor the temporary directory "
            f"takes it ({error.strerror}). Free some space, set TMPDIR, or load without mmap.",
        ) from None


def _in_nameless_file(directory: Path | None, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    nbytes = max(math.prod(shape) * dtype.itemsize, 1)
    with tempfile.TemporaryFile(dir=directory, buffering=0) as stream:
        require_room(stream.fileno(), nbytes)
        reserve(stream, nbytes)
        return np.ndarray(shape, dtype, mapped_part(stream, 0, nbytes))
