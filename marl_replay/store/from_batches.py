"""Checks a call's arrays `[lanes, agents, ...]`, and copies them into one pending write per lane."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from marl_replay.rings import PendingWrites
from marl_replay.schema import LABELS, MASK, Tree, convert, refusal, scalar
from marl_replay.store.from_dicts import stage_state

_NEEDS_NO_CHECK = {"d": "dfl", "?": "?"}
"""For the dtype of rewards and that of flags, the dtypes that it can always hold."""


def stage_lanes(pending: PendingWrites, operation: int, lanes: Any, present: Any, masks: Tree, state: Tree) -> int:
    """Stage what `begin_batch` and `add_batch` both may be given. Returns the number of writes."""
    schema = pending.schema
    lanes = np.arange(schema.lanes) if lanes is None else _checked_lanes(lanes, schema.lanes)
    writes = len(lanes)
    pending.start(operation, lanes, writes)
    if present is None:
        pending.arrays.given[:writes] = True
    else:
        _stage_scalars(pending, "given", present, writes)
    if schema.info_masks:
        _stage_masks(pending, masks, writes)
    elif masks is not None:
        raise refusal("action_masks were given, but the store's first begin had none")
    stage_state(pending, state, writes)
    return writes


def stage_steps(pending: PendingWrites, writes: int, arrays: Sequence[Tree], extras: Tree) -> None:
    """`arrays` are the first five arguments of `add_batch`."""
    actions, observations, rewards, terminations, truncations = arrays
    stage_field(pending, "action", actions, writes)
    stage_field(pending, "obs", observations, writes)
    _stage_scalars(pending, "reward", rewards, writes)
    _stage_scalars(pending, "terminated", terminations, writes)
    _stage_scalars(pending, "truncated", truncations, writes)
    if pending.schema.extras:
        stage_field(pending, "extras", extras, writes)
    elif extras:
        raise refusal("extras were given, but the store declares none")


def stage_unseen_deaths(pending: PendingWrites, writes: int, alive: np.ndarray) -> None:
    """Give zeros to the living agents that terminate without being `present`. `alive` is `[lanes, agents]`."""
    arrays = pending.arrays
    dies = (alive[arrays.lane[:writes]] != 0) & arrays.terminated[:writes] & ~arrays.given[:writes]
    for agent in np.flatnonzero(dies.any(0)).tolist():
        for kind in ("obs", "mask"):
            spec = pending.schema.specs[kind][agent]
            for target, blank in zip(pending.targets[kind][agent], spec.blank() if spec else (), strict=True):
                target[:writes][dies[:, agent]] = blank
    arrays.given[:writes] |= dies


def stage_field(pending: PendingWrites, kind: str, values: Tree, writes: int) -> None:
    """`values` is one tree, or a list of one per group if the store has several."""
    schema = pending.schema
    for number, value in enumerate(_per_group(pending, kind, values)):
        names = schema.group_names[number]
        arrays = convert(schema.specs[kind][schema.groups[number][0]], value, LABELS[kind], names, (writes, len(names)))
        for target, array in zip(pending.group_targets[kind][number], arrays, strict=True):
            target[:writes] = array


def _checked_lanes(given: Any, lanes: int) -> np.ndarray:
    array = np.asarray(given)
    listed = array.tolist() if array.ndim == 1 and (array.dtype.kind in "iu" or not array.size) else [-1]
    if listed and (min(listed) < 0 or max(listed) >= lanes or len(set(listed)) < len(listed)):
        raise refusal(f"lanes must be different numbers from 0 to {lanes - 1}, but is {array}")
    return array


def _per_group(pending: PendingWrites, kind: str, values: Tree) -> Sequence[Tree]:
    groups = pending.schema.groups
    if len(groups) == 1:
        return (values,)
    if not isinstance(values, list) or len(values) != len(groups):
        raise refusal(f"{LABELS[kind]} must be a list with an entry for each of the store's groups")
    return values


def _stage_masks(pending: PendingWrites, values: Tree, writes: int) -> None:
    schema = pending.schema
    per_group = [None] * len(schema.groups) if values is None else _per_group(pending, "mask", values)
    for group, masks in zip(schema.groups, per_group, strict=True):
        converted: dict[object, list[np.ndarray]] = {}
        for position, agent in enumerate(group):
            spec = schema.specs["mask"][agent]
            if spec and spec.meaning not in converted:
                converted[spec.meaning] = convert(spec, masks, MASK, (schema.agents[agent],), (writes, len(group)))
            for leaf, target in enumerate(pending.targets["mask"][agent]):
                target[:writes] = converted[spec.meaning][leaf][:, position]


def _stage_scalars(pending: PendingWrites, name: str, values: Any, writes: int) -> None:
    """Rewards or flags, `[writes, agents]`."""
    target = getattr(pending.arrays, name)
    shape = (writes, target.shape[1])
    is_plain = type(values) is np.ndarray and values.shape == shape
    if not (is_plain and values.dtype.char in _NEEDS_NO_CHECK[target.dtype.char]):
        values = scalar(float if name == "reward" else bool, values, name, pending.schema.agents, shape)
    target[:writes] = values
