"""Drawing in proportion to priorities."""

import sys
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from marl_replay.common import number_between
from marl_replay.kernels import ArrayOf, kernel
from marl_replay.sampling.drawable import DrawableSteps, ranges
from marl_replay.sampling.picks import PICK, Picks
from marl_replay.sampling.randomness import RandomStream
from marl_replay.sampling.selectors import sum_tree
from marl_replay.sampling.selectors.selection import (
    BAD_ERRORS,
    FOREIGN_INDEX,
    Fetch,
    Fetched,
    Selection,
    replace_at_risk,
)


@dataclass(frozen=True, kw_only=True)
class Priority:
    """Draw a step in proportion to `(abs(error) + epsilon) ** alpha`.

    `batch.weight` is `(priority / least priority in the batch) ** -beta`. Anneal it through `sampler.beta`.

    Give it to a sampler as `priority=`. See docs/sampling.md#priorities.

    Args:
        alpha: how much the errors count. With 0, all steps are equally likely.
        beta: the first exponent of the importance weights.
        epsilon: it keeps a step whose error is 0 drawable.

    Examples:
        >>> sampler = mr.AgentSampler(store, "a", priority=mr.Priority(alpha=1, beta=1, epsilon=0), seed=0)
        >>> sampler.update_priorities(sampler.indices(), [1.0, 2.0, 4.0])
        >>> batch = sampler.sample(100)
        >>> sorted(set(zip(batch.obs.tolist(), batch.weight.tolist())))
        [(0, 1.0), (1, 0.5), (2, 0.25)]
    """

    alpha: float = 0.6
    beta: float = 0.4
    epsilon: float = 1e-6

    def __post_init__(self) -> None:
        for name in ("alpha", "beta", "epsilon"):
            object.__setattr__(self, name, number_between(name, getattr(self, name), 0, sys.float_info.max))


