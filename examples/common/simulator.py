"""VMAS, which steps all its copies as one batch of tensors."""

from collections.abc import Mapping
from typing import Any

import torch

import marl_replay as mr
from marl_replay.examples.common.games import Actions, Game, Outcome

PREFIX = "vmas/"


def make_simulator(name: str, copies: int, options: dict[str, Any]) -> Any:
    """A scenario with discrete actions, on torch's default device."""
    import vmas

    options = {"max_steps": 100, **options, "continuous_actions": False, "terminated_truncated": True}
    return vmas.make_env(name.removeprefix(PREFIX), copies, torch.get_default_device(), **options)


class SimulatorGame(Game):
    """It fills all lanes. A copy that has ended waits for the others, since resetting all at once is much faster."""

    def __init__(self, simulator: Any, store: mr.Store, render_mode: str | None) -> None:
        super().__init__(simulator, store, lane=0)
        self._render_mode = render_mode
        self._returns = torch.zeros(len(self.agents), store.lanes, device=simulator.device)
        self._is_running = torch.ones(store.lanes, dtype=torch.bool, device=simulator.device)

    def _reset(self, seed: int | None) -> None:
        """VMAS has one seed for all copies."""
        super()._reset(int(torch.randint(1_000_000, ())) if seed is None else seed)
        self._returns.zero_()
        self._is_running.fill_(True)

    def step(self, actions: Actions) -> None:
        moves = [torch.as_tensor(actions[agent], device=self._returns.device) for agent in self.agents]
        _, rewards, terminated, truncated, _ = self.env.step(moves)
        self._returns += torch.stack(rewards) * self._is_running
        self._is_running &= ~(terminated | truncated)
        self.asked = self.agents if self._is_running.any() else []

    def set_extras(self, extras: Mapping[Any, Mapping[str, Any]]) -> None:
        self.env.set_extras(extras)

    def outcomes(self) -> list[Outcome]:
        return [Outcome(dict(zip(self.agents, returns, strict=True))) for returns in self._returns.T.tolist()]

    def render(self) -> Any:
        return self.env.render(mode=self._render_mode)
