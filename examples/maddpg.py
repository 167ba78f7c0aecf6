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
        is_particle_world = self.env.startswith(("mpe/", "simple")) and ":" not in self.env
        return {"continuous_actions": True} if is_particle_world else {}


class Actor(nn.Module):
    """The networks see and give an action as a share, from 0 at its lower bound to 1 at its upper."""

    def __init__(self, seen: spaces.Space, actions: spaces.Space, hidden: int) -> None:
        super().__init__()
        self.low, high = common.bounds(actions)
        self.range = high - self.low
        self.logits = common.mlp(spaces.flatdim(seen), hidden, len(self.low))

    def act(self, obs: torch.Tensor, noise: float) -> torch.Tensor:
        logits = self.logits(obs)
        return self.low + self.range * (logits + noise * torch.randn_like(logits)).sigmoid()

    def taken(self, own: mr.Batch) -> torch.Tensor:
        """Zeros where the agent is not alive."""
        return (own.vector("action") - self.low) / self.range.clamp(min=1e-9) * own.alive[:, None]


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


def critic_loss(batch: mr.Batch, taken: list[torch.Tensor], nets: Networks, target: Networks) -> torch.Tensor:
    with torch.no_grad():
        next_actions = [
            actor.logits(batch[agent].vector("next_obs")).sigmoid() * batch[agent].next_alive[:, None]
            for agent, actor in zip(batch.agents, target.actors, strict=True)
        ]
        wanted = batch.reward + batch.discount * target.values(batch.flat("next_obs"), *next_actions)
    return (nets.values(batch.flat("obs"), *taken) - wanted)[batch.alive].square().mean()


def actor_loss(batch: mr.Batch, taken: list[torch.Tensor], nets: Networks) -> torch.Tensor:
    seen = batch.flat("obs")
    losses = []
    for i, agent in enumerate(batch.agents):
        logits = nets.actors[i].logits(batch[agent].vector("obs"))
        value = nets.critics[i](torch.cat([seen, *taken[:i], logits.sigmoid(), *taken[i + 1 :]], -1))[:, 0]
        # The penalty keeps the sigmoid from saturating, where its gradient would vanish.
        losses.append(1e-3 * logits.square().mean(-1) - value)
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
        sampler = copies.sampler_like(self.sampler)

        @torch.no_grad()
        def act(noise: float) -> common.Actions:
            now = sampler.latest(lane=None)
            actors = zip(now.agents, self.nets.actors, strict=True)
            return {agent: actor.act(now[agent].vector("obs"), noise) for agent, actor in actors}

        return act

    def update(self) -> torch.Tensor:
        rate = self.args.learning_rate
        batch = self.sampler.sample(self.args.batch_size)
        taken = [actor.taken(batch[agent]) for agent, actor in zip(batch.agents, self.nets.actors, strict=True)]
        loss = common.descend(self.for_critics, critic_loss(batch, taken, self.nets, self.target), rate)
        common.descend(self.for_actors, actor_loss(batch, taken, self.nets), rate)
        common.soft_update(self.target, self.nets, self.args.tau)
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
