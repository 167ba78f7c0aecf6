"""Reading what vector environments return. An `env_index` names one entry of their arrays: one agent of one copy."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from marl_replay.schema import refusal, to_numpy


def autoreset_mode(env: Any) -> AutoresetMode:
    # The attribute comes first: vector environments of one class can share their metadata.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None:
        raise ValueError(
            'This vector environment does not say when it resets: set its metadata["autoreset_mode"] to a '
            "gymnasium.vector.AutoresetMode."
        )
    return AutoresetMode(mode)


def reset_mask(env: Any, options: dict[str, Any] | None) -> np.ndarray:
    """The entries that `reset(options=options)` will reset. Ask first: it removes the key."""
    mask = (options or {}).get("reset_mask")
    return np.ones(env.num_envs, bool) if mask is None else to_numpy(mask).astype(bool)


def supersuit_infos(env: Any, infos: list[Any]) -> list[Any]:
    """One dict per entry. After a reset, worker processes give one list of (local index, info) each instead."""
    if not infos or not isinstance(infos[0], list):
        return infos
    flat: list[Any] = [{}] * env.num_envs
    for start, pairs in zip(env.unwrapped.idx_starts, infos, strict=False):
        for env_index, info in pairs:
            flat[start + env_index] = info
    return flat


def entry(infos: Any, key: str, env_index: int) -> Any:
    """One entry's info under `key`, or None. `infos` is a list of dicts, or Gymnasium's dict of arrays."""
    if isinstance(infos, list | tuple):
        return infos[env_index].get(key)
    if key not in infos or not infos.get(f"_{key}", {env_index: True})[env_index]:
        return None
    values = infos[key]
    if isinstance(values, dict):
        return {name: entry(values, name, env_index) for name in values if not str(name).startswith("_")}
    return values[env_index]


def final_infos(infos: Any) -> Any:
    """Gymnasium's infos of the last steps of the copies that it has reset at once."""
    return infos.get("final_info", {}) if isinstance(infos, dict) else [info.get("final_info", {}) for info in infos]


def lacks_final_observation(key: str) -> ValueError:
    return refusal(f"A copy was reset, but the infos lack its {key}. Record beneath the wrapper that drops it")


def is_done(terminations: Any, truncations: Any) -> np.ndarray:
    return np.logical_or(to_numpy(terminations), to_numpy(truncations))
