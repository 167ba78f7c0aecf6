"""Stable-Baselines3's own algorithms, on their own buffers and on ours."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import supersuit
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv, FakeImageEnv, SimpleMultiObsEnv
from stable_baselines3.common.vec_env import VecNormalize

import marl_replay as mr
from marl_replay.environments import make
from marl_replay.integrations.sb3 import HerReplayBuffer, ReplayBuffer

SMALL = {"buffer_size": 2000, "learning_starts": 20, "batch_size": 8, "seed": 3, "train_freq": 10}
# A policy that stays as it is, and needs none of the random numbers that a stock buffer takes for its draws.
FROZEN = {sb3.DQN: {"exploration_final_eps": 1.0}, sb3.SAC: {}, sb3.TD3: {}}


def bits(continuous=False):
    return BitFlippingEnv(4, continuous=continuous, max_steps=6)


def spread():
    copies = supersuit.pettingzoo_env_to_vec_env_v1(make("simple_spread", max_cycles=7))
    env = supersuit.concat_vec_envs_v1(copies, 2, base_class="stable_baselines3")
    env.venv.reset(seed=0)
    env.seed = lambda seed: None  # SuperSuit lacks it.
    return env


def maze():
    env = SimpleMultiObsEnv(random_start=False)
    env.state_mapping = [{"vec": np.full(5, n, float), "img": np.full((1, 64, 64), n, np.uint8)} for n in range(16)]
    env.observation_space["img"] = spaces.Box(0, 255, (1, 64, 64), np.uint8)
    return env


CASES = {
    "DQN": (sb3.DQN, lambda: make_vec_env("CartPole-v1")),
    "SAC, three copies": (sb3.SAC, lambda: make_vec_env("Pendulum-v1", 3, env_kwargs={"max_episode_steps": 9})),
    "TD3, normalised": (
        sb3.TD3,
        lambda: VecNormalize(make_vec_env("Pendulum-v1", 2, env_kwargs={"max_episode_steps": 9})),
    ),
    "Discrete observations": (sb3.DQN, lambda: make_vec_env("FrozenLake-v1", 2)),
    "Dict, normalised": (sb3.DQN, lambda: VecNormalize(make_vec_env(maze, 2), norm_obs_keys=["vec"])),
    "SuperSuit": (sb3.DQN, spread),
}


def model_of(algorithm, env, kind=None, options=None, **settings):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    settings = SMALL | {"policy_kwargs": {"net_arch": [8]}} | settings
    return algorithm(policy, env, replay_buffer_class=kind, replay_buffer_kwargs=options, **settings)


def leaves(samples):
    found = {}
    for name, value in samples._asdict().items():
        found |= {(name, key): part for key, part in value.items()} if isinstance(value, dict) else {name: value}
    return found


def all_of_theirs(buffer, env=None):
    """Every transition of a stock buffer, by environment, as its `sample` would give them."""
    lanes, rows = np.divmod(np.arange(buffer.n_envs * buffer.size()), buffer.size())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(np.random, "randint", lambda *_, **__: lanes)
        return buffer._get_samples(rows, env)


def all_of_ours(buffer, env=None):
    return buffer._samples_of(buffer.sampler.all(), env)


def assert_same(ours, theirs, exact=True):
    assert type(ours) is type(theirs)
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    torch.testing.assert_close(leaves(ours), leaves(theirs), **tolerance)


@pytest.mark.parametrize("case", CASES)
def test_the_same_run_leaves_the_same_transitions_in_both_buffers(case):
    algorithm, build = CASES[case]
    theirs, ours = (
        model_of(algorithm, build(), kind, learning_rate=0, **FROZEN[algorithm]).learn(120).learn(60)
        for kind in (None, ReplayBuffer)
    )

    assert ours.replay_buffer.size() == theirs.replay_buffer.size() > 20
    for env in (None, theirs.get_vec_normalize_env()):
        assert_same(all_of_ours(ours.replay_buffer, env), all_of_theirs(theirs.replay_buffer, env))
    assert mr.AgentSampler(ours.replay_buffer.store).all().t.max() > 4, "Steps share their observations."


def with_witness(model, witness):
    """The witness is given all that the model's buffer is."""
    add = model.replay_buffer.add
    model.replay_buffer.add = lambda *step: (witness.add(*copy.deepcopy(step)), add(*step))
    return witness


