"""Ape-X with independent DQN: collectors on Ray, a sharded prioritised replay, and one learner.

python examples/apex_idqn.py                    # on a local Ray that talks to nobody else
python examples/apex_idqn.py --address auto     # on your cluster
"""

import copy
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pettingzoo
import torch
import tyro
from local_ray import local_cluster
from reporting import evaluation_seeds, report
from torch import nn
from tqdm import tqdm

import marl_replay as mr
from marl_replay import distributed


@dataclass
class Args:
    address: str | None = None
    """The Ray cluster to join."""
    env: str = "mpe/simple_spread-v4"
    collectors: int = 2
    shards: int = 2
    steps: int = 40_000
    """Environment steps, over all collectors."""
    steps_per_update: int = 16
    """Collectors wait for the learner rather than exceed this."""
    round_steps: int = 250
    """Steps that a collector takes with one set of weights."""
    seed: int = 0
    capacity: int = 200_000
    batch_size: int = 256
    gamma: float = 0.9
    n_step: int = 3
    learning_rate: float = 2e-3
    tau: float = 0.04
    eval_episodes: int = 200
    out: Path | None = None


def make_env(name: str) -> pettingzoo.ParallelEnv:
    import mpe2  # noqa: F401  Registers the mpe/... ids, in whichever process this runs.

    return pettingzoo.make("parallel", name)


def make_networks(env: pettingzoo.ParallelEnv) -> nn.ModuleDict:
    def network(agent: str) -> nn.Module:
        hidden = [nn.Linear(env.observation_space(agent).shape[0], 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
        return nn.Sequential(*hidden, nn.Linear(64, int(env.action_space(agent).n)))

    return nn.ModuleDict({agent: network(agent) for agent in env.possible_agents})


@torch.no_grad()
def play(env, q: nn.ModuleDict | None, epsilon: float, seed: int) -> float:
    """One episode's return, averaged over the agents. Without networks, everyone does nothing."""
    random, total = np.random.default_rng(seed), 0.0
    observations, _ = env.reset(seed=seed)

    def choose(agent: str) -> int:
        if random.random() < epsilon:
            return int(random.integers(env.action_space(agent).n))
        return 0 if q is None else int(q[agent](torch.as_tensor(observations[agent])).argmax())

    while env.agents:
        observations, rewards, *_ = env.step({agent: choose(agent) for agent in env.agents})
        total += sum(rewards.values()) / len(env.possible_agents)
    return total


class Collector:
    """If it dies, Ray makes another from the same arguments, whose writer takes over the lane."""

    def __init__(self, name: str, writer: distributed.Writer, epsilon: float) -> None:
        torch.set_num_threads(1)
        self.env, self.epsilon = mr.record(make_env(name), store=writer), epsilon
        self.q = make_networks(self.env)

    def collect(self, weights: dict, steps: int, seed: int) -> tuple[int, list[float]]:
        self.q.load_state_dict(weights)
        writer, returns = self.env.store, []
        start = writer.total_steps
        while writer.total_steps < start + steps:
            returns.append(play(self.env, self.q, self.epsilon, seed + len(returns)))
        writer.flush()
        return writer.total_steps - start, returns


def td_errors(batch: mr.Batch, q: nn.Module, target: nn.Module) -> torch.Tensor:
    with torch.no_grad():
        future = target(batch.next_obs).gather(-1, q(batch.next_obs).argmax(-1, keepdim=True))[:, 0]
    return q(batch.obs).gather(-1, batch.action[:, None])[:, 0] - (batch.reward + batch.discount * future)


def train(args: Args) -> None:
    import ray

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    env, random = make_env(args.env), np.random.default_rng(args.seed)
    q = make_networks(env)
    target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), args.learning_rate, fused=True)
    store = distributed.ShardedStore.for_env(env, args.capacity, collectors=args.collectors, shards=args.shards)
    options = {"n_step": args.n_step, "gamma": args.gamma, "priority": mr.Priority(), "seed": args.seed}
    sampler = distributed.IndependentSampler(store, device="cpu", **options)
    actor = ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=-1)(Collector)
    epsilons = np.geomspace(0.5, 0.1, args.collectors)  # Each collector explores at its own rate.
    collectors = [actor.remote(args.env, store.writer(i), epsilon) for i, epsilon in enumerate(epsilons)]

    def start_round() -> list:
        weights = ray.put(q.state_dict())
        return [c.collect.remote(weights, args.round_steps, int(random.integers(2**40))) for c in collectors]

    curve, step, updates, started = [], 0, 0, time.perf_counter()
    playing = start_round()
    ray.wait(playing, num_returns=len(playing))
    with sampler.prefetch(args.batch_size) as batches, tqdm(total=args.steps, unit="step", mininterval=1) as bar:
        while step < args.steps:
            for steps, returns in ray.get(playing):
                step += steps
                curve += [[step, value] for value in returns]
            playing = start_round() if step < args.steps else []
            optimizer.param_groups[0]["lr"] = args.learning_rate * max(1 - step / args.steps, 0)
            while updates < step // args.steps_per_update:
                batch, updates = next(batches), updates + 1
                errors = torch.stack([td_errors(batch[agent], q[agent], target[agent]) for agent in batch.agents])
                optimizer.zero_grad()
                (batch.weight * errors.square()).mean().backward()
                optimizer.step()
                sampler.update_priorities(batch.index, errors)
                with torch.no_grad():
                    for slow, fast in zip(target.parameters(), q.parameters(), strict=True):
                        slow.lerp_(fast, args.tau)
            bar.set_postfix_str(f"return {np.mean([r for _, r in curve[-100:]]):.2f}", refresh=False)
            bar.update(min(step, args.steps) - bar.n)
    print(f"{updates} updates in {time.perf_counter() - started:.0f} s; {store.stats()['lost_steps']} steps lost.")

    seeds, policies = (
        evaluation_seeds(args.seed, args.eval_episodes),
        {"greedy": (q, 0), "random": (q, 1), "idle": (None, 0)},
    )
    results = {name: np.array([play(env, *policy, seed) for seed in seeds]) for name, policy in policies.items()}
    report(args.out or Path("runs") / f"apex-{args.env.replace('/', '-')}-{args.seed}", curve, results)


def main(args: Args) -> None:
    if args.address is None:
        with local_cluster(cpus=args.collectors):
            return train(args)
    import ray

    ray.init(address=args.address)
    train(args)


if __name__ == "__main__":
    main(tyro.cli(Args))
