"""The kernel that changes a store. One call checks some pending writes, and then applies all of them or none.

Readers may be reading meanwhile, and the process may be killed. docs/protocol.md says what each fence is for.
"""

import numpy as np

from marl_replay.kernels import (
    Strided,
    address_of,
    clear,
    copy,
    fence,
    helper,
    kernel,
    load_number,
    memcpy,
    memset,
    part_of_kernel,
    store_i32,
    unsigned,
)
from marl_replay.rings.owners import ALL_TAKEN, give_back, take
from marl_replay.rings.pending import AMEND, BEGIN, CHAIN, CLEAR, END, RESUME, PendingArrays, PendingWrites, no_episode
from marl_replay.rings.rows import CURSOR, RingArrays, prefetch_next_row, writable_header_at
from marl_replay.rings.steady import append_steady_rows, is_steady
from marl_replay.schema import (
    ACTED_BEFORE,
    EPISODE_NUMBER,
    HEADER,
    MAX_AGE,
    OBSERVED,
    SHARED,
    WITH_OBSERVATION,
    WITH_STEP,
    check_action,
    refusal,
)

# What `commit` refuses. It returns `(write * agents + agent) * _FAULTS + fault`, or 0. If a lane is another
# thread's just now, it returns `~lane`, which is negative.
_NO_EPISODE = 1
_NO_OBSERVATION = 2
_BAD_REWARD = 3
_BAD_ACTION = 4
_FAULTS = 8

_CURSOR_NBYTES = CURSOR.itemsize
_HEADER_NBYTES = HEADER.itemsize


def explain(pending: PendingWrites, code: int) -> ValueError:
    """The error for what `commit` has refused."""
    schema = pending.schema
    place, fault = divmod(code, _FAULTS)
    write, number = divmod(place, len(schema.agents))
    agent = schema.agents[number]
    if fault == _NO_EPISODE:
        return no_episode(pending.arrays.lane[write])
    if fault == _NO_OBSERVATION:
        return refusal(f"observation of {agent!r} is missing, though the agent is alive")
    if fault == _BAD_REWARD:
        return refusal(f"reward of {agent!r} is {pending.arrays.reward[write, number]}, not a finite float32")
    try:
        arrays = [target[write, ...] for target in pending.targets["action"][number]]
        check_action(schema.specs["action"][number], arrays, agent)
    except ValueError as error:
        return error
    return refusal(f"action of {agent!r} is outside its space")


@helper
def find_fault(cursors: np.ndarray, pending: PendingArrays, write: int, turn_based: bool) -> int:
    """`agent * _FAULTS + fault` for the first thing wrong with a step, or 0. `cursors` are the lane's."""
    values = pending.address + write * pending.nbytes
    limits = pending.limits
    fault = _NO_EPISODE
    for agent in range(len(cursors)):
        if not cursors[agent].alive:
            continue
        fault = 0
        if not pending.given[write, agent]:
            if turn_based:
                continue
            return agent * _FAULTS + _NO_OBSERVATION
        if not abs(np.float32(pending.reward[write, agent])) < np.inf:
            return agent * _FAULTS + _BAD_REWARD
        for element in range(limits.shape[1]):
            limit = limits[agent, element]
            if limit.code and not limit.low <= load_number(values + limit.offset, limit.code) <= limit.high:
                return agent * _FAULTS + _BAD_ACTION
    return fault


@helper
def _append_rows(rings: RingArrays, cursors: np.ndarray, pending: PendingArrays, write: int, turn_based: bool) -> None:
    """Complete each agent's newest row as a step, if it acted, and give it a new row. `cursors` are the lane's.

    `device_writes.py` must follow any change to which rows get values.
    """
    columns = rings.columns
    ring_size = rings.ring_size
    values = pending.address + write * pending.nbytes
    operation = pending.operation[write]
    stepping = operation <= CHAIN
    lane = cursors[0]
    lane.episodes += operation == BEGIN
    after_lost_step = rings.after_lost_step[unsigned(pending.lane[write])]
    steps_added = 0
    steps_lost = 0
    for agent in range(len(cursors)):
        cursor = cursors[agent]
        headers = columns[agent, 0].address
        stride = columns[agent, 0].stride
        head = cursor.head
        start = cursor.start
        place = head - cursor.origin
        new = start + (place - ring_size if place >= ring_size else place)
        newest = (new if new > start else new + ring_size) - 1

        given = operation != END and pending.given[write, agent]
        terminated = stepping and pending.terminated[write, agent]
        ended = terminated or (stepping and pending.truncated[write, agent])
        alive = cursor.alive != 0
        acts = alive and stepping and given
        has_acted = cursor.acted != 0 and operation != BEGIN
        age = 0 if given and not ended else -1  # Of the new row. With -1 it stays empty.

        header = writable_header_at(headers + newest * stride)
        if acts:
            header.reward = pending.reward[write, agent]
            header.is_step = True
            header.terminated = terminated
            header.truncated = ended and not terminated
            has_acted = not (ended and operation == CHAIN)
            alive = not ended
            age = min(header.age + 1, MAX_AGE) if has_acted else 0
            steps_added += 1
        elif alive and not stepping and not (operation == END and pending.given[write, agent]):
            if header.age > 0:
                before = newest - 1 if newest > start else newest + ring_size - 1
                writable_header_at(headers + before * stride).truncated = True
            alive = False
        cursor.alive = alive or age == 0
        cursor.acted = has_acted
        if operation == END or (age < 0 and turn_based):
            continue

        address = headers + new * stride
        header = writable_header_at(address)
        if head - cursor.tail == ring_size:  # Withdraw the oldest row before overwriting it.
            if header.is_step:
                steps_lost += 1
                after_lost_step[agent] = cursor.tail + 1
            fence()
            cursor.tail += 1
            cursor.origin += ring_size * (cursor.tail - cursor.origin == ring_size)
            fence()
        has_old_values = header.status & OBSERVED
        for number in range(1, columns.shape[1]):
            column = columns[agent, number]
            role = column.role
            nbytes = column.nbytes
            source = values + column.pending_offset
            target = column.address + new * column.stride
            if role == WITH_STEP and acts:
                copy(target + (newest - new) * column.stride, source, nbytes)
            if (role == WITH_OBSERVATION and age >= 0) or (role == SHARED and agent == 0):
                copy(target, source, nbytes)
            elif role == EPISODE_NUMBER:
                store_i32(target, lane.episodes)
            elif has_old_values and role != SHARED:
                clear(target, nbytes)
        memset(address, 0, _HEADER_NBYTES)
        header.age = max(age, 0)
        header.status = (age >= 0) * OBSERVED + has_acted * ACTED_BEFORE
        cursor.head = head + 1
        prefetch_next_row(address)
    lane.steps_held += steps_added - steps_lost if turn_based else min(steps_added, 1) - min(steps_lost, 1)
    lane.steps_ever += steps_added if turn_based else min(steps_added, 1)


