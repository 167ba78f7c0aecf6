"""What the other processes do. Each counts its finished calls in `done[number]`."""

import contextlib
import itertools
import multiprocessing
import pickle
import time
import warnings

import numpy as np
from gymnasium import spaces

import marl_replay as mr
from marl_replay.store import amend
from tests.concurrency import story


class Workers(contextlib.AbstractContextManager):
    """Processes that are killed at the end of the block, and must not have ended before."""

    def __init__(self, method):
        self._context = multiprocessing.get_context(method)
        self.done, self._processes = self._context.RawArray("q", 8), {}

    def start(self, number, work, *arguments):
        process = self._context.Process(target=_count, args=(work, arguments, self.done, number), daemon=True)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            process.start()
        self._processes[number] = process
        return process

    def wait_for_progress(self, *numbers, calls=1):
        before, deadline = list(self.done), time.monotonic() + 200
        while any(self.done[number] < before[number] + calls for number in numbers or self._processes):
            assert time.monotonic() < deadline and all(own.is_alive() for own in self._processes.values())
            time.sleep(0.001)

    def kill(self, number):
        process = self._processes.pop(number)
        process.kill()
        process.join()
        assert process.exitcode == -9, "It had failed."

    def __exit__(self, *_):
        with contextlib.ExitStack() as stack:
            for number in list(self._processes):
                stack.callback(self.kill, number)


def _count(work, arguments, done, number):
    for _ in work(*arguments):
        done[number] += 1


def read(store):
    for way in itertools.cycle(story.draws(store)):
        yield story.draw_every_way([way])


def save(store, path):
    while True:
        store.save(path)
        for copy in (mr.Store.load(path), pickle.loads(pickle.dumps(store))):
            with contextlib.suppress(mr.NotEnoughData):
                story.check_store(copy)
        yield


def write_back(store):
    sampler = mr.IndependentSampler(store)
    while True:
        with contextlib.suppress(mr.NotEnoughData):
            batch = sampler.sample(32)
            sampler.write_back(batch, extras={"note": -batch.extras["note"]})
            yield


def clear(store):
    while True:
        store.clear()
        yield time.sleep(0.002)


def counting_store(capacity, lanes, width, **options):
    seen = spaces.Box(-np.inf, np.inf, (width,), np.float32)
    actions = dict.fromkeys("ab", spaces.Discrete(3))
    return mr.Store(dict.fromkeys("ab", seen), actions, capacity, lanes=lanes, **options)


def count_in_all_lanes(store):
    """As fast as a store can be written. Step `n` goes from the observation `n` to `n + 1`, with the reward `n`."""
    shape = (store.lanes, 2)
    number = store.total_steps // store.lanes
    seen = np.full(shape + store.observation_spaces["a"].shape, number, np.float32)
    action, reward, no = np.zeros(shape, np.int64), np.zeros(shape, np.float32), np.zeros(shape, bool)
    store.begin_batch(seen)
    while True:
        reward[:] = seen[0, 0, 0]
        seen += 1
        yield store.add_batch(action, seen, reward, no, no)


def check_counting(batch):
    assert (story.same(batch.obs) == batch.reward).all() and (story.same(batch.next_obs) == batch.reward + 1).all()


def take_turns(store):
    """As a turn-based recorder does, it amends each newest observation. That changes its sign."""
    shape = store.observation_spaces["a"].shape
    store.begin(dict.fromkeys("ab", np.ones(shape, np.float32)))
    for number in itertools.count(1):
        for agent in "ab":
            seen = np.full(shape, number + 1, np.float32)
            store.add({agent: 0}, {agent: -seen}, {agent: number}, {}, {})
            yield amend(store, agent, seen, None, None, 0)
