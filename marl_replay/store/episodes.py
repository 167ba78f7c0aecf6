"""Walking a store's whole episodes."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from marl_replay.common import names_in_words
from marl_replay.rings import LIFE, ROW, Lives, Reader, Rings, rows_between
from marl_replay.schema import ACTED_BEFORE, Agent, Tree

_ROWS_AT_FIRST = 256
_ROWS_AT_ONCE = 1 << 16


@dataclass(frozen=True, eq=False)
class Life:
    """One agent's unbroken stretch of `T` steps. `len(life)` is `T`.

    Attributes:
        agent: its name.
        start: the step of the episode at which it began; in turn-based play, the agent's own turn.
        obs: `[T + 1, ...]`, ending in the final observation.
        action: `[T, ...]`.
        reward: `[T]`.
        terminated: whether it ended by termination, not truncation.
        action_mask: `[T + 1, ...]` as it came in the infos, or None. Where none came, a choice's is all false.
        state: `[T + 1, ...]`, or None if it is not recorded.
        extras: a dict of `[T, ...]`, or None if none are declared.

    Examples:
        >>> store.end()
        >>> life = next(store.episodes())["a"]
        >>> len(life), life.obs.tolist(), life.truncated
        (3, [0, 1, 2, 3], True)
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
        """Whether it ended by truncation. It is the opposite of `terminated`."""
        return not self.terminated

    def __len__(self) -> int:
        return len(self.reward)

    def __repr__(self) -> str:
        ending = "terminated" if self.terminated else "truncated"
        steps = f"{len(self):,} steps from step {self.start:,}"
        return f"Life({self.agent!r}, {steps}, return {self.reward.sum():g}, {ending})"


@dataclass(frozen=True, eq=False)
class Episode:
    """One whole episode, as `store.episodes()` gives it and `store.extend` takes it.

    Attributes:
        lane: the lane that it is from.
        lives: those that have a step, by agent and then in order.
        turn_based: that of its store, or None for an episode that was put together elsewhere.

    Examples:
        >>> store.end()
        >>> (episode,) = store.episodes()
        >>> episode.agents, episode["b"].action.tolist()
        (['a', 'b'], [0, 1, 2])
    """

    lane: int
    lives: tuple[Life, ...]
    turn_based: bool | None = None

    @property
    def agents(self) -> list[Any]:
        """The agents that have a life here, each once."""
        return list(dict.fromkeys(life.agent for life in self.lives))

    def __getitem__(self, agent: Agent) -> Life:
        """`episode[agent]` is that agent's life.

        Raises:
            KeyError: the agent has no life here, or several. Then read `lives`.
        """
        lives = [life for life in self.lives if life.agent == agent]
        if len(lives) != 1:
            raise KeyError(f"{agent!r} has {len(lives)} lives in this episode: see episode.lives.")
        return lives[0]

    def __repr__(self) -> str:
        steps = max((life.start + len(life) for life in self.lives), default=0)
        return f"Episode(lane {self.lane}, {steps:,} steps, {len(self.lives):,} lives of {names_in_words(self.agents)})"


def whole_episodes(rings: Rings) -> Iterator[Episode]:
    reader = Reader(rings)
    for lane in range(rings.schema.lanes):
        for found in _Walk(reader, lane, with_open=False):
            for lives in np.split(found, np.flatnonzero(np.diff(found["episode"])) + 1):
                if copies := reader.attempt(functools.partial(_copy_lives, reader, lane, lives)):
                    yield Episode(lane, copies, rings.schema.turn_based)


def _copy_lives(reader: Reader, lane: int, lives: Lives) -> tuple[Life, ...]:
    """None, if a writer has overwritten or cleared a row of theirs since they were found."""
    if (lives["row"] < _oldest_counts(reader, lane)[lives["agent"]]).any():
        return ()
    copies = tuple(_copy_life(reader, lane, life) for life in lives)
    ends = np.empty((2, len(lives)), ROW)
    ends["agent"] = lives["agent"]
    ends["lane"] = lane
    ends["count"] = lives["row"], lives["row"] + lives["steps"]
    reader.check(ends)
    return copies


def held_lives(reader: Reader) -> Lives:
    """The lives of all episodes whose start is held, also of open ones, in the order of `whole_episodes`.

    A `row` is a position among the agent's held rows, lane after lane. The store must stand still.
    """
    parts = [np.empty(0, LIFE)]
    shifts = reader.rows_held.cumsum(0) - reader.cursors["head"]
    episodes = 0
    for lane in range(reader.schema.lanes):
        for lives in _Walk(reader, lane, with_open=True):
            lives["row"] += shifts[lane, lives["agent"]]
            lives["episode"] += episodes - lives["episode"][0]
            episodes = lives["episode"][-1] + 1
            parts.append(lives)
    return np.concatenate(parts)


