"""Checks a call's arrays, `[lanes, agents, ...]` or by agent `[lanes, ...]`, and copies them into pending writes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from marl_replay.common import names_in_words
from marl_replay.rings import BEGIN, GivenTensor, GivenTensors, PendingWrites, Rings, ThreadWriter, stage_arrays
from marl_replay.schema import (
    EVERYONE,
    LABELS,
    MASK,
    Agent,
    DeviceValue,
    DoesNotFit,
    Schema,
    SpaceSpec,
    Tree,
    as_plain,
    convert,
    refusal,
    scalar,
    to_numpy,
)
from marl_replay.store.from_dicts import checked_state
from marl_replay.store.from_tensors import CallTensors

_NEEDS_NO_CHECK = {"d": "dfl", "?": "?"}
"""For the dtype of rewards and that of flags, the dtypes that it can always hold."""


def masks_like_batch(schema: Schema, masks: Tree) -> dict[Agent, Any]:
    """The `info_masks` for a store whose first call is `begin_batch` with these."""
    actions = schema.action_spaces[schema.agents[0]]
    if _names_agents(schema, masks) and not (len(schema.groups) == 1 and _has_keys_of(actions, masks)):
        return schema.masks_like(masks, lead=1)
    groups = schema.group_names
    per_group = masks if len(groups) > 1 and isinstance(masks, list) else [masks]
    return schema.masks_like({name: own for names, own in zip(groups, per_group, strict=False) for name in names}, 2)


class _Arrays(NamedTuple):
    """The arguments of `Store.add_batch`, in the order of `stage_arrays`. A beginning has only the first five."""

    lanes: Any = None
    present: Any = None
    observations: Tree = None
    masks: Tree = None
    state: Tree = None
    actions: Tree = None
    rewards: Any = None
    terminations: Any = None
    truncations: Any = None
    extras: Tree = None


def write_arrays(rings: Rings, operation: int, arrays: tuple[Any, ...]) -> None:
    """Store one call for many lanes. `arrays` are in the order of `_Arrays`."""
    writer = rings.writer()
    with writer.in_use:
        writes = stage_arrays.run(writer.batch_path, operation, *arrays)
        if writes:
            rings.commit(writer, writes)
            return
        given = _Arrays(*arrays)
        given = given._replace(extras=_extras_by_agent(rings.schema, given.extras))
        if rings.storages.on_device:
            with rings.device_columns.preparing(rings.schema.lanes):
                writes, tensors = _stage_tensors(rings, writer, operation, given)
            rings.commit(writer, writes, tensors)
        else:
            rings.commit(writer, _stage_declined(rings, writer, operation, given))


def _stage_declined(rings: Rings, writer: ThreadWriter, operation: int, given: _Arrays) -> int:
    """Returns the number of pending writes."""
    writes = stage_arrays.run(writer.batch_path, operation, *map(as_plain, given))
    return writes or _BatchCall(rings, writer.pending, operation, given).writes


def _stage_tensors(rings: Rings, writer: ThreadWriter, operation: int, given: _Arrays) -> tuple[int, GivenTensors]:
    """Likewise for a store with a device. It also returns the values that stay there."""
    tensors = CallTensors(rings.schema, rings.device_columns.device)
    kinds = {"observations": "obs", "state": "state", "extras": "extras"}
    arguments = [
        tensors.for_device(kinds[name], value) if name in kinds else tensors.for_host(value)
        for name, value in given._asdict().items()
    ]
    given = _Arrays(*tensors.fetched(arguments))
    if not tensors.has_device_values:
        return _stage_declined(rings, writer, operation, given), GivenTensors()
    call = _BatchCall(rings, writer.pending, operation, given)
    return call.writes, GivenTensors(call.tensors, call.unseen)


class _BatchCall:
    """Checks and stages a call that the fast path has declined.

    Attributes:
        writes: the number of its pending writes.
        tensors, unseen: those of `GivenTensors`.
    """

    def __init__(self, rings: Rings, pending: PendingWrites, operation: int, given: _Arrays) -> None:
        lanes = given.lanes
        present = given.present
        self.tensors: list[GivenTensor] = []
        self.unseen: np.ndarray | None = None
        self._rings = rings
        self._pending = pending
        self._schema = schema = pending.schema
        self._chosen: np.ndarray | None = None
        """A mask over all lanes, if the call has one. An array with a row for every lane is cut down by it."""
        self._lanes = np.arange(schema.lanes) if lanes is None else self._checked_lanes(lanes)
        self.writes = writes = len(self._lanes)
        pending.start(operation, self._lanes, writes)
        self._is_present_given = present is not None
        self._has_absent = present is not None
        if present is None:
            pending.arrays.given[:writes] = True
        else:
            self._stage_scalars("given", present)
        self._observe(given.observations, given.masks, given.state)
        if operation != BEGIN:
            self._act(given.actions, given.rewards, given.terminations, given.truncations, given.extras)

    def _checked_lanes(self, given: Any) -> np.ndarray:
        lanes = self._schema.lanes
        array = to_numpy(given)
        if array.dtype == bool and array.shape == (lanes,):
            self._chosen = None if array.all() else array
            return np.flatnonzero(array)
        listed = array.tolist() if array.ndim == 1 and (array.dtype.kind in "iu" or not array.size) else [-1]
        if listed and (min(listed) < 0 or max(listed) >= lanes or len(set(listed)) < len(listed)):
            wanted = f"different numbers from 0 to {lanes - 1}, or a bool mask of shape ({lanes},)"
            raise refusal(f"lanes must be {wanted}, but is {array}")
        return array

    def _observe(self, observations: Tree, masks: Tree, state: Tree) -> None:
        if self._schema.info_masks:
            self._stage_masks(masks)
        elif masks is not None:
            raise refusal("action_masks were given, but the store's first begin had none")
        state = self._cut(self._schema.specs["state"][0], state)
        self._put("state", tuple(self._schema.numbers.values()), checked_state(self._schema, state, (self.writes,)))
        for agent in self._stage_field("obs", observations):
            given = self._pending.arrays.given[: self.writes, agent]
            if self._is_present_given and given.any():
                raise refusal(f"observation of {self._schema.agents[agent]!r} is missing, though the agent is present")
            given[:] = False
            self._has_absent = True

    def _act(self, actions: Tree, rewards: Any, terminations: Any, truncations: Any, extras: Tree) -> None:
        self._require("action", self._stage_field("action", actions))
        self._require("reward", self._stage_scalars("reward", rewards))
        self._stage_scalars("terminated", terminations)
        self._stage_scalars("truncated", truncations)
        if self._schema.extras:
            self._require("extras", self._stage_field("extras", extras))
        elif extras:
            raise refusal("extras were given, but the store declares none")
        if self._has_absent and not self._schema.turn_based:
            self._stage_unseen_deaths()

    def _require(self, label: str, left_out: Sequence[int]) -> None:
        """A dict by agent may leave out only those who take no step."""
        for agent in left_out:
            acts = self._rings.cursors["alive"][self._lanes, agent] != 0
            if self._schema.turn_based:
                acts &= self._pending.arrays.given[: self.writes, agent]
            if acts.any():
                raise refusal(f"{label} of {self._schema.agents[agent]!r} is missing, though the agent is alive")

    def _stage_unseen_deaths(self) -> None:
        """Give zeros to the living agents that terminate without being present."""
        pending = self._pending
        given = pending.arrays.given[: self.writes]
        dies = (self._rings.cursors["alive"][self._lanes] != 0) & pending.arrays.terminated[: self.writes] & ~given
        for agent in np.flatnonzero(dies.any(0)).tolist():
            for kind in ("obs", "mask"):
                spec = self._schema.specs[kind][agent]
                for target, blank in zip(pending.targets[kind][agent], spec.blank() if spec else (), strict=True):
                    target[: self.writes][dies[:, agent]] = blank
        given |= dies
        self.unseen = dies

    # Fields with spaces

    def _stage_field(self, kind: str, values: Tree) -> Sequence[int]:
        """Returns the agents that a dict by agent leaves out."""
        schema = self._schema
        if self._is_by_agent(kind, values):
            return self._stage_by_agent(kind, values)
        for number, value in enumerate(self._per_group(kind, values)):
            names = schema.group_names[number]
            spec = schema.specs[kind][schema.groups[number][0]]
            arrays = convert(spec, self._cut(spec, value), LABELS[kind], names, (self.writes, len(names)))
            self._put(kind, schema.groups[number], arrays)
        return ()

    def _put(self, kind: str, agents: tuple[int, ...], arrays: Sequence[Any]) -> None:
        """For agents that are neighbours in their table. An array without an agent axis is each one's."""
        for column, array in zip(self._schema.columns_of(agents[0], kind), arrays, strict=True):
            members = range(column.table.member(agents[0]), column.table.member(agents[-1]) + 1)
            if type(array) is DeviceValue:
                self.tensors.append(GivenTensor(column, members, array))
            else:
                has_agents = array.ndim == 2 + len(column.leaf.shape)
                target = self._pending.values(column)[: self.writes, members.start : members.stop]
                target[...] = array if has_agents else array[:, None]

    def _is_by_agent(self, kind: str, values: Tree) -> bool:
        """A Dict space may have the agents' names as its keys. Values that fit it as `[N, A, ...]` are its own."""
        schema = self._schema
        if not _names_agents(schema, values):
            return False
        spec = schema.specs[kind][0]
        if len(schema.groups) > 1 or not _has_keys_of(spec and spec.space, values):
            return True
        try:
            spec.convert(self._cut(spec, values), (self.writes, len(schema.agents)))
        except DoesNotFit:
            return values.keys() <= schema.numbers.keys()
        return False

    def _stage_by_agent(self, kind: str, values: Mapping[Agent, Tree]) -> list[int]:
        self._refuse_strangers(LABELS[kind], values)
        left_out = []
        for agent, name in enumerate(self._schema.agents):
            spec = self._schema.specs[kind][agent]
            if spec is None:
                continue
            if values.get(name) is None:
                left_out.append(agent)
                arrays = spec.blank((1,))
            else:
                arrays = convert(spec, self._cut(spec, values[name]), LABELS[kind], (name,), (self.writes,))
            self._put(kind, (agent,), arrays)
        return left_out

    def _refuse_strangers(self, label: str, values: Mapping[Any, Any]) -> None:
        if not values.keys() <= self._schema.numbers.keys():
            strangers = names_in_words(key for key in values if key not in self._schema.numbers)
            raise refusal(f"{label} is given for {strangers}, but the agents are {names_in_words(self._schema.agents)}")

    def _per_group(self, kind: str, values: Tree) -> Sequence[Tree]:
        groups = self._schema.groups
        if len(groups) == 1:
            return (values,)
        if not isinstance(values, list) or len(values) != len(groups):
            raise refusal(
                f"{LABELS[kind]} must be a dict by agent, or a list with an entry for each of the store's groups"
            )
        return values

    def _stage_masks(self, values: Tree) -> None:
        schema = self._schema
        if self._is_by_agent("mask", values):
            self._stage_by_agent("mask", values)
            return
        per_group = [None] * len(schema.groups) if values is None else self._per_group("mask", values)
        for group, masks in zip(schema.groups, per_group, strict=True):
            converted: dict[object, list[np.ndarray]] = {}
            for position, agent in enumerate(group):
                spec = schema.specs["mask"][agent]
                if spec and spec.meaning not in converted:
                    lead = (self.writes, len(group))
                    converted[spec.meaning] = convert(spec, self._cut(spec, masks), MASK, (schema.agents[agent],), lead)
                for leaf, target in enumerate(self._pending.targets["mask"][agent]):
                    target[: self.writes] = converted[spec.meaning][leaf][:, position]

    def _cut(self, spec: SpaceSpec | None, value: Tree) -> Tree:
        """The rows of the chosen lanes. What does not fit stays as it is, for the check that follows."""
        if self._chosen is None or spec is None:
            return value
        try:
            return spec.build(map(self._cut_array, spec.split(value)))
        except DoesNotFit:
            return value

    def _cut_array(self, value: Any) -> Any:
        if self._chosen is None:
            return value
        if type(value) is DeviceValue:
            return value.cut(self._chosen)
        try:
            return to_numpy(value)[self._chosen] if len(value) == len(self._chosen) else value
        except (ValueError, TypeError, IndexError):
            return value

    # Rewards and flags

    def _stage_scalars(self, name: str, values: Any) -> Sequence[int]:
        """From `[N, A]`, the team's `[N]`, or a dict by agent of `[N]`. Returns the agents that a dict leaves out."""
        agents = self._schema.agents
        target = getattr(self._pending.arrays, name)[: self.writes]
        if type(values) is np.ndarray or not isinstance(values, Mapping):
            values = self._cut_array(values)
            shape = _shape_of(values) or ()
            if shape[:1] == (self.writes,) and math.prod(shape[1:]) == 1:
                target[:] = self._checked_scalars(name, values, agents, target[:, 0])[:, None]
            else:
                target[:] = self._checked_scalars(name, values, agents, target)
            return ()
        is_team_flag = name in ("terminated", "truncated") and EVERYONE in values and EVERYONE not in agents
        own = {key: value for key, value in values.items() if key != EVERYONE} if is_team_flag else values
        self._refuse_strangers(name, own)
        for agent, column in zip(agents, target.T, strict=True):
            column[:] = (
                self._checked_scalars(name, self._cut_array(own[agent]), (agent,), column) if agent in own else 0
            )
        if is_team_flag:
            target |= self._checked_scalars(name, self._cut_array(values[EVERYONE]), (EVERYONE,), target[:, 0])[:, None]
        return [number for number, agent in enumerate(agents) if agent not in own]

    @staticmethod
    def _checked_scalars(name: str, values: Any, who: tuple[Agent, ...], target: np.ndarray) -> np.ndarray:
        is_plain = type(values) is np.ndarray and values.shape == target.shape
        if is_plain and values.dtype.char in _NEEDS_NO_CHECK[target.dtype.char]:
            return values
        return scalar(float if name == "reward" else bool, values, name, who, target.shape)


