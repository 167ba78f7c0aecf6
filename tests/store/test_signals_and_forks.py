"""Whatever a signal handler calls, or a forked child inherits, either works or raises. A hang ends in SIGALRM."""

import gc
import itertools
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import marl_replay as mr
from marl_replay.files import saving
from marl_replay.sampling import parts_of
from tests.pages import ROOT
from tests.play import one_life
from tests.processes import forked
from tests.store.test_disk_and_threads import assert_whole, wide_store, write

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def in_a_child(work):
    def with_alarm(_):
        signal.alarm(100)
        work()

    with forked(with_alarm) as child:
        assert child.wait() == 0


def interrupt_everywhere(call, handler, stride):
    """Run `call` again and again, with `handler` at one more of the places where Python runs signal handlers."""
    for place in itertools.count(step=stride):
        places = itertools.count()

        def trace(frame, event, _):
            is_ours = "marl_replay" in frame.f_code.co_filename
            if is_ours and event in ("call", "c_return") and next(places) == place:  # noqa: B023
                handler()

        gc.disable()  # Python 3.11.2 crashes if it collects garbage while it traces a generator.
        sys.setprofile(trace)
        try:
            call()
        finally:
            sys.setprofile(None)
            gc.enable()
        if next(places) <= place:
            return place


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("interrupted", ["add", "sample", "save", "first save", "load"])
def test_a_handler_may_call_anything_in_the_middle_of_anything(tmp_path, interrupted, on_disk):
    store = wide_store(2, capacity=12, path=tmp_path / "live" if on_disk else None)
    for number in range(4):
        write(store, number, dtype=np.float64)
    sampler = mr.JointSampler(store, history=2, priority=mr.Priority())
    fresh, targets, outcomes = itertools.count(), [tmp_path / "saved"], set()
    store.save(targets[0])

    def save_anew():
        targets[0] = tmp_path / f"saved-{next(fresh)}"
        store.save(targets[0])

    def load():
        assert_whole(sampler.on(mr.Store.load(targets[0])).all())

    def add():
        """A whole episode of one step, so that the handler's cannot come between two steps."""
        store.begin(dict.fromkeys("abc", np.full(2, 5.0)))
        step = (2, np.full(2, 6.0), 5.0, True, False)
        store.add(*(dict.fromkeys("abc", value) for value in step))

    def other_add():
        store.rings.writer()
        outcomes.add("may write")
        if interrupted != "add":
            add()

    store.add(*(dict.fromkeys("abc", value) for value in (1, np.full(2, 5.0), 4.0, True, False)))
    calls = {
        "add": add,
        "sample": lambda: assert_whole(sampler.sample(4)),
        "save": lambda: store.save(targets[0]),
        "first save": save_anew,
        "load": lambda: mr.Store.load(targets[0]),
    }

    def handler():
        for call in (other_add, calls["sample"], sampler.state_dict, calls["save"]):
            try:
                call()
            except RuntimeError as error:
                outcomes.add("refused")
                assert "Nothing was" in str(error)

    def work():
        assert (
            interrupt_everywhere(calls[interrupted], handler, stride=1 if interrupted in ("add", "sample") else 7) > 10
        )
        load()
        assert_whole(sampler.all())
        assert outcomes == {"may write"} | ({"refused"} if interrupted not in ("sample", "load") else set())

    calls["sample"](), load()
    in_a_child(work) if not on_disk else work()


def test_a_handlers_write_in_the_middle_of_add_is_refused_and_spoils_nothing():
    store, refusals = one_life([1]), []

    class Interrupting:
        def __array__(self, *_, **__):
            with pytest.raises(RuntimeError, match="in the middle of another call") as refusal:
                store.add({"a": 0}, {"a": 99}, {"a": 99}, {}, {})
            refusals.append(refusal)
            return np.array(2)

    store.add({"a": 1}, {"a": Interrupting()}, {"a": 5}, {}, {})

    batch = mr.AgentSampler(store).all()
    assert refusals and (batch.action.tolist(), batch.reward.tolist(), batch.next_obs.tolist()) == ([1], [5], [2])


def test_a_handler_never_waits_for_a_prefetching_thread_that_waits_for_its_sampler():
    def work():
        store = one_life([1, 2])
        sampler = mr.AgentSampler(store, selector=mr.Shuffled())
        with parts_of(sampler).drawable.reader.lock:  # As in the middle of a draw.
            batches = sampler.prefetch(1)
            with pytest.raises(RuntimeError, match="cannot wait for a batch"):
                next(batches)
            batches.close()

    in_a_child(work)


def fork_from_three_threads():
    stores, results = [wide_store(2, capacity=12) for _ in range(3)], []
    for store in stores:
        write(store, 0)
        mr.JointSampler(store, history=2).all()

    def fork_often(own):
        for number in range(1, 15):
            write(own, number)
            if not (pid := os.fork()):
                signal.alarm(60)
                for store in stores:
                    assert_whole(mr.JointSampler(store, history=2).all())
                os._exit(0)
            results.append(os.waitpid(pid, 0)[1])

    sys.setswitchinterval(1e-5)
    threads = [threading.Thread(target=fork_often, args=(store,)) for store in stores]
    for method in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            method(thread)
    assert results == [0] * 42


def test_threads_may_fork_at_once_while_others_use_the_stores():
    """In a new interpreter, since `filelock`, which other tests import, refuses such forks."""
    program = f"from {__name__} import fork_from_three_threads as run; run()"

    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, timeout=200)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_fork_does_not_wait_for_ever_for_a_thread_that_waits_for_it(tmp_path, on_disk):
    store = one_life([1, 2], path=tmp_path if on_disk else None)
    sampler = mr.AgentSampler(store)
    has_lock, has_forked = threading.Event(), threading.Event()

    def hold():
        with parts_of(sampler).drawable.reader.lock:
            has_lock.set()
            has_forked.wait(100)

    def read(_):
        signal.alarm(100)
        assert sampler.all().next_obs.tolist() == [2]

    (thread := threading.Thread(target=hold)).start()
    has_lock.wait()
    with forked(read) as child:
        assert thread.is_alive()
        has_forked.set()
        assert child.wait() == 0


def test_a_child_cannot_use_its_parents_prefetch_but_can_start_its_own():
    sampler = mr.AgentSampler(one_life([1, 2]))

    def work():
        with pytest.raises(RuntimeError, match="forked process"):
            next(batches)
        batches.close()
        assert next(sampler.prefetch(1)).obs.tolist() == [1]

    with sampler.prefetch(1) as batches:
        next(batches)
        in_a_child(work)


def test_a_save_that_waits_for_another_leaves_the_store_free(tmp_path, monkeypatch):
    store, sync, others = one_life([1, 2]), saving.sync, []
    store.save(tmp_path)

    def sample_while_the_other_waits(file):
        monkeypatch.undo()
        others.append(other := threading.Thread(target=store.save, args=(tmp_path,)))
        other.start()
        other.join(0.3)
        assert other.is_alive() and len(mr.AgentSampler(store)) == 1
        sync(file)

    def work():
        monkeypatch.setattr(saving, "sync", sample_while_the_other_waits)
        store.save(tmp_path)
        others[0].join()
        assert (tmp_path / "3-cursors.npy").exists()

    in_a_child(work)
