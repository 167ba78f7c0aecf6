"""`first`: a life's first step, along a time axis."""

import numpy as np

from marl_replay.batch.fields import derived
from marl_replay.batch.values import FieldValues


@derived("first", needs=["_age"])
def first(values: FieldValues) -> np.ndarray | None:
    return values["_age"] == 0 if values.has_time else None
