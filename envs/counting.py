"""An environment whose every value tells where it came from, so that a test can read a batch by eye."""

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Counting(ParallelEnv):
    """Agent `i` sees `[i, episode, step]`, and is paid `10000 * i + 100 * episode + step` for that step.

    The state is `[episode, step]`. Episodes count from 1, anew after a seeded reset; steps count from 0.

    Args:
        length: steps until everyone alive is truncated.
        deaths: agent -> the step in which it terminates.
        joins: agent -> the first step in which it acts, if not 0.
    """

    def __init__(
        self,
        agents: int = 3,
        length: int = 5,
        deaths: Mapping[str, int] | None = None,
        joins: Mapping[str, int] | None = None,
    ) -> None:
        self.metadata, self.render_mode = {"name": "counting_v0"}, None
        self.possible_agents = [f"agent_{i}" for i in range(agents)]
        self.length, self.deaths, self.joins = length, dict(deaths or {}), dict(joins or {})
        self.state_space = spaces.Box(0, np.inf, (2,), np.float32)
        self._seen = spaces.Box(0, np.inf, (3,), np.float32)
        self._choices = {agent: spaces.Discrete(4) for agent in self.possible_agents}
        self._episode = self._time = 0

    def observation_space(self, agent: str) -> spaces.Box:
        return self._seen

    def action_space(self, agent: str) -> spaces.Discrete:
        return self._choices[agent]

    def state(self) -> np.ndarray:
        return np.array([self._episode, self._time], np.float32)

    def _observe(self, agents: list[str]) -> dict:
        return {a: np.array([self.possible_agents.index(a), self._episode, self._time], np.float32) for a in agents}

    def _joining(self) -> list[str]:
        return [agent for agent in self.possible_agents if self.joins.get(agent, 0) == self._time < self.length]

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self._episode, self._time = self._episode + 1 if seed is None else 1, 0
        self.agents = self._joining()
        return self._observe(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions: dict) -> tuple[dict, dict, dict, dict, dict]:
        base, acted = 100 * self._episode + self._time, self.agents
        died = {agent for agent in acted if self.deaths.get(agent) == self._time}
        self._time += 1
        told = acted + self._joining()
        rewards = {a: float(10000 * self.possible_agents.index(a) + base) if a in acted else 0.0 for a in told}
        terminations = {agent: agent in died for agent in told}
        truncations = {agent: self._time >= self.length and agent not in died for agent in told}
        self.agents = [agent for agent in told if not (terminations[agent] or truncations[agent])]
        return self._observe(told), rewards, terminations, truncations, {agent: {} for agent in told}
