"""Changing the reward and the extras of steps that are already stored."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np

from marl_replay.kernels import YES, ArrayOf, Strided, address_of, copy, fence, kernel
from marl_replay.rings.commit import advance_sequences
from marl_replay.rings.device_columns import SPARE_ROW, Put
from marl_replay.rings.index import encode_index
from marl_replay.rings.owners import ALL_TAKEN, REWRITING, give_back, take
from marl_replay.rings.rewritten_row import move_step_values
from marl_replay.rings.rings import Rings
from marl_replay.rings.rows import RingArrays, Rows, header_of, position_of
from marl_replay.schema import HEADER, refusal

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


def rewrite(
    rings: Rings,
    rows: Rows,
    reward: np.ndarray | None,
    extras: Mapping[str, list[Any]],
    are_newest: bool = False,
) -> None:
    """Write checked values, in order, to those of these rows that are still steps. Python cannot interrupt it.

    `reward` is float32 `[len(rows)]`. `extras` has for some names an array `[len(rows), *shape]` per leaf, or a
    tensor on the store's device. If the steps `are_newest` in their rings, no reader makes this wait.
    """
    writer = rings.writer()
    if reason := rings.rewrite_refusal or rings.backend.refusal:
        raise refusal(reason)
    if not len(rows) or (reward is None and not any(extras.values())):
        return
    has_device = rings.storages.on_device is not None
    changes, values = _changes_on_host(rings, len(rows), reward, {} if has_device else extras)
    lanes = np.flatnonzero(np.bincount(rows["lane"]))
    locks = lanes if are_newest else np.append(rings.schema.lanes + REWRITING, lanes)
    change_rows = functools.partial(
        _rewrite.run, rings.arrays, locks, writer.staged.token, are_newest, rows, changes, values
    )
    if has_device:
        list_puts = functools.partial(_puts_of_extras, rings, rows, extras)
        change_rows = functools.partial(rings.device_columns.commit, len(rows), list_puts, change_rows)
    with writer.in_use:
        while (busy := change_rows()) != ALL_TAKEN:
            rings.wait_for(busy)


def _changes_on_host(
    rings: Rings, rows: int, reward: np.ndarray | None, extras: Mapping[str, list[np.ndarray]]
) -> tuple[_Changes, _RowBytes]:
    arrays = [array for leaves in extras.values() for array in leaves] + ([] if reward is None else [reward])
    parts = [np.ascontiguousarray(array).reshape(rows, array[0].size).view(np.uint8) for array in arrays]
    nbytes = np.array([part.shape[1] for part in parts], np.int64)
    changes = np.zeros((len(rings.schema.agents), len(parts)), _CHANGE)
    changes["source_offset"] = nbytes.cumsum() - nbytes
    changes["nbytes"] = nbytes
    for group in rings.schema.groups:
        numbers = [column.number for name in extras for column in rings.schema.columns_of(group[0], "extras", name)]
        changes["column"][list(group), : len(numbers)] = numbers
    if reward is not None:  # It is a part of column 0, the header.
        changes["target_offset"][:, -1] = _REWARD_OFFSET
    return changes, np.concatenate([np.empty((rows, 0), np.uint8), *parts], axis=1)


def _puts_of_extras(rings: Rings, rows: Rows, extras: Mapping[str, list[Any]]) -> list[Put]:
    schema = rings.schema
    cursors = rings.cursors[rows["lane"], rows["agent"]]
    is_held = (cursors["tail"] <= rows["count"]) & (rows["count"] < cursors["head"])
    is_step = is_held & rings.headers(rows)["is_step"]
    puts = []
    for group in schema.groups:
        # Of repeats the last wins, but a device writes in no fixed order.
        backwards = np.flatnonzero(is_step & np.isin(rows["agent"], group))[::-1]
        distinct, places = np.unique(rings.row_numbers(schema.records[group[0]], rows[backwards]), return_index=True)
        numbers = np.full(len(rows), SPARE_ROW)
        numbers[backwards[places]] = distinct
        for name, leaves in extras.items():
            own = schema.columns_of(group[0], "extras", name)
            puts += [Put(column, numbers, values) for column, values in zip(own, leaves, strict=True)]
    return puts


@kernel
def _rewrite(
    rings: RingArrays, locks: Strided, token: int, are_newest: bool, rows: Rows, changes: _Changes, values: _RowBytes
) -> int:
    """Returns what taking the `locks` does. They are the rows' lanes, after `REWRITING` unless those `are_newest`."""
    busy = take(rings, locks, token)
    if busy != ALL_TAKEN:
        return busy
    lanes = locks[0 if are_newest else 1 :]
    for lane in lanes:
        rings.lanes[lane].blocks = True
        rings.lanes[lane].writes = 0
    advance_sequences(rings, lanes)
    for lane in lanes:
        rings.lanes[lane].amends += are_newest
        rings.lanes[lane].rewrites += not are_newest
    fence()

    for i in range(len(rows)):
        row = rows[i]
        cursor = rings.cursors[row.lane, row.agent]
        if not cursor.tail <= row.count < cursor.head or not header_of(rings, row.lane, row.agent, row.count).is_step:
            continue
        state = rings.lanes[row.lane]
        if rings.is_shared:
            index = encode_index(row.agent, row.lane, row.count, rings.cursors.shape[1], len(rings.cursors))
            move_step_values(rings, index, YES)
            fence()
            state.rewritten = index + 1
            fence()
        position = position_of(cursor, rings.ring_size, row.count)
        for change in changes[row.agent]:
            column = rings.columns[row.agent, change.column]
            target = column.address + position * column.stride + change.target_offset
            copy(target, address_of(values[i]) + change.source_offset, change.nbytes)
        fence()
        state.rewritten = 0
        fence()
    advance_sequences(rings, lanes)
    give_back(rings, locks, token)
    return ALL_TAKEN
