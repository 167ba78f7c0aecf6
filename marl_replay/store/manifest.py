"""`manifest.json`: a store's schema as plain JSON, under a checksum. See docs/format.md."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from gymnasium import spaces

from marl_replay._util import whole_number
from marl_replay.errors import CheckpointError
from marl_replay.store.layout import Layout, Schema

NAME = "manifest.json"
FORMAT = "marl-replay"
VERSION = 1
CHECKPOINT, LIVE, SERVICE = "checkpoint", "live", "service"
_HINTS = {
    CHECKPOINT: "a checkpoint: use Store.load",
    LIVE: "a store that lives on disk: use Store.open",
    SERVICE: "a sharded store: use ShardedStore.load, or Store.load on a shard's store",
}


def damaged(file: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{file} {cause}. Nothing was loaded.")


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


def space_from_json(data: dict[str, Any]) -> spaces.Space:
    kind = data["type"]
    if kind == "Dict":
        return spaces.Dict([(name_from_json(key), space_from_json(part)) for key, part in data["spaces"]])
    if kind == "Tuple":
        return spaces.Tuple([space_from_json(part) for part in data["spaces"]])
    if kind == "MultiBinary":
        return spaces.MultiBinary(data["n"])
    dtype = np.dtype(data["dtype"])
    if kind == "Discrete":
        return spaces.Discrete(data["n"], start=data["start"], dtype=dtype.type)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(data["nvec"], dtype.type, start=data["start"])
    if kind != "Box":
        raise ValueError(f"unknown space {kind!r}")
    shape = tuple(data["shape"])
    low, high = (np.array(data[key], dtype) for key in ("low", "high"))
    low, high = (bound.reshape(shape) if bound.ndim else np.full(shape, bound) for bound in (low, high))
    return spaces.Box(low, high, shape, dtype.type)


def _elements(data: Any) -> float:
    """How many numbers the spaces within some JSON hold without spelling them out."""
    if isinstance(data, dict) and data.get("type") in ("Box", "MultiBinary"):
        return float(np.prod(np.abs(np.array(data.get("shape", data.get("n")), np.float64))))
    parts = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    return sum(map(_elements, parts))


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
        "rows_per_lane": schema.block,
        "lanes": schema.lanes,
        "turn_based": schema.turn_based,
        "compress": schema.compress,
    }


def _schema_from_json(data: dict[str, Any]) -> Schema:
    known = [space_from_json(space) for space in data["spaces"]]

    def by_agent(key: str) -> dict[Any, spaces.Space]:
        return {name_from_json(a["name"]): known[a[key]] for a in data["agents"] if a[key] is not None}

    return Schema(
        observation_spaces=by_agent("observation_space"),
        action_spaces=by_agent("action_space"),
        block=whole_number("rows_per_lane", data["rows_per_lane"], 2),
        lanes=whole_number("lanes", data["lanes"], 1),
        state_space=None if data["state_space"] is None else known[data["state_space"]],
        extras={name_from_json(name): known[space] for name, space in data["extras"]},
        turn_based=bool(data["turn_based"]),
        compress=bool(data["compress"]),
        info_masks=by_agent("mask_space"),
    )


def _text(body: dict[str, Any]) -> bytes:
    """The file's bytes. They follow from the body, so that a change to any of them shows."""
    checksum = xxhash.xxh3_64_hexdigest(json.dumps(body, indent=1).encode())
    return json.dumps({**body, "checksum": checksum}, indent=1).encode()


def sync_directory(directory: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write(directory: Path, kind: str, layout: Layout, **more: Any) -> None:
    """Replace the manifest in one step."""
    body = {"format": FORMAT, "version": VERSION, "kind": kind, "schema": schema_to_json(layout.schema)}
    body["tables"] = {table.name: list(table.agents) for table in layout.tables}
    draft = directory / f"{NAME}.new"
    with open(draft, "wb") as file:
        file.write(_text({**body, **more}))
        file.flush()
        os.fsync(file.fileno())
    sync_directory(directory)
    os.replace(draft, directory / NAME)
    sync_directory(directory)


def _glance(directory: Path) -> dict[str, Any]:
    """The directory's manifest, unchecked, or nothing if it has none of ours."""
    try:
        body = json.loads((directory / NAME).read_bytes())
        return body if body["format"] == FORMAT else {}
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, RecursionError):
        return {}


def kind_of(directory: Path) -> str | None:
    return _glance(directory).get("kind")


def generation_of(directory: Path) -> int:
    generation = _glance(directory).get("generation")
    return generation if isinstance(generation, int) else 0


def read(directory: Path, kind: str) -> tuple[Schema, dict[str, Any]]:
    file = directory / NAME
    if not directory.exists():
        raise FileNotFoundError(f"{directory} does not exist.")
    if not file.is_file():
        raise damaged(file, "is missing, so this is not a saved store")
    text = file.read_bytes()
    try:
        body = json.loads(text)
        ours, version = body["format"] == FORMAT, body["version"]
        newer = version > VERSION
        del body["checksum"]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(file, f"is damaged, or is no marl-replay manifest ({error!r})") from None
    if ours and newer:
        raise damaged(file, f"has format version {version}, newer than this release's {VERSION}: upgrade marl-replay")
    if not ours or _text(body) != text:
        raise damaged(file, "is damaged: its checksum does not match")
    if body.get("kind") != kind:
        raise damaged(file, f"describes {_HINTS.get(str(body.get('kind')), 'an unknown kind of store')}")
    try:
        # A store that has no rows yet has no files to vouch for its spaces, hence the allowance.
        on_disk = sum(entry.stat().st_size for entry in directory.iterdir() if entry.is_file())
        if _elements(body["schema"]["spaces"]) > on_disk + (1 << 24):
            raise ValueError("its spaces are larger than its files")
        schema = _schema_from_json(body["schema"])
        if not schema.observation_spaces or list(schema.observation_spaces) != list(schema.action_spaces):
            raise ValueError("its agents lack spaces")
    except (ValueError, KeyError, TypeError, IndexError, AssertionError, OverflowError) as error:
        raise damaged(file, f"does not describe a store ({error!r})") from None
    return schema, body
