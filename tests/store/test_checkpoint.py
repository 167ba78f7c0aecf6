import copy
import io
import json
import os
import pickle
import resource
import signal
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import marl_replay as mr
from marl_replay.files import manifest
from tests.compare import Comparison
from tests.optional import torch
from tests.play import RandomPlay, live, numbers_store, one_life
from tests.processes import forked

KINDS = [("image", "discrete"), ("nested", "nested"), ("image", "discrete")]


def rich(seed, **options):
    return RandomPlay(seed, KINDS, masks="infos", state=True, extras=True, **{"capacity": 24, "lanes": 2, **options})


def same_as_log(play):
    assert len(play.store) == len(play.log)
    Comparison(play.store, play.log, "independent", history=2).check()
    if not play.store.turn_based:
        Comparison(play.store, play.log, "joint", history=2).check()


@settings(max_examples=40)
@given(
    st.integers(0, 999),
    st.integers(0, 70),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["load", "mmap", "pickle", 4, 10, 60]),
)
def test_a_copy_holds_the_same_steps_and_goes_on(tmp_path_factory, seed, calls, turn_based, compress, how):
    play, path = (rich(seed, turn_based=turn_based, compress=compress).run(calls), tmp_path_factory.mktemp("saved"))
    original = play.store
    original.save(path)

    if how == "pickle":
        play.store = pickle.loads(pickle.dumps(original))
    elif isinstance(how, int):
        play.store = mr.Store.load(path, capacity=how)
        play.log.resize(how)
    else:
        play.store = mr.Store.load(path, mmap=how == "mmap")

    assert play.store.agents == original.agents and play.store.total_steps == original.total_steps
    assert (play.store.observation_spaces, play.store.action_spaces) == (
        original.observation_spaces,
        original.action_spaces,
    )
    if not isinstance(how, int):
        assert (play.store.group("a").reward == original.group("a").reward).all()
    same_as_log(play)
    if how != "mmap":
        same_as_log(play.run(20))


def test_numpy_alone_reads_the_filled_rows(tmp_path):
    one_life([1, 2, 3], [5, 6], capacity=1_000_000).save(tmp_path)

    rows = np.load(tmp_path / "1-group0.npy", allow_pickle=False)

    assert (rows["obs0"].tolist(), rows["header"]["reward"].tolist()) == ([1, 2, 3], [5, 6, 0])
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 3000


def test_a_mapped_checkpoint_is_read_only(tmp_path):
    one_life([1, 2, 3], capacity=3).save(tmp_path)
    store = mr.Store.load(tmp_path, mmap=True)

    for write in (store.clear, lambda: store.begin({"a": 1})):
        with pytest.raises(ValueError, match="read-only"):
            write()
    assert store.obs.tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("damage", ["remove", "truncate", "extend", 0, 0.1, 0.5, 0.999])
@pytest.mark.parametrize("compress", [False, True])
def test_damage_to_any_file_is_refused_by_name(tmp_path, damage, compress):
    rich(0, compress=compress).run(40).store.save(tmp_path)

    for file in sorted(tmp_path.iterdir()):
        whole = file.read_bytes()
        if damage == "remove":
            file.unlink()
        elif isinstance(damage, str):
            file.write_bytes(whole[:-1] if damage == "truncate" else whole + b"x")
        else:
            at = int(damage * len(whole))
            file.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        for mmap in (False, True):
            with pytest.raises(mr.CheckpointError, match=file.name):
                mr.Store.load(tmp_path, mmap=mmap)
        file.write_bytes(whole)


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda body: body.update(version=3), "version 3, newer"),
        (lambda body: body.update(generation="../1"), "does not list"),
        (lambda body: body["schema"].update(lanes=10**12), "truncated"),
        (lambda body: body["schema"].update(rows_per_lane=2), "impossible"),
        (lambda body: body["schema"]["spaces"][0].update(shape=[10**6, 10**6]), "larger than its files"),
        (lambda body: body["schema"]["spaces"][0].update(dtype="object"), "does not describe"),
        (lambda body: body["schema"]["spaces"].append({"type": "MultiBinary", "n": 10**12}), "larger than its files"),
    ],
)
def test_a_manifest_with_a_right_checksum_still_cannot_mislead(tmp_path, edit, problem):
    one_life([1, 2, 3]).save(tmp_path)
    body = json.loads((tmp_path / "manifest.json").read_text())
    del body["checksum"]
    edit(body)
    (tmp_path / "manifest.json").write_bytes(manifest.with_checksum(body))

    with pytest.raises(mr.CheckpointError, match=problem):
        mr.Store.load(tmp_path)


