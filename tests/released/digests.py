"""Checksums of batches, over the fields that the first release had."""

import hashlib

import numpy as np

FIELDS = ["obs", "action_mask", "state", "prev_action", "delayed_obs", "recent_actions", "augmented_obs"]
FIELDS += [f"next_{name}" for name in FIELDS]
FIELDS += ["action", "reward", "terminated", "truncated", "discount", "extras", "alive", "next_alive", "team_discount"]
FIELDS += ["index", "weight", "agent_index", "valid", "first", "relabeled"]
TRAJECTORY = ["obs", "action_mask", "state", "prev_action", "valid"]


def described(value):
    """The structure, dtypes, shapes and bytes of a value."""
    if isinstance(value, dict):
        return [(key, described(part)) for key, part in value.items()]
    if isinstance(value, tuple | list):
        return [described(part) for part in value]
    if value is None:
        return None
    array = np.asarray(value)
    return array.dtype.str, array.shape, array.tolist() if array.dtype == object else array.tobytes()


def digest(value):
    return hashlib.sha256(repr(described(value)).encode()).hexdigest()[:16]


def read(batch, name):
    try:
        return getattr(batch, name)
    except ValueError:
        return "differs between the agents"


def contents(batch):
    """Each field of the whole batch, of each agent's part, and of their trajectories."""
    found = []
    for part in [batch, *(batch[agent] for agent in batch.agents)]:
        found.append({name: read(part, name) for name in FIELDS})
        if part.valid is not None and len(batch.agents) == len(part.agents) and part.trajectory is not None:
            found.append({name: read(part.trajectory, name) for name in TRAJECTORY})
    return found
