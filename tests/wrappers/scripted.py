"""A parallel environment that returns what it is told to."""

from gymnasium import spaces
from pettingzoo import ParallelEnv

import marl_replay as mr
from tests.play import NUMBER


class Scripted(ParallelEnv):
    """Each step is `(env.agents after it, observations, rewards, terminations, truncations)`."""

    def __init__(self, first, *steps, seen=NUMBER):
        self.possible_agents, self.metadata = ["a", "b"], {}
        self.first, self.steps, self.seen = first, steps, seen

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.first), 0
        return self.first, {}

    def step(self, actions):
        agents, *result = self.steps[self.time]
        self.agents, self.time = list(agents), self.time + 1
        return *result, {}


def play(inner, **options):
    """Whoever has just seen something, and is listed, acts. Its action is the time."""
    env = mr.record(inner, capacity=50, **options)
    seen, _ = env.reset()
    for time in range(len(inner.steps)):
        seen = env.step({agent: time % 3 for agent in env.agents if agent in seen})[0]
    return env.store


def steps_of(store, agent):
    """`(obs, reward, next_obs, discount)` of each step, with a gamma of 0.5."""
    batch = mr.AgentSampler(store, agent, gamma=0.5).all()
    return list(zip(*(x.tolist() for x in (batch.obs, batch.reward, batch.next_obs, batch.discount)), strict=True))
