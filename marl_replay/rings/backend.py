"""Where a store's arrays live."""

import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_replay.common import limit_exceeded_by, size_in_words
from marl_replay.rings.pages import zeros
from marl_replay.schema import Agent, Schema


class Backend:
    """Keeps a store's arrays in this process's memory. Subclasses keep them where other processes see them too.

    Attributes:
        is_shared: whether other processes may see the arrays, so that each commit needs a journal.
        durable: whether the arrays outlive all processes.
        refusal: why the store cannot be written, if it cannot.
    """

    is_shared = False
    durable = False
    refusal: str | None = None

    def __init__(self, *, warns_of_size: bool = True) -> None:
        self._warns_of_size = warns_of_size

    def array(self, name: str, shape: tuple[int, ...], dtype: np.dtype, is_new: bool, streams: int = 1) -> np.ndarray:
        """The store's array of this name. A new one is all zeros, and will be filled from `streams` places."""
        return zeros(shape, dtype, streams)

    def check_size(self, nbytes: int) -> None:
        """Called once the arrays are reserved, with their size when full."""
        if self._warns_of_size and (limit := limit_exceeded_by(nbytes)) is not None:
            warnings.warn(
                f"When full, this store takes {size_in_words(nbytes)}, but the machine or its container has "
                f"{size_in_words(limit)} of memory. Lower the capacity, or pass path= or compress=True.",
                stacklevel=4,
            )

    def too_large(self, nbytes: int, error: Exception) -> Exception:
        """The error for arrays that could not be reserved."""
        return MemoryError(f"A store of {size_in_words(nbytes)} cannot be reserved ({error}). Lower the capacity.")

    def publish(self, schema: Schema) -> None:
        """Called when new arrays have been made for all of a schema."""

    def published_masks(self) -> Mapping[Agent, spaces.Space]:
        """Of a shared store: the `info_masks` of the schema that any process has published last."""
        raise NotImplementedError

    def join_writers(self) -> None:
        """Called before a thread's first change to the arrays. It may set `refusal`."""

    def without_writers(self) -> AbstractContextManager[bool]:
        """Of a store that this process may not write: whether nobody else does, or can begin to during the block."""
        return nullcontext(enter_result=True)

    def check_readable(self) -> None:
        """Of a shared store: raise if this process can no longer follow it."""

    def for_other_process(self, rings: Any) -> tuple[Any, ...]:
        """Of a shared store: a function and its arguments, which give another process the same `Rings`."""
        raise NotImplementedError

    def forked(self) -> None:
        """Called in a new child process."""

    def flush(self) -> None:
        """Wait until any files are on the disk."""

    def close(self) -> None:
        """Let go of any files."""
