"""From picks to the rows around them: sequences, the window of a team, and the newest rows.

A *cell* is one place in a batch: a draw, or one position of a drawn sequence. Cells are picks too.
"""

from typing import Annotated, TypeAlias

import numpy as np

from marl_replay.errors import NotEnoughData
from marl_replay.kernels import ArrayOf, helper, kernel, prefetch, signed
from marl_replay.rings import RingArrays, header_address, header_of
from marl_replay.sampling.drawable import DrawableSteps
from marl_replay.sampling.picks import PICK, Picks
from marl_replay.sampling.spans import DrawableArrays, bit_of, find_span, opens_episode, ring_of, span_of
from marl_replay.schema import OBSERVED

_Flags: TypeAlias = Annotated[np.ndarray, ArrayOf(bool)]


def sequence_cells(drawable: DrawableSteps, picks: Picks, burn_in: int, time: int) -> Picks:
    """Each pick among its neighbours, at position `burn_in`: `[pools, B * time]`."""
    drawable.catch_up()  # With a stride, the picks are from another.
    cells = np.empty((len(picks), picks.shape[1] * time), PICK)
    _unroll.run_for(cells.size)(drawable.arrays, picks, burn_in, time, cells)
    return cells


@helper
def _episode_bounds(drawable: DrawableArrays, ring: int, count: int) -> tuple[int, int]:
    """The counts `start <= count < stop` of the drawable part of a step's life or joint episode."""
    own = drawable.by_ring[ring]
    first = last = find_span(drawable, ring, drawable.spans.start, count)
    episode = span_of(drawable, ring, first).episode
    while drawable.joint and first > own.first_span and span_of(drawable, ring, first - 1).episode == episode:
        first -= 1
    while drawable.joint and last + 1 < own.end_span and span_of(drawable, ring, last + 1).episode == episode:
        last += 1
    return span_of(drawable, ring, first).start, span_of(drawable, ring, last).stop


@kernel
def longest_rest(drawable: DrawableArrays, picks: Picks) -> int:
    """The most rows from a pick to the end of its episode."""
    longest = 0
    for pool in range(len(picks)):
        for pick in picks[pool]:
            _, stop = _episode_bounds(drawable, ring_of(drawable, pick.agent, pick.lane), pick.count)
            longest = max(longest, stop - pick.count)
    return longest


@kernel
def _unroll(drawable: DrawableArrays, picks: Picks, burn_in: int, time: int, cells: Picks) -> None:
    for pool in range(len(picks)):
        for i in range(picks.shape[1]):
            pick = picks[pool, i]
            ring = ring_of(drawable, pick.agent, pick.lane)
            start, stop = _episode_bounds(drawable, ring, pick.count)
            count = pick.count - burn_in
            own = cells[pool, i * time : (i + 1) * time]
            for position in range(time):
                # Only a team's episode can have rows in which nobody acts.
                is_step = start <= count < stop and (not drawable.joint or bit_of(drawable, ring, count) != 0)
                own[position] = pick
                own[position].count = count if is_step else -1
                count += 1


@kernel
def count_steps(cells: Picks, burn_in: int, time: int) -> int:
    """The cells that hold a step, without those of the burn-in."""
    steps = 0
    for pool in range(len(cells)):
        for first in range(0, cells.shape[1], time):
            for cell in cells[pool, first + burn_in : first + time]:
                steps += cell.count >= 0
    return steps


@kernel
def mark_episode_starts(rings: RingArrays, drawable: DrawableArrays, cells: Picks, team_first: _Flags) -> None:
    """Fill a joint batch's `team_first`, flattened."""
    for i in range(cells.shape[1]):
        cell = cells[0, i]
        team_first[i] = cell.count >= 0 and opens_episode(rings, drawable, signed(0), cell.lane, cell.count)


@kernel
def stop_where_team_changes(rings: RingArrays, drawable: DrawableArrays, cells: Picks) -> None:
    """Shorten each window to the first step in which an agent leaves or joins, or to the write position."""
    for agent in drawable.teams[0]:
        for i in range(cells.shape[1]):
            ahead = cells[0, min(i + 8, cells.shape[1] - 1)]
            for step in range(min(ahead.limit, 4)):
                prefetch(header_address(rings, ahead.lane, agent, ahead.count + step))
            cell = cells[0, i]
            if cell.count < 0:
                continue
            cell.limit = min(cell.limit, rings.cursors[cell.lane, agent].head - 1 - cell.count)
            for step in range(1, cell.limit):
                before = header_of(rings, cell.lane, agent, cell.count + step - 1)
                after = header_of(rings, cell.lane, agent, cell.count + step)
                leaves = before.is_step and (before.terminated or before.truncated)
                joins = after.status & OBSERVED != 0 and after.age == 0
                if leaves or joins:
                    cell.limit = step
                    break


def newest_rows(drawable: DrawableSteps, first_lane: int, lanes: int) -> Picks:
    """`[teams, lanes]`: each team's newest row, or none where nobody is alive."""
    picks = np.empty((len(drawable.arrays.teams), lanes), PICK)
    agent = _pick_newest.run(drawable.reader.arrays, drawable.arrays, first_lane, picks)
    if agent >= 0:
        raise NotEnoughData(f"The store no longer holds the history of {drawable.reader.schema.agents[agent]!r}.")
    return picks


@kernel
def _pick_newest(rings: RingArrays, drawable: DrawableArrays, first_lane: int, picks: Picks) -> int:
    """Returns an agent whose history is no longer held, or -1."""
    for team in range(len(picks)):
        for i in range(picks.shape[1]):
            pick = picks[team, i]
            pick.agent = drawable.teams[team, 0]
            pick.lane = first_lane + i
            pick.count = -1
            pick.limit = 0
            for member in range(drawable.teams.shape[1]):
                agent = drawable.teams[team, member]
                cursor = rings.cursors[pick.lane, agent]
                if cursor.alive:
                    pick.count = cursor.head - 1
                    age = header_of(rings, pick.lane, agent, pick.count).age
                    if pick.count - min(age, drawable.lookback[team, member]) < cursor.tail:
                        return agent
    return -1
