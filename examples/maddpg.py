"""MADDPG: each agent acts on its own observation, and its critic sees everyone's observations and actions.

marl-replay train maddpg
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import spaces
from torch import nn

import marl_replay as mr
from marl_replay.examples import common
from marl_replay.examples.common import needs


@dataclass(kw_only=True)
class Args(common.RunArgs):
    name = "maddpg"
    requires = (needs.bounded_actions, needs.acting_together)
    fixed = ("hidden",)

    env: str = "mpe/simple_speaker_listener-v4"
    steps: int = 30_000
    gamma: float = 0.9
    batch_size: int = 256
    steps_per_update: int = 8
    hidden: int = 64
    learning_rate: float = 3e-3
    tau: float = 0.02
    noise: float = 1.0
    """The deviation of the exploration noise, before the sigmoid."""
    warmup: int = 1_000
    """The steps before the first update."""

    def env_defaults(self) -> dict[str, Any]:
        return {"continuous_actions": True} if self.env.startswith("mpe/") else {}


class Actor(nn.Module):
    def __init__(self, seen: spaces.Space, actions: spaces.Space, hidden: int) -> None:
        super().__init__()
        self.low, self.high = common.bounds(actions)
        self.logits = common.mlp(spaces.flatdim(seen), hidden, len(self.low))

    def action(self, logits: torch.Tensor) -> torch.Tensor:
        return self.low + (self.high - self.low) * logits.sigmoid()

    def forward(self, obs: torch.Tensor, noise: float = 0) -> torch.Tensor:
        logits = self.logits(obs)
        return self.action(logits + noise * torch.randn_like(logits) if noise else logits)


class Networks(nn.Module):
    """An actor and a critic for each agent, in the store's order."""

    def __init__(self, store: mr.Store, hidden: int) -> None:
        super().__init__()
        own_spaces = [(store.observation_spaces[agent], store.action_spaces[agent]) for agent in store.agents]
        joint = sum(spaces.flatdim(seen) + spaces.flatdim(actions) for seen, actions in own_spaces)
        self.actors: Any = nn.ModuleList(Actor(seen, actions, hidden) for seen, actions in own_spaces)
        self.critics = nn.ModuleList(common.mlp(joint, hidden, 1) for _ in own_spaces)

    def values(self, *inputs: torch.Tensor) -> torch.Tensor:
        """`[A, B]`."""
        joint = torch.cat(inputs, -1)
        return torch.stack([critic(joint)[:, 0] for critic in self.critics])


def critic_loss(batch: mr.Batch, nets: Networks, target: Networks) -> torch.Tensor:
    with torch.no_grad():
        next_actions = [  # An agent that is gone has zeros, as in the steps that follow.
            actor(batch[agent].vector("next_obs")) * batch[agent].next_alive[:, None]
            for agent, actor in zip(batch.agents, target.actors, strict=True)
        ]
        wanted = batch.reward + batch.discount * target.values(batch.flat("next_obs"), *next_actions)
    return (nets.values(batch.flat("obs"), batch.flat("action")) - wanted)[batch.alive].square().mean()


def actor_loss(batch: mr.Batch, nets: Networks) -> torch.Tensor:
    seen = batch.flat("obs")
    taken = {agent: batch[agent].vector("action") for agent in batch.agents}
    losses = []
    for agent, actor, critic in zip(batch.agents, nets.actors, nets.critics, strict=True):
        logits = actor.logits(batch[agent].vector("obs"))
        actions = {**taken, agent: actor.action(logits)}
        # The penalty keeps the sigmoid from saturating, where its gradient would vanish.
        losses.append(1e-3 * logits.square().mean(-1) - critic(torch.cat([seen, *actions.values()], -1))[:, 0])
    return torch.stack(losses)[batch.alive].mean()


class Agents(common.BaseAgents):
    def __init__(self, args: Args, copies: common.Copies) -> None:
        self.args = args
        self.sampler = mr.JointSampler(copies.store, gamma=args.gamma, seed=args.seed, device="cpu")
        self.nets = Networks(copies.store, args.hidden)
        self.target = copy.deepcopy(self.nets)
        self.for_critics = torch.optim.Adam(self.nets.critics.parameters(), args.learning_rate, fused=True)
        self.for_actors = torch.optim.Adam(self.nets.actors.parameters(), args.learning_rate, fused=True)
        self.weights = self.nets.actors
        self.samplers = [self.sampler]
        self.parts = [self.nets, self.target, self.for_critics, self.for_actors, self.sampler]

    def player(self, copies: common.Copies) -> common.Player:
        sampler = copies.view(self.sampler)

        @torch.no_grad()
        def act(noise: float) -> common.Actions:
            now = sampler.latest(lane=None)
            actors = zip(now.agents, self.nets.actors, strict=True)
            return {agent: actor(now[agent].vector("obs"), noise) for agent, actor in actors}

        return act

    def update(self) -> torch.Tensor:
        batch = self.sampler.sample(self.args.batch_size)
        loss = common.descend(self.for_critics, critic_loss(batch, self.nets, self.target))
        common.descend(self.for_actors, actor_loss(batch, self.nets))
        common.follow(self.target, self.nets, self.args.tau)
        return loss


def main(args: Args) -> None:
    run = common.Run(args)
    copies = run.copies(1, capacity=2 * args.steps + 2)
    agents = run.keep(Agents(args, copies))

    player = agents.player(copies)
    copies.reset([args.seed + copies.store.total_steps])
    for _ in run.train(args.steps):
        step = copies.store.total_steps
        copies.step(player(args.noise))
        if step >= args.warmup and step % args.steps_per_update == 0:
            run.log_losses([agents.update()])
    run.finish()


if __name__ == "__main__":
    main(common.read_args(Args))
