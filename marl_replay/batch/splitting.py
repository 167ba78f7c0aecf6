"""Taking many parts of one batch. What is the same for all of them is worked out once."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from marl_replay.batch import parts
from marl_replay.batch.arrays import Array
from marl_replay.batch.picking import Picker, Source
from marl_replay.batch.values import ByAgent, FieldValues
from marl_replay.schema import Tree

_Builder: TypeAlias = Callable[[Sequence[Array]], Tree]
"""It makes a value from the arrays of a part."""


@dataclass(frozen=True)
class _Blank:
    """In a model of the parts, it stands for the array of this number."""

    number: int
    shape: tuple[int, ...]


def splitter(values: FieldValues, size: int) -> Callable[[np.ndarray], FieldValues]:
    """A quicker `parts.take`, for positions that suit `Picker.take`. It sees changes in place, but no assignment."""
    sources: list[Source] = []

    def blank(leaf: Array, axis: int) -> _Blank:
        sources.append(Source(leaf, axis, (*leaf.shape[:axis], size, *leaf.shape[axis + 1 :])))
        return _Blank(len(sources) - 1, sources[-1].taken_shape)

    build = _builder(parts.with_other_draws(values, size, blank))
    picker = Picker(sources)
    return lambda positions: build(picker.take(positions))


def _builder(model: Tree) -> _Builder:
    if isinstance(model, _Blank):
        return operator.itemgetter(model.number)
    if isinstance(model, FieldValues):
        return _builder_of_values(model)
    if isinstance(model, dict):
        by_key = [(key, _builder(part)) for key, part in model.items()]
        if isinstance(model, ByAgent):
            return lambda leaves: type(model)({key: build(leaves) for key, build in by_key})
        return lambda leaves: {key: build(leaves) for key, build in by_key}
    if isinstance(model, tuple):
        builders = list(map(_builder, model))
        make = getattr(model, "_make", tuple)
        return lambda leaves: make(build(leaves) for build in builders)
    return lambda _: model


def _builder_of_values(model: FieldValues) -> _Builder:
    build_stored = _builder(model.stored)
    computed = [(name, _builder(value)) for name, value in model.computed().items()]

    def build(leaves: Sequence[Array]) -> FieldValues:
        values = FieldValues(model.layout, model.shape, build_stored(leaves), model.device)
        for blank, axes in model.known_axes:
            values.known_axes += ((leaves[blank.number], axes),)
        for name, build_value in computed:
            values.remember(name, build_value(leaves))
        return values

    return build
