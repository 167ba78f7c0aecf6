"""Two writes that only adapters need, because of how their callers report the end of an episode."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from marl_replay.rings import AMEND, CHAIN
from marl_replay.schema import Agent, Tree
from marl_replay.store.from_arrays import stage_lanes, stage_steps
from marl_replay.store.from_dicts import stage_observations
from marl_replay.store.store import Store


def amend(
    store: Store, agent: Agent, observation: Tree, info: Mapping[str, Any] | None, state: Tree, lane: int
) -> None:
    """Replace the observation in an agent's newest row of a turn-based store, with its mask and state."""
    rings = store.rings
    with rings.lock:
        stage_observations(rings.pending, AMEND, lane, {agent: observation}, {agent: info}, state)
        rings.commit()


def add_chained(
    store: Store, action: np.ndarray, observation: np.ndarray, reward: np.ndarray, ends: bool, extras: Tree = None
) -> None:
    """A step of all agents of a store with one lane, `[A, ...]` each. `extras` are as for `add_batch`.

    If the step `ends` the episode, `observation` is the next episode's first, and stands in for the final one.
    """
    rings = store.rings
    terminations = np.full((1, len(reward)), ends)
    arrays = (action[None], observation[None], reward[None], terminations, np.zeros_like(terminations))
    with rings.lock:
        writes = stage_lanes(rings.pending, CHAIN, lanes=None, present=None, masks=None, state=None)
        stage_steps(rings.pending, writes, arrays, extras)
        rings.commit(writes)
