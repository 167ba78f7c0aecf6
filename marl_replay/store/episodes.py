"""Walking a store's whole episodes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from marl_replay.store import rows
from marl_replay.store.core import Core, places_of
from marl_replay.store.spaces import Agent, Tree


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


def walk(core: Core) -> Iterator[Episode]:
    for lane in range(core.lanes):
        with core.lock:
            episodes = _find(core, lane)
        for lives in episodes:
            with core.lock:
                cursors = core.cursors[lane]
                # A writer may have overwritten or cleared it since.
                held = all(start >= cursors[agent, [rows.TAIL, rows.FLOOR]].max() for agent, start, *_ in lives)
                copies = tuple(_copy(core, lane, *life) for life in lives) if held else None
            if copies:
                yield Episode(lane, copies)


def ended_lives(header: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Among one track's headers, oldest first: the first and the final row of each life that is there whole."""
    starts = np.flatnonzero(header["is_step"] & (header["age"] == 0))
    lasts = np.flatnonzero(header["is_step"] & (header["terminated"] | header["truncated"]))
    which = np.searchsorted(lasts, starts)
    return starts[which < len(lasts)], lasts[which[which < len(lasts)]] + 1


def _find(core: Core, lane: int) -> list[list[tuple[int, int, int, int]]]:
    """For each whole episode of a lane, its lives as (agent, first count, last count, start in the episode)."""
    cursors, turn_based = core.cursors[lane], core.layout.schema.turn_based
    oldest = np.maximum(cursors[:, rows.TAIL], cursors[:, rows.FLOOR]).tolist()
    places = [places_of(agent, lane, first, cursors[agent, rows.HEAD]) for agent, first in enumerate(oldest)]
    headers = [core.take(0, track, rows.HEADER) for track in places]
    acted = [header["status"] & rows.ACTED_BEFORE != 0 for header in headers]
    # numbers[agent]: the episode of each row. Those from `first` up to `last` are whole.
    if turn_based:
        numbers = [core.read("episode", track, agent) for agent, track in enumerate(places)]
        cut = [int(n[0]) + int(acted[a][0]) for a, n in enumerate(numbers) if oldest[a] and len(n)]
        first, last = max(cut, default=0), int(cursors[0, rows.EPISODES])
    else:
        numbers = [np.cumsum(~np.any(acted, axis=0))] * len(headers)
        first, last = 1, int(numbers[0][-1]) if len(numbers[0]) else 0
    last += not cursors[:, rows.ALIVE].any()

    episodes: dict[int, list[tuple[int, int, int, int]]] = {}
    for agent, (header, number) in enumerate(zip(headers, numbers, strict=True)):
        for start, stop in zip(*(part.tolist() for part in ended_lives(header)), strict=True):
            if first <= number[start] < last:
                offset = start - int(np.searchsorted(number, number[start]))
                life = (agent, oldest[agent] + start, oldest[agent] + stop, offset)
                episodes.setdefault(int(number[start]), []).append(life)
    return [episodes[number] for number in sorted(episodes)]


def _copy(core: Core, lane: int, agent: int, first: int, last: int, start: int) -> Life:
    seen = places_of(agent, lane, first, last + 1)
    header = core.take(0, seen[:-1], rows.HEADER)
    return Life(
        agent=core.layout.agents[agent],
        start=start,
        obs=core.read("obs", seen, agent),
        action=core.read("action", seen[:-1], agent),
        reward=header["reward"].copy(),
        terminated=bool(header["terminated"][-1]),
        action_mask=core.read("mask", seen, agent),
        state=core.read("state", seen, agent),
        extras=core.read("extras", seen[:-1], agent),
    )
