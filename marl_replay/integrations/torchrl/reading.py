"""From a joint batch back to the keys that the collector gave."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from marl_replay.batch import Batch, ByAgent, FieldValues, as_team_windows, values_of
from marl_replay.integrations.tensordicts import Key, build_tensordict, part_at
from marl_replay.integrations.torchrl.keys import DONE, EPISODE_MARK, FLAGS, TRAJECTORY, Entry, KeyPlan
from marl_replay.integrations.torchrl.teams import Group
from marl_replay.schema import MASK

_STEPS = "steps_to_next_obs"
_OF_OPTIONS = {
    "prev_action": "prev_action",
    "delay": "augmented_obs",
}
"""The field that each of these options adds to a group, now and next."""


def tensordict_of(batch: Batch, plan: KeyPlan, options: dict[str, Any], device: torch.device) -> TensorDict:
    values = values_of(batch)
    alive = values["alive"]
    arrays: dict[Key, np.ndarray] = {}
    for entry in plan.entries:
        if entry.path != EPISODE_MARK:
            arrays[entry.key] = _value_of(entry, values)
    arrays[TRAJECTORY] = arrays[TRAJECTORY].astype(np.int64)
    truncated = values["truncated"]
    if plan.tells_ends:  # The store also truncates where the next step never came. That is no end to a loss.
        goes_on = (values["next_alive"] & ~truncated).any(0)
        truncated = truncated & (goes_on | arrays["next", *DONE].ravel())
    for group in plan.teams.groups:
        arrays.update(_scalars(values, truncated, plan, group))
        arrays.update(_added_by_options(values, options, group))
        key = ("next", "reward") if len(plan.teams.groups) == 1 else ("next", "team_reward", *group.key)
        if key not in arrays:
            arrays[key] = _team_reward(values, group)

    arrays["index",] = values["index"]
    if values["weight"] is not None:
        arrays["priority_weight",] = values["weight"]
    if values.layout.n_step > 1:
        arrays[_STEPS,] = values["window"].max(0)[:, None].astype(np.int64)
    groups = [group for group in plan.teams.groups if group.key]
    sizes = {key: len(group.agents) for group in groups for key in (group.key, ("next", *group.key))}
    data = build_tensordict(arrays, alive.shape[1], device, sizes)
    if groups and values.layout.n_step > 1:
        data[_STEPS] = as_team_windows(data[_STEPS])
    return data


def _of_group(value: Any, group: Group, path: Key = ()) -> np.ndarray:
    """`[B, agents, ...]` of a field with an agent axis, or `[B, ...]` for a single agent."""
    if isinstance(value, ByAgent):
        return np.stack([part_at(value[agent], path) for agent in group.agents], 1)
    if not group.key:
        return part_at(value, path)[0]
    return part_at(value, path)[group.positions].swapaxes(0, 1).copy()


def _value_of(entry: Entry, values: FieldValues) -> np.ndarray:
    if entry.group is not None and entry.path == (MASK,) and entry.field.endswith("obs"):
        return _of_group(values[entry.field.replace("obs", MASK)], entry.group)  # All true for an absent agent.
    if entry.group is not None:
        return _of_group(values[entry.field], entry.group, entry.path)
    if entry.field != "extras":
        return part_at(values[entry.field], entry.path)
    return _of_one_that_acts(part_at(values["extras"], entry.path), values)


def _of_one_that_acts(array: np.ndarray, values: FieldValues) -> np.ndarray:
    """`[B, ...]` of a value that every agent of a step has."""
    return array[values["alive"].argmax(0), np.arange(array.shape[1])]


def _team_reward(values: FieldValues, group: Group) -> np.ndarray:
    """For a mixer, the mean over those who are alive: a shared reward must not count once for each survivor."""
    own = group.positions
    return (values["reward"][own].sum(0) / np.maximum(values["alive"][own].sum(0, np.float32), 1))[:, None]


def _scalars(values: FieldValues, all_truncated: np.ndarray, plan: KeyPlan, group: Group) -> dict[Key, np.ndarray]:
    """As in `PettingZooWrapper`, an absent agent has all three flags."""
    absent = ~_of_group(values["alive"], group)[..., None]
    terminated = _of_group(values["terminated"], group)[..., None] | absent
    truncated = _of_group(all_truncated, group)[..., None] | absent
    then = ("next", *group.key)
    arrays = {(*then, "done"): terminated | truncated, (*then, "terminated"): terminated}
    if (*then, "truncated") in plan.forms or ("next", "truncated") in plan.forms:
        arrays[*then, "truncated"] = truncated
    for name in FLAGS:
        if (*group.key, name) in plan.forms:
            arrays[*group.key, name] = absent.copy()

    if key := plan.mask_keys.get(group):
        shape = (len(absent), *plan.forms[key].shape)
        arrays[key] = ~absent.reshape(shape)
        arrays["next", *key] = _of_group(values["next_alive"] & ~all_truncated, group).reshape(shape)

    key = plan.reward_keys[group]
    is_own = group.has(key[1:])
    reward = _of_group(values["reward"], group) if is_own else _of_one_that_acts(values["reward"], values)
    arrays[key] = reward.reshape(len(reward), *plan.forms[key].shape).astype(plan.forms[key].dtype, copy=False)
    return arrays


def _added_by_options(values: FieldValues, options: dict[str, Any], group: Group) -> dict[Key, np.ndarray]:
    arrays = {}
    for option, field in _OF_OPTIONS.items():
        if options.get(option):
            arrays[*group.key, field] = _of_group(values[field], group)
            arrays["next", *group.key, field] = _of_group(values[f"next_{field}"], group)
    if options.get("return_to_go"):
        arrays[*group.key, "return_to_go"] = _of_group(values["return_to_go"], group)[..., None]
    return arrays
