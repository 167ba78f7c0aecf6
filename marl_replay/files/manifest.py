"""`manifest.json`: what a directory holds, under a checksum."""

import contextlib
import json
from pathlib import Path
from typing import Any

import xxhash

from marl_replay.common import size_in_words
from marl_replay.errors import CheckpointError
from marl_replay.files.atomic import atomic_write
from marl_replay.files.schema_json import count_elements, schema_from_json, schema_to_json
from marl_replay.schema import Schema

NAME = "manifest.json"
FORMAT = "marl-replay"
MOST_NBYTES = 250_000_000
MOST_ELEMENTS_WITHOUT_ROWS = 250_000_000
"""Building a space takes memory for each element. Beyond so many, the size of the files must vouch for them."""

# The kinds of directory.
CHECKPOINT = "checkpoint"
LIVE = "live"
SERVICE = "service"
VERSIONS = {CHECKPOINT: 2, LIVE: 2, SERVICE: 1}
"""The newest that this release writes. It reads all before them too."""
UNCOMPRESSED = 1
"""The version of a checkpoint whose tables are all plain arrays."""
_HINTS = {
    CHECKPOINT: "a checkpoint: use Store.load",
    LIVE: "a store that lives on disk: use Store.open",
    SERVICE: "a sharded store: use ShardedStore.load, or Store.load on a shard's store",
}


def damaged(file: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{file} {cause}. Nothing was loaded.")


def _checksum(body: dict[str, Any]) -> str:
    """It is of the values, so line endings and the like may change."""
    return xxhash.xxh3_64_hexdigest(json.dumps(body, indent=1).encode())


def with_checksum(body: dict[str, Any]) -> bytes:
    return json.dumps({**body, "checksum": _checksum(body)}, indent=1).encode()


def _description(schema: Schema) -> dict[str, Any]:
    return {"schema": schema_to_json(schema), "tables": {table.name: list(table.agents) for table in schema.tables}}


def check_loadable(schema: Schema, nbytes: int) -> None:
    """Refuse, before anything is written, what `read_manifest` would refuse beside `nbytes` of arrays."""
    description = _description(schema)
    size = len(json.dumps(description, indent=1)) + 100 * (len(schema.tables) + 10)
    if size > MOST_NBYTES:
        raise ValueError(
            f"The spaces of this store take {size_in_words(size)} to describe, but the limit for a manifest is "
            f"{size_in_words(MOST_NBYTES)}. Give large Boxes one low and one high for all their elements."
        )
    if count_elements(description["schema"]["spaces"]) > nbytes + MOST_ELEMENTS_WITHOUT_ROWS:
        raise ValueError(f"Spaces of more than {MOST_ELEMENTS_WITHOUT_ROWS:,} numbers can only be saved with rows.")


def checkpoint_version(schema: Schema) -> int:
    """The oldest that keeps this store's tables compressed. But only plain files can vouch for very large spaces."""
    if not any(table.compressed for table in schema.tables):
        return UNCOMPRESSED
    needs_vouching = count_elements(schema_to_json(schema)["spaces"]) > MOST_ELEMENTS_WITHOUT_ROWS
    return UNCOMPRESSED if needs_vouching else VERSIONS[CHECKPOINT]


def write_manifest(directory: Path, kind: str, schema: Schema, version: int | None = None, **more: object) -> None:
    body = {"format": FORMAT, "version": version or VERSIONS[kind], "kind": kind, **_description(schema), **more}
    with atomic_write(directory / NAME, durable=True) as draft:
        draft.write_bytes(with_checksum(body))


def _parse(file: Path) -> dict[str, Any]:
    """Raises `CheckpointError` unless the file is a manifest of ours."""
    if not file.is_file():
        raise damaged(file, "is missing, so this is not a saved store")
    if (size := file.stat().st_size) > MOST_NBYTES:
        raise damaged(file, f"has {size_in_words(size)}, but the limit for a manifest is {size_in_words(MOST_NBYTES)}")
    try:
        body = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(file, f"is damaged, or is no marl-replay manifest ({error})") from None
    if not isinstance(body, dict) or body.get("format") != FORMAT:
        raise damaged(file, "is damaged, or is no marl-replay manifest")
    return body


def _read_unchecked(directory: Path) -> dict[str, Any]:
    """The directory's manifest, or nothing if it has none of ours."""
    try:
        return _parse(directory / NAME)
    except CheckpointError:
        return {}


def saved_kind(directory: Path) -> str | None:
    """`CHECKPOINT`, `LIVE`, `SERVICE`, or None for any other directory."""
    return _read_unchecked(directory).get("kind")


def saved_generation(directory: Path) -> int:
    generation = _read_unchecked(directory).get("generation")
    return generation if is_generation(generation) else 0  # type: ignore[return-value]


def is_generation(value: object) -> bool:
    return type(value) is int and 0 < value < 2**63


def read_manifest(directory: Path, kind: str) -> tuple[Schema, dict[str, Any]]:
    """The schema and the whole body of a directory that must be of this kind."""
    file = directory / NAME
    if not directory.exists():
        raise FileNotFoundError(f"{directory} does not exist.")
    body = _parse(file)
    version = body.get("version")
    newest = VERSIONS.get(str(body.get("kind")), 1)
    if type(version) is int and version > newest:
        raise damaged(file, f"has format version {version}, newer than this release's {newest}: upgrade marl-replay")
    if version not in range(1, newest + 1) or body.pop("checksum", None) != _checksum(body):
        raise damaged(file, "is damaged: its version or its checksum does not match")
    if body.get("kind") != kind:
        raise damaged(file, f"describes {_HINTS.get(str(body.get('kind')), 'an unknown kind of store')}")
    on_disk = _nbytes_of_files(directory)
    try:
        if not count_elements(body["schema"]["spaces"]) <= on_disk + MOST_ELEMENTS_WITHOUT_ROWS:
            raise ValueError("its spaces are larger than its files")
        schema = schema_from_json(body["schema"])
        if body["tables"] != {table.name: list(table.agents) for table in schema.tables}:
            raise ValueError("its tables are not those of its spaces")
    except Exception as error:  # Gymnasium and NumPy refuse values in many ways.
        raise damaged(file, f"does not describe a store ({error!r})") from None
    return schema, body


def _nbytes_of_files(directory: Path) -> int:
    nbytes = 0
    for file in directory.glob("*.npy"):
        with contextlib.suppress(FileNotFoundError):  # A saver has just deleted it.
            nbytes += file.stat().st_size
    return nbytes
