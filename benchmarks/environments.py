"""Environments that cost next to nothing, so that the time around them is the recorder's or the peer's glue."""

import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

AGENTS = 6
SIZE = 40
ACTIONS = 10
EPISODE = 50
NAMES = [f"agent_{i}" for i in range(AGENTS)]
SEEN = spaces.Box(-np.inf, np.inf, (SIZE,), np.float32)
CHOICES = spaces.Discrete(ACTIONS)


class Turns(pettingzoo.AECEnv):
    """The agents move in turn. An observation begins with the number of moves so far, and has a mask beside it."""

    possible_agents = NAMES
    metadata = {"name": "turns"}  # noqa: RUF012
    _seen = spaces.Dict(observation=SEEN, action_mask=spaces.Box(0, 1, (ACTIONS,), np.int8))

    def observation_space(self, agent):
        return self._seen

    def action_space(self, agent):
        return CHOICES

    def reset(self, seed=None, options=None):
        self.agents = list(NAMES)
        self.rewards = dict.fromkeys(NAMES, 0.0)
        self._cumulative_rewards = dict.fromkeys(NAMES, 0.0)
        self.terminations = dict.fromkeys(NAMES, False)
        self.truncations = dict.fromkeys(NAMES, False)
        self.infos = {name: {} for name in NAMES}
        self.agent_selection = NAMES[0]
        self.moves = 0

    def observe(self, agent):
        observation = np.zeros(SIZE, np.float32)
        observation[0] = self.moves
        return {"observation": observation, "action_mask": np.ones(ACTIONS, np.int8)}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            self._was_dead_step(action)
            return
        self.moves += 1
        self.rewards = {**dict.fromkeys(NAMES, 0.0), agent: 1.0}
        self._cumulative_rewards[agent] = 1.0
        self.agent_selection = NAMES[self.moves % AGENTS]
        if self.moves == AGENTS * EPISODE:
            self.terminations = dict.fromkeys(NAMES, True)


class Copies(gymnasium.vector.VectorEnv):
    """Copies whose episodes end at different times, and begin again in the same step. An observation has its age."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_observation_space = SEEN
    single_action_space = CHOICES

    def __init__(self, copies: int, has_masks: bool):
        self.num_envs = copies
        self.observation_space = gymnasium.vector.utils.batch_space(SEEN, copies)
        self.action_space = gymnasium.vector.utils.batch_space(CHOICES, copies)
        self._masks = {"action_mask": np.ones((copies, ACTIONS), np.int8), "_action_mask": np.ones(copies, bool)}
        self._masks = self._masks if has_masks else {}
        self._first_ages = np.random.default_rng(0).integers(EPISODE, size=copies)
        self._results = [self._result(time) for time in range(EPISODE)]

    def _observations(self, ages):
        return np.repeat(ages[:, None], SIZE, 1).astype(np.float32)

    def _result(self, time):
        ages = (self._first_ages + time) % EPISODE
        ends = ages == 0
        infos = dict(self._masks)
        if ends.any():
            final = np.full(self.num_envs, None)
            for copy in np.flatnonzero(ends):
                final[copy] = np.full(SIZE, EPISODE, np.float32)
            own = {**self._masks, "_action_mask": ends} if self._masks else {}
            infos |= {"final_obs": final, "_final_obs": ends, "final_info": own, "_final_info": ends}
        return self._observations(ages), np.ones(self.num_envs), ends, np.zeros(self.num_envs, bool), infos

    def reset(self, *, seed=None, options=None):
        self._time = 0
        return self._observations(self._first_ages), dict(self._masks)

    def step(self, actions):
        self._time += 1
        return self._results[self._time % EPISODE]


class Teams(gymnasium.vector.VectorEnv):
    """`Copies` in SuperSuit's way: an entry for each agent of each copy, and a list of infos."""

    def __init__(self, copies: int, has_masks: bool):
        self.num_envs = copies * AGENTS
        self.observation_space = SEEN
        self.action_space = CHOICES
        self._one_agent = Copies(copies, has_masks)
        self._one_agent.reset()
        self._results = [self._result(*self._one_agent.step(None)) for _ in range(EPISODE)]

    def _infos(self, infos):
        masks = infos.get("action_mask")
        finals = infos.get("final_obs")
        listed = [{} for _ in range(self.num_envs)]
        for entry, info in enumerate(listed):
            if masks is not None:
                info["action_mask"] = masks[entry // AGENTS].copy()
            if finals is not None and finals[entry // AGENTS] is not None:
                info["terminal_observation"] = finals[entry // AGENTS].copy()
        return listed

    def _result(self, *result):
        return *(array.repeat(AGENTS, 0) for array in result[:-1]), self._infos(result[-1])

    def reset(self, seed=None, options=None):
        self._time = -1
        observations, infos = self._one_agent.reset()
        return observations.repeat(AGENTS, 0), self._infos(infos)

    def step(self, actions):
        self._time += 1
        return self._results[self._time % EPISODE]
