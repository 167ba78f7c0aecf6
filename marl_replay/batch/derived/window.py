"""`window`: the steps that `reward` sums up."""

import numpy as np

from marl_replay.batch.fields import derived
from marl_replay.batch.values import FieldValues


@derived("window", needs=["_age", "_next_age"])
def window(values: FieldValues) -> np.ndarray:
    return (values["_next_age"] - values["_age"]) * (values["_age"] >= 0)


@derived("_next_age", needs=["_age"], padding=-1)
def next_age(values: FieldValues) -> np.ndarray | None:
    """`_age` at the window's end. It is gathered instead if windows can be longer, or agents can join."""
    return values["_age"] + (values["_age"] >= 0) if values.layout.has_steps else None
