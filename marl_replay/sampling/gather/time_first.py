"""Copying runs of rows of all agents with time as the first axis, as `NStepBuffer` gives them."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, cast

import numpy as np

from marl_replay.batch import BlockLayout
from marl_replay.kernels import ArrayOf, Bytes, Integers, Parts, address_of, copy, kernel, prefetch
from marl_replay.rings import RingArrays, RingView, position_of
from marl_replay.schema import HEADER, Column

_OUTPUT = np.dtype([(name, np.int64) for name in ("column", "offset", "nbytes", "length", "target")], align=True)
_REWARD_DTYPE, _REWARD_OFFSET = cast(Any, HEADER.fields)["reward"][:2]


class TimeFirst:
    """Reads `[length, draws * agents, ...]` of lane 0 for each `wanted` column and length. None is the reward.

    The agents must form one group, and no column may be compressed.
    """

    def __init__(self, agents: int, draws: int, wanted: Sequence[tuple[Column | None, int]]) -> None:
        self._outputs = np.zeros(len(wanted), _OUTPUT)
        shapes = []
        dtypes = []
        for output, (column, length) in zip(self._outputs, wanted, strict=True):
            shape = () if column is None else column.leaf.shape
            shapes.append((length, draws * agents, *shape))
            dtypes.append(_REWARD_DTYPE if column is None else column.leaf.dtype)
            output["column"] = 0 if column is None else column.number
            output["offset"] = _REWARD_OFFSET if column is None else 0
            output["nbytes"] = math.prod(shape) * dtypes[-1].itemsize
            output["length"] = length
        self._block = BlockLayout(shapes, dtypes)
        self._outputs["target"] = self._block.offsets

    def read(self, view: RingView, starts: np.ndarray) -> Sequence[np.ndarray]:
        """`starts` has each draw's first count."""
        block = np.empty(self._block.nbytes, np.uint8)
        arrays = self._block.cut(block)
        _copy_runs.run(view.arrays, starts, self._outputs, block, arrays)
        return arrays


@kernel
def _copy_runs(
    rings: RingArrays, starts: Integers, outputs: Annotated[np.ndarray, ArrayOf(_OUTPUT)], block: Bytes, arrays: Parts
) -> None:
    agents = rings.cursors.shape[1]
    cursor = rings.cursors[0, 0]
    for draw in range(len(starts)):
        coming = position_of(cursor, rings.ring_size, starts[min(draw + 1, len(starts) - 1)])
        for output in outputs:
            nbytes = output.nbytes
            columns = rings.columns[:, output.column]
            for step in range(output.length):
                row = position_of(cursor, rings.ring_size, starts[draw] + step)
                target = address_of(block) + output.target + (step * len(starts) + draw) * agents * nbytes
                for column in columns:
                    source = column.address + output.offset
                    prefetch(source + (coming + step) * column.stride)
                    copy(target, source + row * column.stride, nbytes)
                    target += nbytes
