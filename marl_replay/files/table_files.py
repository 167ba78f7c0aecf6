"""Reading one table of a checkpoint: a plain array, or LZ4 blocks and their sizes."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from marl_replay.files import npy
from marl_replay.files.manifest import NAME, damaged
from marl_replay.files.mapping import mapped_bytes
from marl_replay.files.targets import array_file
from marl_replay.rings import PIECE_NBYTES, Allocate, as_bytes, block_size_limits, bytes_in_block
from marl_replay.schema import Table

BYTE = np.dtype(np.uint8)
BLOCK_SIZE = np.dtype(np.uint32)


def block_array_names(table: Table) -> tuple[str, str]:
    """The arrays with a compressed table's blocks, and with their sizes."""
    return f"{table.name}.lz4", f"{table.name}.sizes"


class ArrayFile:
    """One array's file. In a `with` block it is read front to back, and at the end checked against its checksum."""

    def __init__(self, directory: Path, body: dict[str, Any], name: str, shape: tuple[int, ...], dtype: np.dtype):
        try:
            self._checksum = body["xxh3_64"][name]
        except (KeyError, TypeError):
            raise damaged(directory / NAME, f"does not list the array {name}") from None
        # The name is built, never read, so no manifest can point elsewhere.
        self.path = array_file(directory, body["generation"], name)
        self._shape = shape
        self._dtype = dtype
        self._digest = xxhash.xxh3_64()
        npy.check_size(self.path, shape, dtype)

    def __enter__(self) -> "ArrayFile":
        self._stream, self._dtype_in_file = npy.open_checked(self.path, self._shape, self._dtype)
        self.is_swapped = self._dtype_in_file != self._dtype.base
        return self

    def read_into(self, array: np.ndarray) -> None:
        view = as_bytes(array).data
        filled = 0
        while filled < len(view):
            if not (size := self._stream.readinto(view[filled:])):
                raise damaged(self.path, "is truncated")
            filled += size
        self._digest.update(view)
        if self.is_swapped:
            array[...] = array.view(self._dtype_in_file).copy()

    def mapped(self) -> np.ndarray:
        array = npy.data_of(mapped_bytes(self._stream), self._shape, self._dtype)
        return array.view(self._dtype_in_file).astype(array.dtype) if self.is_swapped else array

    def __exit__(self, failure: object, *_: object) -> None:
        with self._stream:
            while not failure and (piece := self._stream.read(PIECE_NBYTES)):
                self._digest.update(piece)
        if not failure and self._digest.hexdigest() != self._checksum:
            raise damaged(self.path, "is damaged: its checksum does not match")


class BlockFiles:
    """A compressed table's files, which are read as an `ArrayFile` is.

    Each block is unpacked, even if it is then kept as it is: a sampler must never meet one that cannot be.
    """

    def __init__(self, directory: Path, body: dict[str, Any], table: Table, rows: int) -> None:
        blocks_name, sizes_name = block_array_names(table)
        with ArrayFile(directory, body, sizes_name, (rows,), BLOCK_SIZE) as file:
            self._sizes = np.empty(rows, BLOCK_SIZE)
            file.read_into(self._sizes)
        # With this, the size of the blocks' file limits the memory that their values can ask for.
        shortest, longest = block_size_limits(table.dtype.itemsize)
        if rows and not shortest <= int(self._sizes.min()) <= int(self._sizes.max()) <= longest:
            raise damaged(file.path, f"is damaged: these are not the sizes of values of {table.dtype.itemsize} bytes")
        self._blocks = ArrayFile(directory, body, blocks_name, (int(self._sizes.sum(dtype=np.int64)),), BYTE)
        self._is_swapped = file.is_swapped
        self._dtype = table.dtype
        self._next_row = 0
        self.unpacked_nbytes = rows * table.dtype.itemsize

    def __enter__(self) -> "BlockFiles":
        self._blocks.__enter__()
        return self

    def read_into(self, array: np.ndarray) -> list[bytes] | None:
        """Returns the rows' blocks, unless those have the other byte order."""
        sizes = self._sizes[self._next_row : self._next_row + len(array)].tolist()
        packed = np.empty(sum(sizes), BYTE)
        self._blocks.read_into(packed)
        stream = io.BytesIO(packed.data)
        blocks = [stream.read(size) for size in sizes]
        target = as_bytes(array).data
        nbytes = self._dtype.itemsize
        for row, block in enumerate(blocks):
            value = bytes_in_block(block, nbytes)
            if value is None:
                raise damaged(self._blocks.path, f"is damaged: its row {self._next_row + row} cannot be unpacked")
            target[row * nbytes : (row + 1) * nbytes] = value
        self._next_row += len(array)
        if self._is_swapped:
            array.byteswap(inplace=True)
            return None
        return blocks

    def unpacked(self, allocate: Allocate) -> np.ndarray:
        """All rows, read-only."""
        array = allocate(self._sizes.shape, self._dtype)
        rows_at_once = max(PIECE_NBYTES // self._dtype.itemsize, 1)
        for start in range(0, len(array), rows_at_once):
            self.read_into(array[start : start + rows_at_once])
        array.flags.writeable = False
        return array

    def __exit__(self, failure: object, *_: object) -> None:
        self._blocks.__exit__(failure)