@pytest.mark.parametrize("normalises", [False, True])
def test_n_step_returns_are_those_of_the_stock_buffer(normalises):
    env = make_vec_env("CartPole-v1", 2, env_kwargs={"max_episode_steps": 15})
    env = VecNormalize(gymnasium_rewards(env), clip_reward=0.3) if normalises else env
    options = {"n_steps": 3, "gamma": 0.5}
    model = model_of(sb3.DQN, env, ReplayBuffer, options)
    theirs = buffers.NStepReplayBuffer(2000, env.observation_space, env.action_space, n_envs=2, **options)
    with_witness(model, theirs)

    model.learn(300)

    normalizer = model.get_vec_normalize_env()
    ours = all_of_ours(model.replay_buffer, normalizer)
    assert_same(ours, all_of_theirs(theirs, normalizer), exact=False)
    assert ours.dones.any() and ours.discounts.unique().tolist() == [0.125, 0.25, 0.5]


def gymnasium_rewards(env):
    """Rewards that differ from step to step, so that only some are clipped."""
    rng = np.random.default_rng(0)
    env.envs = [gymnasium.wrappers.TransformReward(own, lambda _: rng.normal()) for own in env.envs]
    return env


LINE = spaces.Box(0, 99, (1,), np.float32)


def walk(buffer, start, rewards, ends=None):
    """Observations count up from `start`. With a Dict space, each part has that number."""

    def seen(number):
        value = np.array([[number]], np.float32)
        is_dict = isinstance(buffer.observation_space, spaces.Dict)
        return dict.fromkeys(buffer.observation_space, value) if is_dict else value

    for t, reward in enumerate(rewards):
        done = ends is not None and t == len(rewards) - 1
        infos = [{"TimeLimit.truncated": done and ends == "time"}]
        buffer.add(seen(start + t), seen(start + t + 1), np.array([1]), np.array([reward]), np.array([done]), infos)
    return buffer


def test_a_window_of_dict_observations_stops_at_a_reset_that_no_flag_announces():
    buffer = ReplayBuffer(100, spaces.Dict(x=LINE, y=LINE), spaces.Discrete(2), n_steps=3, gamma=0.5)
    walk(buffer, 10, [1, 4])
    walk(buffer, 20, [8], ends="time")
    walk(buffer, 30, [16], ends="death")

    samples = all_of_ours(buffer)

    assert samples.rewards.tolist() == [[1 + 0.5 * 4], [4], [8], [16]]
    assert samples.next_observations["y"].tolist() == [[12], [12], [21], [31]]
    assert samples.discounts.tolist() == [[0.25], [0.5], [0.5], [0.5]]
    assert samples.dones.tolist() == [[0], [0], [0], [1]]


def test_one_step_returns_leave_gamma_to_the_algorithm():
    assert walk(ReplayBuffer(9, LINE, spaces.Discrete(2)), 0, [1]).sample(1).discounts is None


def test_n_step_returns_without_a_gamma_are_warned_of():
    with pytest.warns(UserWarning, match="your learner's gamma"):
        ReplayBuffer(9, LINE, spaces.Discrete(2), n_steps=2)


def test_a_time_limit_is_an_end_if_the_buffer_is_told_not_to_look():
    buffer = ReplayBuffer(9, LINE, spaces.Discrete(2), handle_timeout_termination=False)

    assert walk(buffer, 0, [1], ends="time").sample(1).dones.item() == 1


def test_size_full_and_reset():
    buffer = walk(ReplayBuffer(4, LINE, spaces.Discrete(2)), 0, range(3))
    assert (buffer.size(), buffer.pos, buffer.full) == (3, 3, False)

    walk(buffer, 3, range(3))
    assert (buffer.size(), buffer.pos, buffer.full) == (4, 2, True)
    assert all_of_ours(buffer).observations.ravel().tolist() == [2, 3, 4, 5]

    buffer.reset()
    assert (buffer.size(), buffer.pos, buffer.full) == (0, 0, False)
    with pytest.raises(mr.NotEnoughData):
        buffer.sample(1)


@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_a_model_that_asks_to_save_memory_learns_twice():
    model = model_of(sb3.DQN, make_vec_env("CartPole-v1"), ReplayBuffer, optimize_memory_usage=True)

    assert model.learn(50).learn(50).replay_buffer.size() == 100


