"""Whole joint episodes, as examples/qmix.py reads them, beside buffers of padded episodes.

The sizes are those of SMAC's 3s5z. Episodes have 60 steps on average and at most 150, and most agents die before
the end. A peer holds each field ready as the learner reads it, `[episodes, time, ...]`, and gives what follows a
step as a view that begins one position later.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flashbax
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchrl.data as torchrl
from gymnasium import spaces

import marl_replay as mr
from benchmarks.timing import OURS, against_peers, race

AGENTS, SEEN, STATE, ACTIONS, LIMIT = 8, 128, 216, 14, 150
EPISODES, BATCH, GAMMA = 2000, 32, 0.99


class Padded(NamedTuple):
    """`[episodes, LIMIT + 1, ...]`, with the agent axis after those. Padding is zeros, with masks all true."""

    obs: Any
    prev_action: Any
    first: Any
    state: Any
    action_mask: Any
    action: Any
    reward: Any
    alive: Any
    next_alive: Any
    team_discount: Any
    valid: Any


class Read(NamedTuple):
    """What the learner reads. The first three have one more position than the others."""

    obs: Any
    prev_action: Any
    first: Any
    state: Any
    next_state: Any
    next_action_mask: Any
    action: Any
    reward: Any
    alive: Any
    next_alive: Any
    team_discount: Any
    valid: Any


def play() -> Padded:
    """The first number of a state is its episode's."""
    random = np.random.default_rng(0)
    lengths = np.minimum(25 + random.gamma(2, 17.5, EPISODES).astype(int), LIMIT)[:, None, None]
    dies = random.random((EPISODES, 1, AGENTS)) < 0.6
    dies[np.arange(EPISODES), 0, random.integers(AGENTS, size=EPISODES)] = False
    lives = np.where(dies, (lengths * random.uniform(0.4, 1, dies.shape)).astype(int), lengths)
    t = np.arange(LIMIT + 1)[:, None]
    alive = t < lives
    sees = alive | ((t == lives) & (lives == lengths))  # As in SMAC, the dead see zeros.
    next_alive = alive & ((t + 1 < lives) | (lives == LIMIT))  # The time limit truncates.

    obs = random.random((EPISODES, LIMIT + 1, AGENTS, 1), np.float32) + np.arange(SEEN, dtype=np.float32)
    obs[~sees] = 0
    state = random.random((EPISODES, LIMIT + 1, STATE), np.float32)
    state[..., 0] = np.arange(EPISODES)[:, None]
    state[~sees.any(-1)] = 0
    action = random.integers(ACTIONS, size=alive.shape) * alive
    chosen = action[..., None] == np.arange(ACTIONS)
    return Padded(
        obs=obs,
        prev_action=(np.roll(chosen & alive[..., None], 1, axis=1) & sees[..., None]).astype(np.float32),
        first=alive & (t == 0),
        state=state,
        action_mask=chosen | (random.random(chosen.shape, np.float32) < 0.5) | ~sees[..., None],
        action=action,
        reward=random.random(alive.shape, np.float32) * alive,
        alive=alive,
        next_alive=next_alive,
        team_discount=np.float32(GAMMA) * next_alive.any(-1),
        valid=alive.any(-1),
    )


def store_of(data: Padded) -> mr.Store:
    episode, t = np.nonzero(data.valid)
    alive = data.alive[episode, t]
    next_alive = data.next_alive[episode, t]
    return mr.Store.from_arrays(
        data.obs[episode, t],
        data.action[episode, t],
        data.reward[episode, t],
        terminated=alive & ~next_alive,
        truncated=next_alive & (t == LIMIT - 1)[:, None],
        agents=[f"agent_{i}" for i in range(AGENTS)],
        next_obs=data.obs[episode, t + 1],
        action_mask=data.action_mask[episode, t],
        next_action_mask=data.action_mask[episode, t + 1],
        state=data.state[episode, t],
        next_state=data.state[episode, t + 1],
        action_space=spaces.Discrete(ACTIONS),
    )


def ours(store: mr.Store) -> Callable[[], Read]:
    sampler = mr.JointSampler(store, gamma=GAMMA, prev_action=True, device="cpu", seed=0)

    def sample() -> Read:
        batch = sampler.sample_episodes(BATCH)
        whole = batch.trajectory
        return Read(
            whole.vector("obs"),
            whole.prev_action,
            whole.first,
            batch.flat("state"),
            batch.flat("next_state"),
            batch.next_action_mask,
            batch.action,
            batch.reward,
            batch.alive,
            batch.next_alive,
            batch.team_discount,
            batch.valid,
        )

    return sample


