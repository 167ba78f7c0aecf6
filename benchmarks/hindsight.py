"""Hindsight: 25-number observations, 3-number goals, 50-step episodes, "future" at 0.8."""

import gymnasium
import numpy as np
import tianshou.data as tianshou
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv

import marl_replay as mr
from benchmarks.timing import OURS, against_peers, race
from benchmarks.workload import BATCH, observation

STEPS, ROWS = 50, 1_000_000
SIZES = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}


def reward(achieved, goal, info=None):
    return (np.square(achieved - goal).sum(-1) < 0.01) - np.float32(1)


class Goals(gymnasium.Env):
    observation_space = spaces.Dict({key: spaces.Box(-np.inf, np.inf, (size,)) for key, size in SIZES.items()})
    action_space = spaces.Box(-1, 1, (4,))
    compute_reward = staticmethod(reward)


def seen(row):
    """The achieved goal tells its row; the original goal is never reached."""
    return {key: observation(0, row * 0 - 1 if key == "desired_goal" else row, size) for key, size in SIZES.items()}


def check(name, obs, next_obs, rewards):
    row, goal = (np.asarray(obs[key])[:, 0] for key in ("achieved_goal", "desired_goal"))
    later = (goal > row) & (goal // (STEPS + 1) == row // (STEPS + 1))
    right = (np.asarray(next_obs["achieved_goal"])[:, 0] == row + 1) & (np.ravel(rewards) == (goal == row + 1) - 1.0)
    if not (right.all() and (later | (goal == -1)).mean() > 0.9 and 0.6 < later.mean() < 0.95):
        raise AssertionError(f"{name} returned wrong data.")


def hindsight():
    store, no = mr.Store.for_env(Goals(), ROWS), np.zeros((1, 1), bool)
    action, frames = np.zeros((1, 1, 4), np.float32), seen(np.arange(ROWS))
    for row in range(ROWS):
        obs, age = {key: frames[key][None, row : row + 1] for key in SIZES}, row % (STEPS + 1)
        store.add_batch(action, obs, no - 1.0, no, no | (age == STEPS)) if age else store.begin_batch(obs)
    sampler = mr.AgentSampler(store, hindsight=mr.Hindsight(reward))

    step = np.arange(ROWS)
    row, done = step + step // STEPS, step % STEPS == STEPS - 1
    before, after = seen(row), seen(row + 1)
    sb3 = HerReplayBuffer(ROWS, Goals.observation_space, Goals.action_space, DummyVecEnv([Goals]), "cpu")
    for key in SIZES:
        sb3.observations[key][:, 0], sb3.next_observations[key][:, 0] = before[key], after[key]
    sb3.rewards[:], sb3.ep_length[:], sb3.ep_start[:, 0], sb3.full = -1, STEPS, step - step % STEPS, True

    other = tianshou.HERReplayBuffer(ROWS, reward, horizon=STEPS, future_k=5)
    steps = {"obs": before, "obs_next": after, "act": np.zeros((ROWS, 4), np.float32), "rew": np.full(ROWS, -1.0)}
    other.set_batch(tianshou.Batch(**steps, terminated=done & False, truncated=done, done=done))
    other._size = ROWS

    def ours():
        batch = sampler.sample(BATCH)
        return batch.obs, batch.next_obs, batch.reward

    def from_sb3():
        batch = sb3.sample(BATCH)
        return batch.observations, batch.next_observations, batch.rewards

    def from_tianshou():
        batch = other.sample(BATCH)[0]
        return batch.obs, batch.obs_next, batch.rew

    contenders = {OURS: ours, "SB3": from_sb3, "Tianshou": from_tianshou}
    for name, work in contenders.items():
        check(name, *work())
    yield against_peers("Hindsight", {}, 10, times=race(contenders))
