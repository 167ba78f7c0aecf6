"""Kernels that fill pending writes straight from a caller's dicts and arrays, by a table of leaves.

What they decline goes to the general checks of `store/`, which also word the refusals.
"""

from marl_replay.rings.fast_path.batches import BatchPath, batch_path, stage_arrays
from marl_replay.rings.fast_path.dicts import DictPath, dict_path, stage_dicts
from marl_replay.rings.fast_path.finder import ArrayFinder
from marl_replay.rings.fast_path.turns import Earnings, stage_turn
from marl_replay.rings.fast_path.vectors import VectorPath, stage_restarts, stage_vector_step, vector_path

__all__ = [
    "ArrayFinder",
    "BatchPath",
    "DictPath",
    "Earnings",
    "VectorPath",
    "batch_path",
    "dict_path",
    "stage_arrays",
    "stage_dicts",
    "stage_restarts",
    "stage_turn",
    "stage_vector_step",
    "vector_path",
]
