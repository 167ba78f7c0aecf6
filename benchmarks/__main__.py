"""Times marl-replay beside its peers, interleaved on one core. Prints the ratios and writes them as JSON.

python -m benchmarks [--only NAME ...] [--docs]
"""

import argparse
import dataclasses
import importlib
import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from benchmarks.pages import hardware, replace_section
from benchmarks.timing import OURS, Row

ROOT = Path(__file__).parents[1]
PARTS = {
    **dict.fromkeys(("independent", "joint", "priorities", "sequences", "options", "choosing", "pixels"), "sampling"),
    "hindsight": "hindsight",
    **dict.fromkeys(("add", "recording", "saving", "first_batch"), "writing"),
    **dict.fromkeys(("arrays", "mixing", "simulator"), "offline"),
    **dict.fromkeys(("sb3", "torchrl", "agilerl"), "trainers"),
    **dict.fromkeys(("sharing", "side_by_side", "waiting"), "processes"),
    "shards": "shards",
}
ON_ALL_CORES = ("side_by_side", "waiting", "shards")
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


def write_docs(rows: list[Row], versions: dict[str, str]) -> None:
    from matplotlib.figure import Figure

    table = ["| Work | Result | Target | Met | Measured |", "| --- | --- | --- | --- | --- |"]
    for row in rows:  # A row for some of the peers repeats the times of the row above.
        table.append(f"| {' | '.join([*row.cells()[:-1], 'as above'] if ', of ' in row.work else row.cells())} |")
    machine = f"Measured on {hardware()}, with {', '.join(f'{name} {version}' for name, version in versions.items())}."
    replace_section(ROOT / "docs/performance.md", "table", "\n".join([*table, "", machine]))

    raced = [row for row in rows if row.meaning.startswith("times as fast") and ", of " not in row.work]
    raced = [row for row in raced if not row.work.startswith(("In ", "Two "))]
    axes = Figure(figsize=(8, 4.8), layout="constrained").subplots()
    for peer, marker in zip(("cpprb", "SB3", "TorchRL", "Tianshou", "Flashbax"), "osD^v", strict=True):
        points = [(row.measured[peer] / row.measured[OURS], -y) for y, row in enumerate(raced) if peer in row.measured]
        axes.scatter(*zip(*points, strict=True), marker=marker, label=peer, zorder=2)
    axes.axvline(1, color="black", label=OURS)
    axes.set(xscale="log", xlabel="time per call, as a multiple of ours")
    axes.set_yticks(range(0, -len(raced), -1), [row.work.replace("`", "") for row in raced])
    axes.grid(axis="y", alpha=0.3)
    axes.figure.legend(loc="outside upper center", ncols=6, columnspacing=1)
    axes.figure.savefig(ROOT / "docs/images/performance.png", dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--docs", action="store_true", help="also rewrite the table and chart of docs/performance.md")
    parser.add_argument("--part", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.part:
        return run_part(args.part[0], Path(args.part[1]))

    folder = ROOT / "runs/bench"
    folder.mkdir(parents=True, exist_ok=True)
    for name in args.only:  # A process each, so that one part's gigabytes are gone before the next begins.
        python = AGILERL_PYTHON if name == "agilerl" else sys.executable
        command = [python, "-W", "ignore", "-m", "benchmarks", "--part", name, folder / f"{name}.json"]
        subprocess.run(command, check=True, env={**os.environ, **ONE_THREAD}, cwd=ROOT)
    parts = [folder / f"{name}.json" for name in PARTS]
    rows = [Row(**row) for part in parts if part.exists() for row in json.loads(part.read_text())]
    versions = {name: importlib.metadata.version(name) for name in LIBRARIES}
    ask = [AGILERL_PYTHON, "-c", "import importlib.metadata as m; print(m.version('agilerl'), end='')"]
    if (folder / "agilerl.json").exists():
        versions["agilerl"] = subprocess.run(ask, check=True, capture_output=True, text=True).stdout
    results = [{**dataclasses.asdict(row), "met": row.met} for row in rows]
    (ROOT / "runs/bench.json").write_text(
        json.dumps({"hardware": hardware(), "versions": versions, "results": results}, indent=1)
    )
    print("Wrote runs/bench.json.")
    if args.docs:
        write_docs(rows, versions)


if __name__ == "__main__":
    main()
