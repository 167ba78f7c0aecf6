"""Stages the commonest calls in one kernel, which reads the caller's dicts and arrays through Python's C API.

It takes only what needs no cast and no judgement: arrays of exactly the right dtype and shape, plain numbers and
bools. For anything else it returns 0, and `Stage` does the work and words the refusals. The kernels hold the
GIL, and the caller holds the objects.
"""

import collections
from typing import Any

import numpy as np
from numba import types

from marl_replay._native import (
    OBJECT,
    address_of,
    copy,
    direct,
    helper,
    load_f32,
    load_f64,
    load_i32,
    load_i64,
    load_u8,
    store_f64,
    store_i64,
    store_u8,
)
from marl_replay.store.commit import ADD, REWARDS
from marl_replay.store.stage import Stage

STEADY, FLAGGED = 1, 2
"""What `stage_dicts` returns if it has staged the step: whether any agent has ended."""

_item: Any = types.ExternalFunction("PyDict_GetItem", types.int64(types.int64, types.int64))
_length: Any = types.ExternalFunction("PyDict_Size", types.int64(types.int64))
_as_int: Any = types.ExternalFunction("PyLong_AsLongLong", types.int64(types.int64))
_as_float: Any = types.ExternalFunction("PyFloat_AsDouble", types.float64(types.int64))
_failed: Any = types.ExternalFunction("PyErr_Occurred", types.int64())
_forgive: Any = types.ExternalFunction("PyErr_Clear", types.void())

# An object's type ends its header. An array's fields follow, in an order that is part of NumPy's ABI.
_TYPE = object.__basicsize__ - 8
_DATA, _NDIM, _SHAPE, _DTYPE, _FLAGS = (object.__basicsize__ + offset for offset in (0, 8, 16, 40, 48))

# recipe[0]: the stage, and the addresses of objects to compare with.
_KNOWN = (np.ndarray, dict, collections.defaultdict, int, np.int64, float, np.float64, np.float32)
_KNOWN += (False, np.False_, True, np.True_, np.dtype(np.float32), np.dtype(np.float64), np.dtype(bool))  # type: ignore[assignment]
_ARRAY, _DICT, _DEFAULTDICT, _INT, _NUMPY_INT, _FLOAT, _FLOAT64, _FLOAT32 = range(8)
_FALSE, _NUMPY_FALSE, _TRUE, _NUMPY_TRUE, _SINGLES, _DOUBLES, _BOOLS = range(8, 15)
_STAGE, _SLOT_SIZE, _LANES, _ONE_GROUP = range(15, 19)

# recipe[1 + agent]: its name and whether its action is one int64; then, for its action and for its
# observation: the offset in a slot, the bytes, the dtype, the number of axes, and the shape.
_NAME, _WHOLE, _ACTION, _OBSERVATION = 0, 1, 2, 12
_OFFSET, _BYTES, _KIND, _AXES, _SIZES = range(5)
_MOST_AXES, _WIDTH = 6, 22
_RECIPE = types.int64[:, ::1]


def recipe(stage: Stage) -> np.ndarray:
    """What the kernels compare with. It is empty unless a step is one observation array and one action array."""
    layout = stage.layout
    table = np.zeros((1 + len(layout.agents), _WIDTH), np.int64)
    if layout.schema.info_masks or layout.schema.extras:
        return table[:0]
    table[0, :_STAGE] = [id(known) for known in _KNOWN]
    table[0, _STAGE : _ONE_GROUP + 1] = (stage.address, stage.slots.itemsize, len(stage.slots), len(layout.groups) == 1)
    for agent, name in enumerate(layout.agents):
        for at, kind in ((_ACTION, "action"), (_OBSERVATION, "obs")):
            spec = layout.specs[kind][agent]
            if not spec.is_leaf or len(spec.space.shape) > _MOST_AXES:
                return table[:0]
            ((_, column),), (leaf,) = layout.find(agent, kind), spec.leaves
            offset = stage.offsets[column.key] + column.table.member(agent) * leaf.nbytes
            dtype = np.dtype(leaf.dtype.char) if leaf.dtype.isnative else leaf.dtype  # The one that arrays share.
            entry = offset, leaf.nbytes, id(dtype), len(leaf.shape), *leaf.shape
            table[1 + agent, at : at + len(entry)] = entry
        action = layout.specs["action"][agent].leaves[0]
        table[1 + agent, :_ACTION] = id(name), action.shape == () and action.dtype == np.int64
    return table


@helper
def _data(value: int, known: np.ndarray, form: np.ndarray, lanes: int, agents: int) -> int:
    """The data of a C-contiguous array of this form, behind the axes `[lanes, agents]` if `lanes`; else 0."""
    lead = 2 if lanes else 0
    if load_i64(value + _TYPE) != known[_ARRAY] or load_i64(value + _DTYPE) != form[_KIND]:
        return 0
    if load_i32(value + _NDIM) != lead + form[_AXES] or not load_i32(value + _FLAGS) & 1:
        return 0
    shape = load_i64(value + _SHAPE)
    fits = not lanes or (load_i64(shape) == lanes and load_i64(shape + 8) == agents)
    for axis in range(form[_AXES]):
        fits &= load_i64(shape + 8 * (lead + axis)) == form[_SIZES + axis]
    return load_i64(value + _DATA) if fits else 0


