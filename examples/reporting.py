"""What an example leaves in its run's folder, and the episodes on which it is judged."""

import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure


def evaluation_seeds(seed: int, episodes: int) -> range:
    """The environment seeds that every policy of a run meets. Runs with different seeds share none."""
    first = 1_000_000 * (seed + 1)
    return range(first, first + episodes)


def report(out: Path, curve: list, results: dict[str, np.ndarray], measure: str = "return") -> None:
    """Write the training curve, `[step, value]`, and each policy's mean and standard error over its episodes."""
    out.mkdir(parents=True, exist_ok=True)
    np.savetxt(out / "curve.csv", np.reshape(curve, (-1, 2)), "%.7g", ",", header=f"step,{measure}", comments="")
    summary = {name: [values.mean(), values.std(ddof=1) / len(values) ** 0.5] for name, values in results.items()}
    (out / "result.json").write_text(json.dumps(summary))
    axes = Figure(layout="tight").subplots(subplot_kw={"title": out.name, "xlabel": "steps", "ylabel": measure})
    chunks = np.array_split(curve, min(len(curve), 50)) if curve else []
    axes.plot(*np.reshape([chunk.mean(0) for chunk in chunks], (-1, 2)).T)
    axes.figure.savefig(out / "curve.png")
    for name, (mean, error) in summary.items():
        print(f"{name:>7}: {mean:.2f} ± {error:.2f}")
