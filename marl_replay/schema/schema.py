"""All that is fixed when a store is made."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_replay.common import names_in_words, whole_number
from marl_replay.schema.checking import refusal
from marl_replay.schema.declared import standard_space, standard_spaces
from marl_replay.schema.masks import MaskSpec, mask_space
from marl_replay.schema.spaces import MASK, Agent, DoesNotFit, SpaceSpec, array_space
from marl_replay.schema.tables import EPISODE_NUMBER, SHARED, WITH_OBSERVATION, Column, TablePlanner, partition
from marl_replay.schema.trees import Tree


@dataclasses.dataclass(eq=False)
class Schema:
    """A store's agents, spaces and sizes, and the tables that follow from them. It never changes.

    Below the public classes, an agent is its *number*: its position in `agents`.

    Attributes:
        ring_size: the rows of one agent in one lane.
        info_masks: the masks that come in infos, as the first `begin` showed them.
        device: the full name of the torch device that keeps observations, state and extras, or None.
        specs: `specs[kind][agent]` is a `SpaceSpec`, or None if the agent lacks that kind of field.
        groups: the agents whose observations and actions agree in shape and dtype. `group_names` has their names.
        records: for each agent, the table with its headers and small leaves.
        columns: for each agent, all its columns.
        device_columns: those on the device, each as its table's first agent has it.
    """

    observation_spaces: dict[Agent, spaces.Space]
    action_spaces: dict[Agent, spaces.Space]
    ring_size: int
    lanes: int
    state_space: spaces.Space | None
    extras: dict[str, spaces.Space]
    turn_based: bool
    compress: bool
    info_masks: dict[Agent, spaces.Space] = dataclasses.field(default_factory=dict)
    device: str | None = None

    def __post_init__(self) -> None:
        self.agents = tuple(self.observation_spaces)
        self.numbers = {agent: number for number, agent in enumerate(self.agents)}
        extras = spaces.Dict(list(self.extras.items())) if self.extras else None
        self.specs: dict[str, list[Any]] = {
            "obs": self._specs_by_agent(self.observation_spaces, "The observation space"),
            "action": self._specs_by_agent(self.action_spaces, "The action space"),
            "mask": self._mask_specs(),
            "extras": self._spec_of_all(extras, "extras"),
            "state": self._spec_of_all(self.state_space, "state"),
            "episode": self._spec_of_all(array_space((), np.int32) if self.turn_based else None, "episode"),
        }
        pairs = zip(self.specs["obs"], self.specs["action"], strict=True)
        self.groups = partition((obs.signature, action.signature) for obs, action in pairs)
        self.group_names = [tuple(self.agents[agent] for agent in group) for group in self.groups]

        planner = TablePlanner(self.specs, self.compress, has_device=self.device is not None)
        for number, agents in enumerate(self.groups):
            planner.add_group(f"group{number}", agents)
        everyone = tuple(self.numbers.values())
        planner.add_apart("", "episode", everyone, EPISODE_NUMBER)
        planner.add_apart("", "state", everyone, WITH_OBSERVATION if self.turn_based else SHARED)
        for number, agents in enumerate(partition(spec and spec.signature for spec in self.specs["mask"])):
            planner.add_apart(f"masks{number}.", "mask", agents, WITH_OBSERVATION)
        self.tables = planner.tables
        self.records = planner.records
        self.columns = planner.columns
        self.device_columns = [
            column
            for agent, own in enumerate(self.columns)
            for column in own
            if column.on_device and column.table.agents[0] == agent
        ]

    def _specs_by_agent(self, by_agent: Mapping[Agent, spaces.Space], label: str) -> list[SpaceSpec | None]:
        known: dict[int, SpaceSpec] = {}
        for agent, space in by_agent.items():
            if id(space) not in known:
                known[id(space)] = SpaceSpec(space, f"{label} of {agent!r}")
        return [known[id(by_agent[agent])] if agent in by_agent else None for agent in self.agents]

    def _mask_specs(self) -> list[MaskSpec | None]:
        specs = {
            agent: MaskSpec(space, self.action_spaces[agent], in_infos=True) for agent, space in self.info_masks.items()
        }
        return [specs.get(agent) for agent in self.agents]

    def _spec_of_all(self, space: spaces.Space | None, label: str) -> list[SpaceSpec | None]:
        return [None if space is None else SpaceSpec(space, label)] * len(self.agents)

    def __reduce__(self) -> tuple[Any, ...]:
        return Schema, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @property
    def capacity(self) -> int:
        return self.lanes * self.ring_size

    @property
    def row_nbytes(self) -> int:
        """The bytes of one row of all agents, uncompressed."""
        return sum(len(table.agents) * table.dtype.itemsize for table in self.tables)

    @property
    def nbytes(self) -> int:
        """The bytes of all tables on the host, when they are full."""
        return self.capacity * sum(len(table.agents) * table.stored_dtype.itemsize for table in self.tables)

    @property
    def device_nbytes(self) -> int:
        return self.capacity * sum(len(column.table.agents) * column.leaf.nbytes for column in self.device_columns)

    def columns_of(self, agent: int, kind: str, key: str | None = None) -> list[Column]:
        """An agent's columns of one kind, in the order of their leaves. With `key`, those under that key of a Dict."""
        own = [column for column in self.columns[agent] if column.kind == kind]
        return own if key is None else [column for column in own if column.leaf.path[:1] == (key,)]

    def number_of(self, agent: Agent) -> int:
        try:
            return self.numbers[agent]
        except (KeyError, TypeError):
            raise ValueError(f"Unknown agent {agent!r}: the store has {names_in_words(self.agents)}.") from None

    def checked_lane(self, lane: object) -> int:
        if isinstance(lane, bool) or not isinstance(lane, int | np.integer) or not 0 <= lane < self.lanes:
            raise ValueError(f"lane must be from 0 to {self.lanes - 1}, but is {lane!r}.")
        return int(lane)

    def mask_in_obs(self, agent: int) -> spaces.Space | None:
        space = self.specs["obs"][agent].space
        return space.spaces.get(MASK) if isinstance(space, spaces.Dict) else None

    def masks_like(self, examples: Mapping[Agent, Tree], lead: int = 0) -> dict[Agent, spaces.Space]:
        """The `info_masks` for masks like these, which have `lead` leading axes or are None.

        No space declares such masks. If any agent has a mask, each gets one whose shape can be told.
        """
        without = [agent for number, agent in enumerate(self.agents) if self.mask_in_obs(number) is None]
        examples = {agent: examples[agent] for agent in without if examples.get(agent) is not None}
        masks: dict[Agent, spaces.Space] = {}
        if not examples and len(without) == len(self.agents):
            return masks
        for agent in without:
            space = self.action_spaces[agent]
            peers = (other for other in (agent, *examples) if other in examples and self.action_spaces[other] == space)
            if isinstance(space, spaces.Discrete):
                masks[agent] = array_space((int(space.n),), bool)
                continue
            for peer in itertools.islice(peers, 1):
                try:
                    masks[agent] = mask_space(examples[peer], space, lead)
                except DoesNotFit as problem:
                    raise refusal(f"{MASK} of {peer!r}{problem}") from None
        return masks


