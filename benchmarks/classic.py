"""The classic buffers, beside the plain NumPy rings that they replace. A ring checks nothing. All of them are full."""

import functools

import numpy as np
import torch

from benchmarks.timing import OURS, against_own
from benchmarks.workload import BATCH, SIZE
from marl_replay import buffers

ROWS = 200_000
ACTION = 6
RING = "a plain ring"
random = np.random.default_rng(0)


def numbers(*shape, dtype=np.float32):
    return random.random(shape, dtype)


class SingleAgentRing:
    def __init__(self):
        self.observations = np.zeros((ROWS, SIZE), np.float32)
        self.actions = np.zeros((ROWS, ACTION), np.float32)
        self.rewards = np.zeros(ROWS, np.float32)
        self.terminals = np.zeros(ROWS, bool)
        self.info = np.empty(ROWS, object)
        self.i = -1

    def enqueue(self, observation, terminal, action, reward, info=None):
        self.i = i = (self.i + 1) % ROWS
        self.observations[i] = observation
        self.terminals[i] = terminal
        self.actions[i] = action
        self.rewards[i] = reward
        self.info[i] = info

    def minibatch(self, size):
        rows = (self.i + 1 + random.integers(ROWS - 1, size=size)) % ROWS
        after = self.observations[(rows + 1) % ROWS]
        return (
            self.observations[rows],
            self.actions[rows],
            self.rewards[rows],
            self.terminals[rows],
            after,
            self.info[rows],
        )


class MultiAgentRing:
    def __init__(self, rows, shape, history, agents):
        self.frames = np.zeros((rows, agents, *shape), np.uint8)
        self.actions = np.zeros((rows, agents), np.int32)
        self.rewards = np.zeros((rows, agents), np.float32)
        self.terminals = np.zeros((rows, agents), bool)
        self.lags = np.arange(1 - history, 1)
        self.agents = np.arange(agents)[:, None]
        self.i = -1

    def append_obs(self, obs):
        self.i = (self.i + 1) % len(self.frames)
        self.frames[self.i] = obs
        return self.i

    def append_effect(self, effect):
        i, _, actions, rewards, terminals = effect
        self.actions[i] = actions
        self.rewards[i] = rewards
        self.terminals[i] = terminals

    def sample(self, size):
        """It lets a history reach into the episode before."""
        total = len(self.frames)
        rows = (self.i + len(self.lags) + random.integers(total - len(self.lags), size=size)) % total
        history = rows[:, None, None] + self.lags
        states, after = (self.frames[(history + step) % total, self.agents] for step in (0, 1))
        return states, self.actions[rows], self.rewards[rows], after, self.terminals[rows]


class NStepRing:
    def __init__(self, rows, processes):
        self.obs = np.zeros((rows, processes, SIZE), np.float32)
        self.actions = np.zeros((rows, processes, ACTION), np.float32)
        self.rewards = np.zeros((rows, processes), np.float32)
        self.masks = np.zeros((rows, processes), np.float32)
        self.step = 0

    def insert(self, observation, action, reward, mask):
        self.actions[self.step] = action.numpy()
        self.rewards[self.step] = reward.numpy()
        self.masks[self.step] = mask.numpy()
        self.step = (self.step + 1) % len(self.obs)
        self.obs[self.step] = observation.numpy()

    def get_batch(self, size, steps):
        total = len(self.obs)
        rows = (self.step + 1 + random.integers(total - steps, size=size) + np.arange(steps + 1)[:, None]) % total
        parts = {
            "obs": self.obs[rows],
            "action": self.actions[rows[:-1]],
            "reward": self.rewards[rows[:-1]],
            "mask": self.masks[rows[:-1]],
        }
        return {
            f"{name}_batch": torch.from_numpy(part.reshape(len(part), -1, *part.shape[3:]))
            for name, part in parts.items()
        }


class DelayedRing:
    def __init__(self, augmented):
        self.arrays = [np.zeros((ROWS, size), np.float32) for size in (augmented, ACTION, 1, augmented, 1, SIZE, SIZE)]
        self.position = 0

    def push(self, augmented_state, state, action, reward, next_augmented_state, next_state, done):
        before, actions, rewards, after, dones, states, next_states = self.arrays
        self.position = i = (self.position + 1) % ROWS
        before[i] = augmented_state
        states[i] = state
        actions[i] = action
        rewards[i] = reward
        after[i] = next_augmented_state
        next_states[i] = next_state
        dones[i] = done

    def sample(self, size):
        rows = random.integers(ROWS, size=size)
        return tuple([torch.from_numpy(array[rows]) for array in self.arrays])


