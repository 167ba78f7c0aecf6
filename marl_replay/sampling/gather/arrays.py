"""A `GatherPlan` as its kernels see it."""

from typing import Annotated, TypeAlias

import numpy as np

from marl_replay.kernels import ArrayOf, Bound, Integers

# A copy's mode. 0 is no copy: an agent may have fewer than others.
ONE_ROW = 1
TEAM_ROW = 2  # One row, for the whole team.
OBSERVATIONS = 3  # Several frames, which are padded as observations are.
ACTIONS = 4  # Several frames, with zeros before the first.
MASK = 5

# What a copy that is `deferred` writes for each frame.
ADDRESSES = 1  # For `copy_large`.
ROW_NUMBERS = 2  # Of a column on a device. Its `source` is that of the agent's first row, and its `stride` is 1.

COPY = np.dtype(
    [
        ("mode", np.int64),
        ("source", np.int64),  # The address of the value in the agent's first row.
        ("stride", np.int64),
        ("nbytes", np.int64),  # Of one frame in the batch.
        ("target", np.int64),  # The offset of the agent's first cell in the block.
        ("at_next", np.int64),  # It copies at the window's end, t + m, instead of at t.
        ("in_record", np.int64),  # The value is in the same table as the header.
        ("frames", np.int64),
        ("lag", np.int64),  # The last frame is this many steps earlier.
        ("deferred", np.int64),  # 0 if it copies the frames themselves.
        ("code", np.int64),  # The `number_code` of a mask.
        ("first_part", np.int64),  # A mask's parts are `mask_parts[first_part:end_part]`.
        ("end_part", np.int64),
        ("goal_source", np.int64),  # Where a relabelled cell's frames come from instead, or 0.
        ("goal_stride", np.int64),
    ],
    align=True,
)
Copies: TypeAlias = Annotated[np.ndarray, ArrayOf(COPY, 2)]
"""`[members, copies]`. The members are the sampler's agents. Those of one pool agree, but for their sources."""

MASK_PART = np.dtype([("size", np.int64), ("free", np.int64)], align=True)

PLACE = np.dtype(
    [
        ("agent", np.int32),
        ("member", np.int32),
        ("ring_start", np.int64),
        ("row", np.int64),  # The position among the agent's rows, or -1 for a cell without a row.
        ("next_row", np.int64),
        ("age", np.int32),  # The steps into the life, or -1 where there is no observation.
        ("next_age", np.int32),
    ],
    align=True,
)
Places: TypeAlias = Annotated[np.ndarray, ArrayOf(PLACE, 2)]
"""`[agent axis, cells]`: where each window begins and ends. `gather` finds them, for the kernels that run after it."""


class Offsets(Bound):
    """Where in the block each output is that is not a copy, or -1."""

    index: int
    source: int
    lane: int
    reward: int
    discount: int
    terminated: int
    truncated: int
    alive: int
    next_alive: int
    team_discount: int
    valid: int
    age: int
    next_age: int
    steps: int


class PlanArrays(Bound):
    record_copies: Copies  # Those of one row that are `in_record`, which `gather` does itself.
    member_of: Integers  # By agent, from `lowest_agent` on.
    lowest_agent: int
    mask_parts: Annotated[np.ndarray, ArrayOf(MASK_PART)]
    has_free_masks: bool  # Some part is `FREE` where there is no mask.
    offsets: Offsets
    agents: Integers  # Along the agent axis. Unless the batch is joint, only their number counts.
    draws: int  # Of the whole batch.
    time: int  # The cells of one draw.
    source: int  # In a batch of a `Mix`: whose draws these are, of how many sources. Otherwise 0 of 1.
    sources: int
    joint: bool
    has_steps: bool
    is_rollout: bool  # Its index has the time axis.
    repeats_first: bool
    gamma: float
    reach_back: int  # The bytes to prefetch before a header.
    reach_on: int  # The bytes to prefetch from a header on.
    chunk: int
    blank: int  # The address of zeros, which stand in for every row that is not there.
