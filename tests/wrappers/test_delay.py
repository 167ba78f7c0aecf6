"""The wrapper's observation, `latest()` and the sampled `augmented_obs` are one and the same."""

import gymnasium
import numpy as np
import pytest

import marl_replay as mr
from envs import Counting
from marl_replay.environments import make
from tests.wrappers.logs import legal_action

OPTIONS = [{"delay": 0}, {"delay": 2}, {"delay": 1, "history": 3}, {"delay": 3, "history": 2, "padding": "repeat"}]


class Watch:
    """Notes what each agent is shown before and after its steps."""

    def __init__(self, env, options, **recording):
        self.env = mr.delay_observations(mr.record(env, capacity=200, **recording), **options)
        self.samplers = {agent: mr.AgentSampler(self.env.store, agent, **options) for agent in self.env.store.agents}
        self.shown = {agent: ([], []) for agent in self.samplers}

    def see(self, agent, observation, over):
        before, after = self.shown[agent]
        if len(before) > len(after):
            after.append(observation)
        if not over:
            assert (
                observation.dtype == np.float32 and (observation == self.samplers[agent].latest().augmented_obs).all()
            )
            before.append(observation)

    def check(self):
        for agent, (before, after) in self.shown.items():
            batch = self.samplers[agent].all()
            assert np.array_equal(batch.augmented_obs, before) and np.array_equal(batch.next_augmented_obs, after)


@pytest.mark.parametrize("options", [*OPTIONS, {"delay": {"agent_0": 0, "agent_1": 1, "agent_2": 4}}], ids=str)
def test_parallel(options):
    watch = Watch(Counting(length=7, deaths={"agent_1": 3}, joins={"agent_2": 2}), options)
    for _ in range(2):
        seen, _ = watch.env.reset()
        while True:
            for agent, observation in seen.items():
                watch.see(agent, observation, agent not in watch.env.agents)
            if not watch.env.agents:
                break
            seen = watch.env.step({agent: watch.env.action_space(agent).sample() for agent in watch.env.agents})[0]
    watch.check()


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_aec_with_the_current_mask_in_the_infos(options):
    watch = Watch(make("classic/connect_four", "aec"), options)
    for _ in range(2):
        watch.env.reset()
        for agent in watch.env.agent_iter():
            observation, _, over, _, info = watch.env.last()
            watch.see(agent, observation, over)
            assert over or (info["action_mask"] == watch.samplers[agent].latest().action_mask).all()
            watch.env.step(None if over else legal_action(watch.env.action_space(agent), observation, info))
    watch.check()


@pytest.mark.parametrize("name", ["Pendulum-v1", "FrozenLake-v1"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_gymnasium(options, name):
    watch = Watch(gymnasium.make(name, max_episode_steps=6), options)
    for _ in range(2):
        (observation, _), ends = watch.env.reset(), []
        watch.see("agent_0", observation, False)
        while not any(ends):
            observation, _, *ends, _ = watch.env.step(watch.env.action_space.sample())
            watch.see("agent_0", observation, any(ends))
    watch.check()


def test_the_late_observation_comes_first_then_the_actions_since():
    env = mr.delay_observations(Counting(agents=1), 2)
    env.reset()

    seen = [env.step({"agent_0": action})[0]["agent_0"].tolist() for action in (3, 1, 2)]

    assert seen[0] == [0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 1] and seen[2] == [0, 1, 1, 0, 1, 0, 0, 0, 0, 1, 0]
