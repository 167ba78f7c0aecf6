"""Copying the same draws of many arrays, again and again."""

import math
import sys
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from marl_replay.batch import arrays
from marl_replay.batch.arrays import Array
from marl_replay.batch.block import BlockLayout
from marl_replay.kernels import ArrayOf, Bound, Bytes, Integers, Parts, address_of, copy, kernel, memcpy
from marl_replay.schema import LARGE

_RUN = np.dtype(
    [
        ("source", np.int64),  # The address of the first draw of an array, or of one agent's part of it.
        ("target", np.int64),  # Where in the block its copies begin.
        ("nbytes", np.int64),  # Of one draw.
    ],
    align=True,
)


class Source(NamedTuple):
    """An array or a tensor, the axis that has its draws, and its shape with only the taken ones."""

    array: Array
    axis: int
    taken_shape: tuple[int, ...]


class _Runs(Bound):
    runs: Annotated[np.ndarray, ArrayOf(_RUN)]


class Picker:
    """`arrays.take` of each source, as it is at that time.

    One kernel copies the small values on the host, into one block. The others are left to their own library, which
    keeps gradients and may use several threads.
    """

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self._torch: Any = sys.modules.get("torch")
        self._plan()

    def _plan(self) -> None:
        sources = self._sources
        views = {i: view for i, source in enumerate(sources) if (view := self._small_values(source)) is not None}
        self._others = [i for i in range(len(sources)) if i not in views]
        self._tensors = {i: sources[i].array for i in views if arrays.is_tensor(sources[i].array)}
        self._addresses = self._present_addresses()
        self._block = BlockLayout([sources[i].taken_shape for i in views], [view.dtype for view in views.values()])
        runs = []
        for (i, view), offset in zip(views.items(), self._block.offsets, strict=True):
            _, axis, shape = sources[i]
            nbytes = _nbytes_per_draw(view, axis)
            start = view.ctypes.data
            for agent in range(math.prod(shape[:axis])):
                runs.append((start + agent * view.shape[axis] * nbytes, offset + agent * shape[axis] * nbytes, nbytes))
        self._runs = _Runs(*views.values(), runs=np.array(runs, _RUN))

    def _small_values(self, source: Source) -> np.ndarray | None:
        """The source as a NumPy array in the same memory, if the kernel can copy it."""
        array = source.array
        if self._torch and type(array) is self._torch.Tensor and not array.requires_grad:
            try:
                array = array.numpy()
            except (TypeError, RuntimeError):  # It is on a device, or NumPy has nothing like it.
                return None
        is_plain = type(array) is np.ndarray and array.dtype.kind in "biufc" and array.flags.c_contiguous
        return array if is_plain and 0 < _nbytes_per_draw(array, source.axis) <= LARGE else None

    def _present_addresses(self) -> list[int]:
        """A tensor's memory can move, as it does for `share_memory_()`."""
        return [tensor.data_ptr() for tensor in self._tensors.values()]

    def take(self, positions: np.ndarray) -> list[Array]:
        """`positions` are contiguous int64, as many as the `taken_shape`s say, and none is negative or too large."""
        if self._present_addresses() != self._addresses:
            self._plan()
        memory = np.empty(self._block.nbytes, np.uint8)
        taken = list(self._block.cut(memory))
        _copy_draws.run_for(len(positions) * len(self._runs.runs))(self._runs, positions, memory, taken)
        sent = {}
        for i in self._others:
            array, axis, _ = self._sources[i]
            device = array.device if arrays.is_tensor(array) else None
            if device not in sent:
                sent[device] = arrays.like(positions, array)
            taken.insert(i, arrays.take(array, sent[device], axis))
        for i in self._tensors:
            taken[i] = self._torch.from_numpy(taken[i])
        return taken


def _nbytes_per_draw(array: np.ndarray, axis: int) -> int:
    return math.prod(array.shape[axis + 1 :]) * array.itemsize


@kernel
def _copy_draws(plan: _Runs, positions: Integers, block: Bytes, parts: Parts) -> None:
    for run in plan.runs:
        source = run.source
        target = address_of(block) + run.target
        nbytes = run.nbytes
        # With a constant size, a copy is one load and one store.
        if nbytes == 1:
            for i in range(len(positions)):
                memcpy(target + i, source + positions[i], 1)
        elif nbytes == 4:
            for i in range(len(positions)):
                memcpy(target + i * 4, source + positions[i] * 4, 4)
        else:
            for i in range(len(positions)):
                copy(target + i * nbytes, source + positions[i] * nbytes, nbytes)
