"""Choosing with a user's `Selector`: one copy for each pool, and nothing that it returns is trusted."""

import contextlib
import copy
import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from marl_replay.sampling.drawable import DrawableSteps
from marl_replay.sampling.indices import as_index, not_drawable
from marl_replay.sampling.randomness import RandomStream
from marl_replay.sampling.selectors.selection import Fetch, Fetched, Selection
from marl_replay.sampling.selectors.selector import Selector
from marl_replay.sampling.selectors.steps import Steps
from marl_replay.schema import to_numpy

_TRIES_WITHOUT_LOCK = 3
"""If a writer overwrites selected steps this often in one draw, it has to wait for the next try."""
_NO_LOCK = contextlib.nullcontext()


class EachPool(Selection):
    def __init__(self, drawable: DrawableSteps, random: RandomStream, selector: Selector) -> None:
        super().__init__(drawable, random)
        self.selectors: list[Any] = [copy.deepcopy(selector) for _ in range(drawable.pools)]
        self.learns = hasattr(selector, "update")
        self._name = type(selector).__name__
        self._returned = f"What {self._name}.select returned"
        # Selectors run outside the store's lock, so they see a twin that no other thread refreshes.
        self._shown = drawable.twin()
        self._locks: dict[int, Any] = {}

    @property
    def lock(self) -> contextlib.AbstractContextManager[object]:
        """Each process has its own, since a fork may come while another thread holds the parent's."""
        process = os.getpid()
        lock = self._locks.get(process) or self._locks.setdefault(process, threading.RLock())
        return _without_waiting(lock) if self.drawable.rings.backend.is_locked_here() else lock

    def draw(self, batch_size: int, fetch: Fetch[Fetched]) -> Fetched:
        store_lock = self.drawable.rings.lock
        index = np.empty((self.drawable.pools, batch_size), np.int64)
        weights: dict[int, np.ndarray] = {}
        missing: np.ndarray | None = None
        with self.lock:
            for tries in range(_TRIES_WITHOUT_LOCK + 1):
                with store_lock if tries >= _TRIES_WITHOUT_LOCK else _NO_LOCK:
                    with store_lock:
                        self._shown.require_steps()
                    self._select(index, weights, missing)
                    with store_lock:
                        self.drawable.refresh()
                        picks, all_found = self.drawable.look_up(index)
                        if all_found:
                            return fetch(picks, _all_weights(weights, index.shape) if weights else None)
                self._refuse_never_shown(index, missing)
                missing = picks["count"] < 0
        raise AssertionError("Nothing can be overwritten while the store's lock is held.")

    def _select(self, index: np.ndarray, weights: dict[int, np.ndarray], missing: np.ndarray | None) -> None:
        """Fill `index` and the pools' `weights` where they are `missing`, or everywhere."""
        for pool, selector in enumerate(self.selectors):
            places = pool if missing is None else (pool, missing[pool])
            n = index.shape[1] if missing is None else int(missing[pool].sum())
            if not n:
                continue
            result = selector.select(Steps(self._shown, pool), n, self.random.generator)
            if isinstance(result, tuple) and len(result) == 2 and not np.isscalar(result[0]):
                result, weight = result
                if weight is not None:
                    own = weights.setdefault(pool, np.ones(index.shape[1], np.float32))
                    own[slice(None) if missing is None else missing[pool]] = self._checked_weight(weight, n)
            chosen = as_index(result, self._returned)
            if chosen.shape != (n,):
                raise ValueError(f"{self._name}.select must return {n} indices, shape ({n},), but gave {chosen.shape}.")
            index[places] = chosen

    def _checked_weight(self, weight: Any, n: int) -> np.ndarray:
        weight = to_numpy(weight)
        if weight.shape != (n,) or weight.dtype.kind not in "biuf":
            found = f"{weight.dtype} of shape {weight.shape}"
            raise ValueError(f"{self._name}.select must return weights of shape ({n},), but gave {found}.")
        if not (np.abs(weight.astype(np.float64)) <= np.finfo(np.float32).max).all():
            raise ValueError(f"{self._name}.select returned a weight that is not a finite float32.")
        return weight

    def _refuse_never_shown(self, index: np.ndarray, is_new: np.ndarray | None) -> None:
        """Raise if the last try chose what was not among its steps. An earlier try's choice may be gone by now."""
        picks, _ = self._shown.look_up(index)
        is_new = np.ones(index.shape, bool) if is_new is None else is_new
        if (picks["count"][is_new] < 0).any():
            raise not_drawable(self._returned, index[is_new], picks[is_new], self._shown.arrays.stride)

    def update(self, index: np.ndarray, errors: np.ndarray) -> None:
        if not self.learns:
            raise ValueError(
                f"update_priorities needs a selector with update(index, errors), but {self._name} has none."
            )
        self.check_update(index, errors)
        pools = self.drawable.pool_of(index)
        with self.lock:
            for pool in np.unique(pools).tolist():
                self.selectors[pool].update(index[pools == pool], errors[pools == pool])

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"generator": self.random.generator.bit_generator.state}
        if hasattr(self.selectors[0], "state_dict"):
            states = [copy.deepcopy(selector.state_dict()) for selector in self.selectors]
            state["selector"] = {"class": self._name, "states": states}
        return state

    def load_state(self, state: dict[str, Any]) -> None:
        """A state from a sampler without a selector leaves the selectors as they are."""
        generator = np.random.default_rng(int(state["random"], 16))
        if "generator" in state:
            generator.bit_generator.state = state["generator"]
        if "selector" in state:
            self._load_selectors(state["selector"])
        self.random.generator = generator

    def _load_selectors(self, saved: dict[str, Any]) -> None:
        if saved["class"] != self._name or not hasattr(self.selectors[0], "load_state_dict"):
            raise ValueError(f"it is of a {saved['class']} selector, which {self._name} cannot load")
        for selectors in (copy.deepcopy(self.selectors), self.selectors):  # The copies find any fault first.
            for selector, own in zip(selectors, saved["states"], strict=True):
                selector.load_state_dict(copy.deepcopy(own))


@contextlib.contextmanager
def _without_waiting(lock: Any) -> Iterator[None]:
    """For a thread that has the store's lock already. The thread that has this lock may be waiting for that one."""
    if not lock.acquire(blocking=False):
        raise RuntimeError("A signal handler or a callback cannot wait for a sampler in the middle of another call.")
    try:
        yield
    finally:
        lock.release()


def _all_weights(weights: dict[int, np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """A pool whose selector gave no weights gets ones."""
    stacked = np.ones(shape, np.float32)
    stacked[list(weights)] = list(weights.values())
    return stacked
