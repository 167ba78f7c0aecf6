"""A store in shared memory: one file without a name, which goes with the last process that has it open or mapped.

The file begins with the offset of its *contents*, which say what masks the store has and where each array is.
"""

import math
import mmap
import os
import pickle
import struct
import sys
import tempfile
import weakref
from collections.abc import Mapping
from multiprocessing import reduction
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from gymnasium import spaces

from marl_replay.common import limit_exceeded_by, size_in_words
from marl_replay.files.mapping import collapse_to_huge_pages, mapped_part, require_room, reserve
from marl_replay.rings import Backend, Rings, zeros
from marl_replay.schema import Agent, Schema

FOLDER = Path("/dev/shm") if sys.platform == "linux" else Path(tempfile.gettempdir())

_HUGE_PAGE = 2 << 20
_WORD = struct.Struct("q")


class _Contents(NamedTuple):
    masks: dict[Agent, spaces.Space]
    places: dict[str, tuple[int, int]]
    """The offset and the size of each array."""


class SharedMemory(Backend):
    is_shared = True

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(warns_of_size=False)
        self._stream = stream
        self._new_places: dict[str, tuple[int, int]] = {}
        weakref.finalize(self, stream.close).atexit = False

    @classmethod
    def for_schema(cls, schema: Schema) -> "SharedMemory":
        if sys.platform == "win32":
            raise ValueError("shared=True needs Linux or macOS.")
        if schema.compress:
            raise ValueError("compress=True and storage= keep values in one process, so they cannot be shared=True.")
        try:
            memory = cls(tempfile.TemporaryFile(dir=FOLDER, buffering=0))  # noqa: SIM115
            require_room(FOLDER, schema.nbytes)
            os.pwrite(memory._stream.fileno(), _WORD.pack(0), 0)
        except OSError as error:
            raise _no_room(schema.nbytes, error) from None
        if (limit := limit_exceeded_by(schema.nbytes)) is not None:
            raise MemoryError(
                f"A shared store takes all its {size_in_words(schema.nbytes)} at once, but the machine or its "
                f"container has {size_in_words(limit)} of memory. Lower the capacity, or pass path= instead."
            )
        return memory

    def too_large(self, nbytes: int, error: Exception) -> Exception:
        return _no_room(nbytes, error)

    def array(self, name: str, shape: tuple[int, ...], dtype: np.dtype, is_new: bool, streams: int = 1) -> np.ndarray:
        nbytes = math.prod(shape) * dtype.itemsize
        if not nbytes:
            return zeros(shape, dtype)
        offset, size = self._contents().places.get(name, (0, 0))
        if is_new and size != nbytes:  # Otherwise it is left from a first write that was refused, and still zeros.
            alignment = _HUGE_PAGE if nbytes >= _HUGE_PAGE else mmap.ALLOCATIONGRANULARITY
            offset = -(-self._end() // alignment) * alignment
            reserve(self._stream, nbytes, offset)
            self._new_places[name] = offset, nbytes
        pages = mapped_part(self._stream, offset, nbytes)
        collapse_to_huge_pages(pages)
        return np.ndarray(shape, dtype, pages)

    def _end(self) -> int:
        return os.fstat(self._stream.fileno()).st_size

    def _contents(self) -> _Contents:
        descriptor = self._stream.fileno()
        (offset,) = _WORD.unpack(os.pread(descriptor, _WORD.size, 0))
        if not offset:
            return _Contents({}, {})
        (size,) = _WORD.unpack(os.pread(descriptor, _WORD.size, offset))
        return pickle.loads(os.pread(descriptor, size, offset + _WORD.size))

    def publish(self, schema: Schema) -> None:
        contents = pickle.dumps(_Contents(schema.info_masks, self._contents().places | self._new_places))
        offset = self._end()
        reserve(self._stream, _WORD.size + len(contents), offset)
        os.pwrite(self._stream.fileno(), _WORD.pack(len(contents)) + contents, offset)
        os.pwrite(self._stream.fileno(), _WORD.pack(offset), 0)
        self._new_places = {}

    def published_masks(self) -> Mapping[Agent, spaces.Space]:
        return self._contents().masks

    def for_other_process(self, rings: Rings) -> tuple[Any, ...]:
        return _arrive, (reduction.DupFd(self._stream.fileno()), rings.schema, rings.identity)


def _arrive(descriptor: Any, schema: Schema, identity: str) -> Rings:
    stream = open(descriptor.detach(), "r+b", buffering=0)  # noqa: SIM115
    os.set_inheritable(stream.fileno(), False)
    return Rings(schema, SharedMemory(stream), identity=identity)


def _no_room(nbytes: int, error: Exception) -> MemoryError:
    return MemoryError(
        f"{FOLDER} has no room for a shared store of {size_in_words(nbytes)} ({error}). Lower the capacity, pass "
        "path= instead, or enlarge it: in Docker, with --shm-size."
    )
