"""The little of the `.npy` format that stores need. A header is compared with the one that is expected."""

import ast
import io
import math
from pathlib import Path

import numpy as np

from marl_replay.files.manifest import damaged

_PREFIX = 12
"""The bytes before a header's text."""


def header(shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    """A header of our own spelling, so that a saved file does not depend on NumPy's version."""
    described = {"descr": np.lib.format.dtype_to_descr(dtype.base), "fortran_order": False}
    text = repr({**described, "shape": tuple(map(int, shape + dtype.shape))}).encode()
    text += b" " * (-(_PREFIX + len(text) + 1) % 64) + b"\n"
    return np.lib.format.magic(2, 0) + len(text).to_bytes(4, "little") + text


def check_size(file: Path, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if not file.is_file():
        raise damaged(file, "is missing")
    size = len(header(shape, dtype)) + math.prod(shape) * dtype.itemsize
    found = file.stat().st_size
    if found != size:
        raise damaged(file, f"is {'truncated' if found < size else 'too long'}: it has {found} bytes, not {size}")


def open_checked(file: Path, shape: tuple[int, ...], dtype: np.dtype, mode: str = "rb") -> tuple[io.FileIO, np.dtype]:
    """Open a file that must hold exactly such an array, positioned at its data. Links are followed only for reading.

    Also returns the dtype of its elements. A file that is only read may have big-endian ones.
    """
    if mode != "rb" and file.is_symlink() and file.resolve().parent != file.parent.resolve():
        raise damaged(file, "is a link that leads out of its directory, so it is not written to: copy the file")
    check_size(file, shape, dtype)
    expected = header(shape, dtype)
    stream = io.FileIO(file, mode)
    found = stream.read(len(expected))
    if found == expected:
        return stream, dtype.base
    if mode == "rb" and found.replace(b"'>", b"'<") == expected:
        return stream, np.lib.format.descr_to_dtype(ast.literal_eval(found[_PREFIX:].decode())["descr"])
    stream.close()
    raise damaged(file, "is damaged: its header is not the one that the manifest implies")


def data_of(pages: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """The array within all the bytes of its file."""
    return np.ndarray(shape, dtype, pages, len(header(shape, dtype)))
