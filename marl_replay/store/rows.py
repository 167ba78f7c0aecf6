"""Where rows are, as kernels see them.

A *track* is one agent in one lane: a ring of `block` rows. Its rows are named by their *count*, the number of
rows written to the track before them, so a name is never used twice.

    ORIGIN <= TAIL <= count < HEAD        the row is held, at ring position (count - ORIGIN) % block
    count == HEAD - 1                     the newest row: an observation, and never yet a step
    count < FLOOR                         `clear()` has made the row undrawable

In a parallel store all tracks of a lane move together, so equal counts are the same moment.
"""

import numpy as np

from marl_replay._native import copy, helper, kernel

# cursors[lane, agent]. START is where the track's ring begins among the agent's rows. ACTED: the agent has
# acted in this episode. The last three are the lane's and are kept in its first agent's cursor.
HEAD, TAIL, FLOOR, ORIGIN, START, ALIVE, ACTED, STEPS_HELD, STEPS_EVER, EPISODES = range(10)
CURSOR_SIZE = 10

# columns[agent, column]. Column 0 is the header. STAGED is the column's offset in a stage slot.
ADDRESS, STRIDE, SIZE, ROLE, STAGED = range(5)

# A column's role: it comes with an observation, with a step, once for the whole lane, or counts episodes.
UNUSED, SEEN, DONE, SHARED, EPISODE_NUMBER = range(5)

HEADER = np.dtype(
    [
        ("age", "<i4"),  # Steps since the life began; it stops at MAX_AGE.
        ("status", "u1"),
        ("is_step", "?"),
        ("terminated", "?"),
        ("truncated", "?"),
        ("reward", "<f4"),
    ]
)
AGE, STATUS, IS_STEP, TERMINATED, TRUNCATED, REWARD = 0, 4, 5, 6, 7, 8
MAX_AGE = 2**30

# Bits of `status`: the row holds an observation; the agent has an earlier step in this episode.
OBSERVED, ACTED_BEFORE = 1, 2


@helper
def row_of(cursors: np.ndarray, block: int, lane: int, agent: int, count: int) -> int:
    """The place of a held row among the agent's rows."""
    position = count - cursors[lane, agent, ORIGIN]
    return cursors[lane, agent, START] + (position - block if position >= block else position)


@helper
def header_of(cursors: np.ndarray, columns: np.ndarray, block: int, lane: int, agent: int, count: int) -> int:
    """The address of a held row's header."""
    return columns[agent, 0, ADDRESS] + row_of(cursors, block, lane, agent, count) * columns[agent, 0, STRIDE]


@kernel
def take(cursors: np.ndarray, columns: np.ndarray, block: int, column: int, rows: np.ndarray, out: np.ndarray) -> None:
    """Copy one column of `rows`, each an (agent, lane, count), into the bytes `out`."""
    for i in range(len(rows)):
        agent = rows[i, 0]
        size = columns[agent, column, SIZE]
        row = row_of(cursors, block, rows[i, 1], agent, rows[i, 2])
        source = columns[agent, column, ADDRESS] + row * columns[agent, column, STRIDE]
        copy(np.int64(out.ctypes.data) + i * size, source, size)
