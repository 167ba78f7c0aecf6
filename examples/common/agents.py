"""What a run needs of an example's agents, and the small steps that several algorithms have."""

import abc
from typing import Any

import torch
from torch import nn

import marl_replay as mr
from marl_replay.examples.common.copies import Copies, Player


class BaseAgents(abc.ABC):
    """All agents of a run. A subclass is built as `Agents(args, copies)`, also to watch a run.

    Attributes:
        weights: the networks that acting needs.
        samplers: those that it learns from.
        parts: all that a resumed run needs, each with `state_dict` and `load_state_dict`.
    """

    weights: nn.Module
    samplers: list[Any]
    parts: list[Any]

    @abc.abstractmethod
    def player(self, copies: Copies) -> Player:
        """Acts in these copies, which may be others than those that it learns from."""

    def replay_ratio(self) -> float:
        """The steps that a sampler has drawn for each environment step, as a mean over the samplers."""
        return sum(sampler.stats()["replay_ratio"] for sampler in self.samplers) / len(self.samplers)


def alike_agents(store: mr.Store) -> list[list[Any]]:
    """The agents, divided into those with equal spaces."""
    teams: dict[str, list[Any]] = {}
    for agent in store.agents:
        teams.setdefault(repr((store.observation_spaces[agent], store.action_spaces[agent])), []).append(agent)
    return list(teams.values())


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = [nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(hidden, outputs))


def action_count(space: Any) -> int:
    """The number of a Discrete space's actions."""
    return int(space.n)


def bounds(space: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The lowest and the highest action of a Box, each as a flat vector."""
    return torch.tensor(space.low).flatten().float(), torch.tensor(space.high).flatten().float()


def of_action(values: torch.Tensor, action: torch.Tensor, space: Any) -> torch.Tensor:
    """Of `[..., actions]`, the entries for a batch's actions. Padding, which is 0, gets any entry."""
    position = (action.long() - int(space.start)).clamp(0, int(space.n) - 1)
    return values.gather(-1, position[..., None])[..., 0]


def legal(scores: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """Action values or logits, in which no illegal action can win."""
    return scores if mask is None else scores.masked_fill(~mask, -1e9)


def epsilon_greedy(values: torch.Tensor, mask: torch.Tensor | None, epsilon: float) -> torch.Tensor:
    values = torch.where(torch.rand_like(values[..., :1]) < epsilon, torch.rand_like(values), values)
    return legal(values, mask).argmax(-1)


def falling_epsilon(progress: float, until: float, final: float) -> float:
    """From 1 to `final` during the part `until` of the run."""
    return max(1 - (1 - final) * progress / max(until, 1e-9), final)


def descend(
    optimizer: torch.optim.Optimizer, loss: torch.Tensor, rate: float, clip: float | None = None
) -> torch.Tensor:
    """One step of the optimizer at this learning rate, with the gradient's norm cut to `clip`. It gives the loss."""
    (group,) = optimizer.param_groups
    group["lr"] = rate
    optimizer.zero_grad()
    loss.backward(inputs=group["params"])
    if clip is not None:
        nn.utils.clip_grad_norm_(group["params"], clip, foreach=True)
    optimizer.step()
    return loss.detach()


@torch.no_grad()
def soft_update(target: nn.Module, network: nn.Module, tau: float) -> None:
    """Move a target network this part of the way to the one that learns."""
    for slow, fast in zip(target.parameters(), network.parameters(), strict=True):
        slow.lerp_(fast, tau)
