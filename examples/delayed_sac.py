"""SAC on a Pendulum that is seen some steps late. The actor gets what it could know; the critic, true states.

python examples/delayed_sac.py [--no-augmented]
"""

import copy
from dataclasses import dataclass
from pathlib import Path

import gymnasium
import numpy as np
import torch
import tyro
from reporting import evaluation_seeds, report
from torch import nn
from tqdm import tqdm

import marl_replay as mr

SEEN, TORQUE = 3, 2.0


@dataclass
class Args:
    delay: int = 5
    augmented: bool = True
    """The actor sees its actions since the late observation too, and not that observation alone."""
    steps: int = 12_000
    seed: int = 0
    gamma: float = 0.98
    batch_size: int = 128
    hidden: int = 64
    learning_rate: float = 2e-3
    tau: float = 0.02
    temperature: float = 0.1
    warmup: int = 1_000
    eval_episodes: int = 50
    out: Path | None = None


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    layers = [nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(hidden, outputs))


class Actor(nn.Module):
    def __init__(self, args: Args) -> None:
        super().__init__()
        self.size = SEEN + args.delay * args.augmented  # An augmented observation begins with the late one.
        self.net = mlp(self.size, args.hidden, 2)

    def forward(self, augmented_obs: torch.Tensor, greedy: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        """An action and its log-probability, up to a constant."""
        mean, log_spread = self.net(augmented_obs[..., : self.size]).chunk(2, -1)
        log_spread, noise = log_spread.clamp(-5, 2), torch.randn_like(mean) * (not greedy)
        squashed = (mean + log_spread.exp() * noise).tanh()
        log_probability = -noise.square() / 2 - log_spread - (1 - squashed.square() + 1e-6).log()
        return TORQUE * squashed, log_probability[..., 0]


class Critics(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.twins = nn.ModuleList(mlp(SEEN + 1, hidden, 1) for _ in range(2))

    def forward(self, obs: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        inputs = torch.cat([obs, action], -1)
        return torch.stack([critic(inputs)[:, 0] for critic in self.twins])


@torch.no_grad()
def act(actor: Actor, observation: np.ndarray, greedy: bool) -> np.ndarray:
    return actor(torch.as_tensor(observation), greedy)[0].numpy()


def evaluate(env: gymnasium.Env, policy, seeds: range) -> np.ndarray:
    returns = np.zeros(len(seeds))
    for episode, seed in enumerate(seeds):
        (observation, _), over = env.reset(seed=seed), False
        while not over:
            observation, reward, _, over, _ = env.step(policy(observation))
            returns[episode] += reward
    return returns


def main(args: Args) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Idle units leave tiny numbers in Adam, which the processor is slow with.
    torch.manual_seed(args.seed)
    recorder = mr.record(gymnasium.make("Pendulum-v1"), capacity=2 * args.steps)
    env = mr.delay_observations(recorder, args.delay)
    sampler = mr.AgentSampler(recorder.store, delay=args.delay, gamma=args.gamma, seed=args.seed, device="cpu")
    actor, critics = Actor(args), Critics(args.hidden)
    target = copy.deepcopy(critics)
    for_actor, for_critics = (
        torch.optim.Adam(n.parameters(), args.learning_rate, fused=True) for n in (actor, critics)
    )

    curve, total = [], 0.0
    observation, _ = env.reset(seed=args.seed)
    env.action_space.seed(args.seed)
    for step in (bar := tqdm(range(args.steps), unit="step", mininterval=1)):
        action = env.action_space.sample() if step < args.warmup else act(actor, observation, greedy=False)
        observation, reward, _, over, _ = env.step(action)
        total += reward
        if over:
            curve.append([step, total])
            bar.set_postfix_str(f"return {np.mean([r for _, r in curve[-5:]]):.0f}", refresh=False)
            (observation, _), total = env.reset(), 0.0
        if step < args.warmup:
            continue

        batch = sampler.sample(args.batch_size)
        with torch.no_grad():
            next_action, surprise = actor(batch.next_augmented_obs)
            future = target(batch.next_obs, next_action).amin(0) - args.temperature * surprise
        for_critics.zero_grad()
        (critics(batch.obs, batch.action) - (batch.reward + batch.discount * future)).square().mean().backward()
        for_critics.step()
        action, surprise = actor(batch.augmented_obs)
        for_actor.zero_grad()
        (args.temperature * surprise - critics(batch.obs, action).amin(0)).mean().backward(
            inputs=list(actor.parameters())
        )
        for_actor.step()
        with torch.no_grad():
            for slow, fast in zip(target.parameters(), critics.parameters(), strict=True):
                slow.lerp_(fast, args.tau)

    trial = mr.delay_observations(gymnasium.make("Pendulum-v1"), args.delay)
    policies = {"greedy": lambda seen: act(actor, seen, greedy=True), "random": lambda _: env.action_space.sample()}
    seeds = evaluation_seeds(args.seed, args.eval_episodes)
    results = {name: evaluate(trial, policy, seeds) for name, policy in policies.items()}
    report(args.out or Path("runs") / f"sac-{'augmented' if args.augmented else 'late'}-{args.seed}", curve, results)


if __name__ == "__main__":
    main(tyro.cli(Args))
