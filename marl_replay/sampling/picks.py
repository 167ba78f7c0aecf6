"""Picks, which the stages of sampling hand to each other, and the random numbers that choose them.

A pick is four int64: whose row, in which lane, which count (-1: none), and the most steps its window may take.
Picks come as `[pools, n, 4]`. A *pool* is what one draw chooses from: an agent, a list of them, or a team.
A team's picks name its first agent.
"""

import numpy as np

from marl_replay._native import helper

AGENT, LANE, COUNT, LIMIT = range(4)


def random_state(seed: int | None) -> np.ndarray:
    return np.random.SeedSequence(seed).generate_state(1, np.uint64)


@helper
def advance(state: np.uint64) -> tuple[np.uint64, float]:
    """The next state of a SplitMix64 stream, and its number in [0, 1). Times a count, that stays below it."""
    z = state = state + np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state, np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(12)) * 2.0**-52


@helper
def uniform(random: np.ndarray) -> float:
    random[0], fraction = advance(random[0])
    return fraction


@helper
def below(random: np.ndarray, bound: int) -> int:
    return int(uniform(random) * bound)
