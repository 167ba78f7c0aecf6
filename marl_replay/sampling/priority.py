"""Prioritised choice, on one 8-ary sum tree per pool.

A leaf is a row: `track * block + count % block`. Every inner node is recomputed as the sum of its eight children,
never adjusted by a difference, so rounding cannot build up and a tree is a function of its leaves alone.
"""

from typing import Any

import numpy as np

from marl_replay._native import helper, kernel, prefetch
from marl_replay.sampling.catalog import HIGH, LOW, ON_LANE, OWNER, Catalog, is_drawable
from marl_replay.sampling.options import Priority
from marl_replay.sampling.picks import AGENT, COUNT, LANE, LIMIT, uniform
from marl_replay.store.memory import zeros
from marl_replay.store.spaces import to_numpy

# Priorities are kept within these, so that no drawable step has none and no sum overflows.
_LEAST, _MOST = 1e-290, 1e290
_FOREIGN, _NOT_FINITE = 1, 2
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
        priorities, nodes = np.empty(len(index)), np.empty((len(index), 2), np.int64)
        lanes = catalog.core.lanes
        fault = _price(index, errors, options.alpha, options.epsilon, catalog.first_track, lanes, priorities, nodes)
        if fault == _FOREIGN:
            raise ValueError("index holds a value that is not from this sampler's batches. No priority was changed.")
        if fault:
            raise ValueError(_BAD_ERRORS)
        self.enter()
        _update(self.trees, self.levels, self.block, self.highest, catalog.tracks, catalog.bits, priorities, nodes)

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
    """Both as flat arrays, int64 and float64."""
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
def _sum_children(tree: np.ndarray, levels: np.ndarray, level: int, node: int) -> None:
    at = levels[level - 1] + 8 * node
    left = (tree[at] + tree[at + 1]) + (tree[at + 2] + tree[at + 3])
    tree[levels[level] + node] = left + (tree[at + 4] + tree[at + 5]) + (tree[at + 6] + tree[at + 7])


@kernel
def _sum_range(tree: np.ndarray, levels: np.ndarray, first: int, stop: int) -> None:
    """Recompute all above the leaves `first <= leaf < stop`."""
    for level in range(1, len(levels) - 1):
        first, stop = first >> 3, (stop + 7) >> 3
        for node in range(first, stop):
            _sum_children(tree, levels, level, node)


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
        tree, total = trees[pool], 0.0
        for child in range(8):
            total += tree[len(tree) - 8 + child]
        for i in range(picks.shape[1]):
            picks[pool, i, COUNT], mass[pool, i] = 0, uniform(random) * total
        for level in range(len(levels) - 2, -1, -1):
            for i in range(picks.shape[1]):
                at, left = levels[level] + 8 * picks[pool, i, COUNT], mass[pool, i]
                chosen, running, passed = 0, 0.0, 0.0
                for child in range(7):
                    running += tree[at + child]
                    chosen += running <= left
                    passed = max(passed, running * (running <= left))
                while tree[at + chosen] == 0:  # Rounding has carried the draw past the last child with weight.
                    chosen -= 1
                node = picks[pool, i, COUNT] = 8 * picks[pool, i, COUNT] + chosen
                mass[pool, i] = left - passed
                prefetch(np.int64(tree.ctypes.data) + 8 * (levels[max(level - 1, 0)] + 8 * node))
        for i in range(picks.shape[1]):
            leaf = picks[pool, i, COUNT]
            k = pool * per_pool + leaf // block
            picks[pool, i, AGENT], picks[pool, i, LANE] = tracks[k, OWNER], tracks[k, ON_LANE]
            picks[pool, i, COUNT], picks[pool, i, LIMIT] = (tracks[k, LOW] + (leaf - tracks[k, LOW]) % block, n_step)
            mass[pool, i] = tree[leaf]


@kernel
def _price(
    index: np.ndarray,
    errors: np.ndarray,
    alpha: float,
    epsilon: float,
    first_track: np.ndarray,
    lanes: int,
    priorities: np.ndarray,
    steps: np.ndarray,
) -> int:
    """Turn errors into `priorities`, and indices into `steps` of (track, count). Returns a fault, or 0."""
    for i in range(len(index)):
        count, place = divmod(index[i], len(first_track) * lanes)
        agent, lane = divmod(place, lanes)
        if count < 0 or first_track[agent] < 0:
            return _FOREIGN
        steps[i, 0], steps[i, 1] = first_track[agent] + lane, count
        priorities[i] = max((abs(errors[i]) + epsilon) ** alpha, _LEAST)
        if not (abs(errors[i]) < np.inf and priorities[i] <= _MOST):
            return _NOT_FINITE
    return 0


@kernel
def _update(
    trees: np.ndarray,
    levels: np.ndarray,
    block: int,
    highest: np.ndarray,
    tracks: np.ndarray,
    bits: np.ndarray,
    priorities: np.ndarray,
    steps: np.ndarray,
) -> None:
    per_pool, kept = len(tracks) // len(trees), 0
    for i in range(len(steps)):
        k, count = steps[i, 0], steps[i, 1]
        if tracks[k, LOW] <= count < tracks[k, HIGH] and is_drawable(bits, k, count):
            pool, leaf = k // per_pool, k % per_pool * block + count % block
            trees[pool, leaf] = priorities[i]
            highest[pool] = max(highest[pool], priorities[i])
            steps[kept, 0], steps[kept, 1] = pool, leaf
            kept += 1
    for level in range(1, len(levels) - 1):
        for i in range(kept):
            _sum_children(trees[steps[i, 0]], levels, level, steps[i, 1] >> 3 * level)
