"""Rows of one field, as people save them, in the shapes and dtypes of a store."""

from collections.abc import Callable

import numpy as np

from marl_replay.schema import Agent, DoesNotFit, SpaceSpec, Tree, convert, map_tree, refusal


def fitted(
    spec: SpaceSpec, tree: Tree, label: str, agent: Agent, rows: int, is_used: Callable[[], np.ndarray] | None = None
) -> list[np.ndarray]:
    """As `convert`, for `[rows, ...]`. A row that is not used may hold anything, such as NaN for a dead agent."""
    try:
        return spec.convert(tree, (rows,))
    except DoesNotFit:
        pass
    if is_used is not None:
        is_unused = ~is_used()
        tree = map_tree(lambda leaf: None if leaf is None else _zeroed(leaf, is_unused), tree)
    return convert(spec, spec.build(shaped(spec, tree, label, agent)), label, (agent,), (rows,))


def shaped(spec: SpaceSpec, tree: Tree, label: str, agent: Agent) -> list[np.ndarray]:
    """One array `[rows, *shape]` for each leaf, still in its own dtype. A trailing axis of 1 may come or go."""
    try:
        parts = spec.split(tree)
    except DoesNotFit as problem:
        raise refusal(f"{label} of {agent!r}{problem}") from None
    arrays = []
    for leaf, part in zip(spec.leaves, parts, strict=True):
        if not isinstance(part, np.ndarray):
            raise refusal(f"{label} of {agent!r}{leaf.where} must be one array, but is {type(part).__name__}")
        if part.shape[1:] not in (leaf.shape, (*leaf.shape, 1)) and (*part.shape[1:], 1) != leaf.shape:
            shapes = f"has rows of shape {part.shape[1:]}, but its space has {leaf.shape}"
            raise refusal(f"{label} of {agent!r}{leaf.where} {shapes}")
        arrays.append(part.reshape(len(part), *leaf.shape))
    return arrays


def _zeroed(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    array = array.copy()
    array[rows] = 0
    return array
