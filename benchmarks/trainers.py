"""Each adapter beside its trainer's own buffer, both filled and read as the trainer does it."""

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

from benchmarks.timing import OURS, Row, against_own, against_peers
from benchmarks.workload import BATCH, CHOICES, EPISODE, SEEN, SIZE, check, observation
from marl_replay import integrations

RECORDED = 1000
"""The environment steps that are played, and then added over and over."""
NUMBER_BYTES = 4 * SIZE


@dataclass(frozen=True)
class Kind:
    """Of observations. An image has the workload's 18 numbers as its first bytes."""

    name: str
    space: spaces.Box
    capacity: int
    batch_size: int
    most_memory: float

    def seen(self, agent: int, row: int) -> np.ndarray:
        if self.space is SEEN:
            return observation(agent, row)
        image = np.full(self.space.shape, 100, np.uint8)
        image.flat[:NUMBER_BYTES] = observation(agent, row).view(np.uint8)
        return image

    def numbers(self, obs) -> np.ndarray:
        flat = np.asarray(obs).reshape(-1, math.prod(self.space.shape))
        return flat if self.space is SEEN else flat[:, :NUMBER_BYTES].astype(np.uint8).view(np.float32)


NUMBERS = Kind("", SEEN, 1_000_000, BATCH, 0.65)
IMAGES = Kind(", images", spaces.Box(0, 255, (4, 84, 84), np.uint8), 4000, 32, 0.55)


class Rows(ParallelEnv):
    """It plays the workload, whatever the actions."""

    def __init__(self, kind: Kind, first_row: int = 0) -> None:
        self.metadata = {"name": "rows"}
        self.render_mode = None
        self.possible_agents = [f"agent_{i}" for i in range(3)]
        self.kind = kind
        self.row = first_row - 1

    def observation_space(self, agent):
        return self.kind.space

    def action_space(self, agent):
        return CHOICES

    def _observe(self) -> dict:
        return {agent: self.kind.seen(number, self.row) for number, agent in enumerate(self.possible_agents)}

    def reset(self, seed=None, options=None):
        self.row += 1 + -(self.row + 1) % (EPISODE + 1)
        self.agents = self.possible_agents
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        rewards = dict.fromkeys(self.agents, float(self.row % 7))
        self.row += 1
        ends = dict.fromkeys(self.agents, self.row % (EPISODE + 1) == EPISODE)
        return self._observe(), rewards, ends, dict.fromkeys(ends, False), {agent: {} for agent in ends}


@dataclass
class Contender:
    add: object
    """Takes one of the recorded calls."""
    sample: object
    steps_held: object
    nbytes: object


