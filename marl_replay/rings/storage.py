"""The interface of a kind of column."""

import abc

import numpy as np


class ColumnStorage(abc.ABC):
    """Keeps the values of one large observation array in a way of its own. The rows hold only keys.

    `Store(..., storage=Kind)` makes one `Kind(shape, dtype)` for each observation array of more than 512 bytes, in
    each group of agents. Its methods are called one at a time. It must survive `pickle` and `copy.deepcopy`,
    whose copies a later `put` must not change. A draw or a save beside a writer may make such a copy.

    See docs/saving.md#a-kind-of-column.

    Attributes:
        shape (tuple[int, ...]): of one value.
        dtype (np.dtype): of the values.

    Examples:
        >>> class InDict(mr.ColumnStorage):
        ...     def __init__(self, shape, dtype):
        ...         super().__init__(shape, dtype)
        ...         self.values = {}
        ...     def put(self, key, value):
        ...         self.values[key] = value.copy()
        ...     def take(self, keys, out):
        ...         for i, key in enumerate(keys):
        ...             out[i] = self.values[key]
        ...     @property
        ...     def nbytes(self):
        ...         return sum(value.nbytes for value in self.values.values())
        >>> store = mr.Store({"a": spaces.Box(0, 1, (200,))}, {"a": spaces.Discrete(2)}, 100, storage=InDict)
        >>> store.begin({"a": np.ones(200)})
        >>> float(mr.AgentSampler(store).latest().obs.sum())
        200.0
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
