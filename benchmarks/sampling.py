"""Sampling, beside the peers and beside itself."""

import functools
import itertools

import numba
import numpy as np
import pettingzoo
import supersuit

import marl_replay as mr
from benchmarks import peers
from benchmarks.timing import OURS, Row, against_own, against_peers, race
from benchmarks.workload import BATCH, EPISODE, Workload, check, fields
from marl_replay.buffers import DelayedBuffer
from marl_replay.kernels import copy, load_u8, prefetch, unsigned

MAIN, MANY = Workload(3, 1_000_000), Workload(32, 200_000)
CLASSIC = ("cpprb", "SB3", "TorchRL")


@functools.cache
def full_store(workload: Workload) -> mr.Store:
    return workload.store()


@numba.njit
def _bare_gather(address, rows, stride, out):
    for i in range(len(rows)):
        for offset in (0, 64, 128, stride + 71):
            prefetch(address + rows[min(i + 32, len(rows) - 1)] * stride + offset)
        target, source = np.int64(out.ctypes.data) + i * (stride + 72), address + rows[i] * stride
        copy(target, source, stride)
        copy(target + stride, source + stride, 72)


def floor(store: mr.Store, draws: int):
    """A compiled copy of as many records, each with the next observation, from rows drawn beforehand."""
    obs, out = store.obs, np.empty(draws * (store.obs.strides[1] + 72), np.uint8)
    rows = itertools.cycle(np.random.randint(obs.shape[0] * obs.shape[1] - 1, size=(2_000_000 // draws, draws)))
    address, stride = obs.ctypes.data, obs.strides[1]
    return lambda: _bare_gather(address, next(rows), stride, out)


@numba.njit
def _read_frames(address, rows, stride):
    """Touch each cache line of five frames a draw, eight draws in step, and write nothing."""
    total = 0
    for first in range(0, len(rows), 8):
        for offset in range(0, 5 * stride, 64):
            for i in range(first, first + 8):
                line = address + rows[unsigned(i)] * stride + offset
                prefetch(line + 1024)
                total += load_u8(line)
    return total


def checked(contenders: dict, count: int) -> dict:
    """A contender returns the five fields, or a list of them with an entry per agent."""
    for name, work in contenders.items():
        batch = work()
        per_agent = isinstance(batch[0], list | tuple)
        check(name, *(map(np.concatenate, zip(*batch, strict=True)) if per_agent else batch), count)
    return contenders


def each(buffers, method="sample", *args):
    calls = [getattr(buffer, method) for buffer in buffers]
    return lambda: [call(*args) for call in calls]


def independent():
    for workload, target in ((MAIN, 5), (MANY, 5), (Workload(1, MAIN.rows), 3)):
        store, agents = full_store(workload), workload.agents
        sampler = mr.IndependentSampler(store) if agents > 1 else mr.AgentSampler(store)
        datas = [workload.transitions(agent) for agent in range(agents)]
        contenders = {OURS: lambda: fields(sampler.sample(BATCH))}  # noqa: B023
        buffers = {kind.name: [kind(data) for data in datas] for kind in peers.EAGER} | {
            "Flashbax": [peers.Flashbax(datas)]
        }
        contenders |= {name: each(own) for name, own in buffers.items()}
        times = race({**checked(contenders, agents * BATCH), "floor": floor(store, agents * BATCH)})
        work = f"Independent sample, {agents} agents" if agents > 1 else "One agent"
        yield against_peers(work, {}, target, times=times)
        if workload is MAIN:
            yield against_peers(f"{work}, of cpprb, SB3, TorchRL", {}, 4, CLASSIC, times)
            measured = {name: times[name] for name in (OURS, "floor")}
            ratio = times[OURS] / times["floor"]
            yield Row(f"{work}, against its floor", ratio, "times the time of the floor", measured=measured, aim=1.7)
            sizes = {name: sum(b.nbytes for b in own) / (agents * workload.rows) for name, own in buffers.items()}
            per_row = store.nbytes / (agents * store.capacity)
            sizes = {OURS: store.nbytes / (agents * len(store)), **sizes}
            yield Row(
                "Memory per agent and step", per_row - 84, "bytes a row beyond the data", None, 16, sizes, "bytes"
            )
        del datas, contenders, buffers


def joint():
    for workload, target, aim in ((MAIN, 3, None), (MANY, 1, 2)):
        sampler, data = mr.JointSampler(full_store(workload)), workload.transitions()
        contenders = {OURS: lambda: fields(sampler.sample(BATCH))}  # noqa: B023
        contenders |= {kind.name: kind(data).sample for kind in peers.EAGER} | {
            "Flashbax": peers.Flashbax([data]).sample
        }
        draws = workload.agents * BATCH
        times = race({**checked(contenders, draws), "floor": floor(sampler.store, draws)})
        yield against_peers(f"Joint sample, {workload.agents} agents", {}, target, times=times, aim=aim)
        if workload is MAIN:
            yield against_peers("Joint sample, 3 agents, of cpprb, SB3, TorchRL", {}, 2.5, CLASSIC, times)
        del data, contenders


def priorities():
    sampler = mr.IndependentSampler(full_store(MAIN), priority=mr.Priority())
    errors, datas = (np.random.rand(3, BATCH).astype(np.float32), [MAIN.transitions(agent) for agent in range(3)])

    def ours():
        batch = sampler.sample(BATCH)
        sampler.update_priorities(batch.index, errors)
        return fields(batch)

    contenders = {OURS: ours, "Flashbax": functools.partial(peers.Flashbax(datas, True).sample_and_update, errors[0])}
    for kind in (peers.Cpprb, peers.TorchRL, peers.Tianshou):
        try:
            contenders[kind.name] = each([kind(data, True) for data in datas], "sample_and_update", errors[0])
        except RuntimeError as error:  # TorchRL's sum tree is compiled against one version of torch.
            print(f"{kind.name} is left out: {error}")
    times = race(checked(contenders, 3 * BATCH))
    yield against_peers("Prioritised sample and update, 3 agents", {}, 5, times=times)
    yield against_peers("Prioritised sample and update, of cpprb", {}, 4, ("cpprb",), times)


def sequences():
    sampler, data = mr.AgentSampler(full_store(MAIN), "agent_0"), MAIN.transitions(0)
    contenders = {
        "TorchRL": peers.torchrl_slices(data, np.arange(MAIN.rows) // EPISODE, 32, 20),
        "Flashbax": peers.flashbax_slices(data, 32, 20),
    }
    batch = sampler.sample_sequences(32, 20)
    check(OURS, *(field[batch.valid] for field in fields(batch)), batch.valid.sum())
    times = race({OURS: lambda: fields(sampler.sample_sequences(32, 20)), **checked(contenders, 640)})
    yield against_peers("32 sequences of 20", {}, 10, times=times)
    yield against_peers("32 sequences of 20, of TorchRL", {}, 10, ("TorchRL",), times)


def options():
    def sample(store, kind=mr.IndependentSampler, *args, **options):
        sampler = kind(store, *args, **options)
        return lambda: fields(sampler.sample(BATCH))

    def growth(work, stores, at_most):
        floors = {f"floor at {name}": floor(store, len(store.agents) * BATCH) for name, store in stores.items()}
        return against_own(work, {name: sample(store) for name, store in stores.items()} | floors, at_most)

    store = full_store(MAIN)
    yield against_own(
        "History 4, 3-step returns", {"both": sample(store, history=4, n_step=3), "plain": sample(store)}, 2.5
    )
    times = race({"tensors": sample(store, device="cpu"), "arrays": sample(store)}, rounds=41)
    yield Row('`device="cpu"`', times["tensors"] - times["arrays"], "µs more than NumPy", at_most=15, measured=times)
    larger = Workload(3, 10 * MAIN.rows).store()
    yield growth("10 times the rows", {"10M rows": larger, "1M rows": store}, 1.5)
    del larger
    sparse = MAIN.store(rare=True)
    samplers = {
        name: sample(sparse, mr.AgentSampler, agent) for name, agent in (("rare", "agent_2"), ("always", "agent_0"))
    }
    yield against_own("An agent alive in 1 row of 1,000", samplers, 3)

    stores, adds = {}, {}
    for workload in (Workload(1000, 10_000), Workload(100, 10_000)):
        name, other = f"{workload.agents} agents", workload.store()
        stores[name], step = workload.store(), workload.step_dicts()
        other.begin(step[1])
        adds[name] = functools.partial(other.add, *step)
    yield growth("1,000 agents: sample", stores, 12)
    yield against_own("1,000 agents: add", adds, 12)

    alone = full_store(Workload(1, MAIN.rows))
    DelayedBuffer.from_store(alone, None, 10).sample(BATCH)
    sizes = {
        "recording": alone.nbytes / 1e6,
        "DelayedBuffer": DelayedBuffer(10, 18, 5, "cpu", len(alone)).store.nbytes / 1e6,
    }
    yield Row(
        "A 10-step delay", sizes["DelayedBuffer"] / sizes["recording"], "times less memory", measured=sizes, unit="MB"
    )


def choosing():
    """Fetching given steps, and a selector in Python. Each `get` has other steps, so they are not in the cache."""
    store = full_store(MAIN)
    for label, kind, agent in (("one agent", mr.AgentSampler, "agent_0"), ("3 agents", mr.IndependentSampler, None)):
        sampler = kind(store, agent)
        drawn = [sampler.sample(BATCH).index.copy() for _ in range(4096)]
        indices = itertools.cycle(drawn)
        selecting = kind(store, agent, selector=_AnyStep())
        contenders = {
            "get": lambda: fields(sampler.get(next(indices))),  # noqa: B023
            "sample": lambda: fields(sampler.sample(BATCH)),  # noqa: B023
        }
        yield against_own(f"`get`, {label}", contenders, 1.3)
        ready = kind(store, agent, selector=_Ready(itertools.cycle(np.reshape(drawn, (-1, BATCH)))))
        times = race(
            {
                "drawing": lambda: fields(selecting.sample(BATCH)),  # noqa: B023
                "ready": lambda: fields(ready.sample(BATCH)),  # noqa: B023
                "uniform": contenders["sample"],
            }
        )
        for name, work, at_most in (
            ("ready", "has its indices ready", 50),
            ("drawing", "draws", 50 if agent else None),
        ):
            more = times[name] - times["uniform"]
            measured = {"selector": times[name], "uniform": times["uniform"]}
            yield Row(f"A selector that {work}, {label}", more, "µs more than uniform", None, at_most, measured)


class _Ready(mr.Selector):
    """Does no work of its own. Its copies share the indices."""

    def __init__(self, indices):
        self.next_indices = lambda: next(indices)

    def select(self, steps, n, rng):
        return self.next_indices()


class _AnyStep(mr.Selector):
    def select(self, steps, n, rng):
        return steps[rng.integers(len(steps), size=n)]


def pistonball(**options) -> mr.Store:
    """Real frames, grey at 84x84: 20 agents for 400 steps of random play."""
    env = pettingzoo.make("parallel", "butterfly/pistonball-v6", continuous=False)
    env = supersuit.resize_v1(supersuit.color_reduction_v0(env, mode="full"), 84, 84)
    env, random = mr.record(env, capacity=400, **options), np.random.default_rng(0)
    while env.store.total_steps < 400:
        env.reset(seed=env.store.total_steps)
        while env.agents and env.store.total_steps < 400:
            env.step({agent: int(random.integers(3)) for agent in env.agents})
    return env.store


def replayed(source: mr.Store, rows: int, **options) -> mr.Store:
    """A one-agent store of `rows` rows, filled with the source's frames over and over."""
    agent = source.agents[0]
    store = mr.Store({0: source.observation_spaces[agent]}, {0: source.action_spaces[agent]}, rows, **options)
    for row, frame in enumerate(itertools.islice(itertools.cycle(source.obs.reshape(-1, 84, 84)), rows)):
        if row % 125:
            store.add({0: 1}, {0: frame}, {0: 0.0}, {}, {})
        else:
            store.begin({0: frame})
    return store


def pixels():
    import psutil

    source, stores, resident = pistonball(), {}, {}
    replayed(source, 10, compress=True)
    for name in ("compressed", "plain"):
        before = psutil.Process().memory_info().rss
        stores[name] = replayed(source, 100_000, compress=name == "compressed")
        # Python may reuse memory that it already had, so the store's own count is a lower bound.
        resident[name] = max(psutil.Process().memory_info().rss - before, stores[name].nbytes) / 1e6
    samplers = {name: mr.AgentSampler(store, history=4, seed=0) for name, store in stores.items()}
    packed, batch = (sampler.sample(32) for sampler in samplers.values())
    assert (packed.obs == batch.obs).all() and (packed.next_obs == batch.next_obs).all()
    work = {name: functools.partial(sampler.sample, 32) for name, sampler in samplers.items()}
    output, frames = np.stack([batch.obs, batch.next_obs]), stores["plain"].obs[0]
    draws, address = itertools.cycle(np.random.randint(len(frames) - 5, size=(4096, 32))), frames.ctypes.data
    contenders = {
        OURS: work["plain"],
        "only reading the frames": lambda: _read_frames(address, next(draws), frames.strides[0]),
        "only writing the output": lambda: np.empty_like(output).fill(1),
    }
    times = race(contenders)
    ratio = times[OURS] / (times["only reading the frames"] + times["only writing the output"])
    meaning = "times the time of reading the frames plus writing the output"
    yield Row("84x84 frames, history 4, 32 draws", ratio, meaning, at_most=1.3, measured=times, aim=1.1)
    yield Row(
        "`compress=True`: memory", resident["plain"] / resident["compressed"], "times less", 10, None, resident, "MB"
    )
    yield against_own("`compress=True`: 32 draws, history 4", work, 10)
    yield prefetching(samplers["plain"], "uncompressed")
    yield prefetching(samplers["compressed"], "compressed")


def prefetching(sampler: mr.AgentSampler, label: str) -> Row:
    """An update of the small convolutional DQN of examples/idqn.py, with a second core for the sampler."""
    import psutil
    import torch
    from torch import nn

    layers = [nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.Flatten()]
    q = nn.Sequential(*layers, nn.Linear(32 * 81, 64), nn.ReLU(), nn.Linear(64, 3))
    optimizer = torch.optim.Adam(q.parameters(), 1e-4, fused=True)

    def update(batch):
        batch = batch.to("cpu")
        with torch.no_grad():
            target = batch.reward + batch.discount * q(batch.next_obs / 255).amax(-1)
        optimizer.zero_grad()
        (q(batch.obs / 255).gather(-1, batch.action[:, None])[:, 0] - target).square().mean().backward()
        optimizer.step()

    process = psutil.Process()
    pinned = process.cpu_affinity() if hasattr(process, "cpu_affinity") else None
    if pinned:
        process.cpu_affinity([])  # The thread inherits it.
    with sampler.prefetch(32) as batches:
        contenders = {"prefetch": lambda: update(next(batches)), "sample": lambda: update(sampler.sample(32))}
        row = against_own(f"Pixel DQN update with `prefetch`, {label}", contenders, None, seconds=0.1)
    if pinned:
        process.cpu_affinity(pinned)
    return row
