"""Copying each row of some episodes once, for a field, its `next_` twin and the trajectory, without padding."""

from typing import Annotated

import numpy as np

from marl_replay.batch import FIELDS, Device, Packed, recycled_empty
from marl_replay.kernels import ArrayOf, Records, long_kernel, unsigned
from marl_replay.rings import RingArrays
from marl_replay.sampling.gather.arrays import MASK, PLACE, TEAM_ROW, Places, PlanArrays
from marl_replay.sampling.gather.frames import copy_frames
from marl_replay.sampling.gather.masks import copy_masks
from marl_replay.sampling.gather.outputs import BatchOutputs
from marl_replay.sampling.gather.records import PackedField
from marl_replay.sampling.goals import NO_GOALS
from marl_replay.sampling.picks import Picks
from marl_replay.schema import Tree


def pack(
    outputs: BatchOutputs,
    plan: PlanArrays,
    cells: Picks,
    places: Places,
    shape: tuple[int, ...],
    device: Device | None,
) -> dict[str, Packed]:
    """The packed fields of a batch of this shape, and their twins."""
    by_of_team = {}
    fields = {}
    for name, field in outputs.packed.items():
        of_team = field.mode == TEAM_ROW
        if of_team not in by_of_team:
            by_of_team[of_team] = _distinct_places(places, of_team)
        distinct, ends = by_of_team[of_team]
        frames = _frames_of(outputs.reader.arrays, plan, field, cells, distinct)
        lead = (len(places),) * outputs.layout.has_agent_axis(name) + shape
        for twin, rows in zip((name, field.next_name), ends, strict=True):
            fields[twin] = Packed(frames, rows.reshape(lead), None if FIELDS[name].is_hidden else device)
    return fields


def _frames_of(rings: RingArrays, plan: PlanArrays, field: PackedField, cells: Picks, places: Places) -> Tree:
    leaves = [recycled_empty((places.size, *leaf.shape), leaf.dtype) for leaf in field.leaves]
    for leaf, frames in zip(field.leaves, leaves, strict=True):
        memory = frames.reshape(-1).view(np.uint8)
        if field.mode == MASK:
            copy_masks.run(plan, leaf.copies, 0, places, memory, ())
        else:
            copy_frames.run(rings, plan, leaf.copies, cells, NO_GOALS, 0, places, memory, ())
    return field.spec.build(leaves)


def _distinct_places(places: Places, of_team: bool) -> tuple[Places, np.ndarray]:
    """The ends of all windows as places `[1, n]`, and `[2, agent axis, cells]`: each window's two ends among those.

    An end that is the same as the one before it is listed once. The first place has no row, and stands for every end
    without an observation. What is `of_team` is read from the first agent, whether that is alive or not.
    """
    places = places[:1] if of_team else places
    distinct = recycled_empty((1 + 2 * places.size,), PLACE)
    ends = recycled_empty((2, *places.shape), np.int64)
    return distinct[None, : _list_ends.run(places, of_team, distinct, ends)], ends


@long_kernel
def _list_ends(
    places: Places,
    of_team: bool,
    distinct: Annotated[Records, ArrayOf(PLACE)],
    ends: Annotated[np.ndarray, ArrayOf(np.int64, 3)],
) -> int:
    distinct[0] = places[0, 0]
    distinct[0].row = -1
    distinct[0].age = -1
    listed = 0
    for position in range(len(places)):
        for i in range(places.shape[1]):
            place = places[position, i]
            for end in range(2):
                row = place.next_row if end else place.row
                age = min(place.row, 0) if of_team else place.next_age if end else place.age
                last = distinct[unsigned(listed)]
                if age >= 0 and (row != last.row or age != last.age or place.agent != last.agent):
                    listed += 1
                    distinct[unsigned(listed)] = place
                    distinct[unsigned(listed)].row = row
                    distinct[unsigned(listed)].age = age
                ends[end, position, i] = listed if age >= 0 else 0
    return listed + 1
