"""MADDPG: each agent acts on its own observation, and its critic sees everyone's observations and actions.

python examples/maddpg.py
"""

import copy
from dataclasses import dataclass
from pathlib import Path

import mpe2  # noqa: F401  Registers the mpe/... ids.
import numpy as np
import pettingzoo
import torch
import tyro
from reporting import evaluation_seeds, report
from torch import nn
from tqdm import tqdm

import marl_replay as mr


@dataclass
class Args:
    env: str = "mpe/simple_speaker_listener-v4"
    """An mpe2 id. Its continuous actions lie between 0 and 1."""
    steps: int = 30_000
    seed: int = 0
    gamma: float = 0.9
    batch_size: int = 256
    steps_per_update: int = 8
    hidden: int = 64
    learning_rate: float = 3e-3
    tau: float = 0.02
    noise: float = 1.0
    """The deviation of the exploration noise, before the sigmoid."""
    warmup: int = 1_000
    eval_episodes: int = 200
    out: Path | None = None


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    layers = [nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(hidden, outputs))


class Networks(nn.Module):
    def __init__(self, store: mr.Store, hidden: int) -> None:
        super().__init__()
        sizes = {a: (store.observation_spaces[a].shape[0], store.action_spaces[a].shape[0]) for a in store.agents}
        self.actors = nn.ModuleDict({agent: mlp(seen, hidden, done) for agent, (seen, done) in sizes.items()})
        self.critics = nn.ModuleDict({agent: mlp(sum(map(sum, sizes.values())), hidden, 1) for agent in sizes})

    def value(self, agent: str, *inputs: torch.Tensor) -> torch.Tensor:
        return self.critics[agent](torch.cat(inputs, -1))[:, 0]


def critic_loss(batch: mr.Batch, nets: Networks, target: Networks) -> torch.Tensor:
    seen, done, seen_next = batch.flat("obs"), batch.flat("action"), batch.flat("next_obs")
    with torch.no_grad():
        next_actions = [target.actors[agent](batch[agent].next_obs).sigmoid() for agent in batch.agents]
        futures = torch.stack([target.value(agent, seen_next, *next_actions) for agent in batch.agents])
    values = torch.stack([nets.value(agent, seen, done) for agent in batch.agents])
    return (values - (batch.reward + batch.discount * futures))[batch.alive].square().mean()


def actor_loss(batch: mr.Batch, nets: Networks) -> torch.Tensor:
    seen, losses = batch.flat("obs"), []
    for agent in batch.agents:
        logits = nets.actors[agent](batch[agent].obs)
        actions = [logits.sigmoid() if other == agent else batch[other].action for other in batch.agents]
        # The penalty keeps the sigmoid from saturating, where its gradient would vanish.
        losses.append(1e-3 * logits.square().mean(-1) - nets.value(agent, seen, *actions))
    return torch.stack(losses)[batch.alive].mean()


@torch.no_grad()
def act(nets: Networks, observations: dict, noise: float) -> dict:
    logits = {agent: nets.actors[agent](torch.as_tensor(seen)) for agent, seen in observations.items()}
    return {agent: (z + noise * torch.randn_like(z)).sigmoid().numpy() for agent, z in logits.items()}


def evaluate(env: pettingzoo.ParallelEnv, policy, seeds: range) -> np.ndarray:
    returns = np.zeros(len(seeds))
    for episode, seed in enumerate(seeds):
        observations, _ = env.reset(seed=seed)
        while env.agents:
            observations, rewards, *_ = env.step(policy(observations))
            returns[episode] += np.mean(list(rewards.values()))
    return returns


def main(args: Args) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Idle units leave tiny numbers in Adam, which the processor is slow with.
    torch.manual_seed(args.seed)
    env = mr.record(pettingzoo.make("parallel", args.env, continuous_actions=True), capacity=2 * args.steps)
    sampler = mr.JointSampler(env.store, gamma=args.gamma, seed=args.seed, device="cpu")
    nets = Networks(env.store, args.hidden)
    target = copy.deepcopy(nets)
    critics, actors = (
        torch.optim.Adam(n.parameters(), args.learning_rate, fused=True) for n in (nets.critics, nets.actors)
    )

    curve, total = [], 0.0
    observations, _ = env.reset(seed=args.seed)
    for step in (bar := tqdm(range(args.steps), unit="step", mininterval=1)):
        observations, rewards, *_ = env.step(act(nets, observations, args.noise))
        total += np.mean(list(rewards.values()))
        if not env.agents:
            curve.append([step, total])
            bar.set_postfix_str(f"return {np.mean([r for _, r in curve[-100:]]):.2f}", refresh=False)
            (observations, _), total = env.reset(), 0.0
        if step >= args.warmup and step % args.steps_per_update == 0:
            batch = sampler.sample(args.batch_size)
            critics.zero_grad()
            critic_loss(batch, nets, target).backward()
            critics.step()
            actors.zero_grad()
            actor_loss(batch, nets).backward(inputs=list(nets.actors.parameters()))
            actors.step()
            with torch.no_grad():
                for slow, fast in zip(target.parameters(), nets.parameters(), strict=True):
                    slow.lerp_(fast, args.tau)

    trial, shapes = env.env, {agent: space.shape for agent, space in env.store.action_spaces.items()}
    policies = {
        "greedy": lambda seen: act(nets, seen, noise=0),
        "random": lambda seen: {agent: torch.rand(shapes[agent]).numpy() for agent in seen},
        "idle": lambda seen: {agent: np.zeros(shapes[agent], np.float32) for agent in seen},
    }
    seeds = evaluation_seeds(args.seed, args.eval_episodes)
    results = {name: evaluate(trial, policy, seeds) for name, policy in policies.items()}
    report(args.out or Path("runs") / f"maddpg-{args.env.replace('/', '-')}-{args.seed}", curve, results)


if __name__ == "__main__":
    main(tyro.cli(Args))
