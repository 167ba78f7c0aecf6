import pickle

import numpy as np
import pytest
import torch

import marl_replay as mr
from tests.play import RandomPlay, live, numbers_store, one_life


def two_lanes():
    """Lane 0 has the steps 1, 2, 3, and in a new episode 5, 6. Lane 1 has 8."""
    store = numbers_store(["a", "b"], lanes=2)
    live(live(store, [1, 2, 3, 4], ends="truncated"), [5, 6, 7])
    return live(store, [8, 9], lane=1)


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("call", ["rollout", "all"])
def test_every_valid_step_comes_once_an_epoch_with_its_extras(call, device):
    batch = getattr(mr.JointSampler(two_lanes(), device=device, seed=0), call)()
    assert batch.t is not None and (call == "all" or batch.first.any())  # Derived fields that were read go along.

    parts = list(batch.minibatches(4, epochs=2, own=np.stack([batch.obs] * 3, -1), team=-batch.obs[0]))

    assert [part.size for part in parts] == [4, 2, 4, 2] and batch.extras is None
    epochs = [mr.Batch.concatenate(parts[i : i + 2]).obs[0].tolist() for i in (0, 2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == [1, 2, 3, 5, 6, 8] and epochs[0] != epochs[1]
    for part in parts:
        assert part.valid is part.first is part.team_first is None
        assert type(part.extras["own"]) is type(part.obs) and (part.extras["own"][..., 2] == part.obs).all()
        assert (part["b"].extras["team"] == -part.obs[0]).all() and (part.lane == (part.obs[0] == 8)).all()


def test_chunks_are_padded_and_empty_ones_are_dropped():
    batch = mr.JointSampler(two_lanes()).rollout()

    parts = list(batch.minibatches(3, chunk=2, team=batch.obs[0]))

    whole = mr.Batch.concatenate(parts)
    whole = whole.take(np.argsort(whole.obs[0, :, 0]))
    assert [part.size for part in parts] == [3, 1]
    assert whole.obs[1].tolist() == whole["a"].extras["team"].tolist() == [[1, 2], [3, 5], [6, 0], [8, 0]]
    assert whole.team_first.tolist() == whole.first[0].tolist() == [[1, 0], [0, 1], [0, 0], [1, 0]]
    assert whole.lane.tolist() == [[0, 0], [0, 0], [0, -1], [1, -1]] and (whole.valid == (whole.index >= 0)).all()


@pytest.mark.parametrize("chunk", [None, 2])
def test_a_pooled_rollout_keeps_whose_step_each_is(chunk):
    batch = mr.AgentSampler(two_lanes(), ["b", "a"]).rollout()

    (part,) = batch.minibatches(99, chunk=chunk, whose=batch.agent_index[:, None] * np.ones(5))

    assert (part.extras["whose"].reshape(part.size, -1)[:, 0] == part.agent_index).all()
    assert part["a"].size == part["b"].size == (4 if chunk else 6)


def test_the_teams_values_stay_the_teams_when_all_axes_are_equally_long():
    store = live(live(numbers_store(["a", "b"], lanes=2), [1, 2, 3]), [4, 5, 6], lane=1)
    batch = mr.JointSampler(store).rollout()

    for chunk in (None, 2):
        for part in batch.minibatches(2, chunk=chunk, team=batch.obs[0], own=batch.obs * [[[1]], [[-1]]]):
            assert (part["b"].extras["team"] == part.obs[0]).all() and (part["b"].extras["own"] == -part.obs[0]).all()


def test_agents_that_differ_keep_their_stored_extras():
    play = RandomPlay(1, [("nested", "box"), ("image", "discrete")], extras=True, capacity=60, lanes=2).run(30)
    sampler = mr.JointSampler(play.store)
    batch = sampler.rollout()

    (part,) = batch.minibatches(99, twice=2 * batch.extras["bonus"])

    wanted = sampler.get(part.index)
    assert (part.flat("obs") == wanted.flat("obs")).all() and (part.extras["twice"] == 2 * wanted.extras["bonus"]).all()


def test_an_assigned_valid_says_which_steps_come():
    batch = mr.JointSampler(two_lanes()).rollout()
    batch.valid = batch.obs[0] > 5

    assert sorted(next(batch.minibatches(9)).obs[0]) == [6, 8]


def test_orders_follow_the_seeds_and_leave_the_draws_alone():
    def orders(sampler, **seed):
        return [next(sampler.all().minibatches(99, **seed)).obs.tolist() for _ in range(2)]

    store = one_life(range(30))
    sampler = mr.AgentSampler(store, seed=1)
    first, second = orders(sampler)

    assert first != second and [first, second] == orders(mr.AgentSampler(store, seed=1))
    assert first not in orders(mr.AgentSampler(store, seed=2))
    assert orders(sampler, seed=5)[0] == orders(mr.AgentSampler(store), seed=5)[1]
    assert (sampler.sample(9).index == mr.AgentSampler(store, seed=1).sample(9).index).all()


@pytest.mark.parametrize("device", [None, "cpu"])
def test_batches_sent_to_another_process_get_different_orders(device):
    sampler = mr.AgentSampler(one_life(range(41)), seed=0, device=device)
    sent = [pickle.loads(pickle.dumps(sampler.get(index))) for index in sampler.indices().reshape(2, 20)]

    first, second = ((next(batch.minibatches(20)).obs % 20).tolist() for batch in sent)

    assert first != second and sorted(first) == sorted(second)


def test_parts_stay_on_their_device():
    batch = mr.JointSampler(two_lanes(), device="meta").rollout()

    parts = list(batch.minibatches(4, own=torch.zeros(2, 2, 5)))

    assert [(part.obs.shape, part.extras["own"].device.type) for part in parts] == [((2, 4), "meta"), ((2, 2), "meta")]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.sample_sequences(2, 2).minibatches(1), "needs a rollout or a batch without a time axis"),
        (lambda s: s.latest(None).minibatches(1), "needs a batch of steps"),
        (lambda s: s.all().minibatches(1, chunk=2), "chunk cuts the time axis"),
        (lambda s: s.all().minibatches(0), "size must be"),
        (lambda s: s.all().minibatches(1, x={"a": np.zeros(6), "b": np.zeros(6)}), "x is a dict by agent"),
        (
            lambda s: s.rollout().minibatches(1, x=np.zeros((2, 5, 1))),
            r"x has shape .* \(2, 2, 5\), or be exactly \(2, 5\)",
        ),
    ],
)
def test_what_cannot_work_is_refused_at_the_call(call, message):
    with pytest.raises(ValueError, match=message):
        call(mr.JointSampler(two_lanes()))
