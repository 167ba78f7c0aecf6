"""Independent double DQN, on any environment with discrete actions.

marl-replay train idqn --env mpe/simple_spread-v4
"""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from gymnasium import spaces
from torch import nn

import marl_replay as mr
from marl_replay.examples import common
from marl_replay.examples.common import needs


@dataclass(kw_only=True)
class Args(common.RunArgs):
    name = "idqn"
    requires = (needs.discrete_actions,)
    fixed = ("copies", "share", "identify", "cnn", "norm", "history", "prioritized", "capacity", "hidden")

    steps: int = 40_000
    """Environment steps, over all copies. In a turn-based game, moves."""
    copies: int = 8
    """Copies of the environment, each recorded into its own lane."""
    workers: int = 0
    """Step the copies in so many other processes, which share the store. Each gets at least one copy.
    Such a run cannot be repeated exactly."""
    share: bool = False
    """Agents with equal spaces share one network."""
    identify: bool = False
    """Tell a shared network which agent it acts for, so that the agents can take different roles."""
    cnn: bool = False
    """Observations are images: show them grey at 84x84 to a small convolutional network. It needs SuperSuit."""
    huber: bool = False
    """The Huber loss instead of the squared error, for returns with heavy tails."""
    norm: bool = False
    """Normalise the hidden layers, which keeps their units alive in long runs."""
    history: int = 1
    """The observations that an agent sees at once."""
    n_step: int = 3
    prioritized: bool = False
    gamma: float = 0.9
    """The discount. It looks about 1 / (1 - gamma) steps ahead, so long tasks need 0.99."""
    capacity: int = 200_000
    batch_size: int = 256
    steps_per_update: int = 8
    hidden: int = 64
    learning_rate: float = 2e-3
    """It falls linearly to zero."""
    tau: float = 0.02
    """How far the target network moves per update."""
    explore: float = 0.3
    """The part of the run over which epsilon falls from 1 to its final value."""
    final_epsilon: float = 0.05
    warmup: int = 1_000
    """The steps before the first update."""
    device: str = "cpu"

    def check(self) -> None:
        super().check()
        if self.identify and self.cnn:
            raise SystemExit("--identify adds numbers to a vector, so it does not work with --cnn.")
        if self.workers < 0 or (self.resume and self.workers > self.copies):
            raise SystemExit(
                f"This run has {self.copies} copies of the environment: give --workers 0 to {self.copies}."
            )

    def make_env(self, **options: Any) -> Any:
        env = super().make_env(**options)
        if not self.cnn:
            return env
        import supersuit

        try:
            return supersuit.resize_v1(supersuit.color_reduction_v0(env, mode="full"), 84, 84)
        except AssertionError as error:
            raise SystemExit(f"--cnn needs observations that are colour images: {error}") from None

    @property
    def lookback(self) -> int:
        return self.history


