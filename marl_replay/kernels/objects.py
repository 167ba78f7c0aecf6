"""Reading Python objects from a kernel, which must hold the GIL. An object is its address, and 0 is none."""

import collections
from typing import Any

import numpy as np
from numba import types

from marl_replay.kernels.access import address_of, load_i64, record_reader, store_i64
from marl_replay.kernels.compiling import helper
from marl_replay.kernels.numbers import number_code
from marl_replay.kernels.object_layout import ARRAY, C_CONTIGUOUS, DTYPE, OBJECT, SCALAR_OFFSET, SWAPPED
from marl_replay.kernels.parameters import Bound, Integers

object_at = record_reader(OBJECT, writes=False)
_array_at = record_reader(ARRAY, writes=False)
_dtype_at = record_reader(DTYPE, writes=False)

dict_item: Any = types.ExternalFunction("PyDict_GetItem", types.int64(types.int64, types.int64))
list_item: Any = types.ExternalFunction("PyList_GetItem", types.int64(types.int64, types.int64))
tuple_item: Any = types.ExternalFunction("PyTuple_GetItem", types.int64(types.int64, types.int64))
size_of: Any = types.ExternalFunction("PyObject_Size", types.int64(types.int64))
"""Of a dict, a list or a tuple."""
_as_int: Any = types.ExternalFunction("PyLong_AsLongLong", types.int64(types.int64))
_error_occurred: Any = types.ExternalFunction("PyErr_Occurred", types.int64())
_clear_error: Any = types.ExternalFunction("PyErr_Clear", types.void())

_INT64 = number_code(np.dtype(np.int64))
_NUMBER_TYPES: list[type] = [float, *dict.fromkeys(np.dtype(char).type for char in "fdl?bBiqhHILQe")]
"""The commonest first."""


class Known(Bound):
    """The addresses of types and constants, to compare with."""

    array_type: int
    dict_type: int
    defaultdict_type: int
    ordered_dict_type: int
    list_type: int
    tuple_type: int
    int_type: int
    bool_type: int
    object_type: int
    none: int
    false: int
    number_types: Integers
    number_codes: Integers
    last_int: Integers  # [1]: a Python int is read into this, since it has no number at a fixed place.


def known_objects() -> Known:
    return Known(
        array_type=id(np.ndarray),
        dict_type=id(dict),
        defaultdict_type=id(collections.defaultdict),
        ordered_dict_type=id(collections.OrderedDict),
        list_type=id(list),
        tuple_type=id(tuple),
        int_type=id(int),
        bool_type=id(bool),
        object_type=id(np.object_),
        none=id(None),
        false=id(False),
        number_types=np.array([id(kind) for kind in _NUMBER_TYPES], np.int64),
        number_codes=np.array([number_code(np.dtype(kind)) for kind in _NUMBER_TYPES], np.int64),
        last_int=np.zeros(1, np.int64),
    )


@helper
def is_dict(known: Known, value: int) -> bool:
    """Any other kind of mapping may keep its entries elsewhere."""
    kind = object_at(value).type
    return (kind == known.dict_type) | (kind == known.defaultdict_type) | (kind == known.ordered_dict_type)


@helper
def numbers_of(known: Known, value: int) -> tuple[int, int, int, int]:
    """Of a number or a C-contiguous array: its `number_code`, its data, its `ndim` and the address of its shape.

    For any other object, the code is 0.
    """
    kind = object_at(value).type
    code = 0
    data = value + SCALAR_OFFSET
    ndim = 0
    shape = 0
    if kind == known.int_type or kind == known.bool_type:
        whole = _as_int(value)
        code = _INT64
        data = address_of(known.last_int)
        store_i64(data, whole)
        if whole == -1 and _error_occurred():  # It is too large.
            _clear_error()
            code = 0
        return code, data, ndim, shape
    if kind == known.array_type:
        array = _array_at(value)
        dtype = _dtype_at(array.dtype)
        kind = dtype.scalar_type if array.flags & C_CONTIGUOUS and dtype.byte_order != SWAPPED else 0
        data = array.data
        ndim = array.ndim
        shape = array.shape
    for number in range(len(known.number_types)):
        if known.number_types[number] == kind:
            code = known.number_codes[number]
            break
    return code, data, ndim, shape


@helper
def element_of(known: Known, value: int, position: int) -> int:
    """Of a C-contiguous array of objects with one axis. For anything else, or beyond its end, it is 0."""
    if object_at(value).type != known.array_type:
        return 0
    array = _array_at(value)
    is_plain = _dtype_at(array.dtype).scalar_type == known.object_type and array.flags & C_CONTIGUOUS
    if not is_plain or array.ndim != 1 or position >= load_i64(array.shape):
        return 0
    return load_i64(array.data + 8 * position)
