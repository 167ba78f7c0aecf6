"""Sampling: which steps, which windows, and the batch that holds them."""

from marl_replay.sampling.batch import Batch
from marl_replay.sampling.options import Hindsight, Priority
from marl_replay.sampling.samplers import AgentSampler, IndependentSampler, JointSampler, Sampler

__all__ = ["AgentSampler", "Batch", "Hindsight", "IndependentSampler", "JointSampler", "Priority", "Sampler"]
