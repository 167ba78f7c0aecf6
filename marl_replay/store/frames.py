"""Compressed observations. The row holds a handle, which kernels move like any small field; 0 is no frame."""

import copy

import lz4.block
import numpy as np

_BYTES_PER_ENTRY = 120  # What Python spends on a bytes object, its key and its place in the dict.


class Frames:
    """The LZ4-compressed values of one table."""

    def __init__(self, dtype: np.dtype, lanes: int, block: int) -> None:
        self.dtype = dtype
        self._lanes = lanes
        # One place more than the ring has, so that a frame can be put in before its row is committed.
        self._places = block + 1
        self._blobs: dict[int, bytes] = {}

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._blobs.values())) + _BYTES_PER_ENTRY * len(self._blobs)

    def copy(self) -> "Frames":
        twin = copy.copy(self)
        twin._blobs = dict(self._blobs)
        return twin

    def put(self, member: int, lane: int, count: int, frame: np.ndarray) -> int:
        handle = 1 + (member * self._lanes + lane) * self._places + count % self._places
        self._blobs[handle] = lz4.block.compress(frame.data, mode="high_compression", compression=2)
        return handle

    def expand(self, handles: np.ndarray, out: np.ndarray) -> None:
        """Fill the contiguous `out` with the frames of `handles`, decoding each distinct one once."""
        if not out.size:
            return
        size, target = self.dtype.itemsize, out.reshape(-1).view(np.uint8).data
        decoded = {0: bytes(size)}
        for start, handle in zip(range(0, len(target), size), handles.ravel().tolist(), strict=True):
            if handle not in decoded:
                if len(decoded) > 64:  # Repeats are neighbours; this bounds the memory of a long read.
                    decoded = {0: decoded[0]}
                decoded[handle] = lz4.block.decompress(self._blobs[handle])
            target[start : start + size] = decoded[handle]

    def read(self, handles: np.ndarray) -> np.ndarray:
        out = np.empty(handles.shape, self.dtype)
        self.expand(handles, out)
        return out
