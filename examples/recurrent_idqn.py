"""Independent recurrent DQN, after R2D2: stored recurrent states, burn-in, overlapping sequences and priorities.

marl-replay train recurrent_idqn             # a task that needs memory

It departs from the paper in two ways: values are not rescaled, and each update writes fresher states back.
"""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import marl_replay as mr
from marl_replay.examples import common
from marl_replay.examples.common import needs


@dataclass(kw_only=True)
class Args(common.RunArgs):
    name = "recurrent_idqn"
    requires = (needs.discrete_actions, needs.acting_together)
    fixed = ("copies", "stride", "capacity", "hidden")

    env: str = "marl_replay.envs:Recall"
    idle_action: int | None = None
    steps: int = 60_000
    """Environment steps, over all copies."""
    copies: int = 16
    length: int = 12
    """The steps of a sequence that are trained."""
    burn_in: int = 2
    """The steps before them, which only bring the stored state up to date."""
    stride: int = 6
    """The steps between two starts of a sequence."""
    n_step: int = 5
    gamma: float = 0.97
    capacity: int = 50_000
    batch_size: int = 32
    steps_per_update: int = 32
    hidden: int = 32
    learning_rate: float = 3e-3
    """It falls linearly to zero."""
    tau: float = 0.05
    explore: float = 0.3
    """The part of the run over which epsilon falls from 1 to its final value."""
    final_epsilon: float = 0.05


class Network(nn.Module):
    def __init__(self, seen: int, actions: int, hidden: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(seen, hidden), nn.ReLU())
        self.cell = nn.GRU(hidden, hidden, batch_first=True)
        self.head = nn.Linear(hidden, actions)

    def forward(self, obs: torch.Tensor, memory: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """From `[B, time, size]` and the memory before it: action values, and the memory after each position."""
        memories = self.cell(self.embed(obs), memory[None])[0]
        return self.head(memories), memories

    @torch.no_grad()
    def burn_in(self, batch: mr.Batch, steps: int) -> torch.Tensor:
        """The memory before position `steps`. It starts from the one stored at the first valid position."""
        obs = batch.vector("obs")
        memory = batch.extras["memory"][:, 0]
        for position in range(steps):
            after = self(obs[:, position, None], memory)[1][:, 0]
            memory = torch.where(batch.valid[:, position, None], after, batch.extras["memory"][:, position + 1])
        return memory


class Learner:
    """One agent's network."""

    def __init__(self, args: Args, store: mr.Store, agent: Any, seed: int) -> None:
        self.args = args
        self.choices = store.action_spaces[agent]
        self.sampler = mr.AgentSampler(
            store,
            agent,
            stride=args.stride,
            gamma=args.gamma,
            priority=mr.Priority(alpha=0.9, beta=0.6),
            seed=seed,
            device="cpu",
        )
        self.q = Network(
            spaces.flatdim(store.observation_spaces[agent]), common.action_count(self.choices), args.hidden
        )
        self.target = copy.deepcopy(self.q)
        self.optimizer = torch.optim.Adam(self.q.parameters(), args.learning_rate, fused=True)

    def update(self, progress: float) -> torch.Tensor:
        args = self.args
        batch = self.sampler.sample_sequences(args.batch_size, args.length, burn_in=args.burn_in)
        trained = slice(args.burn_in, None)
        obs = batch.trajectory.vector("obs")[:, trained]  # One position longer, so that it ends in the last next_obs.
        start = self.q.burn_in(batch, args.burn_in)
        values, memories = self.q(obs, start)
        with torch.no_grad():
            mask = None if batch.next_action_mask is None else batch.next_action_mask[:, trained]
            best = common.legal(values[:, 1:], mask).argmax(-1, keepdim=True)
            next_value = torch.zeros_like(batch.reward)
            after = self.target(obs, self.target.burn_in(batch, args.burn_in))[0]
            next_value[:, trained] = after[:, 1:].gather(-1, best)[..., 0]
        wanted = mr.lambda_return(batch, next_value, lam=1, horizon=args.n_step)[:, trained]
        valid = batch.valid[:, trained]
        errors = (common.of_action(values[:, :-1], batch.action[:, trained], self.choices) - wanted) * valid

        loss = (errors.square().sum(-1) * batch.weight).sum() / valid.sum()
        loss = common.descend(self.optimizer, loss, args.learning_rate * (1 - progress), clip=10)
        common.soft_update(self.target, self.q, args.tau)
        with torch.no_grad():
            sizes = errors.abs()
            self.sampler.update_priorities(batch.index, 0.9 * sizes.amax(-1) + 0.1 * sizes.sum(-1) / valid.sum(-1))
            fresh = batch.extras["memory"]  # The memory before each step.
            fresh[:, trained] = torch.cat([start[:, None], memories[:, :-2]], 1)
            self.sampler.write_back(batch, extras={"memory": fresh})
        return loss


class Agents(common.BaseAgents):
    def __init__(self, args: Args, copies: common.Copies) -> None:
        self.args = args
        store = copies.store
        self.learners = {
            agent: Learner(args, store, agent, 1000 * args.seed + i) for i, agent in enumerate(store.agents)
        }
        learners = self.learners.values()
        self.weights = nn.ModuleList(learner.q for learner in learners)
        self.samplers = [learner.sampler for learner in learners]
        self.parts = [part for own in learners for part in (own.q, own.target, own.optimizer, own.sampler)]

    def player(self, copies: common.Copies) -> common.Player:
        samplers = {agent: copies.sampler_like(learner.sampler) for agent, learner in self.learners.items()}
        memories = {agent: torch.zeros(copies.store.lanes, self.args.hidden) for agent in self.learners}

        @torch.no_grad()
        def act(epsilon: float) -> common.Actions:
            """It also stores the memory that each agent had before its action."""
            actions = {}
            extras = {}
            for agent, learner in self.learners.items():
                now = samplers[agent].latest(lane=None)
                memory = memories[agent] * (now.t[:, None] > 0)
                values, after = learner.q(now.vector("obs")[:, None], memory)
                memories[agent] = after[:, 0]
                actions[agent] = common.epsilon_greedy(values[:, 0], now.action_mask, epsilon)
                extras[agent] = {"memory": memory.numpy()}
            copies.set_extras(extras)
            return actions

        return act


def main(args: Args) -> None:
    run = common.Run(args)
    copies = run.copies(args.copies, args.capacity, extras={"memory": spaces.Box(-1, 1, (args.hidden,), np.float32)})
    agents = run.keep(Agents(args, copies))
    store = copies.store

    player = agents.player(copies)
    copies.reset()
    updates = store.total_steps // args.steps_per_update
    for progress in run.train(args.steps):
        copies.step(player(common.falling_epsilon(progress, args.explore, args.final_epsilon)))
        while updates < store.total_steps // args.steps_per_update:
            updates += 1
            ready = [learner for learner in agents.learners.values() if len(learner.sampler) >= args.batch_size]
            run.log_losses([learner.update(progress) for learner in ready])
    run.finish()


if __name__ == "__main__":
    main(common.read_args(Args))
