import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import marl_replay as mr
from marl_replay.sampling import parts_of
from tests.optional import torch
from tests.play import RandomPlay, live, numbers_store, one_life

PLAIN = mr.Priority(alpha=1, beta=1, epsilon=0)


def prioritised(errors, **options):
    sampler = mr.AgentSampler(one_life(range(len(errors) + 1), **options), priority=PLAIN, seed=0)
    sampler.update_priorities(sampler.all().index, errors)
    return sampler


def weights(sampler):
    batch = sampler.sample(2000)
    return {int(obs): round(float(weight), 4) for obs, weight in zip(batch.obs, batch.weight, strict=True)}


def test_the_last_row_counts_in_the_total():
    sampler = prioritised(torch.tensor([1.0, -3.0], requires_grad=True))

    assert weights(sampler) == {0: 1, 1: 0.3333}
    assert sampler.sample(20_000).obs.mean() == pytest.approx(3 / 4, abs=0.01)
    sampler.beta = 0.5
    assert weights(sampler)[1] == round(3**-0.5, 4)


@pytest.mark.parametrize("errors", [[5, np.nan], [5, np.inf], [5, 1e300], [5], [[5], [5]]])
def test_bad_errors_refuse_the_whole_call(errors):
    sampler = prioritised([1, 2])

    with pytest.raises(ValueError, match="No priority was changed"):
        sampler.update_priorities(sampler.all().index, errors)

    assert weights(sampler) == {0: 1, 1: 0.5}


def test_an_index_of_another_agent_is_refused():
    store = one_life([0, 1], agents="ab")
    with pytest.raises(ValueError, match="not from this sampler"):
        mr.AgentSampler(store, "a", priority=PLAIN).update_priorities(mr.AgentSampler(store, "b").all().index, [1])


def test_an_update_of_an_overwritten_step_has_no_effect():
    sampler = prioritised([0.5, 0.25], capacity=3)
    old = sampler.all().index[:1]
    sampler.store.add({"a": 0}, {"a": 3}, {"a": 0}, {}, {})

    sampler.update_priorities(old, [100])
    sampler.store.add({"a": 0}, {"a": 4}, {"a": 0}, {}, {})

    assert weights(sampler) == {2: 1, 3: 1}


def test_a_sequence_takes_one_error():
    sampler = prioritised([1, 1, 1])
    batch = sampler.sample_sequences(50, 2)

    sampler.update_priorities(batch.index, batch.obs[:, 0] + 1)

    assert weights(sampler) == {0: 1, 1: 0.5, 2: 0.3333}
    assert sampler.sample_sequences(4, 2).weight.shape == (4,) and sampler.all().weight is None


@given(st.integers(0, 2**32), st.sampled_from(["agent", "independent", "joint"]), st.sampled_from([3, 9, 70]))
def test_frequencies_and_weights_follow_the_formula(seed, kind, block):
    play, random = (
        RandomPlay(seed, [("discrete", "box")] * 2, capacity=2 * block, lanes=2),
        np.random.default_rng(seed),
    )
    build = {"agent": mr.AgentSampler, "independent": mr.IndependentSampler, "joint": mr.JointSampler}[kind]
    sampler = build(
        play.store, play.agents, history=2, priority=mr.Priority(alpha=0.7, beta=0.5, epsilon=0.1), seed=seed
    )
    pools = [mr.AgentSampler(play.store, a, history=2) for a in play.agents] if kind == "independent" else [sampler]
    known, highest, seen = [{} for _ in pools], [1.0] * len(pools), []

    for _ in range(6):
        play.run(int(random.integers(25)))
        held = [pool.all().index.tolist() if len(pool) else [] for pool in pools]
        known = [{i: old.get(i, top) for i in own} for own, old, top in zip(held, known, highest, strict=True)]
        seen += [index for own in held for index in own]
        index = random.choice(seen, 12) if seen else np.zeros(0, int)
        errors = random.normal(0, 3, len(index))
        sampler.update_priorities(index, errors)
        for pool, priorities in enumerate(known):
            for i, error in zip(index.tolist(), errors, strict=True):
                if i in priorities:
                    priorities[i] = (abs(error) + 0.1) ** 0.7
                    highest[pool] = max(highest[pool], priorities[i])

    if len(sampler):
        batch = sampler.sample(5000)
        for priorities, index, weight in zip(
            known, np.atleast_2d(batch.index), np.atleast_2d(batch.weight), strict=True
        ):
            drawn, expected = (np.array([priorities[i] for i in index.tolist()]), np.array(list(priorities.values())))
            counts = [(index == i).sum() for i in priorities]
            assert np.allclose(weight, (drawn / drawn.min()) ** -0.5)
            assert len(counts) == 1 or stats.chisquare(counts, expected / expected.sum() * 5000).pvalue > 1e-6


def test_ten_million_wild_updates_leave_no_weight_on_a_row_that_is_no_step():
    store, random = numbers_store(capacity=1000), np.random.default_rng(0)
    sampler = mr.AgentSampler(store, priority=PLAIN, seed=0)
    for _ in range(100):
        live(store, [1] * int(random.integers(1, 60)) + [-1], ends="terminated")
        batch = sampler.sample(100_000)
        assert (batch.obs == 1).all() and np.isin(batch.index, sampler.all().index).all()
        sampler.update_priorities(batch.index, 10 ** random.uniform(-30, 30, 100_000))

    sampler.update_priorities(sampler.all().index, np.full(len(sampler), 1e-200))
    assert parts_of(sampler).selection.totals()[0] == pytest.approx(len(sampler) * 1e-200, rel=1e-9, abs=0)
