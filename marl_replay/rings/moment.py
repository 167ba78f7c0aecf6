"""The kernel that copies a store's rows as of one moment, while writers go on. See docs/protocol.md."""

from typing import Annotated

import numpy as np

from marl_replay.kernels import (
    NO,
    YES,
    ArrayOf,
    Bound,
    Integers,
    fence,
    helper,
    long_kernel,
    memcpy,
    memset,
    record_reader,
)
from marl_replay.rings.noting import BLOCKED, CHANGED, NOT_NOTED, UNDER_WAY, Notes, note_lane
from marl_replay.rings.rows import ByRing, RingArrays, header_address, position_of, present_tail
from marl_replay.schema import HEADER, WITH_STEP

# Why there is no copy. `BLOCKED` is another reason.
REWRITTEN = 8
TOO_SMALL = 16

REGION = np.dtype(
    [
        ("agent", np.int64),  # Whose cursors say where the rows are.
        ("source", np.int64),  # The address of the first row of one member of a table.
        ("target", np.int64),
        ("stride", np.int64),
    ],
    align=True,
)

_PASSES = 1000
_writable_header_at = record_reader(HEADER, writes=True)


class Target(Bound):
    """Each ring's rows go end to end, oldest first."""

    regions: Annotated[np.ndarray, ArrayOf(REGION)]
    rows_per_ring: int
    rows_per_slice: int
    first: ByRing  # The count of each ring's first row.
    done: ByRing  # The count up to which it is copied.
    version: Integers  # [1]: that of the notes, for as long as their cursors are the copy's.


@helper
def _copy_between(rings: RingArrays, notes: Notes, target: Target, lane: int, is_newest: bool) -> None:
    """Copy the two newest rows of a lane's rings, or their next slice."""
    for region in target.regions:
        cursor = notes.cursors[lane, region.agent]
        first = target.first[lane, region.agent]
        older = max(cursor.head - 2, first)
        count = older if is_newest else target.done[lane, region.agent]
        stop = cursor.head if is_newest else min(count + target.rows_per_slice, older)
        while count < stop:
            position = position_of(cursor, rings.ring_size, count)
            size = min(stop - count, cursor.start + rings.ring_size - position)
            row = lane * target.rows_per_ring + count - first
            memcpy(region.target + row * region.stride, region.source + position * region.stride, size * region.stride)
            count += size
    fence()


@helper
def _copy_newest_rows(rings: RingArrays, notes: Notes, target: Target, lane: int) -> int:
    """Returns 0, or `TOO_SMALL`, or `CHANGED` if a writer has got there first."""
    for agent in range(notes.first_agent, notes.end_agent):
        cursor = notes.cursors[lane, agent]
        if cursor.head - cursor.tail > target.rows_per_ring:
            return TOO_SMALL
        target.first[lane, agent] = cursor.tail
        target.done[lane, agent] = cursor.tail
    _copy_between(rings, notes, target, lane, YES)
    are_whole = rings.lanes[lane].amends == notes.lanes[lane].amends
    for agent in range(notes.first_agent, notes.end_agent):
        cursor = notes.cursors[lane, agent]
        are_whole &= present_tail(rings, lane, agent) <= max(cursor.head - 2, cursor.tail)
    if are_whole:
        return 0
    notes.lanes[lane].sequence = NOT_NOTED
    return CHANGED


@helper
def _are_whole_calls(rings: RingArrays, notes: Notes) -> bool:
    """Whether each call that is under way is so in all its lanes. The journals then show the moment before it."""
    under_way = 0
    most_writes = 0
    for lane in range(len(notes.cursors)):
        if notes.lanes[lane].sequence & 1:
            under_way += 1
            most_writes = max(most_writes, rings.lanes[lane].writes)
    return under_way >= most_writes


@helper
def _find_moment(rings: RingArrays, notes: Notes, target: Target) -> int:
    """Note all lanes, and copy their newest rows. Returns why it cannot, or 0."""
    lanes = len(notes.cursors)
    for _ in range(_PASSES):
        found = 0
        for lane in range(lanes):
            found |= note_lane(rings, notes, lane)
        if found == UNDER_WAY and _are_whole_calls(rings, notes):
            found = 0
        for lane in range(0 if found else lanes):
            found |= _copy_newest_rows(rings, notes, target, lane)
        if not found or found & (BLOCKED | TOO_SMALL):
            return found & (BLOCKED | TOO_SMALL)

    for lane in range(lanes):  # The writers leave no quiet instant, so each lane gets a moment of its own.
        found = CHANGED
        while found == CHANGED:
            found = note_lane(rings, notes, lane) & BLOCKED or _copy_newest_rows(rings, notes, target, lane)
        if found:
            return found
    return 0


@helper
def _copy_slice(rings: RingArrays, notes: Notes, target: Target, lane: int) -> bool:
    """Returns whether the lane has more."""
    _copy_between(rings, notes, target, lane, NO)
    first_tail = rings.cursors[lane, 0].tail
    has_more = False
    for agent in range(notes.first_agent, notes.end_agent):
        cursor = notes.cursors[lane, agent]
        done = target.done[lane, agent]
        tail = rings.cursors[lane, agent].tail if rings.turn_based else first_tail
        if done < min(tail, cursor.head - 2):
            cursor.tail = min(tail, cursor.head - 2)
        target.done[lane, agent] = max(done + target.rows_per_slice, tail)
        has_more |= target.done[lane, agent] < cursor.head - 2
    return has_more


@helper
def _undo_later_writes(copied: RingArrays, lane: int, agent: int, was_cleared: bool) -> None:
    cursor = copied.cursors[lane, agent]
    newest = cursor.head - 1
    if newest < cursor.tail:
        return
    header = _writable_header_at(header_address(copied, lane, agent, newest))
    header.is_step = False
    header.terminated = False
    header.truncated = False
    header.reward = 0
    for column in copied.columns[agent]:
        if column.role == WITH_STEP:
            memset(column.address + position_of(cursor, copied.ring_size, newest) * column.stride, 0, column.nbytes)
    if cursor.alive and header.age and newest > cursor.tail:
        _writable_header_at(header_address(copied, lane, agent, newest - 1)).truncated = False
    for count in range(max(cursor.tail, cursor.floor), newest if was_cleared else 0):
        header = _writable_header_at(header_address(copied, lane, agent, count))
        goes_on = _writable_header_at(header_address(copied, lane, agent, count + 1)).age > 0
        header.is_step = goes_on or header.terminated or header.truncated


@long_kernel
def copy_moment(rings: RingArrays, notes: Notes, target: Target, copied: RingArrays) -> int:
    """Returns why it cannot, or 0. The notes then have the copy's cursors, which `copied` has too."""
    fault = _find_moment(rings, notes, target)
    if fault:
        return fault

    lanes = len(notes.cursors)
    has_more = True
    while has_more:
        has_more = False
        for lane in range(lanes):
            has_more |= _copy_slice(rings, notes, target, lane)

    for lane in range(lanes):
        for agent in range(notes.first_agent, notes.end_agent):
            cursor = notes.cursors[lane, agent]
            cursor.start = lane * target.rows_per_ring + cursor.tail - target.first[lane, agent]
            cursor.origin = cursor.tail
            _undo_later_writes(copied, lane, agent, rings.cursors[lane, agent].floor != cursor.floor)
        fence()
        fault |= REWRITTEN * (rings.lanes[lane].rewrites != notes.lanes[lane].rewrites)
        notes.lanes[lane].sequence = NOT_NOTED
    notes.version[0] += 1
    target.version[0] = notes.version[0]
    return fault
