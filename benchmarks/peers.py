"""The other libraries, each in the fastest set-up that its documentation offers and that returns right data.

A peer holds `[rows, ...]` transitions: one agent's, or `[rows, agents, ...]` for joint draws. `sample` returns
(obs, action, reward, next_obs, terminated). Each keeps `next_obs` whole: their ways of deriving it lose an
episode's final observation, or need a flag that our workload would have to filter by.
"""

import functools

import cpprb
import flashbax
import jax
import jax.numpy as jnp
import numpy as np
import stable_baselines3.common.buffers as sb3
import tianshou.data as tianshou
import torch
import torchrl.data as torchrl
from gymnasium import spaces
from tensordict import TensorDict

from benchmarks.workload import BATCH

NAMES = ("obs", "action", "reward", "next_obs", "terminated")


class Cpprb:
    name = "cpprb"

    def __init__(self, data, prioritised=False):
        form = {key: {"shape": array.shape[1:] or 1, "dtype": array.dtype} for key, array in data.items()}
        self.buffer = (cpprb.PrioritizedReplayBuffer if prioritised else cpprb.ReplayBuffer)(len(data["obs"]), form)
        self.buffer.add(**data)
        self.nbytes = sum(array.nbytes for array in data.values())

    def sample(self):
        batch = self.buffer.sample(BATCH)
        return batch["obs"], batch["action"], batch["reward"], batch["next_obs"], batch["terminated"]

    def sample_and_update(self, errors):
        batch = self.buffer.sample(BATCH, beta=0.4)
        self.buffer.update_priorities(batch["indexes"], errors)
        return [batch[key] for key in NAMES]

    def add(self, obs, action, reward, next_obs, terminated):
        self.buffer.add(obs=obs, action=action, reward=reward, next_obs=next_obs, terminated=terminated)


class CpprbShared(Cpprb):
    def __init__(self, data):
        form = {key: {"shape": array.shape[1:] or 1, "dtype": array.dtype} for key, array in data.items()}
        self.buffer = cpprb.MPReplayBuffer(len(data["obs"]), form)
        self.buffer.add(**data)


class StableBaselines:
    """Agents are its `n_envs`. Its `sample` cannot draw them together, so joint draws index its arrays."""

    name = "SB3"

    def __init__(self, data):
        self.agents = data["obs"].shape[1] if data["obs"].ndim == 3 else 1
        rows, seen = len(data["obs"]), spaces.Box(-np.inf, np.inf, data["obs"].shape[-1:], np.float32)
        self.buffer = buffer = sb3.ReplayBuffer(
            rows * self.agents, seen, spaces.Discrete(5), "cpu", self.agents, handle_timeout_termination=False
        )
        self.arrays = (buffer.observations, buffer.actions, buffer.rewards, buffer.next_observations, buffer.dones)
        for array, key in zip(self.arrays, NAMES, strict=True):
            array[:] = data[key].reshape(array.shape)
        buffer.full, self.infos = True, [{}] * self.agents
        self.nbytes = sum(array.nbytes for array in self.arrays)

    def sample(self):
        if self.agents > 1:
            rows = np.random.randint(len(self.arrays[0]), size=BATCH)
            return [array[rows] for array in self.arrays]
        batch = self.buffer.sample(BATCH)
        return batch.observations, batch.actions, batch.rewards, batch.next_observations, batch.dones

    def add(self, obs, action, reward, next_obs, terminated):
        self.buffer.add(obs, next_obs, action, reward, terminated, self.infos)


class TorchRL:
    """A plain `ReplayBuffer` on a tuple of tensors, which is faster than one on a TensorDict."""

    name = "TorchRL"

    def __init__(self, data, prioritised=False):
        rows = len(data["obs"])
        sampler = torchrl.PrioritizedSampler(rows, alpha=0.6, beta=0.4) if prioritised else None
        self.buffer = torchrl.ReplayBuffer(storage=torchrl.LazyTensorStorage(rows), sampler=sampler, batch_size=BATCH)
        self.buffer.extend(tuple(torch.from_numpy(data[key]) for key in NAMES))
        self.nbytes = sum(array.nbytes for array in data.values())

    def sample(self):
        return self.buffer.sample()

    def sample_and_update(self, errors):
        batch, info = self.buffer.sample(return_info=True)
        self.buffer.update_priority(info["index"], torch.from_numpy(errors))
        return batch

    def add(self, *step):
        self.buffer.add(tuple(map(torch.from_numpy, step)))


class TorchRLShared(TorchRL):
    def __init__(self, data):
        storage = torchrl.LazyTensorStorage(len(data["obs"]))
        self.buffer = torchrl.ReplayBuffer(storage=storage, batch_size=BATCH, shared=True)
        self.buffer.extend(tuple(torch.from_numpy(data[key]) for key in NAMES))
        for tensor in storage._storage:
            tensor.share_memory_()


