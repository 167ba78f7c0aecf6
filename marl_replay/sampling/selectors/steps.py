"""What a `Selector` chooses from."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from marl_replay.common import whole_number
from marl_replay.kernels import Integers, kernel, on_stack, signed, unsigned
from marl_replay.rings import encode_index
from marl_replay.sampling.drawable import DrawableSteps
from marl_replay.sampling.indices import as_index
from marl_replay.sampling.picks import Picks
from marl_replay.sampling.spans import (
    DrawableArrays,
    find_span,
    find_total,
    guess_span,
    halve_spans,
    prefetch_span,
    ring_of,
    span_of,
    spans_to_search,
)

_ALL = 2**62
_LISTED_AT_ONCE = 4096

_SEARCH = np.dtype(
    [
        ("ring", np.uint64),
        ("step", np.int64),  # How many steps the ring has ever had before the one that is looked for.
        ("number", np.int64),  # The first of the spans that may hold it.
        ("size", np.int64),  # How many they are.
    ],
    align=True,
)
_searches = on_stack(_SEARCH, 64)


class Steps:
    """The indices of one pool's drawable steps, as a lazy, read-only sequence in the order of `all()`.

    That order is by agent, then lane, oldest first. `len`, `steps[positions]`, `newest` and `holds` cost no time in
    proportion to the store. It is valid only during the `select` that it was given to.

    Examples:
        >>> class Ends(mr.Selector):
        ...     def select(self, steps, n, rng):
        ...         return np.resize(steps[[0, len(steps) - 1]], n)
        >>> mr.AgentSampler(store, "a", selector=Ends()).sample(4).obs.tolist()
        [0, 2, 0, 2]
    """

    def __init__(self, drawable: DrawableSteps, pool: int, most_per_ring: int = _ALL) -> None:
        self._drawable = drawable
        self._version = drawable.version
        self._pool = pool
        self._most_per_ring = most_per_ring
        self._totals = np.empty(drawable.arrays.rings_per_pool, np.int64)
        self._size = _count_steps.run(drawable.arrays, pool, most_per_ring, self._totals)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, positions: Any) -> Any:
        """The indices at an integer, integers of any shape, a slice or a bool mask, as NumPy would give them."""
        self._check_current()
        if type(positions) is not np.ndarray or positions.dtype.kind != "i":
            positions = self._as_positions(positions)
        index = positions.astype(np.int64, order="C")
        if not _find_steps.run_for(index.size)(self._drawable.arrays, self._pool, self._totals, index.reshape(-1)):
            outside = positions[(positions < -self._size) | (positions >= self._size)]
            raise IndexError(f"Position {outside.flat[0]} is not among these {self._size} steps.")
        return index[()]

    def _as_positions(self, positions: Any) -> np.ndarray:
        if isinstance(positions, slice):
            return np.arange(*positions.indices(self._size))
        array = np.asarray(positions)
        if array.dtype == bool and array.shape == (self._size,):
            return np.flatnonzero(array)
        if array.size and (array.dtype.kind not in "iu" or array.max() >= self._size):
            raise IndexError(f"Positions must be integers below {self._size}, a slice or a mask, not {positions!r}.")
        return array

    def newest(self, k: int) -> "Steps":
        """The same sequence, with only the newest `k` steps of each agent and lane.

        Examples:
            >>> class LastTwo(mr.Selector):
            ...     def select(self, steps, n, rng):
            ...         return np.resize(steps.newest(2)[:], n)
            >>> mr.AgentSampler(store, "a", selector=LastTwo()).sample(4).obs.tolist()
            [1, 2, 1, 2]
        """
        self._check_current()
        return Steps(self._drawable, self._pool, min(whole_number("k", k, 0), self._most_per_ring))

    def holds(self, index: Any) -> np.ndarray:
        """Which of any integers are among these steps: a bool array of the same shape.

        Examples:
            >>> both = mr.AgentSampler(store, ["a", "b"]).indices()
            >>> class Curious(mr.Selector):
            ...     def select(self, steps, n, rng):
            ...         print(steps.holds(both).tolist())
            ...         return steps[:n]
            >>> batch = mr.AgentSampler(store, "a", selector=Curious()).sample(1)
            [True, True, True, False, False, False]
        """
        self._check_current()
        index = as_index(index)
        picks, _ = self._drawable.look_up(index.reshape(1, -1), self._pool)
        if self._most_per_ring < _ALL:
            _drop_older.run(self._drawable.arrays, self._most_per_ring, picks)
        return (picks["count"] >= 0).reshape(index.shape)

    def _check_current(self) -> None:
        if self._version != self._drawable.version:
            raise RuntimeError("These steps were given to an earlier select. Keep their indices instead: steps[:].")

    def __contains__(self, index: int) -> bool:
        return bool(self.holds(index))

    def __iter__(self) -> Iterator[int]:
        for start in range(0, self._size, _LISTED_AT_ONCE):
            yield from self[start : start + _LISTED_AT_ONCE].tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        return f"<{self._size:,} steps>"


@kernel
def _count_steps(drawable: DrawableArrays, pool: int, most_per_ring: int, totals: Integers) -> int:
    """Fill the running totals over the pool's rings, and return the last."""
    total = 0
    before = 0
    for i in range(len(totals)):
        up_to = drawable.by_ring[pool * len(totals) + i].steps_up_to
        total += min(up_to - before, most_per_ring)
        totals[i] = total
        before = up_to
    return total


@kernel
def _find_steps(drawable: DrawableArrays, pool: int, totals: Integers, values: Integers) -> bool:
    """Turn positions into indices, in place. Returns False if one is out of range."""
    keys = drawable.spans.before
    searches = _searches()
    for first in range(0, len(values), len(searches)):
        own = values[first : first + len(searches)]
        for i in range(len(own)):
            position = own[i] + totals[-1] if own[i] < 0 else own[i]
            if not 0 <= position < totals[-1]:
                return False
            within_pool = find_total(totals, signed(0), len(totals), position)
            ring = unsigned(pool * len(totals) + within_pool)
            search = searches[i]
            search.ring = ring
            search.step = drawable.by_ring[ring].steps - (totals[within_pool] - position)
            search.number = guess_span(drawable, ring, keys, search.step)
            for near in (-1, 0, 2):
                prefetch_span(drawable, signed(ring), search.number + near)

        largest = 1
        for search in searches[: len(own)]:
            search.number, search.size = spans_to_search(drawable, search.ring, keys, search.step, search.number)
            largest = max(largest, search.size)

        while largest > 1:  # All searches go on in step, so that their cache misses overlap.
            for search in searches[: len(own)]:
                search.number, search.size = halve_spans(
                    drawable, search.ring, keys, search.step, search.number, search.size
                )
            largest -= largest >> 1

        for i in range(len(own)):
            search = searches[i]
            span = span_of(drawable, search.ring, search.number)
            of_ring = drawable.by_ring[search.ring]
            count = span.start + search.step - span.before
            own[i] = encode_index(of_ring.agent, of_ring.lane, count, drawable.agents, drawable.lanes)
    return True


@kernel
def _drop_older(drawable: DrawableArrays, most_per_ring: int, picks: Picks) -> None:
    """Give the count -1 to each pick that is not among the newest of its ring."""
    for pick in picks[0]:
        if pick.count >= 0:
            ring = ring_of(drawable, pick.agent, pick.lane)
            span = span_of(drawable, ring, find_span(drawable, ring, drawable.spans.start, pick.count))
            if drawable.by_ring[ring].steps - (span.before + pick.count - span.start) > most_per_ring:
                pick.count = -1
