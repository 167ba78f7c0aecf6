"""Finishing what a killed writer has left of its call. See docs/protocol.md."""

import numpy as np

from marl_replay.kernels import NO, Strided, fence, kernel
from marl_replay.rings.commit import advance_sequences, apply
from marl_replay.rings.owners import KEPT, replace_owner
from marl_replay.rings.pending import PendingArrays, PendingWrites
from marl_replay.rings.rewritten_row import move_step_values
from marl_replay.rings.rows import RingArrays
from marl_replay.rings.view import RingView


def lanes_of(view: RingView, owner: int) -> tuple[np.ndarray, np.ndarray, bool]:
    """An owner's lanes, those of them in which a change is under way, and whether their writes must be done again."""
    states = view.arrays.lanes[: view.schema.lanes]
    lanes = np.flatnonzero(states["owner"] | KEPT == owner | KEPT)
    unfinished = lanes[states["sequence"][lanes] % 2 == 1]
    return lanes, unfinished, len(unfinished) > 0 and states["writes"][unfinished[0]] == len(unfinished)


def staged_writes(view: RingView, lanes: np.ndarray) -> PendingWrites:
    pending = PendingWrites(view.schema)
    staged = view.arrays.stage[view.arrays.lanes["slot"][lanes]]
    pending.writes[: len(lanes)].view(np.uint8)[:] = staged.ravel()
    return pending


def repair(view: RingView, owner: int) -> None:
    """Free the lanes of a dead owner. One repair runs at a time. If it is cut short, the next does it all again."""
    arrays = view.arrays
    lanes, unfinished, must_redo = lanes_of(view, owner)
    if must_redo:
        _redo.run(arrays, staged_writes(view, unfinished).arrays, unfinished)
        view.recount(unfinished)
    if len(unfinished):
        _finish.run(arrays, unfinished)
    for lane in lanes.tolist():
        replace_owner.run(arrays, lane, int(arrays.lanes["owner"][lane]), 0)


@kernel
def _redo(rings: RingArrays, pending: PendingArrays, lanes: Strided) -> None:
    for lane in lanes:  # The cursors go back for a moment, which no reader may rely on.
        state = rings.lanes[lane]
        state.blocks = True
        fence()
        state.sequence += 2
        fence()
        state.rewrites += 1
        fence()
        for agent in range(rings.cursors.shape[1]):
            rings.cursors[lane, agent] = rings.journal[lane, agent]
    for write in range(len(lanes)):
        apply(rings, pending, write)


@kernel
def _finish(rings: RingArrays, lanes: Strided) -> None:
    for lane in lanes:
        state = rings.lanes[lane]
        if state.rewritten:
            move_step_values(rings, state.rewritten - 1, NO)
            fence()
            state.rewritten = 0
    advance_sequences(rings, lanes)
