"""The kernels with which a reader notes the cursors, and later finds out what has changed. See docs/protocol.md."""

from typing import Annotated

import numpy as np

from marl_replay.kernels import ArrayOf, Bound, Integers, Strided, address_of, fence, helper, kernel, memcpy, unsigned
from marl_replay.rings.rows import CURSOR, Cursors, LaneStates, RingArrays, present_tail

# What noting finds, as bits.
CHANGED = 1
UNDER_WAY = 2  # A lane was noted from its journal.
BLOCKED = 4  # A lane could not be noted.

NOT_NOTED = -2
NOTHING_LOST = -1
SAFE_RANGE = np.dtype([("start", np.int64), ("stop", np.int64)], align=True)

_FAR = 1 << 62
_TRIES = 2000
_CURSOR_NBYTES = CURSOR.itemsize


class Notes(Bound):
    cursors: Cursors  # Only those with first_agent <= agent < end_agent are noted.
    first_agent: int
    end_agent: int
    lanes: LaneStates  # Their sequences and counters, from the moment of the cursors.
    version: Integers  # [1]: it rises whenever the cursors change.
    safe: Annotated[np.ndarray, ArrayOf(SAFE_RANGE, 2)]  # By ring: the counts that no writer has touched since.


@helper
def note_lane(rings: RingArrays, notes: Notes, lane: int) -> int:
    state = rings.lanes[lane]
    noted = notes.lanes[lane]
    first = notes.first_agent
    for _ in range(_TRIES):
        sequence = state.sequence
        fence()
        is_under_way = sequence & 1 != 0
        if sequence == noted.sequence:
            return UNDER_WAY * is_under_way
        if is_under_way and (state.blocks or not rings.is_shared):
            continue
        noted.sequence = NOT_NOTED
        notes.version[0] += 1
        source = address_of(rings.journal[lane, first:] if is_under_way else rings.cursors[lane, first:])
        memcpy(address_of(notes.cursors[lane, first:]), source, (notes.end_agent - first) * _CURSOR_NBYTES)
        first_tail = rings.cursors[lane, 0].tail
        for agent in range(first, notes.end_agent if is_under_way else 0):
            notes.cursors[lane, agent].tail = rings.cursors[lane, agent].tail if rings.turn_based else first_tail
        noted.amends = state.amends
        noted.rewrites = state.rewrites
        fence()
        if state.sequence == sequence:
            noted.sequence = sequence
            return CHANGED + UNDER_WAY * is_under_way
    return BLOCKED


@kernel
def note(rings: RingArrays, notes: Notes) -> int:
    found = 0
    for lane in range(len(notes.cursors)):
        found |= note_lane(rings, notes, lane)
    return found


@kernel
def order_memory() -> None:
    """A fence for Python: what it has read before is read before what it reads next."""
    fence()


@kernel
def find_losses(rings: RingArrays, notes: Notes) -> int:
    """Fill `notes.safe`. Returns the most rows that a ring has lost, or `NOTHING_LOST` if all noted rows are safe."""
    most = NOTHING_LOST
    fence()
    for lane in range(len(notes.cursors)):
        for agent in range(notes.first_agent, notes.end_agent):
            noted = notes.cursors[lane, agent]
            safe = notes.safe[lane, agent]
            tail = present_tail(rings, lane, agent)
            is_cleared = rings.cursors[lane, agent].floor != noted.floor
            fence()
            is_rewritten = rings.lanes[lane].rewrites != notes.lanes[lane].rewrites
            is_amended = rings.lanes[lane].amends != notes.lanes[lane].amends
            safe.start = _FAR if is_cleared or is_rewritten else tail if tail > noted.tail else -_FAR
            safe.stop = noted.head - 2 if is_amended else _FAR
            if is_amended or safe.start > 0:
                most = max(most, tail - noted.tail, 0)
    return most


@kernel
def are_safe(notes: Notes, agents: Strided, lanes: Strided, counts: Strided, back: int, ahead: int) -> bool:
    """After `find_losses`: whether these rows are, and so many rows `back` and `ahead` of each. A count may be -1."""
    for i in range(len(counts)):
        safe = notes.safe[unsigned(lanes[i]), unsigned(agents[i])]
        if counts[i] >= 0 and not (safe.start <= counts[i] - back and counts[i] + ahead < safe.stop):
            return False
    return True


@kernel
def list_below_head(
    notes: Notes, agents: Strided, lanes: Strided, counts: Strided, distance: int, found: Integers
) -> int:
    """List the positions of the rows that are more than `distance` before their head, and return how many they are."""
    listed = 0
    for i in range(len(counts)):
        found[listed] = i
        listed += notes.cursors[unsigned(lanes[i]), unsigned(agents[i])].head - counts[i] > distance
    return listed
