"""A Gymnasium space as a flat list of arrays (its leaves), and checked conversion of values into them."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from marl_replay.schema.device_values import DeviceValue
from marl_replay.schema.trees import Tree, map_tree, to_numpy

Agent: TypeAlias = Hashable
"""An agent's name."""

MASK = "action_mask"
"""The key of an action mask, in an observation or in the infos."""


class DoesNotFit(Exception):
    """A value does not fit its space. The text continues "<field> of <agent>"."""


@dataclass(frozen=True, eq=False)
class Leaf:
    """One array of a space. `path` has the keys and positions that lead to it."""

    path: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    space: spaces.Space

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def row_dtype(self) -> np.dtype:
        """The dtype of an array that has one of these values in each row."""
        return np.dtype((self.dtype, self.shape))

    @property
    def where(self) -> str:
        return " at " + "".join(f"[{key!r}]" for key in self.path) if self.path else ""

    def limits(self) -> tuple[Any, Any] | None:
        """The least and the greatest value of each element of an action, or None if any will do."""
        space = self.space
        if isinstance(space, spaces.Discrete):
            return int(space.start), int(space.start) + int(space.n) - 1
        if isinstance(space, spaces.MultiDiscrete):
            return space.start, space.start.astype(np.int64) + space.nvec - 1
        if isinstance(space, spaces.MultiBinary):
            return 0, 1
        largest = np.finfo(np.float64).max
        return (-largest, largest) if self.dtype.kind == "f" else None

    def as_array(self, value: Any) -> np.ndarray:
        try:
            array = to_numpy(value)
        except (ValueError, TypeError) as error:
            raise DoesNotFit(f"{self.where} is not an array of numbers ({error})") from None
        if (array.dtype.hasobject or array.dtype.kind == "U") and isinstance(value, Mapping):
            raise DoesNotFit(f"{self.where} is a dict with the keys {list(value)}, but its space is one array")
        return array

    def convert(self, value: Any, lead: tuple[int, ...] = ()) -> np.ndarray:
        """`value` as an array of shape `lead + shape` in this leaf's dtype. It may share `value`'s memory.

        A `DeviceValue` stays one.
        """
        is_ready = (type(value) is np.ndarray and value.dtype == self.dtype) or type(value) is DeviceValue
        array = value if is_ready else self.as_array(value)
        shape = lead + self.shape
        if array.shape != shape:
            one_each = math.prod(self.shape) == 1 and array.size == math.prod(lead)
            if not (one_each and array.shape[: len(lead)] == lead):
                wanted = f"{shape} is needed" if lead else f"its space has {shape}"
                raise DoesNotFit(f"{self.where} has shape {array.shape}, but {wanted}")
            array = array.reshape(shape)
        if type(array) is DeviceValue:
            return self._cast_on_device(array)
        return array if array.dtype == self.dtype else self._cast(array)

    def _cast_on_device(self, value: DeviceValue) -> Any:
        if (lost := value.first_lost_row(self.dtype)) is not None:
            self._cast(lost)  # It raises, and names the number.
        return value.astype(self.dtype)

    def _cast(self, array: np.ndarray) -> np.ndarray:
        if np.can_cast(array.dtype, self.dtype):
            return array.astype(self.dtype)
        if array.dtype.kind not in "biuf":
            raise DoesNotFit(f"{self.where} holds {array.ravel()[:1].tolist()}, which {self.dtype} cannot hold")
        with np.errstate(all="ignore"):
            cast = array.astype(self.dtype)
        lost = np.isinf(cast) & np.isfinite(array) if self.dtype.kind == "f" else cast != array
        if lost.any():
            raise DoesNotFit(f"{self.where} holds {array[lost].flat[0]}, which {self.dtype} cannot hold")
        return cast


