"""Writes that only adapters need, because of how their callers report steps and the ends of episodes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from marl_replay.rings import ADD, AMEND, BEGIN, CHAIN, END, rewrite, rows_between
from marl_replay.schema import Agent, Tree, refusal
from marl_replay.store.from_batches import BatchCall
from marl_replay.store.from_dicts import Step, stage_observations, stage_step
from marl_replay.store.store import Store


def amend(
    store: Store, agent: Agent, observation: Tree, info: Mapping[str, Any] | None, state: Tree, lane: int
) -> None:
    """Replace the observation in an agent's newest row of a turn-based store, with its mask and state."""
    rings = store.rings
    writer = rings.writer()
    with writer.in_use:
        stage_observations(writer.pending, AMEND, lane, {agent: observation}, {agent: info}, state)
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


def add_chained(
    store: Store, action: np.ndarray, observation: np.ndarray, reward: np.ndarray, ends: bool, extras: Tree = None
) -> None:
    """A step of all agents of a store with one lane, `[A, ...]` each. `extras` are as for `add_batch`.

    If the step `ends` the episode, `observation` is the next episode's first, and stands in for the final one.
    """
    rings = store.rings
    terminations = np.full((1, len(reward)), ends)
    writer = rings.writer()
    with writer.in_use:
        call = BatchCall(rings, writer, CHAIN)
        call.observe(observation[None])
        call.act(action[None], reward[None], terminations, np.zeros_like(terminations), extras)
        call.commit()


def add_episodes(store: Store, lanes: np.ndarray, observations: Sequence[Tree], actions: Sequence[Tree]) -> None:
    """An episode without rewards for each of these lanes, which ends by truncation.

    Each of the `T + 1` observations and `T` actions is `[lanes, A, ...]`.
    """
    rings = store.rings
    no = np.zeros((len(lanes), len(store.agents)), bool)
    with rings.beginning(dict) as writer, rings.keeping(lanes):
        for t, observation in enumerate(observations):
            call = BatchCall(rings, writer, ADD if t else BEGIN, lanes)
            call.observe(observation)
            if t:
                call.act(actions[t - 1], no, no, no | (t == len(actions)))
            call.commit()
