"""Handing a store to another process, following one on disk, and the limits of both."""

import copy
import errno
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

import marl_replay as mr
from marl_replay.export import as_dataset
from marl_replay.rings.rows import LANE
from tests.concurrency import story
from tests.concurrency.workers import Workers
from tests.pages import ROOT
from tests.play import live, numbers_store, one_life
from tests.processes import forked

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def run(method, work, *arguments):
    process = multiprocessing.get_context(method).Process(target=work, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0


def add_and_write_back(sampler, batch):
    live(sampler.store, [10, 11], lane=1)
    assert sampler.all().obs.tolist() == [1, 10]
    sampler.write_back(batch, reward=[7])


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_child_has_the_same_store_also_within_a_sampler(place, method):
    sampler = mr.AgentSampler(one_life([1, 2], lanes=2, **place))

    run(method, add_and_write_back, sampler, sampler.all())

    assert sampler.all().obs.tolist() == [1, 10] and sampler.all().reward[0] == 7


def add_in_pool(store, lane):
    return live(store, [10 * lane, 10 * lane + 1], lane=lane)


def test_a_store_goes_to_a_running_pool_and_comes_back_as_itself(place):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        store, private = numbers_store(lanes=3, **place), numbers_store(lanes=3)

        returned = pool.starmap(add_in_pool, [(store, 1), (store, 2), (private, 1)], chunksize=1)

    live(returned[0], [5, 6])
    assert mr.AgentSampler(store).all().obs.tolist() == [5, 10, 20]
    assert (len(private), len(returned[2])) == (0, 1)


class ByCloudpickle:
    """As Gymnasium hands an environment to a worker."""

    def __init__(self, work):
        self.work = work

    def __reduce__(self):
        return pickle.loads, (pytest.importorskip("cloudpickle").dumps(self.work),)


def test_a_store_within_a_closure_for_a_new_process_is_the_same_store(place):
    store = numbers_store(**place)

    run("spawn", ByCloudpickle(lambda: live(store, [1, 2])))

    assert len(store) == 1


def test_pickle_and_deepcopy_still_make_a_copy(place):
    store = one_life([1, 2], **place)

    for twin in (pickle.loads(pickle.dumps(store)), copy.deepcopy(store)):
        live(twin, [10, 11])
        assert (len(twin), len(store)) == (2, 1) and not twin.rings.backend.is_shared


class Named(mr.Store):
    def __reduce__(self):
        return str, ("its own way",)


def test_a_subclass_that_pickles_in_its_own_way_keeps_that(place):
    store = Named.from_rings(numbers_store(**place).rings)

    assert pickle.loads(multiprocessing.reduction.ForkingPickler.dumps(store)) == "its own way"


def test_a_closed_store_is_read_and_copied_from_after_its_folder_has_moved(tmp_path):
    store = numbers_store(path=tmp_path / "first")
    store.extend(one_life([1, 2], ends="terminated"))
    store.close()
    assert numbers_store().extend(store) == 1

    (tmp_path / "first").rename(tmp_path / "second")

    assert len(store) == numbers_store().extend(store) == 1


def test_a_data_loaders_workers_draw_what_is_added_after_their_start(place):
    torch = pytest.importorskip("torch")
    store = one_life([1, 2], **place)
    dataset = as_dataset(mr.AgentSampler(store), 8)
    batches = iter(torch.utils.data.DataLoader(dataset, None, num_workers=1, multiprocessing_context="spawn"))
    assert set(next(batches).obs.tolist()) == {1}

    live(store, [10, 11])

    assert any(10 in next(batches).obs for _ in range(10))


def test_the_first_begin_that_succeeds_settles_the_masks_for_all_processes(place):
    store = numbers_store(lanes=2, **place)
    sampler = mr.AgentSampler(store)
    with pytest.raises(ValueError, match="observation of 'a'"):
        store.begin({"a": "no number"})
    sampler.latest(), store.clear(), store.end()

    def begin_with_masks(_):
        store.begin({"a": 1}, {"a": {"action_mask": [0, 1, 1]}})

    with forked(begin_with_masks) as child:
        assert child.wait() == 0
    store.add({"a": 1}, {"a": 2}, {"a": 0}, {}, {}, {"a": {"action_mask": [1, 1, 0]}})

    batch = sampler.all()
    assert (batch.action_mask.tolist(), batch.next_action_mask.tolist()) == ([[0, 1, 1]], [[1, 1, 0]])
    assert sampler.latest().action_mask.tolist() == [1, 1, 0]


def test_a_checkpoint_and_arrays_can_be_loaded_into_shared_memory(tmp_path):
    private = story.new_store(30, 2, width=100, compress=True)
    story.play(private, 0, 10)
    private.save(tmp_path)
    loaded = mr.Store.load(tmp_path, shared=True)
    read = mr.Store.from_arrays(
        [1, 2], [0, 1], [0, 0], [0, 1], action_space=spaces.Discrete(2), capacity=9, shared=True
    )

    def write(_):
        story.play(loaded, 1, 3)
        live(read, [5, 6])

    with forked(write) as child:
        assert child.wait() == 0

    assert set(story.check_store(loaded).lane) == {0, 1} and len(read) == 3 and "shared" in repr(read)


def test_what_cannot_be_shared_is_refused():
    with pytest.raises(ValueError, match="compress=True"):
        numbers_store(shared=True, compress=True)
    with pytest.raises(MemoryError, match=r"no room for a shared store of .* TB.*--shm-size"):
        numbers_store(capacity=1e13, shared=True)


def test_shared_memory_that_runs_out_at_the_first_begin_is_an_error_too(monkeypatch):
    store = numbers_store(shared=True)

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", full, raising=False)
        with pytest.raises(MemoryError, match="no room"):
            store.begin({"a": 1}, {"a": {"action_mask": [0, 1, 1]}})

    assert len(live(store, [1, 2])) == 1


FILL_A_SMALL_FOLDER = """
import pytest
from tests.play import live, numbers_store
stores = []
with pytest.raises(MemoryError, match="/dev/shm has no room"):
    while True:
        stores.append(numbers_store(capacity=10_000, shared=True))
for store in stores:
    live(store, [number % 9 for number in range(10_000)])
print(len(stores))
"""


def test_a_small_dev_shm_holds_whole_stores_or_refuses_them():
    mount = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m tmpfs /dev/shm && "$@"',
        "-",
    ]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("This system gives a process no /dev/shm of its own.")

    stores = subprocess.check_output([*mount, sys.executable, "-c", FILL_A_SMALL_FOLDER], cwd=ROOT)

    assert 1 <= int(stores) <= 4  # Each has 240 kB.


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_read_only_store_changes_no_file_and_follows_each_writer_in_turn(tmp_path):
    store = one_life([1, 2], path=tmp_path)
    before = files_in(tmp_path)
    with mr.Store.open(tmp_path, readonly=True) as follower:
        sampler = mr.AgentSampler(follower)
        batch = sampler.all()
        calls = [follower.clear, follower.end, lambda: live(follower, [5]), lambda: follower.extend(store)]
        for call in (*calls, lambda: sampler.write_back(batch, reward=[1])):
            with pytest.raises(ValueError, match="read-only"):
                call()
        assert files_in(tmp_path) == before

        live(store, [10, 11]).close()
        live(mr.Store.open(tmp_path), [20, 21], ends="terminated")

        assert sampler.all().obs.tolist() == [1, 10, 20] and len(follower) == 3
        assert numbers_store().extend(follower) == 3


