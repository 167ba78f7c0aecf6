"""Fills pending writes for the commonest calls in one kernel, which reads the caller's dicts and arrays directly.

It takes only what needs no cast and no judgement: arrays of exactly the right dtype and shape, plain numbers and
bools. It declines anything else, and `store/from_dicts.py` then does the work and words the refusals.
"""

import collections
from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

import numpy as np

from marl_replay.kernels import (
    C_CONTIGUOUS,
    SWAPPED,
    ArrayOf,
    Bound,
    Integers,
    Object,
    Record,
    address_of,
    array_at,
    as_float,
    as_int,
    clear_error,
    copy,
    dict_item,
    dict_size,
    dtype_at,
    error_occurred,
    helper,
    kernel,
    list_item,
    load_f32,
    load_f64,
    load_i64,
    load_u8,
    object_at,
    offsets_are_right,
    signed,
    store_f64,
    store_i64,
    store_u8,
)
from marl_replay.rings.pending import ADD, PendingArrays, PendingWrites

DECLINED = -1

_MOST_AXES = 6
_EXPECTED = np.dtype(
    [
        ("offset", np.int64),  # Where the value goes in a pending write.
        ("nbytes", np.int64),
        ("dtype", np.int64),  # The address of its scalar type. An unpickled array has a dtype object of its own.
        ("ndim", np.int64),
        ("shape", np.int64, (_MOST_AXES,)),
    ],
    align=True,
)
_ExpectedArrays: TypeAlias = Annotated[np.ndarray, ArrayOf(_EXPECTED)]


class _Known(Bound):
    """The addresses of types and constants, to compare with."""

    array_type: int
    dict_type: int
    defaultdict_type: int
    int_type: int
    int64_type: int
    float_type: int
    float64_type: int
    float32_type: int
    false: int
    numpy_false: int
    true: int
    numpy_true: int
    float32_dtype: int
    float64_dtype: int
    bool_dtype: int
    int64_dtype: int


_KNOWN = _Known(
    array_type=id(np.ndarray),
    dict_type=id(dict),
    defaultdict_type=id(collections.defaultdict),
    int_type=id(int),
    int64_type=id(np.int64),
    float_type=id(float),
    float64_type=id(np.float64),
    float32_type=id(np.float32),
    false=id(False),
    numpy_false=id(np.False_),
    true=id(True),
    numpy_true=id(np.True_),
    float32_dtype=id(np.float32),
    float64_dtype=id(np.float64),
    bool_dtype=id(np.bool_),
    int64_dtype=id(np.int64),
)


class FastPath(Bound):
    known: _Known
    pending: PendingArrays
    names: Integers  # The address of each agent's name.
    actions: _ExpectedArrays  # [agents]
    observations: _ExpectedArrays  # [agents]
    one_group: bool


class _Wanted(Bound):
    known: _Known
    arrays: _ExpectedArrays
    addresses: Integers


def fast_path_for(pending: PendingWrites) -> FastPath | None:
    """None, unless each agent's step is one observation array and one action array. The schema must outlive it."""
    schema = pending.schema
    specs = schema.specs["action"] + schema.specs["obs"]
    plain = all(spec.is_leaf and len(spec.space.shape) <= _MOST_AXES for spec in specs)
    if not plain or schema.info_masks or schema.extras or not offsets_are_right():
        return None
    return FastPath(
        known=_KNOWN,
        pending=pending.arrays,
        names=np.array([id(name) for name in schema.agents], np.int64),
        actions=_expected_arrays(pending, "action"),
        observations=_expected_arrays(pending, "obs"),
        one_group=len(schema.groups) == 1,
    )


def _expected_arrays(pending: PendingWrites, kind: str) -> np.ndarray:
    entries = []
    for agent in pending.schema.numbers.values():
        (column,) = pending.schema.columns_of(agent, kind)
        leaf = column.leaf
        entries.append((pending.value_offset(agent, column), leaf.nbytes, *_form(leaf.shape, leaf.dtype)))
    return np.array(entries, _EXPECTED)


def _form(shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, int, tuple[int, ...]]:
    """The last three fields of `_EXPECTED`."""
    return id(dtype.type) if dtype.isnative else 0, len(shape), shape + (0,) * (_MOST_AXES - len(shape))


