"""Several batches as one, joined along the batch axis."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from marl_replay.batch import arrays
from marl_replay.batch.device import Device
from marl_replay.batch.fields import FIELDS
from marl_replay.batch.layout import BatchLayout
from marl_replay.batch.parts import of_agents
from marl_replay.batch.values import ByAgent, FieldValues, map_leaves, stack_agents
from marl_replay.common import names_in_words
from marl_replay.schema import Tree, map_tree

_IF_MISSING = {"weight": np.float32(1), "relabeled": np.False_}


def concatenate(batches: Sequence[FieldValues]) -> FieldValues:
    """See `Batch.concatenate`."""
    if not batches:
        raise ValueError("concatenate needs at least one batch.")
    first = batches[0]
    batches = _with_equal_time([_ordered_like(first, batch) for batch in batches])
    stores = {batch.layout.store for batch in batches}
    layout = dataclasses.replace(
        first.layout,
        n_step=max(batch.layout.n_step for batch in batches),
        store=first.layout.store if len(stores) == 1 else None,
    )
    # Stores may differ in their lanes, so `lane` cannot be derived from the joined `index`.
    stored = dict.fromkeys([*(name for batch in batches for name in batch.stored), "lane"])
    shape = (sum(batch.shape[0] for batch in batches), *batches[0].shape[1:])
    joined = FieldValues(layout, shape, {name: _join_field(batches, name) for name in stored}, first.device)
    joined.keep_axes_of_extras(batches[0])
    for name in dict.fromkeys(name for batch in batches for name in batch.computed() if name not in stored):
        if all(batch[name] is not None for batch in batches):
            joined.remember(name, _join_field(batches, name))
    return joined


def _traits(layout: BatchLayout, axes: int, device: Device | None) -> dict[str, object]:
    kind = "joint" if layout.joint else "independent" if layout.agent_axis else "one agent a draw"
    return {
        "agents": set(layout.agents),
        "kind": kind if layout.agent_axis or not layout.joint else "one agent's part of a joint batch",
        "axes": ("no batch axis", "no time axis", "a time axis")[axes],
        "being a rollout": layout.is_rollout,
        "device": repr(device),
        "history": layout.history,
        "padding": layout.padding if (layout.history or 1) > 1 else None,
    }


@functools.lru_cache(maxsize=256)
def check_joinable(
    first: BatchLayout,
    second: BatchLayout,
    devices: tuple[Device | None, Device | None],
    axes: tuple[int, int] = (1, 1),
) -> None:
    """Refuse what two batches must agree in, but do not. `axes` are the lengths of their shapes."""
    wanted_traits, found_traits = map(_traits, (first, second), axes, devices)
    for (name, wanted), found in zip(wanted_traits.items(), found_traits.values(), strict=True):
        if found != wanted:
            raise ValueError(f"These batches differ in {name}, so they cannot be joined: {wanted} and {found}.")
    for member in first.members if second is not first else ():
        other = second.members[second.positions[member.name]]
        if member.signature() != other.signature():
            both = " and ".join(str(own[1:]) for own in (member, other))
            raise ValueError(f"These batches differ in the spaces or the delay of {member.name!r}: {both}.")


def _ordered_like(first: FieldValues, batch: FieldValues) -> FieldValues:
    """`batch`, with its agents in the order of `first`."""
    if not batch.shape:
        raise ValueError("The latest() of one lane has no batch axis to join along. Use latest(lane=None).")
    if batch is first:
        return batch
    layout = batch.layout
    check_joinable(first.layout, layout, (first.device, batch.device), (len(first.shape), len(batch.shape)))
    if layout.agents == first.layout.agents:
        return batch
    if layout.agent_axis:
        return of_agents(batch, first.layout.agents)
    renumbered = batch.with_leaves(lambda leaf: leaf)
    positions = np.array([first.layout.positions[agent] for agent in layout.agents])
    renumbered["agent_index"] = arrays.like(positions, batch["agent_index"])[batch["agent_index"]]
    return renumbered


def _with_equal_time(batches: Sequence[FieldValues]) -> list[FieldValues]:
    longest = max(batch.shape[-1] for batch in batches)
    return [padded(batch, longest) if batch.has_time and batch.shape[1] < longest else batch for batch in batches]


def padded(batch: FieldValues, time: int) -> FieldValues:
    """The same steps on a longer time axis."""

    def of_field(name: str, value: Tree) -> Tree:
        def of_leaf(leaf: Any) -> Any:
            axes = batch.axes_of(name, leaf, is_part=isinstance(value, ByAgent))
            if axes is None or not axes.time:
                return leaf
            return arrays.padded(leaf, 1 + axes.agent, time, FIELDS[name].padding_of(leaf))

        return map_leaves(of_leaf, value)

    return batch.mapped(of_field, lambda trajectory: padded(trajectory, time + 1), shape=(batch.shape[0], time))


def _join_field(batches: Sequence[FieldValues], name: str) -> Tree:
    values = [batch[name] for batch in batches]
    if name != "extras" and _are_as_sampled(batches, name, values):
        return arrays.concatenate(values, axis=int(batches[0].layout.has_agent_axis(name)))
    if all(isinstance(value, FieldValues) for value in values):
        return concatenate(values)
    if not any(isinstance(value, ByAgent) for value in values):
        return _join_trees(batches, name, values, is_part=False)
    parts = {}
    for agent, position in batches[0].layout.positions.items():
        own = [batch.part(name, value, position) for batch, value in zip(batches, values, strict=True)]
        parts[agent] = _join_trees(batches, name, own, is_part=True)
    return stack_agents(parts)


def _are_as_sampled(batches: Sequence[FieldValues], name: str, values: list[Tree]) -> bool:
    """Whether all are one array, with the field's own axes, and alike beyond those. That needs no further look."""
    first = values[0]
    if type(first) is not np.ndarray and not arrays.is_tensor(first):
        return False
    for batch, value in zip(batches, values, strict=True):
        leading = batch.leading_shape(name)
        if type(value) is not type(first) or value.dtype != first.dtype:
            return False
        if value.shape != leading + first.shape[len(leading) :]:
            return False
    return True


