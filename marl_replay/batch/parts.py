"""Parts of a batch: some of its draws, one of its agents, or several of them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from marl_replay.batch import arrays
from marl_replay.batch.fields import FIELDS
from marl_replay.batch.values import ByAgent, FieldValues, stack_agents
from marl_replay.common import names_in_words
from marl_replay.schema import Agent, Tree, map_tree, to_numpy


def take(values: FieldValues, draws: Any) -> FieldValues:
    """Copies of these draws: integers, a slice or a bool mask."""
    if not values.shape:
        raise ValueError("The latest() of one lane has no batch axis to take from. Use latest(lane=None).")
    return _take(values, _positions(draws, values.shape[0]))


def _positions(draws: Any, size: int) -> np.ndarray:
    if isinstance(draws, slice):
        return np.arange(*draws.indices(size))
    array = to_numpy(draws)
    if array.dtype == bool:
        if array.shape != (size,):
            raise ValueError(f"A mask over this batch's draws must have shape ({size},), but has {array.shape}.")
        return np.flatnonzero(array)
    if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"draws must be integers, a slice or a bool mask, not {array.dtype} of shape {array.shape}.")
    array = array.reshape(-1)
    if (outside := array[(array < -size) | (array >= size)]).size:
        raise IndexError(f"Draw {outside[0]} is not in this batch of {size}.")
    return array.astype(np.int64) % max(size, 1)


def _take(values: FieldValues, positions: np.ndarray) -> FieldValues:
    return with_other_draws(values, len(positions), lambda leaf, axis: arrays.take(leaf, positions, axis))


def with_other_draws(values: FieldValues, size: int, change: Callable[[Any, int], Any]) -> FieldValues:
    """New values of `size` draws, with `change(leaf, axis)` of each array, where `axis` is that of its draws."""

    def of_field(name: str, value: Tree) -> Tree:
        return values.map_along_draws(name, value, lambda leaf, axes: change(leaf, int(axes.agent)))

    shape = (size, *values.shape[1:])
    return values.mapped(of_field, lambda trajectory: with_other_draws(trajectory, size, change), shape=shape)


def of_agent(values: FieldValues, agent: Agent) -> FieldValues:
    """One agent's part, as views. Of a pooled batch, copies of that agent's draws."""
    position = values.layout.position_of(agent)
    if values.layout.pooled:
        return _of_member(_take(values, np.flatnonzero(to_numpy(values["agent_index"]) == position)), position)
    return _of_member(values, position)


def _of_member(values: FieldValues, position: int) -> FieldValues:
    return values.mapped(
        lambda name, value: values.part(name, value, position),
        lambda trajectory: _of_member(trajectory, position),
        layout=values.layout.of_agent(position),
    )


def of_agents(values: FieldValues, agents: Sequence[Agent]) -> FieldValues:
    """Copies of these agents' parts, along an agent axis in this order."""
    layout = values.layout
    positions = [layout.position_of(agent) for agent in agents]
    if not positions or len(set(positions)) < len(positions):
        raise ValueError(f"Name at least one agent, and each once, not [{names_in_words(agents)}].")
    if layout.pooled:
        raise ValueError("A pooled batch has no agent axis, since each draw is one agent's. Use batch[agent].")

    def of_field(name: str, value: Tree) -> Tree:
        if isinstance(value, ByAgent):
            return stack_agents({agent: map_tree(_copy, value.get(agent)) for agent in agents})

        def of_leaf(leaf: Any) -> Any:
            axes = values.axes_of(name, leaf)
            if not layout.agent_axis and axes and not (layout.joint and FIELDS[name].of_team):
                return arrays.stack([leaf])
            return arrays.take(leaf, np.array(positions), axis=0) if axes and axes.agent else _copy(leaf)

        return values.why_no_parts(name, value) or map_tree(of_leaf, value)

    new_layout = layout.with_agent_axis([layout.members[position] for position in positions])
    new = values.mapped(of_field, lambda trajectory: of_agents(trajectory, agents), layout=new_layout)
    if new["team_discount"] is not None and new["next_alive"] is not None:
        new["team_discount"] = arrays.zeroed(new["team_discount"], keep=(new["next_alive"] != 0).any(0))
    return new


def _copy(leaf: Any) -> Any:
    return leaf.clone() if arrays.is_tensor(leaf) else leaf.copy() if isinstance(leaf, np.ndarray) else leaf
