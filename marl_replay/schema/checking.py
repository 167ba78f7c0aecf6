"""Checks of the values that are to be stored, with errors that name the agent and the field."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from marl_replay.common import names_in_words
from marl_replay.schema.device_values import DeviceValue, device_value
from marl_replay.schema.spaces import MASK, Agent, DoesNotFit, SpaceSpec, array_space
from marl_replay.schema.trees import Tree, map_tree

LABELS = {"obs": "observation", "action": "action", "extras": "extras", "mask": MASK, "state": "state"}
"""What messages call each kind of field."""

EVERYONE = "__all__"
"""In a dict of flags, the key of one that is every agent's."""

_FLOATS = (float, np.float32, np.float64)
_WHOLE = (int, np.int64)
_MOST_EXACT = 2**53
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


def copied(
    spec: SpaceSpec,
    value: Tree,
    label: str,
    who: tuple[Agent, ...],
    lead: tuple[int, ...] = (),
    device: str | None = None,
) -> Tree:
    """A checked copy of a value, in its space's dtypes. Tensors on `device` stay there."""
    if device is not None:
        value = map_tree(lambda part: device_value(part, device) or part, value)
    parts: list[Any] = convert(spec, value, label, who, lead)
    return spec.build(part.tensor.clone() if type(part) is DeviceValue else part.copy() for part in parts)


def scalar(kind: type, value: Any, label: str, who: tuple[Agent, ...], lead: tuple[int, ...] = ()) -> np.ndarray:
    """Rewards (`kind` is float) or flags (bool), as an array of shape `lead`."""
    try:
        return convert(_SCALARS[kind], value, label, who, lead)[0]
    except ValueError:
        shape = (len(value),) if isinstance(value, list | tuple) and not lead else tuple(getattr(value, "shape", ()))
        if kind is not float or shape[: len(lead)] != lead or math.prod(shape[len(lead) :]) < 2:
            raise
    raise refusal(
        f"{label} of {names_in_words(who)} has shape {shape}, but a reward is one number. Give one, such as a weighted "
        'sum. To keep the vector, declare extras={"rewards": Box(...)}, and put it into the infos under that name'
    )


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


def as_reward(value: Any, agent: Agent) -> float:
    is_plain = type(value) in _FLOATS or (type(value) in _WHOLE and -_MOST_EXACT < value < _MOST_EXACT)
    return float(value if is_plain else scalar(float, value, "reward", (agent,)))


def as_flag(value: object, label: str, agent: Agent) -> bool:
    """A missing flag, None, is false."""
    is_plain = value is None or isinstance(value, (bool, np.bool_))
    return bool(value if is_plain else scalar(bool, value, label, (agent,)))


def by_agent(label: str, values: Any) -> Mapping[Any, Any]:
    if type(values) is not dict and not isinstance(values, Mapping):
        raise refusal(f"{label} must be a dict by agent, but is a {type(values).__name__}")
    return values


def flags_by_agent(label: str, flags: Any, agents: Collection[Agent]) -> Mapping[Any, Any]:
    """Terminations or truncations without the key "__all__", which flags each of `agents`."""
    if EVERYONE not in by_agent(label, flags) or EVERYONE in agents:
        return flags
    own = {agent: flag for agent, flag in flags.items() if agent != EVERYONE}
    return own | dict.fromkeys(agents, True) if as_flag(flags[EVERYONE], label, EVERYONE) else own
