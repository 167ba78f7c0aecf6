"""How many draws of a batch each source of a `Mix` gets."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from marl_replay.schema import to_numpy


def checked_shares(shares: Iterable[float], sources: int) -> tuple[float, ...]:
    """They sum to 1."""
    given: Any = shares
    try:
        array = to_numpy(given if hasattr(given, "shape") or isinstance(given, Mapping) else list(given))
    except (TypeError, ValueError):
        array = to_numpy([])
    values = array.astype(float).tolist() if array.shape == (sources,) and array.dtype.kind in "iuf" else [-1]
    if not (min(values) >= 0 and 0 < sum(values) < math.inf):
        raise ValueError(
            f"shares must be a number for each of the {sources} samplers, none below 0 and not all 0, but is {given!r}."
        )
    return tuple(value / sum(values) for value in values)


def apportion(draws: int, shares: Sequence[float], owed: list[float]) -> list[int]:
    """Whole numbers that sum to `draws`, in proportion to `shares`. A share of 0 gets none.

    `owed` has what each source was given too little so far. That is made up for, and brought up to date in place.
    """
    draws_per_share = draws / sum(shares)
    counts = [0] * len(shares)
    for source, share in enumerate(shares):
        if share:
            owed[source] += share * draws_per_share
            counts[source] = max(round(owed[source]), 0)
            owed[source] -= counts[source]
    while missing := draws - sum(counts):
        change = 1 if missing > 0 else -1
        able = [source for source, share in enumerate(shares) if share and counts[source] + change >= 0]
        source = (max if missing > 0 else min)(able, key=owed.__getitem__)
        counts[source] += change
        owed[source] -= change
    return counts
