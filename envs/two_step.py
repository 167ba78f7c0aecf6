"""The two-step game of the QMIX paper, whose best return an additive value cannot represent."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_replay.envs.drawing import DrawnAsCells

_PAYOFFS = {1: [[7, 7], [7, 7]], 2: [[0, 1], [1, 8]]}


class TwoStep(DrawnAsCells):
    """The first agent's first action chooses a matrix game: a safe one that pays 7, or a risky one that can pay 8.

    Both agents see which stage it is, one-hot, and both get the payoff.
    """

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__("two_step_v0", render_mode)
        self.possible_agents = ["agent_0", "agent_1"]
        self.state_space = spaces.Box(0, 1, (3,), np.float32)
        self._choices = {agent: spaces.Discrete(2) for agent in self.possible_agents}

    def observation_space(self, agent: str) -> spaces.Box:
        return self.state_space

    def action_space(self, agent: str) -> spaces.Discrete:
        return self._choices[agent]

    def state(self) -> np.ndarray:
        return np.eye(3, dtype=np.float32)[self._stage]

    def cells(self) -> list[np.ndarray]:
        """The stage."""
        return [self.state()]

    def _for_all(self, make: Callable[[], Any]) -> dict:
        return {agent: make() for agent in self.possible_agents}

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self.agents = list(self.possible_agents)
        self._stage = 0
        return self._for_all(self.state), self._for_all(dict)

    def step(self, actions: dict) -> tuple[dict, dict, dict, dict, dict]:
        first, second = (int(actions[agent]) for agent in self.possible_agents)
        over = self._stage > 0
        reward = float(_PAYOFFS[self._stage][first][second]) if over else 0.0
        if over:
            self.agents = []
        else:
            self._stage = 1 + first
        rewards = dict.fromkeys(self.possible_agents, reward)
        terminations = dict.fromkeys(self.possible_agents, over)
        truncations = dict.fromkeys(self.possible_agents, False)
        return self._for_all(self.state), rewards, terminations, truncations, self._for_all(dict)
