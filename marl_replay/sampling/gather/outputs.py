"""From a sampler's options to the arrays of a batch, and to the copies that fill them, for any batch size."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from marl_replay.batch import BatchLayout
from marl_replay.common import names_in_words
from marl_replay.kernels import number_code
from marl_replay.rings import Reader
from marl_replay.sampling.gather import arrays
from marl_replay.sampling.gather.records import DeviceLeaf, Indirect, Output, PackedField, PackedLeaf, Part
from marl_replay.sampling.options import Options
from marl_replay.schema import LARGE, MASK, Column, MaskPart, MaskSpec, SpaceSpec, partition

_NEXT_OF = {
    "obs": "next_obs",
    "action_mask": "next_action_mask",
    "state": "next_state",
    "_prev_action": "_next_prev_action",
}
_PACKED = {*_NEXT_OF, *_NEXT_OF.values()}


class Request(NamedTuple):
    """What a call asks for, beyond the sampler's options."""

    has_steps: bool = True
    has_time: bool = False
    relabels: bool = False
    weighted: bool = False
    is_rollout: bool = False
    packs: bool = False
    """The fields of one frame that have a `next_` twin stay `Packed`."""
    source: int | None = None
    """For a `Mix`: the sampler's position among its `sources`."""
    sources: int = 1


class _Leaf(NamedTuple):
    field: str
    number: int
    mode: int
    frames: int | None

    @property
    def frames_axis(self) -> tuple[int, ...]:
        return () if self.frames is None else (self.frames,)


class _Source(NamedTuple):
    """Where one agent's values of a leaf come from."""

    agent: int
    column: Column
    spec: SpaceSpec
    lag: int


