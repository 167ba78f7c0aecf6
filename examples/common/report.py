"""The curve and the results of a run, as files and as text."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

Summary = dict[str, list[float]]
"""For each policy, its mean score and the standard error of that."""


def summarise(scores: np.ndarray) -> list[float]:
    error = scores.std(ddof=1) / len(scores) ** 0.5 if len(scores) > 1 else np.nan
    return [float(scores.mean()), float(error)]


def write_curve(folder: Path, curve: list[list[float]], summary: Summary, measure: str) -> None:
    points = np.reshape(curve, (-1, 2))
    np.savetxt(folder / "curve.csv", points, "%.7g", ",", header=f"step,{measure}", comments="")

    figure = Figure(layout="tight")
    axes = figure.add_subplot(title=folder.name, xlabel="steps", ylabel=measure)
    chunks = np.array_split(points, min(len(points), 50)) if curve else []
    axes.plot(*np.reshape([chunk.mean(0) for chunk in chunks], (-1, 2)).T, label="training")
    for colour, (name, (mean, _)) in enumerate(summary.items(), 1):
        axes.axhline(mean, color=f"C{colour}", linestyle="--", label=name)
    axes.legend()
    figure.savefig(folder / "curve.png")


def print_results(summary: Summary) -> None:
    width = max(7, *map(len, summary))
    for name, (mean, error) in summary.items():
        print(f"{name:>{width}}: {mean:.2f} ± {error:.2f}")
