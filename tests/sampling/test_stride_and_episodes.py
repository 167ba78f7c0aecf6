import numpy as np
import pytest

import marl_replay as mr
from tests.play import live, numbers_store, one_life


def test_sequences_as_long_as_their_stride_train_every_step_equally():
    sampler = mr.AgentSampler(live(one_life(range(8), ends="truncated"), range(10, 14)), stride=3)

    batch = sampler.get_sequences(sampler.indices(), 3)

    assert len(sampler) == 4 and sampler.all().obs.tolist() == [0, 3, 6, 10]
    assert batch.obs[batch.valid].tolist() == [0, 1, 2, 3, 4, 5, 6, 10, 11, 12]


def test_a_joint_step_counts_if_it_does_for_any_agent_that_acts():
    store = numbers_store(["a", "b"])
    store.begin({"a": 0})
    store.add({"a": 0}, {"a": 1, "b": 1}, {"a": 0}, {}, {})
    for t in range(2, 8):
        store.add({"a": 0, "b": 0}, {"a": t, "b": t}, {"a": 0, "b": 0}, {}, {})

    assert mr.JointSampler(store, stride=4).all()["a"].obs.tolist() == [0, 1, 4, 5]


@pytest.mark.parametrize("stride", [2, 7])
@pytest.mark.parametrize("way", [{}, {"priority": mr.Priority()}, {"selector": mr.Recent(99)}], ids=str)
def test_the_steps_on_a_stride_are_equally_likely(stride, way):
    sampler = mr.AgentSampler(one_life(range(130), capacity=30), stride=stride, seed=0, **way)
    wanted = [t for t in range(100, 129) if t % stride == 0]

    found, counts = np.unique(sampler.sample(30_000).obs, return_counts=True)

    assert found.tolist() == wanted and np.allclose(counts, 30_000 / len(wanted), rtol=0.1)


def test_a_selector_that_leaves_the_stride_is_told_so():
    store = one_life(range(4))

    class Second(mr.Selector):
        def select(self, steps, n, rng):
            return mr.AgentSampler(store).indices()[[1] * n]

    with pytest.raises(ValueError, match="With stride=2"):
        mr.AgentSampler(store, stride=2, selector=Second()).sample(1)


def test_a_step_off_the_stride_gets_no_priority():
    store = one_life(range(5))
    sampler = mr.AgentSampler(store, stride=2, priority=mr.Priority(alpha=1, epsilon=0), seed=0)
    index = mr.AgentSampler(store).indices()

    sampler.update_priorities(index, [1, 50, 3, 50])

    assert sampler.priorities(index).tolist() == [1, 0, 3, 0]
    assert np.bincount(sampler.sample(8000).t) / 8000 == pytest.approx([0.25, 0, 0.75], abs=0.02)


@pytest.mark.parametrize("stride", [0, -1, 1.5, "2", None])
def test_a_stride_that_makes_no_sense_is_refused(stride):
    with pytest.raises(ValueError, match="stride must be a whole number"):
        mr.AgentSampler(numbers_store(), stride=stride)


def test_length_fixes_the_time_axis_and_refuses_a_longer_episode():
    sampler = mr.AgentSampler(one_life([1, 2, 3], ends="terminated"))

    assert sampler.sample_episodes(1, length=4).obs.tolist() == [[1, 2, 0, 0]]
    assert sampler.sample_episodes(1, length=2).valid.all()
    with pytest.raises(ValueError, match="An episode of 'a' has 2 steps, but length is 1"):
        sampler.sample_episodes(1, length=1)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("kind", [mr.AgentSampler, mr.JointSampler, mr.IndependentSampler])
def test_whole_episodes_are_drawn_by_the_priority_of_their_first_step(kind, stride):
    """The episode from 0 is partly overwritten, and the one from 40 is open."""
    store = numbers_store(["a", "b"], capacity=20, lanes=2)
    for first, lane in ((0, 0), (10, 0), (20, 0), (30, 1)):
        live(store, range(first, first + 4), ends="truncated", lane=lane)
    live(store, range(40, 44), lane=1)
    sampler = kind(store, ["a", "b"], priority=mr.Priority(alpha=1, beta=1, epsilon=0), stride=stride, seed=0)
    steps = sampler.sample(500)
    obs = steps.obs[0] if kind is mr.JointSampler else steps.obs
    sampler.update_priorities(steps.index, np.where(obs % 10 == 0, obs, 1000))

    batch = sampler.sample_episodes(12_000, prioritized=True)

    firsts = (batch.obs[0] if kind is mr.JointSampler else batch.obs)[..., 0]
    found, counts = np.unique(firsts, return_counts=True)
    assert found.tolist() == [10, 20, 30] and counts / counts.sum() == pytest.approx([1 / 6, 2 / 6, 3 / 6], abs=0.02)
    assert batch.valid.all() and np.allclose(batch.weight, 10 / firsts)
    sampler.update_priorities(batch.index, firsts == 20)
    assert (sampler.sample_episodes(50, prioritized=True).obs[..., 0] == 20).all()
    assert sampler.sample_episodes(50).weight is None


@pytest.mark.parametrize("way", [{}, {"selector": mr.Shuffled()}], ids=str)
def test_prioritised_episodes_need_priorities(way):
    with pytest.raises(ValueError, match="no priorities"):
        mr.AgentSampler(one_life([1, 2], ends="terminated"), **way).sample_episodes(1, prioritized=True)
