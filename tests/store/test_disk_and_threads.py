"""Stores under threads, interrupts and killed processes. Every value tells its row, so a torn one shows."""

import errno
import gc
import itertools
import os
import sys
import threading
import time

import numpy as np
import pytest
from gymnasium import spaces

import marl_replay as mr
from marl_replay.rings.rows import LANE
from tests.compare import Comparison
from tests.play import RandomPlay, live, numbers_store, one_life
from tests.processes import forked


def wide_store(size, **options):
    return numbers_store("abc", seen=spaces.Box(0, np.inf, (size,), np.float32), **options)


def write(store, number, lane=0, dtype=np.float32):
    """Step `number` goes from that observation to the next. Every fifth begins an episode."""
    frame = np.full(store.observation_spaces["a"].shape, number, dtype)
    if number % 5 == 0:
        store.begin(dict.fromkeys("abc", frame), lane=lane)
    store.add(
        *(dict.fromkeys("abc", value) for value in (number % 3, frame + 1, float(number), False, False)), lane=lane
    )


def assert_whole(batch):
    number = batch.reward
    assert (batch.obs[..., -1, :] == number[..., None]).all() and (
        batch.next_obs[..., -1, :] == number[..., None] + 1
    ).all()
    assert (batch.obs[..., 0, :] == np.where(number % 5, number - 1, 0)[..., None]).all()
    assert (batch.action == number % 3).all() and not (batch.truncated & (number % 5 != 4)).any()


def test_a_store_on_disk_reopens_and_goes_on(tmp_path):
    kinds = [("image", "discrete"), ("nested", "box")]
    play = RandomPlay(0, kinds, masks="infos", state=True, extras=True, capacity=30, lanes=2, path=tmp_path / "live")
    for calls in (0, 25, 25):
        play.run(calls).store.close()
        play.store = mr.Store.open(tmp_path / "live")
        Comparison(play.store, play.log, "joint", history=2).check()
    assert np.load(tmp_path / "live/group0.obs0.npy").shape == (1, 30, 23, 23)


def test_a_killed_writer_loses_no_completed_add_and_tears_no_row(tmp_path):
    wide_store(200_000, capacity=9, path=tmp_path / "live").close()
    write(wide_store(200_000, capacity=2), 0)
    random, redone = np.random.default_rng(0), 0

    def keep_writing(report):
        store = mr.Store.open(tmp_path / "live")
        for number in itertools.count(store.total_steps):
            write(store, number)
            report(number + 1)

    for _ in range(40):
        with forked(keep_writing) as child:
            child.wait_for_report()
            time.sleep(random.uniform(0, 0.01))
        redone += np.load(tmp_path / "live/lanes.npy").view(LANE)["sequence"][0, 0] % 2
        with mr.Store.open(tmp_path / "live") as store:
            assert store.total_steps - child.reported in (0, 1)
            assert len(store) == store.is_step[0].sum()
            assert_whole(batch := mr.JointSampler(store, history=2).all())
            assert batch.reward[0].tolist() == list(range(store.total_steps))[-len(batch.index) :]
    assert redone, "No kill fell within a commit, so recovery was not tested."


def test_a_second_writer_and_an_existing_store_are_refused(tmp_path):
    with one_life([1, 2], path=tmp_path) as store:
        with pytest.raises(RuntimeError, match="already has a writer"):
            mr.Store.open(tmp_path)
        with pytest.raises(FileExistsError, match=r"Store\.open"):
            numbers_store(path=tmp_path)
        with pytest.raises(mr.CheckpointError, match=r"Store\.open"):
            mr.Store.load(tmp_path)

    with pytest.raises(ValueError, match="closed"):
        live(store, [1])
    assert len(mr.Store.open(tmp_path)) == 1


def test_a_full_disk_is_an_error_that_leaves_nothing_behind(tmp_path, monkeypatch):
    with pytest.raises(OSError, match=r"no room for a store of .* TB"):
        wide_store(1_000_000, capacity=1e7, path=tmp_path / "live")

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(OSError, match="no room"):
        numbers_store(path=tmp_path / "live")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("compress", [False, True])
def test_samplers_never_see_a_torn_row_while_collectors_write(compress):
    store, failures = wide_store(3000, capacity=16, lanes=2, compress=compress), []
    for lane in range(2):
        write(store, 0, lane)

    def guarded(work):
        try:
            for number in range(1, 400):
                work(number)
        except BaseException as error:
            failures.append(error)

    samplers = [mr.JointSampler(store, history=2), mr.IndependentSampler(store, history=2, priority=mr.Priority())]
    jobs = [lambda n, lane=lane: write(store, n, lane) for lane in range(2)]
    jobs += [lambda _, sampler=sampler: assert_whole(sampler.sample(4)) for sampler in samplers + samplers[:1]]
    threads, interval = ([threading.Thread(target=guarded, args=(job,)) for job in jobs], sys.getswitchinterval())
    sys.setswitchinterval(1e-5)
    try:
        for method in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                method(thread)
    finally:
        sys.setswitchinterval(interval)

    assert not failures and store.total_steps == 800


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64], ids=["as stored", "cast"])
def test_an_interrupt_at_any_line_of_add_stores_all_or_nothing(compress, dtype):
    store = wide_store(200, capacity=4, compress=compress)
    write(store, 0)
    sampler = mr.JointSampler(store, history=2)

    for line in itertools.count():
        lines = itertools.count()

        def interrupt(frame, event, _):
            # Unlike a signal, this can come between a block and its release of a lock. The checked mode's is shared.
            is_ours = "marl_replay" in frame.f_code.co_filename and not frame.f_code.co_filename.endswith("checks.py")
            if is_ours and event == "line" and next(lines) == line:  # noqa: B023
                raise KeyboardInterrupt
            return interrupt

        gc.disable()  # Python 3.11.2 crashes if it collects garbage while it traces a generator.
        sys.settrace(interrupt)
        try:
            write(store, store.total_steps, dtype=dtype)
        except KeyboardInterrupt:
            pass
        else:
            break
        finally:
            sys.settrace(None)
            gc.enable()
        if len(sampler):
            assert_whole(sampler.all())
        assert len(store) == store.is_step[0].sum()
    assert line > 10
