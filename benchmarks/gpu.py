"""Batches that go from the host's memory to a CUDA device, after the figures of a store that is there."""

import functools

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import marl_replay as mr
from benchmarks import peers
from benchmarks.device_store import device_store, finished
from benchmarks.timing import OURS, Row, against_own, against_peers, race
from benchmarks.workload import BATCH, Workload, check, fields

_WAYS_TO_SEND = {
    "pageable": lambda array: torch.as_tensor(array).to("cuda", non_blocking=True),
    "pinned": lambda array: torch.as_tensor(array).pin_memory().to("cuda", non_blocking=True),
}


_arrived = functools.partial(finished, device="cuda")


def _sent(buffers, send):
    return [[send(array) for array in buffer.sample()] for buffer in buffers]


def _race_to_device(work: str, sampler, datas: list[dict]) -> Row:
    """Each peer has a buffer for each of `datas`, and counts with the faster of its ways to send a batch."""
    contenders = {OURS: _arrived(lambda: [fields(sampler.sample(BATCH))])}
    for kind in peers.EAGER:
        buffers = [kind(data) for data in datas]
        for way, send in _WAYS_TO_SEND.items():
            contenders[kind.name, way] = _arrived(functools.partial(_sent, buffers, send))
    for name, draw in contenders.items():
        batch = [torch.cat(parts) for parts in zip(*draw(), strict=True)]
        assert all(tensor.is_cuda for tensor in batch)
        check(name, *(tensor.cpu() for tensor in batch), len(sampler.store.agents) * BATCH)
    times = race(contenders)
    fastest = {kind.name: min(times[kind.name, way] for way in _WAYS_TO_SEND) for kind in peers.EAGER}
    return against_peers(work, {}, None, times={OURS: times[OURS], **fastest})


def _pixels():
    frames = np.random.default_rng(0).integers(256, size=(50_000, 84, 84), dtype=np.uint8)
    steps = np.arange(len(frames))
    store = mr.Store.from_arrays(frames, steps % 3, steps % 7, steps % 125 == 124, action_space=spaces.Discrete(3))
    sampler = mr.AgentSampler(store, history=4, seed=0, device="cuda")
    on_host = mr.AgentSampler(store, history=4, seed=0)
    assert np.array_equal(sampler.sample(32).obs.cpu(), on_host.sample(32).obs)
    pinned = torch.ones((2, 32, 4, 84, 84), dtype=torch.uint8).pin_memory()
    contenders = {
        OURS: _arrived(lambda: sampler.sample(32)),
        "a draw on the host": lambda: on_host.sample(32),
        "only the transfer": _arrived(lambda: pinned.to("cuda", non_blocking=True)),
    }
    yield against_own("84x84 frames, history 4, 32 draws", contenders, None)

    layers = [nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.Flatten()]
    q = nn.Sequential(*layers, nn.Linear(32 * 81, 64), nn.ReLU(), nn.Linear(64, 3)).cuda()
    optimizer = torch.optim.Adam(q.parameters(), 1e-4, fused=True)

    def update(batch):
        with torch.no_grad():
            target = batch.reward + batch.discount * q(batch.next_obs / 255).amax(-1)
        optimizer.zero_grad()
        (q(batch.obs / 255).gather(-1, batch.action[:, None])[:, 0] - target).square().mean().backward()
        optimizer.step()

    for size in (32, 512):
        with sampler.prefetch(size) as batches:
            contenders = {
                "prefetch": _arrived(lambda: update(next(batches))),
                "sample": _arrived(lambda: update(sampler.sample(size))),  # noqa: B023
            }
            yield against_own(f"Pixel DQN update of {size} with `prefetch`", contenders, None, seconds=0.1)


def gpu():
    yield from device_store()
    for workload, label, kind in (
        (Workload(1, 1_000_000), "One agent", mr.AgentSampler),
        (Workload(3, 1_000_000), "Independent sample, 3 agents", mr.IndependentSampler),
        (Workload(3, 1_000_000), "Joint sample, 3 agents", mr.JointSampler),
        (Workload(32, 200_000), "Joint sample, 32 agents", mr.JointSampler),
    ):
        agents = [None] if kind is mr.JointSampler else range(workload.agents)
        datas = [workload.transitions(agent) for agent in agents]
        yield _race_to_device(label, kind(workload.store(), device="cuda"), datas)
    yield from _pixels()
