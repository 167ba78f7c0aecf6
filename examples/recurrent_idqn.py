"""Independent recurrent DQN, after R2D2: stored recurrent states, burn-in, overlapping sequences and priorities.

python examples/recurrent_idqn.py             # a task that needs memory

It departs from the paper in two ways: values are not rescaled, and each update writes fresher states back.
"""

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import tyro
from gymnasium import spaces
from playing import Copies, baselines, epsilon_greedy, legal, run_name, use_one_core
from reporting import evaluation_seeds, report
from torch import nn

import marl_replay as mr


@dataclass
class Args:
    env: str = "envs:Recall"
    """A `pettingzoo.make` id, a Level-Based Foraging id, or `module:callable`."""
    env_kwargs: str = "{}"
    """Arguments of the environment, as JSON."""
    steps: int = 60_000
    """Environment steps, over all copies."""
    copies: int = 16
    seed: int = 0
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
    eval_episodes: int = 200
    out: Path | None = None


class Network(nn.Module):
    def __init__(self, seen: int, actions: int, hidden: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(seen, hidden), nn.ReLU())
        self.cell = nn.GRU(hidden, hidden, batch_first=True)
        self.head = nn.Linear(hidden, actions)

    def forward(self, obs, memory):
        """From `[B, time, size]` and the memory before it: action values, and the memory after each position."""
        memories = self.cell(self.embed(obs), memory[None])[0]
        return self.head(memories), memories

    @torch.no_grad()
    def burn_in(self, batch: mr.Batch, steps: int):
        """The memory before position `steps`. It starts from the one stored at the first valid position."""
        obs = batch.vector("obs")
        memory = batch.extras["memory"][:, 0]
        for position in range(steps):
            after = self(obs[:, position, None], memory)[1][:, 0]
            memory = torch.where(batch.valid[:, position, None], after, batch.extras["memory"][:, position + 1])
        return memory


class Learner:
    """One agent's network."""

    def __init__(self, args: Args, store: mr.Store, agent, seed: int) -> None:
        self.args = args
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
            spaces.flatdim(store.observation_spaces[agent]), int(store.action_spaces[agent].n), args.hidden
        )
        self.target = copy.deepcopy(self.q)
        self.optimizer = torch.optim.Adam(self.q.parameters(), args.learning_rate, fused=True)

    def update(self, progress: float) -> None:
        args = self.args
        batch = self.sampler.sample_sequences(args.batch_size, args.length, burn_in=args.burn_in)
        trained = slice(args.burn_in, None)
        obs = batch.trajectory.vector("obs")[:, trained]  # One position longer, so that it ends in the last next_obs.
        start = self.q.burn_in(batch, args.burn_in)
        values, memories = self.q(obs, start)
        with torch.no_grad():
            mask = None if batch.next_action_mask is None else batch.next_action_mask[:, trained]
            best = legal(values[:, 1:], mask).argmax(-1, keepdim=True)
            next_value = torch.zeros_like(batch.reward)
            after = self.target(obs, self.target.burn_in(batch, args.burn_in))[0]
            next_value[:, trained] = after[:, 1:].gather(-1, best)[..., 0]
        wanted = mr.lambda_return(batch, next_value, lam=1, horizon=args.n_step)[:, trained]
        valid = batch.valid[:, trained]
        errors = (values[:, :-1].gather(-1, batch.action[:, trained, None].long())[..., 0] - wanted) * valid

        self.optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - progress)
        self.optimizer.zero_grad()
        ((errors.square().sum(-1) * batch.weight).sum() / valid.sum()).backward()
        nn.utils.clip_grad_norm_(self.q.parameters(), 10, foreach=True)
        self.optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(self.target.parameters(), self.q.parameters(), strict=True):
                slow.lerp_(fast, args.tau)
            sizes = errors.abs()
            self.sampler.update_priorities(batch.index, 0.9 * sizes.amax(-1) + 0.1 * sizes.sum(-1) / valid.sum(-1))
            fresh = batch.extras["memory"]  # The memory before each step.
            fresh[:, trained] = torch.cat([start[:, None], memories[:, :-2]], 1)
            self.sampler.write_back(batch, extras={"memory": fresh})


class Player:
    """Acts for all agents in all lanes of one store."""

    def __init__(self, args: Args, learners: dict, store: mr.Store) -> None:
        self.learners = learners
        self.samplers = {agent: learner.sampler.on(store) for agent, learner in learners.items()}
        self.memories = {agent: torch.zeros(store.lanes, args.hidden) for agent in learners}

    @torch.no_grad()
    def act(self, epsilon: float) -> tuple[dict, dict]:
        """Each agent's actions by lane, and the memory that it had before them."""
        actions = {}
        extras = {}
        for agent, learner in self.learners.items():
            now = self.samplers[agent].latest(lane=None)
            memory = self.memories[agent] * (now.t[:, None] > 0)
            values, memories = learner.q(now.vector("obs")[:, None], memory)
            self.memories[agent] = memories[:, 0]
            actions[agent] = epsilon_greedy(values[:, 0], now.action_mask, epsilon).tolist()
            extras[agent] = {"memory": memory.numpy()}
        return actions, extras


def main(args: Args) -> None:
    use_one_core(args.seed)
    extras = {"memory": spaces.Box(-1, 1, (args.hidden,), np.float32)}
    copies = Copies(args.env, args.env_kwargs, args.copies, args.capacity, extras=extras)
    store = copies.store
    learners = {agent: Learner(args, store, agent, 1000 * args.seed + i) for i, agent in enumerate(store.agents)}

    player = Player(args, learners, store)
    updates = 0
    for progress in copies.train(args.steps):
        epsilon = max(1 - (1 - args.final_epsilon) * progress / max(args.explore, 1e-9), args.final_epsilon)
        copies.step(*player.act(epsilon))
        while updates < store.total_steps // args.steps_per_update:
            updates += 1
            for learner in learners.values():
                if len(learner.sampler) >= args.batch_size:
                    learner.update(progress)

    seeds = evaluation_seeds(args.seed, args.eval_episodes)
    trial = Copies(args.env, args.env_kwargs, copies=1, capacity=2, extras=extras)
    player = Player(args, learners, trial.store)
    greedy = trial.evaluate(lambda: player.act(epsilon=0), seeds)
    results = {"greedy": greedy, **baselines(args.env, args.env_kwargs, seeds, idle_action=None)}
    report(args.out or run_name("recurrent-idqn", args.env, args.seed), copies.curve, results)


if __name__ == "__main__":
    main(tyro.cli(Args))
