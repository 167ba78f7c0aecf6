"""tests/compare.py holds both returns to the reference, for every batch with a time axis."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import marl_replay as mr
from marl_replay.batch import recursion
from tests.play import NUMBER, RandomPlay, live, numbers_store, one_life


def test_a_time_limit_bootstraps_a_death_does_not_and_nothing_crosses_episodes():
    store = live(one_life([0, 8, 16], [1, 2], ends="truncated"), [0, 8, 16], [1, 2], ends="terminated")
    batch = mr.AgentSampler(store, gamma=0.5).rollout()

    assert mr.lambda_return(batch, batch.next_obs, 1).tolist() == [[1 + (2 + 8) / 2, 2 + 8, 1 + 2 / 2, 2]]
    assert mr.lambda_return(batch, batch.next_obs, 0).tolist() == [[1 + 4, 2 + 8, 1 + 4, 2]]
    assert mr.gae(batch, batch.obs, batch.next_obs, 1).tolist() == [[6, 10 - 8, 2, 2 - 8]]


def test_a_horizon_with_lam_1_gives_the_n_step_targets():
    play = RandomPlay(2, [("discrete", "discrete")], capacity=300, ending=0.1).run(200)
    batch = mr.AgentSampler(play.store, gamma=0.9).rollout()
    windows = mr.AgentSampler(play.store, gamma=0.9, n_step=4).all()

    targets = mr.lambda_return(batch, batch.next_obs, 1, horizon=4)

    assert batch.valid.sum() > 20 and np.allclose(
        targets[0], windows.reward + windows.discount * windows.next_obs, atol=1e-5
    )


def one_dies():
    """Both get 2 in the first step, in which "b" dies. Then "a" gets 2, and dies."""
    store = numbers_store(["a", "b"])
    store.begin({"a": 0, "b": 0})
    store.add({"a": 0, "b": 0}, {"a": 1, "b": 1}, {"a": 2, "b": 2}, {"b": True}, {})
    store.add({"a": 0}, {"a": 2}, {"a": 2}, {"a": True}, {})
    return mr.JointSampler(store, gamma=0.5).rollout()


def test_the_team_goes_on_after_a_death():
    batch = one_dies()
    team = np.full((1, 2), 100)

    assert mr.lambda_return(batch, np.full((2, 1, 2), 100), 1).tolist() == [[[3, 2]], [[2, 0]]]
    assert mr.lambda_return(batch["b"], team, 1).tolist() == [[2, 0]]
    assert mr.lambda_return(batch[["b"]], team, 1, reward="mean").tolist() == [[2, 0]]
    assert mr.lambda_return(batch, team, 1, reward="mean").tolist() == [[3, 2]]
    assert mr.lambda_return(batch, team, 1, reward="sum").tolist() == [[5, 2]]
    assert mr.lambda_return(batch, team, 1, reward=[[0, 8]]).tolist() == [[4, 8]]


def test_assigned_fields_count():
    batch = mr.AgentSampler(one_life([0, 0, 0, 0], [1, 2, 4]), gamma=1).rollout()
    batch.reward = batch.reward * 10
    batch.valid = np.array([[1, 1, 0]])

    assert mr.lambda_return(batch, batch.obs, 1).tolist() == [[30, 20, 0]]


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, None], ids=str)
def test_the_result_is_float32_of_the_values_kind_without_gradient(device, dtype):
    batch = one_dies() if device is None else one_dies().to(device)
    value = np.ones((2, 1, 2)) if dtype is None else torch.ones(2, 1, 2, dtype=dtype, requires_grad=True)

    advantage = mr.gae(batch, value, value, torch.tensor(1.0))

    assert advantage.tolist() == [[[2, 1]], [[1, 0]]] and advantage.dtype == (torch.float32 if dtype else np.float32)
    assert not getattr(advantage, "requires_grad", False)


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("options", [{}, {"reward": "mean"}])
def test_values_on_a_device_never_come_to_the_host(moved, options):
    """A tensor on the meta device has no data, so reading it would raise."""
    batch = one_dies().to("meta") if moved else one_dies()
    value = torch.ones((1, 2) if options else (2, 1, 2), device="meta")

    for result in (
        mr.gae(batch, value, value, value, **options),
        mr.lambda_return(batch, value, 0.5, horizon=1, **options),
    ):
        assert (result.device, result.shape, result.dtype) == (value.device, value.shape, torch.float32)


@given(seed=st.integers(0, 999), time=st.integers(1, 70), horizon=st.none() | st.integers(1, 9))
def test_the_recursion_for_devices_equals_the_compiled_one(seed, time, horizon):
    random = np.random.default_rng(seed)
    own, last, link = random.random((3, 2, 3, time), np.float32)
    link[random.random(link.shape) < 0.1] = link[..., -1] = 0
    last[link == 0] = own[link == 0]
    own[0, 0, time // 2] = last[0, 0, time // 2] = np.nan

    on_tensors = recursion.solve(*map(torch.from_numpy, (own, link, last)), horizon)

    np.testing.assert_allclose(on_tensors.numpy(), recursion.solve(own, link, last, horizon), rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: mr.lambda_return(b, b.obs[0], 1), 'need its reward: reward="mean"'),
        (lambda b: mr.lambda_return(b, b.obs[0], 1, reward="max"), "reward must be 'sum' or 'mean'"),
        (
            lambda b: mr.lambda_return(b, b.obs[0], 1, reward=b.reward),
            r"reward of .* needs that of next_value, \(1, 2\)",
        ),
        (lambda b: mr.lambda_return(b, b.obs, 1, reward="sum"), "is for the team's values"),
        (lambda b: mr.lambda_return(b, b.obs[..., None], 1), r"next_value of 'a', 'b' has shape .* squeeze"),
        (lambda b: mr.lambda_return(b, None, 1), "next_value must be an array"),
        (lambda b: mr.lambda_return(b, b.obs, 1.5), "lam must be a number from 0 to 1"),
        (lambda b: mr.lambda_return(b, b.obs, torch.tensor(95.0)), "lam must be a number from 0 to 1"),
        (lambda b: mr.lambda_return(b, np.zeros((7, 1)), 1), r"or the team's, \(\d+, \d+\)\.$"),
        (lambda b: mr.lambda_return(b, b.obs, [1, 1]), "lam of"),
        (lambda b: mr.lambda_return(b, b.obs, 1, horizon=0), "horizon must be"),
        (lambda b: mr.gae(b, b.obs[0], b.obs, 1), "value of"),
        (lambda b: mr.gae(next(b.minibatches(2)), b.obs, b.obs, 1), "along a time axis"),
        (lambda b: mr.gae(mr.AgentSampler(one_life([0, 1]), n_step=2).rollout(), [[0]], [[0]], 1), "n_step=1"),
    ],
)
def test_what_cannot_work_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(one_dies())


def random_rollout(lanes, time):
    """One agent in each lane, whose observation is its value. Returns the rollout and its data, `[time, lanes]`."""
    random = np.random.default_rng(0)
    store = numbers_store(capacity=lanes * 2 * (time + 1), lanes=lanes)
    value, reward, next_value = random.normal(size=(3, time, lanes)).astype(np.float32)
    terminated, truncated = random.random((2, time, lanes)) < 0.1
    done = terminated | truncated
    value[1:] = np.where(done[:-1], value[1:], next_value[:-1])
    for t, lane in np.ndindex(time, lanes):
        if t == 0 or done[t - 1, lane]:
            store.begin({"a": value[t, lane]}, lane=lane)
        store.add({"a": 0}, *({"a": x[t, lane]} for x in (next_value, reward, terminated, truncated)), lane=lane)
    return mr.AgentSampler(store, gamma=0.9).rollout(), value, reward, next_value, terminated, done


def test_advantages_equal_those_of_stable_baselines3():
    from stable_baselines3.common.buffers import RolloutBuffer

    batch, value, reward, next_value, terminated, done = random_rollout(lanes=4, time=64)
    buffer = RolloutBuffer(64, NUMBER, spaces.Discrete(3), "cpu", gae_lambda=0.8, gamma=0.9, n_envs=4)
    reward = reward + 0.9 * next_value * (done & ~terminated)  # Its collector adds this at a time limit.
    for t in range(64):
        buffer.add(value[t], np.zeros(4), reward[t], done[t - 1] | (t == 0), torch.tensor(value[t]), torch.zeros(4))
    buffer.compute_returns_and_advantage(torch.tensor(next_value[-1]), done[-1])

    assert np.allclose(mr.gae(batch, batch.obs, batch.next_obs, 0.8), buffer.advantages.T, atol=1e-5)
    assert np.allclose(mr.lambda_return(batch, batch.next_obs, 0.8), buffer.returns.T, atol=1e-5)


def test_advantages_equal_those_of_torchrl():
    from tensordict import TensorDict
    from torchrl.objectives.value import GAE

    batch, *fed = random_rollout(lanes=4, time=64)
    value, reward, next_value, terminated, done = (torch.tensor(array.T[..., None]) for array in fed)
    then = {"state_value": next_value, "reward": reward, "terminated": terminated, "done": done}

    theirs = GAE(gamma=0.9, lmbda=0.8, value_network=None)(TensorDict({"state_value": value, "next": then}, [4, 64]))

    assert np.allclose(mr.gae(batch, batch.obs, batch.next_obs, 0.8), theirs["advantage"][..., 0], atol=1e-4)
    assert np.allclose(mr.lambda_return(batch, batch.next_obs, 0.8), theirs["value_target"][..., 0], atol=1e-4)
