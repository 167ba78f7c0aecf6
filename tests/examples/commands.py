"""The commands, with flags that make each example brief."""

import json
from pathlib import Path

from marl_replay.cli import main

OWN = "tests.examples.own"
BRIEF = {
    "idqn": "--steps 120 --warmup 40 --batch-size 16 --copies 2",
    "mappo": "--steps 120 --copies 2 --rollout 10 --hidden 16",
    "qmix": "--steps 120 --copies 2 --hidden 16 --batch-size 4",
    "recurrent_idqn": "--steps 120 --copies 2 --batch-size 4",
    "offline": "--teacher-steps 60 --dataset-steps 120 --updates 10 --online-steps 120 --batch-size 16 --copies 2",
    "maddpg": "--steps 120 --warmup 50 --batch-size 16",
    "delayed_sac": "--steps 120 --warmup 100 --batch-size 16",
    "her": "--steps 120 --batch-size 16",
    "self_play": "--steps 120 --batch-size 16",
    "apex_idqn": "--steps 200 --round-steps 50",
}


def brief(line):
    example, *flags = line.split()
    return [example, *BRIEF[example].split(), "--eval-episodes", "2", *flags]


def results(folder="run"):
    assert (Path(folder) / "curve.png").stat().st_size and (Path(folder) / "curve.csv").read_text().startswith("step,")
    return {name: mean for name, (mean, _) in json.loads((Path(folder) / "result.json").read_text()).items()}


def train(line, out="run"):
    assert main(["train", *brief(line), "--out", str(out)]) == 0
    return results(out)


def command(line):
    assert main(line.split()) == 0
