"""A sampler's random numbers: one SplitMix64 stream, whose whole state is one integer."""

import functools
from typing import Annotated, TypeAlias

import numpy as np

from marl_replay.kernels import ArrayOf, helper, kernel

RandomState: TypeAlias = Annotated[np.ndarray, ArrayOf(np.uint64)]


class RandomStream:
    def __init__(self, seed: int | None) -> None:
        self.state: RandomState = np.random.SeedSequence(seed).generate_state(1, np.uint64)

    def restart(self, state: int) -> None:
        self.state[0] = state

    def branch(self, salt: int) -> None:
        """Go on with other numbers than a copy of this stream that is given another `salt`."""
        self.state[:] = np.random.SeedSequence([int(self.state[0]), salt]).generate_state(1, np.uint64)

    def generator(self) -> np.random.Generator:
        """A NumPy generator that is seeded from this stream. Each call seeds the same object again."""
        generator, state = self._generator
        state["state"]["state"] = _next_bits.run(self.state) << 64 | _next_bits.run(self.state)
        generator.bit_generator.state = state
        return generator

    @functools.cached_property
    def _generator(self) -> tuple[np.random.Generator, dict]:
        state = dict(np.random.PCG64(0).state)
        return np.random.Generator(np.random.PCG64(int(self.state[0]))), state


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
def _next_bits(random: RandomState) -> int:
    return int(uniform(random) * 2.0**52)
