"""Creating and opening a store that lives in memory-mapped files, and survives the death of its processes."""

import contextlib
import os
import uuid
from typing import Any

import numpy as np

from marl_replay.errors import CheckpointError
from marl_replay.files.cursors import check_cursors, check_rows
from marl_replay.files.format_1 import lanes_of_format_1
from marl_replay.files.manifest import LIVE, check_loadable, damaged, read_manifest
from marl_replay.files.mapped_files import READ_ONLY, MappedFiles
from marl_replay.files.paths import as_path, is_vacant, own_entries
from marl_replay.rings import (
    RESUME,
    Overwritten,
    Reader,
    Rings,
    count_of,
    lane_of,
    lanes_of,
    repair,
    staged_writes,
)
from marl_replay.schema import Schema


def create_on_disk(schema: Schema, path: str | os.PathLike[str]) -> Rings:
    directory = as_path(path)
    if schema.compress:
        raise ValueError("compress=True and storage= keep values in memory, so they cannot be combined with path=.")
    check_loadable(schema, schema.nbytes)
    existed = directory.exists()
    if not is_vacant(directory):
        raise FileExistsError(f"{path} exists and is not empty. To go on with a store there, use Store.open.")
    files = MappedFiles(directory)
    directory.mkdir(parents=True, exist_ok=True)
    files.become_only_writer()
    files.has_made_directory = not existed
    try:
        _map_settings(files, schema, is_new=True)
        rings = Rings(schema, files)
    except BaseException:
        _delete(files)
        raise
    files.admit_other_writers()
    return rings


def discard_on_disk(rings: Rings) -> None:
    """Undo `create_on_disk`. Other rings have no files."""
    if isinstance(rings.backend, MappedFiles):
        rings.backend.close()
        _delete(rings.backend)


def _delete(files: MappedFiles) -> None:
    for file in own_entries(files.directory):
        file.unlink()
    if files.has_made_directory:
        files.directory.rmdir()


def _map_settings(files: MappedFiles, schema: Schema, is_new: bool) -> None:
    try:
        files.map_settings(is_new)
    except OSError as error:
        raise files.too_large(schema.nbytes, error) from None


def reopen_on_disk(path: str | os.PathLike[str]) -> Rings:
    directory = as_path(path)
    read_manifest(directory, LIVE)  # Leave no lock file in a directory that is not ours.
    files = MappedFiles(directory)
    files.become_only_writer()
    try:
        rings = _reopen(files)
    except BaseException:
        files.close()
        raise
    files.admit_other_writers()
    return rings


def _reopen(files: MappedFiles) -> Rings:
    schema, body = read_manifest(files.directory, LIVE)
    _map_settings(files, schema, is_new=False)
    files.opening = (int(files.settings["version"][0]) + 1) % 2**62
    files.settings["version"] = files.opening
    if body["version"] == 1:  # The manifest comes last, so this can be cut short at any point.
        lanes = lanes_of_format_1(files, schema)
        files.array("lanes", lanes.shape, lanes.dtype, is_new=True)[:] = lanes
        files.flush()
        files.publish(schema)
    files.settings["writing"] = 0
    rings = Rings(schema, files, identity=uuid.uuid4().hex)
    rings.cursors["start"] = rings.journal["start"] = _starts(schema)
    _repair_all(rings, files)
    check_rows(rings, files.file_of)
    return rings


def _starts(schema: Schema) -> np.ndarray:
    return np.arange(schema.lanes)[:, None] * schema.ring_size


def _repair_all(rings: Rings, files: MappedFiles) -> None:
    """No writer is left, so whoever owns a lane has died."""
    states = rings.lanes[: rings.schema.lanes]
    impossible = damaged(files.file_of("stage"), "or lanes.npy is damaged: the unfinished write is impossible")
    if (states["owner"][states["sequence"] % 2 == 1] == 0).any() or (states["sequence"] < 0).any():
        raise impossible
    owners = np.unique(states["owner"][states["owner"] != 0]).tolist()
    cursors = rings.cursors.copy()
    for owner in owners:
        _, unfinished, must_redo = lanes_of(rings, owner)
        if not _can_be_finished(rings, unfinished, must_redo):
            raise impossible
        if must_redo:
            cursors[unfinished] = rings.journal[unfinished]
    check_cursors(files.file_of("cursors"), cursors, rings.schema, was_resized=False)
    for owner in owners:
        repair(rings, owner)
    rings.lanes["owner"] = 0


def _can_be_finished(rings: Rings, lanes: np.ndarray, must_redo: bool) -> bool:
    schema = rings.schema
    states = rings.lanes[lanes]
    rewritten = states["rewritten"][states["rewritten"] != 0] - 1
    rules: list[Any] = [
        lane_of(rewritten, schema.lanes) == lanes[states["rewritten"] != 0],
        count_of(rewritten, len(schema.agents), schema.lanes) >= 0,
    ]
    if must_redo:
        if not ((states["slot"] >= 0) & (states["slot"] < schema.lanes)).all():
            return False
        writes = staged_writes(rings, lanes).writes[: len(lanes)]
        rules += [
            writes["lane"] == lanes,
            (writes["operation"] >= 0) & (writes["operation"] <= RESUME),
            *(writes[flags].view(np.uint8) <= 1 for flags in ("terminated", "truncated", "given")),
        ]
    return all(np.all(rule) for rule in rules)


def follow_on_disk(path: str | os.PathLike[str]) -> Rings:
    """It changes no file, and takes no lock."""
    files = MappedFiles(as_path(path), READ_ONLY)
    schema, _ = read_manifest(files.directory, LIVE)
    _map_settings(files, schema, is_new=False)
    files.opening = int(files.settings["version"][0])
    if read_manifest(files.directory, LIVE)[1]["version"] == 1:
        files.stand_ins["lanes"] = lanes_of_format_1(files, schema)
        files.outdated = f"{files.directory} was of format 1, and has been written since. Open it again."
    rings = Rings(schema, files, identity=uuid.uuid4().hex)

    reader = Reader(rings)
    reader.refresh()
    cursors = reader.cursors.copy()
    # A step that is being added to a full ring has taken its oldest row already.
    is_short = (rings.lanes["sequence"][: schema.lanes, None] != 0) & (reader.rows_held == schema.ring_size - 1)
    cursors["tail"] -= is_short & (cursors["tail"] > 0)
    check_cursors(files.file_of("cursors"), cursors, rings.schema, was_resized=False)
    if (cursors["start"] != _starts(schema)).any():
        raise damaged(files.file_of("cursors"), "is damaged: it holds impossible write positions")
    with contextlib.suppress(Overwritten):
        try:
            check_rows(reader, files.file_of)
        except CheckpointError:
            reader.check_unchanged()  # Rows that are changing need not fit each other.
            raise
    return rings
