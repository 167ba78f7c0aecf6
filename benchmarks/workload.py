"""The data that every contender holds, and the check that what it returns is that data."""

import functools
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

import marl_replay as mr

SIZE, EPISODE, BATCH = 18, 25, 256
SEEN, CHOICES = spaces.Box(-np.inf, np.inf, (SIZE,), np.float32), spaces.Discrete(5)


def observation(agent, row, size: int = SIZE) -> np.ndarray:
    """It tells its row and agent. An episode has 26 rows, the last for its final observation."""
    agent, row = np.broadcast_arrays(agent, row)
    obs = np.full((*row.shape, size), 0.5, np.float32)
    obs[..., 0], obs[..., 1] = row, agent
    return obs


@dataclass(frozen=True)
class Workload:
    agents: int
    rows: int

    @functools.cached_property
    def names(self) -> list[str]:
        return [f"agent_{i}" for i in range(self.agents)]

    def transitions(self, agent=None) -> dict[str, np.ndarray]:
        """`rows` steps, `[rows, agents, ...]` or one agent's `[rows, ...]`, as the peers take them."""
        step = np.arange(self.rows)
        row = step + step // EPISODE
        who, row = (np.arange(self.agents), row[:, None].repeat(self.agents, 1)) if agent is None else (agent, row)
        return {
            "obs": observation(who, row),
            "action": row % 5,
            "reward": (row % 7).astype(np.float32),
            "next_obs": observation(who, row + 1),
            "terminated": row % (EPISODE + 1) == EPISODE - 1,
        }

    def empty_store(self, shared: bool = False) -> mr.Store:
        return mr.Store(dict.fromkeys(self.names, SEEN), dict.fromkeys(self.names, CHOICES), self.rows, shared=shared)

    def store(self, rare: bool = False, shared: bool = False) -> mr.Store:
        """A full store. With `rare`, the last agent acts in only one row of a thousand."""
        store = self.empty_store(shared)
        obs, flags = observation(np.arange(self.agents), 0)[None], np.zeros((2, 1, self.agents), bool)
        flags[1] = True
        numbers = np.arange(7).reshape(7, 1, 1).repeat(self.agents, 2)
        rewards = numbers.astype(np.float32)
        present = flags[1].copy() if rare else None
        for row in range(self.rows):
            obs[..., 0], age = row, row % (EPISODE + 1)
            ends = flags[int(age == EPISODE)]
            if rare:
                present[0, -1] = row % 988 < 2  # 38 episodes.
                ends = ends.copy()
                ends[0, -1] = age > 0
            if age == 0:
                store.begin_batch(obs, present=present)
            else:
                store.add_batch(numbers[(row - 1) % 5], obs, rewards[(row - 1) % 7], ends, flags[0], present=present)
        return store

    def step_dicts(self) -> tuple[dict, ...]:
        """What a PettingZoo step takes and returns."""
        obs = {name: observation(i, 0) for i, name in enumerate(self.names)}
        return tuple([dict.fromkeys(self.names, 1), obs] + [dict.fromkeys(self.names, v) for v in (0.5, False, False)])


def check(name: str, obs, action, reward, next_obs, terminated, count: int) -> None:
    """Every drawn step is one of the workload's, whole, and the draws are spread."""
    obs, next_obs = (np.asarray(x).reshape(-1, SIZE) for x in (obs, next_obs))
    action, reward, terminated = (np.asarray(x).reshape(len(obs)) for x in (action, reward, terminated))
    row = obs[:, 0].astype(np.int64)
    right = [
        len(obs) == count,
        (next_obs == observation(obs[:, 1], row + 1)).all(),
        (action == row % 5).all(),
        (reward == row % 7).all(),
        ((terminated != 0) == (row % (EPISODE + 1) == EPISODE - 1)).all(),
        len(set(row)) > 20,
    ]
    if not all(right):
        raise AssertionError(f"{name} returned wrong data: {right}")


def fields(batch: mr.Batch) -> tuple:
    return batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated
