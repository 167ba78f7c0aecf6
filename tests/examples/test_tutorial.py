"""The tutorial, followed step by step."""

import shlex
import sys
from pathlib import Path

from PIL import Image

from marl_replay.cli import main
from tests.examples.commands import results
from tests.pages import blocks

PAGE = "docs/tutorial.md"


def commands():
    lines = "".join(blocks(PAGE, "sh")).splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith("marl-replay")]


def test_the_couriers_learn_and_the_code_runs():
    environment, *programs = blocks(PAGE, "py")
    Path("couriers.py").write_text(environment)

    for flags in commands():
        assert main([*flags, "--steps", "100"] if "runs/larger" in flags else flags) == 0
    exec("".join(programs), {})
    del sys.modules["couriers"]

    result = results("runs/couriers")
    assert result["greedy"] > 0.7 and max(result["random"], result["idle"]) < 0
    assert Image.open("couriers.gif").size == (240, 240)
