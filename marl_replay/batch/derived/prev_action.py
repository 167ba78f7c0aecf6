"""`prev_action` and `next_prev_action`: the action before an observation, flattened."""

from marl_replay.batch.fields import derived
from marl_replay.batch.values import FieldValues
from marl_replay.batch.vectors import packed_vector
from marl_replay.schema import Tree


@derived("prev_action", needs=["_prev_action", "_age"], uses_spaces=True)
def prev_action(values: FieldValues) -> Tree:
    return packed_vector(values, "_prev_action")


@derived("next_prev_action", needs=["_next_prev_action", "_next_age"], uses_spaces=True)
def next_prev_action(values: FieldValues) -> Tree:
    return packed_vector(values, "_next_prev_action")
