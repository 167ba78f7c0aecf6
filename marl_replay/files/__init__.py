"""Checkpoints and stores on disk. See docs/format.md."""

from marl_replay.files.atomic import atomic_write
from marl_replay.files.disk import create_on_disk, discard_on_disk, follow_on_disk, reopen_on_disk
from marl_replay.files.loading import load_checkpoint
from marl_replay.files.manifest import (
    CHECKPOINT,
    LIVE,
    SERVICE,
    check_loadable,
    damaged,
    read_manifest,
    saved_generation,
    saved_kind,
    write_manifest,
)
from marl_replay.files.paths import as_path, is_vacant
from marl_replay.files.saving import save_checkpoint
from marl_replay.files.schema_json import name_from_json, name_to_json, space_from_json, space_to_json
from marl_replay.files.scratch import scratch_for
from marl_replay.files.shared_memory import SharedMemory
from marl_replay.files.targets import check_target

__all__ = [
    "CHECKPOINT",
    "LIVE",
    "SERVICE",
    "SharedMemory",
    "as_path",
    "atomic_write",
    "check_loadable",
    "check_target",
    "create_on_disk",
    "damaged",
    "discard_on_disk",
    "follow_on_disk",
    "is_vacant",
    "load_checkpoint",
    "name_from_json",
    "name_to_json",
    "read_manifest",
    "reopen_on_disk",
    "save_checkpoint",
    "saved_generation",
    "saved_kind",
    "scratch_for",
    "space_from_json",
    "space_to_json",
    "write_manifest",
]