def test_a_demonstration_without_the_axis_of_environments_is_taken():
    buffer = ReplayBuffer(9, spaces.Box(0, 9, (2,)), spaces.Box(-2, 2, (2,), np.float64))

    buffer.add(np.array([1.0, 2]), [3, 4], np.array([0.5, -1]), 7, True, [{}])

    samples = buffer.sample(1)
    assert [part.tolist() for part in samples[:5]] == [[[1, 2]], [[0.5, -1]], [[3, 4]], [[1]], [[7]]]
    assert {part.dtype for part in samples[:5]} == {torch.float32}


def test_bad_steps_and_options_are_refused_by_name():
    buffer = walk(ReplayBuffer(9, spaces.Dict(x=LINE), spaces.Discrete(2)), 0, [1])

    with pytest.raises(ValueError, match=r"reward of 'agent_0' is nan.*Nothing was stored"):
        walk(buffer, 50, [np.nan])
    with pytest.raises(ValueError, match=r"next observation of 'agent_0' at \['x'\] has shape \(1, 2\)"):
        buffer.add({"x": np.zeros((1, 1))}, {"x": np.zeros((1, 2))}, [0], [0], [False], [{}])
    with pytest.raises(TypeError, match="cannot use the option 'history'"):
        ReplayBuffer(9, LINE, spaces.Discrete(2), history=4)

    assert buffer.size() == 1 and not buffer.sampler.all().truncated.any()


def test_the_models_seed_decides_the_draws():
    def draws(seed):
        return (
            model_of(sb3.DQN, make_vec_env("CartPole-v1"), ReplayBuffer, seed=seed).learn(60).replay_buffer.last_batch
        )

    assert draws(1).index.tolist() == draws(1).index.tolist() != draws(2).index.tolist()


def test_a_subclass_of_the_algorithm_can_report_errors():
    buffer = walk(ReplayBuffer(9, LINE, spaces.Discrete(2), priority=mr.Priority(alpha=1), seed=0), 0, [0, 0, 5])

    errors = buffer.sample(50).rewards.ravel()
    buffer.sampler.update_priorities(buffer.last_batch.index, errors)

    assert buffer.sample(50).rewards.unique().tolist() == [5]


def test_draws_go_to_the_device_that_is_assigned():
    buffer = walk(ReplayBuffer(9, LINE, spaces.Discrete(2), n_steps=2, gamma=0.5), 0, [1])

    buffer.device = torch.device("meta")

    assert {part.device.type for part in buffer.sample(2)} == {"meta"}


# Keeping it


@pytest.mark.parametrize("kind", [ReplayBuffer, HerReplayBuffer])
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_saved_model_and_buffer_go_on_with_the_same_draws(kind, on_disk, tmp_path):
    options = {"n_steps": 2, "gamma": 0.99, "path": tmp_path / "replay" if on_disk else None}
    model = model_of(sb3.SAC, make_vec_env(lambda: bits(True), 2), kind, options).learn(100)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")

    loaded = sb3.SAC.load(tmp_path / "model", make_vec_env(lambda: bits(True), 2))
    loaded.load_replay_buffer(tmp_path / "buffer")

    assert_same(loaded.replay_buffer.sample(32), model.replay_buffer.sample(32))
    assert loaded.learn(40, reset_num_timesteps=False).replay_buffer.size() == 70
    assert loaded.replay_buffer.sampler.store is loaded.replay_buffer.store


def test_a_store_on_disk_is_continued_by_a_buffer_like_its_own(tmp_path):
    walk(ReplayBuffer(9, LINE, spaces.Discrete(2), path=tmp_path), 0, [1, 2]).store.close()

    with pytest.raises(ValueError, match="has other action_spaces"):
        ReplayBuffer(9, LINE, spaces.Discrete(3), path=tmp_path).size()
    with pytest.warns(UserWarning, match="the 2 steps that are already"):
        buffer = walk(ReplayBuffer(9, LINE, spaces.Discrete(2), path=tmp_path), 2, [3])

    assert all_of_ours(buffer).rewards.ravel().tolist() == [1, 2, 3]


def test_a_deleted_model_leaves_its_store_on_disk_to_the_loaded_one(tmp_path):
    model = model_of(sb3.DQN, make_vec_env("CartPole-v1"), ReplayBuffer, {"path": tmp_path / "replay"}).learn(40)
    model.save(tmp_path / "model")
    del model

    with pytest.warns(UserWarning, match="the 40 steps that are already"):
        loaded = sb3.DQN.load(tmp_path / "model", make_vec_env("CartPole-v1")).learn(40)

    assert loaded.replay_buffer.size() == 80


