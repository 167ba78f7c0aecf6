"""For AgileRL: an environment that keeps its final observations, and a memory that stores them."""

from typing import TYPE_CHECKING

from marl_replay.common import lazy_names

if TYPE_CHECKING:
    from marl_replay.integrations.agilerl.buffer import ReplayBuffer
    from marl_replay.integrations.agilerl.environments import KeepFinalObservation, VectorEnv

__all__ = ["KeepFinalObservation", "ReplayBuffer", "VectorEnv"]
__getattr__ = lazy_names(
    __name__,
    "agilerl",
    "agilerl",
    {"ReplayBuffer": "buffer", "KeepFinalObservation": "environments", "VectorEnv": "environments"},
)
