"""From a collector's batch to the arrays of a `TransitionWriter`."""

import functools
from typing import Any

import numpy as np
from tensordict import LazyStackedTensorDict, TensorDictBase, is_tensor_collection
from torch import Tensor

from marl_replay.integrations.tensordicts import Key
from marl_replay.integrations.torchrl.keys import (
    COLLECTOR_KEYS,
    EPISODE_MARK,
    FLAGS,
    NOT_PADDING,
    TRAJECTORY,
    Form,
    KeyPlan,
    missing,
)
from marl_replay.integrations.torchrl.teams import Group
from marl_replay.schema import refusal, to_numpy
from marl_replay.store import Input

_SCALARS = ("reward", "terminated", "truncated", "acts", "joins")
_OF_A_DRAW = [("index",), ("priority_weight",)]


def arrays_of(data: TensorDictBase) -> dict[Key, np.ndarray]:
    """Each tensor as `[transitions, ...]`, one copy of the environment after the other."""
    if not is_tensor_collection(data):
        raise TypeError(f"The buffer takes a TensorDict, but got a {type(data).__name__}.")
    arrays: dict[Key, np.ndarray] = {}
    count = data.batch_size.numel()
    axes = len(data.batch_size)

    def visit(node: Any, key: Key) -> None:
        if isinstance(node, LazyStackedTensorDict):
            node = _dense(node, key)
        for name, value in node.items():
            if isinstance(value, Tensor):
                arrays[*key, name] = to_numpy(value).reshape(count, *value.shape[axes:])
            elif isinstance(value, TensorDictBase):
                visit(value, (*key, name))

    visit(data, ())
    for key in _OF_A_DRAW:
        arrays.pop(key, None)
    return arrays


def _dense(stack: LazyStackedTensorDict, key: Key) -> TensorDictBase:
    try:
        return stack.to_tensordict()
    except RuntimeError:
        raise refusal(
            f"The values under {key} differ in shape. Give the environment a group_map that keeps such agents apart"
        ) from None


def forms_of(arrays: dict[Key, np.ndarray]) -> dict[Key, Form]:
    return {key: Form(array.shape[1:], array.dtype.name) for key, array in arrays.items() if key not in COLLECTOR_KEYS}


def inputs_of(plan: KeyPlan) -> list[Input]:
    everyone = list(plan.observation_spaces)
    inputs = [
        Input(field, everyone, path) if group is None else Input(field, group.agents, path, bool(group.key))
        for _, field, path, group in plan.entries
    ]
    return inputs + [Input(name, group.agents, (), True) for group in plan.teams.groups for name in _SCALARS]


def values_of_inputs(plan: KeyPlan, arrays: dict[Key, np.ndarray], count: int) -> list[np.ndarray]:
    numbers = arrays.get(TRAJECTORY, np.zeros(count, np.int32))
    arrays = {**arrays, TRAJECTORY: numbers.astype(np.int32)}
    for key in [key for key in plan.forms if key not in arrays]:  # Random play lacks the policy's keys.
        if key[0] == "next" or not any(entry.key == key and entry.field == "extras" for entry in plan.entries):
            raise missing(key)
        arrays[key] = np.zeros((count, *plan.forms[key].shape), plan.forms[key].dtype)
    if not np.array_equal(arrays[TRAJECTORY], numbers):
        raise refusal(f"{TRAJECTORY} holds {numbers.max()}, but must be below 2**31")
    for level in ((), ("next",)):
        arrays[*level, *EPISODE_MARK] = _episode_marks(plan, arrays, level)
    values = [arrays[entry.key] for entry in plan.entries]
    for group in plan.teams.groups:
        values += _scalars(plan, group, arrays, count)
    return values


def _episode_marks(plan: KeyPlan, arrays: dict[Key, np.ndarray], level: Key) -> np.ndarray:
    """The trajectories' numbers, but -1 while an agent is done: then the collector counts on without a reset."""
    marks = arrays[TRAJECTORY].copy()
    for group in plan.teams.groups:
        key = (*group.key, "done")
        if key in plan.forms and ("next", *key) in plan.forms:
            marks[arrays[*level, *key].reshape(len(marks), -1).any(1)] = -1
    return marks


def _scalars(plan: KeyPlan, group: Group, arrays: dict[Key, np.ndarray], count: int) -> list[np.ndarray]:
    """`_SCALARS`, each `[transitions, agents]`."""
    shape = (count, len(group.agents))

    def read(key: Key) -> np.ndarray:
        array = arrays[key].reshape(count, -1)
        if array.shape[1] not in (1, shape[1]):
            raise refusal(f"{key} has shape {arrays[key].shape[1:]} for each step, but must be one number an agent")
        return array

    def for_each_agent(array: np.ndarray) -> np.ndarray:
        return array if array.shape == shape else array.repeat(shape[1], 1)

    def any_of(keys: list[Key]) -> np.ndarray:
        return functools.reduce(np.logical_or, map(read, keys), np.zeros(shape, bool))

    # The root's flags also end the lives that have none of their own. Those are truncated.
    levels = [("next", *group.key), ("next",)]
    flags = [(*level, name) for level in levels for name in FLAGS if (*level, name) in arrays]
    own = [key for key in flags if key[:-1] == flags[0][:-1]]
    terminated = [key for key in own if key[-1] == "terminated"] or [key for key in own if key[-1] == "done"]

    mask_key = plan.mask_keys.get(group)
    acts = np.ones(shape, bool) if mask_key is None else read(mask_key)
    if NOT_PADDING in arrays:
        acts = acts & read(NOT_PADDING)
    joins = any_of([("next", *mask_key)] if mask_key and ("next", *mask_key) in arrays else [])
    return [for_each_agent(read(plan.reward_keys[group])), any_of(terminated), any_of(flags), acts, joins]
