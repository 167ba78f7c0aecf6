import copy
import pickle
import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import marl_replay as mr
from tests.compare import Comparison
from tests.optional import torch
from tests.play import live, numbers_store, one_life
from tests.sampling.test_against_reference import cases


class Calling(mr.Selector):
    """A deep copy of a function is the function itself, so a test sees what each pool's selector does."""

    def __init__(self, function):
        self.function = function

    def select(self, steps, n, rng):
        return self.function(steps, n, rng)


class Worst(mr.Selector):
    def __init__(self):
        self.errors = {}

    def select(self, steps, n, rng):
        return [max(steps, key=lambda index: self.errors.get(index, 0))] * n

    def update(self, index, errors):
        self.errors.update(zip(index.tolist(), errors.tolist(), strict=True))

    def state_dict(self):
        return {"errors": self.errors}

    def load_state_dict(self, state):
        self.errors = state["errors"]


def step(store, observation):
    store.add({"a": 0}, {"a": observation}, {"a": 0}, {}, {})


@pytest.mark.parametrize("kind", ["agent", "independent", "joint"])
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data(), k=st.integers(0, 6))
def test_steps_are_the_pools_indices_in_the_order_of_the_reference(kind, data, k):
    play, agents, options = data.draw(cases(kind, goals=False))
    comparison = Comparison(play.store, play.log, kind, agents, **options)
    integers = np.arange(-3, 1000)
    shown = []

    def look(steps, n, rng):
        views = (steps, steps.newest(k), steps.newest(k).newest(k + 1))
        shown.append([(len(view), list(view), set(integers[view.holds(integers)])) for view in views])
        return steps[[-1] * n]

    sampler = type(comparison.sampler)(play.store, agents, **options | {"priority": None, "selector": Calling(look)})
    for calls in (12, 45):
        play.run(calls)
        comparison.check()
        if not len(sampler):
            continue
        shown.clear()
        sampler.sample(1)
        for pool, views in zip(comparison.reader.teams if kind == "independent" else [None], shown, strict=True):
            rings = {}
            for index, (team, lane, row) in comparison.by_index.items():
                if pool in (None, team) and comparison.reader.on_stride(team, lane, row):
                    rings.setdefault((team, lane), []).append(index)
            every = [index for ring in rings.values() for index in ring]
            newest = [index for ring in rings.values() for index in ring[max(len(ring) - k, 0) :]]
            assert views == [(len(wanted), wanted, set(wanted)) for wanted in (every, newest, newest)]


def test_steps_are_indexed_as_an_array_is_and_only_during_their_select():
    kept = []

    def look(steps, n, rng):
        index = np.asarray(steps)
        for positions in (1, -1, slice(None, None, -2), [[0, 1], [2, 2]], np.uint8([2]), index == index[1], []):
            assert np.array_equal(steps[positions], index[positions])
        for positions in (3, -4, [0, 2**62], np.uint64([2**63]), np.array([-(2**63)]), [0.5]):
            with pytest.raises(IndexError):
                steps[positions]
        kept.append(steps)
        return index[:n]

    sampler = mr.AgentSampler(one_life([0, 1, 2, 3]), selector=Calling(look))
    sampler.sample(1)
    sampler.selectors[0].function = lambda steps, n, rng: kept[0][:n]
    step(sampler.store, 4)

    with pytest.raises(RuntimeError, match="earlier select"):
        sampler.sample(1)


@pytest.mark.parametrize(
    "result",
    [
        *([0, bad] for bad in (-1, 1, 4, 99, 2**63 - 1, 2**64, -(2**70), 0.5, None, "0")),
        *([0], [0, 0, 0], [[0, 0]], 0, None, np.array([True, False])),
        *(([0, 0], weight) for weight in ([1], 1, [1, np.nan], [1, 1e39], ["a", "b"])),
    ],
    ids=repr,
)
def test_whatever_else_a_selector_returns_is_refused(result):
    store = live(numbers_store(["a", "b"]), [0, 1, 2])  # The steps of "a" are 0 and 2. Those of "b" are 1 and 3.
    sampler = mr.AgentSampler(store, "a", selector=Calling(lambda *_: result))

    with pytest.raises(ValueError, match=r"Calling\.select"):
        sampler.sample(2)


def test_weights_come_along_and_sequences_stand_around_the_selected_steps():
    selector = Calling(lambda steps, n, rng: (torch.from_numpy(steps[[2, 0]]), [0.5, 2]))
    sampler = mr.JointSampler(one_life([10, 11, 12, 13]), selector=selector)

    batch = sampler.sample_sequences(2, 1, burn_in=1)

    assert batch.obs.tolist() == [[[11, 12], [0, 10]]]
    assert (batch.weight.dtype, batch.weight.tolist()) == (np.float32, [0.5, 2])


def test_a_selector_never_gets_an_empty_pool_and_never_comes_with_priorities():
    selector = Calling(lambda *_: pytest.fail("It was called."))

    with pytest.raises(mr.NotEnoughData):
        mr.AgentSampler(one_life([0]), selector=selector).sample(1)
    with pytest.raises(ValueError, match="only one of them"):
        mr.AgentSampler(one_life([0]), selector=selector, priority=mr.Priority())


