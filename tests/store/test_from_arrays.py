import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

import marl_replay as mr
from marl_replay.store.bulk import marking, writing
from tests.compare import assert_same
from tests.optional import torch

THREE = spaces.Discrete(3)
AGENTS = ["a", "b"]


def lives(store, agent="agent_0"):
    """Each as its observations, and "T" for a termination or "t" for a truncation."""
    found = [life for episode in store.episodes() for life in episode.lives if life.agent == agent]
    return [(*life.obs.tolist(), "T" if life.terminated else "t") for life in found]


def from_numbers(obs, terminated, truncated=None, **options):
    zeros = np.zeros(np.shape(obs), int)
    return mr.Store.from_arrays(obs, zeros, zeros, terminated, truncated, **{"action_space": THREE} | options)


def test_an_episode_ends_at_a_flag_where_next_obs_jumps_and_at_the_last_row():
    store = from_numbers([1, 2, 3, 4, 7], [1, 0, 0, 0, 0], [1, 0, 1, 0, 0], next_obs=[2, 3, 4, 5, 8])

    assert lives(store) == [(1, 2, "T"), (2, 3, 4, "t"), (4, 5, "t"), (7, 8, "t")]
    assert (len(store), store.capacity) == (5, 9)


def test_nans_are_equal_and_so_are_numbers_that_are_stored_alike():
    obs = np.array([0, np.nan, 0.1, -0.0])

    store = from_numbers(obs, [0] * 4, next_obs=np.float32([-np.nan, 0.1, 0, 5]))

    assert len(lives(store)) == 1


def test_without_next_obs_a_termination_ends_on_zeros_and_a_truncation_on_its_last_row():
    with pytest.warns(UserWarning, match="2 of 7 rows") as caught:
        store = from_numbers([1, 2, 3, 4, 5, 6, 7], [0, 1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 1, 0, 0])

    assert lives(store) == [(1, 2, 0, "T"), (3, 4, 5, "t"), (6, 7, "t")]
    assert len(caught) == 1 and caught[0].filename == __file__


def test_an_agent_flagged_early_is_dead_until_all_are_and_its_rows_may_hold_anything():
    obs = np.array([[1, 1], [2, np.nan], [3, np.nan], [4, 4]])
    terminated = np.array([[0, 1], [0, np.nan], [1, 0], [1, 1]])

    store = mr.Store.from_arrays(obs, obs % 3, obs, terminated, agents=AGENTS, action_space=THREE, state=[5, 6, 7, 8])

    assert lives(store, "a") == [(1, 2, 3, 0, "T"), (4, 0, "T")] and lives(store, "b") == [(1, 0, "T"), (4, 0, "T")]
    assert mr.JointSampler(store).all().next_state.tolist() == [6, 7, 0, 0]


@pytest.mark.filterwarnings("ignore:Without next_obs")
@pytest.mark.parametrize("dying", [0, 1])
def test_the_final_state_of_a_truncated_life_is_kept_when_another_terminates_there(dying):
    terminated = np.zeros((4, 2))
    terminated[2, dying] = 1

    store = from_numbers(np.ones((4, 2)), terminated, agents=AGENTS, state=[10, 11, 12, 13])

    assert mr.JointSampler(store).all().next_state.tolist() == [11, 12, 13]


def test_rows_that_hardly_ever_follow_each_other_are_single_steps_with_a_warning():
    interleaved = np.arange(100).reshape(2, 50).T.ravel()

    with pytest.warns(UserWarning, match="In 99 of 100 rows, next_obs is not the following obs"):
        assert len(lives(from_numbers(interleaved, np.zeros(100), next_obs=interleaved + 1))) == 100


def test_alive_lets_an_agent_join_late_and_leave_without_a_flag():
    obs = np.array([[1, 0], [2, 7], [3, 0], [4, 9]])

    store = from_numbers(obs, [0, 0, 0, 1], agents=AGENTS, next_obs=obs + 1, alive=obs > 0)

    assert lives(store, "a") == [(1, 2, 3, 4, 5, "T")] and lives(store, "b") == [(7, 8, "t"), (9, 10, "T")]
    assert [life.start for life in next(store.episodes()).lives] == [0, 1, 3]


