"""A batch's parts, joins and copies. Each is compared with what a sampler gives for the same steps."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import marl_replay as mr
from tests.compare import STEP_FIELDS, assert_same
from tests.play import live, numbers_store, one_life
from tests.sampling.test_against_reference import cases

KINDS = {"agent": mr.AgentSampler, "independent": mr.IndependentSampler, "joint": mr.JointSampler}
FIELDS = [*STEP_FIELDS, "index", "lane", "weight", "agent_index", "valid", "first", "team_first"]


def assert_equal_batches(got, wanted, names=FIELDS):
    assert (got.size, got.agents) == (wanted.size, wanted.agents)
    for agent in wanted.agents:
        for name in names:
            assert_same(name, getattr(got[agent], name), getattr(wanted[agent], name))
    assert (got.trajectory is None) == (wanted.trajectory is None)
    if wanted.trajectory is not None:
        assert_equal_batches(got.trajectory, wanted.trajectory, ["obs", "action_mask", "state", "prev_action", "valid"])


def two_agents():
    return live(numbers_store(["a", "b"]), [0, 1, 2, 3], [1, 2, 3], ends="terminated")


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=settings().max_examples // 4)
@given(data=st.data(), has_time=st.booleans(), reads_first=st.booleans(), device=st.sampled_from([None, "cpu"]))
def test_parts_and_joins_hold_what_get_gives(kind, data, has_time, reads_first, device):
    play, agents, options = data.draw(cases(kind, goals=False))
    sampler = KINDS[kind](play.run(40).store, agents, device=device, **options)
    if not len(sampler):
        return

    def get(index):
        return sampler.get_sequences(index, 2, burn_in=1) if has_time else sampler.get(index)

    size = data.draw(st.sampled_from([3, len(agents), 5]))  # Axes of equal length must not be mixed up.
    index = np.asarray(sampler.sample(size).index)
    batch = get(index)
    if reads_first:
        assert_equal_batches(batch, batch)
        batch.to_dict()
    draws = data.draw(st.lists(st.integers(-size, size - 1), max_size=4))
    mask = np.arange(size) % 2 == 0

    for chosen in (draws, mask, slice(None, None, -2)):
        assert_equal_batches(batch.take(chosen), get(index[..., chosen]))
    joined = mr.Batch.concatenate([batch.take(draws), batch])
    assert_equal_batches(joined, get(np.concatenate([index[..., draws], index], -1)))
    assert_equal_batches(pickle.loads(pickle.dumps(batch)), batch)
    assert_equal_batches(batch.replace(), batch)
    if kind != "agent":
        assert_equal_batches(batch[agents[::-1]][agents], batch)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=settings().max_examples // 5)
@given(data=st.data())
def test_vector_is_the_observation_that_a_delay_of_zero_flattens(kind, data):
    play, agents, options = data.draw(cases(kind, goals=False))
    plain, delayed = (KINDS[kind](play.run(20).store, agents, **options | {"delay": delay}) for delay in (None, 0))
    if not len(plain):
        return
    index = plain.sample(4).index
    steps, wanted = (sampler.get_sequences(index, 3) for sampler in (plain, delayed))

    for agent in agents:
        assert_same("obs", steps[agent].vector(), wanted[agent].augmented_obs)
        assert_same("next_obs", steps[agent].vector("next_obs"), wanted[agent].next_augmented_obs)
        assert_same("latest", plain.latest()[agent].vector(), delayed.latest()[agent].augmented_obs)


def test_a_batch_has_a_size_and_no_length():
    sampler = mr.JointSampler(two_agents())

    assert (sampler.sample_sequences(5, 7).size, sampler.latest(lane=None).size, sampler.latest().size) == (5, 1, None)
    assert np.array([sampler.all()]).shape == (1,)


def test_take_copies_and_refuses_draws_that_are_not_there():
    batch = mr.JointSampler(two_agents()).all()

    batch.take(slice(2)).obs[...] = 9

    assert batch.obs[0].tolist() == [0, 1, 2]
    for draws, error in (([3], IndexError), ([-4], IndexError), ([True], ValueError), ([0.5], ValueError)):
        with pytest.raises(error):
            batch.take(draws)


def test_the_teams_extra_stays_the_teams_when_its_shape_comes_to_look_like_the_agents():
    batch = mr.JointSampler(two_agents()).all()
    batch.extras = {"goal": np.array([[0, 1], [2, 3], [4, 5]])}

    square = batch.take([0, 2])
    joined = mr.Batch.concatenate([batch.take([0]), batch.take([2])])

    for same in (square, joined, square.replace(), pickle.loads(pickle.dumps(square.to("cpu")))):
        assert same["a"].extras["goal"].tolist() == [[0, 1], [4, 5]]
        assert same.take([1]).extras["goal"].tolist() == [[4, 5]]


def test_a_part_of_a_team_does_not_bootstrap_once_all_of_it_is_dead():
    store = numbers_store(["a", "b"])
    store.begin({"a": 1, "b": 2})
    store.add({"a": 0, "b": 0}, {"a": 3, "b": 4}, {"a": 0, "b": 0}, {"b": True}, {})
    batch = mr.JointSampler(store, gamma=0.5).all()

    assert batch[["b", "a"]].obs.tolist() == [[2], [1]]
    assert [batch[team].team_discount.tolist() for team in (["b"], ["a"], ["a", "b"])] == [[0], [0.5], [0.5]]
    with pytest.raises(KeyError, match="'c' is not in this batch"):
        batch[["a", "c"]]


def test_replace_leaves_the_original_and_takes_some_agents_parts():
    batch = mr.JointSampler(two_agents()).all()

    new = batch.replace(obs={"b": np.float32([7, 8, 9])}, reward=-batch.reward)

    assert new.obs.tolist() == [[0, 1, 2], [7, 8, 9]] and new["a"].reward.tolist() == [-1, -2, -3]
    assert batch.obs.tolist() == [[0, 1, 2]] * 2 and batch["a"].reward.tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match=r"obs has shape \(3,\).*\(2, 3\)"):
        batch.replace(obs=np.zeros(3))
    with pytest.raises(TypeError, match="no field 'advantage'"):
        batch.replace(advantage=batch.reward)
    with pytest.raises(KeyError, match="'c' is not in this batch"):
        batch.take([0, 1]).replace(obs={"a": np.zeros((2, 3)), "c": np.zeros((2, 3))})


def test_replace_shares_no_dict_with_the_original():
    batch = mr.JointSampler(two_agents()).all().replace(extras={})

    batch.replace(extras=batch.extras).extras["new"] = batch.reward

    assert batch.extras == {}


def test_concatenate_takes_any_spelling_of_a_device():
    batches = [mr.JointSampler(two_agents(), device=device).all() for device in ("cpu", "cpu:0")]

    assert mr.Batch.concatenate(batches).size == 6


def test_concatenate_pads_time_fills_weights_and_keeps_the_shared_extras():
    store = one_life([10, 11, 12], ends="terminated")
    short = mr.AgentSampler(store, selector=mr.Recent(1)).sample_sequences(1, 1)
    long = mr.AgentSampler(store).sample_episodes(1)
    short.weight = np.float32([0.5])
    short.extras = {"both": np.ones((1, 1)), "own": np.ones((1, 1))}
    long.extras = {"both": np.full((1, 2), 2.0)}

    batch = mr.Batch.concatenate([short, long])

    assert batch.obs.tolist() == [[11, 0], [10, 11]] and batch.valid.tolist() == [[True, False], [True, True]]
    assert batch.trajectory.obs.tolist() == [[11, 12, 0], [10, 11, 12]] and batch.window.tolist() == [[1, 0], [1, 1]]
    assert batch.weight.tolist() == [0.5, 1]
    assert {name: value.tolist() for name, value in batch.extras.items()} == {"both": [[1, 0], [2, 2]]}


def test_concatenate_keeps_the_lanes_of_different_stores():
    stores = [live(numbers_store(lanes=lanes), [0, 1, 2], lane=lanes - 1) for lanes in (2, 3)]

    assert mr.Batch.concatenate(mr.AgentSampler(store).all() for store in stores).lane.tolist() == [1, 1, 2, 2]


def test_concatenate_names_what_differs():
    store = two_agents()
    others = {
        "agents": mr.JointSampler(store, ["a"]).all(),
        "kind": mr.IndependentSampler(store).sample(3),
        "axes": mr.JointSampler(store).sample_episodes(3),
        "history": mr.JointSampler(store, history=2).all(),
        "prev_action": mr.JointSampler(store, prev_action=True).all(),
    }

    for name, other in others.items():
        with pytest.raises(ValueError, match=name):
            mr.Batch.concatenate([mr.JointSampler(store).all(), other])


def test_to_dict_has_the_fields_that_apply_and_goes_by_agent_where_they_differ():
    store = two_agents()

    fields = mr.JointSampler(store, delay={"a": 1, "b": 2}).sample_sequences(4, 5).to_dict()

    assert {"obs", "t", "lane", "team_first"} <= fields.keys() and not {"trajectory", "weight"} & fields.keys()
    assert type(fields["recent_actions"]) is dict
    assert {agent: part.shape for agent, part in fields["recent_actions"].items()} == {"a": (4, 5, 1), "b": (4, 5, 2)}
