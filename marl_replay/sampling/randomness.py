"""A sampler's random numbers. Kernels take them from a SplitMix64 stream, whose whole state is one integer."""

from typing import Annotated, TypeAlias

import numpy as np

from marl_replay.kernels import ArrayOf, Floats, helper, kernel

RandomState: TypeAlias = Annotated[np.ndarray, ArrayOf(np.uint64)]


class RandomStream:
    def __init__(self, seed: int | None) -> None:
        self.state: RandomState = np.random.SeedSequence(seed).generate_state(1, np.uint64)
        self.generator = np.random.default_rng(int(self.state[0]))
        """For selectors. It has a state of its own, since seeding it for each draw would take too long."""

    def restart(self, state: int) -> None:
        self.state[0] = state

    def fractions(self, size: int) -> np.ndarray:
        """The next numbers in [0, 1)."""
        fractions = np.empty(size)
        _fill.run(self.state, fractions)
        return fractions

    def branch(self, salt: int) -> None:
        """Go on with other numbers than a copy of this stream that is given another `salt`."""
        self.state[:] = np.random.SeedSequence([int(self.state[0]), salt]).generate_state(1, np.uint64)
        self.generator = np.random.default_rng(int(self.state[0]))


@helper
def advance(state: np.uint64) -> tuple[np.uint64, float]:
    """The next state, and its number in [0, 1). Times a count, that stays below the count."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    bits = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state, np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(12)) * 2.0**-52


@helper
def uniform(random: RandomState) -> float:
    random[0], fraction = advance(random[0])
    return fraction


@helper
def below(random: RandomState, bound: int) -> int:
    return int(uniform(random) * bound)


@kernel
def _fill(random: RandomState, fractions: Floats) -> None:
    for i in range(len(fractions)):
        fractions[i] = uniform(random)
