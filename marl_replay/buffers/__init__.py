"""Five classic replay-buffer interfaces, each a thin adapter over one `Store`. See docs/classic-buffers.md."""

from marl_replay.buffers.delayed import DelayedBuffer
from marl_replay.buffers.hindsight import HindsightBuffer, hindsight_sampler
from marl_replay.buffers.multi_agent import MultiAgentBuffer
from marl_replay.buffers.n_step import NStepBuffer
from marl_replay.buffers.single_agent import SingleAgentBuffer

__all__ = [
    "DelayedBuffer",
    "HindsightBuffer",
    "MultiAgentBuffer",
    "NStepBuffer",
    "SingleAgentBuffer",
    "hindsight_sampler",
]
