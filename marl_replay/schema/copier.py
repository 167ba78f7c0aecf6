"""Checked copies of values that come again and again in one form."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np

from marl_replay.kernels import (
    ArrayOf,
    Bound,
    Floats,
    Object,
    address_of,
    helper,
    kernel,
    load_number,
    number_code,
    signed,
    size_of_number,
)
from marl_replay.schema.leaf_table import (
    DECLINED,
    FIELD,
    NO_ROWS,
    Fields,
    LeafTable,
    LeafTableBuilder,
    Place,
    put_field,
)
from marl_replay.schema.spaces import SpaceSpec
from marl_replay.schema.trees import Tree, as_plain

_INT64 = number_code(np.dtype(np.int64))
_CHECK = np.dtype([(name, np.int64) for name in ("address", "code", "first", "stop")], align=True)
"""A leaf that has limits. They are `lowest[first:stop]` and `highest[first:stop]`."""


class _Job(Bound):
    table: LeafTable
    fields: Fields  # [1]
    rows: int
    checks: Annotated[np.ndarray, ArrayOf(_CHECK)]
    lowest: Floats
    highest: Floats


class Copier:
    """Copies a value of one space into arrays of its own, which each copy overwrites.

    Args:
        rows: the length of a further axis that each leaf begins with.
        limits: for each leaf, the least and the greatest value of its elements, or None.

    Attributes:
        arrays: one for each leaf, `[rows, *shape]`. Without `rows`, that axis has the length 1.
    """

    def __init__(self, spec: SpaceSpec, limits: Sequence[tuple[Any, Any] | None], rows: int | None = None) -> None:
        self.arrays = spec.blank((1 if rows is None else rows,))
        builder = LeafTableBuilder()
        places = (Place(array) if rows is None else Place(array[None], is_flat=True) for array in self.arrays)
        field = builder.field(spec.build(places))
        checks = []
        lowest: list[float] = []
        highest: list[float] = []
        for array, own in zip(self.arrays, limits, strict=True):
            if own is not None:
                checks.append((array.ctypes.data, number_code(array.dtype), len(lowest), len(lowest) + array.size))
                lowest += np.broadcast_to(own[0], array.shape).ravel().tolist()
                highest += np.broadcast_to(own[1], array.shape).ravel().tolist()
        self._job = _Job(
            table=builder.table(),
            fields=np.array([field], FIELD),
            rows=NO_ROWS if rows is None else 1,
            checks=np.array(checks, _CHECK),
            lowest=np.array(lowest, np.float64),
            highest=np.array(highest, np.float64),
        )

    def takes(self, value: Tree) -> bool:
        """Whether the value has been copied. If not, the caller checks it in the general way, and may `fill`."""
        return _copy.run(self._job, value) or _copy.run(self._job, as_plain(value))

    def fill(self, arrays: Sequence[np.ndarray]) -> None:
        for own, array in zip(self.arrays, arrays, strict=True):
            own[...] = array


@helper
def _are_within(address: int, code: int, lowest: Floats, highest: Floats) -> bool:
    are_within = True
    for i in range(len(lowest)):
        number = load_number(address + i * size_of_number(code), code)
        are_within &= (lowest[i] <= number) & (number <= highest[i])
    return are_within


@kernel
def _copy(job: _Job, value: Object) -> bool:
    table = job.table
    if not table.is_usable:
        return False
    if put_field(table, job.fields[0], address_of(value), signed(0), job.rows, signed(NO_ROWS)) == DECLINED:
        return False
    fits = True
    for check in job.checks:
        code = check.code
        lowest = job.lowest[check.first : check.stop]
        highest = job.highest[check.first : check.stop]
        if code == _INT64:  # With a constant code, the loop takes several numbers at a time.
            fits &= _are_within(check.address, signed(_INT64), lowest, highest)
        else:
            fits &= _are_within(check.address, code, lowest, highest)
    return fits
