"""Values in the shape of a Dict or Tuple space."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

Tree: TypeAlias = Any
"""An array or tensor, or dicts and tuples of them. The arrays are its *leaves*."""

_SHORT_FLOATS = re.compile(r"bfloat16|float[468]_")
"""The dtypes of torch and JAX that NumPy itself lacks."""
_ADDED_DTYPE = 2
_CANNOT_CONVERT = (ValueError, TypeError, RuntimeError, AttributeError)
_NUMBERS = frozenset([int, float, bool])


def map_tree(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    if isinstance(tree, dict):
        return {key: map_tree(function, tree[key], *[other[key] for other in others]) for key in tree}
    if isinstance(tree, tuple):
        build = getattr(tree, "_make", tuple)  # A named tuple stays one.
        return build(map_tree(function, *parts) for parts in zip(tree, *others, strict=True))
    return function(tree, *others)


def leaves_of(tree: Tree) -> list[Any]:
    if isinstance(tree, dict | tuple):
        return [leaf for part in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves_of(part)]
    return [tree]


def to_numpy(value: Any) -> np.ndarray:
    """Numbers, lists and tensors (on any device, with gradients) as an array, without importing torch."""
    if type(value) is np.ndarray and value.dtype.isbuiltin != _ADDED_DTYPE:
        return value
    if hasattr(value, "detach"):
        try:
            return value.numpy(force=True)
        except TypeError:  # NumPy lacks its dtype, or it is not torch's.
            value = value.detach().cpu()
        return (value.float() if _SHORT_FLOATS.search(str(value.dtype)) else value).numpy()
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError("it has masked entries, which have no value")
    if isinstance(value, list | tuple) and any(not isinstance(item, int | float) for item in value):
        value = [to_numpy(item) for item in value]
    array = np.asarray(value)
    is_short_float = array.dtype.isbuiltin == _ADDED_DTYPE and _SHORT_FLOATS.search(array.dtype.name)
    return array.astype(np.float32) if is_short_float else array


@functools.cache
def torch_dtype(dtype: np.dtype) -> Any:
    import torch

    return torch.from_numpy(np.empty(0, dtype)).dtype


@functools.cache
def numpy_dtype(dtype: Any) -> np.dtype:
    """What `to_numpy` gives for a tensor of this dtype."""
    name = str(dtype).removeprefix("torch.")
    return np.dtype(np.float32 if _SHORT_FLOATS.search(name) else name)


def as_plain(value: Any) -> Any:
    """The same value as kernels read it: dicts, tuples and lists of numbers and C-contiguous arrays.

    What cannot be had in that form stays as it is.
    """
    if value is None:
        return None
    kind = type(value)
    if kind is dict:
        return _as_plain_dict(value)
    try:
        if hasattr(value, "detach"):
            return np.ascontiguousarray(value.numpy(force=True)) if value.ndim else value.item()
        if kind in _NUMBERS:
            return value
        if kind is tuple or (kind is list and not _NUMBERS.issuperset(map(type, value))):
            return kind(map(as_plain, value))
        if kind is list or hasattr(value, "__array__"):
            return np.asarray(to_numpy(value), order="C")
    except _CANNOT_CONVERT:
        pass  # It may be a TensorDict.
    return as_plain(dict(value)) if isinstance(value, Mapping) else value


def _as_plain_dict(value: dict[Any, Any]) -> dict[Any, Any]:
    kinds = set(map(type, value.values()))
    if kinds <= _NUMBERS:
        return value
    try:
        if len(kinds) == 1 and hasattr(kinds.pop(), "detach"):  # As below, in two thirds of the time.
            return {
                key: np.ascontiguousarray(tensor.numpy(force=True)) if tensor.ndim else tensor.item()
                for key, tensor in value.items()
            }
    except _CANNOT_CONVERT:
        pass
    return {key: as_plain(part) for key, part in value.items()}
