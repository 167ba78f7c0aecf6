"""Names, spaces and schemas as plain JSON."""

import json
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_replay.common import whole_number
from marl_replay.schema import MOST_NESTING, Schema, discrete_space


def name_to_json(name: Any) -> Any:
    if isinstance(name, np.generic):
        name = name.item()
    if isinstance(name, tuple):
        return [name_to_json(part) for part in name]
    if isinstance(name, frozenset):
        return {"frozenset": sorted((name_to_json(part) for part in name), key=repr)}
    if isinstance(name, bytes):
        return {"bytes": name.hex()}
    if name is None or isinstance(name, str | int | float):
        return name
    raise ValueError(
        f"The name {name!r} cannot be written without pickle: use strings, numbers, bytes or tuples of them."
    )


def name_from_json(value: Any) -> Any:
    if isinstance(value, dict):
        return bytes.fromhex(value["bytes"]) if "bytes" in value else frozenset(name_from_json(value["frozenset"]))
    return tuple(map(name_from_json, value)) if isinstance(value, list) else value


def _bound_to_json(bound: np.ndarray) -> Any:
    """One number if all are equal. Infinities are the strings "inf" and "-inf", which JSON lacks."""
    flat = bound.ravel()
    values = [v if np.isfinite(v) else str(v) for v in (flat[:1] if (flat == flat[:1]).all() else flat).tolist()]
    return values[0] if len(values) == 1 else values


def space_to_json(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": [[name_to_json(k), space_to_json(v)] for k, v in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [space_to_json(part) for part in space.spaces]}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    dtype = np.dtype(space.dtype).name
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist(), "dtype": dtype}
    low, high = _bound_to_json(space.low), _bound_to_json(space.high)
    return {"type": "Box", "shape": list(space.shape), "dtype": dtype, "low": low, "high": high}


def space_from_json(data: dict[str, Any], depth: int = 0) -> spaces.Space:
    kind = data["type"]
    if depth == MOST_NESTING and kind in ("Dict", "Tuple"):
        raise ValueError(f"spaces are nested more than {MOST_NESTING} deep, which is the limit")
    if kind == "Dict":
        return spaces.Dict([(name_from_json(key), space_from_json(part, depth + 1)) for key, part in data["spaces"]])
    if kind == "Tuple":
        return spaces.Tuple([space_from_json(part, depth + 1) for part in data["spaces"]])
    if kind == "MultiBinary":
        return spaces.MultiBinary(data["n"])
    dtype = np.dtype(data["dtype"])
    if kind == "Discrete":
        return discrete_space(data["n"], data["start"], dtype)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(data["nvec"], dtype.type, start=data["start"])
    if kind != "Box":
        raise ValueError(f"unknown space {kind!r}")
    shape = tuple(data["shape"])
    low, high = (np.array(data[key], dtype) for key in ("low", "high"))
    low, high = (bound.reshape(shape) if bound.ndim else np.full(shape, bound) for bound in (low, high))
    return spaces.Box(low, high, shape, dtype.type)


def count_elements(data: Any) -> float:
    """How many numbers the spaces within some JSON hold without spelling them out."""
    if isinstance(data, dict) and data.get("type") in ("Box", "MultiBinary"):
        return float(np.prod(np.abs(np.array(data.get("shape", data.get("n")), np.float64))))
    parts = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    return sum(map(count_elements, parts))


def schema_to_json(schema: Schema) -> dict[str, Any]:
    known: dict[str, int] = {}
    by_identity: dict[int, int] = {}

    def number(space: spaces.Space | None) -> int | None:
        if space is not None and id(space) not in by_identity:
            by_identity[id(space)] = known.setdefault(json.dumps(space_to_json(space)), len(known))
        return None if space is None else by_identity[id(space)]

    agents = [
        {
            "name": name_to_json(agent),
            "observation_space": number(space),
            "action_space": number(schema.action_spaces[agent]),
            "mask_space": number(schema.info_masks.get(agent)),
        }
        for agent, space in schema.observation_spaces.items()
    ]
    return {
        "agents": agents,
        "state_space": number(schema.state_space),
        "extras": [[name_to_json(name), number(space)] for name, space in schema.extras.items()],
        "spaces": [json.loads(text) for text in known],
        "rows_per_lane": schema.ring_size,
        "lanes": schema.lanes,
        "turn_based": schema.turn_based,
        "compress": schema.compress,
    }


def schema_from_json(data: dict[str, Any]) -> Schema:
    known = [space_from_json(space) for space in data["spaces"]]

    def by_agent(key: str) -> dict[Any, spaces.Space]:
        return {name_from_json(a["name"]): known[a[key]] for a in data["agents"] if a[key] is not None}

    observation_spaces = by_agent("observation_space")
    action_spaces = by_agent("action_space")
    if not 0 < len(data["agents"]) == len(observation_spaces) == len(action_spaces):
        raise ValueError("its agents lack spaces, or share a name")
    ring_size = whole_number("rows_per_lane", data["rows_per_lane"], 2)
    lanes = whole_number("lanes", data["lanes"], 1)
    if ring_size * lanes >= 2**56:
        raise ValueError("no machine can have had its capacity")
    return Schema(
        observation_spaces=observation_spaces,
        action_spaces=action_spaces,
        ring_size=ring_size,
        lanes=lanes,
        state_space=None if data["state_space"] is None else known[data["state_space"]],
        extras={name_from_json(name): known[space] for name, space in data["extras"]},
        turn_based=bool(data["turn_based"]),
        compress=bool(data["compress"]),
        info_masks=by_agent("mask_space"),
    )
