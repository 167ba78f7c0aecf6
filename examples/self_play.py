"""One masked DQN plays both seats of a turn-based game, and learns from both players' steps.

python examples/self_play.py [--env classic/connect_four-v3]
"""

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pettingzoo
import torch
import tyro
from gymnasium import spaces
from reporting import evaluation_seeds, report
from torch import nn
from tqdm import tqdm

import marl_replay as mr


@dataclass
class Args:
    env: str = "classic/tictactoe-v3"
    steps: int = 40_000
    """Moves, of both players."""
    seed: int = 0
    gamma: float = 0.9
    batch_size: int = 128
    hidden: int = 128
    learning_rate: float = 1e-3
    tau: float = 0.02
    epsilon: float = 0.4
    eval_episodes: int = 1_000
    out: Path | None = None
    save: bool = False
    """Also save the store, in the run's folder."""


def best(q: nn.Module, board: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return q(board.float()).masked_fill(~mask, -torch.inf).argmax(-1)


@torch.no_grad()
def play(env: pettingzoo.AECEnv, q: nn.Module, epsilons: list[float], random: np.random.Generator) -> list[float]:
    """One game, in which each seat moves at random with its own probability. Returns the seats' outcomes."""
    env.reset(seed=int(random.integers(2**31)))
    outcomes = [0.0, 0.0]
    for player in env.agent_iter():
        seat = env.possible_agents.index(player)
        seen, outcomes[seat], terminated, truncated, _ = env.last()
        if terminated or truncated:
            env.step(None)
        elif random.random() < epsilons[seat]:
            env.step(random.choice(np.flatnonzero(seen["action_mask"])))
        else:
            env.step(best(q, torch.tensor(seen["observation"])[None], torch.tensor(seen["action_mask"] != 0)).item())
    return outcomes


def wins(env: pettingzoo.AECEnv, q: nn.Module, epsilon: float, games: range) -> np.ndarray:
    """Whether each game against random legal play was won, changing seats every game."""
    random, seats = np.random.default_rng(games.start), ([epsilon, 1], [1, epsilon])
    return np.array([play(env, q, seats[game % 2], random)[game % 2] > 0 for game in games])


def main(args: Args) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Idle units leave tiny numbers in Adam, which the processor is slow with.
    torch.manual_seed(args.seed)
    random = np.random.default_rng(args.seed)
    trial = pettingzoo.make("aec", args.env)
    env = mr.record(pettingzoo.make("aec", args.env), capacity=args.steps + 100)
    sampler = mr.AgentSampler(env.store, env.possible_agents, gamma=args.gamma, seed=args.seed, device="cpu")
    player = env.possible_agents[0]
    size, moves = (spaces.flatdim(env.observation_space(player)["observation"]), int(env.action_space(player).n))
    hidden = [nn.Linear(size, args.hidden), nn.ReLU(), nn.Linear(args.hidden, args.hidden), nn.ReLU()]
    q = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(args.hidden, moves))
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), args.learning_rate, fused=True)

    curve = []
    with tqdm(total=args.steps, unit="move", mininterval=1) as bar:
        while (step := env.store.total_steps) < args.steps:
            if step >= len(curve) * args.steps / 20:
                curve.append([step, wins(trial, q, 0, range(min(args.eval_episodes, 100))).mean()])
                bar.set_postfix_str(f"wins {curve[-1][1]:.0%}", refresh=False)
            play(env, q, [args.epsilon] * 2, random)
            batch = sampler.sample(args.batch_size)  # next_obs is the same player's next turn.
            with torch.no_grad():
                board = batch.next_obs["observation"]
                future = target(board.float()).gather(-1, best(q, board, batch.next_action_mask)[:, None])[:, 0]
            values = q(batch.obs["observation"].float()).gather(-1, batch.action[:, None])[:, 0]
            optimizer.zero_grad()
            (values - (batch.reward + batch.discount * future)).square().mean().backward()
            optimizer.step()
            with torch.no_grad():
                for slow, fast in zip(target.parameters(), q.parameters(), strict=True):
                    slow.lerp_(fast, args.tau)
            bar.update(env.store.total_steps - step)

    out = args.out or Path("runs") / f"self-play-{args.env.replace('/', '-')}-{args.seed}"
    games = evaluation_seeds(args.seed, args.eval_episodes)
    results = {name: wins(trial, q, epsilon, games) for name, epsilon in (("greedy", 0), ("random", 1))}
    report(out, curve, results, "wins")
    if args.save:
        env.store.save(out / "store")


if __name__ == "__main__":
    main(tyro.cli(Args))
