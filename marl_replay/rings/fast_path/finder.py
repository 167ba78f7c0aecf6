"""Finding the data of arrays that a kernel can read as they are."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np

from marl_replay.kernels import (
    ArrayOf,
    Bound,
    Integers,
    Known,
    Object,
    address_of,
    kernel,
    known_objects,
    list_item,
    load_i64,
    number_code,
    numbers_of,
    offsets_are_right,
)

_WANTED = np.dtype([("code", np.int64), ("ndim", np.int64)], align=True)


class _Wanted(Bound):
    known: Known
    arrays: Annotated[np.ndarray, ArrayOf(_WANTED)]
    shapes: Integers  # End to end.
    addresses: Integers


class ArrayFinder:
    """Notes the `addresses` of a list's arrays, if each is C-contiguous, of its dtype, and `[rows, *its shape]`."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], dtypes: Sequence[np.dtype], addresses: np.ndarray) -> None:
        self._size = len(shapes)
        self._is_usable = offsets_are_right() and all(dtype.isnative for dtype in dtypes)
        self._wanted = _Wanted(
            known=known_objects(),
            arrays=np.array(list(zip(map(number_code, dtypes), map(len, shapes), strict=True)), _WANTED),
            shapes=np.array([size for shape in shapes for size in shape], np.int64),
            addresses=addresses,
        )

    def find(self, arrays: list[Any], rows: int) -> bool:
        is_whole_list = type(arrays) is list and len(arrays) == self._size
        return is_whole_list and self._is_usable and _find_arrays.run(self._wanted, arrays, rows)


@kernel
def _find_arrays(wanted: _Wanted, arrays: Object, rows: int) -> bool:
    first_axis = 0
    for number in range(len(wanted.arrays)):
        expected = wanted.arrays[number]
        code, data, ndim, shape = numbers_of(wanted.known, list_item(address_of(arrays), number))
        if code != expected.code or ndim != 1 + expected.ndim or load_i64(shape) != rows:
            return False
        for axis in range(expected.ndim):
            if load_i64(shape + 8 * (1 + axis)) != wanted.shapes[first_axis + axis]:
                return False
        first_axis += expected.ndim
        wanted.addresses[number] = data
    return True
