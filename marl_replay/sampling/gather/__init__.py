"""From picks to a batch's values."""

from marl_replay.sampling.gather.outputs import BatchOutputs, Request
from marl_replay.sampling.gather.plan import Block, GatherPlan

__all__ = ["BatchOutputs", "Block", "GatherPlan", "Request"]
