"""The recursion behind every return, backwards along the last axis:

    x[t] = own[t] + link[t] * x[t+1]

`link` is 0 at the last position. Where it is 0, nothing flows from `x[t+1]`, not even a NaN. With a horizon, the last
position that is looked at gives `last` instead of `own`.
"""

from typing import Annotated, TypeAlias

import numpy as np

from marl_replay.batch import arrays
from marl_replay.batch.arrays import Array
from marl_replay.kernels import ArrayOf, kernel

_ByTime: TypeAlias = Annotated[np.ndarray, ArrayOf(np.float32, 2)]


def solve(own: Array, link: Array, last: Array = None, horizon: int | None = None) -> Array:
    """`x`, from float32 arrays or tensors of one shape."""
    time = own.shape[-1]
    horizon = horizon if horizon is not None and horizon < time else None
    if arrays.is_tensor(own):
        return _by_doubling(own, link) if horizon is None else _step_by_step(own, link, last, horizon)

    def rows(array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(array, np.float32).reshape(-1, time)

    result = np.empty(own.shape, np.float32)
    if horizon is None:
        _to_the_end.run(rows(own), rows(link), rows(result))
    else:
        _to_the_horizon.run(rows(own), rows(link), rows(last), horizon, rows(result))
    return result


@kernel
def _to_the_end(own: _ByTime, link: _ByTime, result: _ByTime) -> None:
    for row in range(len(own)):
        x = 0.0
        for t in range(own.shape[1] - 1, -1, -1):
            x = own[row, t] + (link[row, t] * x if link[row, t] else 0.0)
            result[row, t] = x


@kernel
def _to_the_horizon(own: _ByTime, link: _ByTime, last: _ByTime, horizon: int, result: _ByTime) -> None:
    for row in range(len(own)):
        for t in range(own.shape[1]):
            end = min(t + horizon, own.shape[1]) - 1
            x = np.float64(last[row, end])
            for i in range(end - 1, t - 1, -1):
                x = own[row, i] + (link[row, i] * x if link[row, i] else 0.0)
            result[row, t] = x


def _from_later(link: Array, x: Array, distance: int) -> Array:
    """`link[t] * x[t + distance]`. What the roll brings round meets only links of 0."""
    return (link * x.roll(-distance, -1)).masked_fill(link == 0, 0)


def _by_doubling(own: Array, link: Array) -> Array:
    """Each round doubles the distance that has been summed up, so a device gets few launches."""
    distance = 1
    while distance < own.shape[-1]:
        own = own + _from_later(link, own, distance)
        link = _from_later(link, link, distance)
        distance *= 2
    return own


def _step_by_step(own: Array, link: Array, last: Array, horizon: int) -> Array:
    for _ in range(horizon - 1):
        last = own + _from_later(link, last, 1)
    return last
