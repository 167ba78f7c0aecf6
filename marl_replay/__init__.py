"""Replay memory for multi-agent reinforcement learning on PettingZoo."""

from marl_replay.errors import CheckpointError, NotEnoughData
from marl_replay.sampling import AgentSampler, Batch, Hindsight, IndependentSampler, JointSampler, Priority, Sampler
from marl_replay.store import Episode, Group, Life, Store
from marl_replay.wrappers import delay_observations, record

__version__ = "0.1.0"

__all__ = [
    "AgentSampler",
    "Batch",
    "CheckpointError",
    "Episode",
    "Group",
    "Hindsight",
    "IndependentSampler",
    "JointSampler",
    "Life",
    "NotEnoughData",
    "Priority",
    "Sampler",
    "Store",
    "delay_observations",
    "record",
]
