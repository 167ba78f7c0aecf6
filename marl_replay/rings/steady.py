"""Appending rows to a *steady* lane: a parallel one that takes a step in which no life begins or ends.

The rows are those that `commit.py` would write. With so much less to decide, they take a quarter less time.
"""

from marl_replay.kernels import clear, copy, fence, helper, memcpy, memset, prefetch, unsigned
from marl_replay.rings.pending import CHAIN, PendingArrays
from marl_replay.rings.rows import RingArrays, header_at, position_of, prefetch_next_row, writable_header_at
from marl_replay.schema import ACTED_BEFORE, HEADER, MAX_AGE, OBSERVED, SHARED, WITH_OBSERVATION, WITH_STEP

_HEADER_NBYTES = HEADER.itemsize


@helper
def is_steady(rings: RingArrays, pending: PendingArrays, write: int) -> bool:
    cursors = rings.cursors[unsigned(pending.lane[write])]
    changes = rings.turn_based | (pending.operation[write] > CHAIN)
    for agent in range(len(cursors)):
        given = pending.given[write, agent]
        ends = pending.terminated[write, agent] | pending.truncated[write, agent]
        changes |= (given != (cursors[agent].alive != 0)) | (given & ends)
    return not changes


@helper
def _withdraw_oldest_rows(rings: RingArrays, lane: int, position: int) -> None:
    cursors = rings.cursors[lane]
    tail = cursors[0].tail + 1
    origin = tail if tail - cursors[0].origin == rings.ring_size else cursors[0].origin
    has_lost_step = False
    for agent in range(len(cursors)):
        headers = rings.columns[agent, 0]
        if header_at(headers.address + position * headers.stride).is_step:
            has_lost_step = True
            rings.after_lost_step[lane, agent] = tail
        fence()
        cursors[agent].tail = tail
        cursors[agent].origin = origin
    cursors[0].steps_held -= has_lost_step
    fence()


@helper
def _copy_value(target: int, source: int, nbytes: int) -> None:
    """`copy`, without the call for longer values too."""
    if 96 < nbytes <= 192:
        memcpy(target, source, 96)
        memcpy(target + nbytes - 96, source + nbytes - 96, 96)
    else:
        copy(target, source, nbytes)


@helper
def append_steady_rows(rings: RingArrays, pending: PendingArrays, write: int) -> None:
    lane = unsigned(pending.lane[write])
    cursors = rings.cursors[lane]
    first = cursors[0]
    head = first.head
    new = position_of(first, rings.ring_size, head)
    newest = position_of(first, rings.ring_size, head - 1)
    if head - first.tail == rings.ring_size:
        _withdraw_oldest_rows(rings, lane, new)

    values = pending.address + write * pending.nbytes
    for number in range(1, rings.columns.shape[1]):
        for agent in range(len(cursors)):
            column = rings.columns[agent, number]
            role = column.role
            nbytes = column.nbytes
            source = values + column.pending_offset
            target = column.address + new * column.stride
            if role == WITH_OBSERVATION and cursors[agent].alive:
                prefetch(target + rings.ring_size * column.stride)  # The next lane usually writes there.
                _copy_value(target, source, nbytes)
            elif role == WITH_STEP and cursors[agent].alive:
                copy(column.address + newest * column.stride, source, nbytes)
                clear(target, nbytes)
            elif role == SHARED:
                copy(target, source, nbytes if agent == 0 else 0)
            elif header_at(rings.columns[agent, 0].address + new * rings.columns[agent, 0].stride).status & OBSERVED:
                clear(target, nbytes)

    for agent in range(len(cursors)):
        cursor = cursors[agent]
        headers = rings.columns[agent, 0]
        address = headers.address + new * headers.stride
        step = writable_header_at(headers.address + newest * headers.stride)
        header = writable_header_at(address)
        memset(address, 0, _HEADER_NBYTES)
        if cursor.alive:
            step.reward = pending.reward[write, agent]
            step.is_step = True
            header.age = min(step.age + 1, MAX_AGE)
            header.status = OBSERVED + ACTED_BEFORE
            cursor.acted = True
        else:
            header.status = (cursor.acted != 0) * ACTED_BEFORE
        cursor.head = head + 1
        prefetch_next_row(address)
    first.steps_held += 1
    first.steps_ever += 1
