"""Stores for tests: tiny ones written out by hand, and random ones fed together with the reference's log."""

import numpy as np
from gymnasium import spaces

import marl_replay as mr
from marl_replay.schema import discrete_space
from tests.reference import Log

NUMBER = spaces.Box(-np.inf, np.inf, (), np.float32)


def numbers_store(agents=("a",), capacity=100, seen=NUMBER, **options):
    return mr.Store(dict.fromkeys(agents, seen), dict.fromkeys(agents, spaces.Discrete(3)), capacity, **options)


def live(store, observations, rewards=None, ends=None, lane=0):
    """One episode in which all agents see and get the same. `ends` is "terminated", "truncated" or None."""

    def each(value):
        return dict.fromkeys(store.agents, value)

    store.begin(each(observations[0]), lane=lane)
    for t, observation in enumerate(observations[1:]):
        end = ends if t == len(observations) - 2 else None
        reward = rewards[t] if rewards else 0
        store.add(
            each(t % 3), each(observation), each(reward), each(end == "terminated"), each(end == "truncated"), lane=lane
        )
    return store


def one_life(observations, rewards=None, ends=None, **options):
    return live(numbers_store(**options), observations, rewards, ends)


def goal_space(size=1):
    goal = spaces.Box(0, 9, (size,), np.float64)
    return {"achieved_goal": goal, "desired_goal": goal}


def reached(achieved, goal, extras=None):
    return (achieved == goal).all(-1)


def goal_reward(achieved, goal, extras=None):
    return reached(achieved, goal) - 1.0 + (extras["bonus"] if extras else 0)


SEEN = {
    "vector": spaces.Box(-9, 9, (9,), np.float32),
    "discrete": spaces.Discrete(5, start=-2),
    "image": spaces.Box(0, 255, (23, 23), np.uint8),
    "nested": spaces.Dict(
        z=spaces.Tuple([spaces.MultiBinary(3), spaces.Box(-1, 1, (2,), np.float16)]),
        a=spaces.MultiDiscrete([2, 3], start=[1, -1]),
    ),
}
DONE = {
    "discrete": spaces.Discrete(3),
    "shifted": discrete_space(4, 2, np.int16),
    "box": spaces.Box(-1, 1, (2,), np.float32),
    "wide": spaces.Box(-1, 1, (130,), np.float32),
    "nested": spaces.Dict(move=spaces.MultiDiscrete([2, 3]), say=spaces.Tuple([spaces.MultiBinary(2)])),
}


class RandomPlay:
    """Episodes with deaths, late joins, returns and resets in mid-episode, written to a store and to a log."""

    def __init__(self, seed, kinds, *, masks=None, goals=False, state=False, extras=False, ending=0.2, **options):
        """`kinds` has a (key of SEEN, key of DONE) for each agent. `masks` is "obs", "infos" or None.

        `state` and `extras` may be "large", for a part with a table of its own.
        """
        self.random, self.masks, self.ending = np.random.default_rng(seed), masks, ending
        self.agents = ["a", 7, ("c", 1), "d/é"][: len(kinds)]
        seen, done = {}, {}
        for agent, (sees, does) in zip(self.agents, kinds, strict=True):
            done[agent], parts = DONE[does], goal_space(1 + (sees == "nested")) if goals else {}
            if masks == "obs" and isinstance(done[agent], spaces.Discrete):
                parts["action_mask"] = spaces.MultiBinary(int(done[agent].n))
            seen[agent] = spaces.Dict(observation=SEEN[sees], **parts) if parts else SEEN[sees]
        whole = SEEN["image" if state == "large" else "vector"]
        memory = SEEN["image" if extras == "large" else "nested"]
        self.store = mr.Store(
            seen,
            done,
            state_space=spaces.Dict(map=whole, clock=SEEN["discrete"]) if state else None,
            extras={"bonus": NUMBER, "memory": memory} if extras else None,
            **options,
        )
        self.log = Log(self.store)
        self.others = []

    def value(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self.value(part) for key, part in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(self.value(part) for part in space)
        if isinstance(space, spaces.Box):  # Goals take few values, so that they are often reached.
            most = 3 if space.dtype == np.float64 else 200
            return self.random.integers(0, most, space.shape).astype(space.dtype)
        sizes = getattr(space, "nvec", space.n if isinstance(space, spaces.Discrete) else 2)
        return (self.random.integers(0, sizes, space.shape) + getattr(space, "start", 0)).astype(space.dtype)

    def both(self, method, *args, **options):
        for target in (self.store, self.log, *self.others):
            getattr(target, method)(*args, **options)

    def some(self, agents, chance):
        return [agent for agent in agents if self.random.random() < chance]

    def _seen(self, agents):
        store, infos = self.store, {}
        for agent, space in store.action_spaces.items():
            if self.masks == "infos" and isinstance(space, spaces.Discrete):
                infos[agent] = {"action_mask": self.value(spaces.MultiBinary(int(space.n)))}
        infos = {agent: infos[agent] for agent in self.some(infos, 0.9)}
        state = None if store.state_space is None else self.value(store.state_space)
        return {agent: self.value(store.observation_spaces[agent]) for agent in agents}, infos, state

    def run(self, calls):
        for _ in range(calls):
            lane, luck = int(self.random.integers(self.store.lanes)), self.random.random()
            alive = [agent for agent in self.agents if (lane, agent) in self.log.open]
            if luck < 0.015:
                self.both("clear")
            elif luck < 0.03:
                self.both("end", lane=lane)
            elif luck < 0.08 or not alive:
                observations, infos, state = self._seen(self.some(self.agents, 0.8))
                self.both("begin", observations, infos, state=state, lane=lane)
            else:
                self._step(lane, alive)
        return self

    def _step(self, lane, alive):
        store = self.store
        acting = self.some(alive, 0.6) if store.turn_based else alive
        told = [agent for agent in self.agents if agent in acting or (agent not in alive and self.some([0], 0.3))]
        observations, infos, state = self._seen(told)
        extras = {agent: {name: self.value(space) for name, space in store.extra_spaces.items()} for agent in acting}
        for agent in self.some(acting, 0.5):
            infos[agent] = infos.get(agent, {}) | extras.pop(agent)
        flags = [{agent: bool(self.some([0], self.ending / 2)) for agent in told} for _ in range(2)]
        actions = {agent: self.value(store.action_spaces[agent]) for agent in acting}
        rewards = {agent: self.random.normal() for agent in told}
        extras = extras if store.extra_spaces else None
        self.both("add", actions, observations, rewards, *flags, infos, state=state, extras=extras, lane=lane)
