"""One lane's dicts by agent. The kernel follows `store/from_dicts.py`."""

from typing import Annotated

import numpy as np
from gymnasium import spaces

from marl_replay.kernels import (
    ArrayOf,
    Bound,
    Bytes,
    Integers,
    Object,
    Record,
    address_of,
    dict_item,
    is_dict,
    kernel,
    large_helper,
    part_of_kernel,
    signed,
    size_of,
)
from marl_replay.rings.fast_path.forms import forms_of_agent, forms_of_state, missing_masks_are_zeros
from marl_replay.rings.pending import ADD, PendingArrays, PendingWrites
from marl_replay.rings.rows import Cursors
from marl_replay.schema import (
    DECLINED,
    EVERYONE,
    FIELD,
    MASK,
    NO_ROWS,
    Fields,
    LeafTable,
    LeafTableBuilder,
    Place,
    Tree,
    clear_field,
    put_field,
)

_JOINS = 1 << 32
_TOO_MANY = 1 << 48
_NO_FLAG = 2
_NO_KEY = object()
_AGENT = np.dtype([("name", np.int64), *((name, FIELD) for name in ("obs", "mask", "action", "reward"))], align=True)


class DictPath(Bound):
    table: LeafTable
    pending: PendingArrays
    cursors: Cursors
    turn_based: bool
    agents: Annotated[np.ndarray, ArrayOf(_AGENT)]
    extras: Annotated[np.ndarray, ArrayOf(FIELD, 2)]  # [agents, names]
    extra_names: Integers
    state: Fields  # [1]
    flag: Fields  # [1]: any flag, on its way through `last_flag`.
    last_flag: Bytes
    has_masks: bool  # Whether any come in the infos.
    missing_masks_are_zeros: bool
    mask_key: int
    everyone_key: int


def dict_path(pending: PendingWrites, cursors: Cursors) -> DictPath:
    schema = pending.schema
    builder = LeafTableBuilder()
    agents = []
    extras = []
    for name, agent in schema.numbers.items():
        fields = [
            builder.field(*_forms_of_observation(pending, agent)),
            builder.field(*forms_of_agent(pending, "mask", agent)),
            builder.field(*forms_of_agent(pending, "action", agent)),
            builder.field(Place(pending.arrays.reward[:, agent])),
        ]
        agents.append((builder.address_of_key(name), *fields))
        by_name = forms_of_agent(pending, "extras", agent)
        extras.append([builder.field(by_name[0][key]) for key in schema.extras])
    state = builder.field(*forms_of_state(pending))
    last_flag = np.zeros(1, bool)
    flag = builder.field(Place(last_flag))
    extra_names = [builder.address_of_key(key) for key in schema.extras]
    return DictPath(
        table=builder.table(),
        pending=pending.arrays,
        cursors=cursors,
        turn_based=schema.turn_based,
        agents=np.array(agents, _AGENT),
        extras=np.array(extras, FIELD),
        extra_names=np.array(extra_names, np.int64),
        state=np.array([state], FIELD),
        flag=np.array([flag], FIELD),
        last_flag=last_flag.view(np.uint8),
        has_masks=bool(schema.info_masks),
        missing_masks_are_zeros=missing_masks_are_zeros(schema),
        mask_key=id(MASK),
        everyone_key=id(_NO_KEY if EVERYONE in schema.numbers else EVERYONE),
    )


def _forms_of_observation(pending: PendingWrites, agent: int) -> list[Tree]:
    """As its space declares it, and then with a mask beside it."""
    (declared,) = forms_of_agent(pending, "obs", agent)
    is_dict_space = isinstance(pending.schema.specs["obs"][agent].space, spaces.Dict)
    rest = declared if is_dict_space and declared else {"observation": declared}
    return [declared, *({**rest, MASK: mask} for mask in forms_of_agent(pending, "mask", agent))]


@part_of_kernel
def put_value(path: DictPath, field: Record, value: int) -> bool:
    return put_field(path.table, field, value, signed(0), signed(NO_ROWS), signed(NO_ROWS)) != DECLINED


@large_helper
def _size_of_dict(path: DictPath, value: int) -> int:
    """Anything else has more entries than can be taken."""
    return size_of(value) if is_dict(path.table.known, value) else _TOO_MANY


@large_helper
def _info(path: DictPath, infos: int, name: int, key: int) -> int:
    """An agent's under a key. It is None if there is none, and 0 if its info is no dict."""
    known = path.table.known
    info = 0 if infos == known.none else dict_item(infos, name)
    if not info or info == known.none:
        return known.none
    return (dict_item(info, key) or known.none) if is_dict(known, info) else 0


