"""The kernels that store whole transitions, each of which brings its observation as well as its next one.

A transition *goes on* from its lane if the same agents are alive there, and see what the lane's newest rows hold. Then
it is one `ADD`. Otherwise a `BEGIN` comes first, which truncates what was open.
"""

from typing import Annotated

import numpy as np

from marl_replay.kernels import (
    NO,
    YES,
    ArrayOf,
    Bound,
    Integers,
    Object,
    Record,
    copy,
    helper,
    kernel,
    load_f32,
    load_i64,
    load_u8,
    signed,
)
from marl_replay.rings.commit import commit, explain, find_fault
from marl_replay.rings.owners import ALL_TAKEN, KEPT, give_back, take
from marl_replay.rings.pending import ADD, BEGIN, PendingArrays, PendingWrites
from marl_replay.rings.rings import Rings
from marl_replay.rings.rows import CURSOR, RingArrays, position_of, rows_between
from marl_replay.rings.writer import ThreadWriter
from marl_replay.schema import SHARED, WITH_OBSERVATION, WITH_STEP

PLACE = np.dtype(
    [
        ("array", np.int64),  # Its number among the call's arrays.
        ("offset", np.int64),  # Of the first transition's value in it.
        ("stride", np.int64),
    ],
    align=True,
)

AGENT_PLACES = np.dtype([(name, PLACE) for name in ("reward", "terminated", "truncated", "acts", "joins")], align=True)

COLUMN_PLACES = np.dtype(
    [
        ("role", np.int64),  # 0 for a column that is passed over.
        ("pending_offset", np.int64),
        ("nbytes", np.int64),
        ("is_apart", np.int64),  # The rows do not hold the value: it is compressed, or on a device.
        ("now", PLACE),
        ("next", PLACE),  # Of an observation or a state.
    ],
    align=True,
)


class Transitions(Bound):
    """Where the values of one call's transitions are."""

    addresses: Integers  # Of each array. They change with each call.
    agents: Annotated[np.ndarray, ArrayOf(AGENT_PLACES)]
    columns: Annotated[np.ndarray, ArrayOf(COLUMN_PLACES, 2)]  # Shaped like `RingArrays.columns`.
    cursors: Annotated[np.ndarray, ArrayOf(CURSOR)]  # Room for a lane's, to check a step before its lane is ready.
    lanes: Integers  # All of the store's, in order.


def write_transitions(
    rings: Rings, writer: ThreadWriter, given: Transitions, arrays: list[np.ndarray], count: int, first_lane: int
) -> None:
    """Store all transitions, or raise and store none.

    They are cut into one run for each lane, from `first_lane` on. The first runs take the remainder.
    """
    by_kernel = writer.needs_only_kernel and not rings.backend.refusal
    while (fault := _write.run(rings.arrays, writer.staged, given, arrays, count, first_lane, by_kernel)) < 0:
        rings.wait_for(~fault)
    if fault:
        raise explain(writer.pending, fault)
    if by_kernel:
        return
    with rings.keeping(given.lanes):
        for run, numbers in enumerate(np.array_split(np.arange(count), rings.schema.lanes)):
            for number in numbers.tolist():
                _write_through_python(rings, writer, given, arrays, number, (first_lane + run) % rings.schema.lanes)


def _write_through_python(
    rings: Rings, writer: ThreadWriter, given: Transitions, arrays: list[np.ndarray], number: int, lane: int
) -> None:
    pending = writer.pending.arrays
    goes_on = _stage_one.run(rings.arrays, pending, given, arrays, number, lane, BEGIN)
    if not pending.given[0].any():
        return
    if not (goes_on and _holds_pending_values(rings, writer.pending, lane)):
        rings.commit(writer)
    _stage_one.run(rings.arrays, pending, given, arrays, number, lane, ADD)
    rings.commit(writer)


def _holds_pending_values(rings: Rings, pending: PendingWrites, lane: int) -> bool:
    """Of the values that are kept apart: whether the first pending write has those of the lane's newest rows."""
    for agent in np.flatnonzero(pending.arrays.given[0]).tolist():
        head = int(rings.cursors["head"][lane, agent])
        for column in rings.schema.columns[agent]:
            if column.role != WITH_STEP and (column.table.compressed or column.on_device):
                held = rings.read_column(column, rows_between(agent, lane, head - 1, head))
                if held.tobytes() != pending.values(column)[0, column.table.member(agent)].tobytes():
                    return False
    return True


_commit = helper(commit.function)


