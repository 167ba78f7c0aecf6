"""The places of a step's values in pending writes, in the shapes of their spaces."""

from typing import Any

import numpy as np

from marl_replay.rings.pending import PendingWrites
from marl_replay.schema import MaskSpec, Place, Schema, SpaceSpec, Tree


def form_of(spec: SpaceSpec, views: list[np.ndarray], **traits: Any) -> Tree:
    """`views` has the rows of each leaf, and `traits` are those of a `Place`."""
    if not isinstance(spec, MaskSpec):
        return spec.build(Place(view, **traits) for view in views)
    places = []
    for view, parts in zip(views, spec.parts, strict=True):
        free = max((part.free for part in parts), default=0)
        places.append(Place(view, is_choice=not free, highest=free, **traits))
    return spec.build(places)


def forms_of_agent(pending: PendingWrites, kind: str, agent: int) -> list[Tree]:
    """One form, or none if the agent lacks that kind of field."""
    spec = pending.schema.specs[kind][agent]
    return [] if spec is None else [form_of(spec, pending.targets[kind][agent])]


def form_of_group(pending: PendingWrites, kind: str, group: tuple[int, ...], **traits: Any) -> Tree:
    """None, unless the group's values are alike and lie side by side. Masks need not be."""
    specs = pending.schema.specs[kind]
    if kind == "mask" and len({specs[agent].meaning for agent in group}) > 1:
        return None
    views = []
    for column in pending.schema.columns_of(group[0], kind):
        first = column.table.member(group[0])
        if column.table.agents[first : first + len(group)] != group:
            return None
        views.append(pending.values(column)[:, first : first + len(group)])
    return form_of(specs[group[0]], views, **traits)


def forms_of_state(pending: PendingWrites) -> list[Tree]:
    spec = pending.schema.specs["state"][0]
    return [] if spec is None else [spec.build(Place(view, for_all=True) for view in pending.group_targets["state"][0])]


def missing_masks_are_zeros(schema: Schema) -> bool:
    return not any(part.free for spec in schema.specs["mask"] if spec for parts in spec.parts for part in parts)
