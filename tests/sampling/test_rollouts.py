import pickle
import re

import pytest

import marl_replay as mr
from tests.optional import torch
from tests.play import RandomPlay, live, numbers_store, one_life

ALIKE = [("discrete", "discrete")] * 3


def go_on(store, observations, agents=None):
    for observation in observations:
        each = agents or store.agents
        store.add(dict.fromkeys(each, 0), dict.fromkeys(each, observation), dict.fromkeys(each, 1), {}, {})


def test_lanes_hold_their_steps_across_episodes_and_are_padded_at_the_end():
    store = numbers_store(lanes=3)
    sampler = mr.AgentSampler(store)
    live(store, [1, 2, 3], ends="truncated")
    live(store, [4, 5])
    live(store, [6, 7], ends="terminated", lane=2)

    batch = sampler.rollout()

    assert batch.obs.tolist() == [[1, 2, 4], [0, 0, 0], [6, 0, 0]]
    assert batch.next_obs.tolist() == [[2, 3, 5], [0, 0, 0], [7, 0, 0]]
    assert batch.first.tolist() == [[1, 0, 1], [0, 0, 0], [1, 0, 0]]
    assert batch.lane.tolist() == [[0, 0, 0], [-1, -1, -1], [2, -1, -1]]
    assert (batch.valid == (batch.index != -1)).all() and batch.trajectory is None
    assert sampler.get(batch.index[batch.valid]).obs.tolist() == [1, 2, 4, 6]


@pytest.mark.parametrize(
    ("kind", "turn_based"), [(mr.JointSampler, False), (mr.AgentSampler, False), (mr.AgentSampler, True)]
)
def test_over_many_rollouts_every_step_comes_exactly_once(kind, turn_based):
    play = RandomPlay(5, ALIKE, capacity=32, lanes=2, turn_based=turn_based)
    play.both = lambda method, *args, both=play.both, **options: method == "clear" or both(method, *args, **options)
    sampler = kind(play.store, play.agents, history=3)
    rewards = []

    for _ in range(150):
        play.run(int(play.random.integers(1, 12)))
        try:
            batch = sampler.rollout()
        except mr.NotEnoughData:
            continue
        rewards += batch.reward[batch.valid if batch.alive is None else batch.alive].tolist()

    assert len(rewards) > 500 and sorted(rewards) == sorted(r for life in play.log.lives for r in life.r)


def test_overwritten_steps_are_an_error_whose_capacity_would_do():
    def collect(capacity):
        store = one_life([0, 1, 2, 3], capacity=capacity, lanes=2)
        sampler = mr.AgentSampler(store, history=3)
        sampler.rollout()
        go_on(store, range(4, 14))
        return sampler

    sampler = collect(16)
    with pytest.raises(ValueError, match="Steps of 'a' were overwritten") as error:
        sampler.rollout()
    enough = int(re.search(r"a capacity of (\d+) would do", str(error.value))[1])

    assert sampler.rollout().obs[0, :, -1].tolist() == [8, 9, 10, 11, 12]
    assert collect(enough).rollout().obs[0, :, -1].tolist() == list(range(3, 13))
    with pytest.raises(ValueError, match="overwritten"):
        collect(enough - 2).rollout()


def test_overwritten_rows_in_which_the_agent_was_dead_are_no_loss(tmp_path):
    store = numbers_store(["a", "b"], capacity=5)
    sampler = mr.AgentSampler(store, "b")
    store.begin({"a": 0, "b": 0})
    store.add({"a": 0, "b": 0}, {"a": 1, "b": 1}, {"a": 0, "b": 0}, {"b": True}, {})
    sampler.rollout()
    go_on(store, range(20), agents=["a"])
    live(store, [7, 8])

    assert pickle.loads(pickle.dumps(sampler)).rollout().obs.tolist() == [[7]]
    assert sampler.rollout().obs.tolist() == [[7]]


def test_the_first_rollout_begins_with_what_was_drawable_when_the_sampler_was_built():
    store = one_life(range(20), capacity=6)

    assert mr.AgentSampler(store, history=3).rollout().obs[0, :, -1].tolist() == [16, 17, 18]


