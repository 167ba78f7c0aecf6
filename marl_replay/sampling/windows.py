"""From picks to the rows around them: sequences, the window of a team, and the newest rows.

A *cell* is one place in a batch: a draw, or one position of a drawn sequence. Cells are picks too.
"""

from typing import Annotated, TypeAlias

import numpy as np

from marl_replay.batch import BURN_IN, NO_STEP
from marl_replay.errors import NotEnoughData
from marl_replay.kernels import ArrayOf, Integers, kernel, prefetch, signed
from marl_replay.rings import RingArrays, encode_index, header_address, header_of
from marl_replay.sampling.drawable import DrawableSteps
from marl_replay.sampling.picks import PICK, Picks
from marl_replay.sampling.spans import DrawableArrays, bit_of, find_span, opens_episode, span_of
from marl_replay.schema import OBSERVED

_BOUNDS = np.dtype([("start", np.int64), ("stop", np.int64)], align=True)
_Bounds: TypeAlias = Annotated[np.ndarray, ArrayOf(_BOUNDS, 2)]
_Flags: TypeAlias = Annotated[np.ndarray, ArrayOf(bool)]


def sequence_cells(drawable: DrawableSteps, picks: Picks, burn_in: int, length: int | None) -> tuple[Picks, int]:
    """Each pick among its neighbours, at position `burn_in`: `[pools, B * time]`, and `time`.

    Without a `length`, they reach to the end of the longest episode.
    """
    bounds = np.empty(picks.shape, _BOUNDS)
    longest = _find_bounds.run(drawable.arrays, picks, bounds)
    time = burn_in + (length or longest)
    cells = np.empty((len(picks), picks.shape[1] * time), PICK)
    _unroll.run(drawable.arrays, picks, bounds, burn_in, time, cells)
    return cells, time


@kernel
def _find_bounds(drawable: DrawableArrays, picks: Picks, bounds: _Bounds) -> int:
    """The counts of the drawable part of each pick's life or joint episode. Returns the most steps to a stop."""
    longest = 0
    for pool in range(len(picks)):
        for i in range(picks.shape[1]):
            pick = picks[pool, i]
            ring = drawable.first_ring[pick.agent] + pick.lane
            own = drawable.by_ring[ring]
            first = last = find_span(drawable, ring, drawable.spans.start, pick.count)
            episode = span_of(drawable, ring, first).episode
            while first > own.first_span and span_of(drawable, ring, first - 1).episode == episode:
                first -= 1
            while last + 1 < own.end_span and span_of(drawable, ring, last + 1).episode == episode:
                last += 1
            bounds[pool, i].start = span_of(drawable, ring, first).start
            bounds[pool, i].stop = span_of(drawable, ring, last).stop
            longest = max(longest, bounds[pool, i].stop - pick.count)
    return longest


@kernel
def _unroll(drawable: DrawableArrays, picks: Picks, bounds: _Bounds, burn_in: int, time: int, cells: Picks) -> None:
    for pool in range(len(picks)):
        for i in range(picks.shape[1]):
            pick = picks[pool, i]
            ring = drawable.first_ring[pick.agent] + pick.lane
            start = bounds[pool, i].start
            stop = bounds[pool, i].stop
            first = pick.count - burn_in
            own = cells[pool, i * time : (i + 1) * time]
            for position in range(time):
                count = first + position
                own[position] = pick
                own[position].count = count if start <= count < stop and bit_of(drawable, ring, count) else -1


@kernel
def name_cells(rings: RingArrays, picks: Picks, cells: Picks, time: int, steps: Integers) -> None:
    """Fill the hidden field `_steps`, flattened."""
    lanes, agents = rings.cursors.shape
    for pool in range(len(picks)):
        for i in range(picks.shape[1]):
            agent = picks[pool, i].agent
            lane = picks[pool, i].lane
            start = picks[pool, i].count
            own = cells[pool, i * time : (i + 1) * time]
            out = steps[pool * cells.shape[1] + i * time :]
            for position in range(time):
                count = own[position].count
                index = encode_index(agent, lane, count, agents, lanes)
                out[position] = NO_STEP if count < 0 else BURN_IN if count < start else index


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
    agent = _pick_newest.run(drawable.rings.arrays, drawable.arrays, first_lane, picks)
    if agent >= 0:
        raise NotEnoughData(f"The store no longer holds the history of {drawable.rings.schema.agents[agent]!r}.")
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
            for agent in drawable.teams[team]:
                cursor = rings.cursors[pick.lane, agent]
                if cursor.alive:
                    pick.count = cursor.head - 1
                    age = header_of(rings, pick.lane, agent, pick.count).age
                    if pick.count - min(age, drawable.lookback[agent]) < cursor.tail:
                        return agent
    return -1
