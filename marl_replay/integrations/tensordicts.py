"""Between NumPy arrays by nested key and a `TensorDict`."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import TensorDict

from marl_replay.integrations.building import to_tensors

Key: TypeAlias = tuple[str, ...]


def as_key(key: str | Key) -> Key:
    return (key,) if isinstance(key, str) else tuple(key)


def part_at(tree: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def nest(by_key: Mapping[Key, Any]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for key, value in by_key.items():
        node = root
        for name in key[:-1]:
            node = node.setdefault(name, {})
        node[key[-1]] = value
    return root


def build_tensordict(
    arrays: Mapping[Key, np.ndarray], size: int, device: torch.device, agents: Mapping[Key, int]
) -> TensorDict:
    """Its batch size is `[size]`. Under the keys of `agents`, that many agents follow as a second axis."""

    def build(node: dict[str, Any], key: Key, shape: torch.Size) -> TensorDict:
        shape = torch.Size([*shape, agents[key]]) if key in agents else shape
        for name, part in node.items():
            if type(part) is dict:
                node[name] = build(part, (*key, name), shape)
        return TensorDict(node, shape, device)

    tensors = dict(zip(arrays, to_tensors(list(arrays.values()), device), strict=True))
    return build(nest(tensors), (), torch.Size([size]))
