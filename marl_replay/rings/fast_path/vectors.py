"""A step of a vector environment, as it comes. The kernel follows `wrappers/vector.py`.

An *entry* is one agent of one copy: a position along the first axis of the arrays.
"""

from typing import Annotated

import numpy as np

from marl_replay.kernels import (
    NO,
    ArrayOf,
    Bound,
    Bytes,
    Object,
    Record,
    address_of,
    dict_item,
    element_of,
    helper,
    is_dict,
    kernel,
    large_helper,
    list_item,
    load_i64,
    load_u8,
    memcpy,
    number_code,
    numbers_of,
    object_at,
    signed,
    size_of,
)
from marl_replay.rings.fast_path.forms import form_of_group, forms_of_agent, missing_masks_are_zeros
from marl_replay.rings.pages import zeros
from marl_replay.rings.pending import ADD, BEGIN, PendingArrays, PendingWrites
from marl_replay.rings.rows import Cursors
from marl_replay.schema import (
    DECLINED,
    FIELD,
    MASK,
    NO_ROWS,
    Fields,
    LeafTable,
    LeafTableBuilder,
    Place,
    clear_field,
    put_field,
)

# The positions of an entry's own fields.
_OBSERVATION = 0
_MASK = 1
_FIRST_EXTRA = 2

_MISSING = -2
_BOOL = number_code(np.dtype(bool))
_FINAL_INFO = "final_info"
_KEYS = np.dtype([("of_values", np.int64), ("of_flags", np.int64)], align=True)
"""In Gymnasium's infos, a key has an array of values. With "_" before it, it says which entries have one."""


class VectorPath(Bound):
    table: LeafTable
    pending: PendingArrays
    cursors: Cursors
    arrays: Fields  # The actions, observations, rewards, terminations and truncations of all entries.
    extras: Fields  # Likewise, by name.
    masks: Fields  # [1]
    own: Annotated[np.ndarray, ArrayOf(FIELD, 2)]  # [agents, fields]: one entry's observation, mask and extras.
    keys: Annotated[np.ndarray, ArrayOf(_KEYS)]  # For each of those fields, in the infos.
    has_masks: bool
    missing_masks_are_zeros: bool
    resets_at_once: bool
    final_info_key: int  # Or 0.
    restarts: Bytes  # Room for the pending writes that begin the next episodes.


def vector_path(pending: PendingWrites, cursors: Cursors, final_key: str | None, has_final_info: bool) -> VectorPath:
    """For a store with one group. `final_key` has the final observation, if a copy resets in the step that ends it."""
    schema = pending.schema
    (group,) = schema.groups
    builder = LeafTableBuilder()
    arrays = [builder.field(form_of_group(pending, kind, group, is_flat=True)) for kind in ("action", "obs")]
    for name in ("reward", "terminated", "truncated"):
        arrays.append(builder.field(Place(getattr(pending.arrays, name), is_flat=True, is_choice=name != "reward")))
    extras = [builder.field(form_of_group(pending, "extras", group, is_flat=True)[name]) for name in schema.extras]
    all_masks = form_of_group(pending, "mask", group, is_flat=True) if all(schema.specs["mask"]) else None
    masks = builder.field() if all_masks is None else builder.field(all_masks)
    own = []
    for agent in group:
        own.append([builder.field(*forms_of_agent(pending, kind, agent)) for kind in ("obs", "mask")])
        own[-1] += [builder.field(forms_of_agent(pending, "extras", agent)[0][name]) for name in schema.extras]
    keys = [
        (builder.address_of_key(key), builder.address_of_key(f"_{key}")) for key in (final_key, MASK, *schema.extras)
    ]
    return VectorPath(
        table=builder.table(chosen=np.zeros(1, np.int64)),
        pending=pending.arrays,
        cursors=cursors,
        arrays=np.array(arrays, FIELD),
        extras=np.array(extras, FIELD),
        masks=np.array([masks], FIELD),
        own=np.array(own, FIELD),
        keys=np.array(keys, _KEYS),
        has_masks=bool(schema.info_masks),
        missing_masks_are_zeros=missing_masks_are_zeros(schema),
        resets_at_once=final_key is not None,
        final_info_key=id(_FINAL_INFO) if has_final_info else 0,
        restarts=zeros((pending.writes.nbytes if final_key else 0,), np.uint8),
    )


@helper
def _put_copies(path: VectorPath, field: Record, value: int, copies: int) -> bool:
    return put_field(path.table, field, value, signed(0), copies, signed(NO_ROWS)) != DECLINED


@helper
def _put_info(path: VectorPath, field: Record, keys: Record, info: int, copy: int, entry: int, entries: int) -> int:
    """As `put_field`, or `_MISSING`. `info` is the entry's own if `entries` is 0, and otherwise has arrays."""
    table = path.table
    if info and not is_dict(table.known, info):
        return DECLINED
    value = dict_item(info, keys.of_values) if info else 0
    rows = NO_ROWS
    if value and entries:
        flags = dict_item(info, keys.of_flags)
        code, data, ndim, shape = numbers_of(table.known, flags or table.known.none)
        if flags and (code != _BOOL or ndim != 1 or load_i64(shape) != entries):
            return DECLINED
        if flags and not load_u8(data + entry):
            return _MISSING
        element = element_of(table.known, value, entry)
        value = element or value
        rows = NO_ROWS if element else 1
        table.chosen[0] = entry
        if not element and not _has_rows(table, value, entries):
            return DECLINED
    if not value or value == table.known.none:
        return _MISSING
    return put_field(table, field, value, copy, rows, entries)


