"""`Store.from_arrays`: flat arrays as the spaces of a store, a table of lives, and a source of their values."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from marl_replay.common import whole_number
from marl_replay.files import discard_on_disk
from marl_replay.rings import Rings
from marl_replay.schema import (
    ONLY_AGENT,
    Agent,
    Schema,
    SpaceSpec,
    Tree,
    checked_names,
    leaves_of,
    make_schema,
    refusal,
)
from marl_replay.store.bulk.fields import ArrayField, part_of
from marl_replay.store.bulk.fitting import fitted
from marl_replay.store.bulk.marking import lives_in
from marl_replay.store.bulk.placing import place
from marl_replay.store.bulk.writing import OBSERVED, Leaves, Values, Wanted, check_lives, specs_of, write_lives

_SCALARS = ("reward", "terminated", "truncated", "alive")
_NAMES = {"obs": "obs", "mask": "action_mask", "state": "state", "action": "action", "reward": "reward"}
"""For each kind of field, its argument."""
_ROWS_TO_JUDGE_BY = 4096


class Arrays(NamedTuple):
    """The arguments of `Store.from_arrays`."""

    fields: dict[str, Tree]
    extras: Mapping[Any, Tree] | None
    agents: Iterable[Agent] | None
    observation_space: Any
    action_space: Any
    capacity: float | None
    progress: bool


def read_arrays(arrays: Arrays, new_store: Callable[..., Any], options: dict[str, Any]) -> Any:
    """`new_store` takes the arguments of `Store`. If the arrays are refused, it leaves no files."""
    agents = checked_names(arrays.agents) or [ONLY_AGENT]
    turn_based = bool(options.get("turn_based"))
    fields = _fields(arrays, agents, turn_based)
    extras = _extras(arrays, agents)
    rows = _rows_by_agent([*fields.values(), *extras.values()], len(agents), turn_based)
    if not any(rows):
        raise refusal("These arrays have no row")
    observation_spaces = _spaces(fields["obs"], arrays.observation_space, "observation_space", agents)
    action_spaces = _spaces(fields["action"], arrays.action_space, "action_space", agents)
    if arrays.action_space is None:
        _check_actions_are_continuous(fields["action"], len(agents))
    if "state" in fields and options.get("state_space") is None:
        options["state_space"] = fields["state"].space(0)
    if "state" not in fields and options.get("state_space") is not None:
        raise refusal("state is missing, though a state_space is given")
    options["extras"] = {name: field.space(0) for name, field in extras.items()}

    # The store's size is not known before the arrays have been read, and that needs their spaces.
    traits: dict[str, Any] = {name: options.get(name) for name in ("state_space", "extras")}
    schema = _with_masks(make_schema(observation_spaces, action_spaces, 2, lanes=1, **traits), fields)
    pairs = {kind: (fields[name], fields[f"next_{name}"]) for kind, name in _NAMES.items() if f"next_{name}" in fields}
    lives = lives_in(schema, fields, pairs, rows, turn_based)
    lanes = whole_number("lanes", options.get("lanes", 1), 1)
    placement = place(lives, len(agents), turn_based, np.arange(lanes), np.zeros(lanes, np.int64))
    del lives
    needed = placement.most_rows * lanes
    if arrays.capacity is not None and whole_number("capacity", arrays.capacity, 1) < needed:
        raise refusal(f"These arrays need a capacity of {needed}, but capacity is {arrays.capacity}")

    store = new_store(observation_spaces, action_spaces, arrays.capacity or needed, **options)
    rings: Rings = store.rings
    source = _ArraySource(schema, fields, extras)
    try:
        with rings.beginning(lambda: schema.info_masks) as writer:
            write_lives(rings, writer, placement, source, arrays.progress)
    except BaseException as error:
        discard_on_disk(rings)
        if isinstance(error, ValueError):  # A commit does not know which row it has refused.
            check_lives(schema, placement, source, names_row=True)
        raise
    return store


def _fields(arrays: Arrays, agents: list[Agent], turn_based: bool) -> dict[str, ArrayField]:
    given = {name: value for name, value in arrays.fields.items() if value is not None}
    for name in ("obs", "action", "reward", "terminated"):
        if name not in given:
            raise refusal(f"{name} is missing")
    for name in ("action_mask", "state"):
        if f"next_{name}" in given and not (name in given and "next_obs" in given):
            raise refusal(f"next_{name} needs {name} and next_obs beside it")
        if name in given and "next_obs" in given and f"next_{name}" not in given:
            raise refusal(f"With next_obs, {name} needs next_{name}, since nothing is invented to bootstrap from")
    fields = {}
    for name, value in given.items():
        is_state = name.endswith("state")
        fields[name] = ArrayField(name, value, agents, arrays.agents is not None and not is_state, name in _SCALARS)
        if is_state and fields[name].is_by_agent and not turn_based:
            raise refusal(f"{name} is everyone's, so it must be [T, ...], not a dict by agent")
    return fields


def _extras(arrays: Arrays, agents: list[Agent]) -> dict[Any, ArrayField]:
    extras = {} if arrays.extras is None else arrays.extras
    if not isinstance(extras, Mapping):
        raise refusal(f"extras must be a dict of arrays by name, but are a {type(extras).__name__}")
    if extras.keys() == set(agents) and all(isinstance(own, Mapping) for own in extras.values()):
        names = dict.fromkeys(name for own in extras.values() for name in own)
        extras = {name: {agent: own.get(name) for agent, own in extras.items()} for name in names}
    has_agent_axis = arrays.agents is not None
    return {name: ArrayField(f"extra {name!r}", value, agents, has_agent_axis) for name, value in extras.items()}


def _rows_by_agent(fields: list[ArrayField], agents: int, turn_based: bool) -> list[int]:
    """Only in turn-based play may they differ."""
    rows = [max(fields[0].lengths(agent), default=0) for agent in range(agents)]
    for agent in range(agents):
        model = agent if turn_based else 0
        for field in fields:
            if odd := field.lengths(agent) - {rows[model]}:
                raise refusal(
                    f"{field.label(agent)} has {min(odd)} rows, but {fields[0].label(model)} has {rows[model]}"
                )
    return rows


def _spaces(field: ArrayField, given: Any, argument: str, agents: list[Agent]) -> dict[Agent, spaces.Space]:
    if given is None:
        return {agent: field.space(number) for number, agent in enumerate(agents)}
    if isinstance(given, spaces.Space) or not isinstance(given, Mapping):
        return dict.fromkeys(agents, given)
    if missing := [agent for agent in agents if agent not in given]:
        raise refusal(f"{argument} is a dict by agent, but lacks {missing[0]!r}")
    return {agent: given[agent] for agent in agents}


def _check_actions_are_continuous(action: ArrayField, agents: int) -> None:
    """Those are the only ones whose space can be inferred."""
    advice = "Pass action_space=, such as Discrete(n), since the data may not show every action"
    look_whole = []
    for agent, tree in enumerate(action.read([(agent, 0, _ROWS_TO_JUDGE_BY) for agent in range(agents)])):
        for leaf in leaves_of(tree):
            if leaf.dtype.kind != "f":
                raise refusal(f"{action.label(agent)} holds integers. {advice}")
            if (leaf == leaf.round()).all() and (leaf != leaf[:1]).any():
                look_whole.append(action.label(agent))
    if look_whole:
        warnings.warn(f"{look_whole[0]} holds whole numbers, but is stored as continuous. {advice}.", stacklevel=4)


def _with_masks(schema: Schema, fields: dict[str, ArrayField]) -> Schema:
    examples = {}
    for number, agent in enumerate(schema.agents) if "action_mask" in fields else ():
        examples[agent] = fields["action_mask"].read_one(number, 0, 1)
        if examples[agent] is not None and schema.mask_in_obs(number) is not None:
            raise refusal(f"action_mask of {agent!r} is given twice: its obs has one too")
    return dataclasses.replace(schema, info_masks=schema.masks_like(examples, lead=1))


class _ArraySource:
    def __init__(self, schema: Schema, fields: dict[str, ArrayField], extras: dict[Any, ArrayField]) -> None:
        self._schema = schema
        self._fields = fields
        self._extras = extras

    def __call__(self, all_wanted: list[Wanted]) -> list[Values]:
        # One row more, which may be a final observation.
        ranges = [(wanted.agent, wanted.start, wanted.stop + 1) for wanted in all_wanted]
        names = [name for base in _NAMES.values() for name in (base, f"next_{base}") if name in self._fields]
        fields = {name: self._fields[name].read(ranges) for name in names}
        extras = {name: field.read(ranges) for name, field in self._extras.items()}
        all_values = []
        for i, wanted in enumerate(all_wanted):
            trees = {name: parts[i] for name, parts in fields.items()}
            trees["extras"] = {name: parts[i] for name, parts in extras.items()}
            all_values.append(self._values(wanted, trees))
        return all_values

    def _values(self, wanted: Wanted, trees: dict[str, Tree]) -> Values:
        rows: Leaves = {}
        finals: Leaves = {}
        agent = self._schema.agents[wanted.agent]
        size = wanted.stop - wanted.start
        for kind, spec in specs_of(self._schema, wanted.agent).items():
            name = _NAMES.get(kind, kind)
            rows[kind] = fitted(spec, part_of(trees.get(name), slice(size)), name, agent, size, wanted.is_step)
            if kind in OBSERVED:
                finals[kind] = self._finals(wanted, spec, name, trees)
        return Values(rows, finals)

    def _finals(self, wanted: Wanted, spec: SpaceSpec, name: str, trees: dict[str, Tree]) -> list[np.ndarray]:
        agent = self._schema.agents[wanted.agent]
        ended = wanted.ended
        last_steps = ended["row"] + ended["steps"] - 1 - wanted.start
        if "next_obs" in trees:
            return fitted(spec, part_of(trees.get(f"next_{name}"), last_steps), f"next_{name}", agent, len(ended))
        is_truncated = ended["terminated"] == 0
        following = last_steps[is_truncated] + 1
        leaves = spec.blank((len(ended),))
        given = fitted(spec, part_of(trees.get(name), following), name, agent, len(following))
        for leaf, part in zip(leaves, given, strict=True):
            leaf[is_truncated] = part
        return leaves
