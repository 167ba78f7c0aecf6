"""Trains every example on three seeds, and writes the table and the curves of docs/results.md.

python -m benchmarks.learning [--only NAME ...]

A run that has finished with the same command is not repeated; delete runs/results to start afresh.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.pages import hardware, replace_section

ROOT = Path(__file__).parents[1]
TRAIN = [sys.executable, "-m", "marl_replay", "train"]
ZOMBIES = "--env butterfly/knights_archers_zombies-v11 --idle-action 5 --eval-episodes 100"
TWO_STEP = "qmix --env two-step --uniform --steps 4000 --hidden 32 --updates-per-episode 1"


@dataclass(frozen=True)
class Task:
    title: str
    command: str
    seeds: tuple[int, ...] = (101, 102, 103)
    """Tune on seeds below 100. If a result makes you change the settings, report on new seeds."""
    others: tuple[tuple[str, str], ...] = ()
    """Further results of the same runs, each as its key and the title of its row."""


TASKS = {
    "mappo": Task("MAPPO, simple_spread", "mappo", seeds=(104, 105, 106)),
    "mappo-zombies": Task(
        "MAPPO, knights_archers_zombies",
        f"mappo {ZOMBIES} --steps 280000 --gamma 0.97 --lam 0.9 --copies 16 --rollout 32 --batch-size 512 "
        "--epochs 4 --learning-rate 1e-3 --hidden 64",
        seeds=(104, 105, 106),
    ),
    "vdn": Task("VDN, simple_spread", "qmix --vdn --no-recurrent --steps 600000"),
    "foraging": Task(
        "QMIX, Level-Based Foraging",
        "qmix --env Foraging-2s-8x8-2p-2f-coop-v3 --steps 700000 --explore 0.25 --hidden 64 --batch-size 32 "
        "--updates-per-episode 0.5 --copies 32 --gamma 0.97 --lam 0.5 --tau 0.03 --reward-scale 10 --capacity 250000 "
        "--learning-rate 2e-3 --final-epsilon 0.05",
    ),
    "qmix-two-step": Task("QMIX, two-step game", TWO_STEP),
    "vdn-two-step": Task("VDN, two-step game", f"{TWO_STEP} --vdn"),
    "recall": Task("Recurrent IDQN, Recall", "recurrent_idqn"),
    "no-recall": Task("IDQN, Recall", "idqn --env marl_replay.envs:Recall --steps 60000"),
    "train": Task("IDQN, simple_spread (make train)", "idqn"),
    "spread": Task("IDQN, simple_spread", "idqn --share --identify --norm --hidden 128 --steps 620000"),
    "listener": Task(
        "IDQN, speaker_listener",
        "idqn --env mpe/simple_speaker_listener-v4 --steps 480000 --n-step 5 --gamma 0.8 --huber --hidden 128 "
        "--norm --learning-rate 5e-3 --capacity 50000 --explore 0.02 --final-epsilon 0.02",
    ),
    "zombies": Task(
        "IDQN, knights_archers_zombies",
        f"idqn {ZOMBIES} --share --norm --steps 160000 --n-step 10 --gamma 0.97 --learning-rate 1e-3 --tau 0.05",
    ),
    "offline": Task(
        "CQL, simple_spread",
        "offline --eval-episodes 1000",
        others=(("dataset", "… the dataset that it learns from"), ("online", "… after going on online")),
    ),
    "apex": Task("Ape-X on Ray, simple_spread", "apex_idqn"),
    "maddpg": Task("MADDPG, speaker_listener", "maddpg"),
    "her": Task("Bit flipping, hindsight", "her"),
    "no-her": Task("Bit flipping, no hindsight", "her --no-hindsight"),
    "sac": Task("Late Pendulum, augmented", "delayed_sac"),
    "late-sac": Task("Late Pendulum, late obs alone", "delayed_sac --no-augmented"),
    "self-play": Task("Tic-tac-toe self-play", "self_play"),
}


def train(task: Task, seed: int, out: Path) -> None:
    note = out / "run.json"
    if note.exists() and json.loads(note.read_text())["command"] == task.command:
        return
    before = os.times()
    subprocess.run([*TRAIN, *task.command.split(), "--seed", str(seed), "--out", out], check=True)
    after = os.times()
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    note.write_text(json.dumps({"command": task.command, "seconds": seconds, "hardware": hardware()}))


def rows(task: Task, folders: list[Path]) -> list[str]:
    results = [json.loads((folder / "result.json").read_text()) for folder in folders]
    minutes = max(json.loads((folder / "run.json").read_text())["seconds"] for folder in folders) / 60
    size = abs(results[0]["greedy"][0])
    digits = 0 if size > 100 else 1 if size > 5 else 2

    def figures(key: str) -> list[str]:
        by_seed = np.array([result[key] for result in results])
        return [
            f"**{by_seed[:, 0].mean():.{digits}f}** ± {by_seed[:, 0].std(ddof=1):.{digits}f}",
            ", ".join(f"{mean:.{digits}f} ({error:.{digits}f})" for mean, error in by_seed),
        ]

    baselines = [
        f"{np.mean([r[name][0] for r in results]):.{digits}f}" if name in results[0] else ""
        for name in ("random", "idle")
    ]
    lines = [[task.title, *figures("greedy"), *baselines, f"{minutes:.1f}"]]
    lines += [[title, *figures(key), "", "", ""] for key, title in task.others]
    return [f"| {' | '.join(cells)} |" for cells in lines]


def draw(axes, task: Task, folders: list[Path]) -> None:
    for seed, folder in zip(task.seeds, folders, strict=True):
        curve = np.loadtxt(folder / "curve.csv", delimiter=",", skiprows=1)
        axes.plot(
            *np.transpose([chunk.mean(0) for chunk in np.array_split(curve, min(len(curve), 30))]), label=f"seed {seed}"
        )
    result = json.loads((folders[0] / "result.json").read_text())
    for name, style in (("random", ":"), ("idle", "--")):
        if name in result:
            axes.axhline(result[name][0], color="grey", linestyle=style, label=name)
    axes.set(title=task.title, xlabel="steps", ylabel=(folders[0] / "curve.csv").read_text().split()[0].split(",")[1])
    axes.locator_params(axis="x", nbins=4)


def write_page(folders: dict[str, list[Path]]) -> None:
    table = ["| Task | Result | Each seed (s.e.) | Random | Idle | Minutes |", "|" + " --- |" * 6]
    table += [row for name, runs in folders.items() for row in rows(TASKS[name], runs)]
    commands = [f"marl-replay train {task.command} --seed {task.seeds[0]}" for task in TASKS.values()]
    machines = {json.loads((run / "run.json").read_text())["hardware"] for runs in folders.values() for run in runs}
    text = [*table, "", f"Measured on {'; and on '.join(sorted(machines))}."]
    text += ["", "The commands, row by row. Each row is of the seed shown and the next two."]
    replace_section(ROOT / "docs/results.md", "results", "\n".join([*text, "", "```sh", *commands, "```"]))

    figure = Figure(figsize=(15, 14), layout="constrained")
    for place, (name, runs) in enumerate(folders.items(), 1):
        draw(figure.add_subplot(5, 4, place), TASKS[name], runs)
    lines, labels = figure.axes[0].get_legend_handles_labels()
    labels[:3] = ["first seed", "second seed", "third seed"]
    figure.legend(lines, labels, loc="outside upper center", ncols=len(labels))
    figure.savefig(ROOT / "docs/images/learning.png", dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TASKS, help="train these, and write nothing")
    parser.add_argument("--seeds", nargs="+", type=int, help="with --only; by default each task's own")
    parser.add_argument("--runs", type=Path, default=ROOT / "runs/results")
    args = parser.parse_args()
    for name in args.only or TASKS:
        for seed in args.seeds if args.only and args.seeds else TASKS[name].seeds:
            train(TASKS[name], seed, args.runs / f"{name}-{seed}")
    if not args.only:
        write_page({name: [args.runs / f"{name}-{seed}" for seed in task.seeds] for name, task in TASKS.items()})


if __name__ == "__main__":
    main()