def test_compressed_frames_are_the_stock_buffers():
    env = make_vec_env(lambda: FakeImageEnv(screen_height=40, screen_width=40), 2)
    model = sb3.DQN(
        "CnnPolicy", env, replay_buffer_class=ReplayBuffer, replay_buffer_kwargs={"compress": True}, **SMALL
    )
    theirs = with_witness(model, buffers.ReplayBuffer(200, model.observation_space, model.action_space, n_envs=2))

    model.learn(60)

    assert_same(all_of_ours(model.replay_buffer), all_of_theirs(theirs))
    assert "compressed" in repr(model.replay_buffer.store)


# Hindsight


class Distance(gymnasium.Env):
    """Only its rewards are used: how far the goal is ahead, and a bonus from the infos."""

    observation_space = spaces.Dict(observation=LINE, achieved_goal=LINE, desired_goal=LINE)
    action_space = spaces.Discrete(2)

    def compute_reward(self, achieved, goal, infos):
        return (goal - achieved)[:, 0] + [len(info.get("word", "")) for info in infos]


def hindsight(**options):
    return HerReplayBuffer(40, Distance.observation_space, Distance.action_space, make_vec_env(Distance), **options)


def distinct(samples):
    return {
        tuple(row) for row in torch.cat([part for part in leaves(samples).values() if part is not None], 1).tolist()
    }


@pytest.mark.parametrize("strategy", ["future", "FINAL", sb3.her.GoalSelectionStrategy.EPISODE])
@pytest.mark.parametrize("copy_info_dict", [False, True])
def test_hindsight_draws_what_the_stock_buffer_draws(strategy, copy_info_dict):
    options = {"goal_selection_strategy": strategy, "copy_info_dict": copy_info_dict, "n_sampled_goal": 3}
    ours = hindsight(**options, seed=0)
    theirs = sb3.HerReplayBuffer(40, Distance.observation_space, Distance.action_space, ours.env, **options)
    for buffer in (ours, theirs):
        add = buffer.add
        buffer.add = lambda *step, add=add: add(*step[:5], [step[5][0] | {"word": "x" * int(step[3][0])}])
        walk(buffer, 10, [1, 2, 3], ends="time")
        walk(buffer, 20, [4, 5], ends="death")

    assert distinct(ours.sample(2000)) == distinct(theirs.sample(2000))
    assert ours.last_batch.relabeled.mean() == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize("clip", [None, 1.5])
def test_hindsight_sums_the_new_rewards_of_a_window_each_normalised(clip):
    buffer = hindsight(n_steps=2, gamma=0.5, goal_selection_strategy="final", n_sampled_goal=1, seed=0)
    walk(buffer, 10, [8, 1, 8], ends="time")
    normalizer = clip and VecNormalize(buffer.env, norm_obs=False, clip_reward=clip, epsilon=0)

    samples = buffer.sample(200, normalizer)

    found = zip(samples.observations["observation"], samples.observations["desired_goal"], samples.rewards, strict=True)
    two, eight = (clip, clip) if clip else (2, 8)
    stored = {(10, 10, eight + 0.5 * 1), (11, 11, 1 + 0.5 * eight), (12, 12, eight)}
    relabelled = {(10, 13, two + 0.5 * 1), (11, 13, 1 + 0.5 * 0), (12, 13, 0)}
    assert {tuple(value.item() for value in row) for row in found} == stored | relabelled


def test_a_loaded_hindsight_buffer_asks_for_its_environment():
    loaded = pickle.loads(pickle.dumps(walk(hindsight(n_sampled_goal=np.inf), 0, [1])))

    with pytest.raises(ValueError, match="call set_env"):
        loaded.sample(1)
    loaded.set_env(make_vec_env(Distance))
    loaded.truncate_last_trajectory()

    assert loaded.sample(1).rewards.item() == 0 and loaded.last_batch.truncated.item()


@pytest.mark.slow
def test_dqn_learns_to_flip_bits_with_hindsight_and_n_step_returns():
    env = make_vec_env(lambda: BitFlippingEnv(6, max_steps=6))
    settings = {"learning_starts": 200, "batch_size": 64, "train_freq": 1, "target_update_interval": 200}
    settings |= {"learning_rate": 2e-3, "gamma": 0.9, "buffer_size": 10_000, "policy_kwargs": {"net_arch": [128]}}
    model = model_of(sb3.DQN, env, HerReplayBuffer, {"n_steps": 2, "gamma": 0.9}, **settings)

    model.learn(5000)

    assert np.mean(model.ep_success_buffer) > 0.8
