"""The little of the `.npy` format that stores need: headers are written, and compared, but never parsed."""

import io
import math
import mmap
from pathlib import Path

import numpy as np

from marl_replay.files.manifest import damaged


def header(shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    """A header of our own spelling, so that a saved file does not depend on NumPy's version."""
    described = {"descr": np.lib.format.dtype_to_descr(dtype.base), "fortran_order": False}
    text = repr({**described, "shape": tuple(map(int, shape + dtype.shape))}).encode()
    text += b" " * (-(len(text) + 13) % 64) + b"\n"
    return np.lib.format.magic(2, 0) + len(text).to_bytes(4, "little") + text


def open_checked(file: Path, shape: tuple[int, ...], dtype: np.dtype, mode: str = "rb") -> io.FileIO:
    """Open a file that must hold exactly such an array, positioned at its data."""
    if file.is_symlink() and file.resolve().parent != file.parent.resolve():
        raise damaged(file, "is a link that leads out of its directory")
    if not file.is_file():
        raise damaged(file, "is missing")
    expected = header(shape, dtype)
    size = len(expected) + math.prod(shape) * dtype.itemsize
    found = file.stat().st_size
    if found != size:
        raise damaged(file, f"is {'truncated' if found < size else 'too long'}: it has {found} bytes, not {size}")
    stream = io.FileIO(file, mode)
    if stream.read(len(expected)) != expected:
        stream.close()
        raise damaged(file, "is damaged: its header is not the one that the manifest implies")
    return stream


def mapped(stream: io.FileIO, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    pages = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_WRITE if stream.writable() else mmap.ACCESS_READ)
    return np.ndarray(shape, dtype, pages, len(header(shape, dtype)))
