"""Walking a store's whole episodes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from marl_replay.rings import Rings, rows_between
from marl_replay.schema import ACTED_BEFORE, Agent, Tree


@dataclass(frozen=True, eq=False)
class Life:
    """One agent's unbroken stretch of `T` steps.

    Attributes:
        start: the step of the episode at which it began; in turn-based play, the agent's own turn.
        obs, state: `[T + 1, ...]`, ending in the final observation. `state` is None if not recorded.
        action, reward, extras: `[T, ...]`. `extras` is None if none are declared.
        action_mask: bool `[T + 1, ...]` as it came in the infos (all false where it did not), or None.
        terminated: whether it ended by termination, not truncation.
    """

    agent: Any
    start: int
    obs: Tree
    action: Tree
    reward: np.ndarray
    terminated: bool
    action_mask: Tree
    state: Tree
    extras: Tree

    @property
    def truncated(self) -> bool:
        return not self.terminated

    def __len__(self) -> int:
        return len(self.reward)


@dataclass(frozen=True, eq=False)
class Episode:
    """The lives of one episode that have a step, by agent and then in order. `episode[agent]` is one of them."""

    lane: int
    lives: tuple[Life, ...]

    @property
    def agents(self) -> list[Any]:
        return list(dict.fromkeys(life.agent for life in self.lives))

    def __getitem__(self, agent: Agent) -> Life:
        lives = [life for life in self.lives if life.agent == agent]
        if len(lives) != 1:
            raise KeyError(f"{agent!r} has {len(lives)} lives in this episode: see episode.lives.")
        return lives[0]


class _LifeRows(NamedTuple):
    agent: int
    first: int
    """The count of its first row."""
    final: int
    """The count of the row with its final observation."""
    start: int
    """As `Life.start`."""


def whole_episodes(rings: Rings) -> Iterator[Episode]:
    for lane in range(rings.schema.lanes):
        with rings.lock:
            episodes = _find_episodes(rings, lane)
        for lives in episodes:
            with rings.lock:
                oldest = _oldest_counts(rings, lane)  # A writer may have overwritten or cleared the episode since.
                is_held = all(life.first >= oldest[life.agent] for life in lives)
                copies = tuple(_copy_life(rings, lane, life) for life in lives) if is_held else None
            if copies:
                yield Episode(lane, copies)


def ended_lives(headers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Among one ring's headers, oldest first: the first and the final row of each life that is there whole."""
    firsts = np.flatnonzero(headers["is_step"] & (headers["age"] == 0))
    last_steps = np.flatnonzero(headers["is_step"] & (headers["terminated"] | headers["truncated"]))
    which = np.searchsorted(last_steps, firsts)
    has_ended = which < len(last_steps)
    return firsts[has_ended], last_steps[which[has_ended]] + 1


def _oldest_counts(rings: Rings, lane: int) -> list[int]:
    cursors = rings.cursors[lane]
    return np.maximum(cursors["tail"], cursors["floor"]).tolist()


def _find_episodes(rings: Rings, lane: int) -> list[list[_LifeRows]]:
    cursors = rings.cursors[lane]
    oldest = _oldest_counts(rings, lane)
    rows = [rows_between(agent, lane, count, cursors["head"][agent]) for agent, count in enumerate(oldest)]
    headers = [rings.headers(own) for own in rows]
    acted_before = [own["status"] & ACTED_BEFORE != 0 for own in headers]

    # numbers[agent] has the episode of each row. Those with `first <= number < stop` are whole.
    if rings.schema.turn_based:
        numbers = [rings.read("episode", agent, own) for agent, own in enumerate(rows)]
        has_lost_rows = [agent for agent, own in enumerate(rows) if oldest[agent] and len(own)]
        first = max((int(numbers[agent][0]) + int(acted_before[agent][0]) for agent in has_lost_rows), default=0)
        stop = int(cursors["episodes"][0])
    else:
        numbers = [np.cumsum(~np.any(acted_before, axis=0))] * len(rows)
        first = 1
        stop = int(numbers[0][-1]) if len(numbers[0]) else 0
    stop += not cursors["alive"].any()

    episodes: dict[int, list[_LifeRows]] = {}
    for agent, number in enumerate(numbers):
        for begins, ends in zip(*(part.tolist() for part in ended_lives(headers[agent])), strict=True):
            if first <= number[begins] < stop:
                start = begins - int(np.searchsorted(number, number[begins]))
                life = _LifeRows(agent, oldest[agent] + begins, oldest[agent] + ends, start)
                episodes.setdefault(int(number[begins]), []).append(life)
    return [episodes[number] for number in sorted(episodes)]


def _copy_life(rings: Rings, lane: int, life: _LifeRows) -> Life:
    rows = rows_between(life.agent, lane, life.first, life.final + 1)
    steps = rows[:-1]
    headers = rings.headers(steps)
    return Life(
        agent=rings.schema.agents[life.agent],
        start=life.start,
        obs=rings.read("obs", life.agent, rows),
        action=rings.read("action", life.agent, steps),
        reward=headers["reward"].copy(),
        terminated=bool(headers["terminated"][-1]),
        action_mask=rings.read("mask", life.agent, rows),
        state=rings.read("state", life.agent, rows),
        extras=rings.read("extras", life.agent, steps),
    )