def clean():
    number = np.arange(12).reshape(6, 2)
    obs = np.stack([number, -number], -1).astype(np.float32)
    return {
        "obs": obs,
        "action": number % 3,
        "reward": (number // 2).astype(np.float32),
        "terminated": number // 2 == 2,
        "truncated": number // 2 == 5,
        "next_obs": obs + np.float32([2, -2]),
    }


def each(change, *names):
    return lambda arrays: arrays | {name: change(arrays[name]) for name in names or arrays}


def read_only(array):
    array.flags.writeable = False
    return array


SCALARS = ("reward", "terminated", "truncated")
AS_SAVED = {
    "float64": each(lambda array: array.astype(np.float64)),
    "float16": each(lambda array: array.astype(np.float16)),
    "big-endian": each(lambda array: array.astype(array.dtype.newbyteorder(">"))),
    "uint8 flags and actions": each(lambda array: array.astype(np.uint8), "action", *SCALARS),
    "a trailing axis": each(lambda array: array[..., None], "action", *SCALARS),
    "the team's": each(lambda array: array[:, 0], *SCALARS),
    "the team's with a trailing axis": each(lambda array: array[:, :1], *SCALARS),
    "Fortran order": each(np.asfortranarray),
    "negative strides": each(lambda array: array[::-1].copy()[::-1]),
    "read-only": each(read_only),
    "lists": each(np.ndarray.tolist, "obs", "next_obs", "action", *SCALARS),
    "tensors": each(lambda array: torch.tensor(array).bfloat16().requires_grad_()),
    "by agent": each(lambda array: {"b": array[:, 1], "a": array[:, 0]}),
}


@pytest.mark.parametrize("change", AS_SAVED.values(), ids=AS_SAVED)
def test_arrays_as_people_save_them_give_the_same_store(change):
    stores = [mr.Store.from_arrays(**own, agents=AGENTS, action_space=THREE) for own in (change(clean()), clean())]

    got, wanted = (mr.JointSampler(store).all().to_dict() for store in stores)

    assert_same("batch", got, wanted)
    assert stores[0].observation_spaces == stores[1].observation_spaces and len(stores[0]) == 6


def with_value(name, value):
    array = clean()[name].astype(np.float64)
    array[4, 1] = value
    return {name: array}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action_space": None}, "action of 'a' holds integers. Pass action_space="),
        (with_value("action", 1.5), "action of 'b' holds 1.5"),
        (with_value("action", 3), "In row 4, action of 'b' holds 3, which is outside"),
        (with_value("reward", np.nan), "In row 4, reward of 'b' is nan"),
        ({"reward": (0,) * 6}, "reward .* A tuple is taken for the parts of a Tuple space"),
        (with_value("reward", 1e300), "reward of 'b' holds 1e.300"),
        (with_value("truncated", 2), "truncated of 'b' is 2.0 in row 4, but a flag must be 0 or 1"),
        ({"reward": np.zeros(5)}, "reward of 'a' has 5 rows, but obs of 'a' has 6"),
        ({"reward": np.zeros((6, 2, 2))}, r"reward of 'a' has shape \(6, 2, 2\), but must have one number a step"),
        ({"reward": np.zeros((2, 6))}, r"reward has shape \(2, 6\), but must be \[T, 2, ...\]"),
        ({"agents": None}, "reward of 'agent_0' has shape .* For several agents, name them"),
        ({"obs": {"a": np.zeros(6)}}, "obs is a dict by agent, but it and agents differ in 'b'"),
        ({"obs": np.full((6, 2), "x")}, "obs must hold numbers"),
        ({"next_obs": np.zeros((6, 2, 3))}, r"next_obs of 'a' has rows of shape \(3,\)"),
        ({"state": np.zeros(6)}, "state needs next_state"),
        ({"action_mask": np.ones((6, 2, 3))}, "action_mask needs next_action_mask"),
        ({"extras": {"value": np.zeros((7, 2))}}, "extra 'value' of 'a' has 7 rows"),
        ({"capacity": 7}, "need a capacity of 8"),
        ({name: array[:0] for name, array in clean().items()}, "have no row"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named_and_leaves_no_files(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        mr.Store.from_arrays(**clean() | {"agents": AGENTS, "action_space": THREE} | change, path=tmp_path / "store")

    assert not any((tmp_path / "store").glob("*"))


def test_whole_floats_without_a_space_are_continuous_with_a_warning():
    with pytest.warns(UserWarning, match="action of 'a' holds whole numbers"):
        store = mr.Store.from_arrays(**each(np.float64)(clean()), agents=AGENTS)

    assert store.action.dtype == np.float32


def test_a_store_with_room_goes_on_recording():
    store = from_numbers([1, 2], [0, 1], capacity=10)

    store.begin({"agent_0": 5})
    store.add({"agent_0": 0}, {"agent_0": 6}, {"agent_0": 0}, {}, {"agent_0": True})

    assert lives(store) == [(1, 2, 0, "T"), (5, 6, "t")]


def test_mapped_arrays_go_to_a_store_on_disk_a_piece_at_a_time(tmp_path, monkeypatch):
    for module in (writing, marking):
        monkeypatch.setattr(module, "PIECE_NBYTES", 1 << 17)
    steps = np.arange(4000)
    np.save(tmp_path / "obs.npy", np.arange(4001.0)[:, None].repeat(500, 1))  # 16 MB.
    obs = np.load(tmp_path / "obs.npy", mmap_mode="r")
    arrays = (obs[:-1], steps % 3, steps, steps % 100 == 99)
    mr.Store.from_arrays(*(array[:9] for array in arrays), next_obs=obs[1:10], action_space=THREE)  # It compiles.

    tracemalloc.start()
    mr.Store.from_arrays(*arrays, next_obs=obs[1:], action_space=THREE, path=tmp_path / "store").close()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak < 2e6
    with mr.Store.open(tmp_path / "store") as store:
        assert mr.AgentSampler(store).all().next_obs[:, -1].tolist() == (steps + 1).tolist()
