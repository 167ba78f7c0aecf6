"""One turn of an AEC environment in which nobody ends. The kernel follows `wrappers/turns.py`."""

import numpy as np

from marl_replay.kernels import (
    Bound,
    Floats,
    Integers,
    Object,
    address_of,
    dict_item,
    helper,
    is_dict,
    is_exact_as_float,
    kernel,
    load_number,
    numbers_of,
    size_of,
)
from marl_replay.rings.fast_path.dicts import DictPath, put_extras, put_observation, put_value
from marl_replay.rings.pending import ADD


class Earnings(Bound):
    """By agent, what `env.rewards` has paid."""

    since_move: Floats
    this_turn: Floats
    has_paid: Integers  # [1]: whether it has ever paid anything. Some games pay only into what `last()` shows.


@helper
def _reward(path: DictPath, value: int) -> float:
    """NaN for anything but one number."""
    code, data, ndim, _ = numbers_of(path.table.known, value)
    return load_number(data, code) if code and not ndim and is_exact_as_float(code) else np.nan


@kernel
def stage_turn(
    path: DictPath,
    earnings: Earnings,
    lane: int,
    number: int,
    action: Object,
    extras: Object,
    observation: Object,
    shown: Object,
    rewards: Object,
    infos: Object,
    state: Object,
) -> bool:
    """Fill the first pending write with this agent's step, and add `rewards` to the earnings, or decline both.

    `shown` is the reward that `last()` shows. It declines if that is not what the agent has earned.
    """
    known = path.table.known
    if not (path.table.is_usable and path.cursors[lane, number].alive):
        return False
    if not (is_dict(known, address_of(rewards)) and is_dict(known, address_of(infos))):
        return False
    this_turn = earnings.this_turn
    paid = 0.0
    unrecorded = size_of(address_of(rewards))
    for other in range(len(this_turn)):
        value = dict_item(address_of(rewards), path.agents[other].name)
        unrecorded -= value != 0
        this_turn[other] = _reward(path, value) if value else 0.0
        paid += abs(this_turn[other])
    earned = earnings.since_move[number] + this_turn[number]
    has_paid = earnings.has_paid[0] != 0 or paid != 0
    if unrecorded and not has_paid:  # A reward of one of those would count as the first payment.
        return False
    difference = abs(_reward(path, address_of(shown)) - earned)
    if not (paid < np.inf and difference <= (1e-5 if has_paid else 0.0)):
        return False

    agent = path.agents[number]
    if address_of(state) != known.none and not put_value(path, path.state[0], address_of(state)):
        return False
    if not put_observation(path, agent, address_of(observation), address_of(infos)):
        return False
    if not put_value(path, agent.action, address_of(action)):
        return False
    if len(path.extra_names) and not put_extras(path, number, address_of(extras), address_of(infos)):
        return False
    pending = path.pending
    pending.operation[0] = ADD
    pending.lane[0] = lane
    pending.reward[0, number] = earned
    for other in range(len(this_turn)):
        pending.given[0, other] = other == number
        pending.terminated[0, other] = False
        pending.truncated[0, other] = False
        earnings.since_move[other] += this_turn[other]
    earnings.since_move[number] = 0
    earnings.has_paid[0] = has_paid
    return True
