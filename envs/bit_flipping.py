"""Each agent flips one of its own bits per step, until they match its goal."""

import numpy as np
from gymnasium import spaces

from marl_replay.envs.drawing import GAP, RIGHT, WRONG, DrawnAsCells


class BitFlipping(DrawnAsCells):
    """The reward is 0 on reaching the goal, which ends that agent's life, and -1 otherwise.

    An episode is cut off after `bits` steps, which is always enough.
    """

    def __init__(self, agents: int = 2, bits: int = 15, render_mode: str | None = None) -> None:
        super().__init__("bit_flipping_v0", render_mode)
        self.possible_agents = [f"agent_{i}" for i in range(agents)]
        self.bits = bits
        self._seen = spaces.Dict(achieved_goal=spaces.MultiBinary(bits), desired_goal=spaces.MultiBinary(bits))
        self._flips = {agent: spaces.Discrete(bits) for agent in self.possible_agents}
        self._random = np.random.default_rng()

    def observation_space(self, agent: str) -> spaces.Dict:
        return self._seen

    def action_space(self, agent: str) -> spaces.Discrete:
        return self._flips[agent]

    @staticmethod
    def compute_terminated(achieved: np.ndarray, goal: np.ndarray, info: object = None) -> np.ndarray:
        return (achieved == goal).all(-1)

    @staticmethod
    def compute_reward(achieved: np.ndarray, goal: np.ndarray, info: object = None) -> np.ndarray:
        return BitFlipping.compute_terminated(achieved, goal) - 1.0

    def cells(self) -> list[np.ndarray]:
        """For each agent: its goal, its bits, and which of them match."""
        rows = []
        for agent, goal in self._goal.items():
            bits = self._state[agent]
            rows += [goal, bits, np.where(bits == goal, RIGHT, WRONG), np.full(self.bits, GAP)]
        return rows[:-1]

    def _observe(self) -> dict:
        return {a: {"achieved_goal": self._state[a].copy(), "desired_goal": self._goal[a].copy()} for a in self.agents}

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        if seed is not None:
            self._random = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self._time = 0
        self._state: dict[str, np.ndarray] = {}
        self._goal: dict[str, np.ndarray] = {}
        for agent in self.agents:
            state = goal = self._random.integers(2, size=self.bits, dtype=np.int8)
            while (state == goal).all():
                goal = self._random.integers(2, size=self.bits, dtype=np.int8)
            self._state[agent], self._goal[agent] = state, goal
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions: dict) -> tuple[dict, dict, dict, dict, dict]:
        self._time += 1
        for agent in self.agents:
            self._state[agent][actions[agent]] ^= 1
        observations = self._observe()
        won = {agent: bool(self.compute_terminated(self._state[agent], self._goal[agent])) for agent in self.agents}
        late = {agent: self._time >= self.bits and not won[agent] for agent in self.agents}
        self.agents = [agent for agent in self.agents if not (won[agent] or late[agent])]
        infos = {agent: {"is_success": success} for agent, success in won.items()}
        return observations, {agent: success - 1.0 for agent, success in won.items()}, won, late, infos
