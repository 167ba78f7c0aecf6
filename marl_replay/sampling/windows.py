"""From drawn steps to the steps around them: sequences, and the window of a team."""

import numpy as np

from marl_replay._native import kernel, load_i32, load_u8, prefetch, unsigned
from marl_replay.sampling.catalog import END, EPISODE, FIRST, START, STOP, find_span, is_drawable, span_field
from marl_replay.sampling.picks import AGENT, COUNT, LANE, LIMIT
from marl_replay.store.rows import AGE, HEAD, IS_STEP, OBSERVED, STATUS, TERMINATED, TRUNCATED, header_of


@kernel
def episode_bounds(
    tracks: np.ndarray, spans: np.ndarray, first_track: np.ndarray, picks: np.ndarray, bounds: np.ndarray
) -> int:
    """For each pick, the counts `first <= count < stop` of the drawable part of its life or joint episode.

    Returns the most steps from a pick to its stop.
    """
    longest = 0
    for pool in range(len(picks)):
        for i in range(picks.shape[1]):
            k = first_track[picks[pool, i, AGENT]] + picks[pool, i, LANE]
            first = last = find_span(tracks, spans, k, START, picks[pool, i, COUNT])
            episode = span_field(spans, k, first, EPISODE)
            while first > tracks[k, FIRST] and span_field(spans, k, first - 1, EPISODE) == episode:
                first -= 1
            while last + 1 < tracks[k, END] and span_field(spans, k, last + 1, EPISODE) == episode:
                last += 1
            bounds[pool, i, 0] = span_field(spans, k, first, START)
            bounds[pool, i, 1] = span_field(spans, k, last, STOP)
            longest = max(longest, bounds[pool, i, 1] - picks[pool, i, COUNT])
    return longest


@kernel
def unroll(
    bits: np.ndarray, first_track: np.ndarray, picks: np.ndarray, bounds: np.ndarray, burn_in: int, cells: np.ndarray
) -> None:
    """Give each pick its neighbours in time, itself at position `burn_in`. `cells` is `[pools, B * time, 4]`."""
    time = cells.shape[1] // picks.shape[1]
    for pool in range(len(picks)):
        for i in range(picks.shape[1]):
            agent, lane, start, limit = picks[pool, i]
            track, first, stop = unsigned(first_track[agent] + lane), bounds[pool, i, 0], bounds[pool, i, 1]
            own = cells[pool, i * time : (i + 1) * time]
            for position in range(time):
                count = start - burn_in + position
                own[position, AGENT], own[position, LANE], own[position, LIMIT] = agent, lane, limit
                own[position, COUNT] = count if first <= count < stop and is_drawable(bits, track, count) else -1


@kernel
def stop_where_team_changes(
    cursors: np.ndarray, columns: np.ndarray, block: int, team: np.ndarray, cells: np.ndarray
) -> None:
    """Shorten each window to the first step in which an agent leaves or joins, or to the write position."""
    for member in range(len(team)):
        agent = team[member]
        for i in range(cells.shape[1]):
            ahead = min(i + 8, cells.shape[1] - 1)
            for step in range(min(cells[0, ahead, LIMIT], 4)):
                prefetch(
                    header_of(cursors, columns, block, cells[0, ahead, LANE], agent, cells[0, ahead, COUNT] + step)
                )
            lane, count = cells[0, i, LANE], cells[0, i, COUNT]
            if count < 0:
                continue
            limit = min(cells[0, i, LIMIT], cursors[lane, agent, HEAD] - 1 - count)
            for step in range(1, limit):
                before = header_of(cursors, columns, block, lane, agent, count + step - 1)
                after = header_of(cursors, columns, block, lane, agent, count + step)
                leaves = load_u8(before + IS_STEP) and (load_u8(before + TERMINATED) or load_u8(before + TRUNCATED))
                if leaves or (load_u8(after + STATUS) & OBSERVED and load_i32(after + AGE) == 0):
                    limit = step
                    break
            cells[0, i, LIMIT] = limit
