"""What the classic buffers share."""

import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_replay.batch import Device, is_tensor
from marl_replay.common import cached_property, whole_number
from marl_replay.schema import Agent, Copier, SpaceSpec, Tree, array_space, convert, copied, map_tree
from marl_replay.store import Group, Store


class Adapter:
    store: Store
    _own = True
    """Whether the buffer fills its store itself, as opposed to reading a recording."""
    _gives_tensors = False

    @classmethod
    def _reading(cls, store: Store) -> Any:
        device = store.rings.schema.device if isinstance(store, Store) else None
        if device is not None and not cls._gives_tensors:
            raise ValueError(f"{cls.__name__} gives NumPy arrays, but this store is on {device}. Use store.to(None).")
        buffer = object.__new__(cls)
        buffer.store = store
        buffer._own = False
        return buffer

    def __getstate__(self) -> dict[str, Any]:
        """What is cached refers to the store, so a copy must make its own."""
        cached = {name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)}
        return {name: value for name, value in vars(self).items() if name not in cached}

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
    """Copies the values of a call into their shapes and dtypes, or raises a `ValueError` that names one.

    Args:
        forms: by name, a shape and a dtype.
        finite: the names of those that may hold no NaN and nothing infinite.
    """

    def __init__(self, forms: Mapping[str, tuple[tuple[int, ...], Any]], finite: Collection[str] = ()) -> None:
        self._specs = {name: SpaceSpec(array_space(*form)) for name, form in forms.items()}
        self._finite = finite
        self._forms = forms
        together = SpaceSpec(spaces.Tuple(spec.space for spec in self._specs.values()))
        limits = [spec.leaves[0].limits() if name in finite else None for name, spec in self._specs.items()]
        self._own = _Copiers(together, limits)

    def __call__(self, values: Sequence[Any], kept: object = None) -> list[np.ndarray]:
        """Each as `[1, *shape]`. This thread's next call overwrites them, unless it names that list as `kept`."""
        first, second = self._own.copiers
        copier = second if kept is first.arrays else first
        if not copier.takes(values):
            pairs = zip(self._specs.items(), values, strict=True)
            arrays = {name: convert(spec, value, name, ())[0] for (name, spec), value in pairs}
            check_finite(**{name: arrays[name] for name in self._finite})
            copier.fill(list(arrays.values()))
        return copier.arrays

    def keeping_tensors(self, values: Sequence[Any], device: str) -> list[Any]:
        """Each as `[1, *shape]`, where tensors on that device stay. `finite` is not checked."""
        pairs = zip(self._specs.items(), values, strict=True)
        return [copied(spec, value, name, (), device=device)[None] for (name, spec), value in pairs]

    def __reduce__(self) -> tuple[Any, ...]:
        return Checker, (self._forms, self._finite)


class _Copiers(threading.local):
    def __init__(self, spec: SpaceSpec, limits: Sequence[Any]) -> None:
        self.copiers = (Copier(spec, limits), Copier(spec, limits))


def check_finite(**values: np.ndarray) -> None:
    """For values that are kept a while before they are stored, so that the call which gave them is refused."""
    for name, value in values.items():
        if not np.isfinite(value).all():
            raise ValueError(f"{name} holds a NaN or an infinite value. Nothing was stored.")


def tensors(device: Device, *arrays: Any) -> tuple[Any, ...]:
    """Contiguous float32 ones, from NumPy arrays or from tensors."""
    if is_tensor(arrays[0]):
        return tuple([device.move(array).float().contiguous() for array in arrays])
    move = device.from_numpy if device.on_host else device.move
    return tuple([move(np.ascontiguousarray(array, np.float32)) for array in arrays])
