"""The signals that stop a run: Ctrl-C, and the one that a job scheduler sends."""

import contextlib
import signal
from collections.abc import Iterator
from typing import Any

_STOPPING = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def handled_by(handler: Any) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in _STOPPING}
    try:
        yield
    finally:
        for number, own in previous.items():
            signal.signal(number, own)


@contextlib.contextmanager
def noting_signals() -> Iterator[list[int]]:
    """The first signal is only noted, so that it is acted on between two steps. A second one ends the program."""
    noted: list[int] = []

    def note(number: int, frame: object) -> None:
        if noted:
            raise SystemExit(128 + number)
        noted.append(number)

    with handled_by(note):
        yield noted
