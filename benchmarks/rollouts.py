"""PPO's use of a rollout: advantages, then 4 epochs of shuffled minibatches, read as CPU tensors.

3 agents play 128 steps in 64 lanes. Episodes have 25 steps, begin at different times, and end by termination in half
of the lanes and by a time limit in the others. Collecting and the critic are not timed, for anybody.
"""

import gc
import statistics
import time
from collections.abc import Iterator

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.objectives.value import GAE

import marl_replay as mr
from benchmarks.timing import OURS, against_peers
from benchmarks.workload import CHOICES, EPISODE, SEEN, observation

AGENTS, LANES, STEPS, EPOCHS = 3, 64, 128, 4
GAMMA, LAM = 0.99, 0.95
SIZES = (64, 2048)
"""Of a minibatch, in steps of all agents: 128 and 4 minibatches an epoch."""


class Play:
    """One rollout, as arrays `[STEPS, LANES, AGENTS, ...]`. An observation tells its place in them."""

    def __init__(self) -> None:
        random = np.random.default_rng(0)
        shape = (STEPS, LANES, AGENTS)
        step, lane, agent = np.indices(shape)
        place = np.arange(step.size).reshape(shape)
        self.ends = (step + lane) % EPISODE == EPISODE - 1
        self.terminated = self.ends & (lane % 2 == 0)
        self.truncated = self.ends & ~self.terminated
        self.obs = observation(agent, place)
        self.next_obs = observation(agent, np.where(self.ends, -1, place + LANES * AGENTS))
        self.action = random.integers(CHOICES.n, size=shape)
        self.reward, self.log_prob, self.value, final_value = random.standard_normal((4, *shape), np.float32)
        self.next_value = np.where(self.ends | (step == STEPS - 1), final_value, np.roll(self.value, -1, 0))

        self.advantage = np.zeros(shape)
        later = 0
        for t in reversed(range(STEPS)):
            error = self.reward[t] + GAMMA * self.next_value[t] * ~self.terminated[t] - self.value[t]
            later = self.advantage[t] = error + GAMMA * LAM * later * ~self.ends[t]


class Ours:
    def __init__(self, play: Play, joint: bool, size: int) -> None:
        names = [f"agent_{i}" for i in range(AGENTS)]
        self.store = mr.Store(
            dict.fromkeys(names, SEEN),
            dict.fromkeys(names, CHOICES),
            capacity=2 * LANES * STEPS,
            lanes=LANES,
            extras={"log_prob": spaces.Box(-np.inf, np.inf, (), np.float32)},
        )
        self.sampler = (mr.JointSampler if joint else mr.AgentSampler)(self.store, names, gamma=GAMMA, device="cpu")
        self.play = play
        self.size = size if joint else size * AGENTS
        shape = (AGENTS, LANES, STEPS) if joint else (AGENTS * LANES, STEPS)
        self.value, self.next_value = (torch.tensor(x.T.copy()).reshape(shape) for x in (play.value, play.next_value))

    def collect(self) -> None:
        play = self.play
        for t in range(STEPS):
            self.store.begin_batch(play.obs[t], lanes=play.ends[t - 1, :, 0] if t else None)
            step = (play.action[t], play.next_obs[t], play.reward[t], play.terminated[t], play.truncated[t])
            self.store.add_batch(*step, extras={"log_prob": play.log_prob[t]})

    def minibatches(self) -> Iterator[tuple]:
        batch = self.sampler.rollout()
        advantage = mr.gae(batch, self.value, self.next_value, LAM)
        more = {"value": self.value, "advantage": advantage, "target": advantage + self.value}
        for part in batch.minibatches(self.size, epochs=EPOCHS, **more):
            extras = part.extras
            yield part.obs, part.action, extras["value"], extras["log_prob"], extras["advantage"], extras["target"]


class SB3:
    """Each agent of each lane is one of its environments. For joint minibatches, its arrays then get an agent axis."""

    ARRAYS = ("observations", "actions", "values", "log_probs", "advantages", "returns")

    def __init__(self, play: Play, joint: bool, size: int) -> None:
        self.buffer = RolloutBuffer(STEPS, SEEN, CHOICES, "cpu", LAM, GAMMA, n_envs=LANES * AGENTS)
        self.play = play
        self.joint = joint
        self.size = size if joint else size * AGENTS
        self.last_values = torch.tensor(play.next_value[-1])

    def collect(self) -> None:
        play = self.play
        self.buffer.n_envs = LANES * AGENTS
        self.buffer.reset()
        reward = play.reward + GAMMA * play.next_value * play.truncated  # As its PPO bootstraps a time limit.
        for t in range(STEPS):
            step = (play.obs[t].reshape(-1, *SEEN.shape), play.action[t], reward[t].ravel(), play.ends[t - 1].ravel())
            self.buffer.add(*step, torch.from_numpy(play.value[t]), torch.from_numpy(play.log_prob[t].ravel()))

    def minibatches(self) -> Iterator[tuple]:
        buffer = self.buffer
        buffer.compute_returns_and_advantage(self.last_values, self.play.ends[-1].ravel())
        if self.joint:
            buffer.n_envs = LANES
            for name in self.ARRAYS:
                setattr(buffer, name, getattr(buffer, name).reshape(STEPS, LANES, AGENTS, -1))
        for _ in range(EPOCHS):
            yield from buffer.get(self.size)


