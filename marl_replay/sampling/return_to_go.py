"""`return_to_go`: the discounted sum of the rewards from a step to the end of its life, as far as recorded."""

from typing import Annotated

import numpy as np

from marl_replay.kernels import ArrayOf, helper, long_kernel, prefetch
from marl_replay.rings import RingArrays, header_address, header_of
from marl_replay.sampling.picks import Picks
from marl_replay.sampling.spans import DrawableArrays

_NEGLIGIBLE = 1e-60
"""At this discount, even the largest float32 reward adds nothing that a learner could see."""
_ROWS_AHEAD = 8


@helper
def _sum(rings: RingArrays, lane: int, agent: int, count: int, gamma: float, known_count: int, known: float) -> float:
    """`known` is the sum from the row `known_count` on, which may be a later step of this life."""
    total = 0.0
    discount = 1.0
    newest = rings.cursors[lane, agent].head - 1
    while discount > _NEGLIGIBLE and count < newest:
        if count == known_count:
            return total + discount * known
        prefetch(header_address(rings, lane, agent, min(count + _ROWS_AHEAD, newest)))
        header = header_of(rings, lane, agent, count)
        if not header.is_step:  # Every life ends in such a row.
            break
        total += discount * header.reward
        discount *= gamma
        count += 1
    return total


@long_kernel
def sum_to_life_end(
    rings: RingArrays,
    drawable: DrawableArrays,
    cells: Picks,
    gamma: float,
    first_cell: int,
    out: Annotated[np.ndarray, ArrayOf(np.float32, 2)],
) -> None:
    """`out` has a row for each position of the agent axis.

    Cells are taken from the last, so that those of a sequence, or of `all()`, walk their life only once.
    """
    for position in range(len(out)):
        known_ring = -1
        known_count = -1
        known = 0.0
        for i in range(cells.shape[1] - 1, -1, -1):
            cell = cells[0 if drawable.joint else position, i]
            if cell.count < 0:
                out[position, first_cell + i] = 0
                continue
            agent = drawable.teams[0, position] if drawable.joint else cell.agent
            ring = agent * drawable.lanes + cell.lane
            known = _sum(rings, cell.lane, agent, cell.count, gamma, known_count if ring == known_ring else -1, known)
            known_ring = ring
            known_count = cell.count
            out[position, first_cell + i] = known
