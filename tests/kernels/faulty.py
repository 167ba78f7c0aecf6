"""Kernels that go as far as they are told. Run as a program, it prints which of some calls are stopped."""

import numpy as np

from marl_replay import kernels
from marl_replay.kernels import Bound, Bytes, Integers, Parts, address_of, kernel

pair_at = kernels.record_reader(np.dtype([("left", np.int32), ("right", np.int32)]), writes=False)


class Table(Bound):
    address: int


@kernel
def load(array: Bytes, offset: int) -> int:
    return kernels.load_i64(address_of(array) + offset)


@kernel
def store(table: Table, offset: int) -> None:
    kernels.store_u8(table.address + offset, 1)


@kernel
def copy(target: Bytes, source: Bytes, size: int) -> None:
    kernels.copy(address_of(target), address_of(source), size)


@kernel
def fill(block: Bytes, parts: Parts, size: int) -> None:
    kernels.memset(address_of(block), 1, size)


@kernel
def record(array: Bytes, offset: int) -> int:
    return pair_at(address_of(array) + offset).left


@kernel
def index(array: Integers, position: int) -> int:
    return array[position]


if __name__ == "__main__":
    memory = np.zeros(256, np.uint8)
    small, large, frozen = memory[:16], memory[64:], memory[16:32]
    frozen.flags.writeable = False
    calls = {
        "load within": (load, small, 8),
        "load past the end": (load, small, 9),
        "load before the start": (load, large, -1),
        "store within": (store, Table(small, address=small.ctypes.data), 15),
        "store past the end": (store, Table(small, address=small.ctypes.data), 16),
        "store without an owner": (store, Table(address=small.ctypes.data), 0),
        "store into read-only memory": (store, Table(frozen, address=frozen.ctypes.data), 0),
        "copy within": (copy, large, small, 16),
        "copy from too little": (copy, large, small, 40),
        "copy into too little": (copy, small, large, 17),
        "fill within": (fill, large, [large[:8], large[8:]], 8),
        "fill across two parts": (fill, large, [large[:8], large[8:]], 9),
        "record within": (record, small, 8),
        "record past the end": (record, small, 9),
        "index within": (index, small.view(np.int64), 1),
        "index past the end": (index, small.view(np.int64), 2),
        "index into another dtype": (index, small.view(np.float64), 0),
    }
    for name, (function, *arguments) in calls.items():
        try:
            function.run(*arguments)
            print(f"{name}: ran")
        except (IndexError, TypeError):
            print(f"{name}: stopped")
