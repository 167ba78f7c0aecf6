"""The mean and standard deviation of stored values, read a few megabytes at a time."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from marl_replay.common import names_in_words, one_of
from marl_replay.errors import NotEnoughData
from marl_replay.rings import Rings, Rows, rows_between
from marl_replay.schema import SpaceSpec, Tree, array_space

_NUMBERS_AT_ONCE = 1 << 18
_REWARD = SpaceSpec(array_space((), np.float32))


def moments(rings: Rings, agents: Sequence[int], field: str) -> tuple[Tree, Tree]:
    """Over the held steps of some agents of one group. Hold the lock."""
    one_of("field", field, ("obs", "reward", "action", "state"))
    spec = _REWARD if field == "reward" else rings.schema.specs[field][agents[0]]
    if spec is None:
        raise ValueError("This store has no state: record with state=True.")
    running = [_Running(leaf.shape) for leaf in spec.leaves]
    size = max(_NUMBERS_AT_ONCE // max(sum(math.prod(leaf.shape) for leaf in spec.leaves), 8), 1)
    has_steps = False
    for agent in agents:
        for rows, rewards in _held_steps(rings, agent, size):
            has_steps = True
            values = rewards if field == "reward" else rings.read(field, agent, rows)
            for own, array in zip(running, spec.split(values), strict=True):
                own.add(array)
    if not has_steps:
        names = names_in_words(rings.schema.agents[agent] for agent in agents)
        raise NotEnoughData(f"The store has no step of {names} yet.")
    return spec.build(own.mean for own in running), spec.build(np.sqrt(own.squares / own.count) for own in running)


def _held_steps(rings: Rings, agent: int, size: int) -> Iterator[tuple[Rows, np.ndarray]]:
    """Their rows and rewards, at least 1 and at most `size` at a time."""
    for lane, cursor in enumerate(rings.cursors[:, agent]):
        for start in range(max(cursor["tail"], cursor["floor"]), cursor["head"], size):
            rows = rows_between(agent, lane, start, min(start + size, cursor["head"]))
            headers = rings.headers(rows)
            steps = np.flatnonzero(headers["is_step"])
            if len(steps):
                yield rows.take(steps), headers["reward"][steps]


class _Running:
    """It sums squared distances from the mean, since plain squares would lose a small spread around a large mean."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count = 0
        self.mean = np.zeros(shape)
        self.squares = np.zeros(shape)

    def add(self, array: np.ndarray) -> None:
        values = array.astype(np.float64)
        count = self.count + len(values)
        with np.errstate(invalid="ignore", over="ignore"):  # An observation may be infinite or NaN.
            mean = values.mean(0)
            values -= mean
            shift = mean - self.mean
            own_squares = np.einsum("i...,i...->...", values, values)
            self.squares = self.squares + own_squares + shift**2 * (self.count * len(values) / count)
            self.mean = self.mean + shift * (len(values) / count)
        self.count = count
