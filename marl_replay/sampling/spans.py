"""The arrays of `DrawableSteps`, and how kernels search them.

A *ring* here is a team's in one lane, and an agent alone is a team of one. Each ring has a bit per row, which says
if the row is a drawable step, and a *span* for each unbroken run of such steps. An agent's span is a life. A team's
episode is one span, or more if none of its agents acts for a while.
"""

from typing import Annotated, Any

import numpy as np

from marl_replay.kernels import (
    ArrayOf,
    Bound,
    Integers,
    Record,
    Records,
    address_of,
    helper,
    load_u8,
    prefetch,
    shared_helper,
    signed,
    unsigned,
)
from marl_replay.rings import RingArrays, count_of, encode_index, header_of
from marl_replay.schema import ACTED_BEFORE

RING_STEPS = np.dtype(
    [
        ("agent", np.int64),  # The team's first.
        ("lane", np.int64),
        ("low", np.int64),  # The drawable counts are within low <= count < high.
        ("high", np.int64),
        ("first_span", np.int64),  # They lie in the spans with first_span <= number < end_span.
        ("end_span", np.int64),
        ("span_base", np.int64),  # A span is at span_base + (number & span_mask), so the numbers wrap around.
        ("span_mask", np.int64),
        ("steps", np.int64),  # All steps ever seen.
        ("episodes", np.int64),  # All episodes ever seen.
        # Sums over the pool's rings, up to and with this one.
        ("rows_up_to", np.int64),
        ("steps_up_to", np.int64),
        ("episodes_up_to", np.int64),
        ("end_episode", np.int64),  # The number after that of the last whole episode.
    ],
    align=True,
)

SPAN = np.dtype(
    [
        ("start", np.int64),  # Its counts are start <= count < stop.
        ("stop", np.int64),
        ("before", np.int64),  # The ring's steps before it.
        ("episode", np.int64),
    ],
    align=True,
)


class DrawableArrays(Bound):
    by_ring: Annotated[Records, ArrayOf(RING_STEPS)]  # By team, then lane. Each pool has as many as the others.
    spans: Annotated[Records, ArrayOf(SPAN)]  # Each ring has a stretch of its own, of a power of two.
    spans_taken: Integers  # [1]: where the stretches end.
    bits: Annotated[np.ndarray, ArrayOf(np.uint8, 2)]  # [rings, a power of two]. The counts wrap around.
    teams: Annotated[np.ndarray, ArrayOf(np.int64, 2)]  # [teams, members]
    lookback: Annotated[np.ndarray, ArrayOf(np.int64, 2)]  # Likewise: how many rows before a step its fields reach.
    # By the index of a row with the count 0, from `lowest_index` on: the ring that its agent is the first of, or -1.
    ring_of: Integers
    lowest_index: int
    agents: int  # Of the store.
    lanes: int
    rings_per_pool: int
    joint: bool
    n_step: int
    stride: int


@helper
def ring_and_count(drawable: DrawableArrays, index: int) -> tuple[int, int]:
    """For any integer. The ring is -1 if the index is negative, or of an agent that has none."""
    agents = unsigned(drawable.agents)
    lanes = unsigned(drawable.lanes)
    count = count_of(unsigned(index), agents, lanes)
    place = unsigned(index - drawable.lowest_index) - encode_index(unsigned(0), unsigned(0), count, agents, lanes)
    return drawable.ring_of[place] if index >= 0 and place < unsigned(len(drawable.ring_of)) else -1, signed(count)


@shared_helper
def ring_of(drawable: DrawableArrays, agent: Any, lane: Any) -> Any:
    """The ring of the team whose first agent this is."""
    return drawable.ring_of[encode_index(agent, lane, 0, drawable.agents, drawable.lanes) - drawable.lowest_index]


@helper
def bit_address(drawable: DrawableArrays, ring: int, count: int) -> int:
    """The address of the byte with a row's bit."""
    width = drawable.bits.shape[1]
    return address_of(drawable.bits) + ring * width + (count >> 3 & width - 1)


@helper
def bit_of(drawable: DrawableArrays, ring: int, count: int) -> int:
    """Whether a row is a drawable step. Its count must be within the ring's `low` and `high`."""
    return load_u8(bit_address(drawable, ring, count)) >> (count & 7) & 1


@helper
def is_drawable(drawable: DrawableArrays, ring: int, count: int) -> bool:
    """For any count."""
    own = drawable.by_ring[ring]
    return own.low <= count < own.high and bit_of(drawable, ring, count) != 0


