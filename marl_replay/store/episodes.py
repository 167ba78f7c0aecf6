"""Walking a store's whole episodes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from marl_replay.common import names_in_words
from marl_replay.rings import Rings, rows_between
from marl_replay.schema import ACTED_BEFORE, Agent, Tree

_ROWS_AT_FIRST = 256


@dataclass(frozen=True, eq=False)
class Life:
    """One agent's unbroken stretch of `T` steps.

    Attributes:
        start: the step of the episode at which it began; in turn-based play, the agent's own turn.
        obs, state: `[T + 1, ...]`, ending in the final observation. `state` is None if not recorded.
        action, reward, extras: `[T, ...]`. `extras` is None if none are declared.
        action_mask: `[T + 1, ...]` as it came in the infos, or None. Where none came, a choice's is all false.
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

    def __repr__(self) -> str:
        ending = "terminated" if self.terminated else "truncated"
        steps = f"{len(self):,} steps from step {self.start:,}"
        return f"Life({self.agent!r}, {steps}, return {self.reward.sum():g}, {ending})"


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

    def __repr__(self) -> str:
        steps = max((life.start + len(life) for life in self.lives), default=0)
        return f"Episode(lane {self.lane}, {steps:,} steps, {len(self.lives):,} lives of {names_in_words(self.agents)})"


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
        for lives in _Walk(rings, lane):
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


class _Walk:
    """Finds the episodes that had ended in a lane when the walk began. It looks at a few rows at a time."""

    def __init__(self, rings: Rings, lane: int) -> None:
        self._rings = rings
        self._lane = lane
        with rings.lock:
            self._at_start = rings.cursors[lane].copy()
        self._places = [0] * len(self._at_start)
        """For each agent, the count of its next row. It is an episode's first, unless rows before it were lost."""
        self._first_whole = 1
        """In turn-based play, the number of the first episode that has lost no row."""

    def __iter__(self) -> Iterator[list[_LifeRows]]:
        size = _ROWS_AT_FIRST
        is_done = False
        while not is_done:
            with self._rings.lock:
                episodes, is_done = self._look(size)
            yield from episodes
            size *= 1 if episodes else 2

    def _look(self, size: int) -> tuple[list[list[_LifeRows]], bool]:
        """The whole episodes among each agent's next `size` rows, and whether these were the last."""
        rings = self._rings
        heads = self._at_start["head"].tolist()
        starts = list(map(max, self._places, _oldest_counts(rings, self._lane)))
        rows = [rows_between(agent, self._lane, s, min(s + size, heads[agent])) for agent, s in enumerate(starts)]
        unfinished = [agent for agent, start in enumerate(starts) if start + size < heads[agent]]
        headers = [rings.headers(own) for own in rows]
        acted_before = [own["status"] & ACTED_BEFORE != 0 for own in headers]

        # numbers[agent] has the episode of each row. Those with `first <= number < stop` are whole.
        if rings.schema.turn_based:
            numbers = [rings.read("episode", agent, own) for agent, own in enumerate(rows)]
            for agent, own in enumerate(rows):
                if starts[agent] > self._places[agent] and len(own):
                    self._first_whole = max(self._first_whole, int(numbers[agent][0]) + int(acted_before[agent][0]))
            first = self._first_whole
            newest = int(self._at_start["episodes"][0])
        else:
            numbers = [np.cumsum(~np.any(acted_before, axis=0))] * len(rows)
            first = 1
            newest = int(numbers[0][-1]) if len(numbers[0]) else 0
        after_all = newest + (not self._at_start["alive"].any())
        stop = min((int(numbers[agent][-1]) for agent in unfinished), default=after_all)

        episodes: dict[int, list[_LifeRows]] = {}
        for agent, number in enumerate(numbers):
            for begins, ends in zip(*(part.tolist() for part in ended_lives(headers[agent])), strict=True):
                if first <= number[begins] < stop:
                    start = begins - int(np.searchsorted(number, number[begins]))
                    life = _LifeRows(agent, starts[agent] + begins, starts[agent] + ends, start)
                    episodes.setdefault(int(number[begins]), []).append(life)
            self._places[agent] = starts[agent] + int(np.searchsorted(number, stop))
        return [episodes[number] for number in sorted(episodes)], not unfinished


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
