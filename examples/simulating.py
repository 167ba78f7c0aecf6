"""Playing VMAS, which steps all its copies as one batch of tensors. It offers what `playing.py` does."""

import json
from collections.abc import Callable

import numpy as np
import playing
import torch

import marl_replay as mr

PREFIX = "vmas/"


class Copies(playing.Copies):
    """A scenario with discrete actions, on the same device as its store. VMAS has no global state.

    A copy that has ended waits for the others, since resetting all at once is much faster than one by one.
    """

    def __init__(self, name: str, kwargs: str, copies: int, capacity: int, state=False, extras=None, device=None):
        import vmas

        options = {"max_steps": 100, **json.loads(kwargs), "continuous_actions": False, "terminated_truncated": True}
        simulator = vmas.make_env(name.removeprefix(PREFIX), copies, device or "cpu", **options)
        self._env = mr.record(simulator, capacity, extras=extras, device=device)
        self.store = self._env.store
        self._returns = torch.zeros(copies, device=simulator.device)
        self._is_running = torch.ones_like(self._returns, dtype=torch.bool)
        self.curve = []

    def reset(self, seeds: list[int] | None = None) -> None:
        """VMAS has one seed for all copies."""
        self._env.reset(seed=seeds[0] if seeds else int(torch.randint(1_000_000, ())))
        self._returns.zero_()
        self._is_running.fill_(True)

    def step(self, actions: dict, extras: dict | None = None) -> None:
        if extras:
            self._env.set_extras(extras)
        _, rewards, terminated, truncated, _ = self._env.step([actions[agent] for agent in self.store.agents])
        self._returns += torch.stack(rewards).mean(0) * self._is_running
        self._is_running &= ~(terminated | truncated)
        if not self._is_running.any():
            self.curve += [[self.store.total_steps, value] for value in self._returns.tolist()]
            self.reset()

    def evaluate(self, policy: Callable[[], tuple[dict, dict | None]], seeds: range) -> np.ndarray:
        """The return of one episode of each copy."""
        self.reset(list(seeds))
        self.curve = []
        while not self.curve:
            self.step(*policy())
        return np.array(self.curve)[:, 1]


def trial(name: str, kwargs: str, seeds: range, extras=None, device=None) -> Copies:
    """For `evaluate`."""
    return Copies(name, kwargs, len(seeds), capacity=2 * len(seeds), extras=extras, device=device)


def baselines(name: str, kwargs: str, seeds: range, idle_action: int | None) -> dict[str, np.ndarray]:
    """The returns of random play and, if there is an action for it, of doing nothing."""
    copies = trial(name, kwargs, seeds, device=torch.get_default_device())
    spaces = copies.store.action_spaces

    def at_random() -> tuple[dict, None]:
        return {agent: torch.randint(int(space.n), (len(seeds),)) for agent, space in spaces.items()}, None

    def idle() -> tuple[dict, None]:
        return {agent: torch.full((len(seeds),), idle_action) for agent in spaces}, None

    policies = {"random": at_random} if idle_action is None else {"random": at_random, "idle": idle}
    return {policy_name: copies.evaluate(policy, seeds) for policy_name, policy in policies.items()}
