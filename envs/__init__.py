"""Small parallel environments for the examples and tests. They are not installed with the package."""

from envs.bit_flipping import BitFlipping
from envs.counting import Counting
from envs.recall import Recall
from envs.traffic_lights import TrafficLights
from envs.two_step import TwoStep

__all__ = ["BitFlipping", "Counting", "Recall", "TrafficLights", "TwoStep"]
