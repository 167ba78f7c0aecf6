"""Where the lives and episodes of flat arrays begin and end. docs/offline.md has the rules."""

from typing import Annotated, NamedTuple, TypeAlias

import numpy as np

from marl_replay.kernels import ArrayOf, Bytes, Integers, Records, kernel
from marl_replay.rings import LIFE, Lives, sparse_zeros

# What the arrays say of one agent in one row: the bits of its *mark*.
TERMINATED = 1
TRUNCATED = 2
ABSENT = 4
JUMPS = 8  # What it sees next is not what the following row has.
BAD_TERMINATED = 16  # The flag is neither 0 nor 1. That matters only if the agent is alive.
BAD_TRUNCATED = 32
RETURNS_AT_ONCE = 64  # No mark, but a fault: a life ends, the next begins in the following row, and others go on.

Marks: TypeAlias = Annotated[np.ndarray, ArrayOf(np.uint8, 2)]

_RESULT = np.dtype(
    [
        ("lives", np.int64),
        ("episodes", np.int64),
        ("final_rows", np.int64),
        ("dead_rows", np.int64),
        ("jumps", np.int64),
        ("fault", np.int64),
        ("row", np.int64),
        ("agent", np.int64),
    ],
    align=True,
)


class Boundaries(NamedTuple):
    lives: Lives
    episodes: int
    final_rows: int
    """How many rows are no step for somebody, since they have to serve as a final observation."""
    dead_rows: int
    """How many rows have an agent that is not alive."""
    jumps: int
    """How many episodes end only because the following row does not go on from them."""
    fault: int
    """0, or the bit of what is wrong. The next two then say where."""
    row: int
    agent: int


def find_lives(marks: Marks, *, has_alive: bool, has_next: bool) -> Boundaries:
    """`marks` is `[rows, agents]`. `has_alive` says that only `ABSENT` tells who is alive."""
    lives = sparse_zeros((marks.size,), LIFE)
    result = np.zeros(1, _RESULT)
    _find.run(marks, marks.ravel(), has_alive, has_next, np.full(marks.shape[1], -1, np.int64), lives, result)
    found, *rest = result.item()
    return Boundaries(lives[:found], *rest)


@kernel
def _find(
    marks: Marks,
    flat_marks: Bytes,
    has_alive: bool,
    has_next: bool,
    since: Integers,
    lives: Lives,
    results: Annotated[Records, ArrayOf(_RESULT)],
) -> None:
    """`since` has the first row of each agent's open life, or -1."""
    result = results[0]
    rows, agents = marks.shape
    first_row = 0
    row = 0
    while row < rows:
        is_last = row == rows - 1
        following = row if is_last else row + 1
        living = 0
        leaving = 0
        is_cut = is_last
        all_terminate = True
        for agent in range(agents):
            mark = marks[row, agent]
            if since[agent] < 0 and (has_alive or row == first_row) and not mark & ABSENT:
                since[agent] = row
            if since[agent] < 0:
                continue
            if mark & (BAD_TERMINATED + BAD_TRUNCATED):
                result.fault = BAD_TERMINATED if mark & BAD_TERMINATED else BAD_TRUNCATED
                result.row = row
                result.agent = agent
                return
            leaves = mark & (TERMINATED + TRUNCATED) != 0 or marks[following, agent] & ABSENT != 0
            living += 1
            leaving += leaves
            is_cut |= not leaves and mark & JUMPS != 0
            all_terminate &= mark & TERMINATED != 0
        ends_episode = is_cut or leaving == living
        result.jumps += is_cut and not is_last
        result.dead_rows += living < agents

        is_final_row = False
        for agent in range(agents if leaving or is_cut else 0):
            mark = marks[row, agent]
            is_there_next = not marks[following, agent] & ABSENT
            if since[agent] < 0 or not (ends_episode or mark & (TERMINATED + TRUNCATED) or not is_there_next):
                continue
            loses_row = not has_next and not (all_terminate if ends_episode else mark & TERMINATED != 0)
            if has_alive and is_there_next and not ends_episode and not loses_row:
                result.fault = RETURNS_AT_ONCE
                result.row = row
                result.agent = agent
                return
            life = lives[result.lives]
            life.episode = result.episodes
            life.agent = agent
            life.start = since[agent] - first_row
            life.steps = row + 1 - since[agent] - loses_row
            life.row = since[agent]
            life.terminated = mark & TERMINATED != 0 and not loses_row
            result.lives += life.steps > 0
            is_final_row |= loses_row
            since[agent] = -1
        result.final_rows += is_final_row
        row += 1
        if ends_episode:
            result.episodes += living > 0
            first_row = row
        elif living == agents and not leaving:  # Nothing happens until the row before the next mark.
            place = row * agents
            while place < len(flat_marks) and not flat_marks[place]:
                place += 1
            row = max(place // agents - 1, row)
