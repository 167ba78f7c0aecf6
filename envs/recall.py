"""A task that cannot be solved without memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_replay.envs.drawing import RIGHT, WRONG, DrawnAsCells


class Recall(DrawnAsCells):
    """Each of two agents is shown a cue of its own, once. Some steps later both are asked to name theirs.

    An observation has the cue one-hot, or zeros, and then a 1 if the agent is asked. Both get a reward of 1 if both
    are right, so the return is the share of solved episodes. Guessing solves `1 / cues**2` of them.
    """

    def __init__(
        self, cues: int = 3, shortest_wait: int = 4, longest_wait: int = 12, render_mode: str | None = None
    ) -> None:
        super().__init__("recall_v0", render_mode)
        self.possible_agents = ["agent_0", "agent_1"]
        self._waits = range(shortest_wait, longest_wait + 1)
        self._seen = spaces.Box(0, 1, (cues + 1,), np.float32)
        self._choices = {agent: spaces.Discrete(cues) for agent in self.possible_agents}
        self._random = np.random.default_rng()

    def observation_space(self, agent: str) -> spaces.Box:
        return self._seen

    def action_space(self, agent: str) -> spaces.Discrete:
        return self._choices[agent]

    def _observe(self, agent: str) -> np.ndarray:
        observation = np.zeros(self._seen.shape, np.float32)
        observation[self._cues[agent]] = self._time == 0
        observation[-1] = self._time == self._asked_at
        return observation

    def cells(self) -> list[np.ndarray]:
        """What each agent sees, and at the end its answer."""
        rows = {agent: self._observe(agent) for agent in self.possible_agents}
        for agent, answer in self._answers.items():
            rows[agent][answer] = RIGHT if answer == self._cues[agent] else WRONG
        return list(rows.values())

    def _for_all(self, make: Callable[[str], Any]) -> dict:
        return {agent: make(agent) for agent in self.possible_agents}

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        if seed is not None:
            self._random = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self._cues = self._for_all(lambda agent: self._random.integers(self._choices[agent].n))
        self._asked_at = self._random.choice(self._waits)
        self._time = 0
        self._answers: dict[str, int] = {}
        return self._for_all(self._observe), self._for_all(lambda _: {})

    def step(self, actions: dict) -> tuple[dict, dict, dict, dict, dict]:
        is_over = bool(self._time == self._asked_at)
        is_solved = is_over and all(actions[agent] == cue for agent, cue in self._cues.items())
        self._time += 1
        if is_over:
            self.agents = []
            self._answers = dict(actions)
        rewards = dict.fromkeys(self.possible_agents, float(is_solved))
        terminations = dict.fromkeys(self.possible_agents, is_over)
        truncations = dict.fromkeys(self.possible_agents, False)
        return self._for_all(self._observe), rewards, terminations, truncations, self._for_all(lambda _: {})
