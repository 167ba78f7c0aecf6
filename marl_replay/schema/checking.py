"""Checks of the values that are to be stored, with errors that name the agent and the field."""

from typing import Any

import numpy as np

from marl_replay.common import names_in_words
from marl_replay.schema.spaces import MASK, Agent, DoesNotFit, SpaceSpec, array_space
from marl_replay.schema.trees import Tree, map_tree, to_numpy

LABELS = {"obs": "observation", "action": "action", "extras": "extras", "mask": MASK, "state": "state"}
"""What messages call each kind of field."""

_SCALARS: dict[type, SpaceSpec] = {
    float: SpaceSpec(array_space((), np.float64)),
    bool: SpaceSpec(array_space((), bool)),
}


def refusal(problem: str) -> ValueError:
    return ValueError(f"{problem}. Nothing was stored.")


def convert(
    spec: SpaceSpec, value: Tree, label: str, who: tuple[Agent, ...], lead: tuple[int, ...] = ()
) -> list[np.ndarray]:
    """One array `[*lead, *shape]` per leaf, which may share the value's memory. `who` are the agents to name."""
    try:
        return spec.convert(value, lead)
    except DoesNotFit as problem:
        raise refusal(f"{label}{' of ' + names_in_words(who) if who else ''}{problem}") from None


def copied(spec: SpaceSpec, value: Tree, label: str, who: tuple[Agent, ...], lead: tuple[int, ...] = ()) -> Tree:
    """A checked copy of a value, in its space's dtypes."""
    return spec.build(array.copy() for array in convert(spec, value, label, who, lead))


def scalar(kind: type, value: Any, label: str, who: tuple[Agent, ...], lead: tuple[int, ...] = ()) -> np.ndarray:
    """Rewards (`kind` is float) or flags (bool), as an array of shape `lead`."""
    return convert(_SCALARS[kind], value, label, who, lead)[0]


def check_action(spec: SpaceSpec, arrays: list[np.ndarray], agent: Agent) -> None:
    """Refuse an action that is outside its discrete space, or not finite."""
    for leaf, array in zip(spec.leaves, arrays, strict=True):
        limits = leaf.limits()
        if limits is None:
            continue
        fits = np.isfinite(array) if leaf.dtype.kind == "f" else (array >= limits[0]) & (array <= limits[1])
        if not fits.all():
            why = "not finite" if leaf.dtype.kind == "f" else f"outside {leaf.space}"
            raise refusal(f"action of {agent!r}{leaf.where} holds {array[~fits].flat[0]}, which is {why}")


def as_mask(value: Any, spec: SpaceSpec) -> Tree:
    """Any nonzero entry of a mask marks a legal action."""
    try:
        return to_numpy(value) != 0 if spec.is_leaf else map_tree(lambda part: to_numpy(part) != 0, value)
    except (ValueError, TypeError):
        return value  # `convert` says what is wrong with it.
