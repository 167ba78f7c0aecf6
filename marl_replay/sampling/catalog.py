"""Which steps may be drawn. A sampler keeps this index itself, so that `add` knows nothing of samplers.

A step may be drawn if
- it is a step: the agent (of a team: any agent) acted on the row, and the next row is written;
- `clear()` has not dropped it;
- the rows that its history, delay and previous action need are still held.

The last two rule out only a track's oldest steps, so one number per track, LOW, says where the drawable ones
begin. From there the catalog has a bit per row, and a *span* for each unbroken run of steps. An agent's span is
a life; a team's episode is one span, or more if none of its agents acts for a while.
"""

from collections.abc import Sequence

import numpy as np

from marl_replay._native import helper, kernel, load_i32, load_u8, prefetch, store_u8
from marl_replay.store import commit
from marl_replay.store.core import Core
from marl_replay.store.memory import zeros
from marl_replay.store.rows import ACTED_BEFORE, AGE, FLOOR, HEAD, IS_STEP, STATUS, TAIL, header_of

# tracks[k]. Drawable counts are within LOW <= count < HIGH, and the spans numbered FIRST <= i < END hold them.
# STEPS and EPISODES count all ever seen. The UP_TO columns sum over the pool's tracks up to and with this one.
OWNER, ON_LANE, LOW, HIGH, FIRST, END, STEPS, EPISODES, ROWS_UP_TO, STEPS_UP_TO, EPISODES_UP_TO, WHOLE_END = range(12)

# spans[k, i % room]: the counts START <= count < STOP, the track's steps BEFORE them, and their EPISODE.
START, STOP, BEFORE, EPISODE = range(4)

_NO_ROOM = -1


