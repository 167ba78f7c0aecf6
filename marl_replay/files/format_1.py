"""Stores on disk of format 1, which have no `lanes.npy`. Their settings say whether a commit is unfinished."""

import numpy as np

from marl_replay.files.manifest import damaged
from marl_replay.files.mapped_files import MappedFiles
from marl_replay.rings import AMEND, CLEAR, CURSOR, WORDS_PER_CURSOR, lanes_shape, pending_dtype, split_lanes
from marl_replay.schema import Schema

_DEAD_OWNER = 2


def lanes_of_format_1(files: MappedFiles, schema: Schema) -> np.ndarray:
    """The array "lanes" that says the same as this store's files."""
    lines = np.zeros(lanes_shape(schema), np.int64)
    shape = (2, schema.lanes, len(schema.agents), WORDS_PER_CURSOR)
    tails = files.array("cursors", shape, lines.dtype, is_new=False).view(CURSOR)["tail"][0, ..., 0]
    states, claims = split_lanes(lines, schema)
    claims[:, : len(schema.agents)] = tails
    writes = int(files.settings["writing"][0])
    if not writes:
        return lines
    dtype = pending_dtype(schema)
    stage = files.array("stage", (schema.lanes * dtype.itemsize,), np.dtype(np.uint8), is_new=False)
    staged = stage.view(dtype)[:writes]
    lanes = staged["lane"]
    if writes != len(set(lanes.tolist())) or not ((lanes >= 0) & (lanes < schema.lanes)).all():
        raise damaged(files.file_of("stage"), "or settings.npy is damaged: the unfinished write is impossible")
    states["owner"][lanes] = _DEAD_OWNER
    states["sequence"][lanes] = 1
    states["blocks"][lanes] = np.isin(staged["operation"], (AMEND, CLEAR))
    states["writes"][lanes] = writes
    states["slot"][lanes] = np.arange(writes)
    return lines