def _extras_by_agent(schema: Schema, extras: Tree) -> Tree:
    """`{name: {agent: array}}` as `{agent: {name: array}}`. Any other form stays as it is."""
    if not (isinstance(extras, Mapping) and extras.keys() == schema.extras.keys()):
        return extras
    for name, values in extras.items():
        if not _names_agents(schema, values) or _has_keys_of(schema.extras[name], values):
            return extras
    agents = dict.fromkeys(agent for values in extras.values() for agent in values)
    return {agent: {name: own[agent] for name, own in extras.items() if agent in own} for agent in agents}


def _shape_of(values: Any) -> tuple[int, ...] | None:
    try:
        return tuple(values.shape if hasattr(values, "shape") else to_numpy(values).shape)
    except (ValueError, TypeError):
        return None


def _names_agents(schema: Schema, values: Tree) -> bool:
    """An empty dict is one by agent too."""
    is_dict = type(values) is not np.ndarray and isinstance(values, Mapping)
    return is_dict and not (len(values.keys()) and schema.numbers.keys().isdisjoint(values.keys()))


def _has_keys_of(space: spaces.Space | None, values: Mapping[Any, Any]) -> bool:
    """Whether the space is a Dict with just these keys."""
    return isinstance(space, spaces.Dict) and values.keys() == space.keys()
