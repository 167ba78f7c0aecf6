"""Writes that only adapters need, because of how their callers report steps and the ends of episodes."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from marl_replay.rings import (
    ADD,
    AMEND,
    BEGIN,
    CHAIN,
    END,
    apply_writes,
    field_name,
    rewrite,
    rows_between,
    stage_dicts,
)
from marl_replay.schema import Agent, Tree, refusal
from marl_replay.store.from_batches import write_arrays
from marl_replay.store.from_dicts import Step, stage_observations, stage_step
from marl_replay.store.store import Store

_NEVER = np.zeros(1, bool)


def amend(
    store: Store, agent: Agent, observation: Tree, info: Mapping[str, Any] | None, state: Tree, lane: int
) -> None:
    """Replace the observation in an agent's newest row of a turn-based store, with its mask and state."""
    rings = store.rings
    writer = rings.writer()
    with writer.in_use:
        stage_observations(writer, AMEND, lane, {agent: observation}, {agent: info}, state)
        rings.commit(writer)


def amend_reward(store: Store, agent: Agent, reward: float, lane: int) -> None:
    """Replace the reward of an agent's newest step."""
    rings = store.rings
    number = rings.schema.numbers[agent]
    head = int(rings.cursors["head"][lane, number])
    if not abs(reward) <= np.finfo(np.float32).max:
        raise refusal(f"reward of {agent!r} is {reward}, not a finite float32")
    rewrite(rings, rows_between(number, lane, head - 2, head - 1), np.array([reward], np.float32), {}, are_newest=True)


def truncate(store: Store, agents: Iterable[Agent], lane: int) -> None:
    """`Store.end` for only these agents."""
    rings = store.rings
    writer = rings.writer()
    with writer.in_use:
        writer.pending.start(END, lane)
        writer.pending.arrays.given[0] = True
        writer.pending.arrays.given[0, [rings.schema.numbers[agent] for agent in agents]] = False
        rings.commit(writer)


def add_to_lanes(store: Store, steps: Mapping[int, Step]) -> None:
    """`Store.add` for several lanes of a store without a state: all of them, or none."""
    rings = store.rings
    writer = rings.writer()
    with writer.in_use:
        for write, (lane, step) in enumerate(steps.items()):
            stage_step(writer.pending, write, lane, rings.alive(lane), step)
        rings.commit(writer, len(steps))


def add_if_steady(store: Store, lane: int, ending: int, step: tuple[Any, ...]) -> bool:
    """`Store.add`, if the fast path takes the step as it is, so many lives end in it, and none begins.

    `step` has the fields of a `Step`, and then the state.
    """
    rings = store.rings
    writer = rings.writer()
    with writer.in_use:
        if stage_dicts.run(writer.dict_path, ADD, lane, *step) != ending:
            return False
        rings.commit(writer)
    return True


def add_chained(store: Store, actions: Tree, observations: Tree, rewards: Any, ends: Any, extras: Tree = None) -> None:
    """`Store.add_batch` for a store with one lane, whose episode goes on or `ends` by termination.

    If it ends, `observations` are the next episode's first, and stand in for the final ones.
    """
    write_arrays(store.rings, CHAIN, (None, None, observations, None, None, actions, rewards, ends, _NEVER, extras))


def add_episodes(store: Store, lanes: np.ndarray, observations: Mapping[str, np.ndarray], actions: np.ndarray) -> None:
    """For a store with one agent: an episode without rewards for each of these lanes, which ends by truncation.

    Each of the `observations` is `[lanes, T + 1, ...]`, and `actions` are `[lanes, T, ...]`. All have been checked.
    """
    rings = store.rings
    with rings.settling(dict), rings.keeping(lanes):
        writer = rings.writer()
        writes = np.zeros((len(lanes), actions.shape[1] + 1), writer.pending.writes.dtype)
        writes["operation"] = ADD
        writes["operation"][:, 0] = BEGIN
        writes["lane"] = lanes[:, None]
        writes["given"] = True
        writes["truncated"][:, -1] = True
        for column in rings.schema.columns[0]:
            values = writes[field_name(column)]
            if column.kind == "obs":
                values[:, :, 0] = observations[column.leaf.path[0]]
            else:
                values[:, 1:, 0] = actions
        with writer.in_use:
            apply_writes(rings, writer, writes.ravel())
