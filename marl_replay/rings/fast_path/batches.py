"""Arrays for many lanes. The kernel follows `store/from_batches.py`."""

from typing import Annotated

import numpy as np
from gymnasium import spaces

from marl_replay.kernels import (
    ArrayOf,
    Bound,
    Bytes,
    Object,
    address_of,
    helper,
    is_dict,
    kernel,
    load_i64,
    load_number,
    load_u8,
    memset,
    number_code,
    numbers_of,
    signed,
    size_of,
    size_of_number,
)
from marl_replay.rings.fast_path.forms import form_of_group, forms_of_agent, forms_of_state, missing_masks_are_zeros
from marl_replay.rings.pending import CHAIN, PendingArrays, PendingWrites
from marl_replay.rings.rows import Cursors
from marl_replay.schema import (
    DECLINED,
    FIELD,
    NO_ROWS,
    Fields,
    LeafTable,
    LeafTableBuilder,
    Place,
    Tree,
    clear_field,
    put_field,
)

# The fields, in the order of the kernel's arguments. Those from `_ACTION` on are only for steps.
_PRESENT = 0
_MASK = 2
_ACTION = 4
_EXTRAS = 8

_BOOL = number_code(np.dtype(bool))
_INT32 = number_code(np.dtype(np.int32))
_INT64 = number_code(np.dtype(np.int64))


class BatchPath(Bound):
    table: LeafTable
    pending: PendingArrays
    cursors: Cursors
    turn_based: bool
    fields: Fields
    is_stored: Bytes  # For each field, whether the store has it.
    seen: Annotated[np.ndarray, ArrayOf(FIELD, 2)]  # [agents, 2]: each one's observation and mask.
    missing_masks_are_zeros: bool
    is_named: Bytes  # Room for a flag for each lane.


def batch_path(pending: PendingWrites, cursors: Cursors) -> BatchPath:
    schema = pending.schema
    builder = LeafTableBuilder()
    forms = [
        _forms_of_scalars(pending, "given"),
        _forms_of_field(pending, "obs"),
        _forms_of_field(pending, "mask"),
        forms_of_state(pending),
        _forms_of_field(pending, "action"),
        *(_forms_of_scalars(pending, name) for name in ("reward", "terminated", "truncated")),
        _forms_of_field(pending, "extras"),
    ]
    fields = [builder.field(*own) for own in forms]
    is_stored = [True, True, schema.info_masks, schema.state_space is not None, True, True, True, True, schema.extras]
    seen = [
        [builder.field(*forms_of_agent(pending, kind, agent)) for kind in ("obs", "mask")]
        for agent in schema.numbers.values()
    ]
    return BatchPath(
        table=builder.table(chosen=pending.arrays.lane),
        pending=pending.arrays,
        cursors=cursors,
        turn_based=schema.turn_based,
        fields=np.array(fields, FIELD),
        is_stored=np.array(list(map(bool, is_stored)), np.uint8),
        seen=np.array(seen, FIELD),
        missing_masks_are_zeros=missing_masks_are_zeros(schema),
        is_named=np.zeros(schema.lanes, np.uint8),
    )


def _forms_of_scalars(pending: PendingWrites, name: str) -> list[Tree]:
    """Each agent's in one array, the team's, and a dict by agent."""
    rows = getattr(pending.arrays, name)
    by_agent = {agent: Place(rows[:, number]) for agent, number in pending.schema.numbers.items()}
    return [Place(rows, agent_axis=True), Place(rows, for_all=True), by_agent]


def _forms_of_field(pending: PendingWrites, kind: str) -> list[Tree]:
    """Arrays with an agent axis, for one group or in a list by group, and a dict by agent."""
    schema = pending.schema
    specs = schema.specs[kind]
    if not all(specs):
        return []
    forms = []
    by_group = [form_of_group(pending, kind, group, agent_axis=True) for group in schema.groups]
    if all(form is not None for form in by_group):
        forms.append(by_group if len(by_group) > 1 else by_group[0])
    space = specs[0].space
    if not (isinstance(space, spaces.Dict) and space.keys() & schema.numbers.keys()):  # That would take judgement.
        forms.append({agent: forms_of_agent(pending, kind, number)[0] for agent, number in schema.numbers.items()})
    return forms


@helper
def _stage_lanes(path: BatchPath, lanes: int) -> tuple[int, int]:
    """Returns how many they are or 0, and how many rows an array may have instead."""
    chosen = path.pending.lane
    if lanes == path.table.known.none:
        for lane in range(len(chosen)):
            chosen[lane] = lane
        return len(chosen), NO_ROWS
    code, data, ndim, shape = numbers_of(path.table.known, lanes)
    size = load_i64(shape) if ndim == 1 else 0
    writes = 0
    if code == _BOOL and size == len(chosen):
        for lane in range(size):
            chosen[writes] = lane
            writes += load_u8(data + lane) != 0
        return writes, size
    if (code != _INT64 and code != _INT32) or size > len(chosen):
        return 0, NO_ROWS
    for write in range(size):
        lane = int(load_number(data + write * size_of_number(code), code))
        if not 0 <= lane < len(chosen) or path.is_named[lane]:
            break
        path.is_named[lane] = True
        chosen[write] = lane
        writes += 1
    for write in range(writes):
        path.is_named[chosen[write]] = False
    return writes if writes == size else 0, NO_ROWS


@helper
def _stage_unseen_deaths(path: BatchPath, writes: int) -> bool:
    """Give zeros to the living agents that terminate without being present."""
    pending = path.pending
    for write in range(writes):
        for agent in range(len(path.seen)):
            is_unseen = pending.terminated[write, agent] and not pending.given[write, agent]
            if is_unseen and path.cursors[pending.lane[write], agent].alive:
                if not path.missing_masks_are_zeros:
                    return False
                clear_field(path.table, path.seen[agent, 0], write)
                clear_field(path.table, path.seen[agent, 1], write)
                pending.given[write, agent] = True
    return True


@kernel
def stage_arrays(
    path: BatchPath,
    operation: int,
    lanes: Object,
    present: Object,
    observations: Object,
    masks: Object,
    state: Object,
    actions: Object,
    rewards: Object,
    terminations: Object,
    truncations: Object,
    extras: Object,
) -> int:
    """Fill a pending write for each of the lanes. Returns how many they are, or 0 if it declines."""
    table = path.table
    pending = path.pending
    if not table.is_usable:
        return 0
    writes, all_rows = _stage_lanes(path, address_of(lanes))
    is_step = operation <= CHAIN
    values = (present, observations, masks, state, actions, rewards, terminations, truncations, extras)
    for number in range(0 if not writes else len(values) if is_step else _ACTION):
        value = address_of(values[number])
        is_missing = value == table.known.none
        if number == _EXTRAS and is_dict(table.known, value) and size_of(value) == 0:
            is_missing = True
        if is_missing and number == _PRESENT:
            for write in range(writes):
                memset(address_of(pending.given) + write * pending.nbytes, 1, len(path.seen))
        elif is_missing and not path.is_stored[number]:
            continue
        elif is_missing and number == _MASK and path.missing_masks_are_zeros:
            for write in range(writes):
                for agent in range(len(path.seen)):
                    clear_field(table, path.seen[agent, 1], write)
        elif put_field(table, path.fields[number], value, signed(0), writes, all_rows) == DECLINED:
            return 0
    for write in range(writes):
        pending.operation[write] = operation
    has_absent = is_step and address_of(present) != table.known.none and not path.turn_based
    return 0 if has_absent and not _stage_unseen_deaths(path, writes) else writes