class Prioritized(Selection):
    learns = True

    def __init__(self, drawable: DrawableSteps, random: RandomStream, options: Priority) -> None:
        super().__init__(drawable, random)
        self.options = options
        self.beta = options.beta
        self._trees = sum_tree.empty_trees(drawable)
        self._version = -1

    @property
    def highest(self) -> np.ndarray:
        """For each pool, the priority with which new steps enter. It may be raised in place."""
        return self._trees.highest

    def _catch_up(self) -> None:
        self.drawable.catch_up()
        if self._version != self.drawable.version:
            sum_tree.enter_steps.run(self._trees, self.drawable.arrays)
            self._version = self.drawable.version

    def totals(self) -> np.ndarray:
        """For each pool, the sum of its priorities."""
        with self.reader.lock:
            self.reader.refresh()
            self._catch_up()
            return self._trees.nodes[:, -8:].sum(1)

    def draw(self, batch_size: int, fetch: Fetch[Fetched], back: int) -> Fetched:
        return self.reader.attempt(self._pick_and_fetch, batch_size, fetch, back)

    def _pick_and_fetch(self, batch_size: int, fetch: Fetch[Fetched], back: int) -> Fetched:
        self.drawable.require_steps()
        self._catch_up()
        picks, priorities = self._pick(batch_size)
        if self.reader.margin:
            replace_at_risk(self.reader, back, self._pick, picks, priorities)
        return fetch(picks, importance_weights(priorities, self.beta))

    def _pick(self, n: int) -> tuple[Picks, np.ndarray]:
        """Also returns their priorities."""
        picks = np.empty((self.drawable.pools, n), PICK)
        priorities = np.empty(picks.shape)
        draw_leaves = sum_tree.draw_leaves.run_for(picks.size)
        draw_leaves(self._trees, self.drawable.arrays, self.random.state, picks, priorities)
        return picks, priorities

    def update(self, index: np.ndarray, errors: np.ndarray) -> None:
        options = self.options
        updates = np.empty(len(index), sum_tree.UPDATE)
        with self.reader.lock:
            self.reader.refresh()
            self._catch_up()
            fault = sum_tree.set_priorities.run_for(len(index))(
                self._trees, self.drawable.arrays, index, errors, options.alpha, options.epsilon, updates
            )
        if fault:
            raise ValueError(FOREIGN_INDEX if fault == sum_tree.FOREIGN else BAD_ERRORS)

    def check_errors(self, errors: np.ndarray) -> None:
        largest = np.abs(errors).max(initial=0)
        with np.errstate(over="ignore"):
            if not (np.isfinite(largest) and (largest + self.options.epsilon) ** self.options.alpha <= sum_tree.MOST):
                raise ValueError(BAD_ERRORS)

    def priorities(self, index: np.ndarray) -> np.ndarray:
        """Of any int64 values. It is 0 for those that name no drawable step."""
        with self.reader.lock:
            self.reader.refresh()
            return self._noted_priorities(index)

    def _noted_priorities(self, index: np.ndarray) -> np.ndarray:
        priorities = np.empty(index.size)
        self._catch_up()
        sum_tree.get_priorities.run(self._trees, self.drawable.arrays, index.reshape(-1), priorities)
        return priorities.reshape(index.shape)

    def draw_among(self, candidates: list[np.ndarray], batch_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Draw from some drawable steps of each pool. Returns their index and priorities, `[pools, batch_size]`."""
        index = np.empty((len(candidates), batch_size), np.int64)
        priorities = np.empty(index.shape)
        for pool, own in enumerate(candidates):
            own_priorities = self._noted_priorities(own)
            totals = own_priorities.cumsum()
            chosen = totals[:-1].searchsorted(self.random.fractions(batch_size) * totals[-1], side="right")
            index[pool] = own[chosen]
            priorities[pool] = own_priorities[chosen]
        return index, priorities

    def _leaves(self, rings: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return sum_tree.leaf_of(rings, counts, self.drawable.arrays.rings_per_pool, self._trees.ring_size)

    def state(self) -> dict[str, Any]:
        """Plain Python values only, which `torch.load(weights_only=True)` accepts."""
        entered = self._trees.entered
        priorities = self._trees.nodes[self._leaves(*ranges(entered["low"], entered["high"]))]
        return {
            "priorities": {
                "beta": self.beta,
                "highest": self.highest.tolist(),
                "entered": [list(bounds) for bounds in entered.tolist()],
                "priorities": priorities.astype("<f8").tobytes() or None,
            }
        }

    def load_state(self, state: dict[str, Any]) -> None:
        """The store may hold other steps than it did then. One without a saved priority gets the highest."""
        saved = state["priorities"]
        trees = sum_tree.empty_trees(self.drawable)
        lows, highs = np.array(saved["entered"], np.int64).reshape(len(trees.entered), 2).T
        priorities = np.frombuffer(saved["priorities"] or b"", "<f8")
        trees.highest[:] = np.reshape(saved["highest"], trees.highest.shape)
        rules: list[Any] = [
            (lows >= 0) & (lows <= highs),
            len(priorities) == sum((highs - lows).tolist()),
            (priorities >= 0) & (priorities <= sum_tree.MOST),
            (trees.highest >= 1) & (trees.highest <= sum_tree.MOST),
        ]
        if not all(np.all(rule) for rule in rules):
            raise ValueError("its priorities are damaged")
        beta = number_between("beta", saved["beta"], 0, sys.float_info.max)

        self.drawable.refresh()
        now = self.drawable.arrays.by_ring
        trees.entered["low"] = now["low"]
        trees.entered["high"] = np.clip(highs, now["low"], now["high"])
        rings, counts = ranges(lows, highs)
        kept = (counts >= now["low"][rings]) & (counts < now["high"][rings])
        trees.nodes[self._leaves(rings[kept], counts[kept])] = priorities[kept]
        sum_tree.settle_leaves.run(trees, self.drawable.arrays)
        vars(self).update(beta=beta, _trees=trees, _version=-1)


def importance_weights(priorities: np.ndarray, beta: float) -> np.ndarray:
    """float32 `[pools, n]`, from float64 priorities of that shape. Each pool's are against its own least priority."""
    weights = np.empty(priorities.shape, np.float32)
    _weigh.run_for(priorities.size)(priorities, beta, weights)
    return weights


@kernel
def _weigh(priorities: sum_tree.ByPool, beta: float, weights: Annotated[np.ndarray, ArrayOf(np.float32, 2)]) -> None:
    for pool in range(len(priorities)):
        least = np.inf
        for i in range(priorities.shape[1]):
            least = min(least, priorities[pool, i])
        for i in range(priorities.shape[1]):
            weights[pool, i] = (least / priorities[pool, i]) ** beta
