"""Trains Stable-Baselines3's algorithms on their own buffer and on ours, and writes that table of docs/results.md.

python -m benchmarks.learning_in_sb3
"""

import functools
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.pages import replace_section
from marl_replay.integrations.sb3 import ReplayBuffer

SEEDS = (104, 105, 106)
EPISODES = 50
CHECKPOINTS = 25
CHOOSING_EPISODES = 10
BUFFERS = {"its own": None, "ours": ReplayBuffer}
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


def greedy_returns(task: str, buffer: str, seed: int) -> tuple[float, float]:
    """Of the best checkpoint and of the last one, on other episodes than those that chose the best."""
    torch.set_num_threads(1)
    env_id, steps, algorithm = TASKS[task]
    model = algorithm("MlpPolicy", env_id, replay_buffer_class=BUFFERS[buffer], seed=seed, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        keep_best = EvalCallback(
            make_vec_env(env_id, CHOOSING_EPISODES, seed=2000 + seed),
            n_eval_episodes=CHOOSING_EPISODES,
            eval_freq=steps // CHECKPOINTS,
            best_model_save_path=folder,
            verbose=0,
        )
        model.learn(steps, callback=keep_best)
        best_model = type(model).load(Path(folder) / "best_model.zip", device="cpu")
    best, _ = evaluate_policy(best_model, make_vec_env(env_id, seed=1000 + seed), EPISODES)
    last, _ = evaluate_policy(model, make_vec_env(env_id, seed=1000 + seed), EPISODES)
    print(f"{task}, {buffer}, seed {seed}: best {best:.0f}, last {last:.0f}", flush=True)
    return best, last


def main() -> None:
    table = ["| Task | Steps | Buffer | Best checkpoint | Each seed | Last step | Each seed |", "|" + " --- |" * 7]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        runs = {
            (task, buffer): [pool.submit(greedy_returns, task, buffer, seed) for seed in SEEDS]
            for task in TASKS
            for buffer in BUFFERS
        }
    for (task, buffer), seeds in runs.items():
        cells = [task, f"{TASKS[task][1]:,}", buffer]
        for returns in np.transpose([seed.result() for seed in seeds]):
            cells.append(f"**{returns.mean():.0f}** ± {returns.std(ddof=1):.0f}")
            cells.append(", ".join(f"{own:.0f}" for own in returns))
        table.append(f"| {' | '.join(cells)} |")
    replace_section(Path(__file__).parents[1] / "docs/results.md", "sb3", "\n".join(table))


if __name__ == "__main__":
    main()
