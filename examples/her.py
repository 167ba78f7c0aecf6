"""DQN with hindsight relabelling. On bit flipping, random play almost never sees a reward.

marl-replay train her [--no-hindsight]

An environment of your own needs `compute_reward(achieved_goal, desired_goal, info)`, which takes batches. If reaching
the goal ends an agent's life, it needs `compute_terminated` of the same form too.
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

BIT_FLIPPING = "marl_replay.envs:BitFlipping"


@dataclass(kw_only=True)
class Args(common.RunArgs):
    name = "her"
    requires = (needs.goals, needs.discrete_actions, needs.alike_agents)
    fixed = ("agents", "bits", "hidden")
    measure = "success"

    env: str = BIT_FLIPPING
    idle_action: int | None = None
    hindsight: bool = True
    agents: int = 2
    """In bit flipping."""
    bits: int = 15
    """In bit flipping."""
    steps: int = 20_000
    gamma: float = 0.9
    batch_size: int = 256
    steps_per_update: int = 4
    hidden: int = 256
    learning_rate: float = 2e-3
    tau: float = 0.05
    epsilon: float = 0.2

    def env_defaults(self) -> dict[str, Any]:
        return {"agents": self.agents, "bits": self.bits} if self.env == BIT_FLIPPING else {}

    def score(self, outcome: common.Outcome) -> float:
        """The share of the agents that reached their goals."""
        return len(outcome.successes) / len(outcome.returns)

    @property
    def label(self) -> str:
        return self.labelled("her" if self.hindsight else "no-her", usual=BIT_FLIPPING)


def inputs(batch: mr.Batch, field: str) -> torch.Tensor:
    """Bits become -1 and 1."""
    return batch.vector(field) * 2 - 1


class Agents(common.BaseAgents):
    """They share one network."""

    def __init__(self, args: Args, copies: common.Copies) -> None:
        self.args = args
        store = copies.store
        env = copies.env.unwrapped
        hindsight = mr.Hindsight(env.compute_reward, terminated_fn=getattr(env, "compute_terminated", None))
        self.sampler = mr.AgentSampler(
            store,
            store.agents,
            gamma=args.gamma,
            hindsight=hindsight if args.hindsight else None,
            seed=args.seed,
            device="cpu",
        )
        seen = spaces.flatdim(store.observation_spaces[store.agents[0]])
        self.choices = store.action_spaces[store.agents[0]]
        self.q = nn.Sequential(
            nn.Linear(seen, args.hidden), nn.ReLU(), nn.Linear(args.hidden, common.action_count(self.choices))
        )
        self.target = copy.deepcopy(self.q)
        self.optimizer = torch.optim.Adam(self.q.parameters(), args.learning_rate, fused=True)
        self.has_seen_gain = False
        self.weights = self.q
        self.samplers = [self.sampler]
        self.parts = [self.q, self.target, self.optimizer, self.sampler]

    def player(self, copies: common.Copies) -> common.Player:
        sampler = copies.sampler_like(self.sampler)

        @torch.no_grad()
        def act(epsilon: float) -> common.Actions:
            now = sampler.latest(lane=None)
            actions = common.epsilon_greedy(self.q(inputs(now, "obs")), now.action_mask, epsilon)
            return dict(zip(now.agents, actions, strict=True))

        return act

    def update(self) -> torch.Tensor:
        batch = self.sampler.sample(self.args.batch_size)
        self.has_seen_gain |= bool(batch.reward.max() > 0)
        with torch.no_grad():
            future = common.legal(self.target(inputs(batch, "next_obs")), batch.next_action_mask).amax(-1)
            if not self.has_seen_gain:  # Then no true value is above 0.
                future = future.clamp(max=0)
        taken = common.of_action(self.q(inputs(batch, "obs")), batch.action, self.choices)
        errors = taken - (batch.reward + batch.discount * future)
        loss = common.descend(self.optimizer, errors.square().mean(), self.args.learning_rate)
        common.soft_update(self.target, self.q, self.args.tau)
        return loss


def main(args: Args) -> None:
    run = common.Run(args)
    copies = run.copies(1, capacity=2 * args.steps + 2)
    agents = run.keep(Agents(args, copies))
    store = copies.store

    player = agents.player(copies)
    seed: int | None = args.seed + store.total_steps
    for _ in run.train(args.steps):
        step = store.total_steps
        (outcome,) = copies.play(player, args.epsilon, seed)
        seed = None
        run.curve.append([step, args.score(outcome)])
        due = store.total_steps // args.steps_per_update - step // args.steps_per_update
        run.log_losses([agents.update() for _ in range(due)])
    run.finish()


if __name__ == "__main__":
    main(common.read_args(Args))
