"""Putting the shards' draws together into one batch."""

from collections.abc import Sequence

import numpy as np

from marl_replay.distributed.source import Fields
from marl_replay.sampling.form import Form, Per


def pad(form: Form, arrays: Sequence[np.ndarray]) -> None:
    """Fill a batch with padding, which stays where one shard's episodes are shorter than another's."""
    for name, parts in form.fields.items():
        for output in (output for part in parts for output in part.outputs):
            arrays[output][...] = 1 if name.endswith("action_mask") else -1 if name.endswith("_age") else 0


def place(form: Form, arrays: Sequence[np.ndarray], fields: Fields, pool: int, positions: np.ndarray) -> None:
    """Copy one pool's draws from one shard to their `positions` on the batch axis."""
    independent = form.agent_axis and not form.joint
    for name, parts in form.fields.items():
        own = [part for part in parts if pool in part.members] if independent else parts
        for part, leaves in zip(own, fields.get(name, ()), strict=False):
            for number, source in zip(part.outputs, leaves, strict=True):
                per, target = form.outputs[number].per, arrays[number]
                if independent:
                    target = target[part.members.index(pool)]
                elif form.joint and per is Per.CELL:
                    target, source = target.swapaxes(0, 1), source.swapaxes(0, 1)
                if form.timed and per in (Per.CELL, Per.TEAM_CELL):
                    time = 2 if form.joint and per is Per.CELL else 1
                    target = target[(slice(None),) * time + (slice(source.shape[time]),)]
                target[positions] = source