def _children(space: spaces.Space) -> list[tuple[Any, spaces.Space]] | None:
    # Keys are sorted, so that Dict spaces which differ only in order share a layout.
    if isinstance(space, spaces.Dict):
        return sorted(space.spaces.items(), key=lambda item: repr(item[0]))
    return list(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


class SpaceSpec:
    """The leaves of one space. Two specs with equal `signature` are stored and batched alike."""

    def __init__(self, space: spaces.Space, label: str = "the space") -> None:
        self.space = space
        self.leaves: list[Leaf] = []
        skeleton = self._walk(space, (), label)
        self.is_leaf = isinstance(skeleton, int)
        self.signature = (repr(skeleton), *((leaf.shape, leaf.dtype) for leaf in self.leaves))
        self._skeleton = self._in_own_order(space, skeleton)

    def _walk(self, space: Any, path: tuple[Any, ...], label: str) -> Tree:
        children = _children(space)
        if children is not None:
            parts = {key: self._walk(child, (*path, key), label) for key, child in children}
            return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
        if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            where = "".join(f"[{key!r}]" for key in path)
            raise ValueError(
                f"{label}{where} is a {type(space).__name__}, which has no fixed size. A store takes Box, "
                "Discrete, MultiDiscrete and MultiBinary spaces, and Dict and Tuple spaces of them."
            )
        self.leaves.append(Leaf(path, tuple(map(int, space.shape or ())), np.dtype(space.dtype), space))
        return len(self.leaves) - 1

    def _in_own_order(self, space: Any, skeleton: Tree) -> Tree:
        if isinstance(space, spaces.Dict):
            return {key: self._in_own_order(child, skeleton[key]) for key, child in space.spaces.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(map(self._in_own_order, space.spaces, skeleton))
        return skeleton

    def build(self, arrays: Iterable[Any]) -> Tree:
        """One array per leaf, put together in the shape of the space."""
        leaves = list(arrays)
        return leaves[0] if self.is_leaf else map_tree(leaves.__getitem__, self._skeleton)

    def blank(self, lead: tuple[int, ...] = ()) -> list[np.ndarray]:
        """For each leaf, a new array that stands for no value."""
        return [np.zeros(lead + leaf.shape, leaf.dtype) for leaf in self.leaves]

    def convert(self, value: Tree, lead: tuple[int, ...] = ()) -> list[np.ndarray]:
        """One checked array per leaf. Raises `DoesNotFit`."""
        if self.is_leaf:
            return [self.leaves[0].convert(value, lead)]
        return [leaf.convert(part, lead) for leaf, part in zip(self.leaves, self.split(value), strict=True)]

    def split(self, value: Tree) -> list[Any]:
        """The value's part for each leaf, as it is. Raises `DoesNotFit` if the structure is not the space's."""
        parts: dict[int, Any] = {}
        _split(self._skeleton, value, parts, "")
        return [parts[i] for i in range(len(self.leaves))]

    def __str__(self) -> str:
        words = self.build(f"{leaf.dtype}{list(leaf.shape) or ''}" for leaf in self.leaves)
        return str(self.space) if isinstance(self.space, spaces.Discrete) else str(words).replace("'", "")


def _split(skeleton: Tree, value: Any, parts: dict[int, Any], path: str) -> None:
    if isinstance(skeleton, int):
        parts[skeleton] = value
        return
    where = path and f" at {path}"
    if isinstance(skeleton, dict):
        if not isinstance(value, Mapping):
            raise DoesNotFit(f"{where} is a {type(value).__name__}, but its space is a Dict")
        if value.keys() != skeleton.keys():
            raise DoesNotFit(f"{where} has keys {list(value)}, but its space has {list(skeleton)}")
    elif not (isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0):
        raise DoesNotFit(f"{where} is a {type(value).__name__}, but its space is a Tuple")
    elif len(value) != len(skeleton):
        raise DoesNotFit(f"{where} has {len(value)} parts, but its space has {len(skeleton)}")
    for key in skeleton if isinstance(skeleton, dict) else range(len(skeleton)):
        _split(skeleton[key], value[key], parts, f"{path}[{key!r}]")


def array_space(shape: Iterable[int], dtype: Any) -> spaces.Box:
    """A Box of all the values that `dtype` can hold."""
    dtype = np.dtype(dtype)
    low: Any
    high: Any
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return spaces.Box(low, high, tuple(shape), dtype.type)