class ArrayFinder:
    """Notes the `addresses` of a list's arrays, if each is C-contiguous, of its dtype, and `[rows, *its shape]`."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], dtypes: Sequence[np.dtype], addresses: np.ndarray) -> None:
        self._wanted: _Wanted | None = None
        self._size = len(shapes)
        if offsets_are_right() and max(map(len, shapes)) <= _MOST_AXES:
            expected = np.array([(0, 0, *form) for form in map(_form, shapes, dtypes)], _EXPECTED)
            self._wanted = _Wanted(known=_KNOWN, arrays=expected, addresses=addresses)

    def find(self, arrays: list[Any], rows: int) -> bool:
        is_whole_list = type(arrays) is list and len(arrays) == self._size
        return is_whole_list and self._wanted is not None and _find_arrays.run(self._wanted, arrays, rows)


@helper
def _data_of(value: int, known: _Known, dtype: int, ndim: int, lanes: int, agents: int) -> int:
    """The data of a C-contiguous array of this dtype and `ndim`, or 0. If `lanes`, it must begin `[lanes, agents]`."""
    if object_at(value).type != known.array_type:
        return 0
    array = array_at(value)
    if dtype_at(array.dtype).scalar_type != dtype or dtype_at(array.dtype).byte_order == SWAPPED:
        return 0
    if array.ndim != ndim or not array.flags & C_CONTIGUOUS:
        return 0
    if lanes and (load_i64(array.shape) != lanes or load_i64(array.shape + 8) != agents):
        return 0
    return array.data


@helper
def _expected_data(value: int, known: _Known, expected: Record, lanes: int, agents: int) -> int:
    """`_data_of`, for an array that must also end in the expected shape."""
    lead = 2 if lanes else 0
    data = _data_of(value, known, expected.dtype, lead + expected.ndim, lanes, agents)
    for axis in range(expected.ndim if data else 0):
        if load_i64(array_at(value).shape + 8 * (lead + axis)) != expected.shape[axis]:
            return 0
    return data


@kernel
def stage_dicts(
    path: FastPath,
    lane: int,
    actions: Object,
    observations: Object,
    rewards: Object,
    terminations: Object,
    truncations: Object,
) -> int:
    """Fill the first pending write with a step in which each agent is in the first three dicts, or in none.

    Returns the number of agents that it flags, or `DECLINED`.
    """
    known = path.known
    pending = path.pending
    entries_left = 0
    for given in (actions, observations, rewards, terminations, truncations):
        kind = object_at(address_of(given)).type
        if kind != known.dict_type and kind != known.defaultdict_type:
            return DECLINED
        entries_left += dict_size(address_of(given))
    pending.operation[0] = ADD
    pending.lane[0] = lane
    flagged = 0
    for agent in range(len(path.names)):
        name = path.names[agent]
        action = dict_item(address_of(actions), name)
        observation = dict_item(address_of(observations), name)
        reward = dict_item(address_of(rewards), name)
        pending.given[0, agent] = observation != 0
        if not (action and observation and reward):
            continue  # Any entry that this agent has is left over at the end.
        entries_left -= 3

        for given, flags in ((terminations, pending.terminated), (truncations, pending.truncated)):
            flag = dict_item(address_of(given), name)
            raised = flag == known.true or flag == known.numpy_true
            entries_left -= raised or flag == known.false or flag == known.numpy_false
            flags[0, agent] = raised
        flagged += pending.terminated[0, agent] | pending.truncated[0, agent]

        kind = object_at(reward).type
        is_float = (kind == known.float_type) | (kind == known.float64_type) | (kind == known.float32_type)
        if not is_float | (kind == known.int_type) | (kind == known.int64_type):
            return DECLINED
        pending.reward[0, agent] = as_float(reward)

        kind = object_at(action).type
        expected = path.actions[agent]
        is_int = (kind == known.int_type) | (kind == known.int64_type)
        if is_int and expected.ndim == 0 and expected.dtype == known.int64_dtype:
            store_i64(pending.address + expected.offset, as_int(action))
            action = 0  # No array is left to copy.
        if error_occurred():  # A number was too large.
            clear_error()
            return DECLINED

        for value, wanted in ((action, expected), (observation, path.observations[agent])):
            if value:
                data = _expected_data(value, known, wanted, signed(0), signed(0))
                if not data:
                    return DECLINED
                copy(pending.address + wanted.offset, data, wanted.nbytes)
    return DECLINED if entries_left else flagged


@kernel
def stage_arrays(
    path: FastPath, actions: Object, observations: Object, rewards: Object, terminations: Object, truncations: Object
) -> bool:
    """Fill all pending writes with a step of all agents in all lanes."""
    known = path.known
    pending = path.pending
    lanes, agents = pending.reward.shape
    action = path.actions[0]
    observation = path.observations[0]
    action_data = _expected_data(address_of(actions), known, action, lanes, agents)
    observation_data = _expected_data(address_of(observations), known, observation, lanes, agents)
    ndim = signed(2)
    singles = _data_of(address_of(rewards), known, known.float32_dtype, ndim, lanes, agents)
    doubles = _data_of(address_of(rewards), known, known.float64_dtype, ndim, lanes, agents)
    terminated = _data_of(address_of(terminations), known, known.bool_dtype, ndim, lanes, agents)
    truncated = _data_of(address_of(truncations), known, known.bool_dtype, ndim, lanes, agents)
    if not (path.one_group and action_data and observation_data and (singles or doubles) and terminated and truncated):
        return False
    action_nbytes = agents * action.nbytes
    observation_nbytes = agents * observation.nbytes
    for lane in range(lanes):
        pending.operation[lane] = ADD
        pending.lane[lane] = lane
        shift = lane * pending.nbytes
        for agent in range(agents):  # By address, since the views cannot tell that a write's agents lie side by side.
            i = lane * agents + agent
            reward = load_f32(singles + 4 * i) if singles else load_f64(doubles + 8 * i)
            store_f64(address_of(pending.reward) + shift + 8 * agent, reward)
            store_u8(address_of(pending.terminated) + shift + agent, load_u8(terminated + i) != 0)
            store_u8(address_of(pending.truncated) + shift + agent, load_u8(truncated + i) != 0)
            store_u8(address_of(pending.given) + shift + agent, 1)
        values = pending.address + shift
        copy(values + action.offset, action_data + lane * action_nbytes, action_nbytes)
        copy(values + observation.offset, observation_data + lane * observation_nbytes, observation_nbytes)
    return True


@kernel
def _find_arrays(wanted: _Wanted, arrays: Object, rows: int) -> bool:
    for number in range(len(wanted.arrays)):
        expected = wanted.arrays[number]
        value = list_item(address_of(arrays), number)
        data = _data_of(value, wanted.known, expected.dtype, 1 + expected.ndim, signed(0), signed(0))
        if not data or load_i64(array_at(value).shape) != rows:
            return False
        for axis in range(expected.ndim):
            if load_i64(array_at(value).shape + 8 * (1 + axis)) != expected.shape[axis]:
                return False
        wanted.addresses[number] = data
    return True
