"""DQN with hindsight relabelling on bit flipping, where random play almost never sees a reward.

python examples/her.py [--no-hindsight]
"""

import copy
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import tyro
from reporting import evaluation_seeds, report
from torch import nn
from tqdm import tqdm

import marl_replay as mr

sys.path.insert(0, str(Path(__file__).parents[1]))
from envs import BitFlipping


@dataclass
class Args:
    hindsight: bool = True
    agents: int = 2
    bits: int = 15
    steps: int = 20_000
    seed: int = 0
    gamma: float = 0.9
    batch_size: int = 256
    steps_per_update: int = 4
    hidden: int = 256
    learning_rate: float = 2e-3
    tau: float = 0.05
    epsilon: float = 0.2
    eval_episodes: int = 200
    out: Path | None = None


def inputs(obs: dict) -> torch.Tensor:
    return torch.cat([obs["achieved_goal"], obs["desired_goal"]], -1) * 2.0 - 1


@torch.no_grad()
def play(env, sampler: mr.AgentSampler, q: nn.Module, epsilon: float, seed: int | None = None) -> float:
    """One episode. Returns the share of the agents that reached their goals."""
    env.reset(seed=seed)
    successes = 0
    while env.agents:
        values = q(inputs(sampler.latest().obs))
        values = torch.where(torch.rand_like(values[:, :1]) < epsilon, torch.rand_like(values), values)
        actions = dict(zip(sampler.agents, values.argmax(-1).tolist(), strict=True))
        successes += sum(env.step({agent: actions[agent] for agent in env.agents})[2].values())
    return successes / len(sampler.agents)


def main(args: Args) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Idle units leave tiny numbers in Adam, which the processor is slow with.
    torch.manual_seed(args.seed)
    env = mr.record(BitFlipping(args.agents, args.bits), capacity=2 * args.steps)
    hindsight = mr.Hindsight(BitFlipping.compute_reward, terminated_fn=BitFlipping.compute_terminated)
    sampler = mr.AgentSampler(
        env.store,
        env.store.agents,
        gamma=args.gamma,
        hindsight=hindsight if args.hindsight else None,
        seed=args.seed,
        device="cpu",
    )
    q = nn.Sequential(nn.Linear(2 * args.bits, args.hidden), nn.ReLU(), nn.Linear(args.hidden, args.bits))
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), args.learning_rate, fused=True)

    curve = []
    with tqdm(total=args.steps, unit="step", mininterval=1) as bar:
        while (step := env.store.total_steps) < args.steps:
            curve.append([step, play(env, sampler, q, args.epsilon, None if curve else args.seed)])
            for _ in range(step // args.steps_per_update, env.store.total_steps // args.steps_per_update):
                batch = sampler.sample(args.batch_size)
                with torch.no_grad():
                    wanted = batch.reward + batch.discount * target(inputs(batch.next_obs)).amax(-1).clamp(max=0)
                optimizer.zero_grad()
                (q(inputs(batch.obs)).gather(-1, batch.action[:, None])[:, 0] - wanted).square().mean().backward()
                optimizer.step()
                with torch.no_grad():
                    for slow, fast in zip(target.parameters(), q.parameters(), strict=True):
                        slow.lerp_(fast, args.tau)
            bar.set_postfix_str(f"success {np.mean([r for _, r in curve[-100:]]):.0%}", refresh=False)
            bar.update(env.store.total_steps - step)

    trial = mr.record(BitFlipping(args.agents, args.bits), capacity=2)
    watcher, seeds = sampler.on(trial.store), evaluation_seeds(args.seed, args.eval_episodes)
    policies = {"greedy": 0, "random": 1}
    results = {
        name: np.array([play(trial, watcher, q, epsilon, s) for s in seeds]) for name, epsilon in policies.items()
    }
    report(args.out or Path("runs") / f"{'her' if args.hindsight else 'no-her'}-{args.seed}", curve, results, "success")


if __name__ == "__main__":
    main(tyro.cli(Args))
