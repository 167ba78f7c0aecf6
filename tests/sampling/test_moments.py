"""`moments`, `Normalize`, `stats` and `return_to_go`."""

import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import marl_replay as mr
from marl_replay.sampling import moments
from tests.optional import torch
from tests.play import DONE, SEEN, RandomPlay, goal_reward, live, numbers_store, one_life
from tests.reference import tree

KINDS = st.tuples(st.sampled_from(sorted(SEEN)), st.sampled_from(sorted(DONE)))
FEWER = settings(max_examples=settings().max_examples // 3)


def logged_moments(log, agents, field):
    lives = [life for life in log.lives if life.agent in agents]
    name = {"obs": "o", "action": "a", "reward": "r", "state": "states"}[field]
    values = [getattr(life, name)[t] for life in lives for t in range(life.T) if log.holds(life, t)]
    assume(values)
    stacked = tree(lambda *leaves: np.array(leaves, np.float64), *values)
    return tree(lambda array: array.mean(0), stacked), tree(lambda array: array.std(0), stacked)


def assert_alike(got, wanted):
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    np.testing.assert_allclose(got, wanted, 1e-3)


def assert_close(got, wanted):
    def leaf(wanted, got):
        assert got.dtype == np.float64 and got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, atol=1e-9)

    tree(leaf, wanted, got)


@FEWER
@given(st.integers(0, 999), KINDS, st.sampled_from(["obs", "action", "reward", "state"]), st.booleans(), st.booleans())
def test_moments_are_of_the_held_steps_as_stored(seed, kind, field, turn_based, compress):
    play = RandomPlay(seed, [kind] * 2, state=True, capacity=30, lanes=2, turn_based=turn_based, compress=compress)
    play.run(60)
    options = {"history": 3, "n_step": 2, "stride": 2, "transform": lambda batch: 1 / 0, "device": "cpu"}
    by_agent = {agent: logged_moments(play.log, [agent], field) for agent in play.agents}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(moments, "_NUMBERS_AT_ONCE", 40)
        pooled = mr.AgentSampler(play.store, play.agents, **options).moments(field)

    assert_close(pooled, logged_moments(play.log, play.agents, field))
    assert_close(mr.IndependentSampler(play.store, **options).moments(field), by_agent)


def test_a_small_spread_around_a_large_mean_is_not_lost():
    store = one_life([1e12, 1e12 + 2, 0], seen=spaces.Box(-np.inf, np.inf, (), np.float64))

    assert mr.AgentSampler(store).moments() == (1e12 + 1, 1)


def test_moments_say_what_is_missing():
    sampler = mr.AgentSampler(numbers_store())

    with pytest.raises(mr.NotEnoughData, match="no step of 'a'"):
        sampler.moments()
    with pytest.raises(ValueError, match="no state"):
        sampler.moments("state")
    with pytest.raises(ValueError, match="field must be 'obs' or 'reward'"):
        sampler.moments("next_obs")


def normalized(value, mean, std, is_real):
    """`is_real` comes from a store that has ones wherever this one has an observation."""
    if value.dtype.kind != "f":
        return value
    return np.where(is_real, (value - mean) / (std + 0.5), 0).astype(value.dtype)


@pytest.mark.parametrize("kind", [mr.AgentSampler, mr.IndependentSampler, mr.JointSampler])
@FEWER
@given(data=st.data())
def test_normalize_changes_real_floats_of_observations_and_nothing_else(kind, data):
    draw = data.draw
    kinds = [draw(KINDS)] * 2 if kind is mr.AgentSampler else [draw(KINDS), draw(KINDS)]
    play = RandomPlay(draw(st.integers(0, 999)), kinds, capacity=60, lanes=2)
    ones = RandomPlay(0, kinds, capacity=60, lanes=2).store
    both = play.both

    def also_with_ones(method, *arguments, **options):
        both(method, *arguments, **options)
        changed = list(arguments)
        if arguments:
            changed[method == "add"] = tree(np.ones_like, arguments[method == "add"])
        getattr(ones, method)(*changed, **options)

    play.both = also_with_ones
    play.run(40)
    options = {"seed": 0, "delay": draw(st.sampled_from([None, 1])), "n_step": draw(st.sampled_from([1, 2]))}
    options |= {"history": draw(st.sampled_from([None, 3])), "padding": draw(st.sampled_from(["zeros", "repeat"]))}
    assume(len(mr.IndependentSampler(play.store, **options)))
    own = mr.IndependentSampler(play.store).moments()
    is_shared = kinds[0][0] == kinds[1][0] and draw(st.booleans())
    transform = pickle.loads(pickle.dumps(mr.Normalize(own["a"] if is_shared else own, epsilon=0.5)))
    device = draw(st.sampled_from([None, "cpu"]))
    samplers = [kind(play.store, play.agents, **options, transform=transform, device=device)]
    samplers += [kind(store, play.agents, **options) for store in (play.store, ones)]

    for call in (lambda s: s.sample(5), lambda s: s.sample_sequences(3, 3, burn_in=1), lambda s: s.latest()):
        got, plain, marks = map(call, samplers)
        for agent in play.agents:
            mean, std = own["a" if is_shared else agent]
            for name in ("obs", "next_obs", "delayed_obs", "next_delayed_obs"):
                if (value := getattr(plain[agent], name)) is not None:
                    wanted = tree(normalized, value, mean, std, getattr(marks[agent], name))
                    result = getattr(got[agent], name)
                    tree(lambda a, b: assert_alike(np.asarray(b), a), wanted, result)
                    tree(lambda leaf: pytest.fail() if torch.is_tensor(leaf) != bool(device) else None, result)


