"""Buffers that an earlier release saved open whole. The files in tests/released/adapters_1 must never be renewed."""

import pickle

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

import marl_replay as mr
from marl_replay.integrations import torchrl
from tests.integrations.test_sb3 import Distance, all_of_ours, walk
from tests.integrations.test_torchrl import counting
from tests.pages import ROOT

SAVED = ROOT / "tests/released/adapters_1"
pickled_by_numpy_2 = pytest.mark.skipif(np.__version__ < "2", reason="NumPy 1 cannot read these pickles.")


@pickled_by_numpy_2
def test_a_pickle_for_stable_baselines3():
    buffer = pickle.loads((SAVED / "sb3.pkl").read_bytes())

    assert buffer.sampler.priorities(buffer.sampler.indices()).tolist() == [2, 3, 4]
    samples = all_of_ours(walk(buffer, 21, [16], ends="death"))
    assert samples.rewards.ravel().tolist() == [1 + 0.5 * 4, 4, 8 + 0.5 * 16, 16]
    assert samples.next_observations.ravel().tolist() == [12, 12, 22, 22]


@pickled_by_numpy_2
def test_a_pickle_for_stable_baselines3_with_hindsight():
    buffer = pickle.loads((SAVED / "sb3_hindsight.pkl").read_bytes())
    buffer.set_env(make_vec_env(Distance))

    samples = buffer.sample(50)

    assert samples.observations["desired_goal"].unique().tolist() == [12]
    assert samples.rewards.unique().tolist() == [0, 1]


def test_a_directory_for_torchrl():
    buffer = torchrl.ReplayBuffer(counting(done_on_any=False), 20, priority=mr.Priority(alpha=1, epsilon=1))

    buffer.loads(SAVED / "torchrl")

    data = buffer[:]
    assert data["agent", "number"][:, 2].tolist() == [2, 5, 8, 11, 14]
    assert data["agent", "mask"][:, 1].tolist() == [True, True, True, False, False]
    assert data["next", "agent", "observation"][:, 0, 2].tolist() == [1, 2, 3, 4, 5]
    assert buffer.sampler.priorities(data["index"]).tolist() == [1, 2, 3, 4, 5]