@part_of_kernel
def put_observation(path: DictPath, agent: Record, observation: int, infos: int) -> bool:
    """Without one, it puts zeros."""
    table = path.table
    form = 0
    if observation:
        form = put_field(table, agent.obs, observation, signed(0), signed(NO_ROWS), signed(NO_ROWS))
    else:
        clear_field(table, agent.obs, signed(0))
    if form or not path.has_masks:  # A later form has the mask too.
        return form != DECLINED
    mask = _info(path, infos, agent.name, path.mask_key)
    if mask != table.known.none:
        return put_value(path, agent.mask, mask)
    clear_field(table, agent.mask, signed(0))
    return path.missing_masks_are_zeros


@part_of_kernel
def put_extras(path: DictPath, number: int, given: int, infos: int) -> bool:
    """`given` is the agent's dict of extras, or 0."""
    names = path.extra_names
    entries_left = _size_of_dict(path, given) if given else 0
    if entries_left > len(names):
        return False
    for position in range(len(names)):
        value = dict_item(given, names[position]) if given else 0
        entries_left -= value != 0
        value = value or _info(path, infos, path.agents[number].name, names[position])
        if not put_value(path, path.extras[number, position], value):
            return False
    return entries_left == 0


@part_of_kernel
def _flag(path: DictPath, value: int) -> int:
    """0 or 1, or `_NO_FLAG`. A missing flag is 0."""
    known = path.table.known
    if value == 0 or value == known.false or value == known.none:
        return 0
    return path.last_flag[0] if put_value(path, path.flag[0], value) else _NO_FLAG


@kernel
def stage_dicts(
    path: DictPath,
    operation: int,
    lane: int,
    actions: Object,
    observations: Object,
    rewards: Object,
    terminations: Object,
    truncations: Object,
    infos: Object,
    extras: Object,
    state: Object,
) -> int:
    """Fill the first pending write. For any operation but `ADD`, all dicts are empty but observations and infos.

    Returns `DECLINED`, or the number of lives that end. It is more than any number of agents if one begins.
    """
    if not path.table.is_usable:
        return DECLINED
    none = path.table.known.none
    dicts = (actions, observations, rewards, terminations, truncations)
    has_extras = address_of(extras) != none
    entries_left = _size_of_dict(path, address_of(extras)) if has_extras else 0  # Strangers' are left at the end.
    for given in dicts:
        entries_left += _size_of_dict(path, address_of(given))
    if entries_left >= _TOO_MANY or (address_of(infos) != none and _size_of_dict(path, address_of(infos)) == _TOO_MANY):
        return DECLINED
    state_field = path.state[0]
    has_state = state_field.first < state_field.stop or address_of(state) != none
    if has_state and not put_value(path, state_field, address_of(state)):
        return DECLINED
    all_terminate = dict_item(address_of(terminations), path.everyone_key)
    all_truncate = dict_item(address_of(truncations), path.everyone_key)
    entries_left -= (all_terminate != 0) + (all_truncate != 0)
    all_terminate = _flag(path, all_terminate)
    all_truncate = _flag(path, all_truncate)

    pending = path.pending
    pending.operation[0] = operation
    pending.lane[0] = lane
    cursors = path.cursors[lane]
    is_step = operation == ADD
    changes = 0
    for number in range(len(cursors)):
        agent = path.agents[number]
        name = agent.name
        action = dict_item(address_of(actions), name)
        observation = dict_item(address_of(observations), name)
        reward = dict_item(address_of(rewards), name)
        terminated = dict_item(address_of(terminations), name)
        truncated = dict_item(address_of(truncations), name)
        own_extras = dict_item(address_of(extras), name) if has_extras else 0
        entries_left -= (action != 0) + (observation != 0) + (reward != 0)
        entries_left -= (terminated != 0) + (truncated != 0) + (own_extras != 0)
        terminated = _flag(path, terminated) | all_terminate
        truncated = _flag(path, truncated) | all_truncate
        ends = terminated | truncated
        if ends & _NO_FLAG:
            return DECLINED

        observation = 0 if is_step & (observation == none) else observation
        is_named = (action | observation | reward | ends) != 0
        acts = is_step & (cursors[number].alive != 0) & (is_named | (not path.turn_based))
        is_given = acts | ((observation != 0) & (ends == 0))
        pending.given[0, number] = is_given
        pending.terminated[0, number] = terminated
        pending.truncated[0, number] = truncated
        if not is_given:
            continue
        lacks_observation = (observation == 0) & (terminated == 0)
        if lacks_observation or not put_observation(path, agent, observation, address_of(infos)):
            return DECLINED
        changes += ends if acts else _JOINS
        if acts and not (put_value(path, agent.action, action) and put_value(path, agent.reward, reward)):
            return DECLINED
        if acts and not put_extras(path, number, own_extras, address_of(infos)):
            return DECLINED
    return DECLINED if entries_left else changes