class TorchRL:
    """It starts from what its collector gives, and its buffer gets only the keys that the learner reads."""

    KEYS = ("observation", "action", "state_value", "log_prob", "advantage", "value_target")

    def __init__(self, play: Play, joint: bool, size: int) -> None:
        def by_lane(array: np.ndarray) -> torch.Tensor:
            array = array.reshape(STEPS, LANES, AGENTS, -1).swapaxes(0, 1)
            return torch.tensor(array.copy() if joint else array.swapaxes(1, 2).reshape(LANES * AGENTS, STEPS, -1))

        now = {"observation": play.obs, "action": play.action, "state_value": play.value, "log_prob": play.log_prob}
        then = {"state_value": play.next_value, "reward": play.reward, "done": play.ends, "terminated": play.terminated}
        fields = {key: by_lane(array) for key, array in now.items()}
        fields["next"] = {key: by_lane(array) for key, array in then.items()}
        self.played = TensorDict(fields, [LANES if joint else LANES * AGENTS, STEPS], names=[None, "time"])
        self.gae = GAE(gamma=GAMMA, lmbda=LAM, value_network=None, vectorized=True)
        self.buffer = ReplayBuffer(
            storage=LazyTensorStorage(self.played.numel()),
            sampler=SamplerWithoutReplacement(),
            batch_size=size if joint else size * AGENTS,
        )

    def collect(self) -> None:
        self.collected = self.played.clone()

    def minibatches(self) -> Iterator[tuple]:
        with torch.no_grad():
            self.gae(self.collected)
        self.buffer.extend(self.collected.select(*self.KEYS).reshape(-1))
        for _ in range(EPOCHS):
            for part in self.buffer:
                yield tuple(part.get(key) for key in self.KEYS)


def check(name: str, contender, play: Play, joint: bool, size: int) -> None:
    """Each epoch has every step once, in a new order, with its own values and the right advantage."""
    contender.collect()
    parts = list(contender.minibatches())
    places = [part[0][..., 0].long().ravel() for part in parts]
    place = torch.cat(places).numpy()
    epochs = place.reshape(EPOCHS, -1)
    wanted = (play.obs, play.action, play.value, play.log_prob, play.advantage, play.advantage + play.value)
    right = [
        all(len(own) == size * AGENTS for own in places),
        not joint or all(len((own // AGENTS).unique()) == size for own in places),
        (np.sort(epochs) == np.arange(play.reward.size)).all(),
        (epochs[0] != epochs[1]).mean() > 0.9,
    ]
    for pieces, array in zip(zip(*parts, strict=True), wanted, strict=True):
        found = torch.cat([piece.ravel() for piece in pieces]).numpy()
        right.append(np.allclose(found, array.reshape(play.reward.size, -1)[place].ravel(), rtol=0, atol=1e-4))
    if not all(right):
        raise AssertionError(f"{name} returned wrong data: {right}")


def race_after_collecting(contenders: dict, rounds: int = 31) -> dict[str, float]:
    """As `race`, but each call has a new rollout."""
    times = {name: [] for name in contenders}
    gc.collect()
    gc.disable()
    try:
        for _ in range(rounds):
            for name, contender in contenders.items():
                contender.collect()
                started = time.perf_counter()
                for _ in contender.minibatches():
                    pass
                times[name].append((time.perf_counter() - started) * 1e6)
    finally:
        gc.enable()
    return {name: statistics.median(values) for name, values in times.items()}


def rollouts():
    play = Play()
    for joint in (True, False):
        for size in SIZES:
            kinds = {OURS: Ours, "SB3": SB3, "TorchRL": TorchRL}
            contenders = {name: kind(play, joint, size) for name, kind in kinds.items()}
            for name, contender in contenders.items():
                check(name, contender, play, joint, size)
            parts = f"joint minibatches of {size:,}" if joint else f"pooled minibatches of {size * AGENTS:,}"
            work = f"`rollout`, `gae`, {EPOCHS} epochs of {parts}"
            yield against_peers(work, {}, 1, times=race_after_collecting(contenders), aim=3)
