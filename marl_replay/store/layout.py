"""From spaces to tables: which arrays a store has, and where each field of each agent lies in them."""

import bisect
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_replay._util import names_in_words, whole_number
from marl_replay.store import rows
from marl_replay.store.spaces import Agent, Leaf, Spec, array_space

LARGE = 512
"""A leaf of more bytes than this gets a table of its own; smaller ones share the agent's record."""

MASK = "action_mask"
_NEVER_COMPRESSED = {(MASK,), ("achieved_goal",), ("desired_goal",)}  # Kernels look into these.


@dataclass(frozen=True)
class Schema:
    """All that is fixed when a store is made."""

    observation_spaces: dict[Agent, spaces.Space]
    action_spaces: dict[Agent, spaces.Space]
    block: int
    lanes: int
    state_space: spaces.Space | None
    extras: dict[str, spaces.Space]
    turn_based: bool
    compress: bool
    info_masks: dict[Agent, spaces.Space] = field(default_factory=dict)
    """The masks that come in infos, as the first `begin` showed them."""


def make_schema(
    observation_spaces: Any,
    action_spaces: Any,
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
    seen, done, block = dict(observation_spaces), dict(action_spaces), rows_per_lane(capacity, lanes)
    return Schema(seen, done, block, lanes, state_space, dict(extras or {}), bool(turn_based), bool(compress))


def rows_per_lane(capacity: Any, lanes: int) -> int:
    block = whole_number("capacity", capacity, 1) // lanes
    if block < 2:
        raise ValueError(f"capacity must be at least {2 * lanes}, two rows for each lane, but is {capacity}.")
    return block


@dataclass(frozen=True)
class Table:
    """One array `[len(agents), rows]` of `dtype`. A `shared` table serves all agents from its first row."""

    name: str
    agents: tuple[int, ...]
    dtype: np.dtype
    shared: bool = False
    compressed: bool = False

    def offset(self, name: str) -> int:
        """Where a field lies in a row."""
        return self.dtype.fields[name][1] if self.dtype.fields else 0

    def member(self, agent: int) -> int:
        return 0 if self.shared else bisect.bisect_left(self.agents, agent)

    @property
    def stored_dtype(self) -> np.dtype:
        """A compressed table holds handles of frames, not the frames."""
        return np.dtype(np.int64) if self.compressed else self.dtype


@dataclass(frozen=True)
class Column:
    """One leaf of one kind of field ("obs", "action", "extras", "state", "mask")."""

    kind: str
    number: int
    leaf: Leaf
    role: int
    table: Table

    @property
    def name(self) -> str:
        return f"{self.kind}{self.number}"

    @property
    def key(self) -> str:
        """The column's name in a stage slot."""
        return f"{self.table.name}/{self.name}" if self.table.dtype.fields else self.table.name

    @property
    def offset(self) -> int:
        return self.table.offset(self.name)


def partition(keys: Iterable[Hashable]) -> list[tuple[int, ...]]:
    """The positions of equal keys, in order of first appearance."""
    classes: dict[Hashable, list[int]] = {}
    for position, key in enumerate(keys):
        classes.setdefault(key, []).append(position)
    return [tuple(members) for members in classes.values()]


class Layout:
    """Agents are numbered by their position in `agents`. `columns[agent][i]` is column `i + 1` to kernels."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.agents = tuple(schema.observation_spaces)
        self.numbers = {agent: i for i, agent in enumerate(self.agents)}
        shared = {"extras": spaces.Dict(list(schema.extras.items())) if schema.extras else None}
        shared["state"] = schema.state_space  # type: ignore[assignment]
        self.specs: dict[str, list[Any]] = {
            "obs": self._specs(schema.observation_spaces, "The observation space"),
            "action": self._specs(schema.action_spaces, "The action space"),
            "mask": self._specs(schema.info_masks, "The action mask"),
        }
        for kind, space in shared.items():
            self.specs[kind] = [None if space is None else Spec(space, kind)] * len(self.agents)
        pairs = zip(self.specs["obs"], self.specs["action"], strict=True)
        self.groups = partition((obs.signature, action.signature) for obs, action in pairs)

        self.tables: list[Table] = []
        self.records: dict[int, Table] = {}
        self.columns: list[list[Column]] = [[] for _ in self.agents]
        for number, members in enumerate(self.groups):
            self._lay_out_group(f"group{number}", members)
        everyone = tuple(range(len(self.agents)))
        if schema.turn_based:
            counter = Spec(array_space((), np.int32))
            self.specs["episode"] = [counter] * len(everyone)
            self._lay_out_apart("", "episode", everyone, rows.EPISODE_NUMBER)
        self._lay_out_apart("", "state", everyone, rows.SEEN if schema.turn_based else rows.SHARED)
        masks = partition(spec and spec.signature for spec in self.specs["mask"])
        for number, members in enumerate(masks):
            self._lay_out_apart(f"masks{number}.", "mask", members, rows.SEEN)

    def _specs(self, by_agent: Mapping[Agent, spaces.Space], label: str) -> list[Any]:
        known: dict[int, Spec] = {}
        for agent, space in by_agent.items():
            if id(space) not in known:
                known[id(space)] = Spec(space, f"{label} of {agent!r}")
        return [known[id(by_agent[agent])] if agent in by_agent else None for agent in self.agents]

    def _leaves(self, kind: str, agent: int) -> list[Leaf]:
        spec = self.specs[kind][agent]
        return spec.leaves if spec else []

    def _own_table(self, prefix: str, kind: str, number: int, members: tuple[int, ...], role: int) -> Table:
        leaf = self._leaves(kind, members[0])[number]
        shared = role == rows.SHARED
        compressed = self.schema.compress and kind == "obs" and leaf.path[:1] not in _NEVER_COMPRESSED
        dtype = np.dtype((leaf.dtype, leaf.shape))
        self.tables.append(
            Table(f"{prefix}{kind}{number}", members[: 1 if shared else None], dtype, shared, compressed)
        )
        return self.tables[-1]

    def _add_column(self, kind: str, number: int, members: tuple[int, ...], role: int, table: Table) -> None:
        for agent in members:
            self.columns[agent].append(Column(kind, number, self._leaves(kind, agent)[number], role, table))

    def _lay_out_apart(self, prefix: str, kind: str, members: tuple[int, ...], role: int) -> None:
        for number in range(len(self._leaves(kind, members[0]))):
            self._add_column(kind, number, members, role, self._own_table(prefix, kind, number, members, role))

    def _lay_out_group(self, name: str, members: tuple[int, ...]) -> None:
        roles = {"obs": rows.SEEN, "action": rows.DONE, "extras": rows.DONE}
        leaves = [(kind, i, leaf) for kind in roles for i, leaf in enumerate(self._leaves(kind, members[0]))]
        record = Table(name, members, _record([entry for entry in leaves if entry[2].nbytes <= LARGE]))
        self.tables.append(record)
        self.records.update(dict.fromkeys(members, record))
        for kind, number, leaf in leaves:
            large = leaf.nbytes > LARGE
            table = self._own_table(f"{name}.", kind, number, members, roles[kind]) if large else record
            self._add_column(kind, number, members, roles[kind], table)

    def find(self, agent: int, kind: str) -> list[tuple[int, Column]]:
        """The columns of one kind, in the order of their leaves, each with its number for kernels."""
        return [(i, column) for i, column in enumerate(self.columns[agent], 1) if column.kind == kind]

    def number_of(self, agent: Agent) -> int:
        try:
            return self.numbers[agent]
        except (KeyError, TypeError):
            raise ValueError(f"Unknown agent {agent!r}: the store has {names_in_words(self.agents)}.") from None

    def mask_in_obs(self, agent: int) -> spaces.Space | None:
        space = self.specs["obs"][agent].space
        return space.spaces.get(MASK) if isinstance(space, spaces.Dict) else None


def _record(leaves: list[tuple[str, int, Leaf]]) -> np.dtype:
    """Observations first, so that a step and its next observation are one stretch of memory.

    They are ordered by falling alignment and the rest by rising, which leaves one gap of at most 7 bytes.
    """
    parts = [(f"{kind}{i}", np.dtype((leaf.dtype, leaf.shape)), leaf.dtype.itemsize) for kind, i, leaf in leaves]
    front = sorted((part for part in parts if part[0].startswith("obs")), key=lambda part: -part[2])
    rest = [part for part in parts if not part[0].startswith("obs")]
    back = sorted([("header", rows.HEADER, 4), *rest], key=lambda part: part[2])
    gap = -sum(dtype.itemsize for _, dtype, _ in front + back) % max(part[2] for part in front + back)
    offsets, size = [], 0
    for position, (_, dtype, _) in enumerate(front + back):
        size += gap if position == len(front) else 0
        offsets.append(size)
        size += dtype.itemsize
    names, formats, _ = zip(*front, *back, strict=True)
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
