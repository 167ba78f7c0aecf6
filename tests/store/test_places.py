"""Where people put checkpoints and stores on disk, and what happens to them on the way."""

import errno
import json
import os
import resource
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import marl_replay as mr
from marl_replay.files import loading
from tests.play import NUMBER, live, numbers_store, one_life
from tests.processes import forked


def seen(store):
    return mr.AgentSampler(store).all().next_obs.tolist()


EDITS = {
    "CRLF": lambda text: text.replace(b"\n", b"\r\n"),
    "BOM": lambda text: b"\xef\xbb\xbf" + text,
    "last newline": lambda text: text + b"\n",
    "UTF-16": lambda text: text.decode().encode("utf-16"),
    "formatted": lambda text: json.dumps(json.loads(text), indent=4, ensure_ascii=False).encode(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_manifest_that_was_saved_again_as_text_is_the_same(tmp_path, edit):
    with one_life([1, 2], agents=["é"], path=tmp_path / "live") as store:
        store.save(tmp_path / "saved")
    for file in tmp_path.glob("*/manifest.json"):
        file.write_bytes(EDITS[edit](file.read_bytes()))

    assert seen(mr.Store.load(tmp_path / "saved")) == seen(mr.Store.open(tmp_path / "live")) == [2]
    one_life([3, 4]).save(tmp_path / "saved")
    assert seen(mr.Store.load(tmp_path / "saved")) == [4]


def test_links_into_a_cache_are_followed_for_reading_only(tmp_path):
    with one_life([1, 2], path=tmp_path / "live") as store:
        store.save(tmp_path / "saved")
    (cache := tmp_path / "cache").mkdir()
    for number, file in enumerate([*tmp_path.glob("saved/*"), *tmp_path.glob("live/*.npy")]):
        file.symlink_to(file.rename(cache / str(number)))
    (tmp_path / "saved/2-group0.npy").symlink_to(cache / "0")
    cached = {file: file.read_bytes() for file in cache.iterdir()}

    assert [seen(mr.Store.load(tmp_path / "saved", mmap=mmap)) for mmap in (False, True)] == [[2], [2]]
    with pytest.raises(mr.CheckpointError, match="link that leads out"):
        mr.Store.open(tmp_path / "live")
    one_life([3, 4]).save(tmp_path / "saved")

    assert seen(mr.Store.load(tmp_path / "saved")) == [4]
    assert {file: file.read_bytes() for file in cache.iterdir()} == cached


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)

    with one_life([1, 2], path="~/live") as store:
        store.save(Path("~/saved"))

    assert seen(mr.Store.load("~/saved")) == seen(mr.Store.open("~/live")) == [2]
    assert os.listdir(tmp_path) == ["home"]


@pytest.mark.parametrize("litter", [[], [".DS_Store", "._notes", "lost+found"]])
def test_an_empty_folder_is_filled_where_it_is_without_touching_its_parent(tmp_path, monkeypatch, litter):
    """So it may be the working directory or a mount point, and its parent may be read-only."""
    for name in ("saved", "live"):
        (folder := tmp_path / name).mkdir()
        for entry in litter:
            (folder / entry).touch()
        monkeypatch.chdir(folder)
        before = folder.stat().st_ino, tmp_path.stat().st_mtime_ns

        if name == "live":
            one_life([1, 2], path=".").close()
        else:
            one_life([0, 0]).save("."), one_life([1, 2]).save("")

        assert seen(mr.Store.open(".") if name == "live" else mr.Store.load(".")) == [2]
        assert (folder.stat().st_ino, tmp_path.stat().st_mtime_ns) == before and set(litter) < set(os.listdir())


def test_a_first_save_into_an_empty_folder_can_be_killed_and_repeated(tmp_path, monkeypatch):
    def die_before_the_manifest(_):
        monkeypatch.setattr(os, "replace", lambda *_: os._exit(0))
        one_life([1, 2]).save(tmp_path)

    with forked(die_before_the_manifest) as child:
        child.wait()
    assert (tmp_path / "1-group0.npy").exists()
    one_life([3, 4]).save(tmp_path)

    assert seen(mr.Store.load(tmp_path)) == [4] and len(os.listdir(tmp_path)) == 3


@pytest.mark.parametrize("moment", ["read_manifest", "check_cursors", "load_rows"])
def test_a_load_gives_one_whole_checkpoint_whenever_saves_come_between(tmp_path, monkeypatch, moment):
    one_life([1, 2]).save(tmp_path)
    function = getattr(loading, moment)

    def save_twice_first(*arguments, **keywords):
        monkeypatch.undo()
        one_life([3, 4]).save(tmp_path), one_life([5, 6]).save(tmp_path)
        return function(*arguments, **keywords)

    monkeypatch.setattr(loading, moment, save_twice_first)

    assert seen(mr.Store.load(tmp_path)) in ([2], [6])
    one_life([7, 8]).save(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["4-cursors.npy", "4-group0.npy", "manifest.json"]


def test_loads_beside_a_process_that_keeps_saving(tmp_path):
    store = one_life([0, 1], capacity=100_000)
    store.save(tmp_path)

    def keep_saving(report):
        while True:
            store.add({"a": 0}, {"a": store.total_steps + 1}, {"a": 0}, {}, {})
            store.save(tmp_path)
            report(store.total_steps)

    with forked(keep_saving) as child:
        deadline = time.monotonic() + 120
        while child.reported < 60 and time.monotonic() < deadline:
            loaded = mr.Store.load(tmp_path, mmap=child.reported % 2)
            assert seen(loaded) == list(range(1, len(loaded) + 1))
        assert child.reported >= 60


def test_a_store_may_have_more_arrays_than_a_process_may_open_files(tmp_path):
    state = {f"unit {number}": number for number in range(150)}

    def save_and_read(_):
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 50,) * 2)
        with numbers_store(state_space=spaces.Dict(dict.fromkeys(state, NUMBER)), path=tmp_path / "live") as store:
            store.begin({"a": 1}, state=state)
            store.save(tmp_path / "saved")
        copies = [mr.Store.load(tmp_path / "saved", mmap=mmap) for mmap in (False, True)]
        for own in (*copies, mr.Store.open(tmp_path / "live")):
            assert mr.AgentSampler(own).latest().state == state

    with forked(save_and_read) as child:
        assert child.wait() == 0


