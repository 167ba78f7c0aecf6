"""Mistakes of an environment that a recorder lets pass, but that spoil a run."""

from typing import Any

import numpy as np
from gymnasium import spaces

from marl_replay.sampling import AgentSampler
from marl_replay.schema import Leaf, SpaceSpec, to_numpy
from marl_replay.store import Store

_MOST_BYTES = 50_000_000
"""Of all agents' observations. From a larger store, evenly spaced steps are read."""


def close_turn(env: Any) -> None:
    """The last turn of an AEC environment's agent that has ended."""
    agent = env.agent_selection
    env.step(None)
    if agent in env.agents and (env.terminations[agent] or env.truncations[agent]):
        raise ValueError(
            f"{agent!r} has ended, but is still in env.agents after step(None). For such an agent, step must call "
            "self._was_dead_step(action)."
        )


def observations_outside_spaces(store: Store) -> list[str]:
    """A sentence for each part of an observation that is NaN or beyond its space. Alike parts are named once."""
    found: dict[tuple[Any, ...], str] = {}
    for agent, space in store.observation_spaces.items():
        spec = SpaceSpec(space)
        sampler = AgentSampler(store, agent)
        index = sampler.indices()
        if not len(index):
            continue
        nbytes = 2 * len(index) * len(store.agents) * sum(leaf.nbytes for leaf in spec.leaves)
        batch = sampler.get(index[:: 1 + nbytes // _MOST_BYTES])
        for leaf, values in zip(spec.leaves, spec.split(batch.obs), strict=True):
            if len(strays := _outside(leaf, to_numpy(values))):
                sentence = f"The observation of {agent!r}{leaf.where} holds {strays[0]}, but its space is {leaf.space}."
                found.setdefault((leaf.path, str(leaf.space)), sentence)
    return list(found.values())


def _outside(leaf: Leaf, values: np.ndarray) -> np.ndarray:
    space = leaf.space
    limits: Any = (space.low, space.high) if isinstance(space, spaces.Box) else leaf.limits()
    return values[~(np.isfinite(values) & (values >= limits[0]) & (values <= limits[1]))]
