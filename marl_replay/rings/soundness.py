"""Whether rows from a file could have been written by commits. Kernels follow them without further checks."""

from typing import NamedTuple

import numpy as np

from marl_replay.kernels import (
    Bytes,
    Record,
    address_of,
    helper,
    long_kernel,
    memset,
    prefetch,
    record_reader,
    unsigned,
)
from marl_replay.rings.rows import RingArrays, header_address, position_of
from marl_replay.rings.view import RingView
from marl_replay.schema import ACTED_BEFORE, EPISODE_NUMBER, HEADER, MAX_AGE, OBSERVED

# A header with its bools as the bytes that they are.
_raw_header_at = record_reader(
    np.dtype([(name, "u1" if HEADER[name] == np.bool_ else HEADER[name]) for name in HEADER.names or ()]), writes=False
)
# The same, with its four bytes of status and flags as one number.
_WORDS = np.dtype([("age", "<i4"), ("flags", "<u4"), ("reward", "<f4")])
_header_words_at = record_reader(_WORDS, writes=False)
_MIDDLE_STEP = int(np.array((0, OBSERVED + ACTED_BEFORE, True, False, False, 0), HEADER).view(_WORDS)["flags"])
_episode_at = record_reader(np.dtype([("number", "<i4")]), writes=False)

# What the agents of a parallel lane have in one row.
_SOME_STEP = 1
_SOME_GOES_ON = 2  # An agent has an earlier step in this episode.
_SOME_STARTS_ANEW = 4  # An agent's earlier steps are in the episode before.

_SOUND = -1


class Damage(NamedTuple):
    lane: int
    agent: int


def find_damage(rings: RingView) -> Damage | None:
    """The first ring whose rows contradict each other or their cursor. The cursors must be possible ones."""
    marks = np.empty(int(rings.rows_held.max()), np.uint8)
    ring = _first_damaged_ring.run(rings.arrays, marks)
    return None if ring == _SOUND else Damage(*divmod(ring, len(rings.schema.agents)))


@helper
def _is_possible(header: Record, is_cleared: bool) -> bool:
    """A cleared step keeps its flags and its reward."""
    flags = header.terminated + header.truncated
    if not header.status & OBSERVED and (header.age or header.is_step or flags or header.reward):
        return False
    if header.age and not header.status & ACTED_BEFORE:
        return False
    return (
        (header.status <= OBSERVED + ACTED_BEFORE)
        & (header.is_step <= 1 - is_cleared)
        & (flags <= (1 if is_cleared else header.is_step))
        & (0 <= header.age <= MAX_AGE)
    )


@helper
def _can_follow(before: Record, before_is_cleared: bool, header: Record, goes_on: bool) -> bool:
    """`goes_on` says that the second row is a step, or is about to be one."""
    may_be_step = before.is_step or before_is_cleared
    has_ended = before.terminated or before.truncated
    if header.status & ACTED_BEFORE and not (may_be_step or before.status & ACTED_BEFORE):
        return False
    if header.age:
        is_next = may_be_step and before.status & OBSERVED and header.age == min(before.age + 1, MAX_AGE)
        return bool(is_next) and (before_is_cleared or goes_on != bool(has_ended))
    # A step leads into another life only where that life's first observation stands in for the final one.
    return not before.is_step or bool(has_ended and header.status == OBSERVED)


@helper
def _count_middle_steps(address: int, stride: int, most: int, marks: Bytes) -> int:
    """How many of the headers after this one go on with its life, as steps without a flag. They are marked."""
    age = _header_words_at(address).age
    for i in range(min(most, MAX_AGE - age)):
        address += stride
        prefetch(address + 32 * stride)
        words = _header_words_at(address)
        if words.flags != _MIDDLE_STEP or words.age != age + i + 1:
            return i
        marks[unsigned(i)] |= _SOME_STEP + _SOME_GOES_ON
    return min(most, MAX_AGE - age)


