"""From picks to a batch's values."""

from marl_replay.sampling.gather.outputs import BatchOutputs, Request
from marl_replay.sampling.gather.plan import Block, GatherPlan
from marl_replay.sampling.gather.time_first import TimeFirst

__all__ = ["BatchOutputs", "Block", "GatherPlan", "Request", "TimeFirst"]
