"""Which steps may be drawn. A sampler keeps this knowledge itself, so that `add` knows nothing of samplers.

A step may be drawn if
- it is a step: the agent (of a team: any agent) acted on the row, and the next row is written;
- with a stride, the steps of that agent's life before it are a multiple of the stride;
- `clear()` has not dropped it;
- the rows that its history, delay and previous action need are still held.

The last two rule out only a ring's oldest steps, so one number per ring, `low`, says where the drawable ones begin.
"""

import weakref
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike

from marl_replay.common import names_in_words
from marl_replay.errors import NotEnoughData
from marl_replay.kernels import ArrayOf, kernel, load_u8, prefetch, store_u8
from marl_replay.rings import (
    Reader,
    RingArrays,
    count_of,
    encode_index,
    header_address,
    header_of,
    sparse_zeros,
    use_huge_pages,
    zeros,
)
from marl_replay.sampling.picks import PICK, Picks
from marl_replay.sampling.spans import (
    RING_STEPS,
    SPAN,
    DrawableArrays,
    bit_address,
    is_drawable,
    opens_episode,
    ring_and_count,
    set_pick,
    span_of,
    widen_spans,
)
from marl_replay.schema import MAX_AGE

_NO_ROOM = -1
_UNFINISHED = -2
_ROWS_AT_ONCE = 1 << 16  # Between so many, other threads get their turn.
_SPANS_AT_FIRST = 4
_VERSIONS_BETWEEN_LOOKS = 64


