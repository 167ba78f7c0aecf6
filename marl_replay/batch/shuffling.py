"""NumPy's shuffle in half its time. Its own has a branch for each random number, which no processor can foresee."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np

from marl_replay.kernels import ArrayOf, Integers, kernel, unsigned


def permutations(values: np.ndarray, random: np.random.Generator) -> Iterator[np.ndarray]:
    """What `random.permutation(values)` gives call after call, as int64. `random` is a new `default_rng`, its own."""
    words = np.empty(0, np.uint32)
    while True:
        order = values.astype(np.int64)
        last = np.array([len(order) - 1], np.int64)
        while last[0] > 0:
            if not len(words):  # NumPy takes each number's low half, and then its high half.
                raw = random.bit_generator.random_raw(int(last[0]) * 3 // 4 + 1)
                words = raw.astype("<u8", copy=False).view("<u4").astype(np.uint32, copy=False)
            words = words[_shuffle.run(order, words, last) :]
        yield order


@kernel
def _shuffle(order: Integers, words: Annotated[np.ndarray, ArrayOf(np.uint32)], last_unshuffled: Integers) -> int:
    """Fisher and Yates's shuffle, until it is done or has no random words left. Returns how many it has used."""
    last = last_unshuffled[0]
    used = 0
    while last > 0 and used < len(words):
        mask = 1
        while mask < last:
            mask = 2 * mask + 1
        while last > mask >> 1 and used < len(words):
            other = words[unsigned(used)] & mask
            used += 1
            # A place beyond the last is rejected: the last is swapped with itself, and stays the last.
            here = unsigned(last)
            there = unsigned(min(other, last))
            order[here], order[there] = order[there], order[here]
            last -= other <= last
    last_unshuffled[0] = last
    return used
