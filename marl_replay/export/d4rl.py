"""From flat files of named arrays, as D4RL has them: HDF5, or NumPy's `.npz`."""

import contextlib
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from marl_replay.common import require
from marl_replay.export.datasets import chosen_arrays, store_from, without_declined
from marl_replay.files import as_path
from marl_replay.store import PathLike, Store


def from_d4rl(
    path: PathLike,
    *,
    names: Mapping[str, str | None] | None = None,
    store_path: PathLike | None = None,
    **options: Any,
) -> Store:
    """A store with the episodes of a `.npz` file or, with any other suffix, an HDF5 file. No pickle is ever loaded.

    Arrays are found by their usual names, such as "observations" and "timeouts"; docs/offline.md#from-files lists
    them. HDF5 needs the extra `d4rl`. It is read a few megabytes at a time, and `.npz` whole.

    Args:
        names: for an argument of `Store.from_arrays`, the file's array, or None to do without it.
        store_path: a new directory, for a store on disk.
        **options: those of `Store.from_arrays`. `extras` lists arrays by name; by default, all that are left. Rewards
            `[T, A]` make the agents "agent_0" and so on. The space of integer actions comes from the masks, or
            with a warning from the largest action.

    Examples:
        >>> from marl_replay.export import from_d4rl
        >>> np.savez("game.npz", observations=[10, 11], actions=[0, 1], rewards=[1, 2], terminals=[0, 1])
        >>> store = from_d4rl("game.npz", action_space=spaces.Discrete(2))
        >>> mr.AgentSampler(store).all().obs.tolist()
        [10, 11]
    """
    file = as_path(path)
    if not file.is_file():
        raise FileNotFoundError(f"{file} does not exist, or is no file.")
    with (_npz_arrays if file.suffix.lower() == ".npz" else _hdf5_arrays)(file) as found:
        arrays = without_declined(found, names)
        return store_from(arrays, chosen_arrays(arrays, names), store_path, options, is_flat_file=True)


@contextlib.contextmanager
def _hdf5_arrays(file: Path) -> Iterator[dict[str, Any]]:
    h5py = require("h5py", "d4rl")
    try:
        opened = h5py.File(file, "r")
    except OSError as error:
        raise ValueError(f"{file} cannot be read as HDF5 ({error}).") from None
    with opened:
        entries: dict[str, Any] = {}
        opened.visit_links(lambda name: entries.update({name: opened.get(name)}))
        yield {name: entry for name, entry in entries.items() if isinstance(entry, h5py.Dataset) and entry.shape}


@contextlib.contextmanager
def _npz_arrays(file: Path) -> Iterator[dict[str, Any]]:
    arrays = {}
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as opened:
            for name in opened.files:
                try:
                    arrays[name] = np.asarray(opened[name])
                except ValueError as error:
                    warnings.warn(f"{name!r} was not read, since no pickle is loaded ({error}).", stacklevel=4)
                    arrays[name] = np.empty(0, object)  # It is refused if it is needed.
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{file} cannot be read as .npz ({error}).") from None
    yield arrays