@helper
def _address(given: Transitions, place: Record, number: int) -> int:
    return given.addresses[place.array] + place.offset + number * place.stride


@helper
def _flag(given: Transitions, place: Record, number: int) -> bool:
    return load_u8(_address(given, place, number)) != 0


@helper
def _are_equal(first: int, second: int, nbytes: int) -> bool:
    differences = 0
    for word in range(nbytes // 8):
        differences |= load_i64(first + 8 * word) ^ load_i64(second + 8 * word)
    for byte in range(nbytes - nbytes % 8, nbytes):
        differences |= signed(load_u8(first + byte) ^ load_u8(second + byte))
    return differences == 0


@helper
def _goes_on(rings: RingArrays, given: Transitions, number: int, lane: int) -> bool:
    """It cannot compare the values that are kept apart."""
    for agent in range(len(given.agents)):
        cursor = rings.cursors[lane, agent]
        acts = _flag(given, given.agents[agent].acts, number)
        if acts != (cursor.alive != 0) or cursor.head == 0:
            return False
        newest = position_of(cursor, rings.ring_size, cursor.head - 1)
        for i in range(given.columns.shape[1]):
            column = given.columns[agent, i]
            if not column.is_apart and (column.role == SHARED or (column.role == WITH_OBSERVATION and acts)):
                held = rings.columns[agent, i].address + newest * rings.columns[agent, i].stride
                if not _are_equal(held, _address(given, column.now, number), column.nbytes):
                    return False
    return True


@helper
def _stage(pending: PendingArrays, given: Transitions, number: int, lane: int, operation: int, is_whole: bool) -> None:
    """Fill the first pending write. Unless it `is_whole`, it gets no observations."""
    pending.operation[0] = operation
    pending.lane[0] = lane
    for agent in range(len(given.agents)):
        places = given.agents[agent]
        joins = operation == ADD and _flag(given, places.joins, number)
        pending.given[0, agent] = _flag(given, places.acts, number) or joins
        pending.reward[0, agent] = load_f32(_address(given, places.reward, number))
        pending.terminated[0, agent] = _flag(given, places.terminated, number)
        pending.truncated[0, agent] = _flag(given, places.truncated, number)
        for i in range(given.columns.shape[1]):
            column = given.columns[agent, i]
            if column.role == WITH_STEP or (column.role and is_whole):
                is_next = operation == ADD and column.role != WITH_STEP
                source = _address(given, column.next, number) if is_next else _address(given, column.now, number)
                copy(pending.address + column.pending_offset, source, column.nbytes)


@helper
def _has_step(given: Transitions, number: int) -> bool:
    """It also marks those who act as alive in `given.cursors`."""
    has_step = False
    for agent in range(len(given.agents)):
        acts = _flag(given, given.agents[agent].acts, number)
        given.cursors[agent].alive = acts
        has_step |= acts
    return has_step


@kernel
def _write(
    rings: RingArrays,
    pending: PendingArrays,
    given: Transitions,
    arrays: Object,
    count: int,
    first_lane: int,
    commits: bool,
) -> int:
    """Returns what the first refusing commit would, or 0. `arrays` own the addresses."""
    for number in range(count):
        if _has_step(given, number):
            _stage(pending, given, number, signed(0), signed(ADD), NO)
            fault = find_fault(given.cursors, pending, signed(0), NO)
            if fault:
                return fault
    if not commits:
        return 0
    busy = take(rings, given.lanes, pending.token | KEPT)
    if busy != ALL_TAKEN:
        return ~busy
    lanes = len(rings.cursors)
    stop = 0
    for run in range(lanes):
        lane = (first_lane + run) % lanes
        start = stop
        stop += count // lanes + (run < count % lanes)
        for number in range(start, stop):
            if not _has_step(given, number):
                continue
            goes_on = _goes_on(rings, given, number, lane)
            for operation in (BEGIN, ADD):  # As a loop, the commit is compiled into this kernel only once.
                if operation == ADD or not goes_on:
                    _stage(pending, given, number, lane, signed(operation), YES)
                    _commit(rings, pending, signed(1))
    give_back(rings, given.lanes, pending.token | KEPT)
    return 0


@kernel
def _stage_one(
    rings: RingArrays,
    pending: PendingArrays,
    given: Transitions,
    arrays: Object,
    number: int,
    lane: int,
    operation: int,
) -> bool:
    """Returns whether the transition goes on from its lane."""
    _stage(pending, given, number, lane, operation, YES)
    return _goes_on(rings, given, number, lane)