def test_save_replaces_only_a_checkpoint_and_only_its_own_files(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(FileExistsError):
        one_life([1, 2]).save(tmp_path)

    one_life([1, 2]).save(tmp_path / "saved")
    (tmp_path / "saved/1-notes.npy").write_text("mine")
    one_life([3, 4]).save(tmp_path / "saved")

    assert sorted(os.listdir(tmp_path / "saved")) == ["1-notes.npy", "2-cursors.npy", "2-group0.npy", "manifest.json"]
    assert (tmp_path / "manifest.json").read_text() == "{}"


def test_any_plain_name_survives_and_another_is_refused(tmp_path):
    names = ["../a/b", "é\n[red]", 3, "3", (1, ("x", None)), b"\xff", frozenset([1]), "\ud800"]
    one_life([1, 2], agents=names).save(tmp_path / "saved")

    assert mr.Store.load(tmp_path / "saved").agents == names
    with pytest.raises(ValueError, match="without pickle"):
        one_life([1, 2], agents=[object()]).save(tmp_path / "other")


def test_a_save_that_runs_out_of_room_leaves_the_last_checkpoint(tmp_path):
    one_life([1, 2]).save(tmp_path)
    before, larger = sorted(os.listdir(tmp_path)), one_life(range(900), capacity=1000)

    def save(_):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        with pytest.raises(OSError, match="too large"):
            larger.save(tmp_path)

    with forked(save) as child:
        assert child.wait() == 0
    assert len(mr.Store.load(tmp_path)) == 1 and sorted(os.listdir(tmp_path)) == before


def test_a_save_killed_at_any_moment_leaves_a_whole_checkpoint_at_least_as_new_as_the_last(tmp_path):
    random, store = np.random.default_rng(0), one_life([0], capacity=5000)

    def keep_saving(report):
        while True:
            store.add({"a": 0}, {"a": store.total_steps + 1}, {"a": 0}, {}, {})
            store.save(tmp_path / "saved")
            report(store.total_steps)

    for _ in range(25):
        with forked(keep_saving) as child:
            child.wait_for_report()
            time.sleep(random.uniform(0, 0.03))
        store = mr.Store.load(tmp_path / "saved")
        assert store.total_steps - child.reported in (0, 1)
        assert mr.AgentSampler(store).all().next_obs.tolist() == list(range(1, store.total_steps + 1))


@pytest.mark.parametrize("priority", [None, mr.Priority()])
@pytest.mark.parametrize("kind", [mr.IndependentSampler, mr.JointSampler])
def test_a_resumed_run_draws_the_batches_of_an_unbroken_one(tmp_path, kind, priority):
    def train(play, sampler):
        drawn = []
        for _ in range(20):
            if len(sampler):
                batch = sampler.sample(5)
                drawn.append((batch.index.tolist(), priority and batch.weight.tolist()))
                if priority:
                    sampler.update_priorities(batch.index, batch.index % 7)
                    sampler.beta += 0.01
            play.run(3)
        return drawn

    play = rich(1).run(9)
    sampler = kind(play.store, history=2, priority=priority, seed=0)
    for _ in range(2):  # An empty state must pass through torch too.
        file = io.BytesIO()
        play.store.save(tmp_path)
        torch.save(sampler.state_dict(), file)
        state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        (copied, its_sampler), loaded = copy.deepcopy((play, sampler)), copy.deepcopy(play)
        loaded.store = mr.Store.load(tmp_path)
        resumed = kind(loaded.store, history=2, priority=priority)
        resumed.load_state_dict(state)

        assert train(play, sampler) == train(loaded, resumed) == train(copied, its_sampler) != []


def test_priorities_follow_a_store_into_another_capacity(tmp_path):
    sampler = mr.AgentSampler(one_life(range(30), capacity=7), priority=mr.Priority(alpha=1, beta=1))
    sampler.update_priorities(sampler.all().index, sampler.all().obs)
    sampler.store.save(tmp_path)

    for capacity, oldest in ((4, 26), (20, 23)):
        resumed = sampler.on(mr.Store.load(tmp_path, capacity=capacity))
        resumed.load_state_dict(sampler.state_dict())
        batch = resumed.sample(500)
        assert set(batch.obs) == set(range(oldest, 29)) and np.allclose(batch.weight, oldest / batch.obs)


def test_a_state_that_is_ahead_of_its_store_or_of_another_sampler_is_refused():
    state = mr.AgentSampler(one_life([1, 2, 3])).state_dict()

    with pytest.raises(ValueError, match="ahead of the store"):
        mr.AgentSampler(one_life([1, 2])).load_state_dict(state)
    with pytest.raises(ValueError, match="another sampler"):
        mr.JointSampler(one_life([1, 2, 3])).load_state_dict(state)


def test_the_views_of_a_copy_show_its_own_later_writes():
    original = numbers_store()
    twin = copy.deepcopy(original)
    view = twin.obs

    live(twin, [4, 5])

    assert view[0, :2].tolist() == [4, 5] and not original.obs.any()
