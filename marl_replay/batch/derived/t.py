"""`t`: the steps since the life began."""

import numpy as np

from marl_replay.batch.fields import derived
from marl_replay.batch.values import FieldValues


@derived("t", needs=["_age"])
def t(values: FieldValues) -> np.ndarray:
    return np.asarray(np.maximum(values["_age"], np.int32(0)))
