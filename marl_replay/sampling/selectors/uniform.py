"""The default: all drawable steps of a pool are equally likely."""

import numpy as np

from marl_replay.kernels import kernel, prefetch, unsigned
from marl_replay.sampling.picks import PICK, Picks
from marl_replay.sampling.randomness import RandomState, advance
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
        _draw.run_for(picks.size)(self.drawable.arrays, self.random.state, picks)
        return picks


@kernel
def _draw(drawable: DrawableArrays, random: RandomState, picks: Picks) -> None:
    by_ring = drawable.by_ring
    size = drawable.rings_per_pool
    state = random[0]
    for pool in range(len(picks)):
        own = picks[pool]
        last = by_ring[(pool + 1) * size - 1]
        # If most rows are steps, draw a row, and draw again if it is none. If few are, draw a step and find its span.
        draws_rows = 3 * last.steps_up_to >= last.rows_up_to
        totals = by_ring.rows_up_to if draws_rows else by_ring.steps_up_to
        total = last.rows_up_to if draws_rows else last.steps_up_to
        kept = 0
        if not last.steps_up_to:  # A signal handler has used the sampler just now, so this attempt will not count.
            for pick in own:
                set_pick(pick, drawable, pool * size, -1)
            continue
        while kept < len(own):
            missing = own[kept:]
            for i in range(len(missing)):
                state, fraction = advance(state)
                rank = int(fraction * total)
                ring = find_total(totals, pool * size, size, rank)
                found = by_ring[unsigned(ring)]
                if draws_rows:
                    count = found.high - (found.rows_up_to - rank)
                else:
                    count = count_of_step(drawable, ring, found.steps - (found.steps_up_to - rank))
                missing[i].lane = ring  # Until the next loop, which finds the prefetched bit in the cache.
                missing[i].count = count
                prefetch(bit_address(drawable, ring, count))
            for i in range(len(missing)):
                ring = missing[i].lane
                count = missing[i].count
                set_pick(own[unsigned(kept)], drawable, ring, count)
                kept += bit_of(drawable, ring, count)
    random[0] = state
