"""Sampling: select steps, expand them into windows, relabel their goals, and gather them into a batch."""

from marl_replay.batch import Batch
from marl_replay.sampling.episodes import count_episodes, list_episodes
from marl_replay.sampling.fetching import Fetcher
from marl_replay.sampling.gather import TimeFirst
from marl_replay.sampling.goals import GoalFunction, Hindsight, ask, choose_goals_of_arrays
from marl_replay.sampling.mix import Mix
from marl_replay.sampling.options import DEFAULT_GAMMA, Options, checked_options, delay_of
from marl_replay.sampling.prefetch import Prefetcher
from marl_replay.sampling.sampler import DAMAGED_STATE, Sampler, parts_of, transformed
from marl_replay.sampling.samplers import AgentSampler, IndependentSampler, JointSampler
from marl_replay.sampling.selectors import (
    MOST_PRIORITY,
    NO_PRIORITIES,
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
    "DAMAGED_STATE",
    "DEFAULT_GAMMA",
    "MOST_PRIORITY",
    "NO_PRIORITIES",
    "AgentSampler",
    "Batch",
    "Fetcher",
    "GoalFunction",
    "Hindsight",
    "IndependentSampler",
    "JointSampler",
    "Mix",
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
    "TimeFirst",
    "ask",
    "checked_options",
    "checked_update",
    "choose_goals_of_arrays",
    "count_episodes",
    "delay_of",
    "importance_weights",
    "list_episodes",
    "parts_of",
    "transformed",
]
