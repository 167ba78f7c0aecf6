"""What one thread needs to write to a store."""

import threading

from marl_replay.common import cached_property, held_here
from marl_replay.rings.fast_path import BatchPath, DictPath, batch_path, dict_path
from marl_replay.rings.pending import PendingWrites
from marl_replay.rings.rows import RingArrays


class ThreadWriter:
    """Each thread fills pending writes of its own, so it waits for no other meanwhile.

    Attributes:
        arrays: the store's, for the schema of `pending`.
        staged: `pending`, as kernels take it.
        needs_only_kernel: whether a commit to this store needs nothing from Python.
        in_use: hold it from filling `pending` until the commit. Only a signal handler or a callback can find it held.
    """

    def __init__(self, arrays: RingArrays, pending: PendingWrites, needs_only_kernel: bool) -> None:
        self.arrays = arrays
        self.pending = pending
        self.staged = pending.arrays
        self.needs_only_kernel = needs_only_kernel
        self.in_use = threading.RLock()
        self.is_in_use = held_here(self.in_use)

    @cached_property
    def dict_path(self) -> DictPath:
        return dict_path(self.pending, self.arrays.cursors)

    @cached_property
    def batch_path(self) -> BatchPath:
        return batch_path(self.pending, self.arrays.cursors)
