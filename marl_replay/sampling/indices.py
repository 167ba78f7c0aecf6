"""Indices as users give them."""

import numbers
from typing import Any

import numpy as np

from marl_replay.schema import to_numpy

_INT64 = np.dtype(np.int64)


def as_index(index: Any, label: str = "index") -> np.ndarray:
    """Any integers as C-contiguous int64. One that int64 cannot hold becomes negative, and so names no step."""
    if type(index) is np.ndarray and index.dtype == _INT64 and index.flags.c_contiguous:
        return index
    try:
        array = to_numpy(index)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{label} must be an array of integers ({error}).") from None
    if array.dtype.kind in "iu" or not array.size:
        return array.astype(np.int64, order="C")
    # NumPy makes floats or objects of Python's integers if they do not fit one integer dtype.
    items = np.array(index if isinstance(index, list | tuple) else array, object)
    if not all(isinstance(item, numbers.Integral) and not isinstance(item, bool) for item in items.flat):
        raise ValueError(f"{label} must hold integers, but holds {array.dtype}, such as {array.flat[0]}.")
    return np.array([item if 0 <= item < 2**63 else -1 for item in items.flat], np.int64).reshape(items.shape)


def not_drawable(label: str, index: np.ndarray, picks: np.ndarray, stride: int = 1) -> ValueError:
    """The error for picks of `DrawableSteps.look_up` that were not all found."""
    missing = index[picks["count"] < 0]
    off_stride = (
        f" With stride={stride}, a selector may only choose steps with t % {stride} == 0." if stride > 1 else ""
    )
    return ValueError(
        f"{label} names {len(missing)} of {index.size} steps that cannot be drawn, first {missing[0]}. A step may "
        "have been overwritten or cleared, or be another agent's. can_get(index) and steps.holds(index) tell which."
        + off_stride
    )