def _join_trees(batches: Sequence[FieldValues], name: str, trees: list[Tree], is_part: bool) -> Tree:
    if all(tree is None for tree in trees):
        return None
    if name in _IF_MISSING:
        pairs = zip(batches, trees, strict=True)
        trees = [np.full(b.leading_shape(name), _IF_MISSING[name]) if tree is None else tree for b, tree in pairs]
    if name == "extras":
        shared = [key for key in trees[0] or () if all(key in (tree or ()) for tree in trees)]
        if not shared:
            return None
        trees = [{key: tree[key] for key in shared} for tree in trees]
    if any(tree is None for tree in trees):
        raise ValueError(f"Only some of these batches have {name}. Drop it with batch.replace({name}=None).")
    structures = [map_tree(lambda _: "array", tree) for tree in trees]
    if any(structure != structures[0] for structure in structures):
        raise ValueError(f"These batches differ in the parts of {name}: {names_in_words(structures)}.")
    return map_tree(lambda *leaves: _join_leaves(batches, name, leaves, is_part), *trees)


def _join_leaves(batches: Sequence[FieldValues], name: str, leaves: Sequence[Any], is_part: bool) -> Any:
    if not any(getattr(leaf, "shape", ()) for leaf in leaves) and all(leaf == leaves[0] for leaf in leaves):
        return leaves[0]  # A number that holds for all draws.
    forms = {}
    for batch, leaf in zip(batches, leaves, strict=True):
        axes = batch.axes_of(name, leaf, is_part=is_part)
        if axes is None:
            raise batch.lacks_axes(name, leaf)
        dtype = str(leaf.dtype).removeprefix("torch.")
        forms[axes.agent, tuple(leaf.shape[1 + axes.agent :]), dtype] = f"{dtype}{list(leaf.shape)}"
    if len(forms) > 1:
        raise ValueError(f"These batches differ in the shape or dtype of {name}: {' and '.join(forms.values())}.")
    ((has_agent_axis, *_),) = forms
    return arrays.concatenate(leaves, axis=int(has_agent_axis))
