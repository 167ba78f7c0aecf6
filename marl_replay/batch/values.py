"""The one place where a batch's values are kept. Every reader goes through it, so all see the same."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from marl_replay.batch import arrays
from marl_replay.batch.device import Device
from marl_replay.batch.fields import FIELDS, Field
from marl_replay.batch.layout import BatchLayout
from marl_replay.batch.packed import Packed, unpacked
from marl_replay.schema import Agent, Tree, leaves_of, map_tree


class ByAgent(dict[Agent, Tree]):
    """The value of a field that differs in shape or dtype between agents: each one's part, without an agent axis."""


class AssignedByAgent(ByAgent):
    """Parts that the user has assigned as a dict, and so may read back as one."""


@dataclass(frozen=True)
class NoPart:
    """In some agents' part of a batch, it stands for an assigned value that could not be split. Reading it raises."""

    reason: str


class Axes(NamedTuple):
    """Which of the batch's axes an array begins with. `B` is not named: an array has it if the batch has."""

    agent: bool
    time: bool


class _Derived(NamedTuple):
    value: Tree
    inputs: list[Any]
    """The leaves that it was computed from."""


class FieldValues:
    """The values behind a `Batch`.

    Attributes:
        shape: `(B,)`, `(B, time)`, or `()` for the `latest()` of one lane. One place in it is a *cell*.
        stored: the fields that were gathered or assigned. Derived ones are computed when first read.
            Either kind may be `Packed`, which only `peek` shows.
        device: None for NumPy arrays.
    """

    attributes: dict[str, Any] | None = None
    """For a trajectory, which has no lasting `Batch` of its own: the user's attributes."""

    known_axes: tuple[tuple[Any, Axes], ...] = ()
    """The extras whose axes their shape would tell wrongly, such as the team's `[B, k]` once `A == B == k`."""

    def __init__(
        self, layout: BatchLayout, shape: tuple[int, ...], stored: dict[str, Tree], device: Device | None
    ) -> None:
        self.layout = layout
        self.shape = shape
        self.stored = stored
        self.device = device
        self._derived: dict[str, _Derived] = {}

    @property
    def has_time(self) -> bool:
        return len(self.shape) == 2

    def __getitem__(self, name: str) -> Tree:
        """A field's value, or None if it does not apply."""
        return unpacked(self.peek(name))

    def peek(self, name: str) -> Tree:
        """Likewise, but a `Packed` value stays so."""
        if name in self.stored:
            if type(self.stored[name]) is NoPart:
                raise ValueError(self.stored[name].reason)
            return self.stored[name]
        field = FIELDS[name]
        if field.compute is None or any(self.peek(need) is None for need in field.needs):
            return None
        if not self._is_current(name):
            self.remember(name, self._compute(field, field.compute))
        return self._derived[name].value

    def __setitem__(self, name: str, value: Tree) -> None:
        self.stored[name] = value
        for other in list(self._derived):
            if name in (other, *FIELDS[other].inputs):
                del self._derived[other]

    # Derived fields

    def _inputs(self, name: str) -> list[Any]:
        inputs = map(self.peek, FIELDS[name].inputs)
        return leaves_of(tuple(value.identity() if type(value) is Packed else value for value in inputs))

    def _is_current(self, name: str) -> bool:
        """It is not after `batch.obs[key] = x`, which changes a dict and so passes by `__setitem__`."""
        if name not in self._derived:
            return False
        then = self._derived[name].inputs
        now = self._inputs(name)
        return len(then) == len(now) and all(map(operator.is_, then, now))

    def remember(self, name: str, value: Tree) -> None:
        """Keep a derived field's value, until something that it needs is assigned."""
        self._derived[name] = _Derived(value, self._inputs(name))

    def computed(self) -> dict[str, Tree]:
        """The derived fields that have been read and are current. The user may have changed them in place."""
        return {name: unpacked(self._derived[name].value) for name in list(self._derived) if self._is_current(name)}

    def _compute(self, field: Field, compute: Callable[["FieldValues"], Tree]) -> Tree:
        def checked(values: FieldValues) -> Tree:
            result = compute(_Inputs(values, field))
            wanted = values.leading_shape(field.name)
            for leaf in leaves_of(result):
                if hasattr(leaf, "dtype") and tuple(leaf.shape[: len(wanted)]) != wanted:
                    raise ValueError(f"{field.name} came out with shape {tuple(leaf.shape)}, but must begin {wanted}.")
            return result

        value = self.for_each_kind(checked, field.needs, field.uses_spaces, field.may_use)
        device = self.device
        if device is None or field.is_hidden:
            return value
        return map_leaves(lambda leaf: device.move(leaf) if isinstance(leaf, np.ndarray) else leaf, value)

    def for_each_kind(
        self,
        compute: Callable[["FieldValues"], Tree],
        needs: Sequence[str],
        uses_spaces: bool,
        may_use: Sequence[str] = (),
    ) -> Tree:
        """`compute(self)`, or agent by agent if they differ in what it `needs` or, where it matters, in spaces."""
        differ = any(isinstance(self.peek(name), ByAgent) for name in needs)
        if not self.layout.agent_axis or not (differ or (uses_spaces and not self.layout.members_are_alike)):
            return compute(self)
        inputs = {name: self[name] for name in (*needs, *may_use)}
        parts = {}
        for agent, position in self.layout.positions.items():
            own = {name: self.part(name, value, position) for name, value in inputs.items()}
            is_complete = all(own[name] is not None for name in needs if inputs[name] is not None)
            part = FieldValues(self.layout.of_agent(position), self.shape, own, self.device)
            parts[agent] = unpacked(compute(part)) if is_complete else None
        return stack_agents(parts)

    # Axes

    def leading_shape(self, name: str) -> tuple[int, ...]:
        """The axes that a field's arrays begin with, as the sampler gives them."""
        layout = self.layout
        cells = self.shape[:1] if len(self.shape) == 2 and layout.is_per_draw(name) else self.shape
        return (len(layout.members), *cells) if layout.has_agent_axis(name) else cells

    def axes_of(self, name: str, leaf: object, *, is_part: bool = False) -> Axes | None:
        """Told from its shape, since the user may have assigned it. None if it follows none of the batch's axes.

        `is_part` says that the leaf is from a `ByAgent`.
        """
        for known, axes in self.known_axes:
            if known is leaf:
                return axes
        field = FIELDS[name]
        shape = tuple(getattr(leaf, "shape", ()))
        agent_choices = (False, True) if field.of_team and self.layout.joint else (True, False)
        for time in (True, False) if self.has_time and not self.layout.is_per_draw(name) else (False,):
            for agent in agent_choices if self.layout.agent_axis and not is_part else (False,):
                leading = (len(self.layout.members),) * agent + self.shape[: 1 + time]
                if shape[: len(leading)] == leading:
                    return Axes(agent, time)
        return None

    def keep_axes_of_extras(self, source: "FieldValues") -> None:
        """Note the axes that each of these extras had in the values that it was made from."""
        before = source.stored.get("extras")
        after = self.stored.get("extras")
        if type(before) is not dict or type(after) is not dict or self.layout.agent_axis != source.layout.agent_axis:
            return
        for name in after:
            for old, new in zip(leaves_of(before[name]), leaves_of(after[name]), strict=True):
                axes = source.axes_of("extras", old)
                axes = axes and Axes(axes.agent, axes.time and self.has_time)
                if axes and axes != self.axes_of("extras", new):
                    self.known_axes += ((new, axes),)

    def why_no_parts(self, name: str, value: Tree) -> NoPart | None:
        """None, unless a field that has an agent axis was assigned an array without the batch's axes."""
        if name == "extras" or not self.layout.has_agent_axis(name):
            return None
        for leaf in leaves_of(value):
            if getattr(leaf, "shape", ()) and self.axes_of(name, leaf) is None:
                return NoPart(str(self.lacks_axes(name, leaf)))
        return None

    def lacks_axes(self, name: str, leaf: Any) -> ValueError:
        found = f"has shape {tuple(leaf.shape)}" if hasattr(leaf, "shape") else f"holds a {type(leaf).__name__}"
        return ValueError(f"{name} {found}, but needs an array that begins with the axes {self.leading_shape(name)}.")

    def map_along_draws(self, name: str, value: Tree, change: Callable[[Any, Axes], Any]) -> Tree:
        """`change(leaf, axes)` of a field's arrays, which must have the batch's axes. A number holds for all draws."""

        def of_leaf(leaf: Any) -> Any:
            if not getattr(leaf, "shape", ()) and not isinstance(leaf, list):
                return leaf
            axes = self.axes_of(name, leaf, is_part=isinstance(value, ByAgent))
            if axes is None:
                raise self.lacks_axes(name, leaf)
            return change(leaf, axes)

        return map_leaves(of_leaf, value)

    def part(self, name: str, value: Tree, position: int) -> Tree:
        """A view of one agent's part of a field's value. What is the team's is passed on whole."""
        if isinstance(value, ByAgent):
            return map_tree(lambda leaf: leaf, value.get(self.layout.members[position].name))

        def own(leaf: Any) -> Any:
            axes = self.axes_of(name, leaf)
            return arrays.part_of(leaf, position) if axes and axes.agent else leaf

        return self.why_no_parts(name, value) or map_tree(own, value)

    # New values from these

    def mapped(
        self,
        change: Callable[[str, Tree], Tree],
        change_trajectory: Callable[["FieldValues"], "FieldValues"],
        **traits: Any,
    ) -> "FieldValues":
        """New values, with `change(name, value)` of each field that has one. `traits` are new attributes."""

        def changed(name: str, value: Tree) -> Tree:
            if isinstance(value, FieldValues):
                return change_trajectory(value)
            return None if value is None else change(name, unpacked(value))

        new = FieldValues(self.layout, self.shape, {k: changed(k, v) for k, v in self.stored.items()}, self.device)
        vars(new).update(traits)
        new.keep_axes_of_extras(self)
        for name, value in self.computed().items():
            new.remember(name, changed(name, value))
        return new

    def with_leaves(self, change: Callable[[Any], Any], **traits: Any) -> "FieldValues":
        """New values, with `change(leaf)` of each leaf that users can see. They share no dict with these."""
        new = self.mapped(
            lambda name, value: value if FIELDS[name].is_hidden else map_leaves(change, value),
            lambda trajectory: trajectory.with_leaves(change, **traits),
            **traits,
        )
        if self.attributes:
            new.attributes = map_tree(change, self.attributes)
        return new


