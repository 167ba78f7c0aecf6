"""Sampling: select steps, expand them into windows, relabel their goals, and gather them into a batch."""

from marl_replay.batch import Batch
from marl_replay.sampling.episodes import count_episodes
from marl_replay.sampling.goals import GoalFunction, Hindsight, ask, earliest_goal
from marl_replay.sampling.options import Options, checked_options, delay_of
from marl_replay.sampling.prefetch import Prefetcher
from marl_replay.sampling.sampler import Sampler, transformed
from marl_replay.sampling.samplers import AgentSampler, IndependentSampler, JointSampler
from marl_replay.sampling.selectors import (
    Prioritized,
    Priority,
    Recent,
    Selector,
    Shuffled,
    Steps,
    Subset,
    checked_update,
    importance_weights,
)

__all__ = [
    "AgentSampler",
    "Batch",
    "GoalFunction",
    "Hindsight",
    "IndependentSampler",
    "JointSampler",
    "Options",
    "Prefetcher",
    "Prioritized",
    "Priority",
    "Recent",
    "Sampler",
    "Selector",
    "Shuffled",
    "Steps",
    "Subset",
    "ask",
    "checked_options",
    "checked_update",
    "count_episodes",
    "delay_of",
    "earliest_goal",
    "importance_weights",
    "transformed",
]