@helper
def _has_rows(table: LeafTable, value: int, rows: int) -> bool:
    code, _, ndim, shape = numbers_of(table.known, value)
    return code != 0 and ndim > 0 and load_i64(shape) == rows


@large_helper
def _put_infos(path: VectorPath, infos: int, extras: int, copy: int, copies: int, field: int, is_final: bool) -> bool:
    """One of the `own` fields of a copy's agents. An extra that is among the `extras` has been put already."""
    known = path.table.known
    agents = len(path.own)
    keys = path.keys[field]
    if (field == _MASK and not path.has_masks) or (field >= _FIRST_EXTRA and dict_item(extras, keys.of_values)):
        return True
    is_list = object_at(infos).type == known.list_type
    for agent in range(agents):
        entry = copy * agents + agent
        info = list_item(infos, entry) if is_list else infos
        if is_final:
            if not is_dict(known, info):
                return False
            info = dict_item(info, path.final_info_key) if path.final_info_key else 0
        found = _put_info(path, path.own[agent, field], keys, info, copy, entry, 0 if is_list else copies * agents)
        if found == _MISSING and field == _MASK and path.missing_masks_are_zeros:
            clear_field(path.table, path.own[agent, field], copy)
        elif found < 0:
            return False
    return True


@helper
def _put_all_masks(path: VectorPath, infos: int, copies: int) -> bool:
    """At once, if the infos have an array with every entry's."""
    keys = path.keys[_MASK]
    entries = copies * len(path.own)
    code, data, ndim, shape = numbers_of(path.table.known, dict_item(infos, keys.of_flags) or path.table.known.none)
    has_all = code == _BOOL and ndim == 1 and load_i64(shape) == entries
    for entry in range(entries if has_all else 0):
        has_all &= load_u8(data + entry) != 0
    masks = dict_item(infos, keys.of_values)
    return has_all and _put_copies(path, path.masks[0], masks, copies)


@kernel
def stage_vector_step(
    path: VectorPath,
    first_lane: int,
    copies: int,
    actions: Object,
    observations: Object,
    rewards: Object,
    terminations: Object,
    truncations: Object,
    infos: Object,
    extras: Object,
) -> int:
    """Fill a pending write for each copy: a step, or a beginning if its lane has no episode.

    Returns `DECLINED`, or the number of copies that have been reset. After the commit, `stage_restarts` for those.
    """
    table = path.table
    pending = path.pending
    agents = len(path.own)
    if not table.is_usable:
        return DECLINED
    is_list = object_at(address_of(infos)).type == table.known.list_type
    if size_of(address_of(infos)) != copies * agents if is_list else not is_dict(table.known, address_of(infos)):
        return DECLINED
    arrays = (actions, observations, rewards, terminations, truncations)
    for number in range(len(arrays)):
        if not _put_copies(path, path.arrays[number], address_of(arrays[number]), copies):
            return DECLINED
    for number in range(len(path.extras)):
        value = dict_item(address_of(extras), path.keys[_FIRST_EXTRA + number].of_values)
        if value and not _put_copies(path, path.extras[number], value, copies):
            return DECLINED

    lacks_masks = path.has_masks and (is_list or not _put_all_masks(path, address_of(infos), copies))

    restarts = 0
    for copy in range(copies):
        ended = 0
        alive = 0
        for agent in range(agents):
            ended += pending.terminated[copy, agent] | pending.truncated[copy, agent]
            alive += path.cursors[first_lane + copy, agent].alive
            pending.given[copy, agent] = True
        if 0 < ended < agents or 0 < alive < agents or (ended and not alive):
            return DECLINED
        pending.lane[copy] = first_lane + copy
        pending.operation[copy] = BEGIN
        if lacks_masks and not _put_infos(path, address_of(infos), address_of(extras), copy, copies, signed(_MASK), NO):
            return DECLINED
        is_reset = ended != 0 and path.resets_at_once
        if is_reset:
            restart = address_of(path.restarts) + restarts * pending.nbytes
            memcpy(restart, pending.address + copy * pending.nbytes, pending.nbytes)
            restarts += 1
        if alive:
            pending.operation[copy] = ADD
            for field in range(_OBSERVATION if is_reset else _FIRST_EXTRA, len(path.keys)):
                is_final = is_reset and field != _OBSERVATION
                if not _put_infos(path, address_of(infos), address_of(extras), copy, copies, field, is_final):
                    return DECLINED
    return restarts


@kernel
def stage_restarts(path: VectorPath, restarts: int) -> None:
    memcpy(path.pending.address, address_of(path.restarts), restarts * path.pending.nbytes)