class _Inputs(FieldValues):
    """What a derived field's function is given. Reading more than it has declared would leave it stale later."""

    def __init__(self, values: FieldValues, field: Field) -> None:
        inputs = {name: values.peek(name) for name in field.inputs}
        super().__init__(values.layout, values.shape, inputs, values.device)
        self._reader = field.name

    def peek(self, name: str) -> Tree:
        if name not in self.stored:
            raise ValueError(f"The field {self._reader!r} reads {name!r}, which is not in its needs or may_use.")
        return self.stored[name]


def map_leaves(change: Callable[[Any], Any], value: Tree) -> Tree:
    """`map_tree`, but a `ByAgent` stays one."""
    changed = map_tree(change, value)
    return type(value)(changed) if isinstance(value, ByAgent) else changed


def stack_agents(parts: Mapping[Agent, Tree]) -> Tree:
    """The agents' parts along a new first axis, or a `ByAgent` if they differ in structure, shape or dtype."""
    first, *others = [map_tree(_shape_and_dtype, part) for part in parts.values()]
    if any(other != first for other in others):
        return ByAgent(parts)
    return map_tree(lambda *leaves: arrays.stack(leaves) if hasattr(leaves[0], "shape") else leaves[0], *parts.values())


def _shape_and_dtype(leaf: Any) -> object:
    return (tuple(leaf.shape), str(leaf.dtype).removeprefix("torch.")) if hasattr(leaf, "shape") else leaf
