"""Small parallel environments for the examples and tests."""

from marl_replay.envs.bit_flipping import BitFlipping
from marl_replay.envs.counting import Counting
from marl_replay.envs.recall import Recall
from marl_replay.envs.traffic_lights import TrafficLights
from marl_replay.envs.two_step import TwoStep

__all__ = ["BitFlipping", "Counting", "Recall", "TrafficLights", "TwoStep"]
