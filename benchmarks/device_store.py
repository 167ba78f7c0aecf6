"""A store on a device, beside TorchRL's `LazyTensorStorage` there. Each call waits until the device has finished."""

import functools

import numpy as np
import torch
from tensordict import TensorDict
from torchrl import data as torchrl

import marl_replay as mr
from benchmarks.peers import NAMES
from benchmarks.timing import OURS, Row, against_peers, race
from benchmarks.workload import CHOICES, EPISODE, SEEN, Workload, check, fields, observation

WORKLOAD = Workload(3, 1 << 20)
LANES = 4096
SIZES = (256, 32_768)
HISTORY = 4
N_STEP = 3
GAMMA = 0.5
FLOOR = "a bare `index_select`"


def finished(work, device: str):
    def finishing():
        result = work()
        if device == "cuda":
            torch.cuda.synchronize()
        return result

    return finishing


def _row(work: str, contenders: dict, device: str, aim: float | None) -> Row:
    times = race({name: finished(own, device) for name, own in contenders.items()}, rounds=21, seconds=0.02)
    return against_peers(work, {}, None, among=("TorchRL",), times=times, aim=aim)


def _step(row: int, device: str) -> list[torch.Tensor]:
    """The arguments of `add_batch` that bring every lane to this row. The lanes' episodes differ."""
    rows = (row + 10 * (EPISODE + 1) * np.arange(LANES))[:, None].repeat(WORKLOAD.agents, 1)
    ends = rows % (EPISODE + 1) == EPISODE
    obs = observation(np.arange(WORKLOAD.agents), rows)
    arrays = ((rows - 1) % 5, obs, ((rows - 1) % 7).astype(np.float32), ends, ends & False)
    return [torch.tensor(array, device=device) for array in arrays]


def _store_with_lanes(device: str) -> mr.Store:
    by_agent = (dict.fromkeys(WORKLOAD.names, space) for space in (SEEN, CHOICES))
    store = mr.Store(*by_agent, WORKLOAD.rows, lanes=LANES, device=device)
    for row in range(10 * (EPISODE + 1)):
        step = _step(row, device)
        if row % (EPISODE + 1):
            store.add_batch(*step)
        else:
            store.begin_batch(step[1])
    return store


def _buffer(data, device: str, sampler=None) -> torchrl.ReplayBuffer:
    buffer = torchrl.ReplayBuffer(storage=torchrl.LazyTensorStorage(WORKLOAD.rows, device=device), sampler=sampler)
    buffer.extend(data)
    return buffer


def _slices(data: dict, length: int, device: str):
    """A function from the batch size to the five fields, `[agents, B, length, ...]`."""
    episode = torch.arange(WORKLOAD.rows, device=device) // EPISODE
    sampler = torchrl.SliceSampler(slice_len=length, traj_key="episode", cache_values=True, truncated_key=None)
    buffer = _buffer(TensorDict({**data, "episode": episode}, [WORKLOAD.rows]), device, sampler)

    def draw(size: int) -> list[torch.Tensor]:
        batch = buffer.sample(size * length)
        return [batch[name].unflatten(0, (size, length)).movedim(2, 0) for name in NAMES]

    return draw


def _check_plain(name: str, batch, size: int) -> None:
    check(name, *(tensor.cpu() for tensor in batch), WORKLOAD.agents * size)


def _check_history(name: str, batch, size: int) -> None:
    obs, action, reward, next_obs, terminated = batch
    _check_plain(name, (obs[:, :, -1], action, reward, next_obs[:, :, -1], terminated), size)
    assert obs.shape[2] == HISTORY and torch.equal(obs[:, :, 1:], next_obs[:, :, :-1]), name


def _check_n_step(name: str, batch, size: int) -> None:
    obs, action, reward, next_obs, _ = (tensor.cpu().numpy() for tensor in batch)
    row = obs[..., 0].astype(np.int64)
    steps = np.minimum(N_STEP, EPISODE - row % (EPISODE + 1))
    assert row.shape == (WORKLOAD.agents, size) and (action == row % 5).all(), name
    assert (next_obs == observation(obs[..., 1], row + steps)).all(), name
    assert (reward == sum(GAMMA**i * ((row + i) % 7) * (i < steps) for i in range(N_STEP))).all(), name


def _draws(work: str, sampler: mr.Sampler, of_torchrl, verify, device: str, aim: float, floor=None):
    for size in SIZES:
        contenders = {
            OURS: lambda size=size: fields(sampler.sample(size)),
            "TorchRL": functools.partial(of_torchrl, size),
        }
        if floor:
            contenders[FLOOR] = floor(size)
        for name, draw in contenders.items():
            verify(name, draw(), size)
        yield _row(f"{work}, {size:,} joint draws", contenders, device, aim)


def _adding(store: mr.Store, buffer: torchrl.ReplayBuffer, device: str) -> Row:
    action, next_obs, reward, terminated, truncated = step = _step(2, device)
    obs = _step(1, device)[1]
    store.begin_batch(obs)
    transitions = (obs, action, reward, next_obs, terminated)
    contenders = {OURS: lambda: store.add_batch(*step), "TorchRL": lambda: buffer.extend(transitions)}
    row = _row(f"On the device: `add_batch` of {LANES:,} lanes", contenders, device, None)
    assert torch.equal(mr.JointSampler(store).latest(None).obs.movedim(0, 1), next_obs) and not truncated.any()
    return row


def device_store(device: str = "cuda"):
    data = {name: torch.tensor(array, device=device) for name, array in WORKLOAD.transitions().items()}
    plain = _buffer(tuple(data[name] for name in NAMES), device)
    of_history = _slices(data, HISTORY, device)
    of_n_step = _slices(data, N_STEP, device)
    weights = GAMMA ** torch.arange(N_STEP, device=device)

    def floor(size: int):
        rows = torch.randint(WORKLOAD.rows, (size,), device=device)
        return lambda: [data[name].index_select(0, rows) for name in NAMES]

    def history(size: int):
        obs, action, reward, next_obs, terminated = of_history(size)
        return obs, action[:, :, -1], reward[:, :, -1], next_obs, terminated[:, :, -1]

    def n_step(size: int):
        obs, action, reward, next_obs, terminated = of_n_step(size)
        return obs[:, :, 0], action[:, :, 0], (reward * weights).sum(-1), next_obs[:, :, -1], terminated[:, :, -1]

    one_lane = mr.JointSampler(WORKLOAD.store().to(device))
    yield from _draws("On the device, 1 lane", one_lane, plain.sample, _check_plain, device, 1, floor)
    store = _store_with_lanes(device)
    work = f"On the device, {LANES:,} lanes"
    yield from _draws(work, mr.JointSampler(store), plain.sample, _check_plain, device, 1, floor)
    yield from _draws(
        f"{work}, history {HISTORY}", mr.JointSampler(store, history=HISTORY), history, _check_history, device, 3
    )
    sampler = mr.JointSampler(store, n_step=N_STEP, gamma=GAMMA)
    yield from _draws(f"{work}, {N_STEP}-step returns", sampler, n_step, _check_n_step, device, 3)
    yield _adding(store, plain, device)
