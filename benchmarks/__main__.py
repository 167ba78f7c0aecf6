"""Times marl-replay beside its peers, interleaved on one core. Prints the ratios and writes them as JSON.

python -m benchmarks [--only NAME ...] [--docs] [--check]
"""

import argparse
import dataclasses
import importlib
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks.pages import hardware, replace_section
from benchmarks.timing import OURS, Row

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "runs/bench"
PARTS = {
    **dict.fromkeys(("independent", "joint", "priorities", "sequences", "options", "choosing", "pixels"), "sampling"),
    "episodes": "episodes",
    "rollouts": "rollouts",
    "hindsight": "hindsight",
    **dict.fromkeys(("real_steps", "real_batches"), "adding"),
    "recorders": "recorders",
    "classic": "classic",
    "checkpoints": "checkpoints",
    **dict.fromkeys(("add", "recording", "saving", "first_batch"), "writing"),
    **dict.fromkeys(("arrays", "mixing", "simulator"), "offline"),
    **dict.fromkeys(("sb3", "torchrl", "agilerl"), "trainers"),
    **dict.fromkeys(("sharing", "side_by_side", "waiting"), "processes"),
    "shards": "shards",
    "gpu": "gpu",
}
ON_THE_HOST = [name for name in PARTS if name != "gpu"]
ON_ALL_CORES = ("side_by_side", "waiting", "shards", "gpu")
AGILERL_PYTHON = ROOT / ".venv/agilerl/bin/python"
"""AgileRL's pins exclude the other peers, so `make bench` gives it an environment of its own."""
LIBRARIES = (
    "numpy",
    "numba",
    "torch",
    "cpprb",
    "stable-baselines3",
    "torchrl",
    "tianshou",
    "flashbax",
    "jax",
    "ray",
    "vmas",
)
_MARKERS = {"cpprb": "o", "SB3": "s", "TorchRL": "D", "Tianshou": "^", "Flashbax": "v", "padded NumPy": "x"}
ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "JAX_PLATFORMS": "cpu",
    "JAX_CPU_ENABLE_ASYNC_DISPATCH": "0",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1",
    "SDL_VIDEODRIVER": "dummy",
    "WANDB_MODE": "disabled",
}


def run_part(name: str, out: Path) -> None:
    process = psutil.Process()
    if name not in ON_ALL_CORES and hasattr(process, "cpu_affinity"):
        process.cpu_affinity(process.cpu_affinity()[-1:])
    rows = []
    for row in getattr(importlib.import_module(f"benchmarks.{PARTS[name]}"), name)():
        print("  ".join(row.cells()).replace("**", ""), flush=True)
        rows.append(dataclasses.asdict(row))
    out.write_text(json.dumps(rows))


def table_of(rows: list[Row], machine: str) -> str:
    lines = ["| Work | Result | Measured |", "| --- | --- | --- |"]
    lines += [f"| {' | '.join(row.cells())} |" for row in rows]
    return "\n".join([*lines, "", machine])


def draw_chart(rows: list[Row]) -> None:
    from matplotlib.figure import Figure

    raced = [row for row in rows if row.meaning.startswith("times as fast") and ", of " not in row.work]
    raced = [row for row in raced if not row.work.startswith(("In ", "Two "))]
    axes = Figure(figsize=(9, 1 + 0.22 * len(raced)), layout="constrained").subplots()
    for peer, marker in _MARKERS.items():
        points = [(row.measured[peer] / row.measured[OURS], -y) for y, row in enumerate(raced) if peer in row.measured]
        axes.scatter(*zip(*points, strict=True), marker=marker, label=peer, zorder=2)
    axes.axvline(1, color="black", label=OURS)
    axes.set(xscale="log", xlabel="time per call, as a multiple of ours")
    axes.set_yticks(range(0, -len(raced), -1), [row.work.replace("`", "") for row in raced])
    axes.grid(axis="y", alpha=0.3)
    axes.figure.legend(loc="outside upper center", ncols=7, columnspacing=1)
    axes.figure.savefig(ROOT / "docs/images/performance.png", dpi=100)


def read_rows(names: Iterable[str]) -> list[Row]:
    """The newest figures of these parts."""
    files = [FOLDER / f"{name}.json" for name in names]
    return [Row(**row) for file in files if file.exists() for row in json.loads(file.read_text())]


def versions() -> dict[str, str]:
    installed = {package.name.lower().replace("_", "-"): package.version for package in metadata.distributions()}
    found = {name: installed[name] for name in LIBRARIES if name in installed}
    if AGILERL_PYTHON.exists():
        ask = [AGILERL_PYTHON, "-c", "import importlib.metadata as m; print(m.version('agilerl'), end='')"]
        found["agilerl"] = subprocess.run(ask, check=True, capture_output=True, text=True).stdout
    return found


def write_docs(names: list[str]) -> None:
    """The figures of a GPU are from another machine than the others, so they have a table of their own."""
    page = ROOT / "docs/performance.md"
    machine = f"{hardware()}, with {', '.join(f'{name} {version}' for name, version in versions().items())}."
    if "gpu" in names:
        import torch

        table = table_of(read_rows(["gpu"]), f"Measured on one {torch.cuda.get_device_name()} and {machine}")
        replace_section(page, "gpu", table)
    if names != ["gpu"]:
        rows = [row for row in read_rows(ON_THE_HOST) if ", of " not in row.work]  # Those repeat the row above.
        replace_section(page, "table", table_of(rows, f"Measured on {machine}"))
        draw_chart(rows)


def check(rows: list[Row]) -> None:
    for row in rows:
        if row.verdict():
            print(f"{row.work}: {row.value:.3g} {row.meaning}; {row.verdict()}")
    if missed := sum(row.met is False for row in rows):
        sys.exit(f"Targets missed: {missed}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=ON_THE_HOST, help="by default, all but gpu")
    parser.add_argument("--docs", action="store_true", help="also rewrite the table and chart of docs/performance.md")
    parser.add_argument("--check", action="store_true", help="also judge each figure, and fail if a target is missed")
    parser.add_argument("--part", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.part:
        return run_part(args.part[0], Path(args.part[1]))

    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in args.only:  # A process each, so that one part's gigabytes are gone before the next begins.
        python = AGILERL_PYTHON if name == "agilerl" else sys.executable
        command = [python, "-W", "ignore", "-m", "benchmarks", "--part", name, FOLDER / f"{name}.json"]
        subprocess.run(command, check=True, env={**os.environ, **ONE_THREAD}, cwd=ROOT)
    results = [{**dataclasses.asdict(row), "met": row.met} for row in read_rows(PARTS)]
    summary = {"hardware": hardware(), "versions": versions(), "results": results}
    (ROOT / "runs/bench.json").write_text(json.dumps(summary, indent=1))
    print("Wrote runs/bench.json.")
    if args.docs:
        write_docs(args.only)
    if args.check:
        check(read_rows(args.only))


if __name__ == "__main__":
    main()
