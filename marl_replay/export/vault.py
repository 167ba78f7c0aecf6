"""From the vaults of Flashbax, which OG-MARL uses. TensorStore alone reads them, without JAX."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from marl_replay.common import names_in_words, require
from marl_replay.export.datasets import chosen_arrays, store_from, tree_at, without_declined
from marl_replay.files import as_path
from marl_replay.schema import leaves_of, refusal, to_numpy
from marl_replay.store import PathLike, Store

_METADATA = "metadata.json"
_VERSION = 1
_CACHE_NBYTES = 1 << 27
"""The files are compressed in chunks, of which most are read more than once."""


def from_vault(
    path: PathLike,
    uid: str | None = None,
    *,
    names: Mapping[str, str | None] | None = None,
    store_path: PathLike | None = None,
    **options: Any,
) -> Store:
    """A store with all that a Flashbax vault holds. It is read a few megabytes at a time.

    The rows of its batch axis follow each other, and an episode that is open at a row's end is truncated. It needs
    the extra `vault`, but not Flashbax. See docs/offline.md#from-files.

    Args:
        path: the folder `NAME.vlt`.
        uid: one of its subfolders. None is enough if there is only one, or if `path` is that subfolder.
        names: as for `from_d4rl`.
        store_path: as for `from_d4rl`.
        **options: as for `from_d4rl`.

    Examples:
        >>> from flashbax.buffers.trajectory_buffer import TrajectoryBufferState
        >>> from flashbax.vault import Vault
        >>> from marl_replay.export import from_vault
        >>> steps = {"obs": [10, 11, 0], "action": [0, 1, 0], "reward": [1, 2, 0], "terminal": [0, 1, 0]}
        >>> steps = {name: np.int32([values]) for name, values in steps.items()}
        >>> state = TrajectoryBufferState(experience=steps, current_index=2, is_full=False)  # Two steps are filled.
        >>> _ = Vault("game.vlt", steps, vault_uid="Good").write(state)
        New vault created at ...
        >>> store = from_vault("vaults/game.vlt", action_space=spaces.Discrete(2))
        >>> mr.AgentSampler(store).all().obs.tolist()
        [10, 11]
    """
    tensorstore = require("tensorstore", "vault")
    folder = _folder_of(as_path(path), uid)
    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": _CACHE_NBYTES}})

    def opened(name: str) -> Any:
        kvstore = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/"}, "path": name}
        spec = {"driver": "zarr", "kvstore": kvstore, "recheck_cached_data": False}
        try:
            return tensorstore.open(spec, read=True, context=context).result()
        except ValueError as error:
            raise ValueError(f"The vault {folder} is damaged at {name!r}: {str(error).partition(' [')[0]}") from None

    paths = list(_leaf_paths(_structure(folder), ()))
    length = int(opened("vault_index").read().result()[0])
    if not length:
        raise refusal(f"The vault {folder} has no step")
    arrays: dict[str, Any] = {
        "/".join(keys): _Rows(opened("".join(f"{key}." for key in keys)), length) for keys in paths
    }
    arrays = without_declined(arrays, names)
    chosen = chosen_arrays(arrays, names)
    for name in leaves_of(tree_at({name: name for name in arrays}, chosen.get("truncated", ""))):
        arrays[name] = _Truncations(arrays[name], arrays[name].shape, length)
    if "truncated" not in chosen:
        chosen["truncated"] = " the ends of the rows"
        arrays[chosen["truncated"]] = _Truncations(None, next(iter(arrays.values())).shape[:1], length)
    return store_from(arrays, chosen, store_path, options, is_flat_file=False)


def is_vault(folder: Path) -> bool:
    """Whether this is a vault's folder, with or without the uid."""
    return any(
        (own / _METADATA).is_file() and (own / "manifest.ocdbt").is_file() for own in (folder, *folder.glob("*"))
    )


def _folder_of(path: Path, uid: str | None) -> Path:
    if uid is None and (path / _METADATA).is_file():
        return path
    uids = sorted(file.parent.name for file in path.glob(f"*/{_METADATA}"))
    if not uids:
        raise FileNotFoundError(f"{path} is no vault: it has no subfolder with a {_METADATA}.")
    if str(uid) not in uids and (uid is not None or len(uids) > 1):
        given = "" if uid is None else f", not {uid!r}"
        raise ValueError(f"{path} has {names_in_words(uids)}{given}. Choose one with uid=, or end the path with it.")
    return path / (uids[0] if uid is None else str(uid))


def _structure(folder: Path) -> Any:
    try:
        metadata = json.loads((folder / _METADATA).read_bytes())
        version = int(metadata["version"])
        structure = metadata["structure_shape"]
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{folder / _METADATA} is not the metadata of a vault ({error!r}).") from None
    if version != _VERSION:
        raise ValueError(f"The vault {folder} has version {metadata['version']}, but only {_VERSION}.x can be read.")
    return structure


def _leaf_paths(structure: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    if isinstance(structure, dict):
        for key, part in structure.items():
            yield from _leaf_paths(part, (*keys, key))
    elif isinstance(structure, str):
        yield keys
    elif structure:  # Flashbax gives all entries of a list the same name.
        raise ValueError(f"The vault has a list at {'/'.join(keys)!r}. Only dicts and named fields can be read.")


class _Rows:
    """An array `[B, room, ...]` of a vault, as `[B * length, ...]`."""

    def __init__(self, array: Any, length: int) -> None:
        self._array = array
        self._length = length
        self.shape = (array.shape[0] * length, *array.shape[2:])
        self.dtype = self[:0].dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        length = self._length
        reads = [
            self._array[row, max(start - row * length, 0) : min(stop - row * length, length)].read()
            for row in range(start // length, -(-stop // length))
        ]
        parts = [read.result() for read in reads] or [self._array[0, :0].read().result()]
        return to_numpy(np.concatenate(parts))


class _Truncations:
    """The vault's, if it has any, and those at the end of each row of its batch axis."""

    dtype = np.dtype(np.float32)

    def __init__(self, given: _Rows | None, shape: tuple[int, ...], length: int) -> None:
        self._given = given
        self._length = length
        self.shape = shape

    def __getitem__(self, rows: slice) -> np.ndarray:
        numbers = np.arange(*rows.indices(self.shape[0]))
        flags = np.zeros(len(numbers), self.dtype) if self._given is None else self._given[rows].astype(self.dtype)
        flags[numbers % self._length == self._length - 1] = 1
        return flags
