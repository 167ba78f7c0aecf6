"""`trajectory`: what a recurrent target network reads, over one more position."""

import numpy as np

from marl_replay.batch import arrays
from marl_replay.batch.arrays import Array
from marl_replay.batch.fields import FIELDS, NO_STEP, derived
from marl_replay.batch.packed import Packed, is_unread
from marl_replay.batch.values import ByAgent, FieldValues
from marl_replay.schema import Tree, map_tree

_NEXT_OF = {
    "obs": "next_obs",
    "action_mask": "next_action_mask",
    "state": "next_state",
    "prev_action": "next_prev_action",
    "_age": "_next_age",
}


@derived("trajectory", needs=["valid"], may_use=[*_NEXT_OF, *_NEXT_OF.values(), "_steps"])
def trajectory(values: FieldValues) -> FieldValues | None:
    if values.layout.n_step != 1 or not values.layout.has_steps or values.layout.is_rollout:
        return None
    draws, time = values.shape
    stored = {"valid": arrays.like(_longer_valid(_as_numpy_if_plain(values["valid"]) != 0), values["valid"])}
    for name, next_name in _NEXT_OF.items():
        if values.peek(name) is not None and values.peek(next_name) is not None:
            stored[name] = _longer_field(values, name)
    return FieldValues(values.layout.without_steps, (draws, time + 1), stored, values.device)


def _as_numpy_if_plain(array: Array) -> Array:
    """In the same memory. NumPy takes a fraction of torch's time for what is done here."""
    return array.numpy() if arrays.is_plain_data(array) and array.is_cpu else array


def _longer_valid(valid: Array) -> Array:
    """Each run of valid positions, and the position after it."""
    nothing = arrays.full(valid, (*valid.shape[:-1], 1), False)
    return arrays.concatenate([valid, nothing], axis=-1) | arrays.concatenate([nothing, valid], axis=-1)


def _longer_field(values: FieldValues, name: str) -> Tree:
    needs = [name, _NEXT_OF[name], "valid"]
    if any(isinstance(values.peek(need), ByAgent) for need in needs):
        return values.for_each_kind(lambda part: _longer_field(part, name), needs, uses_spaces=False)
    lead = values.leading_shape(name)
    # A hidden field stays on the host, where `valid` may not be.
    valid = values["_steps"] != NO_STEP if FIELDS[name].is_hidden else values["valid"]
    ends_run = _as_numpy_if_plain(valid) != 0
    ends_run[..., :-1] &= ~ends_run[..., 1:]

    now = values.peek(name)
    then = values.peek(_NEXT_OF[name])
    if is_unread(now) and is_unread(then) and now.frames is then.frames and not arrays.is_tensor(ends_run):
        return Packed(now.frames, _extend(name, lead, now.rows, then.rows, ends_run, 0), now.device)

    def of_leaf(now: Array, then: Array) -> Array:
        is_tensor = any(map(arrays.is_tensor, (now, then, valid)))
        if type(now) is type(then) and now.dtype == then.dtype:  # Otherwise torch chooses the result's dtype.
            now = _as_numpy_if_plain(now)
            then = _as_numpy_if_plain(then)
        longer = _extend(name, lead, now, then, ends_run, FIELDS[name].padding_of(now))
        return arrays.as_tensor(longer) if is_tensor else longer

    return map_tree(of_leaf, values[name], values[_NEXT_OF[name]])


def _extend(name: str, lead: tuple[int, ...], now: Array, then: Array, ends_run: Array, padding: int) -> Array:
    """`now` and one more position. After the last position of a run stands that position's `then`.

    Both begin with the axes `lead`. A team's `ends_run` lacks their agent axis.
    """
    if now.shape != then.shape or now.shape[: len(lead)] != lead or ends_run.ndim > len(lead):
        raise ValueError(
            f"trajectory needs {name} and {_NEXT_OF[name]} of one shape, with the batch's axes, but they have "
            f"{tuple(now.shape)} and {tuple(then.shape)}."
        )
    axis = len(lead) - 1
    longer = arrays.padded(now, axis, now.shape[axis] + 1, padding)
    first = longer[(slice(None),) * axis + (slice(1),)]
    later = longer[(slice(None),) * axis + (slice(1, None),)]
    is_numpy = not any(map(arrays.is_tensor, (now, then, ends_run)))
    if is_numpy and now.dtype == then.dtype and ends_run.shape in (lead, lead[1:]):
        ends = (slice(None),) * (len(lead) - ends_run.ndim) + ends_run.nonzero()
        later[ends] = then[ends]  # As below, without a second copy of everything.
        return longer
    ends_run = ends_run & arrays.like(np.ones(lead, bool), ends_run)
    return arrays.concatenate([first, arrays.where(ends_run, then, later)], axis)
