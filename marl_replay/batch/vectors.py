"""Fields as float32 vectors, flattened as Gymnasium does it."""

import functools
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_replay.batch import arrays
from marl_replay.batch.arrays import Array
from marl_replay.batch.fields import FIELDS
from marl_replay.batch.packed import Packed, is_unread, unpacked
from marl_replay.batch.values import ByAgent, FieldValues
from marl_replay.common import names_in_words
from marl_replay.schema import Tree, leaves_of, to_numpy

_MOST_CHOICES_IN_TABLE = 256


def flatten(space: spaces.Space | None, tree: Tree, lead: tuple[int, ...], is_real: Array | None = None) -> Array:
    """Many values of a space at once, as a new float32 array `[*lead, size]`.

    Discrete values are one-hot, or zeros where `is_real`, `[*lead]`, is false. One that the user has turned into
    floats or given another size is flattened as it is.
    """
    columns = [arrays.as_float32(column) for column in _columns(space, tree, lead, is_real)]
    return arrays.concatenate(columns or [np.zeros((*lead, 0), np.float32)], axis=-1)


def _columns(space: spaces.Space | None, tree: Tree, lead: tuple[int, ...], is_real: Array | None) -> list[Array]:
    if isinstance(tree, dict | tuple):
        parts = _by_key(tree)
        known = _by_key(space.spaces) if isinstance(space, spaces.Dict | spaces.Tuple) else {}
        keys = [key for key in {**known, **parts} if key in parts]
        return [column for key in keys for column in _columns(known.get(key), parts[key], lead, is_real)]
    values = tree.reshape(*lead, math.prod(tree.shape[len(lead) :]))
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return [values]
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    if values.shape[-1] != len(sizes) or arrays.is_floating(values):
        return [values]
    values = arrays.as_int64(values)
    columns = []
    for i, (start, size) in enumerate(zip(np.ravel(space.start).tolist(), sizes, strict=True)):
        one_hot = values[..., i, None] == arrays.like(np.arange(start, start + size), values)
        columns.append(one_hot if is_real is None else arrays.zeroed(one_hot, keep=is_real))
    return columns


def _by_key(parts: Any) -> dict[Any, Any]:
    return parts if isinstance(parts, dict) else dict(enumerate(parts))


def vector(values: FieldValues, name: str) -> Array | ByAgent:
    """Each cell's value of a field as one vector. Frames follow each other. A cell without a step is zeros."""
    return unpacked(packed_vector(values, name))


def packed_vector(values: FieldValues, name: str) -> Array | ByAgent | Packed:
    """`vector`, or where the vectors are rows of a table, a new `Packed`."""
    needs = [name] if values.layout.joint and FIELDS[name].of_team else [name, age_field(name)]
    if len(needs) == 1:
        return _vector(values, name)
    return values.for_each_kind(lambda part: _vector(part, name), needs, uses_spaces=True)


def flat(values: FieldValues, name: str) -> Array:
    """The vectors of all agents of a joint batch, side by side."""
    if name.removeprefix("next_") == "state":
        return vector(values, name)
    if FIELDS[name].of_team:
        raise ValueError(f"{name} is the team's, so it has no agents' parts to join.")
    vectors = vector(values, name)
    parts = vectors.values() if isinstance(vectors, ByAgent) else vectors
    return arrays.concatenate([part for part in parts if part is not None], axis=-1)


def age_field(name: str) -> str:
    return "_next_age" if "next_" in name else "_age"


def _vector(values: FieldValues, name: str) -> Array | Packed:
    if (packed := _from_table(values, name)) is not None:
        return packed
    tree = values[name]
    lead = values.leading_shape(name)
    for leaf in leaves_of(tree):
        if tuple(getattr(leaf, "shape", [None])[: len(lead)]) != lead:
            raise values.lacks_axes(name, leaf)
    space, is_real = _space_and_real_values(values, name)
    if is_real is None:
        return flatten(space, tree, lead)
    if is_real.ndim == len(lead):
        return arrays.zeroed(flatten(space, tree, lead), keep=is_real)
    is_present = values[age_field(name)] >= 0
    if any(tuple(leaf.shape[: is_real.ndim]) != is_real.shape for leaf in leaves_of(tree)):
        return arrays.zeroed(flatten(space, tree, lead), keep=is_present)  # The user's value has no axis of frames.
    frames = flatten(space, tree, is_real.shape, is_real)
    return arrays.zeroed(frames.reshape(*lead, math.prod(frames.shape[len(lead) :])), keep=is_present)


def _from_table(values: FieldValues, name: str) -> Packed | None:
    """The vectors of an unread field of float32, or of a previous action that is one choice. Otherwise None."""
    value = values.peek(name)
    is_action = name.endswith("_prev_action") and FIELDS[name].is_hidden
    if not (is_action or is_unread(value)):
        return None
    space, is_real = _space_and_real_values(values, name)
    if is_action and isinstance(space, spaces.Discrete) and space.n <= _MOST_CHOICES_IN_TABLE:
        table = _one_hots(int(space.n))
        rows = unpacked(value).astype(np.int64, copy=False) + (1 - int(space.start))
    elif not is_action and isinstance(space, spaces.Box) and value.frames.dtype == np.float32:
        table = value.frames.reshape(len(value.frames), -1)
        rows = value.rows
    else:
        return None
    if is_real is None:
        return Packed(table, rows, values.device)
    return Packed(table, rows * to_numpy(is_real), values.device) if is_real.shape == rows.shape else None


@functools.lru_cache(maxsize=16)
def _one_hots(choices: int) -> np.ndarray:
    """Zeros, and then the vector of each choice."""
    return np.eye(choices + 1, choices, -1, np.float32)


def _space_and_real_values(values: FieldValues, name: str) -> tuple[spaces.Space | None, Array | None]:
    """The space of a field's values, if they have one, and a mask of those that are not padding."""
    layout = values.layout
    base = name.replace("next_", "")
    if base == "state" and layout.joint:
        return layout.state_space, None if values["valid"] is None else values["valid"] != 0
    if base not in ("obs", "delayed_obs", "action", "recent_actions", "_prev_action", "state", "extras"):
        return None, None
    age = values[age_field(name)]
    if base in ("state", "extras"):
        return layout.state_space if base == "state" else layout.extras_space, age >= 0
    if not layout.members_are_alike:
        raise ValueError(f"{names_in_words(layout.agents)} differ in their spaces: use batch[agent].vector({name!r}).")
    member = layout.members[0]
    if base == "recent_actions":
        return member.action_space, age[..., None] + np.arange(-member.delay, 0) >= 0
    if base in ("action", "_prev_action"):
        return member.action_space, np.asarray(age >= (0 if base == "action" else 1))
    return member.observation_space, real_frames(values, name)


def real_frames(values: FieldValues, name: str) -> np.ndarray:
    """For a field of observations, those that are not zero padding. The members must have the same delay."""
    layout = values.layout
    age = values[age_field(name)]
    if layout.history is None:
        return np.asarray(age >= 0)
    newest = np.maximum(age - (layout.members[0].delay if name.endswith("delayed_obs") else 0), 0)
    has_begun = newest[..., None] + np.arange(1 - layout.history, 1) >= 0
    return (age[..., None] >= 0) & (has_begun | (layout.padding == "repeat"))
