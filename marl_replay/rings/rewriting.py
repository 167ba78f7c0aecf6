"""Changing the reward and the extras of steps that are already stored."""

from collections.abc import Mapping
from typing import Annotated

import numpy as np

from marl_replay.kernels import ArrayOf, address_of, copy, kernel
from marl_replay.rings.rings import Rings
from marl_replay.rings.rows import RingArrays, Rows, header_of, position_of
from marl_replay.schema import HEADER

_CHANGE = np.dtype(
    [
        ("column", np.int64),  # The column's number.
        ("target_offset", np.int64),  # Within the column's value.
        ("source_offset", np.int64),  # Within one row's new values.
        ("nbytes", np.int64),
    ],
    align=True,
)
_REWARD_OFFSET = dict(HEADER.fields or {})["reward"][1]
_Changes = Annotated[np.ndarray, ArrayOf(_CHANGE, 2)]
_RowBytes = Annotated[np.ndarray, ArrayOf(np.uint8, 2)]


def rewrite(rings: Rings, rows: Rows, reward: np.ndarray | None, extras: Mapping[str, list[np.ndarray]]) -> None:
    """Write checked values, in order, to those of these rows that are still steps. Python cannot interrupt it.

    `reward` is float32 `[len(rows)]`. `extras` has for some names an array `[len(rows), *shape]` per leaf.
    """
    arrays = [array for leaves in extras.values() for array in leaves] + ([] if reward is None else [reward])
    with rings.lock_for_writing():
        rings.check_rewritable()
        if not arrays or not len(rows):
            return
        parts = [np.ascontiguousarray(array).reshape(len(rows), array[0].size).view(np.uint8) for array in arrays]
        nbytes = np.array([part.shape[1] for part in parts])
        changes = np.zeros((len(rings.schema.agents), len(parts)), _CHANGE)
        changes["source_offset"] = nbytes.cumsum() - nbytes
        changes["nbytes"] = nbytes
        for group in rings.schema.groups:
            numbers = [column.number for name in extras for column in rings.schema.columns_of(group[0], "extras", name)]
            changes["column"][list(group), : len(numbers)] = numbers
        if reward is not None:  # It is a part of column 0, the header.
            changes["target_offset"][:, -1] = _REWARD_OFFSET
        _rewrite.run(rings.arrays, rows, changes, np.concatenate(parts, axis=1))


@kernel
def _rewrite(rings: RingArrays, rows: Rows, changes: _Changes, values: _RowBytes) -> None:
    for i in range(len(rows)):
        row = rows[i]
        cursor = rings.cursors[row.lane, row.agent]
        if not cursor.tail <= row.count < cursor.head or not header_of(rings, row.lane, row.agent, row.count).is_step:
            continue
        position = position_of(cursor, rings.ring_size, row.count)
        for change in changes[row.agent]:
            column = rings.columns[row.agent, change.column]
            target = column.address + position * column.stride + change.target_offset
            copy(target, address_of(values[i]) + change.source_offset, change.nbytes)
