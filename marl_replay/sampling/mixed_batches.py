"""The two ways to a batch of a `Mix`, which give equal results.

Samplers whose batches are laid out alike write their draws straight into one block. Others draw a batch each, and
those are joined, which copies them once more.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from marl_replay.batch import Batch, Normalize, check_joinable, like, values_of, where
from marl_replay.sampling.gather import GatherPlan
from marl_replay.sampling.sampler import SamplerParts
from marl_replay.sampling.selectors import Prioritized

_MOST_PLANS = 256
_MAY_DIFFER = frozenset(["extras", "_next_age"])
_MASKS = frozenset(["action_mask", "next_action_mask"])


def check_alike(sources: Sequence[SamplerParts]) -> None:
    """Refuse what can be told without a batch, so that a store that is still empty fails now and not in mid-run."""
    first = sources[0]
    for number, other in enumerate(sources[1:], 1):
        pair = (first, other)
        problem = f"Samplers 0 and {number} of this Mix do not fit together"
        try:
            check_joinable(first.layout, other.layout, (first.fetcher.device, other.fetcher.device))
        except ValueError as error:
            raise ValueError(f"{problem}. {error}") from None
        if not all(isinstance(parts.options["transform"], Normalize | None) for parts in pair):
            continue  # It may add or drop any field.
        odd = (first.fetcher.field_names() ^ other.fetcher.field_names()) - _MAY_DIFFER
        if not all(parts.drawable.reader.rings.started for parts in pair):  # The first begin may bring masks.
            odd -= _MASKS
        if odd:
            names = ", ".join(sorted(name.lstrip("_") for name in odd))
            raise ValueError(
                f"{problem}: only one has {names}. Give both the same options, or drop fields with a transform."
            )


class SharedBlock:
    def __init__(self, sources: Sequence[SamplerParts], weighted: bool) -> None:
        self._sources = sources
        self._weighted = weighted
        self._plans: dict[tuple[object, ...], dict[int, GatherPlan]] = {}

    def draw(self, counts: list[int], time: tuple[int, ...], burn_in: int) -> Batch | None:
        """None if the sources with a count cannot share a block. Each of them must have had a step to draw."""
        key = (sum(counts), time, *map(bool, counts))
        plans = self._plans.get(key)
        if plans is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plans = self._plans[key] = self._new_plans(counts, time)
        block = None
        first_draw = 0
        for source, plan in plans.items():
            block = block or plan.new_block()
            parts = self._sources[source]
            fill = functools.partial(parts.fetcher.fill_share, plan, block, first_draw, burn_in)
            parts.selection.draw(counts[source], fill, parts.fetcher.lookback + burn_in)
            first_draw += counts[source]
        return block and Batch(plan.values(block))

    def _new_plans(self, counts: list[int], time: tuple[int, ...]) -> dict[int, GatherPlan]:
        """They hold for good, since a store that has had a step keeps its schema."""
        plans = {}
        for source in np.flatnonzero(counts).tolist():
            parts = self._sources[source]
            # A selector may turn out to have nothing to draw, or to give weights.
            if parts.options["selector"] is not None:
                return {}
            plan = parts.fetcher.plan_for_mix((sum(counts), *time), self._weighted, source, len(counts))
            if plan is None:
                return {}
            plans[source] = plan
        first, *others = (plan.outputs for plan in plans.values())
        alike = all(first.has_block_like(other) and first.layout.n_step == other.layout.n_step for other in others)
        return plans if alike else {}


def has_priorities(sources: Sequence[SamplerParts]) -> bool:
    return any(isinstance(parts.selection, Prioritized) for parts in sources)


def joined(by_source: Sequence[Sequence[Batch]], weighted: bool) -> Batch:
    """From the batches that each source has drawn."""
    parts = []
    sizes = []
    for batches in by_source:
        sizes.append(sum(batch.size for batch in batches))
        if batches:
            part = batches[0] if len(batches) == 1 else Batch.concatenate(batches)
            if part.weight is not None:
                part.weight = _to_mean_1(part.weight)
            parts.append(part)
    try:
        batch = Batch.concatenate(parts)
    except ValueError as error:
        advice = "A sampler's transform= can change its batches."
        raise ValueError(f"The samplers of this Mix do not fit together. {error} {advice}") from None
    values = values_of(batch)
    if values.layout.store is not None:
        values.layout = dataclasses.replace(values.layout, store=None)
    index = batch.index
    source = np.empty(index.shape, np.int64)
    source[...] = np.repeat(range(len(sizes)), sizes)
    values["source"] = like(source, index)
    values["index"] = index * len(sizes) + batch.source
    if weighted and batch.weight is None:
        values["weight"] = like(np.ones(index.shape, np.float32), index)
    return batch


def _to_mean_1(weights: Any) -> Any:
    """Along the last axis, which is `B`. Weights that sum to 0 stay as they are."""
    total = weights.sum(-1)[..., None]
    is_zero = total == 0
    return weights * where(is_zero, total + 1, weights.shape[-1] / (total + is_zero))
