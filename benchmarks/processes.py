"""Writers beside savers and samplers, and a shared store beside a private one and beside the peers' shared buffers."""

import functools
import multiprocessing
import tempfile
import threading
import time

import numpy as np

import marl_replay as mr
from benchmarks import peers
from benchmarks.timing import OURS, Row, against_own
from benchmarks.workload import BATCH, EPISODE, Workload, check, fields
from benchmarks.writing import from_dicts

FORK = multiprocessing.get_context("fork")
SECONDS, TURNS = 1.0, 7


def sharing():
    workload = Workload(3, 1_000_000)
    stores = {"a shared store": workload.store(shared=True), "a private one": workload.store()}
    samplers = {name: mr.IndependentSampler(store) for name, store in stores.items()}
    for name, sampler in samplers.items():
        check(name, *fields(sampler.sample(BATCH)), 3 * BATCH)
    draws = {name: lambda own=own: fields(own.sample(BATCH)) for name, own in samplers.items()}
    yield against_own("Shared: independent draws, 3 agents", draws, 1.5)
    step = workload.step_dicts()
    for store in stores.values():
        store.begin(step[1])
    yield against_own("Shared: `add`, 3 agents", {k: functools.partial(v.add, *step) for k, v in stores.items()}, 1.5)


def repeat(work, start, stop, calls):
    work()
    start.wait()
    while not stop.value:
        for _ in range(10):
            work()
        calls.value += 10


def rates_at_once(*works):
    """Calls a second of each, in processes of their own."""
    start, stop = FORK.Barrier(len(works) + 1), FORK.RawValue("b")
    calls = [FORK.RawValue("q") for _ in works]
    processes = [
        FORK.Process(target=repeat, args=(work, start, stop, own)) for work, own in zip(works, calls, strict=True)
    ]
    for process in processes:
        process.start()
    start.wait(100)
    time.sleep(SECONDS / 2)  # A new process first has to map the pages.
    started, before = time.perf_counter(), [own.value for own in calls]
    time.sleep(SECONDS)
    rates = np.subtract([own.value for own in calls], before) / (time.perf_counter() - started)
    stop.value = True
    for process in processes:
        process.join()
        assert process.exitcode == 0
    return rates


def side_by_side():
    workload = Workload(3, 100_000)
    store, step, data = workload.store(shared=True), workload.step_dicts(), workload.transitions()
    sampler = mr.JointSampler(store)
    store.begin(step[1])
    pairs = {OURS: (functools.partial(store.add, *step), lambda: fields(sampler.sample(BATCH)))}
    for buffer in (peers.CpprbShared(data), peers.TorchRLShared(data)):
        pairs[buffer.name] = (from_dicts(buffer.add, step), buffer.sample)
    for name, (_, sample) in pairs.items():
        check(name, *sample(), 3 * BATCH)
    rates = np.median([[rates_at_once(*pair) for pair in pairs.values()] for _ in range(TURNS)], axis=0)
    for name, (_, sample) in pairs.items():
        assert (np.asarray(sample()[2]) == 0.5).any(), f"The writer's steps have not reached this process in {name}."
    for role, own in zip(("writer", "joint sampler"), rates.T, strict=True):
        times = dict(zip(pairs, (1e6 / own).tolist(), strict=True))
        peer = min(times.keys() - {OURS}, key=times.get)
        yield Row(
            f"Two processes at once: the {role}", times[peer] / times[OURS], f"times as fast as {peer}", 2, None, times
        )


def write_until(store, step, stop, longest):
    """`longest` is the most time from the end of one `add` to the end of the next, since it was last set to 0."""
    last = time.perf_counter()
    while not stop.value:
        store.add(*step)
        now = time.perf_counter()
        if now - last > longest.value:
            longest.value = now - last
        last = now


def longest_wait(store, step, kind, work):
    """Milliseconds of the writer's longest wait, and of the work."""
    stop, longest = FORK.RawValue("b"), FORK.RawValue("d")
    writer = kind(target=write_until, args=(store, step, stop, longest))
    writer.start()
    time.sleep(0.3)
    longest.value, started = 0, time.perf_counter()
    work()
    seconds = time.perf_counter() - started
    stop.value = True
    writer.join()
    return 1000 * longest.value, 1000 * seconds


def waiting():
    workload = Workload(3, 1_000_000_000 // (3 * 96))
    step = workload.step_dicts()
    for where, kind in (("thread", threading.Thread), ("process", FORK.Process)):
        store = workload.empty_store(shared=where == "process")
        for number in range(workload.rows):
            store.add(*step) if number % (EPISODE + 1) else store.begin(step[1])
        sampler = mr.IndependentSampler(store)
        with tempfile.TemporaryDirectory() as folder:
            works = {
                "a save of 1 GB": functools.partial(store.save, folder),
                "a draw of a million steps": functools.partial(sampler.sample, 1_000_000),
            }
            for name, work in works.items():
                turns = [longest_wait(store, step, kind, work) for _ in range(TURNS + 1)][1:]
                wait, whole = sorted(turns, key=lambda turn: turn[0] / turn[1])[TURNS // 2]
                measured = {"wait": wait, "whole": whole}
                yield Row(
                    f"A writing {where}'s longest wait in {name}",
                    100 * wait / whole,
                    "% of it",
                    None,
                    5,
                    measured,
                    "ms",
                )
