"""What the classic buffers share."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from marl_replay._util import whole_number
from marl_replay.store import Store, commit, rows
from marl_replay.store.spaces import Agent, Spec, Tree, array_space, flatten
from marl_replay.store.stage import convert


class Adapter:
    store: Store
    _own = True
    """Whether the buffer fills its store itself, as opposed to reading a recording."""

    @classmethod
    def _reading(cls, store: Store) -> Any:
        buffer = object.__new__(cls)
        buffer.store, buffer._own = store, False
        return buffer

    def _check_own(self) -> None:
        if not self._own:
            raise ValueError(f"This {type(self).__name__} reads a recording, which only its recorder may write.")

    def _cursor(self, column: int, agent: Agent | None = None) -> int:
        core = self.store._core
        return int(core.cursors[0, 0 if agent is None else core.layout.number_of(agent), column])

    def _rows_held(self) -> int:
        cursors = self.store._core.cursors[:, 0]
        return int((cursors[:, rows.HEAD] - cursors[:, rows.TAIL]).sum())


def draw_seed(seed: int | None) -> int:
    """Without a seed, one from NumPy's global generator, so that `np.random.seed` makes a run repeatable."""
    return int(np.random.randint(2**31 - 1)) if seed is None else seed


def shape_of(name: str, size: Any) -> tuple[int, ...]:
    return tuple(whole_number(name, n, 0) for n in (size if isinstance(size, Iterable) else [size]))


class Checker:
    """Copies a value into one shape and dtype, or raises a `ValueError` that names it."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: Any) -> None:
        self._name, self._spec = name, Spec(array_space(shape, dtype))

    def __call__(self, value: Any) -> np.ndarray:
        return convert(self._spec, value, self._name, ())[0].copy()


def check_finite(**values: np.ndarray) -> None:
    """For values that are kept a while before they are stored, so that the call which gave them is refused."""
    for name, value in values.items():
        if not np.isfinite(value).all():
            raise ValueError(f"{name} holds a NaN or an infinite value. Nothing was stored.")


def add_chained(store: Store, action: Any, frame: Any, reward: Any, ends: bool, extras: Tree = None) -> None:
    """A step of all agents, `[A, ...]` each. If it `ends` the episode, `frame` is the next episode's first."""
    flags = np.full((1, len(reward)), ends)
    store._add_batch(commit.CHAIN, action[None], frame[None], reward[None], flags, flags & False, extras=extras)


def vectors(store: Store, kind: str, agent: Agent, values: Tree, lead: tuple[int, ...]) -> np.ndarray:
    """Observations or actions as float32 `[*lead, size]`, discrete ones one-hot."""
    return flatten((store.observation_spaces if kind == "obs" else store.action_spaces)[agent], values, lead)


def tensors(device: Any, *arrays: np.ndarray) -> tuple[Any, ...]:
    return tuple(device.move(np.ascontiguousarray(array, np.float32)) for array in arrays)
