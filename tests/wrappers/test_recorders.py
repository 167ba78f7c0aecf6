"""Parallel, AEC and Gymnasium recorders at their edges."""

import pickle

import gymnasium
import numpy as np
import pettingzoo
import pytest
import supersuit
from pettingzoo.utils import wrappers
from pettingzoo.utils.conversions import parallel_to_aec, turn_based_aec_to_parallel

import marl_replay as mr
from envs import Counting
from marl_replay.environments import make
from tests.optional import black_death_v4
from tests.play import NUMBER
from tests.reference import tree


def step_all(env, steps=1):
    for _ in range(steps):
        env.step(dict.fromkeys(env.agents, 1))


class Tampered(wrappers.BaseParallelWrapper):
    tamper = None

    def step(self, actions):
        result = self.env.step(actions)
        if self.tamper:
            self.tamper(actions, *result)
        return result


def spoil(actions, observations, rewards, *_):
    rewards["agent_1"] = np.nan


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(("tamper", "error"), [(spoil, ValueError), (interrupt, KeyboardInterrupt)])
def test_a_refused_or_interrupted_step_never_joins_two_episodes(tamper, error):
    env = mr.record(inner := Tampered(Counting()), capacity=50)
    env.reset()
    step_all(env, 2)

    inner.tamper = tamper
    with pytest.raises(error):
        step_all(env)
    inner.tamper = None
    with pytest.raises(RuntimeError, match="reset"):
        step_all(env)
    assert mr.AgentSampler(env.store, "agent_0").all().truncated.tolist() == [False, True]
    env.reset()
    step_all(env)

    batch = mr.AgentSampler(env.store, "agent_0", n_step=5).all()
    assert batch.next_obs[:, 1:].tolist() == [[1, 2], [1, 2], [2, 1]]


@pytest.mark.parametrize("actions", [{"agent_0": 1}, {"agent_0": 1, "agent_1": 4}, {"agent_0": 1, "agent_1": [1, 1]}])
def test_a_bad_action_is_refused_before_the_environment_moves(actions):
    env = mr.record(Counting(agents=2), capacity=50)
    env.reset()

    with pytest.raises(ValueError, match="action of 'agent_1'"):
        env.step(actions)
    step_all(env)

    assert mr.JointSampler(env.store).all().next_obs[:, 0, 2].tolist() == [1, 1]


def test_stray_keys_are_dropped_and_actions_copied_first():
    def tamper(actions, *dicts):
        actions["agent_0"][...] = 3
        for values in dicts:
            values["common"] = values["agent_1"] = values["agent_0"]

    env = mr.record(inner := Tampered(Counting(agents=2, deaths={"agent_1": 0})), capacity=50)
    env.reset()
    step_all(env)
    inner.tamper = tamper
    for _ in range(2):
        assert "common" in env.step({"agent_0": np.array(2)})[0]

    assert mr.JointSampler(env.store).all().action.tolist() == [[1, 2, 2], [1, 0, 0]]


def test_only_some_agents_can_be_recorded():
    env = mr.record(Counting(joins={"agent_1": 1}, deaths={"agent_1": 2}), capacity=50, agents=["agent_1"])
    env.reset()
    step_all(env, 5)

    assert mr.AgentSampler(env.store).all().reward.tolist() == [10101, 10102]


def test_extras_come_from_set_extras_for_one_step():
    env = mr.record(Counting(agents=1), capacity=50, extras={"p": NUMBER})
    env.reset()
    value = np.array(0.5)
    env.set_extras({"agent_0": {"p": value}})
    value[...] = 9
    step_all(env)

    assert mr.AgentSampler(env.store).all().extras["p"].tolist() == [0.5]
    with pytest.raises(ValueError, match="extra 'p' of 'agent_0'"):
        step_all(env)


def test_a_recorder_refuses_to_be_pickled_and_to_step_before_reset():
    env = mr.record(Counting(), capacity=50)
    with pytest.raises(TypeError, match="Record the vector environment"):
        pickle.dumps(env)
    with pytest.raises(RuntimeError, match="reset"):
        env.step({})


def test_an_existing_store_must_fit():
    store = mr.Store.for_env(Counting(), 50, lanes=2)
    for env, options, problem in (
        (Counting(), {"lane": 2}, "lane"),
        (Counting(), {"capacity": 9}, "existing store"),
        (Counting(), {"state": True}, "state_space"),
        (Counting(agents=4), {}, "agent_3"),
        (make("simple_spread"), {}, "observation space of 'agent_0'"),
        (parallel_to_aec(Counting()), {}, "turn_based=True"),
    ):
        with pytest.raises(ValueError, match=problem):
            mr.record(env, store=store, **options)


@pytest.mark.parametrize(
    ("build", "advice"),
    [
        (lambda: supersuit.black_death_v3(make("simple_spread", max_cycles=3)), "beneath that wrapper"),
        (lambda: supersuit.flatten_v0(supersuit.black_death_v3(make("simple_spread", "aec"))), "beneath that wrapper"),
        (
            lambda: supersuit.pettingzoo_env_to_vec_env_v1(black_death_v4(Counting())),
            "beneath that wrapper",
        ),
        (lambda: wrappers.MultiEpisodeParallelEnv(Counting(), 2), "beneath that wrapper"),
        (lambda: turn_based_aec_to_parallel(make("classic/tictactoe", "aec")), "Record the AEC"),
    ],
)
def test_a_wrapper_that_hides_something_is_refused_with_advice(build, advice):
    with pytest.raises(ValueError, match=advice):
        mr.record(build(), capacity=50)