class DrawableSteps:
    """The drawable steps of some teams, which are split evenly into pools. An agent alone is a team of one.

    It describes its reader's cursors as of the last `catch_up`. Hold the reader's lock.

    Args:
        lookback: for each member of each team, how many rows before a step its fields reach.
        joint: an episode is the team's, from its first step to its last, instead of a single life.
        n_step: the `limit` of the picks.
        stride: with more than 1, it is only for choosing steps. It does not know their neighbours.
    """

    def __init__(
        self,
        reader: Reader,
        teams: Sequence[Sequence[int]],
        pools: int,
        lookback: ArrayLike,
        joint: bool,
        n_step: int,
        stride: int = 1,
    ) -> None:
        self.reader = reader
        self.pools = pools
        schema = reader.schema
        members = np.array(teams, np.int64)
        total = len(teams) * schema.lanes
        by_ring = np.zeros(total, RING_STEPS)
        by_ring["agent"] = members[:, 0].repeat(schema.lanes)
        by_ring["lane"] = np.tile(np.arange(schema.lanes), len(teams))
        by_ring["span_base"] = _SPANS_AT_FIRST * np.arange(total)
        by_ring["span_mask"] = _SPANS_AT_FIRST - 1
        first_index = encode_index(by_ring["agent"], by_ring["lane"], 0, len(schema.agents), schema.lanes)
        ring_of = np.full(np.ptp(first_index) + 1, -1, np.int64)
        ring_of[first_index - first_index.min()] = range(total)
        self._in_small_pages: list[weakref.ref[np.ndarray]] = []
        self._next_look_at_pages = 0
        self.arrays = DrawableArrays(
            by_ring=by_ring,
            spans=np.zeros(_SPANS_AT_FIRST * total, SPAN),
            spans_taken=np.array([_SPANS_AT_FIRST * total]),
            bits=self.zeros_by_row((total, 1 << (schema.ring_size // 8).bit_length()), np.uint8),
            teams=members,
            lookback=np.array(lookback, np.int64).reshape(members.shape),
            ring_of=ring_of,
            lowest_index=int(first_index.min()),
            agents=len(schema.agents),
            lanes=schema.lanes,
            rings_per_pool=total // pools,
            joint=joint,
            n_step=n_step,
            stride=min(stride, MAX_AGE + 1),
        )
        self.least = 0
        """The number of drawable steps in the poorest pool."""
        self.version = -1

    def twin(self, stride: int | None = None, reader: Reader | None = None) -> "DrawableSteps":
        """Another, which catches up apart from this one. It may have another stride, or another reader."""
        own = self.arrays
        teams = own.teams.tolist()
        reader = reader or self.reader
        return DrawableSteps(reader, teams, self.pools, own.lookback, own.joint, own.n_step, stride or own.stride)

    def refresh(self) -> None:
        """Look at the store as it is now."""
        self.reader.refresh()
        self.catch_up()

    def catch_up(self) -> None:
        """With the reader."""
        version = self.reader.version[0]
        if version == self.version:
            return
        if self._in_small_pages and version >= self._next_look_at_pages:
            self._look_at_pages()
        while (least := _catch_up.run(self.reader.arrays, self.arrays)) < 0:
            if least == _NO_ROOM:
                self._double_spans()
        self.least = least
        self.version = version

    def _double_spans(self) -> None:
        old = self.arrays
        spans = zeros((2 * len(old.spans),), SPAN)
        spans[: old.spans_taken[0]] = old.spans[: old.spans_taken[0]]
        new = old.replaced(spans=spans)
        if self.arrays is old:  # Otherwise a signal handler has drawn meanwhile, and has done this itself.
            self.arrays = new

    def zeros_by_row(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        """An array with something for each row of these rings. Its memory follows the rows held, not the capacity."""
        array = sparse_zeros(shape, dtype)
        self._in_small_pages = [own for own in self._in_small_pages if own() is not None] + [weakref.ref(array)]
        self._next_look_at_pages = 0
        return array

    def _look_at_pages(self) -> None:
        """Once the rings are well filled, huge pages waste little."""
        self._next_look_at_pages = self.reader.version[0] + _VERSIONS_BETWEEN_LOOKS
        by_ring = self.arrays.by_ring
        cursors = self.reader.cursors[by_ring["lane"], by_ring["agent"]]
        if (cursors["head"] - cursors["tail"]).mean() >= self.reader.schema.ring_size / 8:
            for reference in self._in_small_pages:
                if (array := reference()) is not None:
                    use_huge_pages(array)
            self._in_small_pages = []

    def require_steps(self) -> None:
        """Catch up, and raise `NotEnoughData` if a pool is empty."""
        if self.version != self.reader.version[0]:
            self.catch_up()
        if not self.least:
            self.require(self.totals("steps_up_to"), "step that can be drawn")

    def require(self, totals: np.ndarray, what: str) -> None:
        if not totals.all():
            empty = self.arrays.teams.reshape(self.pools, -1)[totals == 0].ravel()
            agents = names_in_words(self.reader.schema.agents[agent] for agent in empty)
            raise NotEnoughData(f"The store has no {what} for {agents} yet.")

    def totals(self, name: str) -> np.ndarray:
        """For each pool, the last of one of the running totals."""
        return self.arrays.by_ring[name].reshape(self.pools, -1)[:, -1]

    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        """A pick of each span's first step, and the span's length: by agent, then lane, oldest first."""
        by_ring = self.arrays.by_ring
        ring, number = ranges(by_ring["first_span"], by_ring["end_span"])
        spans = self.arrays.spans[by_ring["span_base"][ring] + (number & by_ring["span_mask"][ring])]
        firsts = np.empty(len(spans), PICK)
        firsts["agent"] = by_ring["agent"][ring]
        firsts["lane"] = by_ring["lane"][ring]
        firsts["count"] = spans["start"]
        firsts["limit"] = self.arrays.n_step
        return firsts, spans["stop"] - spans["start"]

    def every_step(self) -> Picks:
        """`[1, steps]`, in the order of `spans`."""
        firsts, lengths = self.spans()
        picks = firsts.repeat(lengths)
        picks["count"] = ranges(firsts["count"], firsts["count"] + lengths)[1]
        return picks[None]

    def index_of(self, picks: np.ndarray) -> np.ndarray:
        schema = self.reader.schema
        return encode_index(picks["agent"], picks["lane"], picks["count"], len(schema.agents), schema.lanes)

    def look_up(self, index: np.ndarray, first_pool: int = 0) -> tuple[Picks, bool]:
        """The picks of any int64 values `[rows, n]`, and whether all were found.

        Row `r` is looked for in the pool `first_pool + r`. What is no drawable step there gets the count -1.
        """
        picks = np.empty(index.shape, PICK)
        return picks, _look_up.run_for(index.size)(self.arrays, index, first_pool, picks)

    def pool_of(self, index: np.ndarray) -> np.ndarray:
        """The pool that each index would belong to, drawable or not. It is -1 where there is none."""
        own = self.arrays
        count = count_of(index, own.agents, own.lanes)
        place = index - encode_index(0, 0, count, own.agents, own.lanes) - own.lowest_index
        is_own = (index >= 0) & (place >= 0) & (place < len(own.ring_of))
        return np.where(is_own, own.ring_of.take(place, mode="clip") // own.rings_per_pool, -1)


def ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[Any, Any]:
    """All `range(starts[i], stops[i])` end to end: for each entry its `i`, and its value."""
    sizes = stops - starts
    which = np.arange(len(sizes)).repeat(sizes)
    return which, np.arange(len(which)) + (stops - sizes.cumsum())[which]


@kernel
def _look_up(
    drawable: DrawableArrays, index: Annotated[np.ndarray, ArrayOf(np.int64, 2)], first_pool: int, picks: Picks
) -> bool:
    all_found = True
    for row in range(len(index)):
        low = (first_pool + row) * drawable.rings_per_pool
        high = low + drawable.rings_per_pool
        own = picks[row]
        for i in range(len(own)):
            ring, count = ring_and_count(drawable, index[row, i])
            own[i].lane = ring  # Until the next loop, which finds the prefetched bit in the cache.
            own[i].count = count
            prefetch(bit_address(drawable, ring, count))
        for i in range(len(own)):
            ring = own[i].lane
            is_found = low <= ring < high and is_drawable(drawable, ring, own[i].count)
            set_pick(own[i], drawable, ring if is_found else low, own[i].count if is_found else -1)
            all_found &= is_found
    return all_found


@kernel
def _catch_up(rings: RingArrays, drawable: DrawableArrays) -> int:
    """Returns the steps of the poorest pool. After `_NO_ROOM` for another span, or `_UNFINISHED`, run it again.

    A row that is being overwritten may be entered wrongly. It is older than all others, and goes at the next call.
    """
    teams = drawable.teams
    least = 1 << 62
    rows_left = _ROWS_AT_ONCE
    for ring in range(len(drawable.by_ring)):
        own = drawable.by_ring[ring]
        team = ring // drawable.lanes
        lane = own.lane
        cursor = rings.cursors[lane, own.agent]
        high = max(cursor.head - 1, 0)
        oldest = max(cursor.tail, cursor.floor)

        # Pass the steps whose past has been overwritten.
        low = max(oldest, own.low)
        for member in range(teams.shape[1]):
            agent = teams[team, member]
            count = oldest
            while count < min(high, cursor.tail + drawable.lookback[team, member]):
                header = header_of(rings, lane, agent, count)
                if not header.is_step or header.age <= count - cursor.tail:
                    break
                count += 1
            low = max(low, count)
        own.low = low
        high = max(high, low)

        # Drop the spans that are gone, and shorten the oldest that is left.
        while own.first_span < own.end_span and span_of(drawable, ring, own.first_span).stop <= low:
            own.first_span += 1
        first = span_of(drawable, ring, own.first_span)
        if own.first_span < own.end_span and first.start < low:
            first.before += low - first.start
            first.start = low

        # Enter the new rows.
        for count in range(max(own.high, low), high):
            rows_left -= teams.shape[1]
            if rows_left < 0 and count > own.high:
                own.high = count
                return _UNFINISHED
            prefetch(header_address(rings, lane, own.agent, count + 16))
            acted = False
            for member in range(teams.shape[1]):
                header = header_of(rings, lane, teams[team, member], count)
                acted = header.is_step and (drawable.stride == 1 or header.age % drawable.stride == 0)
                if acted:
                    break
            byte = bit_address(drawable, ring, count)
            store_u8(byte, load_u8(byte) & ~(1 << (count & 7)) | acted << (count & 7))
            if not acted:
                continue
            opens = opens_episode(rings, drawable, team, lane, count)
            last = span_of(drawable, ring, own.end_span - 1)
            if opens or own.first_span == own.end_span or last.stop != count:
                if own.end_span - own.first_span > own.span_mask and not widen_spans(drawable, ring):
                    own.high = count
                    return _NO_ROOM
                last = span_of(drawable, ring, own.end_span)
                own.end_span += 1
                own.episodes += opens
                last.start = count
                last.before = own.steps
                last.episode = own.episodes
            last.stop = count + 1
            own.steps += 1
        own.high = high

        first = span_of(drawable, ring, own.first_span)
        own.rows_up_to = high - low
        own.steps_up_to = own.steps - first.before if own.first_span < own.end_span else 0
        if ring % drawable.rings_per_pool:
            own.rows_up_to += drawable.by_ring[ring - 1].rows_up_to
            own.steps_up_to += drawable.by_ring[ring - 1].steps_up_to
        if (ring + 1) % drawable.rings_per_pool == 0:
            least = min(least, own.steps_up_to)
    return least
