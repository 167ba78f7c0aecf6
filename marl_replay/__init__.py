"""Replay memory for multi-agent reinforcement learning on PettingZoo."""

from marl_replay import integrations
from marl_replay.batch import Batch, Normalize, gae, lambda_return
from marl_replay.errors import CheckpointError, NotEnoughData
from marl_replay.rings import ColumnStorage
from marl_replay.sampling import (
    AgentSampler,
    Hindsight,
    IndependentSampler,
    JointSampler,
    Mix,
    Priority,
    Recent,
    Sampler,
    Selector,
    Shuffled,
    Steps,
    Subset,
)
from marl_replay.store import Episode, Group, Life, Store
from marl_replay.wrappers import delay_observations, record

__version__ = "0.1.0"

__all__ = [
    "AgentSampler",
    "Batch",
    "CheckpointError",
    "ColumnStorage",
    "Episode",
    "Group",
    "Hindsight",
    "IndependentSampler",
    "JointSampler",
    "Life",
    "Mix",
    "Normalize",
    "NotEnoughData",
    "Priority",
    "Recent",
    "Sampler",
    "Selector",
    "Shuffled",
    "Steps",
    "Store",
    "Subset",
    "delay_observations",
    "gae",
    "integrations",
    "lambda_return",
    "record",
]
