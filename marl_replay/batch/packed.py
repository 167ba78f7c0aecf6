"""A field that is laid out only when it is read."""

import operator

import numpy as np

from marl_replay.batch.device import Device
from marl_replay.batch.recycling import recycled_empty
from marl_replay.schema import Tree, leaves_of, map_tree


class Packed:
    """The value `frames[rows]`. Fields that repeat each other's frames, or are mostly padding, take less this way.

    Attributes:
        frames: NumPy arrays `[n, ...]`. The first frame is the field's padding. They are shared, and never changed.
        rows: integers with the field's leading axes.
        value: None until it is first read. From then on it is the field, and the user may have changed it.
    """

    def __init__(self, frames: Tree, rows: np.ndarray, device: Device | None) -> None:
        self.frames = frames
        self.rows = rows
        self.device = device
        self.value: Tree = None
        self._first_leaves: list[object] = []

    def read(self) -> Tree:
        if self.value is None:
            value = map_tree(self._lay_out, self.frames)
            self._first_leaves = leaves_of(value)
            self.value = value
        return self.value

    def _lay_out(self, frames: np.ndarray) -> Tree:
        array = recycled_empty(self.rows.shape + frames.shape[1:], frames.dtype)
        frames.take(self.rows, axis=0, out=array, mode="clip")  # The default mode would copy twice.
        return array if self.device is None else self.device.move(array)

    def identity(self) -> Tree:
        """What tells this value from an assigned one: itself, unless a dict of it has got other leaves."""
        leaves = [] if self.value is None else leaves_of(self.value)
        is_same = len(leaves) == len(self._first_leaves) and all(map(operator.is_, leaves, self._first_leaves))
        return self if is_same else self.value


def is_unread(value: object) -> bool:
    return type(value) is Packed and value.value is None


def unpacked(value: Tree) -> Tree:
    return value.read() if type(value) is Packed else value
