"""`manifest.json`: what a directory holds, under a checksum."""

import json
from pathlib import Path
from typing import Any

import xxhash

from marl_replay.errors import CheckpointError
from marl_replay.files.atomic import atomic_write
from marl_replay.files.schema_json import count_elements, schema_from_json, schema_to_json
from marl_replay.schema import Schema

NAME = "manifest.json"
FORMAT = "marl-replay"
VERSION = 1

# The kinds of directory.
CHECKPOINT = "checkpoint"
LIVE = "live"
SERVICE = "service"
_HINTS = {
    CHECKPOINT: "a checkpoint: use Store.load",
    LIVE: "a store that lives on disk: use Store.open",
    SERVICE: "a sharded store: use ShardedStore.load, or Store.load on a shard's store",
}


def damaged(file: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{file} {cause}. Nothing was loaded.")


def with_checksum(body: dict[str, Any]) -> bytes:
    """The file's bytes. They follow from the body, so that a change to any of them shows."""
    checksum = xxhash.xxh3_64_hexdigest(json.dumps(body, indent=1).encode())
    return json.dumps({**body, "checksum": checksum}, indent=1).encode()


def write_manifest(directory: Path, kind: str, schema: Schema, **more: object) -> None:
    body = {
        "format": FORMAT,
        "version": VERSION,
        "kind": kind,
        "schema": schema_to_json(schema),
        "tables": {table.name: list(table.agents) for table in schema.tables},
        **more,
    }
    with atomic_write(directory / NAME, durable=True) as draft:
        draft.write_bytes(with_checksum(body))


def _read_unchecked(directory: Path) -> dict[str, Any]:
    """The directory's manifest, or nothing if it has none of ours."""
    try:
        body = json.loads((directory / NAME).read_bytes())
        return body if body["format"] == FORMAT else {}
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, RecursionError):
        return {}


def saved_kind(directory: Path) -> str | None:
    """`CHECKPOINT`, `LIVE`, `SERVICE`, or None for any other directory."""
    return _read_unchecked(directory).get("kind")


def saved_generation(directory: Path) -> int:
    generation = _read_unchecked(directory).get("generation")
    return generation if isinstance(generation, int) else 0


def read_manifest(directory: Path, kind: str) -> tuple[Schema, dict[str, Any]]:
    """The schema and the whole body of a directory that must be of this kind."""
    file = directory / NAME
    if not directory.exists():
        raise FileNotFoundError(f"{directory} does not exist.")
    if not file.is_file():
        raise damaged(file, "is missing, so this is not a saved store")
    text = file.read_bytes()
    try:
        body = json.loads(text)
        is_ours = body["format"] == FORMAT
        is_newer = body["version"] > VERSION
        del body["checksum"]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(file, f"is damaged, or is no marl-replay manifest ({error!r})") from None
    if is_ours and is_newer:
        problem = f"has format version {body['version']}, newer than this release's {VERSION}: upgrade marl-replay"
        raise damaged(file, problem)
    if not is_ours or with_checksum(body) != text:
        raise damaged(file, "is damaged: its checksum does not match")
    if body.get("kind") != kind:
        raise damaged(file, f"describes {_HINTS.get(str(body.get('kind')), 'an unknown kind of store')}")
    try:
        # A store that has no rows yet has no files to vouch for its spaces, hence the allowance.
        on_disk = sum(entry.stat().st_size for entry in directory.iterdir() if entry.is_file())
        if count_elements(body["schema"]["spaces"]) > on_disk + (1 << 24):
            raise ValueError("its spaces are larger than its files")
        return schema_from_json(body["schema"]), body
    except (ValueError, KeyError, TypeError, IndexError, AssertionError, OverflowError) as error:
        raise damaged(file, f"does not describe a store ({error!r})") from None
