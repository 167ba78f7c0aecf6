import copy
import io
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import marl_replay as mr
from marl_replay.export import as_dataset
from marl_replay.sampling.shares import apportion
from tests.compare import STEP_FIELDS, assert_same
from tests.optional import torch
from tests.play import DONE, SEEN, RandomPlay, live, numbers_store, one_life
from tests.reference import tree

KINDS = st.tuples(st.sampled_from(sorted(SEEN)), st.sampled_from(sorted(DONE)))
CLASSES = {"agent": mr.AgentSampler, "independent": mr.IndependentSampler, "joint": mr.JointSampler}


def sampler_of(first, **options):
    """It has the observations `first` to `first + 3`."""
    return mr.AgentSampler(one_life(list(range(first, first + 5))), seed=first, **options)


def as_it_is(batch):
    return batch


BOTH_WAYS = pytest.mark.parametrize("options", [{}, {"transform": as_it_is}], ids=["one block", "joined"])


@pytest.mark.parametrize("kind", CLASSES)
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_each_share_is_what_its_sampler_would_have_drawn_alone(kind, data):
    draw = data.draw
    kinds = [draw(KINDS)] * 2 if kind == "agent" else draw(st.lists(KINDS, min_size=1, max_size=3))
    traits = {"masks": draw(st.sampled_from([None, "obs"])), "state": draw(st.sampled_from([False, "large"]))}
    options = {
        "history": draw(st.sampled_from([None, 2])),
        "delay": draw(st.sampled_from([None, 1])),
        "return_to_go": draw(st.booleans()),
        "device": draw(st.sampled_from([None, "cpu"])),
        "n_step": draw(st.sampled_from([1, 3])),
    }
    ways = [{}, {}, {"priority": mr.Priority()}, {"priority": mr.Priority(), "stride": 2}, {"gamma": 0.5}]
    ways += [{"selector": mr.Recent(3)}, {"transform": as_it_is}, {"n_step": 2}] * draw(st.booleans())
    samplers = []
    for _ in range(draw(st.integers(1, 3))):
        lanes = draw(st.integers(1, 3))
        play = RandomPlay(draw(st.integers(0, 999)), kinds, **traits, extras=True, capacity=9 * lanes, lanes=lanes)
        sampler = CLASSES[kind](play.run(40).store, play.agents, seed=1, **options | draw(st.sampled_from(ways)))
        assume(len(sampler))
        if "priority" in repr(sampler):
            index = sampler.sample(9).index
            sampler.update_priorities(index, play.random.random(tuple(index.shape)))
        samplers.append(sampler)
    twins = copy.deepcopy(samplers)
    mix = mr.Mix(samplers, [draw(st.integers(1, 3)) for _ in samplers])

    for method, time, burn_in in (("sample", (), {}), ("sample_sequences", (2,), {"burn_in": 1})):
        batch = getattr(mix, method)(draw(st.integers(1, 40)), *time, **burn_in)
        source = np.asarray(batch.source).reshape(-1, batch.size)[0]
        assert batch.source.shape == batch.index.shape and sorted(source) == source.tolist()
        assert (batch.weight is not None) == any("priority" in repr(twin) for twin in twins)
        for number in np.unique(source).tolist():
            alone = getattr(twins[number], method)(int((source == number).sum()), *time, **burn_in)
            assert_is_share(batch.take(source == number), alone, number, len(twins))
    assert [sampler.stats() for sampler in samplers] == [twin.stats() for twin in twins]


def assert_is_share(share, alone, source, sources):
    assert_same("index", share.index, alone.index * sources + source)
    assert_same("agent_index", share.agent_index, alone.agent_index)
    if share.weight is not None:
        weight = np.ones(alone.index.shape) if alone.weight is None else np.asarray(alone.weight)
        np.testing.assert_allclose(share.weight, weight / weight.mean(-1, keepdims=True), rtol=1e-5)
    for agent in share.agents:
        for name in [*STEP_FIELDS, "lane", "valid", "first", "team_first"]:
            assert_same(name, getattr(share[agent], name), getattr(alone[agent], name))


