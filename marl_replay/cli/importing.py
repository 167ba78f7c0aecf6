"""What `import` does: tell the kind of dataset from its path, read it, and save the store."""

import re
import sys
import warnings
from pathlib import Path
from typing import Any

from gymnasium import spaces

from marl_replay.common import require, whole_number
from marl_replay.export import from_d4rl, from_minari, from_vault, is_exported, is_vault
from marl_replay.files import as_path, check_target
from marl_replay.store import Store

_FLAT_FILES = (".npz", ".hdf5", ".h5", ".hdf")
_OF_MINARI = "data/metadata.json"


def import_to(out: Path, source: str, on_disk: bool, flags: dict[str, Any]) -> Store:
    """`flags` has those that were given of --uid, --agents, --actions, --array and --turn-based."""
    check_target(out)
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        store = _read(source, out if on_disk else None, flags)
    if not on_disk:
        store.save(out)
    return store


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"marl-replay: warning: {message}", file=sys.stderr)


def _read(source: str, store_path: Path | None, flags: dict[str, Any]) -> Store:
    path = as_path(source)
    if path.is_dir() and is_vault(path):
        return from_vault(path, flags.get("uid"), store_path=store_path, **_array_options(flags))
    if path.suffix.lower() in _FLAT_FILES and not path.is_dir():
        _refuse_flags(flags.keys() & {"uid"}, "a file")
        return from_d4rl(path, store_path=store_path, **_array_options(flags))
    datasets = _minari_datasets(source, path)
    _refuse_flags(flags.keys(), "a Minari dataset")
    return from_minari(datasets, path=store_path, progress=True)


def _refuse_flags(flags: Any, kind: str) -> None:
    if flags:
        raise ValueError(f"--{min(flags).replace('_', '-')} has no meaning for {kind}.")


def _array_options(flags: dict[str, Any]) -> dict[str, Any]:
    options = {"progress": True, "agents": flags.get("agents"), "turn_based": "turn_based" in flags}
    if "actions" in flags:
        options["action_space"] = spaces.Discrete(whole_number("--actions", flags["actions"], 1))
    if bad := [entry for entry in flags.get("array", ()) if "=" not in entry]:
        raise ValueError(f"--array must be ARGUMENT=NAME, such as terminated=dones, but is {bad[0]!r}.")
    pairs = (entry.split("=", 1) for entry in flags.get("array", ()))
    return options | {"names": {argument: name or None for argument, name in pairs}}


def _minari_datasets(source: str, path: Path) -> list[Any]:
    """One dataset's folder or local id, or the folder with one for each agent that `export` has written."""
    if not path.exists() and re.fullmatch(r"[-\w/]+-v\d+", source):
        path = require("minari.storage", "minari").get_dataset_path(source)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    found = [path] if (path / _OF_MINARI).is_file() else [file.parents[1] for file in path.glob(f"*/{_OF_MINARI}")]
    if not found:
        kinds = f"a vault, a Minari dataset, or a file that ends in {', '.join(_FLAT_FILES)}"
        raise ValueError(f"{path} is not {kinds}. Pickles are never loaded.")
    # By the numbers in their names, so that agent_10 comes after agent_9.
    found.sort(key=lambda folder: re.sub(r"\d+", lambda digits: digits[0].zfill(20), folder.name))
    datasets = [require("minari", "minari").MinariDataset(folder / "data") for folder in found]
    if len(datasets) > 1 and not all(map(is_exported, datasets)):
        raise ValueError(f"{path} has {len(found)} Minari datasets. Name one of them, such as {found[0]}.")
    return datasets
