"""`lane`: the copy of the environment that a draw is from."""

from marl_replay.batch import arrays
from marl_replay.batch.arrays import Array
from marl_replay.batch.fields import NO_STEP, derived
from marl_replay.batch.values import FieldValues


@derived("lane", needs=["index"], per_draw=True, of_team=True, padding=NO_STEP)
def lane(values: FieldValues) -> Array:
    index = values["index"]
    lanes = values.layout.lane_of(index)
    return arrays.where(index == NO_STEP, index, lanes) if values.layout.is_rollout else lanes