@BOTH_WAYS
def test_remainders_carry_over_to_the_next_batch(options):
    mix = mr.Mix([sampler_of(0, **options), sampler_of(10)], [0.9, 0.1])

    batches = [mix.sample(4) for _ in range(10)]

    assert sum(batch.source.sum() for batch in batches) == 4
    assert all((batch.source == (batch.obs >= 10)).all() for batch in batches)


@given(st.lists(st.tuples(st.integers(1, 9), st.lists(st.floats(0, 9), min_size=4, max_size=4)), max_size=30))
def test_no_source_is_ever_far_from_its_share_even_if_the_shares_change(batches):
    owed = [0.0] * 4
    behind = np.zeros(4)
    for draws, shares in batches:
        assume(sum(shares) > 1e-9)
        counts = np.array(apportion(draws, shares, owed))
        behind += draws * np.divide(shares, sum(shares)) - counts
        assert counts.sum() == draws and counts.min() >= 0 and not counts[np.equal(shares, 0)].any()
        assert np.abs(behind).max() < 2 and np.allclose(behind, owed)


@BOTH_WAYS
def test_a_sampler_with_nothing_to_draw_leaves_its_share_to_the_others_and_is_owed_nothing(options):
    online = numbers_store()
    mix = mr.Mix([sampler_of(0, **options), mr.AgentSampler(online, priority=mr.Priority())], [1, 1])

    early = mix.sample(4)
    live(online, [7, 8])

    assert early.source.tolist() == [0] * 4 and early.weight.tolist() == [1] * 4
    assert mix.sample(4).source.tolist() == [0, 0, 1, 1]


def test_a_selector_that_has_nothing_costs_the_others_no_step():
    mix = mr.Mix([sampler_of(0, selector=mr.Shuffled()), sampler_of(10, selector=mr.Subset([999]))], [1, 1])

    assert sorted(mix.sample(4).obs.tolist()) == [0, 1, 2, 3]


def test_without_a_step_in_any_sampler_that_has_a_share_there_is_not_enough_data():
    mix = mr.Mix([sampler_of(0), mr.AgentSampler(numbers_store())], [0, 1])

    assert len(mix) == 0
    with pytest.raises(mr.NotEnoughData):
        mix.sample(4)
    mix.shares = np.array([3, 1])
    assert mix.shares == (0.75, 0.25) and len(mix) == 4


@pytest.mark.parametrize(
    "shares", [[1], [1, -1], [0, 0], [1, np.nan], [1, np.inf], ["a", "b"], 0.5, None, {0: 1, 1: 1}]
)
def test_shares_that_make_no_sense_are_refused(shares):
    with pytest.raises(ValueError, match="shares must be a number for each of the 2 samplers"):
        mr.Mix([sampler_of(0), sampler_of(10)], shares)


@BOTH_WAYS
def test_updates_go_to_the_samplers_that_have_priorities(options):
    priority = mr.Priority(alpha=1, epsilon=0)
    samplers = [sampler_of(0, priority=priority, **options), sampler_of(10), sampler_of(20, priority=priority)]
    mix = mr.Mix(samplers, [1, 1, 1])
    batch = mix.sample(300)

    mix.update_priorities(batch.index, batch.obs + 1)

    assert samplers[0].priorities(samplers[0].indices()).tolist() == [1, 2, 3, 4]
    assert samplers[2].priorities(samplers[2].indices()).tolist() == [21, 22, 23, 24]
    with pytest.raises(ValueError, match="No priority was changed"):
        mix.update_priorities(batch.index, np.where(batch.source == 2, np.nan, 9))
    assert samplers[0].priorities(samplers[0].indices()).tolist() == [1, 2, 3, 4]


def test_updates_are_refused_if_no_sampler_has_a_use_for_them():
    mix = mr.Mix([sampler_of(0)], [1])

    with pytest.raises(ValueError, match="No sampler of this Mix has priorities"):
        mix.update_priorities(mix.sample(2).index, [1, 1])


@BOTH_WAYS
def test_a_batch_of_a_mix_cannot_be_written_back_even_if_all_is_from_one_store(options):
    sampler = sampler_of(0, **options)
    batch = mr.Mix([sampler, sampler], [1, 1]).sample(2)

    with pytest.raises(ValueError, match="from another store, or from several"):
        sampler.write_back(batch, reward=batch.reward)


