"""What the classic buffers share."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from marl_replay.batch import Device
from marl_replay.common import whole_number
from marl_replay.schema import Agent, SpaceSpec, Tree, array_space, copied, map_tree
from marl_replay.store import Group, Store


class Adapter:
    store: Store
    _own = True
    """Whether the buffer fills its store itself, as opposed to reading a recording."""

    @classmethod
    def _reading(cls, store: Store) -> Any:
        buffer = object.__new__(cls)
        buffer.store = store
        buffer._own = False
        return buffer

    def _check_own(self) -> None:
        if not self._own:
            raise ValueError(f"This {type(self).__name__} reads a recording, which only its recorder may write.")

    def _rows_of(self, agent: Agent, view: Callable[[Group], Tree]) -> Tree:
        """One agent's `[capacity, ...]` of one of its group's views."""
        group = self.store.group(agent)
        return map_tree(lambda array: array[group.agents.index(agent)], view(group))

    def _cursor(self, name: str, agent: Agent | None = None) -> int:
        """One field of an agent's cursor in lane 0; by default of the first agent's."""
        rings = self.store.rings
        return int(rings.cursors[name][0, 0 if agent is None else rings.schema.number_of(agent)])


def draw_seed(seed: int | None) -> int:
    """Without a seed, one from NumPy's global generator, so that `np.random.seed` makes a run repeatable."""
    return int(np.random.randint(2**31 - 1)) if seed is None else seed


def shape_of(name: str, size: Any) -> tuple[int, ...]:
    return tuple(whole_number(name, n, 0) for n in (size if isinstance(size, Iterable) else [size]))


class Checker:
    """Copies a value into one shape and dtype, or raises a `ValueError` that names it."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: Any) -> None:
        self._name = name
        self._spec = SpaceSpec(array_space(shape, dtype))

    def __call__(self, value: Any) -> np.ndarray:
        return copied(self._spec, value, self._name, ())


def check_finite(**values: np.ndarray) -> None:
    """For values that are kept a while before they are stored, so that the call which gave them is refused."""
    for name, value in values.items():
        if not np.isfinite(value).all():
            raise ValueError(f"{name} holds a NaN or an infinite value. Nothing was stored.")


def tensors(device: Device, *arrays: np.ndarray) -> tuple[Any, ...]:
    return tuple(device.move(np.ascontiguousarray(array, np.float32)) for array in arrays)
