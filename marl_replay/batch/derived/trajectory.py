"""`trajectory`: what a recurrent target network reads, over one more position."""

import numpy as np

from marl_replay.batch import arrays
from marl_replay.batch.arrays import Array
from marl_replay.batch.fields import FIELDS, NO_STEP, derived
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
    stored = {"valid": _longer_valid(values["valid"] != 0)}
    for name, next_name in _NEXT_OF.items():
        if values[name] is not None and values[next_name] is not None:
            stored[name] = _longer_field(values, name)
    return FieldValues(values.layout.without_steps, (draws, time + 1), stored, values.device)


def _longer_valid(valid: Array) -> Array:
    """Each run of valid positions, and the position after it."""
    nothing = arrays.full(valid, (*valid.shape[:-1], 1), False)
    return arrays.concatenate([valid, nothing], axis=-1) | arrays.concatenate([nothing, valid], axis=-1)


def _longer_field(values: FieldValues, name: str) -> Tree:
    needs = [name, _NEXT_OF[name], "valid"]
    if any(isinstance(values[need], ByAgent) for need in needs):
        return values.for_each_kind(lambda part: _longer_field(part, name), needs, uses_spaces=False)
    lead = values.leading_shape(name)
    # A hidden field stays on the host, where `valid` may not be.
    valid = values["_steps"] != NO_STEP if FIELDS[name].is_hidden else values["valid"] != 0
    valid = valid & arrays.like(np.ones(lead, bool), valid)  # A team's `valid` has no agent axis.
    ends_run = valid & ~arrays.padded(valid[..., 1:], -1, lead[-1], False)
    return map_tree(lambda now, then: _extend(name, now, then, ends_run), values[name], values[_NEXT_OF[name]])


def _extend(name: str, now: Array, then: Array, ends_run: Array) -> Array:
    """`now` and one more position. After the last position of a run stands that position's `then`."""
    if now.shape != then.shape or now.shape[: ends_run.ndim] != ends_run.shape:
        raise ValueError(
            f"trajectory needs {name} and {_NEXT_OF[name]} of one shape, with the batch's axes, but they have "
            f"{tuple(now.shape)} and {tuple(then.shape)}."
        )
    axis = ends_run.ndim - 1
    longer = arrays.padded(now, axis, now.shape[axis] + 1, FIELDS[name].padding_of(now))
    first = longer[(slice(None),) * axis + (slice(1),)]
    later = longer[(slice(None),) * axis + (slice(1, None),)]
    if any(map(arrays.is_tensor, (now, then, ends_run))) or now.dtype != then.dtype:
        return arrays.concatenate([first, arrays.where(ends_run, then, later)], axis)
    later[ends_run] = then[ends_run]  # The same, without a second copy of everything.
    return longer
