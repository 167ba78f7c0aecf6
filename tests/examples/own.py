"""Environments as users write them, one of each kind. In each, an agent is shown a door, and is paid 1 for taking it.

Every one raises an error for an action that is illegal, or not of its space.
"""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

DOORS = 4
STEPS = 5


class Doors:
    """Doors are numbered from `start`. The one after the right one is locked."""

    metadata = {"name": "doors", "render_modes": ["rgb_array"], "render_fps": 50}  # noqa: RUF012

    def __init__(self, render_mode=None, start=0):
        self.render_mode = render_mode
        self.choices = spaces.Discrete(DOORS, start=start)
        self.seen = spaces.Dict(door=spaces.Discrete(DOORS), clock=spaces.Box(0, 1, (1,), np.float64))
        self.random = np.random.default_rng()

    def begin(self, seed):
        self.random = self.random if seed is None else np.random.default_rng(seed)
        self.time = -1
        self.advance()

    def advance(self):
        self.time += 1
        self.door = int(self.random.integers(DOORS))

    def view(self):
        return {"door": self.door, "clock": np.array([self.time / 10])}

    def mask(self):
        return (np.arange(DOORS) != (self.door + 1) % DOORS).astype(np.int8)

    def pay(self, action):
        assert (
            isinstance(action, int | np.integer) and action in self.choices and self.mask()[action - self.choices.start]
        )
        return int(action - self.choices.start == self.door)

    def render(self):
        picture = np.zeros((20, 10 * DOORS, 3), np.uint8)
        picture[:10, 10 * self.door : 10 * self.door + 10] = 255
        picture[10:, : self.time] = 128
        return picture


class Parallel(Doors, ParallelEnv):
    """Masks are in the observations. "early" dies after 2 steps, so the best mean return is 3.5."""

    def __init__(self, **options):
        super().__init__(**options)
        self.possible_agents = ["early", ("late", 1)]
        self.masked = spaces.Dict(observation=self.seen, action_mask=spaces.MultiBinary(DOORS))

    def observation_space(self, agent):
        return self.masked

    def action_space(self, agent):
        return self.choices

    def views(self, agents):
        return {agent: {"observation": self.view(), "action_mask": self.mask()} for agent in agents}

    def reset(self, seed=None, options=None):
        self.begin(seed)
        self.agents = list(self.possible_agents)
        return self.views(self.agents), {}

    def step(self, actions):
        assert list(actions) == self.agents
        rewards = {agent: self.pay(action) for agent, action in actions.items()}
        self.advance()
        died = {agent: agent == "early" and self.time == 2 for agent in actions}
        self.agents = [agent for agent in actions if not died[agent] and self.time < STEPS]
        return self.views(actions), rewards, died, dict.fromkeys(actions, self.time == STEPS), {}


class InTurns(Doors, AECEnv):
    """Masks are in the infos. "first" has 3 moves, and "second" has 2."""

    def __init__(self, **options):
        super().__init__(**options)
        self.possible_agents = ["first", "second"]

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.choices

    def observe(self, agent):
        return self.view()

    def reset(self, seed=None, options=None):
        self.begin(seed)
        self.agents = list(self.possible_agents)
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.truncations = dict.fromkeys(self.agents, False)
        self.show()

    def show(self):
        self.agent_selection = self.agents[self.time % 2]
        self.terminations = dict.fromkeys(self.agents, self.time == STEPS)
        self.infos = {agent: {"action_mask": self.mask()} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self._cumulative_rewards[mover] = 0
        self.rewards = {**dict.fromkeys(self.agents, 0), mover: self.pay(action)}
        self._accumulate_rewards()
        self.advance()
        self.show()


class FlagsAll(Parallel):
    """It ends everyone through "__all__", and never empties `agents`."""

    def step(self, actions):
        observations, rewards, died, _, infos = super().step(actions)
        self.agents = self.agents or list(actions)
        return observations, rewards, died, {"__all__": self.time == STEPS}, infos


class WithAbsentAgent(Parallel):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        self.agents = ["early"]
        return self.views(self.agents), {}


class WithPauses(Parallel):
    """Each step is followed by two in which nobody is asked."""

    def reset(self, seed=None, options=None):
        self.pause = 0
        return super().reset(seed)

    def step(self, actions):
        if not self.pause:
            self.result = super().step(actions)
            self.coming = self.agents
        self.pause = (self.pause + 1) % 3
        self.agents = [] if self.pause else self.coming
        return ({}, {}, {}, {}, {}) if self.pause else self.result


class NeverClears(InTurns):
    def step(self, action):
        totals = dict(self._cumulative_rewards)
        super().step(action)
        if action is not None:
            self._cumulative_rewards = {agent: total + self.rewards[agent] for agent, total in totals.items()}


class KeepsTheDead(InTurns):
    def _was_dead_step(self, action):
        pass


class SometimesNoMove(InTurns):
    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.terminations = dict.fromkeys(self.agents, self.door == 0)


class Single(Doors, gymnasium.Env):
    """Masks are in the infos. The best return is 5."""

    def __init__(self, steps=STEPS, **options):
        super().__init__(**options)
        self.steps = steps
        self.observation_space = self.seen
        self.action_space = self.choices

    def info(self):
        return {"action_mask": self.mask()}

    def reset(self, *, seed=None, options=None):
        self.begin(seed)
        return self.view(), self.info()

    def step(self, action):
        reward = self.pay(action)
        self.advance()
        return self.view(), reward, False, self.time == self.steps, self.info()


class Pair(Single):
    """A Tuple of two agents with one reward. The first ends at its second step."""

    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Tuple([self.seen] * 2)
        self.action_space = spaces.Tuple([self.choices] * 2)

    def reset(self, *, seed=None, options=None):
        return (super().reset(seed=seed)[0],) * 2, {}

    def step(self, actions):
        seen, reward, _, is_late, _ = super().step(actions[1])
        return (seen, seen), reward, [self.time >= 2, False], [False, is_late], {}


class Continuous(Single):
    """An action is a place from 10 to 20 in each of `[2, 1]` dimensions. Door `d` is at `12 + 2 * d` in all."""

    def __init__(self, **options):
        super().__init__(**options)
        self.action_space = spaces.Box(10, 20, (2, 1), np.float64)

    def info(self):
        return {}

    def pay(self, action):
        assert action.dtype == np.float64 and action in self.action_space
        return 1 - np.abs(action - (12 + 2 * self.door)).mean() / 2


class Strays(Single):
    def __init__(self, clock):
        super().__init__()
        self.clock = float(clock)

    def view(self):
        return {"door": self.door, "clock": np.array([self.clock if self.time == 3 else 0])}


class Dials(Continuous):
    def __init__(self):
        super().__init__()
        self.action_space = spaces.MultiDiscrete([2, 2])


class WithWindow(Single):
    def __init__(self, **options):
        super().__init__(**options)
        self.metadata = {**self.metadata, "render_modes": ["human", "rgb_array"]}

    def render(self):
        print(f"{self.render_mode} at {self.time}")


def without_render_mode():
    return Single()


def vector():
    return gymnasium.make_vec("CartPole-v1", 2)
