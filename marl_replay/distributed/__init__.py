"""A store sharded over Ray actors, for many collectors and one learner. See docs/distributed.md.

It uses the Ray that you have started, and never starts one.
"""

from marl_replay.distributed.samplers import AgentSampler, IndependentSampler, JointSampler
from marl_replay.distributed.service import ShardedStore
from marl_replay.distributed.writer import Writer

__all__ = ["AgentSampler", "IndependentSampler", "JointSampler", "ShardedStore", "Writer"]
