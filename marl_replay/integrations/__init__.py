"""Replay buffers for other trainers. A trainer is imported only when a name of its adapter is first used."""

from marl_replay.integrations import agilerl, sb3, torchrl

__all__ = ["agilerl", "sb3", "torchrl"]
