"""Where rows are, as kernels see them.

A *ring* is the rows of one agent in one lane. A row is named by its *count*, the number of rows written to its
ring before it, so a name is never used twice.

    origin <= tail <= count < head        the row is held, at place (count - origin) % ring_size of its ring
    count == head - 1                     the newest row: an observation, and never yet a step
    count < floor                         `clear()` has made the row undrawable

In a parallel store all rings of a lane move together, so equal counts are the same moment.
"""

from typing import Annotated, TypeAlias

import numpy as np

from marl_replay.kernels import (
    ArrayOf,
    Bound,
    Bytes,
    Integers,
    Record,
    address_of,
    copy,
    helper,
    kernel,
    prefetch,
    record_reader,
    unsigned,
)
from marl_replay.schema import HEADER

CURSOR = np.dtype(
    [
        ("head", np.int64),
        ("tail", np.int64),
        ("floor", np.int64),
        ("origin", np.int64),
        ("start", np.int64),  # Where the ring begins among the agent's rows.
        ("alive", np.int64),
        ("acted", np.int64),  # Whether the agent has acted in this episode.
        # The last three are the lane's. They are kept in the cursor of its first agent.
        ("steps_held", np.int64),
        ("steps_ever", np.int64),
        ("episodes", np.int64),
    ],
    align=True,
)
WORDS_PER_CURSOR = CURSOR.itemsize // 8
"""Files have a cursor as so many int64."""

COLUMN = np.dtype(
    [
        ("address", np.int64),  # Of the value in the agent's first row.
        ("stride", np.int64),
        ("nbytes", np.int64),
        ("role", np.int64),  # 0 for the header, and beyond the agent's last column.
        ("pending_offset", np.int64),  # Where the value is in a pending write.
    ],
    align=True,
)

LANE = np.dtype(
    [
        ("owner", np.int64),  # The token of the thread that may change the lane, or 0.
        ("sequence", np.int64),  # It is odd while a change is under way. The next four describe that change.
        ("blocks", np.int64),  # It rewrites published rows, so readers wait for its end.
        ("writes", np.int64),  # The number of lanes that its call writes, or 0 if it is a `rewrite`.
        ("slot", np.int64),  # Where in the stage its pending write is.
        ("rewritten", np.int64),  # One more than the index of the row that it is rewriting, or 0.
        ("amends", np.int64),  # It counts the changes to the two newest rows of a ring.
        ("rewrites", np.int64),  # It counts the changes to any other published row.
    ],
    align=True,
)
"""One cache line. docs/protocol.md says how writers and readers use it."""

ROW = np.dtype([("agent", np.int64), ("lane", np.int64), ("count", np.int64)], align=True)
Rows: TypeAlias = Annotated[np.ndarray, ArrayOf(ROW, strided=True)]
Cursors: TypeAlias = Annotated[np.ndarray, ArrayOf(CURSOR, 2)]
LaneStates: TypeAlias = Annotated[np.ndarray, ArrayOf(LANE)]
ByRing: TypeAlias = Annotated[np.ndarray, ArrayOf(np.int64, 2)]


class RingArrays(Bound):
    cursors: Cursors  # [lanes, agents]
    columns: Annotated[np.ndarray, ArrayOf(COLUMN, 2)]  # [agents, columns]. Column 0 is the header.
    ring_size: int
    turn_based: bool
    is_shared: bool
    lanes: LaneStates  # After the lanes' own come the store's further locks.
    journal: Cursors  # Of a shared store: each lane's cursors from before its newest write.
    stage: Annotated[np.ndarray, ArrayOf(np.uint8, 2)]  # Of a shared store: [lanes, the bytes of a pending write].
    after_lost_step: ByRing  # [lanes, agents or more]: no overwritten row from this count on was a step.
    commits: Integers  # [1]: it counts the changes that this process has made.


header_at = record_reader(HEADER, writes=False)
writable_header_at = record_reader(HEADER, writes=True)


def rows_between(agent: int, lane: int, start: int, stop: int) -> Rows:
    """The rows of one ring with `start <= count < stop`."""
    rows = np.empty(max(stop - start, 0), ROW)
    rows["agent"] = agent
    rows["lane"] = lane
    rows["count"] = np.arange(start, stop)
    return rows


@helper
def position_of(cursor: Record, ring_size: int, count: int) -> int:
    """The position of a held row among all rows of its agent. For any other count, it is some row of the ring."""
    place = count - cursor.origin
    place = place - ring_size if place >= ring_size else place
    return cursor.start + (place if unsigned(place) < unsigned(ring_size) else 0)


@helper
def header_address(rings: RingArrays, lane: int, agent: int, count: int) -> int:
    headers = rings.columns[agent, 0]
    return headers.address + position_of(rings.cursors[lane, agent], rings.ring_size, count) * headers.stride


@helper
def header_of(rings: RingArrays, lane: int, agent: int, count: int) -> Record:
    """The header of a held row."""
    return header_at(header_address(rings, lane, agent, count))


@helper
def prefetch_next_row(header: int) -> None:
    """For the write after the one that has filled this header."""
    for offset in (64, 128, 192):
        prefetch(header + offset)


@helper
def present_tail(rings: RingArrays, lane: int, agent: int) -> int:
    """Of a ring that may be being written. In a parallel lane, a write raises the first agent's before any other."""
    return rings.cursors[lane, agent if rings.turn_based else 0].tail


@kernel
def take_column(rings: RingArrays, column_number: int, rows: Rows, out: Bytes) -> None:
    """Copy one column of some held rows."""
    for i in range(len(rows)):
        row = rows[i]
        column = rings.columns[row.agent, column_number]
        position = position_of(rings.cursors[row.lane, row.agent], rings.ring_size, row.count)
        copy(address_of(out) + i * column.nbytes, column.address + position * column.stride, column.nbytes)
