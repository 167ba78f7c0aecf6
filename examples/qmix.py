"""QMIX, or VDN, with TD(λ) targets on whole joint episodes.

marl-replay train qmix --vdn --no-recurrent --steps 600000  # simple_spread
marl-replay train qmix --env two-step --steps 4000 --uniform [--vdn]

docs/results.md has the settings for Level-Based Foraging.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import spaces
from torch import nn

import marl_replay as mr
from marl_replay.envs import TwoStep
from marl_replay.examples import common
from marl_replay.examples.common import needs

Memory = torch.Tensor | None


@dataclass(kw_only=True)
class Args(common.RunArgs):
    name = "qmix"
    requires = (needs.discrete_actions, needs.acting_together, needs.alike_agents)
    fixed = ("vdn", "recurrent", "prioritized", "copies", "capacity", "hidden")

    vdn: bool = False
    """Add the agents' values up instead of mixing them."""
    recurrent: bool = True
    """Give the agents a memory, and show them their previous action."""
    prioritized: bool = False
    """Draw episodes by their error."""
    uniform: bool = False
    """Explore uniformly throughout. Later rewards then say nothing of good play, so `lam` is taken as 0."""
    steps: int = 300_000
    """Environment steps, over all copies."""
    copies: int = 16
    gamma: float = 0.85
    lam: float = 0.3
    reward_scale: float = 1.0
    """The learner multiplies the rewards by this."""
    capacity: int = 100_000
    batch_size: int = 16
    """Episodes per update."""
    updates_per_episode: float = 1.5
    hidden: int = 128
    learning_rate: float = 1.5e-3
    """It falls linearly to zero."""
    tau: float = 0.04
    explore: float = 0.04
    """The part of the run over which epsilon falls from 1 to its final value."""
    final_epsilon: float = 0.03

    def make_env(self, **options: Any) -> Any:
        return TwoStep(**options) if self.env == "two-step" else super().make_env(**options)

    @property
    def label(self) -> str:
        return self.labelled("vdn" if self.vdn else "qmix")


def layer(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU())


class Network(nn.Module):
    """One network for all agents, told which one it is."""

    def __init__(self, args: Args, agents: int, seen: int, actions: int) -> None:
        super().__init__()
        self.embed = layer(seen + actions * args.recurrent + agents, args.hidden)
        self.cell: Any = nn.GRU(args.hidden, args.hidden, batch_first=True) if args.recurrent else None
        self.layers: Any = (
            None if args.recurrent else nn.Sequential(*(layer(args.hidden, args.hidden) for _ in range(2)))
        )
        self.head = nn.Linear(args.hidden, 1 + actions)

    def forward(self, batch: mr.Batch, first: torch.Tensor, memory: Memory = None) -> tuple[torch.Tensor, Memory]:
        """Action values `[A, B, time, actions]`, and the last memory. `latest()` counts as one position.

        `first`, `[A, B, time]`, says where a life begins.
        """
        parts = [batch.vector("obs")] + ([] if self.cell is None else [batch.prev_action])
        inputs = torch.cat(parts, -1)
        inputs = inputs if inputs.ndim == 4 else inputs[:, :, None]
        identity = torch.eye(len(inputs))[:, None, None].expand(*inputs.shape[:3], -1)
        features = self.embed(torch.cat([inputs, identity], -1))
        if self.cell is None:
            features = self.layers(features)
        else:
            outputs, memory = self.unroll(features.flatten(0, 1), first.flatten(0, 1), memory)
            features = features + outputs.view_as(features)
        value, advantages = self.head(features).tensor_split([1], -1)
        return value + advantages - advantages.mean(-1, keepdim=True), memory

    def unroll(self, features: torch.Tensor, first: torch.Tensor, memory: Memory) -> tuple[torch.Tensor, Memory]:
        """The cell's outputs and its last memory. It runs in one piece up to where an agent joins."""
        joins = first[:, 1:].any(0).nonzero()[:, 0] + 1
        outputs = []
        for piece, is_first in zip(features.tensor_split(joins, 1), first.tensor_split(joins, 1), strict=True):
            output, memory = self.cell(piece, None if memory is None else memory * ~is_first[:, :1])
            outputs.append(output)
        return torch.cat(outputs, 1), memory


