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

from marl_replay.kernels import ArrayOf, Bound, Bytes, Record, address_of, copy, helper, kernel, record_reader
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

SETTINGS = np.dtype(
    [
        ("ring_size", np.int64),
        ("turn_based", np.int64),
        ("durable", np.int64),
        ("pending_nbytes", np.int64),
        ("version", np.int64),  # It counts the commits.
        ("writing", np.int64),  # The number of pending writes that a durable store is applying just now.
    ],
    align=True,
)

ROW = np.dtype([("agent", np.int64), ("lane", np.int64), ("count", np.int64)], align=True)
Rows: TypeAlias = Annotated[np.ndarray, ArrayOf(ROW, strided=True)]
Cursors: TypeAlias = Annotated[np.ndarray, ArrayOf(CURSOR, 2)]


class RingArrays(Bound):
    cursors: Cursors  # [lanes, agents]
    journal: Cursors  # Of a durable store: the cursors from before the newest write.
    columns: Annotated[np.ndarray, ArrayOf(COLUMN, 2)]  # [agents, columns]. Column 0 is the header.
    settings: Annotated[np.ndarray, ArrayOf(SETTINGS)]  # [1]
    # [lanes, agents]: how many rows just before `tail` are known to have been no steps. It is not saved.
    gone_without_step: Annotated[np.ndarray, ArrayOf(np.int64, 2)]
    ring_size: int


header_at = record_reader(HEADER, writes=False)


def rows_between(agent: int, lane: int, start: int, stop: int) -> Rows:
    """The rows of one ring with `start <= count < stop`."""
    rows = np.empty(max(stop - start, 0), ROW)
    rows["agent"] = agent
    rows["lane"] = lane
    rows["count"] = np.arange(start, stop)
    return rows


@helper
def position_of(cursor: Record, ring_size: int, count: int) -> int:
    """The position of a held row among all rows of its agent."""
    place = count - cursor.origin
    return cursor.start + (place - ring_size if place >= ring_size else place)


@helper
def header_address(rings: RingArrays, lane: int, agent: int, count: int) -> int:
    headers = rings.columns[agent, 0]
    return headers.address + position_of(rings.cursors[lane, agent], rings.ring_size, count) * headers.stride


@helper
def header_of(rings: RingArrays, lane: int, agent: int, count: int) -> Record:
    """The header of a held row."""
    return header_at(header_address(rings, lane, agent, count))


@kernel
def take_column(rings: RingArrays, column_number: int, rows: Rows, out: Bytes) -> None:
    """Copy one column of some held rows."""
    for i in range(len(rows)):
        row = rows[i]
        column = rings.columns[row.agent, column_number]
        position = position_of(rings.cursors[row.lane, row.agent], rings.ring_size, row.count)
        copy(address_of(out) + i * column.nbytes, column.address + position * column.stride, column.nbytes)
