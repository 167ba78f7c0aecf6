"""An environment whose agents act at different times."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class TrafficLights(ParallelEnv):
    """A light chooses how long its phase lasts, 1 to 3 steps, and is asked again when that is over.

    "east" is asked at every step whatever it chooses, so someone always is. Each light sees the time, and is paid -1
    for every step. After `length` steps all are truncated.
    """

    def __init__(self, length: int = 12) -> None:
        self.metadata, self.render_mode = {"name": "traffic_lights_v0"}, None
        self.possible_agents = ["east", "north", "west"]
        self.length = length
        self.state_space = spaces.Box(0, length, (1,), np.float32)
        self._phases = spaces.Discrete(3)

    def observation_space(self, agent: str) -> spaces.Box:
        return self.state_space

    def action_space(self, agent: str) -> spaces.Discrete:
        return self._phases

    def state(self) -> np.ndarray:
        return np.array([self._time], np.float32)

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self._time = 0
        self._switches_at = dict.fromkeys(self.possible_agents, 0)
        self.agents = list(self.possible_agents)
        return {agent: self.state() for agent in self.agents}, {}

    def step(self, actions: dict) -> tuple[dict, dict, dict, dict, dict]:
        for agent in self.agents:
            self._switches_at[agent] = self._time + 1 + (0 if agent == "east" else int(actions[agent]))
        self._time += 1
        is_over = self._time == self.length
        told = [agent for agent, time in self._switches_at.items() if time == self._time or is_over]
        self.agents = [] if is_over else told
        rewards = dict.fromkeys(self.possible_agents, -1.0)
        return {agent: self.state() for agent in told}, rewards, {}, dict.fromkeys(told, is_over), {}
