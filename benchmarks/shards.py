"""Steps per second into and out of a sharded store on a local Ray, beside a store in the same process."""

import contextlib
import itertools
import time

import numpy as np
import psutil

import marl_replay as mr
from benchmarks.timing import Row, race
from benchmarks.workload import BATCH, CHOICES, EPISODE, SEEN, Workload, fields
from marl_replay import distributed
from marl_replay.examples.local_ray import local_cluster

WORKLOAD, STEPS = Workload(3, 200_000), 50_000
PREFETCHED, MANY_SHARDS = 2000, 16


class Collector:
    """Writes the same step over and over, so that no environment is timed."""

    def __init__(self, store, step):
        self.store, self.step = store, step

    def write(self, steps):
        for number in range(steps):
            if number % EPISODE == 0:
                self.store.begin(self.step[1])
            self.store.add(*self.step)
        getattr(self.store, "flush", lambda: None)()


def rate(write, steps):
    started = time.perf_counter()
    write()
    return steps / (time.perf_counter() - started) / 1000


def shards():
    with local_cluster(cpus=2):
        import ray

        spaces = dict.fromkeys(WORKLOAD.names, SEEN), dict.fromkeys(WORKLOAD.names, CHOICES)
        local = Collector(mr.Store(*spaces, WORKLOAD.rows), WORKLOAD.step_dicts())
        writes, samplers = (
            {"in process": lambda: local.write(2 * STEPS)},
            {"in process": mr.IndependentSampler(local.store)},
        )
        actor = ray.remote(num_cpus=0)(Collector)
        for name, count in (("1 shard", 1), ("2 shards", 2)):
            store = distributed.ShardedStore(*spaces, WORKLOAD.rows, collectors=2, shards=count)
            collectors = [actor.remote(store.writer(i), WORKLOAD.step_dicts()) for i in range(2)]
            writes[name] = lambda collectors=collectors: ray.get([c.write.remote(STEPS) for c in collectors])
            samplers[name] = distributed.IndependentSampler(store)
        rates = np.median([[rate(write, 2 * STEPS) for write in writes.values()] for _ in range(4)][1:], axis=0)
        taken = dict(zip(writes, rates.tolist(), strict=True))
        yield Row(
            "Ray: steps in, 2 collectors",
            taken["2 shards"] / taken["in process"],
            "of the rate in process",
            at_least=0.2,
            measured=taken,
            unit="thousand a second",
        )
        for size in (BATCH, 16 * BATCH):
            times = race({name: lambda s=s, n=size: fields(s.sample(n)) for name, s in samplers.items()}, seconds=0.1)
            yield rates_out(f"batches of {size}", {name: size / micros * 1000 for name, micros in times.items()})
        rates = np.median([[prefetched_rate(name, s) for name, s in samplers.items()] for _ in range(4)][1:], axis=0)
        yield rates_out(f"prefetched batches of {BATCH}", dict(zip(samplers, rates.tolist(), strict=True)), 0.03)
        yield shard_time(store, writes["2 shards"])
        yield learner_time(spaces, samplers["2 shards"])


def shard_time(store, write):
    processes = [psutil.Process(shard["pid"]) for shard in store.stats()["shards"].values()]
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    for _ in range(3):
        write()
    seconds = sum(sum(process.cpu_times()[:2]) for process in processes) - before
    return Row("Ray: a shard stores a step", seconds / (3 * 2 * STEPS) * 1e6, "µs of its processor time")


def learner_time(spaces, on_two_shards):
    """Processor time, since the shards share the learner's two cores."""
    with distributed.ShardedStore(*spaces, WORKLOAD.rows, collectors=MANY_SHARDS, shards=MANY_SHARDS) as store:
        for number in range(MANY_SHARDS):
            Collector(store.writer(number), WORKLOAD.step_dicts()).write(WORKLOAD.rows // MANY_SHARDS)
        times = {}
        for name, sampler in {
            f"{MANY_SHARDS} shards": distributed.IndependentSampler(store),
            "2 shards": on_two_shards,
        }.items():
            prefetched_rate(name, sampler)
            started = time.process_time()
            prefetched_rate(name, sampler)
            times[name] = (time.process_time() - started) / PREFETCHED * 1e6
    many, two = times.values()
    return Row(
        "Ray: the learner's processor time for a prefetched batch",
        many / two,
        "times that with 2 shards",
        measured=times,
    )


def prefetched_rate(name, sampler):
    """From the start of `prefetch` on, so that nothing is fetched beforehand. In the process, `sample` is faster."""

    def draw():
        with contextlib.ExitStack() as stack:
            is_local = name == "in process"
            batches = (
                map(sampler.sample, itertools.repeat(BATCH))
                if is_local
                else stack.enter_context(sampler.prefetch(BATCH))
            )
            for batch in itertools.islice(batches, PREFETCHED):
                fields(batch)

    return rate(draw, PREFETCHED * BATCH)


def rates_out(what, given, at_least=None):
    ratio = given["2 shards"] / given["in process"]
    return Row(
        f"Ray: steps out per agent, {what}",
        ratio,
        "of the rate in process",
        at_least,
        measured=given,
        unit="thousand a second",
    )
