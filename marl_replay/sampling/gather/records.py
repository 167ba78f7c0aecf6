"""What `BatchOutputs` says of each array of a batch."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from marl_replay.sampling.gather import arrays
from marl_replay.schema import Column, MaskPart, SpaceSpec, Table


class Output(NamedTuple):
    """One array of the block. Its axes are `agents`, then the batch's, then `shape`."""

    agents: tuple[int, ...]
    """The size of its agent axis, if it has one."""
    per_draw: bool
    dtype: np.dtype
    shape: tuple[int, ...]


class Part(NamedTuple):
    """A field for the positions of the agent axis among which it is alike: one output per leaf of `spec`."""

    positions: tuple[int, ...]
    outputs: list[int]
    spec: SpaceSpec | None


@dataclass(frozen=True)
class Indirect:
    """A large leaf. The kernel writes only where each frame is: its address, or its key if it is compressed."""

    field: str
    leaf: int
    positions: tuple[int, ...]
    tables: list[Table]
    """Each position's."""
    places: int
    """The output with the addresses or keys."""
    values: int
    """The output to fill."""


class DeviceLeaf(NamedTuple):
    """A leaf on the store's device. The kernel writes only each frame's row number."""

    column: Column
    rows: int
    """The output with the row numbers."""
    values: int
    """The output that the column's `take` gives."""
    mask_parts: tuple[MaskPart, ...]
    """If it comes out as an action mask."""


class PackedLeaf(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    copies: arrays.Copies
    """One for each member, to the start of an array of its own."""


class PackedField(NamedTuple):
    """A field and its `next_` twin that are not in the block."""

    next_name: str
    spec: SpaceSpec
    mode: int
    leaves: list[PackedLeaf]
