"""Where CPython and NumPy keep the fields of an object, an array and a dtype, and a test that they really do."""

import ctypes
import functools
import sys

import numpy as np

# An object's type ends its header. An array's fields follow, in an order that is part of NumPy's ABI.
_HEADER_SIZE = object.__basicsize__
OBJECT = np.dtype({"names": ["type"], "formats": [np.int64], "offsets": [_HEADER_SIZE - 8]})
ARRAY = np.dtype(
    {
        "names": ["data", "ndim", "shape", "dtype", "flags"],
        "formats": [np.int64, np.int32, np.int64, np.int64, np.int32],
        "offsets": [_HEADER_SIZE + offset for offset in (0, 8, 16, 40, 48)],
    }
)
DTYPE = np.dtype(
    {
        "names": ["scalar_type", "byte_order"],
        "formats": [np.int64, np.uint8],
        "offsets": [_HEADER_SIZE, _HEADER_SIZE + 10],
    }
)
SCALAR_OFFSET = _HEADER_SIZE
"""Of the number in a Python float, and in a NumPy scalar."""
SWAPPED = ord(">" if sys.byteorder == "little" else "<")
"""The `byte_order` that is not the machine's."""
C_CONTIGUOUS = 1
"""The bit of `flags`."""


def read_record(address: int, dtype: np.dtype) -> np.void:
    return np.frombuffer(ctypes.string_at(address, dtype.itemsize), dtype)[0]


@functools.cache
def offsets_are_right() -> bool:
    """Whether the offsets above fit this interpreter and this NumPy. No kernel may use them otherwise."""
    if ARRAY.itemsize > np.ndarray.__basicsize__:
        return False
    arrays: list[np.ndarray] = [np.zeros((2, 3), np.float32), np.zeros((4, 5, 6), np.int64)[:, ::2]]
    if any(read_record(id(value), OBJECT)["type"] != id(type(value)) for value in (*arrays, {}, 1, 0.5)):
        return False
    for dtype in (np.dtype(np.float32), np.dtype(np.int64).newbyteorder()):
        if read_record(id(dtype), DTYPE).tolist() != (id(dtype.type), ord(dtype.byteorder)):
            return False
    for scalar in (0.1, np.float32(0.1), np.float64(0.1), np.int8(-3), np.int64(2**40), np.True_):
        if read_record(id(scalar) + SCALAR_OFFSET, np.asarray(scalar).dtype) != scalar:
            return False
    return all(map(_describes, arrays))


def _describes(array: np.ndarray) -> bool:
    found = read_record(id(array), ARRAY)
    wanted = {"data": array.ctypes.data, "ndim": array.ndim, "dtype": id(array.dtype)}
    if any(found[name] != value for name, value in wanted.items()):
        return False
    if bool(found["flags"] & C_CONTIGUOUS) != array.flags.c_contiguous:
        return False
    # The fields on both sides of the shape's pointer are right, so it can be followed.
    shape = (ctypes.c_int64 * array.ndim).from_address(int(found["shape"]))
    return tuple(shape) == array.shape