def test_steps_before_a_clear_are_skipped():
    store = numbers_store(capacity=6)
    sampler = mr.AgentSampler(store)
    live(store, range(20)).clear()

    with pytest.raises(mr.NotEnoughData, match="no new step of 'a'"):
        sampler.rollout()
    go_on(store, [20])
    assert sampler.rollout().obs.tolist() == [[19]]


def test_the_place_and_the_orders_are_in_the_state(tmp_path):
    store = one_life([0, 1, 2])
    sampler = mr.AgentSampler(store)
    sampler.rollout().minibatches(1)
    go_on(store, range(3, 30))
    torch.save(sampler.state_dict(), tmp_path / "state")
    store.save(tmp_path / "store")

    resumed = mr.AgentSampler(mr.Store.load(tmp_path / "store"))
    resumed.load_state_dict(torch.load(tmp_path / "state", weights_only=True))

    wanted, got = (next(own.rollout().minibatches(99)).obs.tolist() for own in (sampler, resumed))
    assert got == wanted and sorted(got) == list(range(2, 29))


@pytest.mark.parametrize("place", [[-1], [4], [0, 0], "x", None])
def test_a_damaged_place_is_refused(place):
    sampler = mr.AgentSampler(one_life([0, 1, 2]))

    with pytest.raises(ValueError, match="The sampler is unchanged"):
        sampler.load_state_dict(sampler.state_dict() | {"rollout": place})
    assert sampler.rollout().obs.tolist() == [[0, 1]]


def test_a_transform_that_fails_loses_no_step():
    sampler = mr.AgentSampler(one_life([0, 1, 2]), transform=lambda batch: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        sampler.rollout()
    sampler.transform = lambda batch: batch.replace(obs=batch.obs + 10)
    assert sampler.rollout().obs.tolist() == [[10, 11]]


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_rollout_is_an_ordinary_batch(device):
    store = numbers_store(["a", "b"], lanes=2)
    sampler = mr.JointSampler(store, device=device)
    live(live(store, [1, 2, 3]), [4, 5], lane=1)
    batch = sampler.rollout()
    go_on(store, [6])

    both = mr.Batch.concatenate([batch, sampler.rollout()])

    lanes = [[0, 0], [1, -1], [0, -1], [-1, -1]]
    assert both.lane.tolist() == pickle.loads(pickle.dumps(both)).to("cpu")["b"].lane.tolist() == lanes
    assert both.take([1, 2]).lane.tolist() == lanes[1:3]
    assert both.to_tensordict()["index"].tolist() == both.to_dict()["index"].tolist() == both.index.tolist()
    with pytest.raises(ValueError, match="differ in being a rollout"):
        mr.Batch.concatenate([batch, sampler.sample_sequences(2, 2)])


def test_an_empty_batch_with_a_time_axis_becomes_a_tensordict():
    sampler = mr.AgentSampler(one_life([1, 2, 3]))

    for batch in (sampler.rollout(), sampler.sample_sequences(4, 2)):
        assert batch.take([]).to_tensordict()["index"].shape == (0, 2)


def test_get_takes_the_valid_part_of_a_rollouts_index():
    sampler = mr.AgentSampler(live(live(numbers_store(lanes=2), [1, 2, 3]), [4, 5], lane=1))
    batch = sampler.rollout()

    assert sampler.get(batch.index[batch.valid]).obs.tolist() == [1, 2, 4]
    with pytest.raises(ValueError, match=r"take batch.index\[batch.valid\]"):
        sampler.get(batch.index)


@pytest.mark.parametrize("chunk", [None, 2])
def test_a_rollout_and_its_parts_can_be_written_back(chunk):
    store = numbers_store(["a", "b"], lanes=2)
    live(live(store, [1, 2, 3, 4]), [5, 6], lane=1)
    sampler = mr.JointSampler(store)

    for part in sampler.rollout().minibatches(1, chunk=chunk):
        sampler.write_back(part, reward=-part.obs)

    assert sampler.all().reward.tolist() == [[-1, -2, -3, -5]] * 2


def test_an_independent_sampler_has_no_rollouts():
    assert not hasattr(mr.IndependentSampler(numbers_store()), "rollout")
