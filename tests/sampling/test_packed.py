"""A large batch of episodes lays its fields out when they are read. No user can tell."""

import contextlib
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import marl_replay as mr
from marl_replay.batch import Packed, recycled_empty, recycling, values_of
from marl_replay.schema import leaves_of
from tests.optional import torch
from tests.play import live, numbers_store, one_life
from tests.sampling.test_against_reference import cases, packing

KINDS = {"agent": mr.AgentSampler, "independent": mr.IndependentSampler, "joint": mr.JointSampler}
READS = [
    lambda batch: batch.trajectory.vector("obs"),
    lambda batch: batch.trajectory.vector("state"),
    lambda batch: batch.trajectory.prev_action,
    lambda batch: batch.trajectory.to_dict(),
    lambda batch: batch.vector("next_obs"),
    lambda batch: batch.flat("state"),
    lambda batch: batch.flat("obs"),
    lambda batch: batch.next_action_mask,
    lambda batch: batch.take([1, 0]).to_dict(),
    lambda batch: mr.Batch.concatenate([batch, batch]).trajectory.to_dict(),
    lambda batch: pickle.loads(pickle.dumps(batch)).to_dict(),
]


def packed_episode(store, **options):
    with packing(True):
        batch = mr.AgentSampler(store, **options).sample_episodes(1)
    assert type(values_of(batch).peek("obs")) is Packed
    return batch


def outcome(read, batch):
    try:
        return [(type(leaf), leaf.dtype, leaf.shape, leaf.tolist()) for leaf in leaves_of(read(batch))]
    except (ValueError, AttributeError) as error:  # The field does not apply.
        return str(error)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40)
@given(data=st.data())
def test_packed_episodes_read_like_others_in_any_order(kind, data):
    play, agents, options = data.draw(cases(kind, goals=False))
    options |= {"n_step": 1, "device": data.draw(st.sampled_from([None, "cpu"]))}
    play.run(40)

    with contextlib.suppress(mr.NotEnoughData):
        with packing(True):
            packed = KINDS[kind](play.store, agents, **options).sample_episodes(3)
        plain = KINDS[kind](play.store, agents, **options).sample_episodes(3)

        for read in data.draw(st.permutations(READS)):
            assert outcome(read, packed) == outcome(read, plain)


def test_unread_fields_outlast_their_rows_in_the_store():
    store = one_life([1, 2, 3], ends="terminated", capacity=3)
    batch = packed_episode(store)

    live(store, [7, 8, 9])

    assert batch.trajectory.obs.tolist() == [[1, 2, 3]] and batch.next_obs.tolist() == [[2, 3]]


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_change_in_place_reaches_only_a_trajectory_that_is_first_read_after_it(device):
    store = one_life([1, 2, 3], ends="terminated")
    before = packed_episode(store, device=device)
    after = packed_episode(store, device=device)

    before.obs[...] = 5
    trajectory = after.trajectory
    after.obs[...] = 5

    assert before.trajectory.obs.tolist() == [[5, 5, 3]] and before.vector().tolist() == [[[5], [5]]]
    assert trajectory.obs.tolist() == [[1, 2, 3]] and after.trajectory.obs is trajectory.obs


def test_a_change_to_the_trajectory_or_a_vector_reaches_no_other_field():
    batch = packed_episode(one_life([1, 2, 3], ends="terminated"), prev_action=True)

    batch.vector()[...] = 5
    batch.trajectory.obs[...] = 6
    batch.trajectory.prev_action[...] = 7

    assert batch.obs.tolist() == [[1, 2]] and batch.next_obs.tolist() == [[2, 3]]
    assert batch.prev_action.tolist() == [[[0, 0, 0], [1, 0, 0]]]


def test_a_new_part_of_a_dict_renews_the_trajectory():
    store = live(numbers_store(seen=spaces.Dict(x=spaces.Discrete(9))), [{"x": 1}, {"x": 2}], ends="terminated")
    batch = packed_episode(store)
    assert batch.trajectory.obs["x"].tolist() == [[1, 2]]

    batch.obs["x"] = batch.obs["x"] + 4

    assert batch.trajectory.obs["x"].tolist() == [[5, 2]]


def test_memory_is_used_again_only_after_its_last_view_has_gone():
    array = recycled_empty((1000, 1000), np.uint8)
    address = array.ctypes.data
    view = torch.from_numpy(array[5:].view(np.int8))[1]
    del array

    other = recycled_empty((1000, 1000), np.uint8)
    del view

    assert other.ctypes.data != address and recycled_empty((999, 999), np.uint8).ctypes.data == address


def test_no_more_memory_is_kept_than_the_limit():
    arrays = [recycled_empty((1 << 25,), np.uint8) for _ in range(6)]

    arrays.clear()

    assert sum(map(len, recycling._spare.values())) == 1 << 27


@pytest.mark.parametrize("actions", [7, 8, 9, 17])
def test_a_mask_of_any_bytes_comes_out_as_bools(actions):
    masks = np.zeros((4, actions), np.int8)
    masks[0, 0] = -128
    masks[1, -1] = 2
    masks[2, 1::2] = 127
    seen = spaces.Dict(observation=spaces.Discrete(2), action_mask=spaces.Box(-128, 127, (actions,), np.int8))
    store = mr.Store({"a": seen}, {"a": spaces.Discrete(actions)}, 10)
    live(store, [{"observation": 0, "action_mask": mask} for mask in masks])

    batch = mr.AgentSampler(store).all()

    assert batch.action_mask.view(np.uint8).tolist() == (masks[:3] != 0).tolist()
    assert batch.next_action_mask[2].all()