@helper
def advance_sequences(rings: RingArrays, lanes: Strided) -> None:
    """Tell readers that a change to these lanes begins, or that it has ended."""
    fence()
    for lane in lanes:
        rings.lanes[unsigned(lane)].sequence += 1
    rings.commits[0] += 1
    fence()


@part_of_kernel
def apply(rings: RingArrays, pending: PendingArrays, write: int) -> None:
    """Change a lane's rows and cursors. If that is cut short, it can be run again from the cursors it began with."""
    operation = pending.operation[write]
    cursors = rings.cursors[unsigned(pending.lane[write])]
    if operation <= END or operation == RESUME:
        _append_rows(rings, cursors, pending, write, rings.turn_based)
        return
    # CLEAR and AMEND stand here, because as helpers they add a tenth to the first batch's compile time.
    rings.lanes[unsigned(pending.lane[write])].amends += operation == AMEND
    for agent in range(len(cursors)):
        cursor = cursors[agent]
        newest = cursor.head - 1
        oldest = max(cursor.floor, cursor.tail)
        cursor.floor = max(newest, 0) if operation == CLEAR else cursor.floor
        fence()
        if operation == CLEAR:
            headers = rings.columns[agent, 0]
            for count in range(oldest, newest):
                position = cursor.start + (count - cursor.origin) % rings.ring_size
                writable_header_at(headers.address + position * headers.stride).is_step = False
            cursor.steps_held = 0
        elif pending.given[write, agent]:
            position = cursor.start + (newest - cursor.origin) % rings.ring_size
            for column in rings.columns[agent]:
                if column.role == WITH_OBSERVATION:
                    source = pending.address + write * pending.nbytes + column.pending_offset
                    memcpy(column.address + position * column.stride, source, column.nbytes)


@part_of_kernel
def _open(rings: RingArrays, pending: PendingArrays, writes: int) -> int:
    """Take the lanes, check the writes and announce the change. Returns 0, or what the commit refuses."""
    lanes = pending.lane[:writes]
    busy = take(rings, lanes, pending.token)
    if busy != ALL_TAKEN:
        return ~busy
    agents = rings.cursors.shape[1]
    for write in range(writes):
        lane = unsigned(lanes[write])
        operation = pending.operation[write]
        fault = find_fault(rings.cursors[lane], pending, write, rings.turn_based) if operation <= CHAIN else 0
        if fault:
            give_back(rings, lanes, pending.token)
            return write * agents * _FAULTS + fault
        if rings.is_shared:
            state = rings.lanes[lane]
            state.blocks = (operation == AMEND) | (operation == CLEAR)
            state.writes = writes
            state.slot = lane
            memcpy(address_of(rings.journal[lane]), address_of(rings.cursors[lane]), agents * _CURSOR_NBYTES)
            memcpy(address_of(rings.stage[lane]), pending.address + write * pending.nbytes, pending.nbytes)
    advance_sequences(rings, lanes)
    return 0


@part_of_kernel
def _close(rings: RingArrays, pending: PendingArrays, writes: int) -> None:
    lanes = pending.lane[:writes]
    advance_sequences(rings, lanes)
    give_back(rings, lanes, pending.token)


@kernel
def commit(rings: RingArrays, pending: PendingArrays, writes: int) -> int:
    """Apply the first `writes` pending writes, each to a lane of its own."""
    refused = _open(rings, pending, writes)
    if refused:
        return refused
    for write in range(writes):
        apply(rings, pending, write)
    _close(rings, pending, writes)
    return 0


@kernel
def commit_many(rings: RingArrays, pending: PendingArrays, writes: int) -> int:
    """`commit`, but faster for many lanes. It is a kernel of its own, so that only those who have many compile it."""
    refused = _open(rings, pending, writes)
    if refused:
        return refused
    for write in range(writes):
        if is_steady(rings, pending, write):
            append_steady_rows(rings, pending, write)
        else:
            apply(rings, pending, write)
    _close(rings, pending, writes)
    return 0