def test_normalize_keeps_a_mask_of_floats_and_reaches_the_derived_fields():
    seen = spaces.Dict(x=spaces.Box(0, 99, ()), action_mask=spaces.Box(0, 1, (3,)))
    store = one_life([{"x": x, "action_mask": [1, x == 10, 0]} for x in (10, 30, 40)], seen=seen)
    sampler = mr.AgentSampler(store, delay=0)
    sampler.transform = mr.Normalize(sampler.moments(), epsilon=0)

    batch = sampler.rollout()

    assert batch.obs["action_mask"].tolist() == [[[1, 1, 0], [1, 0, 0]]]
    assert batch.next_augmented_obs[..., 0].tolist() == [[1, 2]]
    assert sampler.get_sequences(sampler.indices()[:1], 3).trajectory.obs["x"].tolist() == [[-1, 1, 2, 0]]


@pytest.mark.parametrize(
    ("given_moments", "message"),
    [
        ({"b": (0, 1)}, "has the moments of 'b', but not of 'a'"),
        ((np.zeros(3), np.ones(3)), r"moments of 'a' have shape \(3,\), but its observation has \(\)"),
        ((np.nan, 1), "must be finite"),
        ((0, -1), "above 0"),
        (np.zeros(3), r"must be \(mean, std\)"),
    ],
)
def test_normalize_refuses_moments_that_do_not_fit(given_moments, message):
    with pytest.raises(ValueError, match=message):
        mr.AgentSampler(one_life([1, 2]), transform=mr.Normalize(given_moments)).all()


@pytest.mark.parametrize("device", [None, "cpu"])
def test_normalize_makes_no_infinity_of_a_float16(device):
    store = one_life([100, 0], ends="terminated", seen=spaces.Box(0, 100, (), np.float16))
    sampler = mr.AgentSampler(store, device=device)
    sampler.transform = mr.Normalize(sampler.moments())

    assert sampler.all().next_obs.tolist() == [-65504]


def test_stats_count_the_valid_steps_that_were_drawn_and_are_saved():
    store = live(numbers_store(["a", "b"]), [0, 1, 2, 3, 4])
    sampler = mr.AgentSampler(store, "a", selector=mr.Subset([mr.AgentSampler(store, "a").indices()[2]]))

    sampler.sample(5)
    sampler.sample_sequences(1, 9, burn_in=2)  # Two steps.
    sampler.rollout()  # Four.
    sampler.get(sampler.all().index)
    sampler.latest()
    independent = mr.IndependentSampler(store)
    independent.sample(8)

    assert pickle.loads(pickle.dumps(sampler)).stats() == {"drawable": 4, "drawn": 11, "replay_ratio": 11 / 4}
    assert independent.stats() == {"drawable": 4, "drawn": 8, "replay_ratio": 2}
    assert mr.JointSampler(numbers_store()).stats() == {"drawable": 0, "drawn": 0, "replay_ratio": 0}


def test_return_to_go_stops_at_the_end_of_a_life_and_is_partial_in_an_open_one():
    store = live(one_life([0, 0, 0, 0], rewards=[1, 2, 4], ends="truncated"), [0, 0], rewards=[8])
    sampler = mr.AgentSampler(store, gamma=0.5, return_to_go=True)

    assert sampler.all().return_to_go.tolist() == [1 + 1 + 1, 2 + 2, 4, 8]
    store.add({"a": 0}, {"a": 0}, {"a": 2}, {}, {})
    assert sampler.all().to_tensordict()["return_to_go"][3:].tolist() == [[9], [2]]
    assert sampler.latest().return_to_go is None


def test_return_to_go_is_refused_with_hindsight():
    with pytest.raises(ValueError, match=r"return_to_go .* hindsight"):
        mr.AgentSampler(numbers_store(), return_to_go=True, hindsight=mr.Hindsight(goal_reward))
