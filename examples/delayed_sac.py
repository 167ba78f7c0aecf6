"""SAC for one agent that sees the world some steps late. The actor gets what it could know; the critic, true states.

marl-replay train delayed_sac [--no-augmented]
marl-replay train delayed_sac --delay 0          # ordinary SAC
"""

import copy
from dataclasses import dataclass

import torch
from gymnasium import spaces
from torch import nn

import marl_replay as mr
from marl_replay.examples import common
from marl_replay.examples.common import needs

PENDULUM = "Pendulum-v1"


@dataclass(kw_only=True)
class Args(common.RunArgs):
    name = "delayed_sac"
    requires = (needs.bounded_actions, needs.one_agent)
    fixed = ("delay", "augmented", "hidden")

    env: str = PENDULUM
    eval_episodes: int = 50
    idle_action: int | None = None
    delay: int = 5
    augmented: bool = True
    """The actor sees its actions since the late observation too, and not that observation alone."""
    steps: int = 12_000
    gamma: float = 0.98
    batch_size: int = 128
    hidden: int = 64
    learning_rate: float = 2e-3
    tau: float = 0.02
    temperature: float = 0.1
    warmup: int = 1_000
    """The steps of random play before the first update."""

    @property
    def lookback(self) -> int:
        return self.delay

    @property
    def label(self) -> str:
        return self.labelled("sac-augmented" if self.augmented else "sac-late", usual=PENDULUM)


class Actor(nn.Module):
    def __init__(self, args: Args, seen: int, actions: spaces.Space) -> None:
        super().__init__()
        low, high = common.bounds(actions)
        self.middle = (high + low) / 2
        self.reach = (high - low) / 2
        self.size = seen + len(low) * args.delay * args.augmented  # An augmented observation begins with the late one.
        self.net = common.mlp(self.size, args.hidden, 2 * len(low))

    def forward(self, augmented_obs: torch.Tensor, greedy: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        """An action and its log-probability, up to a constant."""
        mean, log_spread = self.net(augmented_obs[..., : self.size]).chunk(2, -1)
        log_spread = log_spread.clamp(-5, 2)
        noise = torch.randn_like(mean) * (not greedy)
        squashed = (mean + log_spread.exp() * noise).tanh()
        log_probability = -noise.square() / 2 - log_spread - (1 - squashed.square() + 1e-6).log()
        return self.middle + self.reach * squashed, log_probability.sum(-1)


class Critics(nn.Module):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.twins = nn.ModuleList(common.mlp(inputs, hidden, 1) for _ in range(2))

    def forward(self, obs: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        inputs = torch.cat([obs, action], -1)
        return torch.stack([critic(inputs)[:, 0] for critic in self.twins])


class Agents(common.BaseAgents):
    def __init__(self, args: Args, copies: common.Copies) -> None:
        self.args = args
        store = copies.store
        (self.agent,) = store.agents
        seen = spaces.flatdim(store.observation_spaces[self.agent])
        self.actions = store.action_spaces[self.agent]
        self.sampler = mr.AgentSampler(store, delay=args.delay, gamma=args.gamma, seed=args.seed, device="cpu")
        self.actor = Actor(args, seen, self.actions)
        self.critics = Critics(seen + spaces.flatdim(self.actions), args.hidden)
        self.target = copy.deepcopy(self.critics)
        self.for_actor = torch.optim.Adam(self.actor.parameters(), args.learning_rate, fused=True)
        self.for_critics = torch.optim.Adam(self.critics.parameters(), args.learning_rate, fused=True)
        self.weights = self.actor
        self.samplers = [self.sampler]
        self.parts = [self.actor, self.critics, self.target, self.for_actor, self.for_critics, self.sampler]

    def player(self, copies: common.Copies) -> common.Player:
        sampler = copies.sampler_like(self.sampler)

        @torch.no_grad()
        def act(explore: float) -> common.Actions:
            return {self.agent: self.actor(sampler.latest(lane=None).augmented_obs, greedy=not explore)[0]}

        return act

    def update(self) -> torch.Tensor:
        rate = self.args.learning_rate
        temperature = self.args.temperature
        batch = self.sampler.sample(self.args.batch_size)
        obs = batch.vector("obs")
        with torch.no_grad():
            next_action, log_probability = self.actor(batch.next_augmented_obs)
            future = self.target(batch.vector("next_obs"), next_action).amin(0) - temperature * log_probability
        errors = self.critics(obs, batch.vector("action")) - (batch.reward + batch.discount * future)
        loss = common.descend(self.for_critics, errors.square().mean(), rate)
        action, log_probability = self.actor(batch.augmented_obs)
        gain = self.critics(obs, action).amin(0) - temperature * log_probability
        common.descend(self.for_actor, -gain.mean(), rate)
        common.soft_update(self.target, self.critics, self.args.tau)
        return loss


def main(args: Args) -> None:
    run = common.Run(args)
    copies = run.copies(1, capacity=2 * args.steps + args.delay + 2)
    agents = run.keep(Agents(args, copies))

    player = agents.player(copies)
    seed = args.seed + copies.store.total_steps
    copies.reset([seed])
    agents.actions.seed(seed)
    for _ in run.train(args.steps):
        if copies.store.total_steps < args.warmup:
            copies.step({agents.agent: [agents.actions.sample()]})
        else:
            copies.step(player(1))
            run.log_losses([agents.update()])
    run.finish()


if __name__ == "__main__":
    main(common.read_args(Args))
