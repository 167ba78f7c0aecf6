"""Putting the shards' draws together into one batch, with one copy of each value."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from marl_replay.batch import FIELDS, Batch, BatchLayout, ByAgent, FieldValues, values_of
from marl_replay.distributed.source import RUNS, Draws
from marl_replay.rings import agent_of, lane_of
from marl_replay.sampling import importance_weights
from marl_replay.schema import Tree, map_tree


class _Piece(NamedTuple):
    places: np.ndarray
    """Where along `B` its draws go."""
    draws: Draws


class Merged(NamedTuple):
    """Draws as one big store would have given them, but with `priorities`, `[pools, B]`, in place of weights."""

    batch: Batch
    priorities: np.ndarray | None

    def weighted(self, beta: float, draws: slice | None = None) -> Batch:
        """All draws, or a copy of some, as a batch of their own."""
        batch = self.batch if draws is None else self.batch.take(draws)
        if self.priorities is not None:
            priorities = np.ascontiguousarray(self.priorities[:, draws or slice(None)])
            values_of(batch).stored["weight"] = importance_weights(priorities, beta).reshape(batch.index.shape)
        return batch


def merge(
    layout: BatchLayout, drawn: Mapping[int, list[Draws | None]], owners: np.ndarray, shards: int, trims_time: bool
) -> Merged:
    """Each shard's first draws go to its places.

    Args:
        drawn: by shard, the draws of each pool.
        owners: `[pools, B]`, the shard that each place of the batch has its draw from.
        trims_time: end the time axis with the longest of the draws that are used.
    """
    pools: list[list[_Piece]] = [[] for _ in owners]
    for shard, by_pool in drawn.items():
        for pieces, own, draws in zip(pools, owners, by_pool, strict=True):
            if draws and len(places := np.flatnonzero(own == shard)):
                pieces.append(_Piece(places, draws))
    every = [piece for pieces in pools for piece in pieces]
    time = (max(map(_longest, every)),) if trims_time else every[0].draws.shape[1:]
    merged = FieldValues(layout, (owners.shape[1], *time), {}, None)
    for name in dict.fromkeys(name for _, draws in every for name in draws.fields):
        merged.stored[name] = _merged_field(merged, name, pools)

    index = merged.stored["index"]
    index *= shards
    index += owners.reshape(index.shape)
    if "weight" not in merged.stored:
        return Merged(Batch(merged), None)
    priorities = np.empty(owners.shape)
    for own, pieces in zip(priorities, pools, strict=True):
        for places, draws in pieces:
            own[places] = np.asarray(draws.priorities)[: len(places)]
    return Merged(Batch(merged), priorities)


def _longest(piece: _Piece) -> int:
    valid = piece.draws.fields["valid"][: len(piece.places)]
    return int(np.flatnonzero(valid.any(0))[-1]) + 1


def agent_in_service(index: np.ndarray, shards: int, collectors: int, width: int, agents: int) -> np.ndarray:
    """The agents of a merged batch's `index`."""
    return agent_of(index // (shards * RUNS), agents, _seats(index % shards, shards, collectors) * width)


def _seats(shard: Any, shards: int, collectors: int) -> Any:
    return (collectors - shard + shards - 1) // shards


def lane_in_service(index: Any, shards: int, collectors: int, width: int) -> Any:
    """The lanes of a merged batch's `index`. Collector `i` has the `width` lanes from `i * width` on."""
    shard = index % shards
    lane = lane_of(index // (shards * RUNS), _seats(shard, shards, collectors) * width)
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
            before = [slice(None)] * axis
            time = [slice(min(sizes)) for sizes in zip(draws.shape[1:], cells[1:], strict=False)]
            used = (*before, slice(len(places)), *time)
            _place(target, (*before, along_batch, *time), draws.fields.get(name), used)
    return result


def _place(target: Tree, where: tuple[Any, ...], value: Tree, used: tuple[slice, ...]) -> None:
    def place(out: Any, leaf: Any) -> None:
        if out is not None:
            out[where] = leaf[used]

    map_tree(place, target, value)
