"""Choosing without priorities: steps, whole episodes, every step, or the newest rows."""

import numpy as np

from marl_replay._native import kernel, load_i32, prefetch, unsigned
from marl_replay.sampling.catalog import (
    BEFORE,
    END,
    EPISODE,
    EPISODES_UP_TO,
    FIRST,
    HIGH,
    ON_LANE,
    OWNER,
    ROWS_UP_TO,
    START,
    STEPS,
    STEPS_UP_TO,
    WHOLE_END,
    Catalog,
    bit_of,
    find_span,
    find_track,
    is_drawable,
    opens_episode,
    span_field,
)
from marl_replay.sampling.picks import AGENT, COUNT, LANE, LIMIT, advance, below
from marl_replay.store.rows import AGE, ALIVE, HEAD, TAIL, header_of


@kernel
def draw_steps(
    tracks: np.ndarray, spans: np.ndarray, bits: np.ndarray, random: np.ndarray, n_step: int, picks: np.ndarray
) -> None:
    """Fill `picks` with drawable steps, all of a pool equally likely. No pool may be empty."""
    size, state = len(tracks) // len(picks), random[0]
    for pool in range(len(picks)):
        first, own, kept = pool * size, picks[pool], 0
        rows, steps = tracks[first + size - 1, ROWS_UP_TO], tracks[first + size - 1, STEPS_UP_TO]
        dense = 3 * steps >= rows
        while kept < len(own):
            missing = own[kept:]
            for i in range(len(missing)):
                state, fraction = advance(state)
                rank = int(fraction * (rows if dense else steps))
                k = find_track(tracks, first, size, ROWS_UP_TO if dense else STEPS_UP_TO, rank)
                track = tracks[unsigned(k)]
                if dense:  # Most rows are steps: the rank is a row's, and if that is no step it is drawn again.
                    count = track[HIGH] - (track[ROWS_UP_TO] - rank)
                else:  # Few are: the rank is a step's, so look for its span.
                    rank = track[STEPS] - (track[STEPS_UP_TO] - rank)
                    span = find_span(tracks, spans, k, BEFORE, rank)
                    count = span_field(spans, k, span, START) + rank - span_field(spans, k, span, BEFORE)
                missing[i, LANE], missing[i, COUNT] = k, count  # LANE holds the track for now.
                prefetch(bit_of(bits, k, count))
            for i in range(len(missing)):
                k, count, pick = missing[i, LANE], missing[i, COUNT], own[unsigned(kept)]
                track = tracks[unsigned(k)]
                pick[AGENT], pick[LANE], pick[COUNT], pick[LIMIT] = track[OWNER], track[ON_LANE], count, n_step
                kept += is_drawable(bits, k, count)
    random[0] = state


def count_episodes(catalog: Catalog) -> np.ndarray:
    """For each pool, how many episodes have ended and are wholly held."""
    core = catalog.core
    _count_episodes(
        core.cursors,
        core.columns,
        core.block,
        catalog.teams,
        catalog.joint,
        catalog.pools,
        catalog.tracks,
        catalog.spans,
    )
    return catalog.totals(EPISODES_UP_TO)


@kernel
def _count_episodes(
    cursors: np.ndarray,
    columns: np.ndarray,
    block: int,
    teams: np.ndarray,
    joint: bool,
    pools: int,
    tracks: np.ndarray,
    spans: np.ndarray,
) -> None:
    for k in range(len(tracks)):
        team, lane, whole = k // len(cursors), tracks[k, ON_LANE], 0
        if tracks[k, FIRST] < tracks[k, END]:
            alive = False
            for agent in range(cursors.shape[1]) if joint else range(teams[team, 0], teams[team, 0] + 1):
                alive = alive or cursors[lane, agent, ALIVE] != 0
            # The last episode goes on if a step taken now would not open a new one.
            going = alive and not opens_episode(cursors, columns, block, teams, team, lane, tracks[k, HIGH], joint)
            start = span_field(spans, k, tracks[k, FIRST], START)
            cut = not opens_episode(cursors, columns, block, teams, team, lane, start, joint)
            tracks[k, WHOLE_END] = span_field(spans, k, tracks[k, END] - 1, EPISODE) + 1 - going
            whole = max(tracks[k, WHOLE_END] - span_field(spans, k, tracks[k, FIRST], EPISODE) - cut, 0)
        tracks[k, EPISODES_UP_TO] = whole + (tracks[k - 1, EPISODES_UP_TO] if k % (len(tracks) // pools) else 0)


@kernel
def draw_episodes(tracks: np.ndarray, spans: np.ndarray, random: np.ndarray, n_step: int, picks: np.ndarray) -> None:
    """Fill `picks` with the first steps of whole episodes, after `count_episodes`."""
    size = len(tracks) // len(picks)
    for pool in range(len(picks)):
        for i in range(picks.shape[1]):
            rank = below(random, tracks[(pool + 1) * size - 1, EPISODES_UP_TO])
            k = find_track(tracks, pool * size, size, EPISODES_UP_TO, rank)
            episode = tracks[k, WHOLE_END] - (tracks[k, EPISODES_UP_TO] - rank)
            span = find_span(tracks, spans, k, EPISODE, episode - 1)
            span += span_field(spans, k, span, EPISODE) < episode
            picks[pool, i, AGENT], picks[pool, i, LANE] = tracks[k, OWNER], tracks[k, ON_LANE]
            picks[pool, i, COUNT], picks[pool, i, LIMIT] = span_field(spans, k, span, START), n_step


def every_step(catalog: Catalog, n_step: int) -> np.ndarray:
    runs = catalog.runs()
    sizes = runs[:, 3] - runs[:, 2]
    picks = runs.repeat(sizes, axis=0)
    picks[:, COUNT] += np.arange(len(picks)) - (sizes.cumsum() - sizes).repeat(sizes)
    picks[:, LIMIT] = n_step
    return picks[None]


@kernel
def newest_rows(
    cursors: np.ndarray,
    columns: np.ndarray,
    block: int,
    teams: np.ndarray,
    lookback: np.ndarray,
    first_lane: int,
    picks: np.ndarray,
) -> int:
    """Pick each team's newest row in the lanes from `first_lane` on, or none where nobody is alive.

    Returns an agent whose history is no longer held, or -1.
    """
    for team in range(len(picks)):
        for i in range(picks.shape[1]):
            lane = first_lane + i
            picks[team, i, AGENT], picks[team, i, LANE] = teams[team, 0], lane
            picks[team, i, COUNT], picks[team, i, LIMIT] = -1, 0
            for member in range(teams.shape[1]):
                agent = teams[team, member]
                if cursors[lane, agent, ALIVE]:
                    count = picks[team, i, COUNT] = cursors[lane, agent, HEAD] - 1
                    age = load_i32(header_of(cursors, columns, block, lane, agent, count) + AGE)
                    if count - min(age, lookback[agent]) < cursors[lane, agent, TAIL]:
                        return agent
    return -1
