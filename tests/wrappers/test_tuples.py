"""Gymnasium environments with a Tuple of agents."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import marl_replay as mr
from tests.compare import compare_samplers
from tests.play import NUMBER
from tests.reference import Log

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
NAMES = ["a", "b"]
REAL = {
    "foraging": lambda: gymnasium.make("lbforaging:Foraging-5x5-2p-1f-v3", max_episode_steps=15),
    "warehouse": lambda: gymnasium.make("rware:rware-tiny-2ag-v2", max_steps=15),
}


class Pair(gymnasium.Env):
    """Two agents with spaces of their own count the time. The episode ends when the first chooses 2."""

    observation_space = spaces.Tuple([NUMBER, spaces.Box(0, 99, (2,))])
    action_space = spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2)])

    def __init__(self, shares_reward=True, second_dies_at=None):
        self.shares_reward, self.second_dies_at = shares_reward, second_dies_at

    def _shown(self):
        masks = np.arange(3) != self.time % 3, np.arange(2) == self.time % 2
        info = {"action_mask": masks, "own": (self.time, -self.time), "everyones": self.time / 2}
        return (np.float32(self.time), np.full(2, self.time + 10, np.float32)), info

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self._shown()

    def step(self, action):
        self.time += 1
        seen, info = self._shown()
        ends = bool(action[0] == 2)
        if self.second_dies_at:
            ends = (ends, ends or self.time >= self.second_dies_at)
        return seen, self.time if self.shares_reward else [self.time, -self.time], ends, self.time == 4, info


def by_name(value):
    return dict(zip(NAMES, value if isinstance(value, list | tuple) else [value] * 2, strict=True))


class Logged(gymnasium.Wrapper):
    """Beneath everything else, it logs what one copy does."""

    def __init__(self, env, logs, lane=0):
        super().__init__(env)
        self.logs, self.lane = logs, lane

    def _infos(self, info):
        return {name: {key: by_name(value)[name] for key, value in info.items()} for name in NAMES}

    def reset(self, **options):
        seen, info = result = self.env.reset(**options)
        self.logs[0].begin(by_name(seen), self._infos(info), lane=self.lane)
        return result

    def step(self, action):
        *parts, info = result = self.env.step(action)
        self.logs[0].add(*map(by_name, (tuple(action), *parts)), self._infos(info), lane=self.lane)
        return result


@pytest.mark.parametrize(
    "make", [*REAL.values(), Pair, lambda: Pair(shares_reward=False, second_dies_at=2)], ids=[*REAL, "shared", "deaths"]
)
def test_each_name_gets_its_part(make):
    logs, inner = [], make()
    extras = {"own": NUMBER, "everyones": NUMBER} if isinstance(inner, Pair) else None
    env = mr.record(Logged(inner, logs), capacity=70, agents=NAMES, extras=extras)
    logs.append(Log(env.store))
    env.action_space.seed(0)
    for episode in range(8):
        env.reset(seed=episode)
        while logs[0].open:
            env.step(env.action_space.sample())

    compare_samplers(env.store, logs[0], history=2, n_step=3)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_of_them_in_each_autoreset_mode(mode):
    logs = []
    vector = SyncVectorEnv([lambda i=i: Logged(Pair(), logs, i) for i in range(3)], autoreset_mode=mode)
    envs = mr.record(vector, capacity=60, agents=NAMES, extras={"own": NUMBER, "everyones": NUMBER})
    logs.append(Log(envs.store))
    envs.action_space.seed(0)
    envs.reset(seed=0)
    for _ in range(25):
        _, _, terminations, truncations, _ = envs.step(envs.action_space.sample())
        if mode is AutoresetMode.DISABLED and (terminations | truncations).any():
            envs.reset(options={"reset_mask": terminations | truncations})

    compare_samplers(envs.store, logs[0], history=2, n_step=3)


@pytest.mark.parametrize("name", REAL)
def test_a_vector_with_a_reward_for_each_agent_holds_what_its_copies_would(name):
    vector = AsyncVectorEnv([REAL[name]] * 2, autoreset_mode=AutoresetMode.SAME_STEP, shared_memory=False)
    envs = mr.record(vector, capacity=200, agents=NAMES)
    logs = [Log(envs.store)]
    copies = [Logged(REAL[name](), logs, lane) for lane in range(2)]
    envs.action_space.seed(0)
    envs.reset(seed=5)
    for lane, env in enumerate(copies):
        env.reset(seed=5 + lane)
    for _ in range(40):
        envs.step(actions := envs.action_space.sample())
        for lane, env in enumerate(copies):
            if any(env.step([own[lane] for own in actions])[2:4]):
                env.reset()
    envs.close()

    compare_samplers(envs.store, logs[0], n_step=2)


def test_a_vector_takes_extras_by_agent_and_stores_all_copies_or_none():
    envs = mr.record(SyncVectorEnv([Pair] * 2), capacity=60, agents=NAMES, extras={"p": NUMBER})
    envs.reset()
    envs.set_extras({"a": {"p": [1, 2]}, "b": {"p": [3, 4]}})
    envs.step(([0, 0], [0, 0]))
    with pytest.raises(ValueError, match="action of 'b' holds 2"):
        envs.step(([0, 0], [0, 2]))
    with pytest.raises(ValueError, match="extra 'p' of 'a'"):
        envs.step(([0, 0], [0, 0]))

    assert mr.JointSampler(envs.store).all().extras["p"].tolist() == [[1, 2], [3, 4]]


def test_without_names_the_error_asks_for_them():
    env = mr.record(REAL["foraging"](), capacity=50)
    env.reset(seed=0)

    with pytest.raises(ValueError, match=r"reward or flag for each of 2 agents.*agents=\['agent_0', 'agent_1'\]"):
        env.step((0, 0))


def test_without_names_tuple_spaces_with_one_reward_are_one_agents():
    env = mr.record(Pair(), capacity=50)
    env.reset()
    env.step((0, 1))

    assert [part.tolist() for part in mr.AgentSampler(env.store).all().action] == [[0], [1]]


def test_what_cannot_work_is_refused():
    for env, names in ((Pair(), ["a", "b", "c"]), (gymnasium.make("CartPole-v1"), NAMES)):
        with pytest.raises(ValueError, match="Tuples with a part for each name"):
            mr.record(env, capacity=50, agents=names)
    with pytest.raises(ValueError, match="delay_observations does not work on VMAS or a Tuple"):
        mr.delay_observations(mr.record(Pair(), capacity=50, agents=NAMES), 1)


@pytest.mark.parametrize(
    ("given", "second"),
    [(([0, 1], [1, 0, 1]), [0, 1]), ((([0, 1], [1, 0, 1]), ([1, 0], [1, 0, 1])), [1, 0])],
    ids=["everyone's", "each its own"],
)
def test_the_action_space_tells_whose_a_mask_of_two_parts_is(given, second):
    inner = Pair()
    inner.action_space = spaces.Tuple([spaces.MultiDiscrete([2, 3])] * 2)
    inner.reset = lambda **_: (inner.observation_space.sample(), {"action_mask": given})
    env = mr.record(inner, capacity=9, agents=NAMES)
    env.reset()

    two, three = mr.JointSampler(env.store).latest().action_mask

    assert (two.tolist(), three.tolist()) == ([[0, 1], second], [[1, 0, 1]] * 2)