@helper
def _check_ring(rings: RingArrays, lane: int, agent: int, marks: Bytes) -> int:
    """Returns the ring's steps, or -1 if it is damaged."""
    cursor = rings.cursors[lane, agent]
    headers = rings.columns[agent, 0]
    held = cursor.head - cursor.tail
    has_unwritten_rows = rings.is_shared and held < rings.ring_size
    if has_unwritten_rows and _raw_header_at(headers.address + (cursor.start + held) * headers.stride).status:
        return -1
    if not held:
        return 0

    steps = 0
    before = _raw_header_at(header_address(rings, lane, agent, cursor.tail))
    count = cursor.tail
    while count < cursor.head:
        address = header_address(rings, lane, agent, count)
        header = _raw_header_at(address)
        is_newest = count == cursor.head - 1
        is_alive = is_newest and cursor.alive != 0
        if not _is_possible(header, count < cursor.floor) or header.age > count or (is_newest and header.is_step):
            return -1
        has_acted = header.status & ACTED_BEFORE != 0
        if is_alive and (not header.status & OBSERVED or has_acted != (cursor.acted != 0)):
            return -1
        mark = header.is_step * _SOME_STEP + has_acted * _SOME_GOES_ON
        if count > cursor.tail:
            if not _can_follow(before, count <= cursor.floor, header, is_alive or header.is_step != 0):
                return -1
            mark += _SOME_STARTS_ANEW * (not has_acted and (before.is_step or before.status & ACTED_BEFORE) != 0)
        marks[count - cursor.tail] |= mark
        steps += header.is_step
        count += 1

        # Most rows are steps in the middle of a life. After one that is sound, there is little to check in those.
        if header.is_step and not (header.terminated or header.truncated):
            rows_to_edge = cursor.start + rings.ring_size - position_of(cursor, rings.ring_size, count - 1) - 1
            most = min(cursor.head - 1 - count, rows_to_edge)
            middle = _count_middle_steps(address, headers.stride, most, marks[count - cursor.tail :])
            address += middle * headers.stride
            steps += middle
            count += middle
        before = _raw_header_at(address)
    return steps


@helper
def _has_sound_episodes(rings: RingArrays, lane: int, agent: int) -> bool:
    """In turn-based play, each row has the number of its episode."""
    cursor = rings.cursors[lane, agent]
    newest = rings.cursors[lane, 0].episodes
    for column in rings.columns[agent]:
        if column.role != EPISODE_NUMBER:
            continue
        last = 0
        had_acted = False
        for count in range(cursor.tail, cursor.head):
            number = _episode_at(column.address + position_of(cursor, rings.ring_size, count) * column.stride).number
            header = _raw_header_at(header_address(rings, lane, agent, count))
            has_acted = header.status & ACTED_BEFORE != 0
            if not max(last, 1) <= number <= newest:
                return False
            if count > cursor.tail and (has_acted if number > last else had_acted and not has_acted):
                return False
            last = number
            had_acted = has_acted or header.is_step != 0
        if cursor.alive and last != newest:
            return False
    return True


@long_kernel
def _first_damaged_ring(rings: RingArrays, marks: Bytes) -> int:
    """As `lane * agents + agent`, or `_SOUND`. `marks` has room for any ring's rows."""
    lanes, agents = rings.cursors.shape
    for lane in range(lanes):
        first = rings.cursors[lane, 0]
        memset(address_of(marks), 0, first.head - first.tail)
        steps = 0
        for agent in range(agents):
            own = _check_ring(rings, lane, agent, marks)
            if own < 0 or not _has_sound_episodes(rings, lane, agent):
                return lane * agents + agent
            steps += own
        if not rings.turn_based:
            steps = 0
            for mark in marks[: first.head - first.tail]:
                steps += mark & _SOME_STEP
                if mark & _SOME_GOES_ON and mark & _SOME_STARTS_ANEW:
                    return lane * agents
        if steps != first.steps_held:
            return lane * agents
    return _SOUND
