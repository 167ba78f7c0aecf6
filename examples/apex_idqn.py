"""Ape-X with independent DQN: collectors on Ray, a sharded prioritised replay, and one learner.

marl-replay train apex_idqn                    # on a local Ray that talks to nobody else
marl-replay train apex_idqn --address auto     # on your cluster, whose nodes must be able to import the environment

The replay stays on the cluster. It is not saved with the run, so a resumed run fills a new one.
"""

import copy
import importlib.util
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import marl_replay as mr
from marl_replay import distributed
from marl_replay.examples import common
from marl_replay.examples.common import needs
from marl_replay.examples.local_ray import local_cluster


@dataclass(kw_only=True)
class Args(common.RunArgs):
    name = "apex_idqn"
    requires = (needs.discrete_actions,)

    address: str | None = None
    """The Ray cluster to join."""
    collectors: int = 2
    shards: int = 2
    steps: int = 40_000
    """Environment steps, over all collectors."""
    steps_per_update: int = 16
    """Collectors wait for the learner rather than exceed this."""
    round_steps: int = 250
    """Steps that a collector takes with one set of weights."""
    capacity: int = 200_000
    batch_size: int = 256
    gamma: float = 0.9
    n_step: int = 3
    learning_rate: float = 2e-3
    tau: float = 0.04

    @property
    def label(self) -> str:
        return self.labelled("apex")


class Agents(common.BaseAgents):
    def __init__(self, args: Args, copies: common.Copies) -> None:
        self.args = args
        store = copies.store
        self.choices = store.action_spaces
        self.weights = self.q = nn.ModuleList(
            common.mlp(spaces.flatdim(store.observation_spaces[agent]), 64, common.action_count(self.choices[agent]))
            for agent in store.agents
        )
        self.target = copy.deepcopy(self.q)
        self.optimizer = torch.optim.Adam(self.q.parameters(), args.learning_rate, fused=True)
        self.parts = [self.q, self.target, self.optimizer]
        self.drawn = 0
        self.collected = 0

    def replay_ratio(self) -> float:
        return self.drawn / max(self.collected, 1)

    def player(self, copies: common.Copies) -> common.Player:
        sampler = mr.IndependentSampler(copies.store, device="cpu")

        @torch.no_grad()
        def act(epsilon: float) -> common.Actions:
            now = sampler.latest(lane=None)
            return {
                agent: common.epsilon_greedy(q(now[agent].vector("obs")), now[agent].action_mask, epsilon)
                for agent, q in zip(now.agents, self.q, strict=True)
            }

        return act

    def errors(self, batch: mr.Batch) -> torch.Tensor:
        """`[A, B]`."""
        errors = []
        for agent, q, target in zip(batch.agents, self.q, self.target, strict=True):
            own = batch[agent]
            with torch.no_grad():
                after = own.vector("next_obs")
                best = common.legal(q(after), own.next_action_mask).argmax(-1, keepdim=True)
                wanted = own.reward + own.discount * target(after).gather(-1, best)[:, 0]
            errors.append(common.of_action(q(own.vector("obs")), own.action, self.choices[agent]) - wanted)
        return torch.stack(errors)

    def update(self, sampler: distributed.IndependentSampler, batch: mr.Batch, progress: float) -> torch.Tensor:
        errors = self.errors(batch)
        rate = self.args.learning_rate * max(1 - progress, 0)
        loss = common.descend(self.optimizer, (batch.weight * errors.square()).mean(), rate)
        sampler.update_priorities(batch.index, errors)
        common.soft_update(self.target, self.q, self.args.tau)
        self.drawn += self.args.batch_size
        return loss


class Collector:
    """If it dies, Ray makes another from the same arguments, whose writer takes over the lane."""

    def __init__(self, args: Args, writer: distributed.Writer, epsilon: float) -> None:
        torch.set_num_threads(1)
        self.writer = writer
        self.epsilon = epsilon
        self.copies = common.Copies.into(args, writer, lanes=[0])
        self.agents = Agents(args, self.copies)
        self.player = self.agents.player(self.copies)

    def collect(self, weights: dict[str, Any], steps: int, seed: int) -> tuple[int, list[float]]:
        """The steps that it took, and its episodes' returns."""
        torch.manual_seed(seed)
        self.agents.q.load_state_dict(weights)
        returns: list[float] = []
        start = self.writer.total_steps
        while self.writer.total_steps < start + steps:
            (outcome,) = self.copies.play(self.player, self.epsilon, seed + len(returns))
            returns.append(outcome.team_return)
        self.writer.flush()
        return self.writer.total_steps - start, returns


def train(args: Args) -> None:
    import ray

    run = common.Run(args)
    trial = run.trial()
    agents = run.keep(Agents(args, trial))
    store = distributed.ShardedStore(
        trial.store.observation_spaces,
        trial.store.action_spaces,
        args.capacity,
        collectors=args.collectors,
        shards=args.shards,
        turn_based=trial.store.turn_based,
    )
    sampler = distributed.IndependentSampler(
        store, n_step=args.n_step, gamma=args.gamma, priority=mr.Priority(), seed=args.seed, device="cpu"
    )
    actor: Any = ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=-1)(Collector)
    epsilons = np.geomspace(0.5, 0.1, args.collectors)  # Each collector explores at its own rate.
    collectors = [actor.remote(args, store.writer(i), epsilon) for i, epsilon in enumerate(epsilons)]
    random = np.random.default_rng(args.seed + run.steps)

    def start_round() -> list[Any]:
        weights = ray.put(agents.q.state_dict())
        return [own.collect.remote(weights, args.round_steps, int(random.integers(2**31))) for own in collectors]

    playing = start_round()
    ray.get(playing)
    updates = 0
    with sampler.prefetch(args.batch_size) as batches:
        for _ in run.train(args.steps):
            for steps, returns in ray.get(playing):
                run.steps += steps
                agents.collected += steps
                run.curve += [[run.steps, value] for value in returns]
            playing = start_round() if run.steps < args.steps else []
            while updates < agents.collected // args.steps_per_update:
                updates += 1
                run.log_losses([agents.update(sampler, next(batches), run.steps / args.steps)])
    print(f"{updates} updates; {store.stats()['lost_steps']} steps lost.")
    run.finish()


def main(args: Args) -> None:
    if not importlib.util.find_spec("ray"):
        raise SystemExit("apex_idqn needs the package ray. Install it, or the extra `ray` of marl-replay.")
    if args.address is None:
        with local_cluster(cpus=args.collectors):
            return train(args)
    import ray

    ray.init(address=args.address)
    train(args)


if __name__ == "__main__":
    main(common.read_args(Args))
