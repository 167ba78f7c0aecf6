"""What `inspect` shows."""

from pathlib import Path
from typing import Any

import numpy as np

from marl_replay.common import require, size_in_words
from marl_replay.files import name_to_json
from marl_replay.rings import rows_between
from marl_replay.store import Store, ended_lives

Lives = dict[Any, tuple[int, np.ndarray]]
"""For each agent: its held steps, and the (return, length, terminated) of each life that is whole and has ended."""


def lives_of(store: Store) -> Lives:
    """Reads only the rows' headers, so a store of images takes no longer than another."""
    rings = store.rings
    found = {}
    for number, agent in enumerate(store.agents):
        steps = 0
        lives = []
        for lane, cursor in enumerate(rings.cursors[:, number]):
            header = rings.headers(rows_between(number, lane, cursor["tail"], cursor["head"]))
            starts, stops = ended_lives(header)
            totals = np.concatenate([[0], header["reward"].cumsum(dtype=np.float64)])
            lives.append(np.stack([totals[stops] - totals[starts], stops - starts, header["terminated"][stops - 1]], 1))
            steps += int(header["is_step"].sum())
        found[agent] = steps, np.concatenate(lives)
    return found


def _spread(values: np.ndarray) -> dict[str, float] | None:
    return {name: float(getattr(values, name)()) for name in ("mean", "std", "min", "max")} if len(values) else None


def summarise(store: Store, lives: Lives) -> dict[str, Any]:
    schema = store.rings.schema
    held = store.rings.rows_held.sum(0).tolist()
    agents = []
    for number, (agent, (steps, ended)) in enumerate(lives.items()):
        tables = {schema.records[number], *(column.table for column in schema.columns[number])}
        agents.append(
            {
                "name": name_to_json(agent),
                "label": repr(agent),
                "observation_space": str(schema.specs["obs"][number]),
                "action_space": str(schema.specs["action"][number]),
                "steps": steps,
                "episodes": len(ended),
                "terminated": int(ended[:, 2].sum()),
                "truncated": int((ended[:, 2] == 0).sum()),
                "return": _spread(ended[:, 0]),
                "length": _spread(ended[:, 1]),
                "bytes": held[number] * sum(table.dtype.itemsize for table in tables if not table.shared),
            }
        )
    shared = held[0] * sum(table.dtype.itemsize for table in schema.tables if table.shared)
    return {
        "steps": len(store),
        "total_steps": store.total_steps,
        "capacity": store.capacity,
        "lanes": store.lanes,
        "turn_based": store.turn_based,
        "state": store.state_space is not None,
        "extras": [str(name) for name in store.extra_spaces],
        "bytes": shared + sum(agent["bytes"] for agent in agents),
        "agents": agents,
    }


def as_text(facts: dict[str, Any]) -> str:
    traits = ["turn-based"] * facts["turn_based"] + ["global state"] * facts["state"]
    traits += [f"extra {name!r}" for name in facts["extras"]]
    head = f"{facts['steps']:,} steps held of {facts['total_steps']:,} recorded, capacity {facts['capacity']:,}"
    lanes = f"{facts['lanes']} lane{'s' * (facts['lanes'] > 1)}"
    table = [
        ["agent", "steps", "episodes", "terminated", "truncated", "return", "length", "memory", "action", "observation"]
    ]
    for agent in facts["agents"]:
        counts = [f"{agent[key]:,}" for key in ("steps", "episodes", "terminated", "truncated")]
        spreads = [f"{s['mean']:.4g} ± {s['std']:.3g}" if s else "-" for s in (agent["return"], agent["length"])]
        table.append(
            [
                agent["label"],
                *counts,
                *spreads,
                size_in_words(agent["bytes"]),
                agent["action_space"],
                agent["observation_space"],
            ]
        )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return "\n".join([", ".join([head, lanes, size_in_words(facts["bytes"]), *traits]), "", *lines])


def check_plot(file: Path) -> None:
    require("matplotlib.figure", "plot")
    formats = require("matplotlib.backend_bases", "plot").FigureCanvasBase.get_supported_filetypes()
    if not file.parent.is_dir() or (file.suffix and file.suffix[1:].lower() not in formats):
        raise ValueError(f"--plot must name an image, such as plot.png, in a folder that exists, but is {file}.")


def plot(lives: Lives, file: Path) -> None:
    figure = require("matplotlib.figure", "plot").Figure(figsize=(10, 4), layout="constrained")
    for column, (axes, label) in enumerate(zip(figure.subplots(1, 2), ("return", "length"), strict=True)):
        lines = [axes.plot(ended[:, column], ".-", linewidth=0.7, markersize=3)[0] for _, ended in lives.values()]
        axes.set(xlabel="episode", ylabel=label)
    if len(lives) <= 12:
        # Escaped, so that a name needs no font and is not read as a formula.
        names = [ascii(agent).replace("$", r"\$") for agent in lives]
        figure.legend(lines, names, loc="outside right upper")
    figure.savefig(file)
