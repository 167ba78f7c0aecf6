"""Masks mean what Gymnasium's `space.sample(mask)` takes them to mean, part by part."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import marl_replay as mr
from marl_replay.schema import map_tree
from tests.play import NUMBER

BITS, DIALS = spaces.MultiBinary(3), spaces.MultiDiscrete([2, 3])
MIXED = spaces.Dict(move=spaces.Discrete(2), bits=BITS, force=spaces.Box(0, 1, (2,)))

# The action space, then what is given for a step's two observations, then what a batch has for these.
CASES = {
    "bits": (BITS, [[0, 1, 2], [0, 0, 0]], [[0, 1, 2], [0, 0, 0]]),
    "bits, missing": (BITS, [[1, 0, 1], None], [[1, 0, 1], [2, 2, 2]]),
    "bits as a tuple": (BITS, [(0, 1, 2), np.zeros(3)], [[0, 1, 2], [0, 0, 0]]),
    "bits as bools": (BITS, [np.zeros(3, bool), None], [[False] * 3, [True] * 3]),
    "two entries a bit": (BITS, [[0, 1, 0, 0, 1, 0]] * 2, [[0, 1, 1, 1, 1, 0]] * 2),
    "dials": (DIALS, [([0, 1], [1, 0, 1]), ([0, 0], [0, 1, 0])], [([0, 1], [1, 0, 1]), ([1, 1], [0, 1, 0])]),
    "dials as a list": (DIALS, [[[0, 1], [1, 0, 1]], [None, [0, 1, 0]]], [([0, 1], [1, 0, 1]), ([1, 1], [0, 1, 0])]),
    "dials side by side": (DIALS, [[0, 1, 1, 0, 1], [0, 0, 0, 1, 0]], [[0, 1, 1, 0, 1], [1, 1, 0, 1, 0]]),
    "equal dials as rows": (
        spaces.MultiDiscrete([2, 2]),
        [[[0, 1], [0, 0]], ([0, 0], [1, 0])],
        [[[0, 1], [1, 1]], [[1, 1], [1, 0]]],
    ),
    "a tuple as a list": (
        spaces.Tuple([spaces.Discrete(3), BITS]),
        [[[0, 0, 0], [0, 0, 0]], [[0, 2, 0], [0, 2, 0]]],
        [([1, 1, 1], [0, 0, 0]), ([0, 1, 0], [0, 2, 0])],
    ),
    "a dict": (
        MIXED,
        [{"move": [0, 0], "bits": [0, 0, 2], "force": None}, {"move": [0, 1], "bits": None, "force": None}],
        [{"move": [1, 1], "bits": [0, 0, 2], "force": 1}, {"move": [0, 1], "bits": [2, 2, 2], "force": 1}],
    ),
}


def first_of(tree):
    return map_tree(lambda array: array[0].tolist(), tree)


def one_step(space, masks, **options):
    store = mr.Store({"a": NUMBER}, {"a": space}, 9, **options)
    store.begin({"a": 1}, {"a": {"action_mask": masks[0]}})
    store.add({"a": space.sample()}, {"a": 2}, {"a": 0}, {}, {}, {"a": {"action_mask": masks[1]}})
    return store


@pytest.mark.parametrize("name", CASES)
def test_a_mask_in_the_infos(name, tmp_path):
    space, given, wanted = CASES[name]
    one_step(space, given).save(tmp_path)
    sampler = mr.AgentSampler(mr.Store.load(tmp_path))

    batch = sampler.all()

    assert [first_of(batch.action_mask), first_of(batch.next_action_mask)] == wanted
    assert first_of(sampler.latest(lane=None).action_mask) == wanted[1]


@pytest.mark.parametrize("name", ["bits", "dials side by side"])
def test_a_mask_in_the_observation_or_in_add_batch(name):
    space, given, wanted = CASES[name]
    seen = spaces.Dict(action_mask=spaces.Box(0, 2, (len(given[0]),), np.float32))
    inside, beside = mr.Store({"a": seen}, {"a": space}, 9), mr.Store({"a": NUMBER}, {"a": space}, 9)
    inside.begin({"a": {"action_mask": given[0]}})
    inside.add({"a": space.sample()}, {"a": {"action_mask": given[1]}}, {"a": 0}, {}, {})
    beside.begin_batch([[1]], action_masks=[[given[0]]])
    beside.add_batch([[space.sample()]], [[2]], [[0]], [[False]], [[False]], action_masks=[[given[1]]])

    for batch in (mr.AgentSampler(store).all() for store in (inside, beside)):
        assert [first_of(batch.action_mask), first_of(batch.next_action_mask)] == wanted


@pytest.mark.parametrize("name", ["bits", "dials as a list", "a dict"])
def test_a_mask_from_a_vector_environment(name):
    space, given, wanted = CASES[name]

    class Masked(gymnasium.Env):
        observation_space, action_space = NUMBER, space

        def reset(self, *, seed=None, options=None):
            return np.float32(1), {"action_mask": given[0]}

        def step(self, action):
            return np.float32(2), 0, False, False, {"action_mask": given[1]}

    envs = mr.record(gymnasium.vector.SyncVectorEnv([Masked] * 2), capacity=20)
    envs.reset()
    envs.step(envs.action_space.sample())

    batch = mr.AgentSampler(envs.store).all()
    assert [first_of(batch.action_mask), first_of(batch.next_action_mask)] == wanted


@pytest.mark.parametrize("device", [None, "cpu"])
def test_where_there_is_no_step_a_multibinary_is_free(device):
    sampler = mr.JointSampler(one_step(BITS, [[0, 1, 2], [0, 0, 0]]), device=device)
    longer, shorter = sampler.sample_sequences(1, 2), sampler.sample_sequences(1, 1)

    assert longer.trajectory.action_mask[0, 0].tolist() == [[0, 1, 2], [0, 0, 0], [2, 2, 2]]
    assert mr.Batch.concatenate([longer, shorter]).action_mask[0].tolist() == [[[0, 1, 2], [2, 2, 2]]] * 2


def test_agents_whose_masks_have_one_shape_keep_their_own_rules():
    store = mr.Store(dict.fromkeys("ab", NUMBER), {"a": DIALS, "b": spaces.MultiDiscrete([3, 2])}, 9)
    store.begin_batch([[1, 1]], action_masks=[[[0, 0, 1, 0, 0]] * 2])

    assert mr.JointSampler(store).latest().action_mask.tolist() == [[1, 1, 1, 0, 0], [0, 0, 1, 1, 1]]


def test_a_two_in_a_mask_that_began_as_bools_gets_a_warning():
    with pytest.warns(UserWarning, match="holds 2"):
        one_step(BITS, [np.ones(3, bool), [0, 1, 2]])


def test_a_ragged_mask_that_is_not_the_spaces_is_refused_by_name():
    with pytest.raises(ValueError, match="action_mask of 'a' is neither an array nor a mask for each part"):
        one_step(DIALS, [[[0, 1], [1], [1, 0, 1]], None])
