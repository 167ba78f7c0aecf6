"""Writing, saving, and the first batch of a new process."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import xxhash
from mpe2 import simple_spread_v4

import marl_replay as mr
from benchmarks import peers
from benchmarks.timing import OURS, Row, against_peers, race
from benchmarks.workload import CHOICES, SEEN, Workload


def from_dicts(add, step):
    """A peer's `add`, behind the glue that turns PettingZoo's dicts into one row of all agents."""
    actions, observations, rewards, terminations, _ = step
    last = np.array(list(observations.values()))

    def work():
        next_obs = np.array(list(observations.values()))
        action, reward = np.array(list(actions.values())), np.array(list(rewards.values()), np.float32)
        add(last, action, reward, next_obs, np.array(list(terminations.values())))

    return work


def add():
    for workload, target in ((Workload(3, 100_000), 3), (Workload(32, 20_000), 1.5)):
        store, step, data = workload.store(), workload.step_dicts(), workload.transitions()
        store.begin(step[1])
        buffers = [kind(data) for kind in (peers.Cpprb, peers.StableBaselines, peers.TorchRL, peers.Tianshou)]
        contenders = {buffer.name: from_dicts(buffer.add, step) for buffer in [*buffers, peers.Flashbax([data])]}
        times = race({OURS: functools.partial(store.add, *step), **contenders})
        yield against_peers(f"Checked `add`, {workload.agents} agents", {}, target, times=times)

    names, flags = Workload(3, 0).names, np.zeros((64, 3), bool)
    store = mr.Store(dict.fromkeys(names, SEEN), dict.fromkeys(names, CHOICES), 1_000_000, lanes=64)
    obs, action, reward = (np.ones((64, 3, 18), np.float32), np.ones((64, 3), np.int64), np.ones((64, 3), np.float32))
    store.begin_batch(obs)
    sb3 = peers.StableBaselines(Workload(192, 1_000_000 // 64).transitions())
    slots = [array.reshape(192, *array.shape[2:]) for array in (obs, action, reward, obs, flags)]
    contenders = {OURS: lambda: store.add_batch(action, obs, reward, flags, flags), "SB3": lambda: sb3.add(*slots)}
    for _ in range(store.capacity // 64):  # Both write over memory that they have already taken.
        contenders[OURS]()
    yield against_peers("`add_batch`, 64 lanes of 3 agents", contenders, 1)


def recording():
    """Two clocks around the same steps, inside and outside the recorder. Episodes without it give the clocks' cost."""
    bare, inside = simple_spread_v4.parallel_env(), []
    step = bare.step

    def timed(actions):
        started = time.perf_counter()
        result = step(actions)
        inside.append(time.perf_counter() - started)
        return result

    bare.step = timed
    recorded, outside = mr.record(bare, capacity=100_000), []
    for episode in range(800):
        env = recorded if episode % 2 else bare
        env.reset(seed=episode)
        while env.agents:
            actions = {agent: env.action_space(agent).sample() for agent in env.agents}
            started = time.perf_counter()
            env.step(actions)
            outside.append(time.perf_counter() - started)
    clocks, both = np.median(np.subtract(outside, inside).reshape(400, 2, -1).mean(2), axis=0) * 1e6
    times = {"recorder": both - clocks, "step": np.median(np.reshape(inside, (800, -1)).mean(1)) * 1e6}
    yield Row(
        "Recording a `simple_spread` step", 100 * times["recorder"] / times["step"], "% more time", None, 3, times
    )


def saving():
    store = Workload(32, 1_000_000_000 // (32 * 96)).store()
    array = np.ones(store.nbytes, np.uint8)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def numpy_save():
            with open(folder / "plain.npy", "wb") as file:
                np.save(file, array)
                file.flush()
                os.fsync(file.fileno())

        checksum = {"checksum": lambda: xxhash.xxh3_64(array.data).digest()}
        saves = {OURS: lambda: store.save(folder / "store"), "NumPy": numpy_save}
        loads = {OURS: lambda: mr.Store.load(folder / "store"), "NumPy": lambda: np.load(folder / "plain.npy")}
        for work, contenders in (("Saving 1 GB", saves), ("Loading 1 GB", loads)):
            times = {name: value / 1000 for name, value in race(contenders | checksum, rounds=7).items()}
            ratio = (times[OURS] - times["checksum"]) / times["NumPy"]
            yield Row(work, ratio, "times NumPy's time, checksum apart", None, 1.5, times, "ms")


FIRST_BATCH = """
import time, numba, numpy, pettingzoo
from gymnasium.spaces import Box, Discrete
started = time.perf_counter()
import marl_replay as mr
store = mr.Store({"a": Box(0, 1, (18,))}, {"a": Discrete(5)}, 1e6)
store.begin({"a": numpy.zeros(18)})
store.add({"a": 0}, {"a": numpy.zeros(18)}, {"a": 0}, {}, {})
mr.AgentSampler(store).sample(256)
print(time.perf_counter() - started)
"""


def first_batch():
    cache = tempfile.mkdtemp()
    environment = {**os.environ, "NUMBA_CACHE_DIR": cache}
    for work, most in (("not cached", 10), ("cached", 1)):
        seconds = float(subprocess.check_output([sys.executable, "-c", FIRST_BATCH], env=environment))
        yield Row(f"First batch of a process, kernels {work}", seconds, "seconds", at_most=most)
    shutil.rmtree(cache)