def ended_lives(headers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Among one ring's headers, oldest first: the first and the final row of each life that is there whole."""
    firsts = np.flatnonzero(headers["is_step"] & (headers["age"] == 0))
    last_steps = np.flatnonzero(headers["is_step"] & (headers["terminated"] | headers["truncated"]))
    which = np.searchsorted(last_steps, firsts)
    has_ended = which < len(last_steps)
    return firsts[has_ended], last_steps[which[has_ended]] + 1


def _oldest_counts(reader: Reader, lane: int) -> np.ndarray:
    cursors = reader.cursors[lane]
    return np.maximum(cursors["tail"], cursors["floor"])


class _Walk:
    """Finds the episodes that had ended in a lane when the walk began. It looks at a few rows at a time.

    Each look gives the lives of some episodes, by episode and then agent. A life's `row` is the count of its first.
    `with_open` adds the open episode, as if it were truncated now, and needs a store that stands still.
    """

    def __init__(self, reader: Reader, lane: int, with_open: bool) -> None:
        self._with_open = with_open
        self._reader = reader
        self._lane = lane
        reader.refresh()
        self._at_start = reader.cursors[lane].copy()
        self._places = [0] * len(self._at_start)
        """For each agent, the count of its next row. It is an episode's first, unless rows before it were lost."""
        self._first_whole = 1
        """In turn-based play, the number of the first episode that has lost no row."""

    def __iter__(self) -> Iterator[Lives]:
        size = _ROWS_AT_ONCE if self._with_open else _ROWS_AT_FIRST
        is_done = False
        while not is_done:
            self._reader.refresh()
            lives, is_done = self._look(size)
            if len(lives):
                yield lives
            else:
                size *= 2

    def _look(self, size: int) -> tuple[Lives, bool]:
        """The whole episodes among each agent's next `size` rows, and whether these were the last."""
        reader = self._reader
        heads = self._at_start["head"].tolist()
        starts = list(map(max, self._places, _oldest_counts(reader, self._lane).tolist()))
        rows = [rows_between(agent, self._lane, s, min(s + size, heads[agent])) for agent, s in enumerate(starts)]
        unfinished = [agent for agent, start in enumerate(starts) if start + size < heads[agent]]
        headers = [reader.headers(own) for own in rows]
        numbers = [reader.read("episode", agent, own) for agent, own in enumerate(rows)]
        for agent, oldest in enumerate(reader.oldest_intact(self._lane).tolist()):  # A writer may have come first.
            lost = min(max(oldest - starts[agent], 0), len(rows[agent]))
            if lost == len(rows[agent]) and agent in unfinished:
                return np.empty(0, LIFE), False
            starts[agent] += lost
            headers[agent] = headers[agent][lost:]
            numbers[agent] = None if numbers[agent] is None else numbers[agent][lost:]
        acted_before = [own["status"] & ACTED_BEFORE != 0 for own in headers]

        # numbers[agent] has the episode of each row. Those with `first <= number < stop` are whole.
        if reader.schema.turn_based:
            for agent, own in enumerate(headers):
                if self._places[agent] < heads[agent] <= starts[agent]:  # Any episode may have lost this agent's rows.
                    return np.empty(0, LIFE), True
                if starts[agent] > self._places[agent] and len(own):
                    self._first_whole = max(self._first_whole, int(numbers[agent][0]) + int(acted_before[agent][0]))
            first = self._first_whole
            newest = int(self._at_start["episodes"][0])
        else:
            numbers = [np.cumsum(~np.any(acted_before, axis=0))] * len(rows)
            first = 1
            newest = int(numbers[0][-1]) if len(numbers[0]) else 0
        after_all = newest + (self._with_open or not self._at_start["alive"].any())
        stop = min((int(numbers[agent][-1]) for agent in unfinished), default=after_all)

        parts = []
        for agent, (number, own) in enumerate(zip(numbers, headers, strict=True)):
            if self._with_open and agent not in unfinished and self._at_start["alive"][agent] and len(own) > 1:
                own["truncated"][-2] |= own["age"][-1] > 0
            begins, ends = ended_lives(own)
            lives = np.empty(len(begins), LIFE)
            lives["episode"] = number[begins]
            lives["agent"] = agent
            lives["start"] = begins - np.searchsorted(number, number[begins])
            lives["steps"] = ends - begins
            lives["row"] = starts[agent] + begins
            lives["terminated"] = own["terminated"][ends - 1]
            parts.append(lives[(first <= lives["episode"]) & (lives["episode"] < stop)])
            self._places[agent] = starts[agent] + int(np.searchsorted(number, stop))
        found = np.concatenate(parts)
        return found.take(np.argsort(found["episode"], kind="stable")), not unfinished


def _copy_life(reader: Reader, lane: int, life: np.void) -> Life:
    agent = int(life["agent"])
    rows = rows_between(agent, lane, life["row"], life["row"] + life["steps"] + 1)
    steps = rows[:-1]
    headers = reader.headers(steps)
    return Life(
        agent=reader.schema.agents[agent],
        start=int(life["start"]),
        obs=reader.read("obs", agent, rows),
        action=reader.read("action", agent, steps),
        reward=headers["reward"].copy(),
        terminated=bool(headers["terminated"][-1]),
        action_mask=reader.read("mask", agent, rows),
        state=reader.read("state", agent, rows),
        extras=reader.read("extras", agent, steps),
    )
