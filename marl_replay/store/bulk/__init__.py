"""Storing many episodes at once. Each kind of data becomes a table of lives and a `Source` of their values."""

from marl_replay.store.bulk.arrays import Arrays, read_arrays
from marl_replay.store.bulk.extending import extend

__all__ = ["Arrays", "extend", "read_arrays"]
