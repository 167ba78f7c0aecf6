"""What one thread needs to write to a store."""

import threading
from typing import Any

from marl_replay.common import held_here
from marl_replay.rings.fast_path import DECLINED, fast_path_for, stage_arrays, stage_dicts
from marl_replay.rings.pending import PendingWrites
from marl_replay.rings.rows import RingArrays


class ThreadWriter:
    """Each thread fills pending writes of its own, so it waits for no other meanwhile.

    Attributes:
        arrays: the store's, for the schema of `pending`.
        staged: `pending`, as kernels take it.
        needs_only_kernel: whether a commit to this store needs nothing from Python.
        in_use: hold it from filling `pending` until the commit. Only a signal handler or a callback can find it held.
        fast_path: None if this schema has none.
    """

    def __init__(self, arrays: RingArrays, pending: PendingWrites, needs_only_kernel: bool) -> None:
        self.arrays = arrays
        self.pending = pending
        self.staged = pending.arrays
        self.needs_only_kernel = needs_only_kernel
        self.fast_path = fast_path_for(pending)
        self.in_use = threading.RLock()
        self.is_in_use = held_here(self.in_use)

    def stage_plain_dicts(
        self, lane: int, actions: Any, observations: Any, rewards: Any, terminations: Any, truncations: Any
    ) -> bool:
        """Fill the first pending write from the five dicts of a step, if the fast path takes them."""
        if self.fast_path is None:
            return False
        return (
            stage_dicts.run(self.fast_path, lane, actions, observations, rewards, terminations, truncations) != DECLINED
        )

    def stage_plain_arrays(
        self, actions: Any, observations: Any, rewards: Any, terminations: Any, truncations: Any
    ) -> bool:
        """Fill all pending writes from the arrays of a step of all lanes, if the fast path takes them."""
        if self.fast_path is None:
            return False
        return stage_arrays.run(self.fast_path, actions, observations, rewards, terminations, truncations)
