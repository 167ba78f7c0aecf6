"""Which arrays a store has, and where each field of each agent lies in them. See docs/format.md."""

import bisect
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from marl_replay.schema.spaces import MASK, Leaf, SpaceSpec

LARGE = 512
"""A leaf of more bytes than this gets a table of its own. Smaller ones share the agent's record."""

HEADER = np.dtype(
    [
        ("age", "<i4"),  # The steps since the life began. It stops at MAX_AGE.
        ("status", "u1"),
        ("is_step", "?"),
        ("terminated", "?"),
        ("truncated", "?"),
        ("reward", "<f4"),
    ]
)
"""The part of a record that every row has."""

MAX_AGE = 2**30

# The bits of a header's `status`.
OBSERVED = 1  # The row holds an observation.
ACTED_BEFORE = 2  # The agent has an earlier step in this episode.

# A column's role says when it is written.
WITH_OBSERVATION = 1
WITH_STEP = 2
SHARED = 3  # With each row, once for all agents of the lane.
EPISODE_NUMBER = 4  # With each row, from the lane's count of episodes.

_ROLES = {"obs": WITH_OBSERVATION, "action": WITH_STEP, "extras": WITH_STEP}
_GOALS = {("achieved_goal",), ("desired_goal",)}
_NEVER_COMPRESSED = {(MASK,), *_GOALS}  # Kernels look into these.


@dataclass(frozen=True)
class Table:
    """One array `[len(agents), rows]` of `dtype`. A `shared` table serves all agents from its first row.

    Attributes:
        stored_dtype: what the host's rows hold. A compressed table has keys into a `ColumnStorage` there, which has
            the values. Columns on a device are left out.
    """

    name: str
    agents: tuple[int, ...]
    dtype: np.dtype
    stored_dtype: np.dtype
    shared: bool = False
    compressed: bool = False

    def offset(self, name: str) -> int:
        """Where a field lies in a row on the host."""
        return self.stored_dtype.fields[name][1] if self.stored_dtype.fields else 0

    def member(self, agent: int) -> int:
        """An agent's position on the table's first axis."""
        return 0 if self.shared else bisect.bisect_left(self.agents, agent)


@dataclass(frozen=True)
class Column:
    """One leaf of one kind of field ("obs", "action", "extras", "state", "mask", "episode") of one agent."""

    number: int
    """Its position among the agent's columns. Column 0 is the header."""
    kind: str
    name: str
    leaf: Leaf
    role: int
    table: Table
    on_device: bool


def partition(keys: Iterable[Hashable]) -> list[tuple[int, ...]]:
    """The positions of equal keys, in order of first appearance."""
    classes: dict[Hashable, list[int]] = {}
    for position, key in enumerate(keys):
        classes.setdefault(key, []).append(position)
    return [tuple(members) for members in classes.values()]


class TablePlanner:
    """Collects a schema's tables and columns. `specs[kind][agent]` is None where an agent lacks that field."""

    def __init__(self, specs: Mapping[str, Sequence[SpaceSpec | None]], compress: bool, has_device: bool) -> None:
        self._specs = specs
        self._has_device = has_device
        self._compress = compress
        self.tables: list[Table] = []
        self.records: dict[int, Table] = {}
        self.columns: list[list[Column]] = [[] for _ in specs["obs"]]

    def add_group(self, name: str, agents: tuple[int, ...]) -> None:
        """One table of records for these agents' small leaves, and one table for each large leaf."""
        leaves = {kind: self._leaves(kind, agents[0]) for kind in _ROLES}
        small = {key: leaf for own in leaves.values() for key, leaf in own.items() if leaf.nbytes <= LARGE}
        on_device = {key for kind, own in leaves.items() for key in own if self._is_on_device(kind, own[key])}
        on_host = {key: leaf for key, leaf in small.items() if key not in on_device}
        record = Table(name, agents, _record_dtype(small), _record_dtype(on_host))
        self.tables.append(record)
        self.records.update(dict.fromkeys(agents, record))
        for kind, role in _ROLES.items():
            for key in leaves[kind]:
                table = record if key in small else self._add_table(f"{name}.", kind, key, agents, role)
                self._add_column(kind, key, agents, role, table)

    def add_apart(self, prefix: str, kind: str, agents: tuple[int, ...], role: int) -> None:
        """One table for each leaf of this kind of field."""
        for key in self._leaves(kind, agents[0]):
            self._add_column(kind, key, agents, role, self._add_table(prefix, kind, key, agents, role))

    def _leaves(self, kind: str, agent: int) -> dict[str, Leaf]:
        """An agent's leaves of one kind, by the names of their columns."""
        spec = self._specs[kind][agent]
        return {f"{kind}{position}": leaf for position, leaf in enumerate(spec.leaves if spec else ())}

    def _is_on_device(self, kind: str, leaf: Leaf) -> bool:
        """Goals stay on the host, where hindsight's functions run."""
        return self._has_device and (kind in ("state", "extras") or (kind == "obs" and leaf.path[:1] not in _GOALS))

    def _add_table(self, prefix: str, kind: str, key: str, agents: tuple[int, ...], role: int) -> Table:
        leaf = self._leaves(kind, agents[0])[key]
        shared = role == SHARED
        compressed = self._compress and kind == "obs" and leaf.path[:1] not in _NEVER_COMPRESSED
        stored_dtype = np.dtype(np.int64) if compressed else leaf.row_dtype
        if self._is_on_device(kind, leaf):
            stored_dtype = np.dtype((np.uint8, (0,)))
        table = Table(prefix + key, agents[:1] if shared else agents, leaf.row_dtype, stored_dtype, shared, compressed)
        self.tables.append(table)
        return table

    def _add_column(self, kind: str, key: str, agents: tuple[int, ...], role: int, table: Table) -> None:
        for agent in agents:
            own = self.columns[agent]
            leaf = self._leaves(kind, agent)[key]
            own.append(Column(len(own) + 1, kind, key, leaf, role, table, self._is_on_device(kind, leaf)))


def _record_dtype(leaves: dict[str, Leaf]) -> np.dtype:
    """Observations come first, so that a step and its next observation are one stretch of memory.

    They are ordered by falling alignment and the rest by rising, which leaves one gap of at most 7 bytes.
    """
    dtypes = {"header": HEADER, **{name: leaf.row_dtype for name, leaf in leaves.items()}}
    alignments = {"header": 4, **{name: leaf.dtype.itemsize for name, leaf in leaves.items()}}
    front = sorted((name for name in dtypes if name.startswith("obs")), key=lambda name: -alignments[name])
    back = sorted((name for name in dtypes if not name.startswith("obs")), key=lambda name: alignments[name])
    gap = -sum(dtype.itemsize for dtype in dtypes.values()) % max(alignments.values())
    offsets = []
    size = 0
    for name in front + back:
        size += gap if name == back[0] else 0
        offsets.append(size)
        size += dtypes[name].itemsize
    formats = [dtypes[name] for name in front + back]
    return np.dtype({"names": front + back, "formats": formats, "offsets": offsets, "itemsize": size})
