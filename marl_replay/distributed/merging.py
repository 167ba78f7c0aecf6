"""Putting the shards' draws together into one batch, with one copy of each value."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from marl_replay.batch import FIELDS, Batch, BatchLayout, ByAgent, FieldValues
from marl_replay.distributed.source import RUNS, Draws
from marl_replay.rings import lane_of
from marl_replay.sampling import importance_weights
from marl_replay.schema import Tree, map_tree


class _Piece(NamedTuple):
    places: np.ndarray
    """Where along `B` its draws go."""
    draws: Draws


def merge(
    layout: BatchLayout, drawn: Mapping[int, list[Draws | None]], owners: np.ndarray, shards: int, beta: float
) -> Batch:
    """The batch that one big store would have given.

    Args:
        drawn: by shard, the draws of each pool.
        owners: `[pools, B]`, the shard that each place of the batch has its draw from.
    """
    pools = [
        [_Piece(np.flatnonzero(own == shard), draws) for shard, by_pool in drawn.items() if (draws := by_pool[pool])]
        for pool, own in enumerate(owners)
    ]
    every = [piece.draws for pieces in pools for piece in pieces]
    shape = (owners.shape[1], *max(draws.shape[1:] for draws in every))
    merged = FieldValues(layout, shape, {}, None)
    for name in dict.fromkeys(name for draws in every for name in draws.fields):
        merged.stored[name] = _merged_field(merged, name, pools)

    index = merged.stored["index"]
    index *= shards
    index += owners.reshape(index.shape)
    if "weight" in merged.stored:
        priorities = np.empty(owners.shape)
        for own, pieces in zip(priorities, pools, strict=True):
            for places, draws in pieces:
                own[places] = draws.priorities
        merged.stored["weight"] = importance_weights(priorities, beta).reshape(index.shape)
    return Batch(merged)


def lane_in_service(index: Any, shards: int, collectors: int, width: int) -> Any:
    """The lanes of a merged batch's `index`. Collector `i` has the `width` lanes from `i * width` on."""
    shard = index % shards
    seats = (collectors - shard + shards - 1) // shards
    lane = lane_of(index // (shards * RUNS), seats * width)
    return (lane // width * shards + shard) * width + lane % width


def _merged_field(merged: FieldValues, name: str, pools: Sequence[list[_Piece]]) -> Tree:
    layout = merged.layout
    field = FIELDS[name]
    cells = merged.shape[: 1 if field.per_draw else 2]
    for pieces in pools:
        if len({name in draws.fields for _, draws in pieces}) > 1:
            raise ValueError(f"Only some shards have {name}. All collectors must record the same fields.")
    models = [pieces[0].draws.fields.get(name) for pieces in pools]
    axis = int(layout.joint and not field.of_team and not isinstance(models[0], ByAgent))  # Of `B`, in a piece.

    def form(leaf: Any) -> Any:
        if leaf is None:
            return None
        return [(*leaf.shape[:axis], *cells, *leaf.shape[axis + len(cells) :]), leaf.dtype]

    def new(form: Any, lead: tuple[int, ...] = ()) -> Any:
        if form is None:
            return None
        shape, dtype = form
        array = np.empty(lead + shape, dtype)
        if len(cells) == 2:
            array.fill(field.padding_of(array))
        return array

    forms = [map_tree(form, model) for model in models]
    if not layout.agent_axis or layout.joint:
        targets = [map_tree(new, forms[0])]
        result = ByAgent(targets[0]) if isinstance(models[0], ByAgent) else targets[0]
    elif all(other == forms[0] for other in forms):
        result = map_tree(lambda form: new(form, (len(pools),)), forms[0])
        targets = [map_tree(lambda leaf: leaf[pool], result) for pool in range(len(pools))]  # noqa: B023
    else:
        targets = [map_tree(new, own) for own in forms]
        result = ByAgent(zip(layout.agents, targets, strict=True))

    for target, pieces in zip(targets, pools, strict=True):
        for places, draws in pieces:
            along_batch = slice(None) if len(pieces) == 1 else places
            where = (*[slice(None)] * axis, along_batch, *map(slice, draws.shape[1 : len(cells)]))
            _place(target, where, draws.fields.get(name))
    return result


def _place(target: Tree, where: tuple[Any, ...], value: Tree) -> None:
    def place(out: Any, leaf: Any) -> None:
        if out is not None:
            out[where] = leaf

    map_tree(place, target, value)