def test_big_endian_spaces_are_stored_in_the_machines_order(tmp_path):
    box = spaces.Box(0, 9, (2,), ">f4")
    store = mr.Store({"a": spaces.Dict(x=box)}, {"a": box}, 9)
    store.begin({"a": {"x": np.array([1, 2], ">f4")}})
    store.add({"a": np.array([3, 4], ">f4")}, {"a": {"x": [5, 6]}}, {"a": 0}, {}, {})
    store.save(tmp_path)

    batch = mr.AgentSampler(mr.Store.load(tmp_path), device="cpu").all()

    assert (batch.obs["x"].tolist(), batch.action.tolist()) == ([[1, 2]], [[3, 4]])


def sparse_copy(tmp_path):
    one_life([1, 2], capacity=100_000, path=tmp_path / "live").close()
    file = Path(shutil.copytree(tmp_path / "live", tmp_path / "copy")) / "group0.npy"
    size = file.stat().st_size
    os.truncate(file, 4096), os.truncate(file, size)
    return file


def test_opening_a_sparse_copy_takes_its_disk_space(tmp_path):
    file = sparse_copy(tmp_path)

    assert seen(mr.Store.open(file.parent)) == [2] and file.stat().st_blocks * 512 >= file.stat().st_size


def test_a_sparse_copy_on_a_full_disk_is_refused_and_stays_whole(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    file = sparse_copy(tmp_path)
    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(OSError, match="no room"):
        mr.Store.open(file.parent)
    monkeypatch.undo()

    assert seen(mr.Store.open(file.parent)) == [2]


def test_a_closed_store_is_read_until_its_files_have_another_writer(tmp_path):
    with one_life([1, 2], path=tmp_path / "live") as store:
        sampler = mr.AgentSampler(store)
    assert sampler.sample(1).next_obs.tolist() == [2]

    live(mr.Store.open(tmp_path / "live"), [3, 4]).close()

    reads = [sampler.all, sampler.latest, store.__len__, lambda: store.obs, lambda: next(store.episodes())]
    for read in (*reads, lambda: store.save(tmp_path / "saved")):
        with pytest.raises(ValueError, match=r"closed, and .* opened again"):
            read()
    store.close()
