"""The mean and standard deviation of stored values, read a few megabytes at a time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from marl_replay.batch import is_tensor
from marl_replay.common import names_in_words, one_of
from marl_replay.errors import NotEnoughData
from marl_replay.rings import Reader
from marl_replay.schema import SpaceSpec, Tree, array_space, to_numpy
from marl_replay.store import held_steps

_NUMBERS_AT_ONCE = 1 << 18
_REWARD = SpaceSpec(array_space((), np.float32))


def moments(reader: Reader, agents: Sequence[int], field: str) -> tuple[Tree, Tree]:
    """Over the held steps of some agents of one group."""
    one_of("field", field, ("obs", "reward", "action", "state"))
    spec = _REWARD if field == "reward" else reader.schema.specs[field][agents[0]]
    if spec is None:
        raise ValueError("This store has no state: record with state=True.")
    running = [_Running() for _ in spec.leaves]
    size = max(_NUMBERS_AT_ONCE // max(sum(math.prod(leaf.shape) for leaf in spec.leaves), 8), 1)
    has_steps = False
    for agent in agents:
        for values in held_steps(reader, agent, field, size):
            has_steps = True
            for own, array in zip(running, spec.split(values), strict=True):
                own.add(array)
    if not has_steps:
        names = names_in_words(reader.schema.agents[agent] for agent in agents)
        raise NotEnoughData(f"The store has no step of {names} yet.")
    means = (to_numpy(own.mean)[()] for own in running)
    return spec.build(means), spec.build(np.sqrt(to_numpy(own.squares) / own.count) for own in running)


class _Running:
    """It sums squared distances from the mean, since plain squares would lose a small spread around a large mean.

    The sums of tensors are tensors on their device.
    """

    def __init__(self) -> None:
        self.count = 0
        self.mean: Any = 0.0
        self.squares: Any = 0.0

    def add(self, array: Any) -> None:
        """It may change the array."""
        values = array.double() if is_tensor(array) else array.astype(np.float64)
        count = self.count + len(values)
        with np.errstate(invalid="ignore", over="ignore"):  # An observation may be infinite or NaN.
            mean = values.mean(0)
            values -= mean
            shift = mean - self.mean
            own_squares = values.square().sum(0) if is_tensor(values) else np.einsum("i...,i...->...", values, values)
            self.squares = self.squares + own_squares + shift**2 * (self.count * len(values) / count)
            self.mean = self.mean + shift * (len(values) / count)
        self.count = count
