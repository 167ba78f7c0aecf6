import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import marl_replay as mr
from tests.compare import Comparison
from tests.optional import torch
from tests.play import live, numbers_store, one_life
from tests.reference import tree
from tests.sampling.test_against_reference import cases


def with_memory(capacity=100, **options):
    """Three steps of "a" and "b", with rewards 1, 2, 3 and a memory of zeros."""
    extras = {"memory": spaces.Box(-9, 9, (2,), np.float32), "flag": spaces.Box(0, 255, (), np.uint8)}
    store = numbers_store(["a", "b"], capacity, extras=extras, **options)
    store.begin({"a": 0, "b": 0})
    for t in (1, 2, 3):
        each = dict.fromkeys("ab", t)
        store.add(dict.fromkeys("ab", 0), each, each, {}, {}, {key: {"memory": [0, 0], "flag": 0} for key in "ab"})
    return store


def rewards(store, agent="a"):
    return mr.AgentSampler(store, agent).all().reward.tolist()


def written_cells(comparison, batch, burn_in):
    """In order: each place of `batch.reward` that holds a step to write, with that step's agent, lane and row."""
    reader, kind = comparison.reader, comparison.kind
    for place in np.ndindex(batch.reward.shape):
        draw = place[: 1 if kind == "agent" else 2]
        team, lane, row = comparison.by_index[int(batch.index[draw[kind == "joint" :]])]
        agent = comparison.agents[place[0]] if kind == "joint" else team[0]
        if burn_in is not None:
            rows = reader.sequence_rows(team, lane, row, burn_in, batch.reward.shape[-1] - burn_in, None)
            row = rows[place[-1]] if place[-1] >= burn_in else None
        if row is not None and agent in reader.acting(team, lane, row):
            yield place, agent, lane, row


@pytest.mark.parametrize("kind", ["agent", "independent", "joint"])
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data(), burn_in=st.sampled_from([None, 0, 2]), calls_between=st.sampled_from([0, 4]))
def test_the_store_then_holds_what_the_reference_does(kind, data, burn_in, calls_between):
    play, agents, options = data.draw(cases(kind, goals=False))
    comparison = Comparison(play.store, play.log, kind, agents, **options)
    sampler = comparison.sampler
    play.run(40)
    comparison.check()
    if not len(sampler):
        return
    batch = sampler.sample(5) if burn_in is None else sampler.sample_sequences(3, 3, burn_in=burn_in)
    batch = mr.Batch.concatenate([batch, batch.take([1, 0])])
    cells = list(written_cells(comparison, batch, burn_in))
    reward = play.random.normal(size=batch.reward.shape) if options["n_step"] == 1 else None
    extras = tree(lambda old: play.random.integers(2, size=old.shape).astype(old.dtype), batch.extras or {})
    play.run(calls_between)

    sampler.write_back(batch, reward=reward, extras=extras)

    for place, *step in cells:
        own = tree(lambda array, place=place: array[place], extras)
        play.log.rewrite(*step, None if reward is None else reward[place], own)
    comparison.check()
    Comparison(play.store, play.log, "independent" if kind == "agent" else kind).check()


def test_of_repeats_the_last_wins_and_other_agents_and_extras_stay():
    store = with_memory()
    sampler = mr.AgentSampler(store, "a")
    batch = sampler.all().take([2, 0, 2])

    sampler.write_back(batch, reward=[7, 8, 9], extras={"memory": [[1, 1], [2, 2], [3, 3]]})

    assert (rewards(store, "a"), rewards(store, "b")) == ([8, 2, 9], [1, 2, 3])
    assert sampler.all().extras["memory"].tolist() == [[2, 2], [0, 0], [3, 3]]
    assert mr.AgentSampler(store, "a", n_step=2, gamma=1).all().reward.tolist() == [10, 11, 9]


def test_burn_in_and_padding_are_passed_over_whatever_they_hold():
    sampler = mr.AgentSampler(one_life([0, 1, 2, 3], [1, 2, 3]))
    batch = sampler.get_sequences(sampler.indices()[1:2], 3, burn_in=1)

    sampler.write_back(batch, reward=[[np.nan, 20, 30, np.inf]])

    assert rewards(sampler.store) == [1, 20, 30]