def test_a_step_that_a_writer_overwrites_meanwhile_is_selected_again():
    store, asked = one_life([0, 1, 2, 3], capacity=4), []

    def select_while_a_writer_goes_on(steps, n, rng):
        asked.append(n)
        if n == 1:
            return steps[[-1]], [7]
        writer = threading.Thread(target=step, args=(store, 4), daemon=True)
        writer.start()
        writer.join(60)
        return steps[[1, 0, 2]], [1, 2, 3]

    batch = mr.AgentSampler(store, selector=Calling(select_while_a_writer_goes_on)).sample(3)

    assert (asked, batch.obs.tolist(), batch.weight.tolist()) == ([3, 1], [1, 3, 2], [1, 7, 3])


def test_beside_a_fast_writer_every_draw_is_a_whole_step():
    store, stop = one_life([0, 1], capacity=4), threading.Event()

    def slowly_the_oldest(steps, n, rng):
        time.sleep(0.001)
        return steps[[0] * n]

    def write():
        while not stop.is_set():
            step(store, store.total_steps + 1)

    sampler = mr.AgentSampler(store, selector=Calling(slowly_the_oldest))
    writer = threading.Thread(target=write)
    writer.start()
    try:
        batches = [sampler.sample(4) for _ in range(10)]
    finally:
        stop.set()
        writer.join()

    assert all((batch.next_obs == batch.obs + 1).all() and (batch.obs == batch.index).all() for batch in batches)


def test_each_pool_has_its_own_copy_which_gets_its_own_errors():
    given_selector = Worst()
    sampler = mr.IndependentSampler(live(numbers_store(["a", "b"]), [0, 1, 2, 3]), selector=given_selector)
    index = np.array([mr.AgentSampler(sampler.store, agent).indices() for agent in "ab"])

    sampler.update_priorities(index, [[0, 5, 1], [0, 1, 5]])

    assert sampler.sample(1).obs.tolist() == [[1], [2]]
    assert [sorted(selector.errors) for selector in sampler.selectors] == index.tolist()
    assert given_selector.errors == {} and sampler.on(sampler.store).sample(1).obs.tolist() == [[0], [0]]
    with pytest.raises(ValueError, match="Recent has none"):
        mr.IndependentSampler(sampler.store, selector=mr.Recent(1)).update_priorities(index, index)


@pytest.mark.parametrize(
    "selector",
    [mr.Recent(5), mr.Shuffled(), mr.Subset(range(9)), Worst()],
    ids=lambda selector: type(selector).__name__,
)
def test_a_saved_or_copied_sampler_goes_on_with_the_same_batches(selector, tmp_path):
    sampler = mr.IndependentSampler(live(numbers_store(["a", "b"]), range(12)), selector=selector, seed=0)
    first = sampler.sample(4)
    if isinstance(selector, Worst):
        sampler.update_priorities(first.index + 6, np.ones((2, 4)))
    torch.save(sampler.state_dict(), tmp_path / "state.pt")
    resumed = mr.IndependentSampler(sampler.store, selector=selector)
    resumed.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))

    others = [resumed, copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler))]

    for _ in range(4):
        wanted = sampler.sample(4).index.tolist()
        assert [other.sample(4).index.tolist() for other in others] == [wanted] * 3


@pytest.mark.parametrize("selector", [None, Worst()])
def test_the_state_of_another_selector_is_refused(selector):
    store = one_life([0, 1])
    state = mr.AgentSampler(store, selector=mr.Shuffled()).state_dict()

    with pytest.raises(ValueError, match="sampler is unchanged"):
        mr.AgentSampler(store, selector=selector).load_state_dict(state)


def assert_uniform_over(batch, observations):
    seen, counts = np.unique(batch.obs, return_counts=True)
    assert seen.tolist() == observations and stats.chisquare(counts).pvalue > 0.001


def test_recent_is_uniform_over_the_newest_of_each_lane():
    store = live(live(numbers_store(lanes=2), range(9)), [20, 21, 22], lane=1)

    assert_uniform_over(mr.AgentSampler(store, selector=mr.Recent(3), seed=0).sample(5000), [5, 6, 7, 20, 21])


def test_shuffled_gives_no_step_twice_in_a_pass_while_steps_come_and_go():
    store = one_life(range(21), capacity=21)
    sampler = mr.AgentSampler(store, selector=mr.Shuffled(), seed=0)
    early = sampler.sample(7).obs.tolist()
    for observation in range(21, 26):  # The steps 0 to 4 go, and 20 to 24 come.
        step(store, observation)
    left = sorted(set(range(5, 20)) - set(early))

    late = [observation for _ in range(20) for observation in sampler.sample(3).obs.tolist()]

    assert len(set(early)) == 7 and sorted(late[: len(left)]) == left
    passes = np.reshape(late[len(left) :][:40], (2, 20))
    assert np.sort(passes).tolist() == [list(range(5, 25))] * 2 and (passes[0] != passes[1]).any()


@pytest.mark.parametrize("batch_size", [2, 3000])
def test_subset_is_uniform_over_those_of_its_steps_that_are_left(batch_size):
    store = one_life(range(40), capacity=40)
    index = mr.AgentSampler(store).indices()[::2]
    sampler = mr.AgentSampler(store, selector=mr.Subset([*index, index[-1], -5]), seed=0)
    live(store, range(100, 130))

    batch = mr.Batch.concatenate(sampler.sample(batch_size) for _ in range(max(600 // batch_size, 1)))

    assert_uniform_over(batch, [30, 32, 34, 36, 38])
    live(store, range(200, 220))
    with pytest.raises(mr.NotEnoughData, match="Subset"):
        sampler.sample(1)
