"""Saying which step each position of a time axis holds."""

from marl_replay.batch import BURN_IN, NO_STEP
from marl_replay.kernels import Bytes, Parts, address_of, long_kernel, store_i64, unsigned
from marl_replay.rings import RingArrays, encode_index
from marl_replay.sampling.gather.arrays import PlanArrays
from marl_replay.sampling.picks import Picks


@long_kernel
def name_cells(
    rings: RingArrays, plan: PlanArrays, picks: Picks, cells: Picks, first_draw: int, block: Bytes, outputs: Parts
) -> None:
    """Write `_steps`, and a rollout's `index`."""
    out = address_of(block)
    lanes, agents = rings.cursors.shape
    time = plan.time
    for pool in range(len(picks)):
        steps = out + plan.offsets.steps + 8 * (pool * plan.draws + first_draw) * time
        for i in range(picks.shape[1]):
            pick = picks[pool, i]
            for cell in range(i * time, (i + 1) * time):
                count = cells[pool, unsigned(cell)].count
                index = encode_index(pick.agent, pick.lane, count, agents, lanes)
                step = NO_STEP if count < 0 else BURN_IN if count < pick.count else index
                store_i64(steps + 8 * cell, step)
                if plan.is_rollout:
                    store_i64(out + plan.offsets.index + 8 * cell, step)
