"""The kind of column behind `compress=True`.

A *block* is one value in LZ4's block format, behind its size in four bytes. Checkpoints hold the same blocks.
"""

import copy
from typing import Self

import lz4.block
import numpy as np

from marl_replay.rings.storage import ColumnStorage

_BYTES_PER_ENTRY = 120  # What Python spends on a bytes object, its key and its place in the dict.
_MOST_DECODED = 64  # Repeats are neighbours, so a long read need not remember more.
_SIZE_NBYTES = 4
_BEST_RATIO = 255
_MOST_OVERHEAD_NBYTES = 16


def block_of(value: np.ndarray) -> bytes:
    return lz4.block.compress(value.data, mode="high_compression", compression=2)


def block_size_limits(nbytes: int) -> tuple[int, int]:
    """No block of a value of so many bytes is shorter than the first, or longer than the second."""
    return _SIZE_NBYTES + nbytes // _BEST_RATIO, _SIZE_NBYTES + nbytes + nbytes // _BEST_RATIO + _MOST_OVERHEAD_NBYTES


def bytes_in_block(block: bytes, nbytes: int) -> bytes | None:
    """For a block from a file. None unless it is whole, and holds exactly so many bytes."""
    if int.from_bytes(block[:_SIZE_NBYTES], "little") != nbytes:
        return None
    try:
        return lz4.block.decompress(block)
    except lz4.block.LZ4BlockError:
        return None


class LZ4Storage(ColumnStorage):
    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        super().__init__(shape, dtype)
        self._compressed: dict[int, bytes] = {}

    def put(self, key: int, value: np.ndarray) -> None:
        self._compressed[key] = block_of(value)

    def put_block(self, key: int, block: bytes) -> None:
        self._compressed[key] = block

    def take_blocks(self, keys: np.ndarray) -> list[bytes]:
        return [self._compressed[key] for key in keys.tolist()]

    def take(self, keys: np.ndarray, out: np.ndarray) -> None:
        target = out.reshape(-1).view(np.uint8).data
        size = out[0].nbytes
        decoded: dict[int, bytes] = {}
        for start, key in zip(range(0, len(target), size), keys.tolist(), strict=True):
            if key not in decoded:
                if len(decoded) > _MOST_DECODED:
                    decoded.clear()
                decoded[key] = lz4.block.decompress(self._compressed[key])
            target[start : start + size] = decoded[key]

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._compressed.values())) + _BYTES_PER_ENTRY * len(self._compressed)

    def __deepcopy__(self, _: object) -> Self:
        """Bytes never change, so the copy can share them."""
        twin = copy.copy(self)
        vars(twin)["_compressed"] = dict(self._compressed)
        return twin