def make_schema(
    observation_spaces: Mapping[Any, spaces.Space],
    action_spaces: Mapping[Any, spaces.Space],
    capacity: float,
    *,
    lanes: int,
    state_space: spaces.Space | None = None,
    extras: Mapping[str, spaces.Space] | None = None,
    turn_based: bool = False,
    compress: bool = False,
) -> Schema:
    """A schema from a store's arguments, checked."""
    for name, value in (("observation_spaces", observation_spaces), ("action_spaces", action_spaces)):
        if not isinstance(value, Mapping) or not value:
            raise ValueError(f"{name} must be a dict from agent to space, with at least one, but is {value!r}.")
    if odd := observation_spaces.keys() ^ action_spaces.keys():
        raise ValueError(f"Each agent needs an observation and an action space, unlike {names_in_words(odd)}.")
    lanes = whole_number("lanes", lanes, 1)
    return Schema(
        observation_spaces=standard_spaces(observation_spaces, "The observation space of"),
        action_spaces=standard_spaces(action_spaces, "The action space of"),
        ring_size=ring_size_for(capacity, lanes),
        lanes=lanes,
        state_space=standard_space(state_space, "state_space"),
        extras=standard_spaces(dict(extras or {}), "The extra"),
        turn_based=bool(turn_based),
        compress=bool(compress),
    )


def ring_size_for(capacity: float, lanes: int) -> int:
    ring_size = whole_number("capacity", capacity, 1) // lanes
    if ring_size < 2:
        raise ValueError(f"capacity must be at least {2 * lanes}, two rows for each lane, but is {capacity}.")
    return ring_size