class BatchOutputs:
    """The outputs of one kind of batch.

    Attributes:
        fields: each field's parts.
        packed: the fields that have no outputs.
        joined: the outputs that are put together from others along the agent axis, on the device.
        copies: `[agents, copies]` of `COPY`, still without targets.
        targets: for each copy, the output that it fills, and the agent's position in that output.
        mask_parts: the parts of all masks, to which the copies refer.
    """

    def __init__(
        self, reader: Reader, layout: BatchLayout, options: Options, request: Request, with_agent_index: bool
    ) -> None:
        self.reader = reader
        self.schema = reader.schema
        self.layout = layout
        self.options = options
        self.request = request
        self.agents = [self.schema.numbers[agent] for agent in layout.agents]
        self.positions = tuple(range(len(self.agents) if layout.agent_axis else 1))
        self.outputs: list[Output] = []
        self.fields: dict[str, list[Part]] = {}
        self.packed: dict[str, PackedField] = {}
        self.indirect: list[Indirect] = []
        self.device_leaves: list[DeviceLeaf] = []
        self.joined: dict[int, list[int]] = {}
        self._row_numbers: dict[object, int] = {}
        self.mask_parts: list[tuple[int, int]] = []
        self._copies: dict[int, list[tuple[np.ndarray, int, int]]] = {agent: [] for agent in self.agents}
        if layout.pooled and not layout.members_are_alike and (options["delay"] is not None or options["prev_action"]):
            names = names_in_words(layout.agents)
            raise ValueError(f"Pooling {names} with delay or prev_action needs equal spaces and delays.")
        self._add_scalars(with_agent_index)
        self._add_copied_fields()

        shape = (len(self.agents), max(map(len, self._copies.values())))
        self.copies = np.zeros(shape, arrays.COPY)
        self.targets = np.zeros((*shape, 2), np.int64)
        for member, copies in enumerate(self._copies.values()):
            for number, (copy, *target) in enumerate(copies):
                self.copies[member, number] = copy
                self.targets[member, number] = target

    def has_block_like(self, other: "BatchOutputs") -> bool:
        """Whether both have the same arrays, with the same meanings, in the same places."""

        def contents(outputs: BatchOutputs) -> list[object]:
            parts = [(name, *part[:2], _form(part.spec)) for name, own in outputs.fields.items() for part in own]
            return [outputs.layout.agents, outputs.outputs, parts]

        return contents(self) == contents(other)

    def _add_output(self, field: str, positions: Sequence[int], dtype: Any, shape: tuple[int, ...] = ()) -> int:
        has_agents = self.layout.has_agent_axis(field)
        self.outputs.append(
            Output((len(positions),) * has_agents, self.layout.is_per_draw(field), np.dtype(dtype), shape)
        )
        return len(self.outputs) - 1

    def _add_scalars(self, with_agent_index: bool) -> None:
        request = self.request
        joint = self.layout.joint
        scalars = {
            "index": (np.int64, request.has_steps),
            "source": (np.int64, request.source is not None),
            "lane": (np.int64, request.source is not None),
            "reward": (np.float32, request.has_steps),
            "return_to_go": (np.float32, request.has_steps and self.options["return_to_go"]),
            "discount": (np.float32, request.has_steps),
            "terminated": (bool, request.has_steps),
            "truncated": (bool, request.has_steps),
            "alive": (bool, joint or not request.has_steps),
            "next_alive": (bool, joint and request.has_steps),
            "team_discount": (np.float32, joint and request.has_steps),
            "valid": (bool, request.has_time),
            "team_first": (bool, joint and request.has_time),
            "weight": (np.float32, request.weighted),
            "relabeled": (bool, request.relabels),
            "agent_index": (np.int64, with_agent_index),
            "_age": (np.int32, True),
            "_next_age": (np.int32, request.has_steps and (joint or request.relabels or self.layout.n_step > 1)),
            "_steps": (np.int64, request.has_time),
        }
        for name, (dtype, wanted) in scalars.items():
            if wanted:
                self.fields[name] = [Part(self.positions, [self._add_output(name, self.positions, dtype)], None)]

    def _add_copied_fields(self) -> None:
        layout = self.layout
        history = [layout.history] * len(self.agents)
        delays = [member.delay for member in layout.members]
        ones = [1] * len(self.agents)
        for prefix in ("", "next_") if self.request.has_steps else ("",):
            self._add_field(f"{prefix}obs", "obs", arrays.OBSERVATIONS, frames=history)
            self._add_field(f"{prefix}action_mask", "mask", arrays.MASK)
            self._add_field(f"{prefix}state", "state", arrays.TEAM_ROW if layout.joint else arrays.ONE_ROW)
            if self.options["prev_action"]:
                self._add_field(f"_{prefix}prev_action", "action", arrays.ACTIONS, lags=ones)
            if self.options["delay"] is not None:
                self._add_field(f"{prefix}delayed_obs", "obs", arrays.OBSERVATIONS, frames=history, lags=delays)
                self._add_field(f"{prefix}recent_actions", "action", arrays.ACTIONS, frames=delays, lags=ones)
        if self.request.has_steps:
            self._add_field("action", "action", arrays.ONE_ROW)
            self._add_field("extras", "extras", arrays.ONE_ROW)

    def _source(self, agent: int, kind: str) -> tuple[SpaceSpec | None, list[Column]]:
        """A field's spec and columns. A mask inside the observation is read from there."""
        if kind == "mask" and (space := self.schema.mask_in_obs(agent)) is not None:
            return MaskSpec(space, self.schema.specs["action"][agent].space, in_infos=False), self.schema.columns_of(
                agent, "obs", MASK
            )
        return self.schema.specs[kind][agent], self.schema.columns_of(agent, kind)

    def _add_field(
        self, name: str, kind: str, mode: int, frames: Sequence[int | None] = (), lags: Sequence[int] = ()
    ) -> None:
        """`frames` and `lags` have an entry for each agent. A field without frames has no axis for them."""
        agents = self.agents[:1] if mode == arrays.TEAM_ROW else self.agents
        frames = frames or [None] * len(agents)
        specs, columns = zip(*(self._source(agent, kind) for agent in agents), strict=True)
        if not any(specs):
            return
        # Agents of different groups may agree in this one field.
        kinds = partition((_form(spec), count) for spec, count in zip(specs, frames, strict=True))
        if self.layout.pooled and len(kinds) > 1:
            raise ValueError(f"{names_in_words(self.layout.agents)} cannot be pooled: their {name} differs in shape.")
        is_compressed = any(column.table.compressed for own in columns for column in own)
        if self.request.packs and name in _PACKED and frames[0] is None and len(kinds) == 1 and not is_compressed:
            if "next_" not in name:
                self._add_packed(name, mode, agents, specs, columns, lags[0] if lags else 0)
            return
        self.fields[name] = []
        for members in kinds:
            spec = specs[members[0]]
            part = Part(members if self.layout.agent_axis else (0,), [], spec)
            self.fields[name].append(part)
            for number in range(len(spec.leaves) if spec else 0):
                sources = [
                    _Source(agents[member], columns[member][number], specs[member], lags[member] if lags else 0)
                    for member in members
                ]
                leaf = _Leaf(name, number, mode, frames[members[0]])
                part.outputs.append(self._add_leaf(leaf, part.positions, sources))

    def _add_leaf(self, leaf: _Leaf, positions: tuple[int, ...], sources: list[_Source]) -> int:
        """Returns its output. On a device, each run of agents that share a tensor gets one, and these are joined."""

        def place_of(source: _Source) -> object:
            return source.column.on_device and (source.column.table.name, _mask_parts(source.spec, leaf.number))

        runs = [list(run) for _, run in itertools.groupby(sources, place_of)]
        if len(runs) > 1 and self.layout.pooled:
            names = names_in_words(self.layout.agents)
            raise ValueError(f"{names} cannot be pooled on a device: the parts of their {MASK} differ in size.")
        outputs = []
        for run in runs:
            own = positions[: len(run)]
            positions = positions[len(run) :]
            add = self._add_on_device if run[0].column.on_device else self._add_on_host
            outputs.append(add(leaf, own, run))
        if len(outputs) == 1:
            return outputs[0]
        whole = self._add_output_on_device(self.outputs[outputs[0]].dtype)
        self.joined[whole] = outputs
        return whole

    def _add_on_host(self, leaf: _Leaf, positions: tuple[int, ...], sources: list[_Source]) -> int:
        first = sources[0]
        dtype = _batch_dtype(first.spec, leaf.number)
        values = target = self._add_output(leaf.field, positions, dtype, leaf.frames_axis + first.column.leaf.shape)
        if _is_large(first.column, leaf.mode):
            target = self._add_output(leaf.field, positions, np.int64, leaf.frames_axis)
            tables = [source.column.table for source in sources]
            self.indirect.append(Indirect(leaf.field, leaf.number, positions, tables, target, values))
        for position, (agent, column, spec, lag) in enumerate(sources):
            copy = self._copy(agent, column, leaf.mode, leaf.frames, lag)
            self._add_mask_parts(copy, spec, leaf.number)
            if _is_large(column, leaf.mode) and not column.table.compressed:
                copy["deferred"] = arrays.ADDRESSES
                copy["nbytes"] = np.dtype(np.int64).itemsize
            self._add_copy(copy, leaf, agent, target, position)
        return values

    def _add_on_device(self, leaf: _Leaf, positions: tuple[int, ...], sources: list[_Source]) -> int:
        key = (leaf.field, positions)
        if key not in self._row_numbers:  # All leaves of a field have the same.
            self._row_numbers[key] = self._add_output(leaf.field, positions, np.int64, leaf.frames_axis)
            mode = arrays.ONE_ROW if leaf.mode == arrays.MASK else leaf.mode
            for position, (agent, column, _, lag) in enumerate(sources):
                copy = self._copy(agent, column, mode, leaf.frames, lag)
                copy["deferred"] = arrays.ROW_NUMBERS
                copy["source"] = self.reader.device_columns.first_row(column.table.member(agent))
                copy["stride"] = 1
                copy["nbytes"] = np.dtype(np.int64).itemsize
                copy["in_record"] = False
                self._add_copy(copy, leaf, agent, self._row_numbers[key], position)
        first = sources[0]
        values = self._add_output_on_device(_batch_dtype(first.spec, leaf.number))
        parts = _mask_parts(first.spec, leaf.number)
        self.device_leaves.append(DeviceLeaf(first.column, self._row_numbers[key], values, parts))
        return values

    def _add_output_on_device(self, dtype: np.dtype) -> int:
        """It takes no room in the block."""
        self.outputs.append(Output((), True, dtype, (0,)))
        return len(self.outputs) - 1

    def _add_copy(self, copy: np.ndarray, leaf: _Leaf, agent: int, output: int, position: int) -> None:
        copy["at_next"] = "next_" in leaf.field
        self._copies[agent].append((copy, output, position if self.layout.agent_axis else 0))

    def _add_packed(
        self,
        name: str,
        mode: int,
        agents: Sequence[int],
        specs: Sequence[SpaceSpec],
        columns: Sequence[list[Column]],
        lag: int,
    ) -> None:
        leaves = []
        for number, leaf in enumerate(specs[0].leaves):
            copies = np.zeros((len(agents), 1), arrays.COPY)
            for member, agent in enumerate(agents):
                copies[member] = self._copy(agent, columns[member][number], mode, None, lag)
                self._add_mask_parts(copies[member], specs[member], number)
            leaves.append(PackedLeaf(_batch_dtype(specs[0], number), leaf.shape, copies))
        self.packed[name] = PackedField(_NEXT_OF[name], specs[0], mode, leaves)

    def _add_mask_parts(self, copy: np.ndarray, spec: SpaceSpec | None, leaf: int) -> None:
        if isinstance(spec, MaskSpec):
            copy["first_part"] = len(self.mask_parts)
            self.mask_parts += spec.parts[leaf]
            copy["end_part"] = len(self.mask_parts)

    def _copy(self, agent: int, column: Column, mode: int, frames: int | None, lag: int) -> np.ndarray:
        stored = self.reader.arrays.columns[agent]
        copy = np.zeros((), arrays.COPY)
        copy["mode"] = mode
        copy["source"] = stored[column.number]["address"]
        copy["stride"] = stored[column.number]["stride"]
        copy["nbytes"] = stored[column.number]["nbytes"]
        copy["in_record"] = column.table is self.schema.records[agent]
        copy["frames"] = 1 if frames is None else frames
        copy["lag"] = lag
        if self.request.relabels and mode == arrays.OBSERVATIONS and column.leaf.path[:1] == ("desired_goal",):
            achieved = self.schema.columns_of(agent, "obs", "achieved_goal")
            (twin,) = (other for other in achieved if other.leaf.path[1:] == column.leaf.path[1:])
            copy["goal_source"] = stored[twin.number]["address"]
            copy["goal_stride"] = stored[twin.number]["stride"]
        elif mode == arrays.OBSERVATIONS and frames in (None, 1) and not lag:
            copy["mode"] = arrays.ONE_ROW
        elif mode == arrays.MASK:
            copy["nbytes"] = math.prod(column.leaf.shape)
            copy["code"] = number_code(column.leaf.dtype)
        return copy


def _batch_dtype(spec: SpaceSpec, leaf: int) -> np.dtype:
    return spec.batch_dtypes[leaf] if isinstance(spec, MaskSpec) else spec.leaves[leaf].dtype


def _mask_parts(spec: SpaceSpec, leaf: int) -> tuple[MaskPart, ...]:
    return spec.parts[leaf] if isinstance(spec, MaskSpec) else ()


def _form(spec: SpaceSpec | None) -> object:
    """Equal for fields that come out alike. Masks come out in dtypes of their own."""
    if isinstance(spec, MaskSpec):
        return spec.signature[0], *(leaf.shape for leaf in spec.leaves), *spec.batch_dtypes
    return spec and spec.signature


def _is_large(column: Column, mode: int) -> bool:
    return column.leaf.nbytes > LARGE and mode != arrays.MASK
