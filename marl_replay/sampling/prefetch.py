"""Sampling ahead on a background thread."""

import os
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, Self

from marl_replay.batch import Batch, Device, Handover
from marl_replay.common import whole_number


class Prefetcher:
    """What `prefetch` returns: an endless iterator of batches, of which at most `depth` are drawn ahead.

    An error in the thread is raised by `next`, after the batches before it, and ends the iterator. The thread
    stops on `close()`, at the end of a `with` block, or when the iterator is dropped.

    Examples:
        >>> batches = mr.AgentSampler(store, "a").prefetch(32)
        >>> next(batches).size
        32
        >>> batches.close()
        >>> list(batches)
        []
    """

    def __init__(
        self, draw: Callable[[], Batch], depth: int, device: Device | None, blocks_draw: Callable[[], bool]
    ) -> None:
        """`blocks_draw` tells whether the calling thread holds a lock that `draw` needs, as a signal handler may."""
        self._ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._orders: queue.SimpleQueue[bool] = queue.SimpleQueue()
        for _ in range(whole_number("depth", depth, 1)):
            self._orders.put(True)
        self._handover = Handover(device)
        self._blocks_draw = blocks_draw
        self._process = os.getpid()
        stopped = threading.Event()
        # The thread holds no reference to the iterator, so that dropping the iterator can stop it.
        arguments = (draw, self._handover, self._orders, self._ready, stopped)
        thread = threading.Thread(target=_work, args=arguments, name="marl-replay-prefetch", daemon=True)
        self._finalizer = weakref.finalize(self, _stop, self._orders, stopped)
        self._thread = thread
        thread.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if self._process != os.getpid():
            raise RuntimeError("A forked process has no thread behind its parent's prefetch. Call prefetch there.")
        if self._blocks_draw() and self._ready.empty():
            raise RuntimeError("A signal handler or a callback cannot wait for a batch in the middle of another call.")
        item = self._ready.get() if self._finalizer.alive else None
        if isinstance(item, tuple):
            self._orders.put(True)
            self._handover.receive(*item)
            return item[0]
        self.close()
        raise item or StopIteration

    def close(self) -> None:
        """Stop the thread, and end the iterator. Batches that were drawn ahead are dropped."""
        self._finalizer()
        if not self._blocks_draw():
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _work(draw: Callable[[], Batch], handover: Handover, orders: Any, ready: Any, stopped: threading.Event) -> None:
    try:
        handover.start_thread()
        while orders.get() and not stopped.is_set():
            batch = draw()
            ready.put((batch, handover.send(batch)))
    except BaseException as error:
        ready.put(error)
    ready.put(None)


def _stop(orders: Any, stopped: threading.Event) -> None:
    stopped.set()
    orders.put(False)
