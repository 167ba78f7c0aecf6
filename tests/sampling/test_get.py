"""`get` and `transform`. The property tests compare what `get` returns with the reference."""

import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import marl_replay as mr
from tests.optional import tensor
from tests.play import live, numbers_store, one_life

INTEGERS = st.integers(-5, 200) | st.integers() | st.sampled_from([2**31, 2**63 - 1, 2**63, -(2**63), 2**64 + 2])


@given(index=st.lists(INTEGERS, min_size=1, max_size=3))
def test_any_integer_gives_its_own_step_or_an_error(index):
    store = numbers_store(["a", "b", "c"], capacity=14, lanes=2)
    for episode in range(6):
        live(store, [10 * episode + t for t in range(4)], ends="truncated", lane=episode % 2)
    sampler = mr.AgentSampler(store, ["c", "a"])
    seen = dict(zip(sampler.indices().tolist(), sampler.all().obs.tolist(), strict=True))

    assert sampler.can_get(index).tolist() == [value in seen for value in index]
    if set(index) <= seen.keys():
        assert sampler.get(index).obs.tolist() == [seen[value] for value in index]
        return
    for call in (sampler.get, lambda index: sampler.get_sequences(index, 2)):
        with pytest.raises(ValueError, match="cannot be drawn"):
            call(index)


@pytest.mark.parametrize(
    "form",
    [list, tuple, tensor, np.int32, np.uint64, lambda x: np.repeat(x, 2)[::2], lambda x: np.array(x, ">i8")],
)
def test_an_index_may_come_in_any_form(form):
    sampler = mr.AgentSampler(one_life([10, 11, 12, 13]))

    assert sampler.get(form(sampler.indices()[[2, 0]].tolist())).obs.tolist() == [12, 10]


@pytest.mark.parametrize("index", [[0.0], [0.5], [True], ["0"], [None], [[0]], 0, [[0], [0, 1]]])
def test_what_is_not_shaped_like_an_index_is_refused(index):
    with pytest.raises(ValueError, match="index must"):
        mr.AgentSampler(one_life([10, 11, 12])).get(index)


def test_no_index_gives_an_empty_batch():
    sampler = mr.JointSampler(numbers_store(["a", "b"]), history=3)

    assert sampler.get(sampler.indices()).obs.shape == (2, 0, 3)
    assert sampler.get_sequences([], 4).obs.shape == (2, 0, 4, 3)


def test_a_step_that_is_overwritten_or_cleared_is_gone():
    sampler = mr.AgentSampler(one_life([0, 1, 2, 3], capacity=4), priority=mr.Priority(alpha=1, epsilon=0))
    index = sampler.indices()
    sampler.update_priorities(index, [2, 3, 4])

    sampler.store.add({"a": 0}, {"a": 4}, {"a": 0}, {}, {})
    assert sampler.can_get(index).tolist() == [False, True, True]
    assert sampler.priorities(index).tolist() == [0, 3, 4]

    sampler.store.clear()
    assert not sampler.can_get(index).any() and not sampler.priorities(index).any()


def test_each_row_of_an_independent_index_is_one_agents():
    sampler = mr.IndependentSampler(live(numbers_store(["a", "b"]), [0, 1, 2]))
    index = sampler.sample(4).index

    assert sampler.can_get(index).all() and not sampler.can_get(index[::-1]).any()
    assert not hasattr(sampler, "indices")
    with pytest.raises(ValueError, match=r"\(2, B\)"):
        sampler.get(index[0])


def test_a_transform_sees_every_batch_and_can_be_set():
    store = live(one_life([1, 1], ends="terminated"), [1, 1])
    sampler = mr.AgentSampler(store, transform=lambda batch: batch.replace(obs=batch.obs + 100))
    index = sampler.indices()
    with sampler.prefetch(2) as batches:
        prefetched = next(batches)

    batches = [sampler.sample(2), sampler.sample_sequences(2, 1), sampler.sample_episodes(2), prefetched]
    batches += [sampler.all(), sampler.get(index), sampler.get_sequences(index, 1)]
    batches += [sampler.latest(), sampler.on(store).latest(lane=None)]

    assert all((batch.obs == 101).all() for batch in batches)
    sampler.transform = None
    assert sampler.latest().obs == 1


def test_a_subclass_may_have_members_of_its_own():
    class Own(mr.AgentSampler):
        def __init__(self, store):
            super().__init__(store)
            self.options = self.random = self.layout = "mine"

        def transform(self, batch):
            pytest.fail("It is not the option.")

    sampler = Own(one_life([5, 6], ends="truncated"))

    assert [batch.obs.item() for batch in (sampler.sample(1), sampler.all(), sampler.sample_episodes(1))] == [5] * 3


def test_a_writer_does_not_wait_for_a_transform():
    store = one_life([0, 1])

    def write_meanwhile(batch):
        writer = threading.Thread(target=live, args=(store, [2, 3]), daemon=True)
        writer.start()
        writer.join(60)
        assert not writer.is_alive()
        return batch

    mr.AgentSampler(store, transform=write_meanwhile).sample(1)

    assert len(store) == 2


def test_a_transform_must_be_a_function_that_returns_a_batch():
    sampler = mr.AgentSampler(one_life([0, 1]), transform=lambda batch: None)

    with pytest.raises(TypeError, match="must return a Batch"):
        sampler.sample(1)
    with pytest.raises(ValueError, match="transform must be a function"):
        sampler.transform = 3
