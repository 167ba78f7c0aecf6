"""The kind of column behind `device=`: a tensor for each leaf, whose rows lie as those of the rings do.

The host names a value by its *row number* in that tensor. docs/protocol.md says why no row is ever torn.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from marl_replay.batch import Device, StreamOrder, lacks_float64
from marl_replay.common import limit_exceeded_by, size_in_words
from marl_replay.rings.pending import field_name
from marl_replay.schema import LABELS, Column, Schema, torch_dtype

BLANK_ROW = 0
"""Always zeros. It stands in for every row that is not there."""
SPARE_ROW = 1
"""It takes the values of a call that are not to be stored, so that they need not be picked out first."""
_FIRST_ROW = 2


class Put(NamedTuple):
    """Write `values`, `[*rows.shape, *shape]`, or zeros for None. Once sent, both are its own tensors there."""

    column: Column
    rows: Any
    values: Any


class DeviceColumns:
    """All columns of a store that are on its device.

    A thread has a *turn* while it holds `lock`, once it has called `catch_up`. Work that it then queues on the tensors
    finds the values of all commits so far, and of no later one.

    Args:
        commits: the store's count of changes, `[1]`.
    """

    def __init__(self, schema: Schema, lock: Any, commits: memoryview) -> None:
        import torch

        self.device = Device(schema.device)
        self._schema = schema
        self.lock = lock
        self._commits = commits
        self._owed: tuple[int, list[Put]] | None = None
        """The count of changes before a commit, and the puts that are due once it has happened."""
        self._tensors = {}
        _check_dtypes(schema, self.device)
        problem = (
            f"A store of {size_in_words(schema.device_nbytes)} does not fit on {schema.device}. Lower the capacity."
        )
        if self.device.on_host and limit_exceeded_by(schema.device_nbytes) is not None:
            raise MemoryError(problem)
        with self.device.naming_lack_of_memory(lambda: problem), torch.inference_mode(False):
            for column in schema.device_columns:
                shape = (_FIRST_ROW + len(column.table.agents) * schema.capacity, *column.leaf.shape)
                dtype = torch_dtype(_movable(column.leaf.dtype))
                self._tensors[field_name(column)] = torch.zeros(shape, dtype=dtype, device=schema.device)
        self._order = StreamOrder(self.device.device, self._tensors.values())

    def first_row(self, member: Any) -> Any:
        """The row number of a member's first row, or of each one's."""
        return _FIRST_ROW + member * self._schema.capacity

    def catch_up(self) -> None:
        self._order.join()
        self._put_what_is_owed()

    # Reading

    def take(self, column: Column, rows: Any) -> Any:
        """Copies of the values with these row numbers, a tensor on the device. It needs a turn."""
        values = self._tensors[field_name(column)].index_select(0, rows.view(-1))
        return _in_own_dtype(values.view(rows.shape + column.leaf.shape), column)

    def view(self, column: Column) -> Any:
        """`[members, capacity, *shape]`."""
        with self.lock:
            self.catch_up()
            rows = self._tensors[field_name(column)][_FIRST_ROW:]
        return _in_own_dtype(rows.unflatten(0, (len(column.table.agents), self._schema.capacity)), column)

    # Writing

    def fill(self, column: Column, rows: np.ndarray, values: np.ndarray) -> None:
        """For a store that no other thread has yet."""
        with self.preparing(len(rows)):
            self._put(Put(column, *self.device.send([rows, values])))

    def preparing(self, lanes: int) -> contextlib.AbstractContextManager[None]:
        """Around the work that prepares a write to so many lanes."""
        nbytes = lanes * self._schema.device_nbytes // self._schema.capacity
        return self.device.naming_lack_of_memory(
            lambda: f"{self._schema.device} has no room for a write of {size_in_words(nbytes)}. Nothing was stored."
        )

    def commit(self, lanes: int, list_puts: Callable[[], list[Put]], change_rows: Callable[[], int]) -> int:
        """In one turn: send the puts, call the kernel `change_rows`, and queue them if it has changed anything.

        Returns the kernel's result. If an interrupt comes after the kernel, the next turn queues the puts.
        """
        with self.lock:
            self.catch_up()
            with self.preparing(lanes):
                self._owed = self._commits[0], self._sent(list_puts())
            try:
                return change_rows()
            finally:
                self._put_what_is_owed()
                self._owed = None

    def _sent(self, puts: list[Put]) -> list[Put]:
        """The same puts, after one transfer of those of their rows and values that are arrays.

        A tensor is copied: after an interrupt, its owner may change it before it is put.
        """
        arrays = {id(part): part for put in puts for part in (put.rows, put.values) if type(part) is np.ndarray}
        sent = dict(zip(arrays, self.device.send(list(arrays.values())), strict=True))

        def own(values: Any) -> Any:
            if id(values) in sent:
                return sent[id(values)]
            return None if values is None else values.clone()

        return [Put(column, own(rows), own(values)) for column, rows, values in puts]

    def _put_what_is_owed(self) -> None:
        """It can be run again if it is cut short."""
        owed = self._owed
        if owed is None or owed[0] == self._commits[0]:
            return
        puts = owed[1]

        def problem() -> str:
            size = size_in_words(sum(put.values.nbytes for put in puts if put.values is not None))
            return f"{self._schema.device} has no room to finish a write of {size}. The next call finishes it."

        with self.device.naming_lack_of_memory(problem):
            for put in puts:
                self._put(put)
        self._owed = None

    def _put(self, put: Put) -> None:
        tensor = self._tensors[field_name(put.column)]
        if put.values is None:
            tensor.index_fill_(0, put.rows.view(-1), 0)
        else:
            tensor.index_put_((put.rows,), put.values.view(tensor.dtype))


def _check_dtypes(schema: Schema, device: Device) -> None:
    if lacks_float64(device.device):
        raise ValueError(f"A store needs a device with float64, unlike {schema.device}. Give that to the sampler.")
    for column in schema.device_columns:
        if column.leaf.dtype.itemsize > np.dtype(np.float64).itemsize:
            name = f"{LABELS[column.kind]} of {schema.agents[column.table.agents[0]]!r}{column.leaf.where}"
            raise ValueError(f"The {name} is {column.leaf.dtype}, which torch does not have.")


def _movable(dtype: np.dtype) -> np.dtype:
    """Torch cannot index unsigned integers of more than a byte, so those are kept as signed ones."""
    return np.dtype(f"i{dtype.itemsize}") if dtype.kind == "u" and dtype.itemsize > 1 else dtype


def _in_own_dtype(tensor: Any, column: Column) -> Any:
    return tensor.view(torch_dtype(column.leaf.dtype)) if column.leaf.dtype.kind == "u" else tensor