def test_other_shapes_are_refused_at_once_and_other_differences_at_the_first_draw():
    wider = mr.AgentSampler(numbers_store(seen=spaces.Box(0, 1, (2,))))
    with pytest.raises(ValueError, match=r"observation of 'a' is float32 in sampler 0, but float32\[2\] in sampler 1"):
        mr.Mix([sampler_of(0), wider], [1, 1])

    with_history = mr.Mix([sampler_of(0), mr.AgentSampler(numbers_store(), history=2)], [1, 1])
    with pytest.raises(ValueError, match="differ in history"):
        with_history.sample(2)
    with pytest.raises(ValueError, match=r"Samplers 0 and 1 .* only one has next_state, state"):
        mr.Mix([sampler_of(0), mr.AgentSampler(numbers_store(state_space=spaces.Discrete(2)))], [1, 1]).sample(2)
    with pytest.raises(ValueError, match=r"this Mix do not fit together.* return_to_go"):
        mr.Mix([sampler_of(0), sampler_of(10, return_to_go=True, transform=as_it_is)], [1, 1]).sample(2)


def test_a_batch_has_the_extras_that_all_of_its_sources_have():
    steps = ([0.5], [0.5], [0], [1])
    first = mr.Store.from_arrays(*steps, extras={"both": [1], "one": [0]})
    second = mr.Store.from_arrays(*steps, extras={"both": [2]})

    batch = mr.Mix([mr.AgentSampler(first), mr.AgentSampler(second)], [1, 1]).sample(2)

    assert tree(np.ndarray.tolist, batch.extras) == {"both": [1, 2]}


def test_each_transform_sees_its_own_part_and_a_subclass_draws_in_its_own_way():
    class Doubling(mr.AgentSampler):
        def sample(self, batch_size):
            batch = super().sample(batch_size)
            return batch.replace(obs=2 * batch.obs)

    def ten(**options):
        return mr.AgentSampler(one_life([10, 0]), **options)

    halve = mr.Normalize((0, 2), epsilon=0)

    assert mr.Mix([Doubling(ten().store), ten()], [1, 1]).sample(2).obs.tolist() == [20, 10]
    assert mr.Mix([ten(transform=halve), ten()], [1, 1]).sample(2).obs.tolist() == [5, 10]
    assert mr.Mix([ten(), ten(transform=halve)], [1, 1]).sample(2).obs.tolist() == [10, 5]
    assert mr.Mix([ten(transform=halve), ten(transform=halve)], [1, 1]).sample(2).obs.tolist() == [5, 5]


def test_a_saved_state_or_a_copy_goes_on_with_the_same_batches():
    def new_mix():
        return mr.Mix([sampler_of(0, priority=mr.Priority()), sampler_of(10)], [1, 1])

    mix = new_mix()
    mix.shares = [0.3, 0.4]
    mix.sample(1)
    file = io.BytesIO()
    torch.save(mix.state_dict(), file)
    resumed = new_mix()
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    mixes = [mix, resumed, pickle.loads(pickle.dumps(mix))]

    first, *others = ([own.sample(1).index.item() for _ in range(20)] for own in mixes)

    assert others == [first, first]


def test_a_state_that_one_sampler_refuses_changes_none():
    mix = mr.Mix([sampler_of(0), sampler_of(10)], [1, 1])
    state = mix.state_dict()
    state["samplers"][1]["random"] = "damaged"
    mix.sample(3)
    before = mix.state_dict()

    for damaged in (state, {}, state | {"owed": [0, np.nan]}, state | {"samplers": []}):
        with pytest.raises(ValueError, match="cannot be loaded"):
            mix.load_state_dict(damaged)
        assert mix.state_dict() == before


def test_a_mix_can_be_prefetched_and_be_a_dataset():
    mix = mr.Mix([sampler_of(0, device="cpu"), sampler_of(10, device="cpu")], [1, 3])

    first, second = torch.utils.data.DataLoader(as_dataset(mix, 64, batches=2), batch_size=None, num_workers=2)
    with mix.prefetch(4) as batches:
        assert next(batches).to_tensordict()["source"].tolist() == [0, 1, 1, 1]

    assert first.source.sum() == second.source.sum() == 48
    assert first.index[16:].tolist() != second.index[16:].tolist()
