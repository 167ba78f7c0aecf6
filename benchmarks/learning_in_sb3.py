"""Trains Stable-Baselines3's algorithms on their own buffer and on ours, and writes that table of docs/results.md.

python -m benchmarks.learning_in_sb3
"""

import functools
from pathlib import Path

import numpy as np
import torch
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.pages import replace_section
from marl_replay.integrations.sb3 import ReplayBuffer

SEEDS = (101, 102, 103)
EPISODES = 50
TASKS = {
    "SAC, Pendulum": ("Pendulum-v1", 10_000, functools.partial(SAC, learning_rate=1e-3)),
    "DQN, CartPole": (
        "CartPole-v1",
        50_000,
        functools.partial(  # The settings of the RL Baselines3 Zoo.
            DQN,
            learning_rate=2.3e-3,
            batch_size=64,
            buffer_size=100_000,
            learning_starts=1000,
            target_update_interval=10,
            train_freq=256,
            gradient_steps=128,
            exploration_fraction=0.16,
            exploration_final_eps=0.04,
            policy_kwargs={"net_arch": [256, 256]},
        ),
    ),
}


def greedy_return(task: str, buffer_class: type | None, seed: int) -> float:
    env_id, steps, algorithm = TASKS[task]
    model = algorithm("MlpPolicy", env_id, replay_buffer_class=buffer_class, seed=seed, device="cpu").learn(steps)
    mean, _ = evaluate_policy(model, make_vec_env(env_id, seed=1000 + seed), EPISODES)
    print(task, "on ours" if buffer_class else "on its own", f"with seed {seed}: {mean:.0f}", flush=True)
    return mean


def main() -> None:
    torch.set_num_threads(1)
    table = ["| Task | Steps | Its own buffer | Each seed | Ours | Each seed |", "|" + " --- |" * 6]
    for task, (_, steps, _) in TASKS.items():
        cells = [task, f"{steps:,}"]
        for buffer_class in (None, ReplayBuffer):
            returns = np.array([greedy_return(task, buffer_class, seed) for seed in SEEDS])
            cells.append(f"**{returns.mean():.0f}** ± {returns.std(ddof=1):.0f}")
            cells.append(", ".join(f"{own:.0f}" for own in returns))
        table.append(f"| {' | '.join(cells)} |")
    replace_section(Path(__file__).parents[1] / "docs/results.md", "sb3", "\n".join(table))


if __name__ == "__main__":
    main()
