"""Choosing with a user's `Selector`: one copy for each pool, and nothing that it returns is trusted."""

import contextlib
import copy
import os
import threading
from typing import Any

import numpy as np

from marl_replay.batch import Batch
from marl_replay.sampling.drawable import DrawableSteps
from marl_replay.sampling.indices import as_index, not_drawable
from marl_replay.sampling.picks import Picks
from marl_replay.sampling.randomness import RandomStream
from marl_replay.sampling.selectors.selection import BAD_ERRORS, FOREIGN_INDEX, Fetch, Selection
from marl_replay.sampling.selectors.selector import Selector
from marl_replay.sampling.selectors.steps import Steps
from marl_replay.schema import to_numpy

_TRIES_WITHOUT_LOCK = 3
"""If a writer overwrites selected steps this often in one draw, it has to wait for the next try."""
_MOST_TRIES = 100
_NO_LOCK = contextlib.nullcontext()


class EachPool(Selection):
    def __init__(self, drawable: DrawableSteps, random: RandomStream, selector: Selector) -> None:
        super().__init__(drawable, random)
        self.selectors: list[Any] = [copy.deepcopy(selector) for _ in range(drawable.pools)]
        self._name = type(selector).__name__
        # Selectors run outside the store's lock, so they see a twin that no other thread refreshes.
        self._shown = drawable.twin()
        self._locks: dict[int, contextlib.AbstractContextManager[object]] = {}

    @property
    def lock(self) -> contextlib.AbstractContextManager[object]:
        """Each process has its own, since a fork may come while another thread holds the parent's."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def draw(self, batch_size: int, fetch: Fetch) -> Batch:
        store_lock = self.drawable.rings.lock
        index = np.empty((self.drawable.pools, batch_size), np.int64)
        weights: dict[int, np.ndarray] = {}
        missing: np.ndarray | None = None
        with self.lock:
            for tries in range(_MOST_TRIES):
                with store_lock if tries >= _TRIES_WITHOUT_LOCK else _NO_LOCK:
                    with store_lock:
                        self._shown.require_steps()
                    picks = self._select(index, weights, missing)
                    with store_lock:
                        self.drawable.refresh()
                        if missing is not None or self.drawable.version != self._shown.version:
                            picks, _ = self.drawable.look_up(index)
                            missing = picks["count"] < 0
                        if missing is None or not missing.any():
                            return fetch(picks, _all_weights(weights, index.shape))
        raise RuntimeError(f"{self._name}.select keeps overwriting the steps that it has chosen.")

    def _select(self, index: np.ndarray, weights: dict[int, np.ndarray], missing: np.ndarray | None) -> Picks:
        """Fill `index` and the pools' `weights` where they are `missing`, or everywhere. Returns the picks."""
        rng = self.random.generator()
        for pool, selector in enumerate(self.selectors):
            places = slice(None) if missing is None else missing[pool]
            n = index.shape[1] if missing is None else int(missing[pool].sum())
            if n:
                chosen, weight = self._checked(selector.select(Steps(self._shown, pool), n, rng), n)
                index[pool, places] = chosen
                if weight is not None:
                    weights.setdefault(pool, np.ones(index.shape[1], np.float32))[places] = weight
        picks, all_found = self._shown.look_up(index)
        if not all_found:
            # What an earlier try chose may be gone by now. That is not the selector's fault.
            new = np.ones(index.shape, bool) if missing is None else missing
            if (picks["count"][new] < 0).any():
                raise not_drawable(f"What {self._name}.select returned", index[new], picks[new])
        return picks

    def _checked(self, result: Any, n: int) -> tuple[np.ndarray, np.ndarray | None]:
        is_pair = isinstance(result, tuple) and len(result) == 2 and not np.isscalar(result[0])
        index, weight = result if is_pair else (result, None)
        index = as_index(index, f"What {self._name}.select returned")
        if index.shape != (n,):
            raise ValueError(f"{self._name}.select must return {n} indices, shape ({n},), but gave {index.shape}.")
        if weight is None:
            return index, None
        weight = to_numpy(weight)
        if weight.shape != (n,) or weight.dtype.kind not in "biuf":
            found = f"{weight.dtype} of shape {weight.shape}"
            raise ValueError(f"{self._name}.select must return weights of shape ({n},), but gave {found}.")
        if not (np.abs(weight.astype(np.float64)) <= np.finfo(np.float32).max).all():
            raise ValueError(f"{self._name}.select returned a weight that is not a finite float32.")
        return index, weight

    def update(self, index: np.ndarray, errors: np.ndarray) -> None:
        if not hasattr(self.selectors[0], "update"):
            raise ValueError(
                f"update_priorities needs a selector with update(index, errors), but {self._name} has none."
            )
        pools = self.drawable.pool_of(index)
        if (pools < 0).any():
            raise ValueError(FOREIGN_INDEX)
        if not np.isfinite(errors).all():
            raise ValueError(BAD_ERRORS)
        with self.lock:
            for pool in np.unique(pools).tolist():
                self.selectors[pool].update(index[pools == pool], errors[pools == pool])

    def state(self) -> dict[str, Any]:
        if not hasattr(self.selectors[0], "state_dict"):
            return {}
        states = [copy.deepcopy(selector.state_dict()) for selector in self.selectors]
        return {"selector": {"class": self._name, "states": states}}

    def load_state(self, state: dict[str, Any]) -> None:
        """A state from a sampler without a selector leaves the selectors as they are."""
        if "selector" not in state:
            return
        saved = state["selector"]
        if saved["class"] != self._name or not hasattr(self.selectors[0], "load_state_dict"):
            raise ValueError(f"it is of a {saved['class']} selector, which {self._name} cannot load")
        for selectors in (copy.deepcopy(self.selectors), self.selectors):  # The copies find any fault first.
            for selector, own in zip(selectors, saved["states"], strict=True):
                selector.load_state_dict(copy.deepcopy(own))


def _all_weights(weights: dict[int, np.ndarray], shape: tuple[int, ...]) -> np.ndarray | None:
    """A pool whose selector gave no weights gets ones, if another's gave some."""
    if not weights:
        return None
    stacked = np.ones(shape, np.float32)
    stacked[list(weights)] = list(weights.values())
    return stacked
