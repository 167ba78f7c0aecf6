"""Writing for trainers that hand over whole transitions, and never say where an episode begins."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from marl_replay.common import names_in_words, new_lock
from marl_replay.rings import (
    AGENT_PLACES,
    COLUMN_PLACES,
    CURSOR,
    ArrayFinder,
    PendingWrites,
    ThreadWriter,
    Transitions,
    write_transitions,
)
from marl_replay.schema import LABELS, SHARED, Agent, Column, DoesNotFit, Leaf, SpaceSpec, array_space, refusal
from marl_replay.store.store import Store

_REWARD = SpaceSpec(array_space((), np.float32)).leaves[0]
_FLAG = SpaceSpec(array_space((), bool)).leaves[0]


class Input(NamedTuple):
    """One array of each call, `[transitions, *shape]`, or with an `agent_axis` `[transitions, agents, *shape]`.

    Attributes:
        field: "obs", "next_obs", "action", "extras", "state", "next_state", "reward", "terminated", "truncated",
            "acts", or "joins", which marks an agent that does not act but has a next observation.
        agents: whose values it has. Without an agent axis, each of them gets the same.
        path: the keys that lead to the array in its space.
    """

    field: str
    agents: Sequence[Agent]
    path: tuple[Any, ...] = ()
    agent_axis: bool = False


class TransitionWriter:
    """Stores each observation once, where a transition's `obs` is the `next_obs` before it in its lane, bit for bit.

    Anywhere else an episode begins, and what was open is truncated. So in whatever order transitions arrive,
    none is joined to another's observation. What no input has is zeros, but for "acts", which is true.
    """

    def __init__(self, store: Store, inputs: Sequence[Input]) -> None:
        self._store = store
        self._rings = rings = store.rings
        self._inputs = inputs
        self._leaves = [self._leaf_of(given) for given in inputs]
        self._leads = [(len(given.agents),) * given.agent_axis for given in inputs]
        self._lanes = rings.schema.lanes
        self._first_lane = 0
        self._has_started = False
        self._lock = new_lock()

        largest = max(column.leaf.nbytes for columns in rings.schema.columns for column in columns)
        defaults = np.zeros(largest + _REWARD.nbytes + 1, np.uint8)  # Zeros for any value, and then a true flag.
        defaults[-1] = True
        addresses = np.full(len(inputs) + 1, defaults.ctypes.data)
        agents = np.empty(len(rings.schema.agents), AGENT_PLACES)
        for name in AGENT_PLACES.names or ():
            agents[name] = (len(inputs), len(defaults) - 1 if name == "acts" else 0, 0)
        columns = self._columns_of_zeros()
        for number in range(len(inputs)):
            self._note_places(number, agents, columns)
        cursors = np.zeros(len(agents), CURSOR)
        lanes = np.arange(rings.schema.lanes)
        self._transitions = Transitions(
            defaults, addresses=addresses, agents=agents, columns=columns, cursors=cursors, lanes=lanes
        )
        shapes = [lead + leaf.shape for lead, leaf in zip(self._leads, self._leaves, strict=True)]
        self._finder = ArrayFinder(shapes, [leaf.dtype for leaf in self._leaves], addresses)

    def __reduce__(self) -> tuple[Any, ...]:
        return TransitionWriter, (self._store, self._inputs)

    def _column_of(self, given: Input, agent: int) -> Column:
        columns = self._rings.schema.columns_of(agent, given.field.removeprefix("next_"))
        return next(column for column in columns if column.leaf.path == given.path)

    def _leaf_of(self, given: Input) -> Leaf:
        if given.field in (AGENT_PLACES.names or ()):
            return _REWARD if given.field == "reward" else _FLAG
        return self._column_of(given, self._rings.schema.numbers[given.agents[0]]).leaf

    def _columns_of_zeros(self) -> np.ndarray:
        rings = self._rings
        pending = PendingWrites(rings.schema)
        zeros = (len(self._inputs), 0, 0)
        columns = np.zeros(rings.arrays.columns.shape, COLUMN_PLACES)
        for agent, own in enumerate(rings.schema.columns):
            for column in own:
                role = 0 if column.role == SHARED and agent else column.role
                offset = pending.value_offset(agent, column)
                is_apart = column.table.compressed or column.on_device
                columns[agent, column.number] = role, offset, column.leaf.nbytes, is_apart, zeros, zeros
        return columns

    def _note_places(self, number: int, agents: np.ndarray, columns: np.ndarray) -> None:
        given = self._inputs[number]
        nbytes = self._leaves[number].nbytes
        for position, name in enumerate(given.agents):
            agent = self._rings.schema.numbers[name]
            place = (number, position * nbytes, len(given.agents) * nbytes) if given.agent_axis else (number, 0, nbytes)
            if given.field in (AGENT_PLACES.names or ()):
                agents[given.field][agent] = place
            else:
                when = "next" if given.field.startswith("next_") else "now"
                columns[when][agent, self._column_of(given, agent).number] = place

    def write(self, arrays: list[Any], count: int) -> None:
        """Store `count` transitions, with one array for each input. Each lane gets an equal run of them, in order.

        Raises:
            ValueError: a value does not fit. Nothing was stored.
        """
        rings = self._rings
        writer = rings.writer()
        has_started = self._has_started
        with writer.in_use if has_started else rings.beginning(self._masks) as first_writer, self._lock:
            if not has_started:
                writer = cast(ThreadWriter, first_writer)
            if not self._finder.find(arrays, count):
                arrays = [self._checked(number, array, count) for number, array in enumerate(arrays)]
                self._transitions.addresses[:-1] = [array.ctypes.data for array in arrays]
            write_transitions(rings, writer, self._transitions, arrays, count, self._first_lane)
            self._first_lane = (self._first_lane + count) % self._lanes
        if not has_started:
            self._has_started = rings.started

    def _masks(self) -> dict[Agent, Any]:
        return self._rings.schema.info_masks

    def _checked(self, number: int, array: Any, count: int) -> np.ndarray:
        leaf = self._leaves[number]
        lead = self._leads[number]
        try:
            array = leaf.as_array(array)
            is_bare = count == 1 and array.shape == lead + leaf.shape  # One transition needs no axis.
            return np.ascontiguousarray(leaf.convert(array[None] if is_bare else array, (count, *lead)))
        except DoesNotFit as problem:
            given = self._inputs[number]
            kind = given.field.removeprefix("next_")
            label = "next " * (kind != given.field) + LABELS.get(kind, kind)
            raise refusal(f"{label} of {names_in_words(given.agents)}{problem}") from None
