"""Writers, readers and savers at once, on stores so small that they wrap all the time. Every row is checked."""

import contextlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import marl_replay as mr
from tests.concurrency import story, workers
from tests.concurrency.workers import Workers


@pytest.fixture(scope="module", autouse=True)
def compiled(tmp_path_factory):
    """Forked children then need not compile."""
    store = story.new_store(40, 1, shared=True)
    story.play(store, 0, 10)
    ways = story.draws(store)
    assert story.draw_every_way(ways) > 0.9 * len(ways)
    next(workers.write_back(store)), next(workers.save(store, tmp_path_factory.mktemp("saved")))


def assert_no_lock_is_held(store):
    for lane in range(store.lanes):
        store.end(lane=lane)
    assert not store.rings.lanes["owner"][: store.lanes].any() and not (store.rings.lanes["sequence"] % 2).any()


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("capacity", [24, 400])
def test_every_option_gives_whole_rows_beside_writers_in_other_processes(place, method, capacity):
    store = story.new_store(capacity, 2, width=100, **place)
    ways = story.draws(store)  # Before the first begin, which brings masks.
    with Workers(method) as others:
        for lane in range(2):
            others.start(lane, story.tell, store, lane)
        others.start(2, workers.write_back, store)
        others.wait_for_progress(calls=10)

        drawn = sum(story.draw_every_way(ways) for _ in range(3))

        others.wait_for_progress()
    assert drawn > 1.5 * len(ways) and store.total_steps > capacity
    story.check_store(store)


def test_a_read_only_store_follows_writers_that_clear_and_write_back(tmp_path):
    store = story.new_store(60, 2, width=100, path=tmp_path / "live")
    follower = mr.Store.open(tmp_path / "live", readonly=True)
    ways = story.draws(follower)
    with Workers("fork") as others:
        for lane in range(2):
            others.start(lane, story.tell, store, lane)
        others.start(2, workers.clear, store)
        others.start(3, workers.write_back, store)
        others.wait_for_progress(calls=10)

        drawn = sum(story.draw_every_way(ways) for _ in range(3))
        for _ in range(10):
            next(workers.save(mr.Store.open(tmp_path / "live", readonly=True), tmp_path / "saved"))

    assert drawn > len(ways) / 2


@pytest.mark.parametrize("compress", [False, True])
def test_every_option_gives_whole_rows_beside_writers_in_other_threads(tmp_path, compress, anywhere):
    if compress and anywhere:
        pytest.skip("A store on a device is not compressed.")
    store = story.new_store(40, 2, width=100, compress=compress)
    ways, failures, is_over = story.draws(store), [], threading.Event()

    def run(work):
        try:
            while not is_over.is_set():
                next(work)
        except BaseException as error:
            failures.append(error)

    jobs = [story.tell(store, 0), story.tell(store, 1), workers.write_back(store), workers.save(store, tmp_path)]
    threads, interval = [threading.Thread(target=run, args=(job,)) for job in jobs], sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        for thread in threads:
            thread.start()
        while store.total_steps < 40 and not failures:
            time.sleep(0.01)
        drawn = story.draw_every_way(ways)
    finally:
        is_over.set()
        sys.setswitchinterval(interval)
        for thread in threads:
            thread.join()

    assert not failures and drawn > len(ways) / 2


@pytest.mark.parametrize(("capacity", "width"), [(12, 1), (64, 1), (64, 2000), (20_000, 1)])
def test_a_writer_at_full_speed_neither_tears_nor_starves_a_draw_and_a_save_is_of_one_moment(tmp_path, capacity, width):
    store = workers.counting_store(capacity, 4, width, shared=True)
    samplers = [mr.JointSampler(store), mr.IndependentSampler(store, priority=mr.Priority())]
    in_step = []
    with Workers("fork") as others:
        others.start(0, workers.count_in_all_lanes, store)
        others.wait_for_progress(calls=capacity)
        for _ in range(30):
            for sampler in samplers:
                workers.check_counting(sampler.sample(64))
            workers.check_counting(samplers[0].all())
            store.save(tmp_path)

            saved = mr.Store.load(tmp_path)
            workers.check_counting(mr.JointSampler(saved).all())
            in_step.append(np.ptp(saved.rings.cursors["head"]) == 0)
    assert sum(in_step) >= 29, "It is rare that the system pauses a writer just as that ends a call."


def test_amended_observations_are_never_torn(tmp_path):
    store = workers.counting_store(8, 1, 5000, turn_based=True, shared=True)
    sampler = mr.IndependentSampler(store)
    for _ in range(10):
        with Workers("fork") as others:
            others.start(0, workers.take_turns, store)
            others.wait_for_progress(calls=20)
            store.save(tmp_path)
            for batch in (mr.IndependentSampler(mr.Store.load(tmp_path)).sample(8), *map(sampler.sample, [4] * 30)):
                assert (story.same(batch.obs) == batch.reward).all()
                assert (abs(story.same(batch.next_obs)) == batch.reward + 1).all()
                story.same(sampler.latest().obs)
        story.same(sampler.latest().obs)


