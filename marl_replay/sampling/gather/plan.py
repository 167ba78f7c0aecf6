"""How to gather one kind of batch at one size."""

import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from marl_replay.batch import FIELDS, BlockLayout, ByAgent, Device, FieldValues, Packed, recycled_empty, to_device
from marl_replay.common import limit_exceeded_by, size_in_words
from marl_replay.sampling.gather.arrays import MASK, MASK_PART, ONE_ROW, PLACE, Offsets, PlanArrays
from marl_replay.sampling.gather.frames import copy_frames
from marl_replay.sampling.gather.kernel import LARGEST_CHUNK, gather
from marl_replay.sampling.gather.large import LARGE_COPY, LargeCopies, copy_large
from marl_replay.sampling.gather.masks import copy_masks
from marl_replay.sampling.gather.naming import name_cells
from marl_replay.sampling.gather.on_device import take_on_device
from marl_replay.sampling.gather.outputs import BatchOutputs
from marl_replay.sampling.gather.packing import pack
from marl_replay.sampling.gather.records import Indirect, Part
from marl_replay.sampling.picks import PICK, Picks
from marl_replay.schema import FREE, HEADER, Tree

_MOST_PREFETCHED = 768  # Bytes on either side of a row. Beyond, the processor sees the pattern by itself.
_LINES_IN_FLIGHT = 64  # Per chunk. Of many more prefetches at once, the processor drops some.
_NO_PLACES = np.empty((0, 0), PLACE)
_NOT_GATHERED = frozenset(["weight", "agent_index", "team_first", "return_to_go", "relabeled"])

Block: TypeAlias = tuple[np.ndarray, Any, Any]
"""A batch's memory while it is filled: its bytes, its arrays, and the pinned tensor behind them or None."""


