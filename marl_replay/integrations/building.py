"""What the adapters share: their options, their store, and their way to a device."""

import gc
import warnings
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from marl_replay.batch import Device
from marl_replay.common import names_in_words
from marl_replay.files import as_path, is_vacant
from marl_replay.sampling import DEFAULT_GAMMA, checked_options
from marl_replay.store import Store

STORE_OPTIONS = ("path", "compress", "storage")


def split_options(
    given: Mapping[str, Any], usable: Collection[str], random_state: np.ndarray
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The store's options and the sampler's, of which the trainer can work with the `usable` ones.

    A trainer's own buffer draws from a global generator, which the user seeds. So without a seed, the sampler's follows
    from that `random_state`. Nothing is drawn from it, and the trainer's other random numbers stay as they were.
    """
    if others := [name for name in given if name not in (*STORE_OPTIONS, *usable)]:
        offered = ", ".join((*STORE_OPTIONS, *usable))
        raise TypeError(f"This trainer cannot use the option {names_in_words(others)}. It can use {offered}.")
    for_store = {name: value for name, value in given.items() if name in STORE_OPTIONS}
    for_sampler = {name: value for name, value in given.items() if name in usable}
    if for_sampler.get("seed") is None:
        for_sampler["seed"] = zlib.crc32(random_state.tobytes())
    checked_options("ReplayBuffer", for_sampler)
    return for_store, for_sampler


def warn_of_default_gamma(n_step: int, gamma: float | None) -> None:
    if n_step > 1 and gamma is None:
        message = f"n-step returns are summed with gamma={DEFAULT_GAMMA}. Give the buffer your learner's gamma."
        warnings.warn(message, stacklevel=3)


def open_store(
    observation_spaces: Mapping[Any, Any], action_spaces: Mapping[Any, Any], capacity: float, **options: Any
) -> Store:
    """A new store, or the one that is already at `path`, as it is when a run is resumed."""
    path = options.get("path")
    if path is None or is_vacant(as_path(path)):
        return Store(observation_spaces, action_spaces, capacity, **options)
    gc.collect()  # A model that was deleted may still hold the files, in a cycle of references.
    store = Store.open(path)
    wanted = {
        "observation_spaces": observation_spaces,
        "action_spaces": action_spaces,
        "lanes": options["lanes"],
        "capacity": capacity - capacity % options["lanes"],
        "state_space": options.get("state_space"),
        "extra_spaces": options.get("extras") or {},
        "turn_based": False,
    }
    if others := [name for name, value in wanted.items() if getattr(store, name) != value]:
        store.close()
        raise ValueError(f"The store at {path} has other {' and '.join(others)} than this buffer. Give a new path.")
    if len(store):
        warnings.warn(f"The buffer goes on with the {len(store):,} steps that are already at {path}.", stacklevel=2)
    return store


def end_episodes(store: Store) -> None:
    for lane in range(store.lanes):
        store.end(lane=lane)


def to_tensors(arrays: Sequence[np.ndarray], device: torch.device) -> list[torch.Tensor]:
    """On the host they share the arrays' memory. Elsewhere they arrive in one transfer."""
    return list(map(torch.from_numpy, arrays)) if device.type == "cpu" else Device(device).move_all(arrays)
