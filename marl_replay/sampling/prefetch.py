"""Sampling ahead on a background thread."""

import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, Self

from marl_replay.batch import Batch


class Prefetcher:
    """An endless iterator of batches, of which at most `depth` are drawn ahead.

    An error in the thread is raised by `next`, after the batches before it, and ends the iterator. The thread
    stops on `close()`, at the end of a `with` block, or when the iterator is dropped.
    """

    def __init__(self, draw: Callable[[], Batch], depth: int) -> None:
        self._ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._orders: queue.SimpleQueue[bool] = queue.SimpleQueue()
        for _ in range(depth):
            self._orders.put(True)
        stopped = threading.Event()
        # The thread holds no reference to the iterator, so that dropping the iterator can stop it.
        arguments = (draw, self._orders, self._ready, stopped)
        thread = threading.Thread(target=_work, args=arguments, name="marl-replay-prefetch", daemon=True)
        self._finalizer = weakref.finalize(self, _stop, self._orders, stopped)
        self._thread = thread
        thread.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        item = self._ready.get() if self._finalizer.alive else None
        if isinstance(item, Batch):
            self._orders.put(True)
            return item
        self.close()
        raise item or StopIteration

    def close(self) -> None:
        self._finalizer()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _work(draw: Callable[[], Batch], orders: Any, ready: Any, stopped: threading.Event) -> None:
    try:
        while orders.get() and not stopped.is_set():
            ready.put(draw())
    except BaseException as error:
        ready.put(error)
    ready.put(None)


def _stop(orders: Any, stopped: threading.Event) -> None:
    stopped.set()
    orders.put(False)
