"""From the errors that losses leave in a draw to one error for each step."""

import warnings

import numpy as np
from tensordict import TensorDictBase

from marl_replay.integrations.tensordicts import Key
from marl_replay.integrations.torchrl.keys import KeyPlan
from marl_replay.integrations.torchrl.teams import Group
from marl_replay.schema import to_numpy


def errors_of(data: TensorDictBase, key: Key, plan: KeyPlan) -> np.ndarray | None:
    """`[B]`, the largest error of a living agent, under `key` or under a group's `key`. None if there is none."""
    keys = dict.fromkeys([key, *((*group.key, *key) for group in plan.teams.groups)])
    largest = []
    for own in keys:
        if (given := data.get(own, None)) is None:
            continue
        errors = np.abs(to_numpy(given))
        alive = _alive(data, _owners(own, errors.shape, plan), plan)
        if alive is not None:
            errors = np.where(alive[..., None], errors.reshape(*alive.shape, -1), 0)
        largest.append(errors.reshape(len(errors), -1).max(1))
    return np.max(largest, 0) if largest else None


def _owners(key: Key, shape: tuple[int, ...], plan: KeyPlan) -> list[Group]:
    """The groups whose agents these errors may be of. At the root, `[B, 1]` is a team's."""
    fitting = [group for group in plan.teams.groups if shape[1:2] == (len(group.agents),)]
    named = [group for group in fitting if group.key and group.has(key)]
    return named if named or shape[1:] == (1,) else fitting


def _alive(data: TensorDictBase, owners: list[Group], plan: KeyPlan) -> np.ndarray | None:
    masks = [data.get(plan.mask_keys[group], None) for group in owners if group in plan.mask_keys]
    alive = [to_numpy(mask).reshape(len(mask), -1) for mask in masks if mask is not None]
    if not alive:
        return None
    if any((other != alive[0]).any() for other in alive[1:]):
        warnings.warn(
            "The errors fit several groups, so those of absent agents may set priorities. Let each loss put them into "
            'its group: loss.set_keys(priority=(group, "td_error")).',
            stacklevel=4,
        )
    return np.any(alive, 0)
