"""The places of a step's values in pending writes, in the shapes of their spaces."""

import numpy as np

from marl_replay.rings.pending import PendingWrites
from marl_replay.schema import FREE, MaskSpec, Place, Schema, SpaceSpec, Tree


def form_of(spec: SpaceSpec, views: list[np.ndarray], agent_axis: bool = False) -> Tree:
    """`views` has the rows of each leaf."""
    if not isinstance(spec, MaskSpec):
        return spec.build(Place(view, agent_axis) for view in views)
    places = []
    for view, parts in zip(views, spec.parts, strict=True):
        free = max((part.free for part in parts), default=0)
        places.append(Place(view, agent_axis, is_choice=not free, limits=(0, min(free, FREE)) if free else None))
    return spec.build(places)


def forms_of_agent(pending: PendingWrites, kind: str, agent: int) -> list[Tree]:
    """One form, or none if the agent lacks that kind of field."""
    spec = pending.schema.specs[kind][agent]
    return [] if spec is None else [form_of(spec, pending.targets[kind][agent])]


def forms_of_state(pending: PendingWrites) -> list[Tree]:
    spec = pending.schema.specs["state"][0]
    return [] if spec is None else [spec.build(Place(view, for_all=True) for view in pending.group_targets["state"][0])]


def missing_masks_are_zeros(schema: Schema) -> bool:
    return not any(part.free for spec in schema.specs["mask"] if spec for parts in spec.parts for part in parts)
