"""A forked child that a test can kill."""

import contextlib
import mmap
import os
import signal
import time
import traceback
import warnings

import numpy as np


class Child:
    def __init__(self):
        self._shared, self.pid, self._status = np.ndarray((), np.int64, mmap.mmap(-1, 8)), None, None

    @property
    def reported(self):
        return int(self._shared)

    def wait_for_report(self):
        deadline = time.monotonic() + 120
        while not self.reported:
            assert time.monotonic() < deadline
            time.sleep(0.001)

    def wait(self):
        if self._status is None:
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self._status


@contextlib.contextmanager
def forked(work):
    """Runs `work(report)` in a child, which is killed at the end of the block. `report(n)` sets `reported`."""
    child = Child()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child.pid = os.fork()
    if not child.pid:
        try:
            work(child._shared.fill)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    try:
        yield child
    finally:
        if child._status is None:
            os.kill(child.pid, signal.SIGKILL)
            child.wait()