def torchrl_slices(data, episode, count, length):
    """`SliceSampler`, with its table of episodes cached."""
    sampler = torchrl.SliceSampler(slice_len=length, traj_key="episode", cache_values=True, truncated_key=None)
    storage = torchrl.LazyTensorStorage(len(episode))
    buffer = torchrl.ReplayBuffer(storage=storage, sampler=sampler, batch_size=count * length)
    buffer.extend(TensorDict({**data, "episode": episode}, [len(episode)]))

    def sample():
        batch = buffer.sample()
        return [batch[key] for key in NAMES]

    return sample


class Tianshou:
    """Its flags must be one per row, so the agents' own travel in `info`."""

    name = "Tianshou"

    def __init__(self, data, prioritised=False):
        rows, self.joint = len(data["obs"]), data["obs"].ndim == 3
        done = data["terminated"].reshape(rows, -1)[:, 0].copy()
        self.buffer = tianshou.PrioritizedReplayBuffer(rows, 0.6, 0.4) if prioritised else tianshou.ReplayBuffer(rows)
        steps = {"obs": data["obs"], "act": data["action"], "rew": data["reward"], "obs_next": data["next_obs"]}
        info = {"info": {"terminated": data["terminated"]}} if self.joint else {}
        self.buffer.set_batch(tianshou.Batch(**steps, **info, terminated=done, truncated=done & False, done=done))
        self.buffer._size = rows
        if prioritised:
            self.buffer.init_weight(np.arange(rows))
        self.nbytes = sum(array.nbytes for array in data.values()) + done.nbytes * (2 + self.joint)

    def _fields(self, batch):
        return (
            batch.obs,
            batch.act,
            batch.rew,
            batch.obs_next,
            batch.info.terminated if self.joint else batch.terminated,
        )

    def sample(self):
        return self._fields(self.buffer.sample(BATCH)[0])

    def sample_and_update(self, errors):
        batch, index = self.buffer.sample(BATCH)
        self.buffer.update_weight(index, errors)
        return self._fields(batch)

    def add(self, obs, action, reward, next_obs, terminated):
        step = {"obs": obs, "act": action, "rew": reward, "obs_next": next_obs, "info": {"terminated": terminated}}
        self.buffer.add(tianshou.Batch(**step, terminated=False, truncated=False))


EAGER = (Cpprb, StableBaselines, TorchRL, Tianshou)


class Flashbax:
    """Item buffers, one per entry of `datas`, all sampled in one jitted call. Changed state is donated."""

    name = "Flashbax"

    def __init__(self, datas, prioritised=False):
        rows = len(datas[0]["obs"])
        make = flashbax.make_prioritised_item_buffer if prioritised else flashbax.make_item_buffer
        buffer = make(rows, 1, BATCH, add_batches=True)
        fill = jax.jit(buffer.add, donate_argnums=0)
        self.states = []
        for data in datas:
            items = tuple(data[key] for key in NAMES)
            self.states.append(fill(buffer.init(tuple(jnp.asarray(array[0]) for array in items)), items))
        self.key = jax.random.key(0)
        self.nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves(self.states))

        def draw(states, key):
            key, *keys = jax.random.split(key, len(states) + 1)
            return key, [buffer.sample(state, k) for state, k in zip(states, keys, strict=True)]

        @jax.jit
        def sample(states, key):
            key, batches = draw(states, key)
            return key, [jnp.stack(parts) for parts in zip(*(batch.experience for batch in batches), strict=True)]

        @functools.partial(jax.jit, donate_argnums=0)
        def update(states, indices, errors):
            return [buffer.set_priorities(state, index, errors) for state, index in zip(states, indices, strict=True)]

        self._sample, self._draw, self._update = sample, jax.jit(draw), update
        self._add = jax.jit(
            lambda state, step: buffer.add(state, jax.tree.map(lambda x: x[None], step)), donate_argnums=0
        )

    def sample(self):
        self.key, batch = self._sample(self.states, self.key)
        return jax.block_until_ready(batch)

    def sample_and_update(self, errors):
        self.key, batches = self._draw(self.states, self.key)
        self.states = jax.block_until_ready(self._update(self.states, [batch.indices for batch in batches], errors))
        return [batch.experience for batch in batches]

    def add(self, *step):
        self.states[0] = self._add(self.states[0], step)
        self.states[0].current_index.block_until_ready()


def flashbax_slices(data, count, length):
    """Its trajectory buffer. Sequences run across episode ends, and the caller masks them by the flags."""
    buffer = flashbax.make_trajectory_buffer(1, count, length, 1, length, max_length_time_axis=len(data["obs"]))
    items = tuple(data[key][None] for key in NAMES)
    state = jax.jit(buffer.add, donate_argnums=0)(
        buffer.init(tuple(jnp.asarray(array[0, 0]) for array in items)), items
    )
    keys = [jax.random.key(0)]

    @jax.jit
    def draw(state, key):
        key, own = jax.random.split(key)
        return key, buffer.sample(state, own).experience

    def sample():
        keys[0], batch = draw(state, keys[0])
        return jax.block_until_ready(batch)

    return sample
