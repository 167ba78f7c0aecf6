"""Looking at a store that another program may be writing, or saving again and again."""

import time
from collections.abc import Iterator
from pathlib import Path

from marl_replay.files import LIVE, saved_generation, saved_kind
from marl_replay.rings import Reader
from marl_replay.store import Store


def opened(directory: Path) -> Store:
    """It changes no file."""
    return Store.open(directory, readonly=True) if saved_kind(directory) == LIVE else Store.load(directory, mmap=True)


def versions(directory: Path, interval: float) -> Iterator[Store]:
    """The store now, and again after each `interval` of seconds in which it has changed. It never ends."""
    while True:
        generation = saved_generation(directory)
        store = opened(directory)
        reader = Reader(store.rings)
        shown = -1
        while generation == saved_generation(directory):
            reader.refresh()
            if reader.version[0] != shown:
                shown = reader.version[0]
                yield store
            time.sleep(interval)