def test_a_store_on_disk_has_a_writer_as_long_as_any_of_its_processes_writes(tmp_path):
    store = story.new_store(30, 2, path=tmp_path)
    with Workers("fork") as others:
        others.start(0, story.tell, store, 0)
        others.wait_for_progress()
        store.close()
        with pytest.raises(RuntimeError, match="already has a writer"):
            mr.Store.open(tmp_path)
        others.wait_for_progress(calls=40)

    story.check_store(mr.Store.open(tmp_path))


def test_a_child_that_has_only_read_keeps_nobody_from_opening_the_store_and_cannot_write_after_that(tmp_path):
    store = one_life([1, 2], path=tmp_path)

    def read_until_reopened(report):
        report(1)
        while len(mr.AgentSampler(store)) < 2:
            pass
        with pytest.raises(ValueError, match="opened again"):
            live(store, [5, 6])

    with forked(read_until_reopened) as child:
        child.wait_for_report()
        store.close()
        with live(mr.Store.open(tmp_path), [10, 11]) as reopened:
            assert child.wait() == 0 and len(reopened) == 2


def test_a_read_only_store_says_so_if_a_killed_writer_has_left_what_it_cannot_read_around(tmp_path, monkeypatch):
    one_life([1, 2], path=tmp_path).close()
    np.load(tmp_path / "lanes.npy", "r+").view(LANE)[["owner", "sequence", "blocks", "writes"]][0] = (2, 1, 1, 0)
    monkeypatch.setattr("marl_replay.rings.reader._MOST_BLOCKED_SECONDS", 0.01)

    with pytest.raises(RuntimeError, match=r"cannot repair them\. Open it once with Store\.open"):
        mr.Store.open(tmp_path, readonly=True)

    mr.Store.open(tmp_path).close()
    assert len(mr.Store.open(tmp_path, readonly=True)) == 1