class Mixer(nn.Module):
    """The team's value: monotonic in each agent's, with weights that depend on the state.

    The paper makes them positive with `abs`. With softplus and softmax the mixer starts out close to a sum.
    """

    def __init__(self, agents: int, state: int, width: int = 32) -> None:
        super().__init__()
        self.first = nn.Linear(state, agents * width)
        self.second = nn.Linear(state, width)
        self.bias = nn.Linear(state, width)
        self.baseline = nn.Sequential(nn.Linear(state, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, values: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        weights = nn.functional.softplus(self.first(state)).unflatten(-1, (len(values), -1))
        hidden = nn.functional.elu((values.movedim(0, -1)[..., None] * weights).sum(-2) + self.bias(state))
        return (hidden * self.second(state).softmax(-1)).sum(-1) + self.baseline(state)[..., 0]


class Team(nn.Module):
    """Without a global state, the mixer sees all agents' observations."""

    def __init__(self, args: Args, store: mr.Store) -> None:
        super().__init__()
        agents = len(store.agents)
        seen = spaces.flatdim(store.observation_spaces[store.agents[0]])
        self.q = Network(args, agents, seen, common.action_count(store.action_spaces[store.agents[0]]))
        self.state_field = "obs" if store.state_space is None else "state"
        state = agents * seen if store.state_space is None else spaces.flatdim(store.state_space)
        self.mixer = None if args.vdn else Mixer(agents, state)

    def mix(self, values: torch.Tensor, batch: mr.Batch, prefix: str = "") -> torch.Tensor:
        return values.sum(0) if self.mixer is None else self.mixer(values, batch.flat(prefix + self.state_field))


class Agents(common.BaseAgents):
    def __init__(self, args: Args, copies: common.Copies) -> None:
        self.args = args
        self.reward_shares = 1 if copies.sums_rewards else len(copies.store.agents)
        self.choices = copies.store.action_spaces[copies.store.agents[0]]
        self.sampler = mr.JointSampler(
            copies.store,
            gamma=args.gamma,
            prev_action=args.recurrent,
            priority=mr.Priority() if args.prioritized else None,
            seed=args.seed,
            device="cpu",
        )
        self.team = Team(args, copies.store)
        self.target = copy.deepcopy(self.team)
        self.optimizer = torch.optim.Adam(self.team.parameters(), args.learning_rate, fused=True)
        self.weights = self.team.q
        self.samplers = [self.sampler]
        self.parts = [self.team, self.target, self.optimizer, self.sampler]

    def player(self, copies: common.Copies) -> common.Player:
        sampler = copies.sampler_like(self.sampler)
        memory = None

        @torch.no_grad()
        def act(epsilon: float) -> common.Actions:
            nonlocal memory
            now = sampler.latest(lane=None)
            values, memory = self.team.q(now, now.t[..., None] == 0, memory)
            return dict(zip(now.agents, common.epsilon_greedy(values[:, :, 0], now.action_mask, epsilon), strict=True))

        return act

    def errors(self, batch: mr.Batch) -> torch.Tensor:
        """The team's, `[B, time]`, with 0 in padding."""
        whole = batch.trajectory  # One position longer, so that it ends in the final observation.
        values = self.team.q(whole, whole.first)[0]
        taken = common.of_action(values[:, :, :-1], batch.action, self.choices)
        with torch.no_grad():
            best = common.legal(values[:, :, 1:], batch.next_action_mask).argmax(-1, keepdim=True)
            after = self.target.q(whole, whole.first)[0][:, :, 1:].gather(-1, best)[..., 0]
            next_value = self.target.mix(after * batch.next_alive, batch, "next_")
        lam = 0 if self.args.uniform else self.args.lam
        # Not the mean over those alive: losing an agent that earns little would then look like a gain.
        reward = batch.reward.sum(0) / self.reward_shares
        wanted = mr.lambda_return(batch, next_value, lam, reward=reward)
        return (self.team.mix(taken * batch.alive, batch) - wanted) * batch.valid

    def update(self, progress: float) -> torch.Tensor:
        args = self.args
        if args.prioritized:
            self.sampler.beta = 0.4 + 0.6 * progress
        try:
            batch = self.sampler.sample_episodes(args.batch_size, prioritized=args.prioritized)
        except mr.NotEnoughData:
            rows = args.capacity // args.copies
            raise SystemExit(f"No whole episode fits the {rows} rows of a copy. Give a larger --capacity.") from None
        batch.reward *= args.reward_scale
        losses = self.errors(batch).square().sum(-1)  # Of each episode.
        if args.prioritized:
            self.sampler.update_priorities(batch.index, (losses / batch.valid.sum(-1)).sqrt())
            losses = losses * batch.weight
        loss = losses.sum() / batch.valid.sum()
        loss = common.descend(self.optimizer, loss, args.learning_rate * (1 - progress), clip=10)
        common.soft_update(self.target, self.team, args.tau)
        return loss


def main(args: Args) -> None:
    run = common.Run(args)
    copies = run.copies(args.copies, args.capacity, state=not args.vdn)
    agents = run.keep(Agents(args, copies))

    player = agents.player(copies)
    copies.reset()
    updates = args.updates_per_episode * len(run.curve)
    for progress in run.train(args.steps):
        copies.step(player(1 if args.uniform else common.falling_epsilon(progress, args.explore, args.final_epsilon)))
        while updates < args.updates_per_episode * len(run.curve):
            updates += 1
            run.log_losses([agents.update(progress)])
    run.finish()


if __name__ == "__main__":
    main(common.read_args(Args))