class Catalog:
    """The drawable steps of some teams, split evenly into pools. An agent alone is a team of one.

    `joint` makes episodes the team's, from its first step to its last, instead of single lives.
    """

    def __init__(self, core: Core, teams: Sequence[Sequence[int]], pools: int, lookback: np.ndarray, joint: bool):
        self.core, self.pools, self.lookback, self.joint = core, pools, lookback, joint
        self.teams = np.array(teams, np.int64)
        self.tracks = np.zeros((len(teams) * core.lanes, 12), np.int64)
        self.tracks[:, OWNER] = self.teams[:, 0].repeat(core.lanes)
        self.tracks[:, ON_LANE] = np.tile(np.arange(core.lanes), len(teams))
        self.first_track = np.full(len(core.layout.agents), -1)
        """By agent: the track of its team's lane 0."""
        self.first_track[self.teams[:, 0]] = np.arange(len(teams)) * core.lanes
        self.spans = np.zeros((len(self.tracks), 4, 4), np.int64)
        self.bits = zeros((len(self.tracks), 1 << (core.block // 8).bit_length()), np.uint8, len(self.tracks))
        self.least = 0
        """The number of drawable steps in the poorest pool."""
        self.version = -1
        self._settings = core.settings.data

    def refresh(self) -> None:
        """Catch up with the store. Hold its lock from here until the picks have been gathered."""
        version = self._settings[commit.VERSION]
        if version == self.version:
            return
        core = self.core
        while True:
            self.least = _refresh(
                core.cursors,
                core.columns,
                core.block,
                self.teams,
                self.lookback,
                self.joint,
                self.pools,
                self.tracks,
                self.spans,
                self.bits,
            )
            if self.least != _NO_ROOM:
                break
            self.spans = np.tile(self.spans, (1, 2, 1))  # Span i is at i % room before and after.
        self.version = version

    def totals(self, column: int = STEPS_UP_TO) -> np.ndarray:
        return self.tracks.reshape(self.pools, -1, 12)[:, -1, column]

    def runs(self) -> np.ndarray:
        """Every span as (agent, lane, start, stop): by agent, then lane, oldest first."""
        sizes = self.tracks[:, END] - self.tracks[:, FIRST]
        track = np.arange(len(sizes)).repeat(sizes)
        number = np.arange(len(track)) + (self.tracks[:, END] - sizes.cumsum())[track]
        return np.hstack([self.tracks[track, :LOW], self.spans[track, number % self.spans.shape[1], :BEFORE]])


@helper
def bit_of(bits: np.ndarray, track: int, count: int) -> int:
    """The address of the byte with a row's bit."""
    return int(np.int64(bits.ctypes.data)) + track * bits.shape[1] + (count >> 3 & bits.shape[1] - 1)


@helper
def is_drawable(bits: np.ndarray, track: int, count: int) -> bool:
    """For a count between the track's LOW and HIGH."""
    return load_u8(bit_of(bits, track, count)) >> (count & 7) & 1 != 0


@helper
def span_field(spans: np.ndarray, track: int, number: int, column: int) -> int:
    return spans[track, number & (spans.shape[1] - 1), column]


@helper
def find_span(tracks: np.ndarray, spans: np.ndarray, track: int, column: int, value: int) -> int:
    """The number of the track's last span with at most `value` in `column`."""
    number, size = tracks[track, FIRST], tracks[track, END] - tracks[track, FIRST]
    least, most = (span_field(spans, track, number, column), span_field(spans, track, number + size - 1, column))
    if least <= value < most:  # Where episodes are about equally long, a guess spares most of the cache misses.
        guess = number + int((value - least) / (most - least) * (size - 1))
        low, high = max(guess - 2, number), min(guess + 2, number + size - 1)
        if span_field(spans, track, low, column) <= value < span_field(spans, track, high, column):
            number, size = low, high - low
    while size > 1:
        half = size >> 1
        number += half * (span_field(spans, track, number + half, column) <= value)
        size -= half
    return number


@helper
def find_track(tracks: np.ndarray, first: int, size: int, column: int, rank: int) -> int:
    """Among the `size` tracks from `first`, the first whose running total in `column` exceeds `rank`."""
    while size > 1:
        half = size >> 1
        first += half * (tracks[first + half - 1, column] <= rank)
        size -= half
    return first


@helper
def opens_episode(
    cursors: np.ndarray,
    columns: np.ndarray,
    block: int,
    teams: np.ndarray,
    team: int,
    lane: int,
    count: int,
    joint: bool,
) -> bool:
    """Whether this step is the first of its life or, for a team, of its episode."""
    for k in range(teams.shape[1]):
        header = header_of(cursors, columns, block, lane, teams[team, k], count)
        if load_u8(header + STATUS) & ACTED_BEFORE if joint else load_i32(header + AGE):
            return False
    return True


@kernel
def _refresh(
    cursors: np.ndarray,
    columns: np.ndarray,
    block: int,
    teams: np.ndarray,
    lookback: np.ndarray,
    joint: bool,
    pools: int,
    tracks: np.ndarray,
    spans: np.ndarray,
    bits: np.ndarray,
) -> int:
    wrap, per_pool, least = spans.shape[1] - 1, len(tracks) // pools, 1 << 62
    for k in range(len(tracks)):
        team, lane, owner = k // len(cursors), tracks[k, ON_LANE], tracks[k, OWNER]
        tail, high = cursors[lane, owner, TAIL], max(cursors[lane, owner, HEAD] - 1, 0)
        low = oldest = max(tail, cursors[lane, owner, FLOOR])
        for member in range(teams.shape[1]):  # Pass the steps whose past has been overwritten.
            agent, count = teams[team, member], oldest
            while count < min(high, tail + lookback[agent]):
                header = header_of(cursors, columns, block, lane, agent, count)
                if not load_u8(header + IS_STEP) or load_i32(header + AGE) <= count - tail:
                    break
                count += 1
            low = max(low, count)
        tracks[k, LOW] = low

        while tracks[k, FIRST] < tracks[k, END] and spans[k, tracks[k, FIRST] & wrap, STOP] <= low:
            tracks[k, FIRST] += 1
        first = tracks[k, FIRST] & wrap
        if tracks[k, FIRST] < tracks[k, END] and spans[k, first, START] < low:
            spans[k, first, BEFORE] += low - spans[k, first, START]
            spans[k, first, START] = low

        for count in range(max(tracks[k, HIGH], low), high):
            prefetch(header_of(cursors, columns, block, lane, owner, count + 16))
            acted = 0
            for member in range(teams.shape[1]):
                acted = load_u8(header_of(cursors, columns, block, lane, teams[team, member], count) + IS_STEP)
                if acted:
                    break
            byte = bit_of(bits, k, count)
            store_u8(byte, load_u8(byte) & ~(1 << (count & 7)) | acted << (count & 7))
            if not acted:
                continue
            opens = opens_episode(cursors, columns, block, teams, team, lane, count, joint)
            last = (tracks[k, END] - 1) & wrap
            if opens or tracks[k, FIRST] == tracks[k, END] or spans[k, last, STOP] != count:
                if tracks[k, END] - tracks[k, FIRST] > wrap:
                    tracks[k, HIGH] = count
                    return _NO_ROOM
                last = tracks[k, END] & wrap
                tracks[k, END] += 1
                tracks[k, EPISODES] += opens
                spans[k, last, START] = count
                spans[k, last, BEFORE] = tracks[k, STEPS]
                spans[k, last, EPISODE] = tracks[k, EPISODES]
            spans[k, last, STOP] = count + 1
            tracks[k, STEPS] += 1
        tracks[k, HIGH] = high

        rows = high - low
        steps = tracks[k, STEPS] - spans[k, first, BEFORE] if tracks[k, FIRST] < tracks[k, END] else 0
        if k % per_pool:
            rows += tracks[k - 1, ROWS_UP_TO]
            steps += tracks[k - 1, STEPS_UP_TO]
        tracks[k, ROWS_UP_TO], tracks[k, STEPS_UP_TO] = rows, steps
        if (k + 1) % per_pool == 0:
            least = min(least, steps)
    return least