@direct(_RECIPE, types.int64, *[OBJECT] * 5)
def stage_dicts(
    recipe: np.ndarray, lane: int, actions: Any, observations: Any, rewards: Any, ends: Any, cuts: Any
) -> int:
    """Stage a step in which each agent is in the first three dicts, or in none of the five."""
    if not len(recipe):
        return 0
    known, agents, entries, result = recipe[0], len(recipe) - 1, 0, STEADY
    dicts = address_of(actions), address_of(observations), address_of(rewards), address_of(ends), address_of(cuts)
    for values in dicts:
        if load_i64(values + _TYPE) != known[_DICT] and load_i64(values + _TYPE) != known[_DEFAULTDICT]:
            return 0
        entries += _length(values)
    slot = known[_STAGE]
    store_i64(slot, ADD)
    store_i64(slot + 8, lane)
    for agent in range(agents):
        own, flags = recipe[1 + agent], slot + REWARDS + 8 * agents + agent
        name = own[_NAME]
        action, observation, reward = _item(dicts[0], name), _item(dicts[1], name), _item(dicts[2], name)
        store_u8(flags + 2 * agents, observation != 0)
        if not (action and observation and reward):
            continue  # Any entry that it has is then left over below.
        entries -= 3
        for values in (dicts[3], dicts[4]):
            flag = _item(values, name)
            raised = flag == known[_TRUE] or flag == known[_NUMPY_TRUE]
            entries -= raised or flag == known[_FALSE] or flag == known[_NUMPY_FALSE]
            result = FLAGGED if raised else result
            store_u8(flags, raised)
            flags += agents

        kind, number = load_i64(reward + _TYPE), False
        for k in range(_INT, _FLOAT32 + 1):
            number |= kind == known[k]
        if not number:
            return 0
        store_f64(slot + REWARDS + 8 * agent, _as_float(reward))
        kind = load_i64(action + _TYPE)
        if own[_WHOLE] and (kind == known[_INT] or kind == known[_NUMPY_INT]):
            store_i64(slot + own[_ACTION + _OFFSET], _as_int(action))
            action = 0
        if _failed():  # A number was too large.
            _forgive()
            return 0
        for value, form in ((action, own[_ACTION:]), (observation, own[_OBSERVATION:])):
            if value:
                data = _data(value, known, form, 0, 0)
                if not data:
                    return 0
                copy(slot + form[_OFFSET], data, form[_BYTES])
    return 0 if entries else result


@helper
def _scalars(value: int, known: np.ndarray, dtype: int, agents: int) -> int:
    """The data of a C-contiguous array `[lanes, agents]` of this dtype, or 0."""
    if load_i64(value + _TYPE) != known[_ARRAY] or load_i64(value + _DTYPE) != dtype or load_i32(value + _NDIM) != 2:
        return 0
    shape = load_i64(value + _SHAPE)
    fits = load_i64(shape) == known[_LANES] and load_i64(shape + 8) == agents and load_i32(value + _FLAGS) & 1
    return load_i64(value + _DATA) if fits else 0


@direct(_RECIPE, *[OBJECT] * 5)
def stage_arrays(recipe: np.ndarray, actions: Any, observations: Any, rewards: Any, ends: Any, cuts: Any) -> bool:
    """Stage a step of all agents in all lanes."""
    if not len(recipe) or not recipe[0, _ONE_GROUP]:
        return False
    known, agents, lanes = recipe[0], len(recipe) - 1, recipe[0, _LANES]
    done, seen = recipe[1, _ACTION:], recipe[1, _OBSERVATION:]
    done_data = _data(address_of(actions), known, done, lanes, agents)
    seen_data = _data(address_of(observations), known, seen, lanes, agents)
    singles = _scalars(address_of(rewards), known, known[_SINGLES], agents)
    doubles = _scalars(address_of(rewards), known, known[_DOUBLES], agents)
    terminated = _scalars(address_of(ends), known, known[_BOOLS], agents)
    truncated = _scalars(address_of(cuts), known, known[_BOOLS], agents)
    if not (done_data and seen_data and (singles or doubles) and terminated and truncated):
        return False
    done_at, done_size = done[_OFFSET], agents * done[_BYTES]
    seen_at, seen_size = seen[_OFFSET], agents * seen[_BYTES]
    for lane in range(lanes):
        slot = known[_STAGE] + lane * known[_SLOT_SIZE]
        store_i64(slot, ADD)
        store_i64(slot + 8, lane)
        for agent in range(agents):
            i, flags = lane * agents + agent, slot + REWARDS + 8 * agents + agent
            store_f64(slot + REWARDS + 8 * agent, load_f32(singles + 4 * i) if singles else load_f64(doubles + 8 * i))
            store_u8(flags, load_u8(terminated + i))
            store_u8(flags + agents, load_u8(truncated + i))
            store_u8(flags + 2 * agents, 1)
        copy(slot + done_at, done_data + lane * done_size, done_size)
        copy(slot + seen_at, seen_data + lane * seen_size, seen_size)
    return True
