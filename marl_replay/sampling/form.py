"""The form of a batch: which arrays it has, and where they lie in the one block of memory that it owns."""

import enum
import math
import operator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from marl_replay.store.spaces import Spec


class Per(enum.Enum):
    """What an array has one entry for."""

    CELL = enum.auto()  # [agents, B, time]
    TEAM_CELL = enum.auto()  # [B, time]
    DRAW = enum.auto()  # [agents, B]
    TEAM_DRAW = enum.auto()  # [B]


@dataclass(frozen=True)
class Output:
    per: Per
    members: tuple[int, ...]
    dtype: np.dtype
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Part:
    """A field for the `members` of the agent axis among whom it is alike: one output per leaf of `spec`."""

    members: tuple[int, ...]
    outputs: tuple[int, ...]
    spec: Spec | None = None


@dataclass
class Form:
    """All about a batch but its size. Without an `agent_axis` it has one member, whatever `agents` are."""

    agents: list[Any]
    agent_axis: bool
    joint: bool
    pooled: bool
    timed: bool
    history: int | None
    repeat: bool
    n_step: int
    observation_spaces: list[Any]
    action_spaces: list[Any]
    state_space: Any
    extras_space: Any
    delays: list[int]
    alike: list[tuple[int, ...]]
    """Members whose observations, actions and delays flatten alike."""
    outputs: list[Output] = field(default_factory=list)
    fields: dict[str, list[Part]] = field(default_factory=dict)

    @property
    def members(self) -> tuple[int, ...]:
        return tuple(range(len(self.agents) if self.agent_axis else 1))

    def add(self, name: str, per: Per, members: tuple[int, ...], leaves: list[Any], spec: Spec | None = None) -> Part:
        """Add a part with one output for each `(dtype, shape)` of `leaves`."""
        first = len(self.outputs)
        self.outputs += [Output(per, members, np.dtype(dtype), shape) for dtype, shape in leaves]
        part = Part(members, tuple(range(first, len(self.outputs))), None if spec is None or spec.is_leaf else spec)
        self.fields.setdefault(name, []).append(part)
        return part

    def is_teams(self, name: str) -> bool:
        """Whether the field has no agent axis, though others have."""
        if name.removeprefix("next_") == "state":
            return self.joint
        parts = self.fields.get(name)
        return bool(
            parts and parts[0].outputs and self.outputs[parts[0].outputs[0]].per in (Per.TEAM_CELL, Per.TEAM_DRAW)
        )


class Sheet:
    """A form at one size. `cells` is `(B,)`, `(B, time)`, or `()` for one lane's latest."""

    def __init__(self, form: Form, cells: tuple[int, ...]) -> None:
        self.form, self.cells = form, cells
        self.shapes, self.offsets, self.nbytes = [], [], 0
        for output in form.outputs:
            agents = (len(output.members),) if form.agent_axis and output.per in (Per.CELL, Per.DRAW) else ()
            shape = agents + (cells if output.per in (Per.CELL, Per.TEAM_CELL) else cells[:1]) + output.shape
            self.shapes.append(shape)
            self.offsets.append(self.nbytes)
            self.nbytes += -(-math.prod(shape) * output.dtype.itemsize // 64) * 64
        self.dtypes = [output.dtype for output in form.outputs]
        self.numbers = {
            name: parts[0].outputs[0]
            for name, parts in form.fields.items()
            if len(parts) == 1 and parts[0].outputs and not parts[0].spec
        }
        """The output of each field that is one array."""
        self.plain = [name for name in self.numbers if not name.startswith("_")]
        # The closing 0 makes the result a tuple even if there is only one such field.
        self.pick_plain = operator.itemgetter(*(self.numbers[name] for name in self.plain), 0)
        self._record = None
        if self.nbytes < 2**31 and all(self.shapes):
            formats = list(zip(self.dtypes, self.shapes, strict=True))
            names = [f"f{number}" for number in range(len(formats))]
            self._record = np.dtype({"names": names, "formats": formats, "offsets": self.offsets})

    def __reduce__(self) -> tuple[Any, ...]:
        return Sheet, (self.form, self.cells)

    def cut(self, block: np.ndarray) -> Any:
        """The outputs, as views of `block`."""
        if self._record is not None:  # All views in one call, where NumPy's records can express them.
            return np.ndarray((), self._record, block).item()
        return [
            np.ndarray(*entry)
            for entry in zip(self.shapes, self.dtypes, [block] * len(self.shapes), self.offsets, strict=True)
        ]