@helper
def _place_of_span(drawable: DrawableArrays, ring: int, number: int) -> int:
    own = drawable.by_ring[ring]
    return unsigned(own.span_base + (number & own.span_mask))


@helper
def span_of(drawable: DrawableArrays, ring: int, number: int) -> Record:
    return drawable.spans[_place_of_span(drawable, ring, number)]


@helper
def prefetch_span(drawable: DrawableArrays, ring: int, number: int) -> None:
    prefetch(address_of(drawable.spans) + signed(_place_of_span(drawable, ring, number)) * drawable.spans.strides[0])


@helper
def widen_spans(drawable: DrawableArrays, ring: int) -> bool:
    """Move a ring's spans to a new stretch of twice the size. Returns False if there is no room for one."""
    own = drawable.by_ring[ring]
    base = drawable.spans_taken[0]
    mask = 2 * own.span_mask + 1
    if base + mask >= len(drawable.spans):
        return False
    for number in range(own.first_span, own.end_span):
        drawable.spans[base + (number & mask)] = span_of(drawable, ring, number)
    drawable.spans_taken[0] = base + mask + 1
    own.span_base = base
    own.span_mask = mask
    return True


@helper
def guess_span(drawable: DrawableArrays, ring: int, keys: np.ndarray, value: int) -> int:
    """What `find_span` would answer if all spans were equally long."""
    first = drawable.by_ring[ring].first_span
    last = drawable.by_ring[ring].end_span - 1
    least = keys[_place_of_span(drawable, ring, first)]
    most = keys[_place_of_span(drawable, ring, last)]
    if not least <= value < most:
        return last
    return first + int((value - least) / (most - least) * (last - first))


@helper
def spans_to_search(drawable: DrawableArrays, ring: int, keys: np.ndarray, value: int, guess: int) -> tuple[int, int]:
    """The first of some spans, and how many they are, among which the answer of `find_span` is.

    A good guess spares most of the cache misses.
    """
    first = drawable.by_ring[ring].first_span
    end = drawable.by_ring[ring].end_span
    low = max(guess - 1, first)
    high = min(guess + 2, end - 1)
    if (keys[_place_of_span(drawable, ring, low)] <= value) & (value < keys[_place_of_span(drawable, ring, high)]):
        return low, high - low
    if value >= keys[_place_of_span(drawable, ring, end - 1)]:
        return end - 1, 1
    return first, end - first


@helper
def halve_spans(
    drawable: DrawableArrays, ring: int, keys: np.ndarray, value: int, number: int, size: int
) -> tuple[int, int]:
    """Of the `size` spans from `number` on, the half in which the answer of `find_span` is."""
    half = size >> 1
    return number + half * (keys[_place_of_span(drawable, ring, number + half)] <= value), size - half


@helper
def find_span(drawable: DrawableArrays, ring: int, keys: np.ndarray, value: int) -> int:
    """The number of the ring's last span whose key is at most `value`. `keys` is one field of the spans."""
    number, size = spans_to_search(drawable, ring, keys, value, guess_span(drawable, ring, keys, value))
    while size > 1:
        number, size = halve_spans(drawable, ring, keys, value, number, size)
    return number


@helper
def count_of_step(drawable: DrawableArrays, ring: int, step: int) -> int:
    """The count of a drawable step, given how many steps its ring has ever had before it."""
    span = span_of(drawable, ring, find_span(drawable, ring, drawable.spans.before, step))
    return span.start + step - span.before


@helper
def find_total(totals: np.ndarray, first: int, size: int, rank: int) -> int:
    """Among the `size` running totals from `first` on, the position of the first that exceeds `rank`."""
    while size > 1:
        half = size >> 1
        first += half * (totals[first + half - 1] <= rank)
        size -= half
    return first


@helper
def set_pick(pick: Record, drawable: DrawableArrays, ring: int, count: int) -> None:
    own = drawable.by_ring[unsigned(ring)]
    pick.agent = own.agent
    pick.lane = own.lane
    pick.count = count
    pick.limit = drawable.n_step


@helper
def opens_episode(rings: RingArrays, drawable: DrawableArrays, team: int, lane: int, count: int) -> bool:
    """Whether this step is the first of its life or, for a team, of its episode."""
    for member in range(drawable.teams.shape[1]):
        header = header_of(rings, lane, drawable.teams[team, member], count)
        if header.status & ACTED_BEFORE if drawable.joint else header.age:
            return False
    return True