def test_a_row_that_now_holds_another_step_is_left_alone():
    sampler = mr.AgentSampler(one_life([0, 1, 2, 3], [1, 2, 3], capacity=4))
    batch = sampler.all()
    live(sampler.store, [10, 11], [5])

    sampler.write_back(batch, reward=[-1, -2, -3])

    assert rewards(sampler.store) == [-3, 5]


def test_parts_of_a_joint_batch_know_their_agents():
    store = with_memory()
    sampler = mr.JointSampler(store)

    sampler.write_back(sampler.all()["b"], reward=[4, 5, 6])
    sampler.write_back(sampler.all()[["b", "a"]].take([0]), reward=[[7], [8]])

    assert (rewards(store, "a"), rewards(store, "b")) == ([8, 2, 3], [7, 5, 6])


def test_a_batch_knows_its_steps_whatever_is_assigned_to_its_index():
    sampler = mr.AgentSampler(live(numbers_store(lanes=2), [0, 1, 2, 3], [1, 2, 3], lane=1))
    first, second = sampler.all().take([1]), sampler.all().take([2])
    first.index = np.zeros(1, np.int64)
    batch = mr.Batch.concatenate([first, second]).replace(index=np.arange(2))

    sampler.write_back(batch, reward=[20, 30])

    assert rewards(sampler.store) == [1, 20, 30] and batch.lane.tolist() == [1, 1]


def test_tensors_with_gradients_are_taken():
    sampler = mr.JointSampler(with_memory(), device="cpu")
    batch = sampler.all()

    sampler.write_back(batch, reward=batch.reward * torch.tensor(2.0, requires_grad=True))

    assert rewards(sampler.store) == [2, 4, 6]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"reward": [[0, 0, 0], [0, np.nan, 0]]}, "reward of 'b'"),
        ({"reward": [[1e39, 0, 0], [0, 0, 0]]}, "reward of 'a'"),
        ({"reward": [0, 0, 0]}, "reward of 'a', 'b' has shape"),
        ({"extras": {"memory": np.zeros((2, 3, 5))}}, "extra 'memory' of 'a', 'b' has shape"),
        ({"extras": {"flag": [[0, 0, 0], [0, 0, 256]]}}, "extra 'flag' of 'b'"),
        ({"extras": {"mood": np.zeros((2, 3))}}, "'mood' was not declared"),
    ],
)
def test_a_bad_value_is_named_and_nothing_is_stored(values, message):
    sampler = mr.JointSampler(with_memory())

    with pytest.raises(ValueError, match=f"{message}.*Nothing was stored"):
        sampler.write_back(sampler.all(), **{"reward": np.ones((2, 3)), "extras": {"flag": np.ones((2, 3))}, **values})

    assert rewards(sampler.store) == [1, 2, 3] and not sampler.all().extras["flag"].any()


def test_batches_whose_steps_are_not_these_are_refused():
    sampler = mr.AgentSampler(one_life([0, 1, 2], [1, 2]))
    foreign = sampler.on(one_life([0, 1, 2], [1, 2])).all()
    refused = {
        "another store": foreign,
        "several": mr.Batch.concatenate([sampler.all().take([0]), foreign.take([1])]),
        "n_step=2": mr.AgentSampler(sampler.store, n_step=2).all(),
        "latest": sampler.latest(),
    }

    for message, batch in refused.items():
        with pytest.raises(ValueError, match=message):
            sampler.write_back(batch, reward=[0, 0])

    assert rewards(sampler.store) == [1, 2]


def test_a_store_on_disk_keeps_the_values_and_a_mapped_checkpoint_refuses_them(tmp_path):
    with with_memory(path=tmp_path / "live") as store:
        sampler = mr.AgentSampler(store, "a")
        sampler.write_back(sampler.all(), reward=[4, 5, 6])
    with mr.Store.open(tmp_path / "live") as store:
        store.save(tmp_path / "saved")
    mapped = mr.AgentSampler(mr.Store.load(tmp_path / "saved", mmap=True), "a")

    with pytest.raises(ValueError, match="Nothing was stored"):
        mapped.write_back(mapped.all(), reward=[0, 0, 0])

    assert rewards(mapped.store) == [4, 5, 6]
