"""Room on the disk for the copy that a long read makes of a store that is being written."""

import functools
import math
import sys
import tempfile
from pathlib import Path

import numpy as np

from marl_replay.files.mapping import mapped_part, require_room, reserve
from marl_replay.rings import Allocate, Rings

_MOST_IN_MEMORY_NBYTES = 1 << 26


def scratch_for(rings: Rings, directory: Path | None) -> Allocate | None:
    """None if the copy may as well be in memory. Without a `directory`, it is the system's temporary one."""
    if sys.platform == "win32" or rings.nbytes_held <= _MOST_IN_MEMORY_NBYTES:
        return None
    return functools.partial(_in_nameless_file, directory)


def _in_nameless_file(directory: Path | None, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    nbytes = max(math.prod(shape) * dtype.itemsize, 1)
    with tempfile.TemporaryFile(dir=directory, buffering=0) as stream:
        require_room(stream.fileno(), nbytes)
        reserve(stream, nbytes)
        return np.ndarray(shape, dtype, mapped_part(stream, 0, nbytes))