class GatherPlan:
    """Everything that can be worked out before the picks are known. A batch is then one block and a few kernels.

    Args:
        shape: the batch's cells: `(B,)`, `(B, time)`, or `()` for one lane's latest.
        device: that of the batch. If the store has one too, the batch is first made there.
    """

    def __init__(self, outputs: BatchOutputs, shape: tuple[int, ...], device: Device | None) -> None:
        self.outputs = outputs
        self.shape = shape
        self.time = math.prod(shape[1:])
        self.gathers_all = _NOT_GATHERED.isdisjoint(outputs.fields)
        """Whether `fill` leaves no field for its caller."""
        self._reader = outputs.reader
        on_device = self._reader.storages.on_device
        self._device = device if on_device is None else on_device.device
        """Where the batch is made."""
        self._sends = self._device is not None and (on_device is not None or not self._device.on_host)
        """Whether the block is transferred there. Otherwise the batch is in the block's own memory."""
        self._next_device = device if on_device and device and device.name != on_device.device.name else None
        """Where the batch goes afterwards, if anywhere."""
        self._empty = recycled_empty if outputs.request.packs else np.empty
        shapes = [out.agents + shape[: 1 if out.per_draw else 2] + out.shape for out in outputs.outputs]
        self._block = BlockLayout(shapes, [out.dtype for out in outputs.outputs])
        self.nbytes = self._block.nbytes
        modes = outputs.copies["mode"]
        of_record = (modes == ONE_ROW) & (outputs.copies["in_record"] != 0)
        of_mask = modes == MASK
        of_frames = (modes != 0) & ~of_record & ~of_mask
        self._needs_places = bool(of_frames.any() or of_mask.any() or outputs.packed)
        taken = sum(math.prod(shapes[leaf.rows]) * leaf.column.leaf.nbytes for leaf in outputs.device_leaves)
        self._nbytes_on_device = self.nbytes + taken
        on_host = self._nbytes_on_device if on_device and on_device.device.on_host else self.nbytes
        _check_size(shape, on_host + math.prod(shape) * self._nbytes_beside_block())

        # Most fields are one array. These are taken from the block in one go, and the others are put together.
        plain = {name: parts[0].outputs[0] for name, parts in outputs.fields.items() if _is_one_array(parts)}
        self._plain_names = list(plain)
        self._plain_arrays = operator.itemgetter(*plain.values())
        self._composed = {name: parts for name, parts in outputs.fields.items() if name not in plain}
        visible = [parts for name, parts in outputs.fields.items() if not FIELDS[name].is_hidden]
        needed = [output for parts in visible for part in parts for output in part.outputs]
        needed += [leaf.rows for leaf in outputs.device_leaves]
        needed += [run for runs in outputs.joined.values() for run in runs]
        self._as_tensors = sorted({*needed} - {leaf.values for leaf in outputs.device_leaves} - {*outputs.joined})

        largest = max(column.leaf.nbytes for agent in outputs.agents for column in outputs.schema.columns[agent])
        blank = np.zeros(largest + HEADER.itemsize, np.uint8)
        owners = (blank, *self._reader.arrays.owners)
        copies = self._copies_with_targets()
        self._arrays = self._plan_arrays(owners, plain, _chosen(copies, of_record))
        self._frame_copies = _chosen(copies, of_frames)
        self._mask_copies = _chosen(copies, of_mask)
        self._compressed = [leaf for leaf in outputs.indirect if leaf.tables[0].compressed]
        large = [leaf for leaf in outputs.indirect if not leaf.tables[0].compressed]
        self._large = LargeCopies(*owners, jobs=self._large_jobs(large), cells=math.prod(shape)) if large else None

    def _nbytes_beside_block(self) -> int:
        """For one cell: its picks, its places, and the packed fields once both twins have been read."""
        outputs = self.outputs
        pools = 1 if outputs.layout.joint else len(outputs.positions)
        places = len(outputs.positions) * self._needs_places
        leaves = [leaf for field in outputs.packed.values() for leaf in field.leaves]
        frames = sum(int(leaf.copies["nbytes"][: len(outputs.positions)].sum()) for leaf in leaves)
        return pools * PICK.itemsize + places * PLACE.itemsize + 3 * frames

    def _copies_with_targets(self) -> np.ndarray:
        outputs = self.outputs
        copies = outputs.copies.copy()
        output, position = np.moveaxis(outputs.targets, -1, 0)
        nbytes_per_agent = math.prod(self.shape) * copies["nbytes"] * copies["frames"]
        copies["target"] = np.array(self._block.offsets)[output] + position * nbytes_per_agent
        return copies

    def _plan_arrays(self, owners: tuple[np.ndarray, ...], plain: dict[str, int], copies: np.ndarray) -> PlanArrays:
        outputs = self.outputs
        layout = outputs.layout
        offsets = dict.fromkeys(Offsets.__annotations__, -1)
        offsets.update({name.lstrip("_"): self._block.offsets[output] for name, output in plain.items()})
        record = outputs.schema.records[outputs.agents[0]]
        reach_back = min(record.offset("header"), _MOST_PREFETCHED)
        reach_on = min(layout.n_step * record.stored_dtype.itemsize, _MOST_PREFETCHED)
        if "obs" in outputs.packed:  # Only the header is needed now. The rest is read later, and in order.
            reach_back = 0
            reach_on = HEADER.itemsize
        lines_per_cell = (reach_back + reach_on + 126) // 64
        lowest = min(outputs.agents)
        member_of = np.zeros(max(outputs.agents) + 1 - lowest, np.int64)
        member_of[np.subtract(outputs.agents, lowest)] = range(len(outputs.agents))
        return PlanArrays(
            *owners,
            record_copies=copies,
            member_of=member_of,
            lowest_agent=lowest,
            mask_parts=np.array(list(map(tuple, outputs.mask_parts)), MASK_PART),
            offsets=Offsets(**{name: offsets[name] for name in Offsets.__annotations__}),
            agents=np.array(outputs.agents[: len(outputs.positions)], np.int64),
            draws=math.prod(self.shape[:1]),
            time=self.time,
            source=outputs.request.source or 0,
            sources=outputs.request.sources,
            joint=layout.joint,
            has_steps=layout.has_steps,
            is_rollout=layout.is_rollout,
            repeats_first=layout.padding == "repeat",
            gamma=outputs.options["gamma"],
            reach_back=reach_back,
            reach_on=reach_on,
            has_free_masks=any(free == FREE for _, free in outputs.mask_parts),
            chunk=min(_LINES_IN_FLIGHT // lines_per_cell, LARGEST_CHUNK),
            blank=owners[0].ctypes.data,
        )

    def _large_jobs(self, leaves: list[Indirect]) -> np.ndarray:
        twins: dict[object, list[Indirect]] = {}
        for leaf in leaves:
            twins.setdefault((leaf.field.replace("next_", ""), leaf.positions, leaf.leaf), []).append(leaf)
        jobs = np.full(len(twins), -1, LARGE_COPY)
        for job, pair in zip(jobs, twins.values(), strict=True):
            places = self.outputs.outputs[pair[0].places]
            job["agents"] = math.prod(places.agents)
            job["frames"] = math.prod(places.shape)
            job["nbytes"] = pair[0].tables[0].dtype.itemsize
            job["addresses"][: len(pair)] = [self._block.offsets[leaf.places] for leaf in pair]
            job["target"][: len(pair)] = [self._block.offsets[leaf.values] for leaf in pair]
        return jobs

    def new_block(self) -> Block:
        staged = self._device.new_block(self._block.nbytes) if self._sends and self._device else None
        memory = self._empty((self._block.nbytes,), np.uint8) if staged is None else staged.numpy()
        return memory, self._block.cut(memory), staged

    def fill(
        self, block: Block, picks: Picks, cells: Picks, goals: np.ndarray, first_draw: int = 0
    ) -> dict[str, Packed]:
        """Copy the draws from `first_draw` on, and return the packed fields. Those and compressed ones need all."""
        memory, arrays, _ = block
        rings = self._reader.arrays
        places = self._empty((len(self.outputs.positions), cells.shape[1]), PLACE) if self._needs_places else _NO_PLACES
        gather.run(rings, self._arrays, picks, cells, first_draw, places, memory, arrays)
        if len(self.shape) == 2:
            name_cells.run(rings, self._arrays, picks, cells, first_draw, memory, arrays)
        if not self._needs_places:
            return {}
        first_cell = first_draw * self.time
        if self._frame_copies.size:
            copy_frames.run(rings, self._arrays, self._frame_copies, cells, goals, first_cell, places, memory, arrays)
        if self._mask_copies.size:
            copy_masks.run(self._arrays, self._mask_copies, first_cell, places, memory, arrays)
        if self._large is not None:
            copy_large.run(self._large, first_cell, cells.shape[1], memory, arrays)
        for leaf in self._compressed:
            self._expand(leaf, arrays[leaf.places], arrays[leaf.values])
        return pack(self.outputs, self._arrays, cells, places, self.shape, self._device) if self.outputs.packed else {}

    def plain_fields(self, block: Block) -> dict[str, np.ndarray]:
        """The fields that are one array. They may be changed until `values` is called."""
        return dict(zip(self._plain_names, self._plain_arrays(block[1])))  # noqa: B905

    def values(self, block: Block) -> FieldValues:
        """A filled block, on the device. It reads the store's columns there, so the reader's check comes after it."""
        _, arrays, staged = block
        device = self._device
        if device is not None:
            arrays = list(arrays)
            if staged is None:
                for output in self._as_tensors:
                    arrays[output] = device.from_numpy(arrays[output])
            elif self._reader.storages.on_device:
                with device.naming_lack_of_memory(self._no_room_on_device):
                    self._send(device, staged, arrays)
                    take_on_device(self.outputs, arrays)
            else:
                self._send(device, staged, arrays)
        stored = dict(zip(self._plain_names, self._plain_arrays(arrays)))  # noqa: B905  Checking would take time.
        for name, parts in self._composed.items():
            stored[name] = self._compose(parts, arrays)
        values = FieldValues(self.outputs.layout, self.shape, stored, device)
        return values if self._next_device is None else to_device(values, self._next_device)

    def _send(self, device: Device, staged: Any, arrays: list[Any]) -> None:
        sent = device.send_block(staged, self._block, self._as_tensors)
        for output, tensor in zip(self._as_tensors, sent, strict=True):
            arrays[output] = tensor

    def _no_room_on_device(self) -> str:
        return (
            f"{_batch_in_words(self.shape)} takes {size_in_words(self._nbytes_on_device)}, for which "
            f"{self.outputs.schema.device} has no room. Ask for less."
        )

    def _expand(self, leaf: Indirect, keys: np.ndarray, out: np.ndarray) -> None:
        if all(table is leaf.tables[0] for table in leaf.tables):
            self._reader.storages.values_of_keys(leaf.tables[0], keys, out)
            return
        for position, table in enumerate(leaf.tables):  # Agents of different groups have different tables.
            self._reader.storages.values_of_keys(table, keys[position, ...], out[position])

    def _compose(self, parts: list[Part], arrays: Sequence[Any]) -> Tree:
        def build(part: Part, leaves: list[Any]) -> Tree:
            return None if part.spec is None else part.spec.build(leaves)

        if len(parts) == 1:
            return build(parts[0], [arrays[output] for output in parts[0].outputs])
        members = self.outputs.layout.members
        by_agent = ByAgent(self.outputs.layout.positions)  # This gives the agents their order.
        for part in parts:
            for place, position in enumerate(part.positions):
                by_agent[members[position].name] = build(part, [arrays[out][place, ...] for out in part.outputs])
        return by_agent


def _chosen(copies: np.ndarray, is_chosen: np.ndarray) -> np.ndarray:
    """Each member's chosen copies, in their order. Zeros fill up where a member has fewer than others."""
    chosen = np.zeros((len(copies), is_chosen.sum(1).max()), copies.dtype)
    chosen[np.arange(chosen.shape[1]) < is_chosen.sum(1, keepdims=True)] = copies[is_chosen]
    return chosen


def _batch_in_words(shape: tuple[int, ...]) -> str:
    return f"A batch of {' by '.join(f'{size:,}' for size in shape or (1,))} steps"


def _check_size(shape: tuple[int, ...], nbytes: int) -> None:
    if (limit := limit_exceeded_by(nbytes)) is not None:
        raise MemoryError(
            f"{_batch_in_words(shape)} takes {size_in_words(nbytes)}, but the "
            f"limit is {size_in_words(limit)}, the memory that this process may use. Ask for less."
        )


def _is_one_array(parts: list[Part]) -> bool:
    return len(parts) == 1 and (parts[0].spec is None or parts[0].spec.is_leaf)