@pytest.mark.parametrize(("method", "kills"), [("fork", 60), pytest.param("spawn", 8, marks=pytest.mark.slow)])
def test_writers_readers_and_savers_may_be_killed_at_any_moment(tmp_path, place, method, kills):
    store, random = story.new_store(30, 2, width=3000, **place), np.random.default_rng(0)
    jobs = [(story.tell, store, 0), (story.tell, store, 1), (workers.write_back, store), (workers.read, store)]
    jobs.append((workers.save, store, tmp_path / "saved"))
    writers_killed = 2
    with Workers(method) as others:
        for number, job in enumerate(jobs):
            others.start(number, *job)
        others.wait_for_progress()
        for number in np.arange(kills) % len(jobs):
            time.sleep(random.uniform(0, 0.02))
            others.kill(number)
            writers_killed += number < 2
            others.wait_for_progress()  # Nobody is stuck, also before there is a successor.
            others.start(number, *jobs[number])
            others.wait_for_progress(number)

    assert 0 <= store.total_steps - sum(others.done[:2]) <= writers_killed
    story.check_store(store)
    assert_no_lock_is_held(store)
    next(workers.write_back(store))
    with contextlib.suppress(mr.NotEnoughData):
        story.check_store(mr.Store.load(tmp_path / "saved"))


def test_a_call_that_a_kill_cuts_short_is_stored_in_all_its_lanes_or_none(place):
    store, random, cut_short = workers.counting_store(12, 3, 100_000, **place), np.random.default_rng(0), 0
    sampler = mr.JointSampler(store)
    for _ in range(30):
        before = store.total_steps
        with Workers("fork") as others:
            others.start(0, workers.count_in_all_lanes, store)
            others.wait_for_progress(calls=2)
            time.sleep(random.uniform(0, 0.005))
        cut_short += (store.rings.lanes["sequence"] % 2).any()

        if "path" in place:  # It reads around the torn rows, which it may not repair.
            workers.check_counting(mr.JointSampler(mr.Store.open(place["path"], readonly=True)).all())
        workers.check_counting(sampler.all())
        assert store.total_steps - before - 3 * others.done[0] in (0, 3)
        batch = sampler.all()
        workers.check_counting(batch)
        assert len(store) == batch.size and np.ptp(batch.reward[0].reshape(3, -1), axis=0).max() == 0
    assert cut_short, "No kill fell within a commit, so the repair was not tested."
    assert_no_lock_is_held(store)


def test_a_killed_write_back_leaves_each_row_old_or_new():
    store, random, cut_short = story.new_store(12, 1, width=50_000, shared=True), np.random.default_rng(0), 0
    story.play(store, 0, 3)
    for _ in range(300):
        with Workers("fork") as others:
            others.start(0, workers.write_back, store)
            others.wait_for_progress()
            time.sleep(random.uniform(0, 0.05))
        cut_short += store.rings.lanes["rewritten"].any()

        story.check_store(store)
        if cut_short == 3:
            return
    pytest.fail("Too few kills fell within a row.")


def test_a_stopped_reader_or_saver_holds_no_writer_up(tmp_path):
    store, random = story.new_store(30, 1, shared=True), np.random.default_rng(0)
    with Workers("fork") as others:
        others.start(0, story.tell, store, 0)
        others.wait_for_progress(calls=30)
        readers = [others.start(1, workers.read, store), others.start(2, workers.save, store, tmp_path)]
        for _ in range(30):
            time.sleep(random.uniform(0, 0.01))
            for reader in readers:
                os.kill(reader.pid, signal.SIGSTOP)
            others.wait_for_progress(0, calls=40)
            for reader in readers:
                os.kill(reader.pid, signal.SIGCONT)
        others.wait_for_progress()


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_memory_goes_with_the_last_process(method):
    def holders(inode):
        pids = [os.getpid(), *(child.pid for child in workers.multiprocessing.active_children())]
        mapped = [pid for pid in pids if f"/dev/shm/#{inode} " in Path(f"/proc/{pid}/maps").read_text()]
        links = [os.path.realpath(link) for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir()]
        return len(mapped) + sum(f"/dev/shm/#{inode} " in link for link in links)

    store = story.new_store(30, 1, shared=True)
    file = os.fstat(store.rings.backend._stream.fileno())
    with Workers(method) as others:
        others.start(0, story.tell, store, 0)
        del store
        others.wait_for_progress(calls=50)
        assert file.st_nlink == 0, "With no name, nothing can be left behind."
        assert holders(file.st_ino)
    assert not holders(file.st_ino)
