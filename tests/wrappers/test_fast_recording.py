"""The turn-based and vector recorders store the same bytes on their fast paths as through the general checks."""

from unittest import mock

import numpy as np
import pytest
import supersuit
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList

import marl_replay as mr
from marl_replay.environments import make
from marl_replay.wrappers import turns, vector
from tests.paths import bytes_of, general_path
from tests.play import NUMBER
from tests.wrappers.test_recorders import Turns
from tests.wrappers.test_vector import Tens


def calls_on_the_fast_path(play, kind, general_method):
    """How often `play()` comes to a general method. Its store must be that of the general path."""
    with general_path():
        wanted = bytes_of(play())
    with mock.patch.object(kind, general_method, autospec=True, side_effect=getattr(kind, general_method)) as method:
        assert bytes_of(play()) == wanted
    return method.call_count


def stepped(env, extras=None):
    random = np.random.default_rng(0)
    env.reset(seed=0)
    for _ in range(20):
        if extras:
            env.set_extras({extras: random.random(env.num_envs)})
        env.step(random.integers(3, size=env.num_envs))
    return env.store


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_gymnasium_copies_with_masks_and_extras(mode, as_list):
    def play():
        inner = SyncVectorEnv([lambda n=n: Tens(n) for n in (1, 2, 3, 5, 7, 30)], autoreset_mode=mode)
        inner = DictInfoToList(inner) if as_list else inner
        return stepped(mr.record(inner, capacity=48, extras={"p": NUMBER, "q": NUMBER}), "q")

    assert calls_on_the_fast_path(play, vector._VectorRecorder, "_add") == 0


def test_supersuit_copies():
    def play():
        one = make("simple_spread", max_cycles=6)
        inner = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(one), 5)
        return stepped(mr.record(inner, capacity=40))

    assert calls_on_the_fast_path(play, vector._VectorRecorder, "_add") == 0


def test_in_a_game_only_the_first_and_the_last_turns_are_general():
    def play():
        env = mr.record(make("classic/connect_four", "aec"), capacity=16)
        for _ in range(2):
            env.reset(seed=0)
            for _ in env.agent_iter():
                observation, _, terminated, _, _ = env.last()
                env.step(None if terminated else observation["action_mask"].argmax())
        return env.store

    # The second player's first turn, the winning move and the two closing turns, of 21.
    assert calls_on_the_fast_path(play, turns.Turns, "_store_any_turn") == 2 * 4


def test_a_reward_of_an_agent_that_is_not_recorded_shows_that_the_game_pays():
    class PaysOnlyOthers(Turns):
        def step(self, action):
            super().step(action)
            self.rewards = {agent: reward * (agent == "C") for agent, reward in self.rewards.items()}

    script = [("A", 1, {}), ("A", 2, {"C": 1}), ("A", 3, {"A": 5}), ("A", 4, {})]
    env = mr.record(PaysOnlyOthers(script), capacity=50, agents=["A", "B"])
    env.reset()

    with pytest.warns(UserWarning, match="paid 'A' 0 .* shows 5"):
        for _ in script:
            env.step(1)

    assert mr.AgentSampler(env.store, "A").all().reward.tolist() == [0, 0, 0, 0]


def test_a_game_that_is_put_in_the_place_of_another_is_the_one_that_is_played():
    env = mr.record(Turns([("A", 1, {})]), capacity=50)

    env.env = Turns([("A", 7, {})])
    env.reset()
    env.step(1)

    assert mr.AgentSampler(env.store, "A").all().obs.tolist() == [7]
