"""One 8-ary sum tree of priorities per pool.

A leaf is a row: `ring * ring_size + count % ring_size`, with rings counted within the pool. Every inner node is
recomputed as the sum of its eight children, never adjusted by a difference. So rounding cannot build up, and a tree
is a function of its leaves alone.
"""

from typing import Annotated, Any

import numpy as np

from marl_replay.kernels import (
    ArrayOf,
    Bound,
    Floats,
    Integers,
    address_of,
    helper,
    kernel,
    load_f64,
    prefetch,
    shared_helper,
    signed,
    unsigned,
)
from marl_replay.sampling.drawable import DrawableSteps
from marl_replay.sampling.picks import Picks
from marl_replay.sampling.randomness import RandomState, advance
from marl_replay.sampling.spans import DrawableArrays, bit_address, bit_of, is_drawable, ring_and_count, set_pick

# Priorities are kept within these, so that no drawable step has none and no sum overflows.
LEAST = 1e-290
MOST = 1e290

# What `set_priorities` refuses.
FOREIGN = 1
NOT_FINITE = 2

ByPool = Annotated[np.ndarray, ArrayOf(np.float64, 2)]
_ENTERED = np.dtype([("low", np.int64), ("high", np.int64)], align=True)
UPDATE = np.dtype([("ring", np.int64), ("count", np.int64), ("pool", np.int64), ("leaf", np.int64)], align=True)


class SumTrees(Bound):
    nodes: ByPool  # Each tree's levels one after the other, leaves first.
    levels: Integers  # Where each level begins, and where the last ends.
    entered: Annotated[np.ndarray, ArrayOf(_ENTERED)]  # By ring: its leaves stand for low <= count < high.
    highest: Floats  # By pool: the highest priority ever given.
    ring_size: int