def test_beneath_black_death_the_last_step_is_a_truncation():
    recorder = mr.record(make("simple_spread", max_cycles=3), capacity=50)
    env = supersuit.black_death_v3(recorder)
    env.reset()
    while env.agents:
        step_all(env)

    assert mr.JointSampler(recorder.store).all().truncated.tolist() == [[False, False, True]] * 3


def test_gymnasiums_autoreset_invents_no_step():
    env = mr.record(gymnasium.wrappers.Autoreset(gymnasium.make("CartPole-v1", max_episode_steps=2)), capacity=50)
    seen = [env.reset(seed=0)[0]] + [env.step(0)[0] for _ in range(4)]

    assert (mr.AgentSampler(env.store).all().next_obs == np.array(seen)[[1, 2, 4]]).all()


class Turns(pettingzoo.AECEnv):
    """Follows a script of (agent, observation, rewards paid by its move). The last entry ends the game."""

    def __init__(self, script):
        self.script, self.possible_agents, self.metadata, self.looks = script, ["A", "B", "C"], {}, 0

    def observation_space(self, agent):
        return NUMBER

    def action_space(self, agent):
        return gymnasium.spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.agent_selection = list(self.possible_agents), 0, self.script[0][0]
        self.terminations, self.truncations = dict.fromkeys("ABC", False), dict.fromkeys("ABC", False)
        self.rewards, self._cumulative_rewards = dict.fromkeys("ABC", 0), dict.fromkeys("ABC", 0)
        self.infos = {agent: {} for agent in "ABC"}

    def observe(self, agent):
        self.looks += 1
        return self.script[self.time][1] if self.time < len(self.script) else 99

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self._cumulative_rewards[self.agent_selection] = 0
        self.rewards = {agent: self.script[self.time][2].get(agent, 0) for agent in "ABC"}
        self._accumulate_rewards()
        self.time += 1
        if self.time < len(self.script):
            self.agent_selection = self.script[self.time][0]
        else:
            self.terminations = dict.fromkeys("ABC", True)


def test_a_turn_runs_to_the_same_agents_next_with_all_the_reward_between():
    script = [
        ("A", 1, {"A": 1, "B": 50}),
        ("B", 20, {"A": 2}),
        ("A", 3, {"B": 4}),
        ("B", 40, {"B": 8}),
        ("B", 41, {"A": -1, "C": 5}),
    ]
    env = mr.record(Turns(script), capacity=50)
    env.reset()
    for agent in env.agent_iter():  # Without last().
        env.step(None if env.terminations[agent] else 1)

    batch = mr.AgentSampler(env.store, list("ABC")).all()
    assert (batch.obs.tolist(), batch.next_obs.tolist()) == ([1, 3, 20, 40, 41], [3, 99, 40, 41, 99])
    assert (batch.reward.tolist(), batch.agent_index.tolist()) == ([3, -1, 4, 8, 0], [0, 0, 1, 1, 1])


def test_a_move_that_a_reset_cuts_off_is_no_step():
    env = mr.record(Turns([("A", 1, {}), ("B", 2, {}), ("A", 3, {}), ("B", 4, {}), ("A", 5, {})]), capacity=50)
    env.reset()
    for _ in range(3):
        env.step(0)
    env.reset()

    batch = mr.AgentSampler(env.store, list("AB")).all()
    assert (batch.obs.tolist(), batch.truncated.tolist()) == ([1, 2], [True, True])


def test_what_is_stored_is_what_a_random_observe_showed():
    inner = Turns([("A", 0, {}), ("B", 0, {})] * 2)
    inner.observe = lambda agent, random=np.random.default_rng(0): np.float32(random.random())  # noqa: B008
    env, seen = mr.record(inner, capacity=50), {agent: [] for agent in "ABC"}
    sampler = mr.IndependentSampler(env.store)
    env.reset()
    for agent in env.agent_iter():
        observation, _, over, *_ = env.last()
        assert agent == "C" or observation == env.observe(agent)
        assert over or observation == sampler.latest()[agent].obs
        seen[agent].append(observation)
        env.step(None if over else 0)

    assert [life.obs.tolist() for life in next(env.store.episodes()).lives] == [seen["A"], seen["B"]]


def tictactoe(moves):
    """Breaks at the first `terminated`, and resets."""
    env = mr.record(make("classic/tictactoe", "aec"), capacity=50)
    env.reset()
    for move in moves:
        env.step(move)
    assert env.last()[2]
    env.reset()
    batch = mr.AgentSampler(env.store, env.possible_agents).all()
    return batch, batch.terminated


@pytest.mark.parametrize(
    ("moves", "rewards"), [([0, 3, 1, 4, 2], [1, -1]), ([0, 3, 3], [-1, 0])], ids=["won", "illegal"]
)
def test_a_games_last_moves_are_kept(moves, rewards):
    batch, last = tictactoe(moves)

    assert len(batch.index) == len(moves) and batch.reward[last].tolist() == rewards and not batch.truncated.any()


def test_a_drawn_games_empty_mask_is_all_true():
    batch, last = tictactoe([0, 1, 2, 4, 3, 5, 7, 6, 8])

    assert batch.next_action_mask[last].all() and not batch.next_obs["action_mask"][last].any()
    assert batch.discount[last].tolist() == [0, 0]


def test_the_aec_recorder_returns_what_the_bare_environment_does():
    bare, env = (make("classic/tictactoe", "aec") for _ in range(2))
    env = mr.record(env, capacity=50)
    bare.reset(), env.reset()
    for move in (0, 3, 1, 4, 2, None, None):
        tree(np.testing.assert_array_equal, bare.last()[:4], env.last()[:4])
        bare.step(move), env.step(move)