def views(drawn: Padded) -> Read:
    after = (drawn.state[:, 1:], drawn.action_mask[:, 1:])
    return Read(*drawn[:3], drawn.state[:, :-1], *after, *(field[:, :-1] for field in drawn[5:]))


def numpy_arrays(data: Padded) -> Callable[[], Read]:
    """It copies only as many positions as the longest drawn episode has."""
    random = np.random.default_rng(0)
    lengths = data.valid.sum(1)

    def sample() -> Read:
        drawn = random.integers(EPISODES, size=BATCH)
        time = lengths[drawn].max() + 1
        return Read(*map(torch.from_numpy, views(Padded(*(field[drawn, :time] for field in data)))))

    return sample


def torchrl_buffer(data: Padded) -> Callable[[], Read]:
    """An episode is an item, and the storage a tuple of tensors."""
    buffer = torchrl.ReplayBuffer(storage=torchrl.LazyTensorStorage(EPISODES), batch_size=BATCH)
    buffer.extend(tuple(map(torch.from_numpy, data)))
    return lambda: views(Padded(*buffer.sample()))


def flashbax_buffer(data: Padded) -> Callable[[], Read]:
    """An episode is an item. Shapes are fixed under `jit`, and JAX has no views, so the learner would slice."""
    buffer = flashbax.make_item_buffer(EPISODES, 1, BATCH, add_batches=True)
    state = jax.jit(buffer.add, donate_argnums=0)(buffer.init(Padded(*(jnp.asarray(x[0]) for x in data))), data)
    keys = [jax.random.key(0)]

    @jax.jit
    def draw(state, key):
        key, own = jax.random.split(key)
        return key, buffer.sample(state, own).experience

    def sample() -> Read:
        keys[0], drawn = draw(state, keys[0])
        return views(Padded(*map(np.asarray, drawn)))

    return sample


def floor(data: Padded) -> Callable[[], None]:
    """Only copying the drawn episodes' bytes, each in one piece, and writing zeros for their padding."""
    random = np.random.default_rng(0)
    positions = data.valid.sum(1) + 1
    stored = np.concatenate([field.reshape(EPISODES, LIMIT + 1, -1).view(np.uint8) for field in data], -1)
    memory = np.empty(BATCH * stored[0].size, np.uint8)

    def copy() -> None:
        drawn = random.integers(EPISODES, size=BATCH)
        out = np.ndarray((BATCH, positions[drawn].max(), stored.shape[-1]), np.uint8, memory)
        for own, episode in zip(out, drawn.tolist(), strict=True):
            own[: positions[episode]] = stored[episode, : positions[episode]]
            own[positions[episode] :] = 0

    return copy


def check(name: str, read: Read, data: Padded) -> None:
    """The draws are whole episodes of the workload, and are spread."""
    got = Read(*map(np.asarray, read))
    if name == OURS:
        got = Read(*(np.moveaxis(x, 0, 2) if x.shape[:2] == (AGENTS, BATCH) else x for x in got))
    drawn = got.state[:, 0, 0].astype(int)
    wanted = views(Padded(*(field[drawn, : got.obs.shape[1]] for field in data)))
    got = got._replace(state=got.state * got.valid[..., None])  # A view has the final state in its padding.
    wanted = wanted._replace(state=wanted.state * wanted.valid[..., None])
    wrong = [field for field, *pair in zip(Read._fields, got, wanted, strict=True) if not np.array_equal(*pair)]
    if wrong or got.valid.sum() != data.valid[drawn].sum() or len(drawn) != BATCH or len(set(drawn)) < BATCH // 2:
        raise AssertionError(f"{name} returned wrong data: {wrong}")


def episodes():
    data = play()
    contenders = {
        OURS: ours(store_of(data)),
        "padded NumPy": numpy_arrays(data),
        "TorchRL": torchrl_buffer(data),
        "Flashbax": flashbax_buffer(data),
    }
    for name, work in contenders.items():
        for _ in range(100):  # The time axis differs between draws, and so does the memory that they ask for.
            work()
        check(name, work(), data)
    times = race({**contenders, "floor": floor(data)}, seconds=0.1)
    work = "32 episodes of 8 agents, as QMIX reads them"
    yield against_peers(work, {}, 2, times=times, aim=4)
    yield against_peers(f"{work}, of TorchRL, Flashbax", {}, None, ("TorchRL", "Flashbax"), times)
