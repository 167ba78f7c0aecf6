"""Data from elsewhere: whole arrays, a mix of two stores, and a batched simulator."""

import functools
import re
import time
from pathlib import Path

import numpy as np

import marl_replay as mr
from benchmarks.timing import Row, against_own
from benchmarks.workload import BATCH, CHOICES, Workload, check, fields

WORKLOAD = Workload(3, 1_000_000)


def store_of(arrays: dict) -> mr.Store:
    return mr.Store.from_arrays(**arrays, agents=WORKLOAD.names, action_space=CHOICES)


def peak_memory(work) -> tuple[object, int]:
    """The result, and the most bytes that the process had meanwhile beyond those before. It needs Linux."""

    def high_water_mark() -> int:
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = high_water_mark()
    return work(), high_water_mark() - before


def arrays():
    whole = WORKLOAD.transitions()
    store_of({name: array[:100] for name, array in whole.items()})  # It compiles.
    store, peak = peak_memory(lambda: store_of(whole))
    check("from_arrays", *fields(mr.JointSampler(store).sample(BATCH)), count=3 * BATCH)
    sizes = {"peak": peak / 1e6, "store": store.nbytes / 1e6}
    yield Row("`from_arrays`: memory", peak / store.nbytes, "times the store's", None, 1.1, sizes, "MB")

    without = {name: array for name, array in whole.items() if name != "next_obs"}
    for work, given in (("`from_arrays`", whole), ("`from_arrays` without `next_obs`", without)):
        copy = functools.partial(lambda given: [array.copy() for array in given.values()], given)
        row = against_own(work, {"marl-replay": functools.partial(store_of, given), "a plain copy": copy}, 5, rounds=11)
        yield in_milliseconds(row)

    def extend():
        mr.Store(store.observation_spaces, store.action_spaces, store.capacity).extend(store)

    yield in_milliseconds(
        against_own("`extend`", {"extend": extend, "from_arrays": lambda: store_of(whole)}, None, rounds=5)
    )


def in_milliseconds(row: Row) -> Row:
    row.measured = {name: value / 1000 for name, value in row.measured.items()}
    row.unit = "ms"
    return row


def mixing():
    stores = [store_of(WORKLOAD.transitions()) for _ in range(2)]
    kinds = {
        "one agent": (functools.partial(mr.AgentSampler, agent="agent_0"), 1, 1.5),
        "independent": (mr.IndependentSampler, 3, 1.5),
        "joint": (mr.JointSampler, 3, 1.5),
        "joint, prioritised": (functools.partial(mr.JointSampler, priority=mr.Priority()), 3, 1.5),
        "joint, with a selector": (functools.partial(mr.JointSampler, selector=mr.Recent(100_000)), 3, None),
    }
    for name, (build, agents, at_most) in kinds.items():
        first, second = map(build, stores)
        mix = mr.Mix([first, second], [0.5, 0.5])
        check("Mix", *fields(mix.sample(BATCH)), count=agents * BATCH)
        parts = functools.partial(lambda *samplers: [own.sample(BATCH // 2) for own in samplers], first, second)
        yield against_own(
            f"A `Mix` of two, {name}", {"mix": functools.partial(mix.sample, BATCH), "its parts": parts}, at_most
        )


def simulator():
    """Two clocks around the same steps, inside and outside the recorder."""
    import vmas

    for scenario, at_most in (("navigation", 5), ("simple_spread", None)):
        bare = vmas.make_env(scenario, 256, max_steps=100, terminated_truncated=True, seed=0)
        inside = []
        outside = []
        bare.step = timed(bare.step, inside)
        env = mr.record(bare, capacity=256 * 1000)
        step = timed(env.step, outside)
        for _ in range(20):  # The second half writes over memory that the first has taken.
            env.reset()
            for _ in range(100):
                step(env.get_random_actions())
        times = {"recorder": np.median(np.subtract(outside, inside)) * 1e6, "step": np.median(inside) * 1e6}
        share = 100 * times["recorder"] / times["step"]
        yield Row(f"Recording 256 copies of VMAS `{scenario}`", share, "% more time", None, at_most, times)


def timed(function, seconds: list[float]):
    def call(*arguments):
        started = time.perf_counter()
        result = function(*arguments)
        seconds.append(time.perf_counter() - started)
        return result

    return call
