"""`augmented_obs` and `next_augmented_obs`: the delayed observation and the actions since, as one vector."""

from marl_replay.batch.arrays import Array, concatenate
from marl_replay.batch.fields import derived
from marl_replay.batch.values import FieldValues
from marl_replay.batch.vectors import vector


@derived("augmented_obs", needs=["delayed_obs", "recent_actions", "_age"], uses_spaces=True)
def augmented_obs(values: FieldValues) -> Array:
    return concatenate([vector(values, "delayed_obs"), vector(values, "recent_actions")], axis=-1)


@derived("next_augmented_obs", needs=["next_delayed_obs", "next_recent_actions", "_next_age"], uses_spaces=True)
def next_augmented_obs(values: FieldValues) -> Array:
    return concatenate([vector(values, "next_delayed_obs"), vector(values, "next_recent_actions")], axis=-1)
