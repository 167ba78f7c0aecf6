"""The default: all drawable steps of a pool are equally likely."""

import numpy as np

from marl_replay.kernels import kernel, prefetch, signed, unsigned
from marl_replay.sampling.picks import PICK, Picks
from marl_replay.sampling.randomness import RandomState, advance, below
from marl_replay.sampling.selectors.selection import Fetch, Fetched, Selection, replace_at_risk
from marl_replay.sampling.spans import DrawableArrays, bit_address, bit_of, count_of_step, find_total, set_pick


class Uniform(Selection):
    def draw(self, batch_size: int, fetch: Fetch[Fetched], back: int) -> Fetched:
        return self.reader.attempt(self._pick_and_fetch, batch_size, fetch, back)

    def _pick_and_fetch(self, batch_size: int, fetch: Fetch[Fetched], back: int) -> Fetched:
        self.drawable.require_steps()
        picks = self._pick(batch_size)
        if self.reader.margin:
            self._replace_at_risk(picks, back)
        return fetch(picks, None)

    def _replace_at_risk(self, picks: Picks, back: int) -> None:
        replace_at_risk(self.reader, back, lambda n: [self._pick(n)], picks)

    def _pick(self, n: int) -> Picks:
        picks = np.empty((self.drawable.pools, n), PICK)
        arrays = self.drawable.arrays
        pool = _draw_rows.run_for(picks.size)(arrays, self.random.state, picks, 0)
        while pool < len(picks):
            _draw_steps.run_for(picks.size)(arrays, self.random.state, picks, pool)
            pool = _draw_rows.run_for(picks.size)(arrays, self.random.state, picks, pool + 1)
        return picks


@kernel
def _draw_rows(drawable: DrawableArrays, random: RandomState, picks: Picks, first_pool: int) -> int:
    """Draw a row, and draw again if it is no step. It stops at a pool in which few rows are steps, and returns that."""
    by_ring = drawable.by_ring
    size = drawable.rings_per_pool
    totals = by_ring.rows_up_to
    for pool in range(first_pool, len(picks)):
        own = picks[pool]
        last = by_ring[(pool + 1) * size - 1]
        if not last.steps_up_to or 3 * last.steps_up_to < last.rows_up_to:
            return pool
        state = random[0]
        total = last.rows_up_to
        kept = 0
        while kept < len(own):
            missing = own[kept:]
            for i in range(len(missing)):
                state, fraction = advance(state)
                rank = int(fraction * total)
                ring = find_total(totals, pool * size, size, rank)
                found = by_ring[unsigned(ring)]
                count = found.high - (found.rows_up_to - rank)
                missing[i].lane = ring  # Until the next loop, which finds the prefetched bit in the cache.
                missing[i].count = count
                prefetch(bit_address(drawable, ring, count))
            for i in range(len(missing)):
                ring = missing[i].lane
                count = missing[i].count
                set_pick(own[unsigned(kept)], drawable, ring, count)
                kept += bit_of(drawable, ring, count)
        random[0] = state
    return len(picks)


@kernel
def _draw_steps(drawable: DrawableArrays, random: RandomState, picks: Picks, pool: int) -> None:
    """For one pool: draw a step, and find its span."""
    size = drawable.rings_per_pool
    totals = drawable.by_ring.steps_up_to
    total = totals[(pool + 1) * size - 1]
    for pick in picks[pool]:
        if not total:  # A signal handler has used the sampler just now, so this attempt will not count.
            set_pick(pick, drawable, pool * size, signed(-1))
            continue
        rank = below(random, total)
        ring = find_total(totals, pool * size, size, rank)
        found = drawable.by_ring[unsigned(ring)]
        set_pick(pick, drawable, ring, count_of_step(drawable, ring, found.steps - (found.steps_up_to - rank)))
