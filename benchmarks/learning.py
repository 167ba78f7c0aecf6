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
SEEDS = (101, 102, 103)
"""No setting may be chosen with these in view. Tune on seeds below 100."""
KAZ = "--env butterfly/knights_archers_zombies-v11 --idle-action 5 --eval-episodes 100"
TWO_STEP = "qmix.py --env two-step --uniform --steps 4000"


@dataclass(frozen=True)
class Task:
    title: str
    command: str
    target: str
    holds: object
    """Whether one run's result, `{policy: (mean, standard error)}`, meets the target."""


def clearly_above(*baselines, errors=3):
    return lambda r: all(r["greedy"][0] - r[b][0] > errors * np.hypot(r["greedy"][1], r[b][1]) for b in baselines)


def between(low, high=np.inf):
    return lambda r: low <= r["greedy"][0] <= high


TASKS = {
    "train": Task("IDQN, simple_spread (make train)", "idqn.py", "3 s.e. above both", clearly_above("random", "idle")),
    "spread": Task("IDQN, simple_spread", "idqn.py --share --steps 240000", "-17 or better", between(-17)),
    "listener": Task(
        "IDQN, speaker_listener",
        "idqn.py --env mpe/simple_speaker_listener-v4 --steps 480000 --n-step 5 --gamma 0.8 --huber --hidden 128 "
        "--norm --learning-rate 5e-3 --capacity 50000 --explore 0.02 --final-epsilon 0.02",
        "-14 or better",
        between(-14),
    ),
    "zombies": Task(
        "IDQN, knights_archers_zombies",
        f"idqn.py {KAZ} --share --norm --steps 280000 --n-step 10 --gamma 0.97 --learning-rate 1e-3 --tau 0.05",
        "1.5 times random",
        lambda r: r["greedy"][0] >= 1.5 * r["random"][0],
    ),
    "qmix-two-step": Task("QMIX, two-step game", TWO_STEP, "8", between(8, 8)),
    "vdn-two-step": Task("VDN, two-step game", f"{TWO_STEP} --vdn", "7", between(7, 7)),
    "qmix": Task("QMIX, simple_spread", "qmix.py", "above idle", clearly_above("idle", errors=0)),
    "maddpg": Task("MADDPG, speaker_listener", "maddpg.py", "3 s.e. above both", clearly_above("random", "idle")),
    "her": Task("Bit flipping, hindsight", "her.py", "0.9 or more", between(0.9)),
    "no-her": Task("Bit flipping, no hindsight", "her.py --no-hindsight", "0.1 or less", between(0, 0.1)),
    "sac": Task("Late Pendulum, augmented", "delayed_sac.py", "-300 or better", between(-300)),
    "late-sac": Task(
        "Late Pendulum, late obs alone", "delayed_sac.py --no-augmented", "-500 or worse", between(-np.inf, -500)
    ),
    "self-play": Task("Tic-tac-toe self-play", "self_play.py", "0.85 or more", between(0.85)),
}


def train(task: Task, seed: int, out: Path) -> None:
    note = out / "run.json"
    if note.exists() and json.loads(note.read_text())["command"] == task.command:
        return
    script, *flags = task.command.split()
    before = os.times()
    subprocess.run([sys.executable, ROOT / "examples" / script, *flags, "--seed", str(seed), "--out", out], check=True)
    after = os.times()
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    note.write_text(json.dumps({"command": task.command, "seconds": seconds}))


def row(task: Task, folders: list[Path]) -> str:
    results = [json.loads((folder / "result.json").read_text()) for folder in folders]
    minutes = max(json.loads((folder / "run.json").read_text())["seconds"] for folder in folders) / 60
    greedy = np.array([result["greedy"] for result in results])
    digits = 0 if abs(greedy[0, 0]) > 100 else 1 if abs(greedy[0, 0]) > 5 else 2
    means = [
        f"{np.mean([r[name][0] for r in results]):.{digits}f}" if name in results[0] else ""
        for name in ("random", "idle")
    ]
    met = sum(bool(task.holds(result)) for result in results)
    cells = [
        task.title,
        f"**{greedy[:, 0].mean():.{digits}f}** ± {greedy[:, 0].std(ddof=1):.{digits}f}",
        ", ".join(f"{mean:.{digits}f} ({error:.{digits}f})" for mean, error in greedy),
        *means,
        task.target,
        f"{met} of {len(results)}" + ("" if met == len(results) else ", **missed**"),
        f"{minutes:.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def draw(axes, task: Task, folders: list[Path]) -> None:
    for seed, folder in zip(SEEDS, folders, strict=True):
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
    table = ["| Task | Result | Each seed (s.e.) | Random | Idle | Target | Met | Minutes |", "|" + " --- |" * 8]
    table += [row(TASKS[name], runs) for name, runs in folders.items()]
    commands = [f"python examples/{task.command}" for task in TASKS.values()]
    text = [*table, "", f"Measured on {hardware()}. The commands, row by row, each with `--seed 0`, `1` and `2`:"]
    replace_section(ROOT / "docs/results.md", "results", "\n".join([*text, "", "```sh", *commands, "```"]))

    figure = Figure(figsize=(13, 15), layout="tight")
    for place, (name, runs) in enumerate(folders.items(), 1):
        draw(figure.add_subplot(5, 3, place), TASKS[name], runs)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="lower center", ncols=2, bbox_to_anchor=(0.5, 0.08))
    figure.savefig(ROOT / "docs/images/learning.png", dpi=80)
    headline = Figure(figsize=(6.5, 3.2), layout="tight").subplots()
    draw(headline, TASKS["spread"], folders["spread"])
    headline.legend(ncols=2)
    headline.figure.savefig(ROOT / "docs/images/spread.png", dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TASKS, help="train these, and write nothing")
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS, choices=SEEDS, help="with --only")
    parser.add_argument("--runs", type=Path, default=ROOT / "runs/results")
    args = parser.parse_args()
    for name in args.only or TASKS:
        for seed in args.seeds if args.only else SEEDS:
            train(TASKS[name], seed, args.runs / f"{name}-{seed}")
    if not args.only:
        write_page({name: [args.runs / f"{name}-{seed}" for seed in SEEDS] for name in TASKS})


if __name__ == "__main__":
    main()
