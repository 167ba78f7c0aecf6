"""`lane`: the copy of the environment that a draw is from."""

from marl_replay.batch.arrays import Array
from marl_replay.batch.fields import derived
from marl_replay.batch.values import FieldValues


@derived("lane", needs=["index"], per_draw=True, of_team=True)
def lane(values: FieldValues) -> Array:
    return values.layout.lane_of(values["index"])
