"""Putting the shards' draws together into one batch."""

from collections.abc import Mapping

import numpy as np

from marl_replay.batch import Batch, BatchLayout, FieldValues, join_agents, values_of, writable
from marl_replay.distributed.source import Draws
from marl_replay.sampling import importance_weights


def merge(
    layout: BatchLayout,
    drawn: Mapping[int, list[Draws | None]],
    owners: np.ndarray,
    shards: int,
    width: int,
    beta: float,
) -> Batch:
    """The batch that one big store would have given. Collector `i` has its lanes from `i * width` on.

    Args:
        drawn: by shard, in rising order, the draws of each pool.
        owners: `[pools, B]`, the shard that each place of the batch has its draw from.
        width: the lanes of one collector.
    """
    is_independent = layout.agent_axis and not layout.joint
    pools = []
    for pool, own in enumerate(owners):
        pieces = [draws for by_pool in drawn.values() if (draws := by_pool[pool])]
        pool_layout = layout.of_agent(pool) if is_independent else layout
        batches = [Batch(FieldValues(pool_layout, piece.shape, piece.fields, None)) for piece in pieces]
        places = np.argsort(np.argsort(own, kind="stable"))
        batch = batches[0] if len(batches) == 1 else Batch.concatenate(batches).take(places)
        batch.index = batch.index * shards + own
        seat, lane = np.divmod(batch.lane, width)
        batch.lane = (seat * shards + own) * width + lane
        if batch.weight is not None:
            priorities = np.concatenate([piece.priorities for piece in pieces])[places]
            batch.weight = importance_weights(priorities[None], beta)[0]
        pools.append(values_of(batch))
    # Ray's arrays cannot be written, and one shard's may not have been copied yet.
    return Batch(writable(join_agents(pools) if is_independent else pools[0]))
