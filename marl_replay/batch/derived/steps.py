"""`_steps`: the index of each cell's step, which `write_back` needs."""

from marl_replay.batch.arrays import Array
from marl_replay.batch.fields import NO_STEP, derived
from marl_replay.batch.values import FieldValues


@derived("_steps", needs=["index"], of_team=True, padding=NO_STEP)
def steps(values: FieldValues) -> Array:
    """With a time axis it is gathered instead, and has `NO_STEP` or `BURN_IN` where there is nothing to write."""
    return values["index"]
