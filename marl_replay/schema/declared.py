"""Spaces as environments declare them: also those of the old `gym` package, and in either byte order."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

MOST_NESTING = 64
"""Dict and Tuple spaces may stand this deep within each other."""

_KINDS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple")


def standard_spaces(by_name: Mapping[Any, Any], label: str) -> dict[Any, spaces.Space]:
    """`standard_space` of each. Names that share a space still do."""
    known: dict[int, spaces.Space] = {}
    for name, space in by_name.items():
        if id(space) not in known:
            known[id(space)] = standard_space(space, f"{label} {name!r}")
    return {name: known[id(space)] for name, space in by_name.items()}


def standard_space(space: Any, label: str, depth: int = 0) -> Any:
    """The same space in Gymnasium's classes and this machine's byte order. What is no such space stays as it is."""
    kind = next((base.__name__ for base in type(space).__mro__ if base.__name__ in _KINDS), None)
    if kind is None:
        return space
    if kind in ("Dict", "Tuple"):
        return _standard_parts(space, kind == "Dict", label, depth)
    dtype: Any = np.dtype(space.dtype).type
    if isinstance(space, spaces.Space) and np.dtype(space.dtype).isnative:
        return space
    if kind == "Box":
        return spaces.Box(np.asarray(space.low, dtype), np.asarray(space.high, dtype), space.shape, dtype)
    if kind == "Discrete":
        return discrete_space(int(space.n), int(getattr(space, "start", 0)), dtype)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(space.nvec, dtype, start=getattr(space, "start", None))
    return spaces.MultiBinary(space.n)


def discrete_space(n: int, start: int, dtype: Any) -> spaces.Discrete:
    """Gymnasium 1.1 takes no dtype for a Discrete, so it is set afterwards."""
    space: Any = spaces.Discrete(n)
    space.dtype = np.dtype(dtype)
    if space.dtype.kind not in "iu":
        raise TypeError(f"a Discrete space must hold integers, not {space.dtype}")
    space.n = space.dtype.type(n)
    space.start = space.dtype.type(operator.index(start))
    return space


def _standard_parts(space: Any, is_dict: bool, label: str, depth: int) -> spaces.Space:
    if depth == MOST_NESTING:
        raise ValueError(f"{label} nests Dict and Tuple spaces more than {MOST_NESTING} deep, which is the limit.")
    given: dict[Any, Any] = dict(space.spaces if is_dict else enumerate(space.spaces))
    parts = {key: standard_space(part, label, depth + 1) for key, part in given.items()}
    is_standard = isinstance(space, spaces.Space) and all(parts[key] is given[key] for key in given)
    if is_standard or not all(isinstance(part, spaces.Space) for part in parts.values()):
        return space
    return spaces.Dict(list(parts.items())) if is_dict else spaces.Tuple(parts.values())