def compare(trainer: str, how: str, kind: Kind, calls: list, ours: Contender, theirs: Contender, fields):
    """`fields` turns a sample into the arguments of `check`. Speed has targets for numbers only."""
    contenders = {OURS: ours, trainer: theirs}
    adders = {}
    for name, contender in contenders.items():
        following = itertools.cycle(calls)
        adders[name] = functools.partial(lambda add, following: add(next(following)), contender.add, following)
        for _ in range(len(calls) * kind.capacity // RECORDED):
            adders[name]()
        obs, action, reward, next_obs, terminated = fields(contender.sample(BATCH))
        obs = kind.numbers(obs)
        next_obs = kind.numbers(next_obs).copy()
        if name == "AgileRL":  # Its own memory has the next episode's first observation there.
            next_obs[np.ravel(terminated) == 1, 0] = obs[np.ravel(terminated) == 1, 0] + 1
        check(name, obs, action, reward, next_obs, terminated, count=len(obs))

    has_targets = kind is NUMBERS
    draws = {name: functools.partial(contender.sample, kind.batch_size) for name, contender in contenders.items()}
    yield against_peers(f"In {trainer}{kind.name}: sample", draws, 2 if has_targets else None)
    yield against_own(f"In {trainer}{kind.name}: {how}", adders, 2 if has_targets else None)
    sizes = {name: contender.nbytes() / contender.steps_held() for name, contender in contenders.items()}
    share = sizes[OURS] / sizes[trainer]
    meaning = f"times that of {trainer}"
    yield Row(f"In {trainer}{kind.name}: memory a step", share, meaning, None, kind.most_memory, sizes, "bytes")


def sb3():
    yield from in_sb3(NUMBERS, 1)
    yield from (row for row in in_sb3(NUMBERS, 8) if "`add`" in row.work)
    yield from in_sb3(IMAGES, 1)


def in_sb3(kind: Kind, copies: int):
    from stable_baselines3.common.buffers import ReplayBuffer

    calls = []
    for step in range(RECORDED // copies):
        rows = np.full(copies, step + step // EPISODE)
        obs, next_obs = (np.stack([kind.seen(0, row) for row in own]) for own in (rows, rows + 1))
        done = rows % (EPISODE + 1) == EPISODE - 1
        infos = [{"TimeLimit.truncated": False} for _ in rows]
        calls.append((obs, next_obs, rows % 5, (rows % 7).astype(np.float32), done, infos))
    ours, theirs = (
        build(kind.capacity, kind.space, CHOICES, "cpu", copies)
        for build in (integrations.sb3.ReplayBuffer, ReplayBuffer)
    )

    def contender(buffer, nbytes):
        return Contender(lambda call: buffer.add(*call), buffer.sample, lambda: buffer.size() * copies, nbytes)

    def fields(drawn):
        return drawn.observations, drawn.actions, drawn.rewards, drawn.next_observations, drawn.dones

    arrays = [value for value in vars(theirs).values() if isinstance(value, np.ndarray)]
    pair = contender(ours, lambda: ours.store.nbytes), contender(theirs, lambda: sum(array.nbytes for array in arrays))
    yield from compare("SB3", "`add`" + f" of {copies} copies" * (copies > 1), kind, calls, *pair, fields)


def torchrl():
    for kind in (NUMBERS, IMAGES):
        yield from in_torchrl(kind)


def in_torchrl(kind: Kind):
    from torchrl.collectors import Collector
    from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
    from torchrl.envs import PettingZooWrapper

    def policy(data):
        return data.set(("agent", "action"), torch.tensor(kind.numbers(data["agent", "observation"])[:, 0]).long() % 5)

    def fields(drawn):
        now, then = drawn["agent"], drawn["next", "agent"]
        return now["observation"], now["action"], then["reward"], then["observation"], then["terminated"]

    env = PettingZooWrapper(Rows(kind), categorical_actions=True)
    for frames in (100, 1000) if kind is NUMBERS else (100,):
        calls = list(Collector(env, policy, frames_per_batch=frames, total_frames=RECORDED, trust_policy=True))
        ours = integrations.torchrl.ReplayBuffer(env, kind.capacity)
        theirs = TensorDictReplayBuffer(storage=LazyTensorStorage(kind.capacity))
        pair = (
            Contender(ours.extend, ours.sample, ours.__len__, lambda ours=ours: ours.store.nbytes),
            Contender(theirs.extend, theirs.sample, theirs.__len__, lambda theirs=theirs: theirs.storage[:].bytes()),
        )
        rows = compare("TorchRL", f"`extend` by {frames:,}", kind, calls, *pair, fields)
        yield from (row for row in rows if frames == 100 or "`extend`" in row.work)


def agilerl():
    from agilerl.vector.pz_async_vec_env import AsyncPettingZooVecEnv
    from mpe2 import simple_spread_v4

    for kind in (NUMBERS, IMAGES):
        yield from in_agilerl(kind)

    builds = {"VectorEnv": integrations.agilerl.VectorEnv, "its own": AsyncPettingZooVecEnv}
    envs = {name: build([simple_spread_v4.parallel_env] * 8) for name, build in builds.items()}

    def episode(env):
        for _ in range(EPISODE):
            env.step(dict.fromkeys(env.possible_agents, np.zeros(8, int)))

    for env in envs.values():
        env.reset(seed=0)
    work = {name: functools.partial(episode, env) for name, env in envs.items()}
    yield against_own("In AgileRL: an episode of `simple_spread`", work, None)
    for env in envs.values():
        env.close()


def in_agilerl(kind: Kind, copies: int = 8):
    from agilerl.components import ReplayBuffer
    from agilerl.components.data import MultiAgentTransition, transition_to_tensordict

    env = integrations.agilerl.VectorEnv([functools.partial(Rows, kind, first_row=1000 * i) for i in range(copies)])
    obs, _ = env.reset()
    calls = []
    for _ in range(RECORDED // copies):
        choices = {agent: kind.numbers(own)[:, 0].astype(int) % 5 for agent, own in obs.items()}
        next_obs, reward, done, *_ = env.step(choices)
        action = {agent: np.eye(5)[own] for agent, own in choices.items()}
        data = MultiAgentTransition(obs=obs, action=action, reward=reward, next_obs=next_obs, done=done)
        data = transition_to_tensordict(data)
        data.batch_size = torch.Size([copies])
        calls.append((data, env.take_endings(), data.copy()))  # Its own memory reshapes what it is given.
        obs = next_obs
    env.close()
    ours = integrations.agilerl.ReplayBuffer(env, kind.capacity)
    theirs = ReplayBuffer(kind.capacity)

    def add(call):
        data, env._endings, _ = call
        ours.add(data)

    def fields(drawn):
        names = ("obs", "action", "reward", "next_obs", "done")
        obs, action, *rest = (torch.cat([drawn[name, agent] for agent in env.possible_agents]) for name in names)
        return obs, action.argmax(1), *rest

    pair = (
        Contender(add, ours.sample, ours.__len__, lambda: ours.store.nbytes),
        Contender(lambda call: theirs.add(call[2]), theirs.sample, theirs.__len__, lambda: theirs.storage.bytes()),
    )
    yield from compare("AgileRL", f"`add` of {copies} copies", kind, calls, *pair, fields)
