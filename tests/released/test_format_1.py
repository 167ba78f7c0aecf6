"""What the first release saved opens whole. The files in format_1 were written by it, and must never be renewed."""

import ast
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import marl_replay as mr
from marl_replay.files import manifest
from tests.compare import compare_samplers
from tests.play import RandomPlay
from tests.reference import tree
from tests.released.digests import contents, digest

FORMAT_1 = Path(__file__).parent / "format_1"
KINDS = [("image", "discrete"), ("nested", "nested"), ("image", "discrete")]
SAMPLERS = {"agent": mr.AgentSampler, "independent": mr.IndependentSampler, "joint": mr.JointSampler}


def played(**options):
    """The play that a fixture was saved from."""
    play = RandomPlay(2, KINDS, masks="infos", state=True, extras=True, capacity=16, lanes=2, **options)
    return play.run(46 if play.store.turn_based else 50)


def as_lists(store):
    batch = mr.JointSampler(store, history=2, n_step=2, gamma=0.5).all()
    names = "obs action reward next_obs terminated truncated action_mask state extras index".split()  # noqa: SIM905

    def listed(value):
        return None if value is None else tree(lambda x: x.reshape(len(x), -1)[:, :4].tolist(), value)

    fields = {repr(agent): {name: listed(getattr(batch[agent], name)) for name in names} for agent in store.agents}
    return json.loads(json.dumps(fields))


@pytest.mark.parametrize("mmap", [False, True])
def test_a_checkpoint(mmap):
    store = mr.Store.load(FORMAT_1 / "checkpoint", mmap=mmap)

    assert as_lists(store) == json.loads((FORMAT_1 / "expected.json").read_text())


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("trait", ["turn_based", "compress"])
def test_a_turn_based_and_a_compressed_checkpoint(trait, mmap):
    play = played(**{trait: True})

    play.store = mr.Store.load(FORMAT_1 / trait, mmap=mmap)

    compare_samplers(play.store, play.log, history=2)
    if not mmap:
        compare_samplers(play.run(9).store, play.log, history=2)


@pytest.mark.parametrize("trait", ["turn_based", "compress"])
def test_a_checkpoint_is_still_written_as_it_was(trait, tmp_path, monkeypatch):
    if trait == "compress":  # A compressed store is saved like this if its spaces are very large.
        monkeypatch.setattr(manifest, "MOST_ELEMENTS_WITHOUT_ROWS", 0)
    played(**{trait: True}).store.save(tmp_path)

    wanted = {file.name: file.read_bytes() for file in (FORMAT_1 / trait).iterdir()}
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == wanted


def test_a_store_on_disk_whose_writer_was_killed_between_two_lanes_of_one_write(tmp_path):
    """Step `n` of lane `l` goes from the observation `n + l / 2` to the next, with action `n % 3` and reward `n`."""
    folder = shutil.copytree(FORMAT_1 / "unfinished_write", tmp_path / "live")
    cursors = np.load(folder / "cursors.npy")
    assert np.load(folder / "settings.npy")[-1] == 2 and cursors[0, 0, 0, 0] != cursors[0, 1, -1, 0]
    steps = cursors[1, 0, 0, 0]

    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    follower = mr.Store.open(folder, readonly=True)
    before = mr.JointSampler(follower).all()
    assert set(before.reward.ravel()) == {steps - 3, steps - 2} and (before.next_obs == before.obs + 1).all()
    assert files == {file.name: file.read_bytes() for file in folder.iterdir()}

    mr.Store.open(folder).close()
    with pytest.raises(ValueError, match="Open it again"):
        len(follower)
    assert json.loads((folder / "manifest.json").read_text())["version"] == 2
    with mr.Store.open(folder) as store:
        batch = mr.JointSampler(store).all()

        assert (store.total_steps, len(store)) == (2 * steps, 6)
        assert (batch.reward == [*range(steps - 3, steps)] * 2).all() and (batch.action == batch.reward % 3).all()
        assert (batch.obs == (batch.reward + np.repeat([0, 0.5], 3))[..., None]).all()
        assert (batch.next_obs == batch.obs + 1).all() and (batch.extras["note"] == -batch.reward).all()
        assert (batch.action_mask == (batch.action[..., None] == np.arange(3))).all()


@pytest.mark.parametrize("cut_short", ["flush", "publish"])
def test_a_migration_of_a_store_on_disk_may_be_cut_short(tmp_path, monkeypatch, cut_short):
    whole, cut = (shutil.copytree(FORMAT_1 / "unfinished_write", tmp_path / name) for name in ("whole", "cut"))
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(f"marl_replay.files.mapped_files.MappedFiles.{cut_short}", None)
        mr.Store.open(cut)

    assert as_lists(mr.Store.open(cut)) == as_lists(mr.Store.open(whole))


@pytest.mark.parametrize("prioritised", [False, True])
@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_samplers_state_gives_the_batch_that_would_have_come_next(kind, prioritised):
    saved = ast.literal_eval((FORMAT_1 / "sampler_states.txt").read_text())[kind, prioritised]
    store = mr.Store.load(FORMAT_1 / "compress")
    sampler = SAMPLERS[kind](store, ["a", ("c", 1)], history=2, priority=mr.Priority() if prioritised else None)

    sampler.load_state_dict(saved["state"])

    assert {key: sampler.state_dict()[key] for key in saved["state"]} == saved["state"]
    assert digest(contents(sampler.sample(30))) == saved["next batch"]


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"capacity": 9}], ids=str)
def test_a_checkpoint_of_big_endian_spaces(options):
    batch = mr.AgentSampler(mr.Store.load(FORMAT_1 / "big_endian", **options)).all()

    assert batch.obs["small"].tolist() == [[2, 2], [3, 3]] and batch.reward.tolist() == [1.5, 2]
    assert batch.next_obs["large"].tolist() == [[3] * 300, [4] * 300]


def test_a_checkpoint_with_the_masks_of_a_multibinary_as_bools():
    """The second observation came without a mask."""
    batch = mr.AgentSampler(mr.Store.load(FORMAT_1 / "multibinary_masks")).all()

    assert batch.action_mask.dtype == bool
    assert (batch.action_mask.tolist(), batch.next_action_mask.tolist()) == ([[0, 1, 1]], [[1, 1, 1]])
