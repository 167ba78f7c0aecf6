"""What `inspect` shows."""

from typing import Any, NamedTuple

import numpy as np

from marl_replay.common import size_in_words
from marl_replay.files import name_to_json
from marl_replay.rings import Reader, rows_between
from marl_replay.store import Store, ended_lives

_ENDED = np.dtype([("return", np.float64), ("length", np.int64), ("terminated", bool), ("end", np.int64)])


class AgentLives(NamedTuple):
    steps: int
    """All that are held."""
    ended: np.ndarray
    """Each life that is whole and has ended. `end` is the count of its final row, the only clock that lanes have."""


Lives = dict[Any, AgentLives]


def lives_of(store: Store) -> Lives:
    """Reads only the rows' headers, so a store of images takes no longer than another."""
    reader = Reader(store.rings)
    found = {}
    for number, agent in enumerate(store.agents):
        steps = 0
        by_lane = []
        reader.refresh()
        for lane, cursor in enumerate(reader.cursors[:, number]):
            header = reader.headers(rows_between(number, lane, cursor["tail"], cursor["head"] - 1))
            oldest = reader.oldest_intact(lane)[number]  # Another program may be writing.
            header = header[oldest - cursor["tail"] :]
            starts, stops = ended_lives(header)
            totals = np.concatenate([[0], header["reward"].cumsum(dtype=np.float64)])
            ended = np.empty(len(starts), _ENDED)
            ended["return"] = totals[stops] - totals[starts]
            ended["length"] = stops - starts
            ended["terminated"] = header["terminated"][stops - 1]
            ended["end"] = oldest + stops
            by_lane.append(ended)
            steps += int(header["is_step"].sum())
        found[agent] = AgentLives(steps, np.concatenate(by_lane))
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
                "terminated": int(ended["terminated"].sum()),
                "truncated": int((~ended["terminated"]).sum()),
                "return": _spread(ended["return"]),
                "length": _spread(ended["length"]),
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