def empty_trees(steps: DrawableSteps) -> SumTrees:
    drawable = steps.arrays
    ring_size = steps.reader.schema.ring_size
    rings = len(drawable.by_ring)
    pools = rings // drawable.rings_per_pool
    sizes = [_in_eights(drawable.rings_per_pool * ring_size)]
    while sizes[-1] > 8:
        sizes.append(_in_eights(sizes[-1] // 8))
    return SumTrees(
        nodes=steps.zeros_by_row((pools, sum(sizes)), np.float64),
        levels=np.cumsum([0, *sizes]),
        entered=np.zeros(rings, _ENTERED),
        highest=np.ones(pools),
        ring_size=ring_size,
    )


def _in_eights(size: int) -> int:
    return size + -size % 8


@shared_helper
def leaf_of(ring: Any, count: Any, rings_per_pool: int, ring_size: int) -> tuple[Any, Any]:
    """A row's pool, and its leaf there."""
    return ring // rings_per_pool, ring % rings_per_pool * ring_size + count % ring_size


@helper
def _sum_of_two(address: int) -> float:
    return load_f64(address) + load_f64(address + 8)


@helper
def _sum_of_eight(address: int) -> float:
    return _sum_of_two(address) + _sum_of_two(address + 16) + _sum_of_two(address + 32) + _sum_of_two(address + 48)


@helper
def _find_child(address: int, mass: float) -> tuple[int, float]:
    """Of the eight nodes at an address, the offset of the one in which `mass` falls, and how far into it."""
    child = address
    for half in (32, 16, 8):
        if half == 32:
            lower = _sum_of_two(child) + _sum_of_two(child + 16)
        else:
            lower = _sum_of_two(child) if half == 16 else load_f64(child)
        is_upper = mass >= lower
        child += half * is_upper
        mass -= lower * is_upper
    while load_f64(child) == 0:  # Rounding has carried the draw past the last child with weight.
        child -= 8
    return child - address, mass


@helper
def _sum_above(trees: SumTrees, pool: int, first: int, stop: int) -> None:
    """Recompute all above the leaves `first <= leaf < stop`."""
    tree = trees.nodes[pool]
    for level in range(1, len(trees.levels) - 1):
        first >>= 3
        stop = (stop + 7) >> 3
        children = address_of(tree) + 8 * trees.levels[level - 1]
        for node in range(first, stop):
            tree[trees.levels[level] + node] = _sum_of_eight(children + 64 * node)


@kernel
def settle_leaves(trees: SumTrees, drawable: DrawableArrays) -> None:
    """After the entered leaves were set from elsewhere: give a priority to exactly the drawable steps, and sum up."""
    for ring in range(len(drawable.by_ring)):
        count = trees.entered[ring].low
        while count < trees.entered[ring].high:
            pool, leaf = leaf_of(ring, count, drawable.rings_per_pool, trees.ring_size)
            size = min(trees.entered[ring].high - count, trees.ring_size - count % trees.ring_size)
            for i in range(size):
                priority = trees.nodes[pool, leaf + i]
                priority = max(priority, LEAST) if priority else trees.highest[pool]
                trees.nodes[pool, leaf + i] = priority if bit_of(drawable, ring, count + i) else 0.0
            _sum_above(trees, pool, leaf, leaf + size)
            count += size


@kernel
def enter_steps(trees: SumTrees, drawable: DrawableArrays) -> None:
    """Take out the steps that are gone, and put in the new ones with their pool's highest priority."""
    for ring in range(len(drawable.by_ring)):
        now = drawable.by_ring[ring]
        entered = trees.entered[ring]
        for is_new in range(2):  # First what is gone, since new rows take the same leaves.
            count = max(entered.high, now.low) if is_new else entered.low
            stop = now.high if is_new else min(entered.high, now.low)
            while count < stop:
                pool, leaf = leaf_of(ring, count, drawable.rings_per_pool, trees.ring_size)
                size = min(stop - count, trees.ring_size - count % trees.ring_size)
                for i in range(size):
                    is_step = is_new and bit_of(drawable, ring, count + i)
                    trees.nodes[pool, leaf + i] = trees.highest[pool] if is_step else 0.0
                _sum_above(trees, pool, leaf, leaf + size)
                count += size
        entered.low = now.low
        entered.high = now.high


@kernel
def draw_leaves(
    trees: SumTrees, drawable: DrawableArrays, random: RandomState, picks: Picks, priorities: ByPool
) -> None:
    """Walk down one level at a time for the whole batch, so that its cache misses overlap.

    On the way, a pick's `count` is its node's offset in the level, and its priority is the mass that is left.
    """
    levels = trees.levels
    state = random[0]
    for pool in range(len(picks)):
        tree = address_of(trees.nodes[pool])
        own = picks[pool]
        mass = priorities[pool]
        total = _sum_of_eight(tree + 8 * levels[-2])
        if not total:  # A signal handler has used the sampler just now, so this attempt will not count.
            for pick in own:
                set_pick(pick, drawable, pool * drawable.rings_per_pool, -1)
            continue
        for i in range(len(own)):
            state, fraction = advance(state)
            own[i].count = 0
            mass[i] = fraction * total
        for level in range(len(levels) - 2, -1, -1):
            here = tree + 8 * levels[level]
            lower = tree + 8 * levels[max(level - 1, 0)]
            for i in range(len(own)):
                first = 8 * own[i].count
                child, mass[i] = _find_child(here + first, mass[i])
                own[i].count = first + child
                if level:
                    prefetch(lower + 8 * (first + child))
        for i in range(len(own)):
            mass[i] = load_f64(tree + own[i].count)
            within_pool, place = divmod(unsigned(own[i].count >> 3), unsigned(trees.ring_size))
            ring = pool * drawable.rings_per_pool + signed(within_pool)
            low = drawable.by_ring[unsigned(ring)].low
            set_pick(own[i], drawable, ring, low + (signed(place) - low) % trees.ring_size)
    random[0] = state


@kernel
def get_priorities(trees: SumTrees, drawable: DrawableArrays, index: Integers, priorities: Floats) -> None:
    """For any integers. What is no drawable step has 0."""
    for i in range(len(index)):
        ring, count = ring_and_count(drawable, index[i])
        priorities[i] = 0
        if ring >= 0 and drawable.by_ring[ring].low <= count < drawable.by_ring[ring].high:
            pool, leaf = leaf_of(ring, count, drawable.rings_per_pool, trees.ring_size)
            priorities[i] = trees.nodes[pool, leaf]


@kernel
def set_priorities(
    trees: SumTrees,
    drawable: DrawableArrays,
    index: Integers,
    errors: Floats,
    alpha: float,
    epsilon: float,
    updates: Annotated[np.ndarray, ArrayOf(UPDATE)],
) -> int:
    """Check all, and then change the trees. `errors` become the priorities. Returns what it refuses, or 0."""
    for i in range(len(index)):
        ring, count = ring_and_count(drawable, index[i])
        if ring < 0:
            return FOREIGN
        if not abs(errors[i]) < np.inf:
            return NOT_FINITE
        pool, leaf = leaf_of(
            unsigned(ring), unsigned(count), unsigned(drawable.rings_per_pool), unsigned(trees.ring_size)
        )
        update = updates[i]
        update.ring = ring
        update.count = count
        update.pool = pool
        update.leaf = leaf
        prefetch(bit_address(drawable, update.ring, update.count))
        prefetch(address_of(trees.nodes[pool]) + 8 * update.leaf)
        errors[i] = max((abs(errors[i]) + epsilon) ** alpha, LEAST)
        if not errors[i] <= MOST:
            return NOT_FINITE

    for i in range(len(updates)):
        update = updates[i]
        if is_drawable(drawable, update.ring, update.count):
            pool = unsigned(update.pool)
            trees.nodes[pool, unsigned(update.leaf)] = errors[i]
            trees.highest[pool] = max(trees.highest[pool], errors[i])
    for level in range(1, len(trees.levels) - 1):  # Above a leaf that was passed over, the sums stay what they are.
        here = trees.levels[level]
        lower = 8 * trees.levels[level - 1]
        for i in range(len(updates)):
            tree = trees.nodes[unsigned(updates[i].pool)]
            node = updates[i].leaf >> 3 * level
            tree[unsigned(here + node)] = _sum_of_eight(address_of(tree) + lower + 64 * node)
    return 0
