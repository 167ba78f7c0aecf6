"""Paths as people write them, and folders as they find them."""

import fnmatch
import os
from pathlib import Path

_LITTER = (
    ".DS_Store",
    "._*",
    ".Trash*",
    ".Spotlight-V100",
    ".fseventsd",
    ".gitignore",
    ".gitkeep",
    ".keep",
    ".ipynb_checkpoints",
    ".directory",
    ".snapshot",
    "lost+found",
    "Thumbs.db",
    "desktop.ini",
    "System Volume Information",
    "$RECYCLE.BIN",
)
"""What systems and tools put into a folder that its owner takes for empty."""


def as_path(path: str | os.PathLike[str]) -> Path:
    """An absolute path. A leading `~` is the home folder."""
    return Path(os.path.expanduser(path)).absolute()


def own_entries(directory: Path) -> list[Path]:
    """What a folder holds, without litter."""
    return [entry for entry in directory.iterdir() if not any(fnmatch.fnmatch(entry.name, x) for x in _LITTER)]


def is_vacant(path: Path) -> bool:
    """Whether there is nothing at this path, or an empty folder."""
    return not path.exists() or (path.is_dir() and not own_entries(path))
