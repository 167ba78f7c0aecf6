"""Copying runs of rows of all agents with time as the first axis, as `NStepBuffer` gives them."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np

from marl_replay.kernels import ArrayOf, Integers, Parts, copy, kernel, prefetch
from marl_replay.rings.rows import RingArrays, position_of
from marl_replay.rings.view import RingView
from marl_replay.schema import HEADER, Column

_OUTPUT = np.dtype([(name, np.int64) for name in ("column", "offset", "nbytes", "length", "target")], align=True)
_REWARD_DTYPE, _REWARD_OFFSET = (HEADER.fields or {})["reward"][:2]


def read_time_first(
    view: RingView, starts: np.ndarray, wanted: Sequence[tuple[Column | None, int]]
) -> list[np.ndarray]:
    """For each column and length, `[length, starts * agents, ...]` from these counts of lane 0 on. None is the reward.

    The agents must form one group, and no column may be compressed.
    """
    width = len(starts) * len(view.schema.agents)
    arrays = []
    outputs = []
    for column, length in wanted:
        if column is None:
            array = np.empty((length, width), _REWARD_DTYPE)
            place = (0, _REWARD_OFFSET)
        else:
            array = np.empty((length, width, *column.leaf.shape), column.leaf.dtype)
            place = (column.number, 0)
        arrays.append(array)
        outputs.append((*place, math.prod(array.shape[2:]) * array.itemsize, length, array.ctypes.data))
    _copy_runs.run(view.arrays, starts, np.array(outputs, _OUTPUT), arrays)
    return arrays


@kernel
def _copy_runs(
    rings: RingArrays, starts: Integers, outputs: Annotated[np.ndarray, ArrayOf(_OUTPUT)], arrays: Parts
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
                target = output.target + (step * len(starts) + draw) * agents * nbytes
                for column in columns:
                    source = column.address + output.offset
                    prefetch(source + (coming + step) * column.stride)
                    copy(target, source + row * column.stride, nbytes)
                    target += nbytes