def make_network(args: Args, seen: spaces.Space, agents: int, actions: int) -> nn.Module:
    layers: list[nn.Module] = []
    size = args.history * spaces.flatdim(seen) + agents * args.identify
    if args.cnn:
        layers = [nn.Conv2d(args.history, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()]
        size = 32 * 9 * 9
    layers.append(nn.Flatten())
    for inputs in (size, args.hidden):
        layers += [nn.Linear(inputs, args.hidden), nn.LayerNorm(args.hidden) if args.norm else nn.Identity(), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(args.hidden, actions)).to(args.device)


class Learner:
    """One Q-network, for one agent or for several that share it."""

    def __init__(self, args: Args, store: mr.Store, agents: list[Any], seed: int) -> None:
        self.args = args
        self.agents = agents
        self.choices = store.action_spaces[agents[0]]
        self.sampler = mr.AgentSampler(
            store,
            agents,
            history=args.history,
            n_step=args.n_step,
            gamma=args.gamma,
            priority=mr.Priority() if args.prioritized else None,
            seed=seed,
            device=args.device,
        )
        self.q = make_network(args, store.observation_spaces[agents[0]], len(agents), common.action_count(self.choices))
        self.target = copy.deepcopy(self.q)
        self.optimizer = torch.optim.Adam(self.q.parameters(), args.learning_rate, fused=True)

    def inputs(self, batch: mr.Batch, field: str) -> torch.Tensor:
        if self.args.cnn:
            return getattr(batch, field) / 255
        seen = batch.vector(field)
        if not self.args.identify:
            return seen
        names = torch.eye(len(self.agents), device=seen.device)
        own = names[:, None].expand(-1, seen.shape[1], -1) if batch.agent_index is None else names[batch.agent_index]
        return torch.cat([seen, own], -1)

    @torch.no_grad()
    def act(self, now: mr.Batch, epsilon: float) -> common.Actions:
        """`now` is `[agents, lanes, ...]`."""
        inputs = self.inputs(now, "obs")
        values = self.q(inputs.flatten(0, 1)).unflatten(0, inputs.shape[:2])
        return dict(zip(self.agents, common.epsilon_greedy(values, now.action_mask, epsilon), strict=True))

    def update(self, progress: float) -> torch.Tensor:
        args = self.args
        if args.prioritized:
            self.sampler.beta = 0.4 + 0.6 * progress
        batch = self.sampler.sample(args.batch_size)
        with torch.no_grad():
            after = self.inputs(batch, "next_obs")
            best = common.legal(self.q(after), batch.next_action_mask).argmax(-1, keepdim=True)
            wanted = batch.reward + batch.discount * self.target(after).gather(-1, best)[:, 0]
        errors = common.of_action(self.q(self.inputs(batch, "obs")), batch.action, self.choices) - wanted
        losses = nn.functional.huber_loss(errors, 0 * wanted, reduction="none") if args.huber else errors.square()
        if args.prioritized:
            losses = losses * batch.weight
            self.sampler.update_priorities(batch.index, errors)
        loss = common.descend(self.optimizer, losses.mean(), args.learning_rate * (1 - progress))
        common.soft_update(self.target, self.q, args.tau)
        return loss


class Agents(common.BaseAgents):
    def __init__(self, args: Args, copies: common.Copies) -> None:
        store = copies.store
        teams = common.alike_agents(store) if args.share else [[agent] for agent in store.agents]
        self.learners = [Learner(args, store, team, 1000 * args.seed + i) for i, team in enumerate(teams)]
        self.weights = nn.ModuleList(learner.q for learner in self.learners)
        self.samplers = [learner.sampler for learner in self.learners]
        self.parts = [part for own in self.learners for part in (own.q, own.target, own.optimizer, own.sampler)]

    def player(self, copies: common.Copies) -> common.Player:
        samplers = {learner: copies.sampler_like(learner.sampler) for learner in self.learners}

        def act(epsilon: float) -> common.Actions:
            actions: dict[Any, Any] = {}
            for learner, sampler in samplers.items():
                actions.update(learner.act(sampler.latest(lane=None), epsilon))
            return actions

        return act


def main(args: Args) -> None:
    if not args.resume:
        args = replace(args, copies=max(args.copies, args.workers))
    run = common.Run(args)
    copies = run.copies(args.copies, args.capacity, shared=args.workers > 0)
    agents = run.keep(Agents(args, copies))
    store = copies.store

    updates = store.total_steps // args.steps_per_update
    only_acting = replace(args, device="cpu", prioritized=False)
    with common.collecting(only_acting, agents, copies, args.workers, args.steps) as collect:
        for progress in run.train(args.steps):
            step = store.total_steps
            collect(common.falling_epsilon(progress, args.explore, args.final_epsilon))
            while updates < step // args.steps_per_update:
                updates += 1
                if step >= args.warmup:
                    run.log_losses([learner.update(progress) for learner in agents.learners if len(learner.sampler)])
    run.finish()


if __name__ == "__main__":
    main(common.read_args(Args))
