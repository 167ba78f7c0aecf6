"""The interface of a kind of column."""

import abc

import numpy as np


class ColumnStorage(abc.ABC):
    """Keeps the values of one large observation array in a way of its own. The rows hold only keys.

    `Store(..., storage=Kind)` makes one `Kind(shape, dtype)` for each observation array of more than 512 bytes, in
    each group of agents. Its methods are called one at a time. It must survive `pickle` and `copy.deepcopy`,
    whose copies a later `put` must not change. A draw or a save beside a writer may make such a copy.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape = shape
        self.dtype = dtype

    @abc.abstractmethod
    def put(self, key: int, value: np.ndarray) -> None:
        """Keep a copy of `value`, a C-contiguous array of this shape and dtype, in place of the key's last one.

        Keys are used again as the rings wrap, so there is about one for each row.
        """

    @abc.abstractmethod
    def take(self, keys: np.ndarray, out: np.ndarray) -> None:
        """Fill the C-contiguous `out`, `[n, *shape]`, with the values of `keys`, `[n]`. Each key has been put."""

    @property
    @abc.abstractmethod
    def nbytes(self) -> int:
        """The memory that the values take now."""
