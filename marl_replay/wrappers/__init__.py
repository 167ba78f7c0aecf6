"""Wrappers that turn an environment's calls into `begin` and `add`, and the one that delays observations."""

from marl_replay.wrappers.delay import delay_observations
from marl_replay.wrappers.recording import record

__all__ = ["delay_observations", "record"]
