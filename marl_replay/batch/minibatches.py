"""A batch in shuffled parts."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from marl_replay.batch import arrays, joining
from marl_replay.batch.fields import NO_STEP
from marl_replay.batch.shuffling import permutations
from marl_replay.batch.splitting import splitter
from marl_replay.batch.values import Axes, ByAgent, FieldValues
from marl_replay.common import whole_number
from marl_replay.schema import Tree, map_tree, to_numpy

_ONLY_WITH_TIME = ("valid", "first", "team_first")


def minibatches(
    values: FieldValues, size: int, epochs: int, chunk: int | None, seed: int | None, extras: Mapping[str, Tree]
) -> Iterator[FieldValues]:
    """See `Batch.minibatches`. It raises when it is called, not at the first part."""
    size = whole_number("size", size, 1)
    epochs = whole_number("epochs", epochs, 0)
    chunk = None if chunk is None else whole_number("chunk", chunk, 1)
    seed = None if seed is None else whole_number("seed", seed, 0)
    if not values.layout.has_steps:
        raise ValueError("minibatches needs a batch of steps, not latest() or a trajectory.")
    if values.has_time and not values.layout.is_rollout:
        raise ValueError("minibatches needs a rollout or a batch without a time axis. For sequences, use take.")
    if chunk is not None and not values.has_time:
        raise ValueError("chunk cuts the time axis of a rollout, but this batch has none.")

    whole = _with_extras(values, extras)
    if values.has_time:
        whole = _cut(whole, chunk)
        draws = np.flatnonzero(_valid_on_host(whole).reshape(whole.shape[0], chunk or 1).any(1))
        if chunk is None:
            for name in _ONLY_WITH_TIME:
                whole[name] = None
    else:
        draws = np.arange(whole.shape[0])
    if seed is None:
        steps = values["_steps"]
        random = values.layout.orders.next_generator(to_numpy(steps) if _has_data(steps) else draws)
    else:
        random = np.random.default_rng(seed)
    return _shuffled(whole, draws, size, epochs, random)


def _shuffled(
    whole: FieldValues, draws: np.ndarray, size: int, epochs: int, random: np.random.Generator
) -> Iterator[FieldValues]:
    splitter_for = functools.cache(functools.partial(splitter, whole))
    for order in itertools.islice(permutations(draws, random), epochs):
        for start in range(0, len(order), size):
            positions = order[start : start + size]
            yield splitter_for(len(positions))(positions)


def _valid_on_host(values: FieldValues) -> np.ndarray:
    valid = values["valid"]
    return to_numpy(valid) != 0 if _has_data(valid) else to_numpy(values["_steps"]) != NO_STEP


def _has_data(field: Any) -> bool:
    return field is not None and not getattr(field, "is_meta", False)


def _with_extras(values: FieldValues, extras: Mapping[str, Tree]) -> FieldValues:
    """New values that have these extras too."""
    new = values.with_leaves(lambda leaf: leaf)
    if not extras:
        return new
    for name, tree in extras.items():
        if new.layout.agent_axis and isinstance(tree, Mapping) and tree.keys() & new.layout.positions.keys():
            raise ValueError(f"{name} is a dict by agent. Stack its arrays along the agent axis, as reward has them.")
    added = {name: map_tree(lambda leaf, name=name: _checked(new, name, leaf), tree) for name, tree in extras.items()}
    present = new["extras"]
    if isinstance(present, ByAgent):
        positions = new.layout.positions.items()
        new["extras"] = ByAgent({a: {**(present[a] or {}), **new.part("extras", added, i)} for a, i in positions})
    else:
        new["extras"] = {**(present or {}), **added}
    return new


def _checked(values: FieldValues, name: str, leaf: Any) -> Any:
    """A keyword array, on the batch's device."""
    array = leaf if arrays.is_tensor(leaf) else to_numpy(leaf)
    shape = tuple(array.shape)
    own = values.leading_shape("reward")
    team = values.leading_shape("team_discount") if values.layout.joint else None
    if shape[: len(own)] != own and shape != team:
        or_team = f", or be exactly {team} if it is the team's" if team and team != own else ""
        raise ValueError(f"{name} has shape {shape}, but must begin with the shape of reward, {own}{or_team}.")
    return array if values.device is None else values.device.move(array)


def _cut(rollout: FieldValues, chunk: int | None) -> FieldValues:
    """Each piece of `chunk` positions as a draw of its own. Without a `chunk`, each position, and no time axis."""
    lanes, time = rollout.shape
    pieces = -(-time // (chunk or 1))
    if chunk and time % chunk:
        rollout = joining.padded(rollout, pieces * chunk)
    shape = (lanes * pieces, chunk) if chunk else (lanes * pieces,)
    lane_of_piece = np.arange(lanes).repeat(pieces)

    def of_field(name: str, value: Tree) -> Tree:
        def of_leaf(leaf: Any, axes: Axes) -> Any:
            if not axes.time:
                return arrays.take(leaf, lane_of_piece, axis=int(axes.agent))
            return leaf.reshape(*leaf.shape[: axes.agent], *shape, *leaf.shape[axes.agent + 2 :])

        return rollout.map_along_draws(name, value, of_leaf)

    layout = rollout.layout if chunk else dataclasses.replace(rollout.layout, is_rollout=False)
    rollout.stored.pop("trajectory", None)
    return rollout.mapped(of_field, lambda trajectory: trajectory, shape=shape, layout=layout)
