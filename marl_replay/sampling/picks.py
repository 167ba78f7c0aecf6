"""Picks, which the stages of sampling hand to each other.

Picks come as `[pools, n]`. A *pool* is what one draw chooses from: an agent, a list of them, or a team.
"""

from typing import Annotated, TypeAlias

import numpy as np

from marl_replay.kernels import ArrayOf

PICK = np.dtype(
    [
        ("agent", np.int64),  # A team's picks name its first agent.
        ("lane", np.int64),
        ("count", np.int64),  # The row's, or -1 for no row.
        ("limit", np.int64),  # The most steps that its window may take.
    ],
    align=True,
)
Picks: TypeAlias = Annotated[np.ndarray, ArrayOf(PICK, 2)]