class HindsightRing:
    def __init__(self, episodes, example, sampler):
        names = ("observation", "achieved_goal", "goal", "actions")
        self.arrays = {name: np.zeros((episodes, *part.shape[1:])) for name, part in zip(names, example, strict=True)}
        self.sampler = sampler
        self.episodes = episodes
        self.counter = 0

    def store_transitions(self, transition):
        count = len(transition[0])
        if self.counter < self.episodes:
            slots = np.arange(self.counter, self.counter + count)
            self.counter += count
        else:
            slots = random.choice(self.episodes, count, replace=False)
        for array, part in zip(self.arrays.values(), transition, strict=True):
            array[slots] = part

    def sample_buffer(self, size):
        episodes = {name: array[: self.counter] for name, array in self.arrays.items()}
        for name in ("observation", "achieved_goal"):
            episodes[f"{name}_next"] = episodes[name][:, 1:]
        return self.sampler(episodes, size)


def _compare(ours, ring, add, sample, adds: int, is_exact: bool = True):
    """`add(buffer)` always adds the same, so both must return the same, unless they draw goals."""
    for buffer in (ours, ring):
        for _ in range(adds):
            add(buffer)
    batches = [sample(buffer) for buffer in (ours, ring)]
    if isinstance(batches[0], dict):
        batches = [[batch[name] for name in batches[0]] for batch in batches]
    for own, plain in zip(*batches, strict=True):
        assert (own.shape, own.dtype) == (plain.shape, plain.dtype)
        assert (own == plain).all() or not is_exact
    for call, work, at_most, aim in (("add", add, 5, 1.5), ("sample", sample, 1.1, 0.5)):
        contenders = {OURS: functools.partial(work, ours), RING: functools.partial(work, ring)}
        yield against_own(f"`{type(ours).__name__}`: {call}", contenders, at_most, aim)


def classic():
    obs = numbers(SIZE)
    action = numbers(ACTION)
    yield from _compare(
        buffers.SingleAgentBuffer(ROWS, SIZE, ACTION),
        SingleAgentRing(),
        lambda buffer: buffer.enqueue(obs, False, action, 0.5),
        lambda buffer: buffer.minibatch(BATCH),
        ROWS + 1,
    )

    sizes = (10_000, (84, 84), 4, 5)
    frames = random.integers(256, size=(5, 84, 84), dtype=np.uint8)
    effect = (frames, np.arange(5), numbers(5), np.zeros(5, bool))
    yield from _compare(
        buffers.MultiAgentBuffer(*sizes),
        MultiAgentRing(*sizes),
        lambda buffer: buffer.append_effect((buffer.append_obs(frames), *effect)),
        lambda buffer: buffer.sample(32),
        sizes[0] + 10,
    )

    step = [torch.from_numpy(numbers(16, *shape)) for shape in ((SIZE,), (ACTION,), (), ())]
    yield from _compare(
        buffers.NStepBuffer(50_000, 0, 16, SIZE, ACTION),
        NStepRing(50_000, 16),
        lambda buffer: buffer.insert(*step),
        lambda buffer: buffer.get_batch(32, 5),
        50_001,
    )

    augmented = numbers(SIZE + 10 * ACTION)
    yield from _compare(
        buffers.DelayedBuffer(10, SIZE, ACTION, "cpu", ROWS),
        DelayedRing(len(augmented)),
        lambda buffer: buffer.push(augmented, obs, action, 0.5, augmented, obs, False),
        lambda buffer: buffer.sample(BATCH),
        ROWS + 1,
    )

    episodes = [numbers(2, *shape, dtype=np.float64) for shape in ((51, 25), (51, 3), (50, 3), (50, 4))]
    sampler = buffers.hindsight_sampler(
        lambda achieved, goal, _: -1.0 * (np.linalg.norm(achieved - goal, axis=-1) > 0.05)
    )
    yield from _compare(
        buffers.HindsightBuffer(ROWS, 25, 4, 3, 50, sampler, per=False),
        HindsightRing(ROWS // 50, episodes, sampler),
        lambda buffer: buffer.store_transitions(episodes),
        lambda buffer: buffer.sample_buffer(BATCH),
        ROWS // 50,
        is_exact=False,
    )
