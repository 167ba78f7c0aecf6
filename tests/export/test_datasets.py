"""Vaults that Flashbax itself writes, HDF5 and .npz files, and the command that imports them."""

import io
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import h5py
import numpy as np
import pytest
from gymnasium import spaces

import marl_replay as mr
from marl_replay.cli import main
from marl_replay.export import from_d4rl, from_vault, to_minari
from marl_replay.store.bulk import writing
from tests.play import live, numbers_store

NO_NEXT_OBS = "ignore:Without next_obs"


@pytest.fixture(scope="module")
def write_vault():
    """In another process, since JAX's threads would endanger the tests that fork."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *arguments, **options: pool.submit(with_flashbax, *arguments, **options).result()


class Step(NamedTuple):
    obs: dict
    action: np.ndarray
    reward: np.ndarray
    done: np.ndarray


def with_flashbax(folder, experience, uid="Good"):
    """`experience` is `[B, T, ...]`. It goes through a buffer that is shorter, in two writes."""
    import flashbax
    import jax
    from flashbax.vault import Vault

    rows, steps = jax.tree.leaves(experience)[0].shape[:2]
    buffer = flashbax.make_trajectory_buffer(rows, 1, 1, 1, 1, max_length_time_axis=steps - 1)
    state = buffer.init(jax.tree.map(lambda leaf: leaf[0, 0], experience))
    vault = Vault(folder.name, state.experience, rel_dir=str(folder.parent), vault_uid=uid)
    for part in (slice(steps // 2), slice(steps // 2, None)):
        state = buffer.add(state, jax.tree.map(lambda leaf: leaf[:, part], experience))  # noqa: B023
        vault.write(state)
    return folder


def like_og_marl(rows=1):
    """Two agents, and in each row an episode of 3 steps that terminates, one of 4 that is truncated, and 3 steps."""
    number = np.arange(rows * 10).reshape(rows, 10, 1).repeat(2, 2)
    return {
        "observations": np.stack([number, np.broadcast_to([0, 1], number.shape), number], -1).astype(np.float32),
        "actions": (number % 3).astype(np.int32),
        "rewards": (number + np.array([0, 0.5])).astype(np.float32),
        "terminals": (number % 10 == 2).astype(np.float32),
        "truncations": (number % 10 == 6).astype(np.float32),
        "infos": {
            "legals": (np.arange(4) <= number[..., None] % 3).astype(np.int8),
            "state": -number.astype(np.float32),
            "score": number[..., 0].astype(np.int32),
        },
    }


@pytest.mark.parametrize("rows", [1, 3])
def test_a_vault_that_flashbax_wrote_is_read_whole(write_vault, tmp_path, monkeypatch, rows):
    monkeypatch.setattr(writing, "PIECE_NBYTES", 1000)
    vault = write_vault(tmp_path / "v.vlt", like_og_marl(rows)).rename(tmp_path / "a b%20é.vlt")

    with pytest.warns(UserWarning, match=f"{2 * rows} of {10 * rows} rows"):
        store = from_vault(vault)

    batch = mr.JointSampler(store).all()
    steps = np.array([10 * row + t for row in range(rows) for t in (0, 1, 2, 3, 4, 5, 7, 8)])
    assert store.action_spaces == dict.fromkeys(["agent_0", "agent_1"], spaces.Discrete(4))
    assert batch.obs.tolist() == [[[t, agent, t] for t in steps] for agent in (0, 1)]
    assert batch.next_obs[0, :, 0].tolist() == np.where(steps % 10 == 2, 0, steps + 1).tolist()
    assert batch.action.tolist() == [(steps % 3).tolist()] * 2
    assert batch.reward.tolist() == [steps.tolist(), (steps + 0.5).tolist()]
    assert steps[batch.terminated[1]].tolist() == list(range(2, 10 * rows, 10))
    assert (steps[batch.truncated[1]] % 10).tolist() == [5, 8] * rows
    assert (batch.action_mask.sum(-1) == steps % 3 + 1).all()
    assert (batch.state[:, 0] == -steps).all() and (batch.extras["score"] == steps).all()


@pytest.mark.filterwarnings(NO_NEXT_OBS)
def test_a_vault_of_one_agent_with_named_fields_and_no_truncations_ends_each_row(write_vault, tmp_path):
    number = np.arange(8, dtype=np.float32).reshape(2, 4)
    vault = write_vault(tmp_path / "one.vlt", Step({"x": number}, number / 9, number, number == 1))

    with pytest.raises(ValueError, match="'done' may mark terminations, or time limits too"):
        from_vault(vault)
    store = from_vault(vault / "Good", names={"terminated": "done"})

    assert [episode["agent_0"].obs["x"].tolist() for episode in store.episodes()] == [[0, 1, 0], [2, 3], [4, 5, 6, 7]]


@pytest.mark.filterwarnings(NO_NEXT_OBS)
def test_of_several_uids_one_must_be_chosen_and_damage_is_named(write_vault, tmp_path):
    vault = write_vault(tmp_path / "v.vlt", like_og_marl())
    write_vault(vault, like_og_marl(2), uid="Poor")

    assert len(from_vault(vault, "Poor")) == 16
    for uid in (None, "Best"):
        with pytest.raises(ValueError, match="has 'Good', 'Poor'"):
            from_vault(vault, uid)
    with pytest.raises(FileNotFoundError, match="is no vault"):
        from_vault(tmp_path / "nothing")
    (vault / "Good/manifest.ocdbt").write_bytes(b"")
    with pytest.raises(ValueError, match="is damaged"):
        from_vault(vault, "Good")


def like_d4rl(**changes):
    """A life that terminates, one that times out, one that just breaks off, and the last."""
    seen = np.array([0.0, 1, 10, 11, 20, 30])[:, None]
    arrays = {
        "observations": seen,
        "next_observations": seen + 1,
        "actions": seen / 100,
        "rewards": np.arange(6.0)[:, None],
        "terminals": np.arange(6) == 1,
        "timeouts": (np.arange(6) == 3).astype(np.float32),
        "infos/qpos": seen.repeat(2, 1),
        "metadata/algorithm": np.bytes_("SAC"),
        "metadata/policy/weight": np.zeros((2, 2)),
    }
    return {name: array for name, array in (arrays | changes).items() if array is not None}


def written(file, arrays):
    if file.suffix == ".npz":
        np.savez_compressed(file, **arrays)
    else:
        with h5py.File(file, "w") as opened:
            opened.update(arrays)
    return file


@pytest.mark.parametrize("name", ["data.hdf5", "data.npz"])
def test_a_flat_file_gives_its_lives(tmp_path, name):
    store = from_d4rl(written(tmp_path / name, like_d4rl()), store_path=tmp_path / "store")

    lives = [episode["agent_0"] for episode in store.episodes()]
    assert [life.obs[:, 0].tolist() for life in lives] == [[0, 1, 2], [10, 11, 12], [20, 21], [30, 31]]
    assert [life.terminated for life in lives] == [True, False, False, False]
    assert lives[1].reward.tolist() == [2, 3] and lives[1].extras["qpos"].tolist() == [[10, 10], [11, 11]]
    assert store.obs.dtype == np.float32 and store.rings.backend.durable
    store.close()


def test_groups_are_dict_observations_and_integer_actions_get_a_space_with_a_warning(tmp_path):
    seen = np.arange(6.0)
    changes = {"observations": None, "next_observations": None, "obs/x": seen, "next_obs/x": seen + 1}
    file = written(tmp_path / "data.h5", like_d4rl(**changes, actions=np.uint8([0, 2, 0, 0, 0, 0])))

    with pytest.warns(UserWarning, match=r"taken to be Discrete\(3\)"):
        store = from_d4rl(file, extras=())

    assert mr.AgentSampler(store).all().obs["x"].tolist() == seen.tolist() and not store.extra_spaces
    assert from_d4rl(file, action_space=spaces.Discrete(7)).action_spaces["agent_0"].n == 7


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": None}, "No array is called 'rewards'.* The file has 'observations'"),
        ({"obs": np.zeros(6)}, "Both 'observations' and 'obs' may be obs"),
        ({"terminals": None, "dones": np.zeros(6)}, "'dones' may mark terminations"),
        ({"states": np.zeros(6)}, "'states' needs a next_state.* --array state="),
        ({"rewards": np.zeros(5)}, "reward of 'agent_0' has 5 rows"),
        ({"terminals": np.full(6, 0.5)}, "terminated of 'agent_0' is 0.5 in row 0"),
    ],
)
def test_what_is_ambiguous_or_wrong_in_a_file_is_named(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        from_d4rl(written(tmp_path / "data.npz", like_d4rl(**changes)), extras=())


def test_an_array_without_a_known_meaning_is_kept_with_a_warning(tmp_path):
    file = written(tmp_path / "data.npz", like_d4rl(time_outs=np.zeros(6)))

    with pytest.warns(UserWarning, match="'time_outs' has no known meaning"):
        assert list(from_d4rl(file).extra_spaces) == ["qpos", "time_outs"]


def test_an_array_of_another_length_and_many_guessed_agents_are_warnings(tmp_path):
    by_episode = dict.fromkeys(["state", "next_state", "action", "reward", "terminal"], np.ones((4, 25)))

    with pytest.warns(UserWarning, match="'time_outs' has no row of numbers for each step"):
        from_d4rl(written(tmp_path / "short.npz", like_d4rl(time_outs=np.zeros(5))))
    with pytest.warns(UserWarning, match="read as 25 agents"):
        store = from_d4rl(written(tmp_path / "episodes.npz", by_episode), names={"obs": "state"})

    assert store.state_space is None and mr.JointSampler(store).all().next_obs.all()


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return os.mkdir, (self.file,)


def test_no_pickle_is_loaded(tmp_path):
    objects = np.array([Trap(str(tmp_path / "loaded"))] * 6)

    with pytest.warns(UserWarning, match="'infos' (was not read|has no row)"):
        assert len(from_d4rl(written(tmp_path / "spare.npz", like_d4rl(infos=objects)))) == 6
    with pytest.warns(UserWarning, match="'timeouts' was not read"), pytest.raises(ValueError, match="truncated"):
        from_d4rl(written(tmp_path / "needed.npz", like_d4rl(timeouts=objects)))
    for name in ("array.npz", "array.hdf5", "array.pkl", "array.npy"):
        with (tmp_path / name).open("wb") as file:
            np.save(file, objects)
        assert main(["import", str(tmp_path / name), "--out", str(tmp_path / "out")]) == 1

    assert not (tmp_path / "loaded").exists() and not (tmp_path / "out").exists()


def imported(tmp_path, source, *flags):
    assert main(["import", str(source), "--out", str(tmp_path / "out"), *flags]) == 0
    return mr.Store.open(tmp_path / "out") if "--on-disk" in flags else mr.Store.load(tmp_path / "out")


@pytest.mark.filterwarnings("default")
def test_the_command_imports_a_vault_and_warns_in_one_line(write_vault, tmp_path, capsys):
    vault = write_vault(tmp_path / "v.vlt", like_og_marl())

    with imported(tmp_path, vault, "--uid", "Good", "--agents", "x", "y", "--on-disk", "--array", "state=") as store:
        assert (store.agents, len(store), store.state_space) == (["x", "y"], 8, None)
        assert list(store.extra_spaces) == ["score"]

    printed = capsys.readouterr()
    assert "Saved 8 steps of 2 agents" in printed.out
    assert printed.err.startswith("marl-replay: warning: Without next_obs") and printed.err.count("\n") == 1


def test_the_command_imports_a_flat_file_and_shows_progress_on_a_terminal(tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    arrays = like_d4rl(terminals=None, dones=np.zeros(6), actions=np.ones((6, 1)))

    store = imported(tmp_path, written(tmp_path / "d.npz", arrays), "--array", "terminated=dones", "--actions", "4")

    assert store.action_spaces["agent_0"] == spaces.Discrete(4) and len(store) == 6
    assert "100%" in sys.stderr.getvalue()


def test_the_command_imports_minari_by_folder_or_id(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    to_minari(live(numbers_store(["p_9", "p_10"]), [1, 2, 3], ends="terminated"), "team")

    assert imported(tmp_path, tmp_path / "minari/team").agents == ["p_9", "p_10"]
    assert imported(tmp_path, tmp_path / "minari/team/p_9-v0").agents == ["p_9"]
    assert mr.AgentSampler(imported(tmp_path, "team/p_10-v0")).all().next_obs.tolist() == [2, 3]
    assert main(["import", "team/p_9-v0", "--out", str(tmp_path / "out"), "--actions", "3"]) == 1
    assert "--actions has no meaning for a Minari dataset" in capsys.readouterr().err
