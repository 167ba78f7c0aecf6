"""Prioritised choice, on one 8-ary sum tree per pool.

A leaf is a row: `track * block + count % block`. Every inner node is recomputed as the sum of its eight children,
never adjusted by a difference, so rounding cannot build up and a tree is a function of its leaves alone.
"""

from typing import Any

import numpy as np

from marl_replay._native import helper, kernel, load_f64, prefetch, store_f64, unsigned
from marl_replay.sampling.catalog import HIGH, LOW, ON_LANE, OWNER, Catalog, bit_of, is_drawable
from marl_replay.sampling.options import Priority
from marl_replay.sampling.picks import AGENT, COUNT, LANE, LIMIT, advance
from marl_replay.store.memory import zeros
from marl_replay.store.spaces import to_numpy

# Priorities are kept within these, so that no drawable step has none and no sum overflows.
_LEAST, _MOST = 1e-290, 1e290
_FOREIGN, _NOT_FINITE = 1, 2
_TRACK, _COUNT, _POOL, _LEAF = range(4)  # What an update works out for each index.
_BAD_ERRORS = "errors holds a NaN, or an infinite or overflowing value. No priority was changed."


class Priorities:
    def __init__(self, catalog: Catalog, options: Priority) -> None:
        self.catalog, self.options, self.beta = catalog, options, options.beta
        self.block = catalog.core.block
        sizes = [-(-len(catalog.tracks) // catalog.pools * self.block // 8) * 8]
        while sizes[-1] > 8:
            sizes.append(-(-sizes[-1] // 64) * 8)
        self.levels = np.cumsum([0, *sizes])
        """Where each level begins in a tree, leaves first, and where the last ends."""
        self.trees = zeros((catalog.pools, int(self.levels[-1])), np.float64, len(catalog.tracks))
        self.entered = np.zeros((len(catalog.tracks), 2), np.int64)
        """For each track, the counts `low <= count < high` that the leaves stand for."""
        self.highest = np.ones(catalog.pools)
        self._version = -1

    def enter(self) -> None:
        """Take out the steps that are gone, and put in the new ones. The catalog must be fresh."""
        catalog = self.catalog
        if self._version != catalog.version:
            _enter(self.trees, self.levels, self.block, self.entered, self.highest, catalog.tracks, catalog.bits)
            self._version = catalog.version

    def totals(self) -> np.ndarray:
        return self.trees[:, -8:].sum(1)

    def draw(self, random: np.ndarray, n_step: int, picks: np.ndarray) -> np.ndarray:
        """Fill `picks`, and return their priorities."""
        self.enter()
        priorities = np.empty(picks.shape[:2])
        _draw(self.trees, self.levels, self.block, self.catalog.tracks, random, n_step, picks, priorities)
        return priorities

    def update(self, index: Any, errors: Any) -> None:
        index, errors = checked_update(index, errors)
        catalog, options = self.catalog, self.options
        self.enter()
        fault = _update(
            self.trees, self.levels, self.block, self.highest, catalog.tracks, catalog.first_track, catalog.core.lanes,
            catalog.bits, index, errors, options.alpha, options.epsilon, np.empty((len(index), 4), np.int64),
        )  # fmt: skip
        if fault == _FOREIGN:
            raise ValueError("index holds a value that is not from this sampler's batches. No priority was changed.")
        if fault:
            raise ValueError(_BAD_ERRORS)

    def _leaves(self) -> tuple[np.ndarray, np.ndarray]:
        """The pool and the leaf of every count that has been entered, track by track."""
        sizes, per_pool = self.entered[:, 1] - self.entered[:, 0], len(self.entered) // self.catalog.pools
        track = np.arange(len(sizes)).repeat(sizes)
        count = np.arange(len(track)) + (self.entered[:, 1] - sizes.cumsum())[track]
        return track // per_pool, track % per_pool * self.block + count % self.block

    def state(self) -> dict[str, Any]:
        """Plain Python values only, which `torch.load(weights_only=True)` accepts."""
        return {
            "beta": self.beta,
            "highest": self.highest.tolist(),
            "entered": self.entered.tolist(),
            "priorities": self.trees[self._leaves()].astype("<f8").tobytes() or None,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Fill a new instance. The store may have another capacity than the one the state was taken from."""
        entered = np.array(state["entered"], np.int64).reshape(self.entered.shape)
        values, sizes = np.frombuffer(state["priorities"] or b"", "<f8"), entered[:, 1] - entered[:, 0]
        if len(values) != sizes.sum() or not ((values >= 0) & (values <= _MOST)).all():
            raise ValueError("its priorities are damaged")
        self.beta, self.highest[:] = float(state["beta"]), state["highest"]
        self.entered[:, 0], self.entered[:, 1] = (np.maximum(entered[:, 0], entered[:, 1] - self.block), entered[:, 1])
        from_end = sizes.cumsum().repeat(sizes) - np.arange(len(values))
        self.trees[self._leaves()] = values[from_end <= self.block]
        for tree in self.trees:
            _sum_range(tree, self.levels, 0, self.levels[1])


def checked_update(index: Any, errors: Any) -> tuple[np.ndarray, np.ndarray]:
    """Both as new flat arrays, int64 and float64."""
    index, errors = to_numpy(index), to_numpy(errors)
    if index.shape != errors.shape:
        raise ValueError(f"errors has shape {errors.shape}, but index has {index.shape}. No priority was changed.")
    if index.size and (index.dtype.kind not in "iu" or errors.dtype.kind not in "biuf"):
        raise ValueError(f"index must hold integers and errors numbers, not {index.dtype} and {errors.dtype}.")
    return index.astype(np.int64, order="C").ravel(), errors.astype(np.float64, order="C").ravel()


def check_errors(errors: np.ndarray, options: Priority) -> None:
    with np.errstate(over="ignore"):
        largest = np.abs(errors).max(initial=0)
        if not (np.isfinite(largest) and (largest + options.epsilon) ** options.alpha <= _MOST):
            raise ValueError(_BAD_ERRORS)


@kernel
def weigh(priorities: np.ndarray, beta: float, weights: np.ndarray) -> None:
    """Importance weights, each pool's against its own least priority."""
    for pool in range(len(priorities)):
        least = np.inf
        for i in range(priorities.shape[1]):
            least = min(least, priorities[pool, i])
        for i in range(priorities.shape[1]):
            weights[pool, i] = (least / priorities[pool, i]) ** beta


@helper
def _two(at: int) -> float:
    """The sum of the two nodes at an address."""
    return load_f64(at) + load_f64(at + 8)


@helper
def _eight(at: int) -> float:
    return _two(at) + _two(at + 16) + _two(at + 32) + _two(at + 48)


@helper
def _child(at: int, mass: float) -> tuple[int, float]:
    """Of the eight nodes at an address, the one in which `mass` falls, and how far into it. It halves them thrice."""
    child = at
    for half in (32, 16, 8):
        lower = _two(child) + _two(child + 16) if half == 32 else _two(child) if half == 16 else load_f64(child)
        upper = mass >= lower
        child, mass = child + half * upper, mass - lower * upper
    while load_f64(child) == 0:  # Rounding has carried the draw past the last child with weight.
        child -= 8
    return child - at, mass


@kernel
def _sum_range(tree: np.ndarray, levels: np.ndarray, first: int, stop: int) -> None:
    """Recompute all above the leaves `first <= leaf < stop`."""
    for level in range(1, len(levels) - 1):
        first, stop = first >> 3, (stop + 7) >> 3
        for node in range(first, stop):
            tree[levels[level] + node] = _eight(np.int64(tree.ctypes.data) + 8 * (levels[level - 1] + 8 * node))


@kernel
def _enter(
    trees: np.ndarray,
    levels: np.ndarray,
    block: int,
    entered: np.ndarray,
    highest: np.ndarray,
    tracks: np.ndarray,
    bits: np.ndarray,
) -> None:
    per_pool = len(tracks) // len(trees)
    for k in range(len(tracks)):
        pool, base = k // per_pool, k % per_pool * block
        low, high = tracks[k, LOW], tracks[k, HIGH]
        for new in range(2):  # First what is gone, since new rows take the same leaves.
            count = max(entered[k, 1], low) if new else entered[k, 0]
            stop = high if new else min(entered[k, 1], low)
            while count < stop:
                leaf = count % block
                size = min(stop - count, block - leaf)
                for i in range(size):
                    trees[pool, base + leaf + i] = highest[pool] if new and is_drawable(bits, k, count + i) else 0.0
                _sum_range(trees[pool], levels, base + leaf, base + leaf + size)
                count += size
        entered[k, 0], entered[k, 1] = low, high


@kernel
def _draw(
    trees: np.ndarray,
    levels: np.ndarray,
    block: int,
    tracks: np.ndarray,
    random: np.ndarray,
    n_step: int,
    picks: np.ndarray,
    mass: np.ndarray,
) -> None:
    """Walk down one level at a time for the whole batch, so that its cache misses overlap."""
    per_pool = len(tracks) // len(trees)
    for pool in range(len(trees)):
        tree, own, left, state = np.int64(trees[pool].ctypes.data), picks[pool], mass[pool], random[0]
        total = _eight(tree + 8 * levels[-2])
        for i in range(len(own)):
            state, fraction = advance(state)
            own[i, COUNT], left[i] = 0, fraction * total  # Until the end, COUNT is a node's byte in its level.
        random[0] = state
        for level in range(len(levels) - 2, -1, -1):
            here, lower = tree + 8 * levels[level], tree + 8 * levels[max(level - 1, 0)]
            for i in range(len(own)):
                first = 8 * own[i, COUNT]
                child, left[i] = _child(here + first, left[i])
                own[i, COUNT] = first + child
                if level:
                    prefetch(lower + 8 * (first + child))
        for i in range(len(own)):
            track, place = divmod(unsigned(own[i, COUNT] >> 3), unsigned(block))
            k, left[i] = unsigned(pool * per_pool) + track, load_f64(tree + own[i, COUNT])
            own[i, AGENT], own[i, LANE], own[i, LIMIT] = tracks[k, OWNER], tracks[k, ON_LANE], n_step
            own[i, COUNT] = tracks[k, LOW] + (np.int64(place) - tracks[k, LOW]) % block


@kernel
def _update(
    trees: np.ndarray,
    levels: np.ndarray,
    block: int,
    highest: np.ndarray,
    tracks: np.ndarray,
    first_track: np.ndarray,
    lanes: int,
    bits: np.ndarray,
    index: np.ndarray,
    errors: np.ndarray,
    alpha: float,
    epsilon: float,
    steps: np.ndarray,
) -> int:
    """Check all, then change the trees. `errors` becomes the priorities. Returns a fault, or 0."""
    per_pool = unsigned(len(tracks) // len(trees))
    for i in range(len(index)):
        count, place = divmod(unsigned(index[i]), unsigned(len(first_track) * lanes))
        agent, lane = divmod(place, unsigned(lanes))
        if index[i] < 0 or first_track[agent] < 0:
            return _FOREIGN
        if not abs(errors[i]) < np.inf:
            return _NOT_FINITE
        k = unsigned(first_track[agent]) + lane
        pool, leaf = k // per_pool, k % per_pool * unsigned(block) + count % unsigned(block)
        steps[i, _TRACK], steps[i, _COUNT], steps[i, _POOL], steps[i, _LEAF] = k, count, pool, leaf
        prefetch(bit_of(bits, steps[i, _TRACK], steps[i, _COUNT]))
        prefetch(np.int64(trees[pool].ctypes.data) + 8 * steps[i, _LEAF])
        errors[i] = max((abs(errors[i]) + epsilon) ** alpha, _LEAST)
        if not errors[i] <= _MOST:
            return _NOT_FINITE

    for i in range(len(steps)):
        track, row, pool = steps[i, _TRACK], steps[i, _COUNT], unsigned(steps[i, _POOL])
        if tracks[track, LOW] <= row < tracks[track, HIGH] and is_drawable(bits, track, row):
            trees[pool, unsigned(steps[i, _LEAF])] = errors[i]
            highest[pool] = max(highest[pool], errors[i])
    for level in range(1, len(levels) - 1):  # Above a leaf that was passed over, the sums stay what they are.
        here, lower = 8 * levels[level], 8 * levels[level - 1]
        for i in range(len(steps)):
            tree, node = np.int64(trees[unsigned(steps[i, _POOL])].ctypes.data), steps[i, _LEAF] >> 3 * level
            store_f64(tree + here + 8 * node, _eight(tree + lower + 64 * node))
    return 0
