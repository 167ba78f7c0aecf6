"""Relabelling: choose goals and ask the user's functions before the gather, correct the batch after it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from marl_replay._native import helper, kernel, load_i32, load_u8, prefetch
from marl_replay.sampling.catalog import START, STOP, Catalog, find_span, span_field
from marl_replay.sampling.options import GoalFunction, Hindsight
from marl_replay.sampling.picks import AGENT, COUNT, LANE, LIMIT, below, uniform
from marl_replay.store.core import Core
from marl_replay.store.layout import Layout
from marl_replay.store.rows import AGE, FLOOR, HEADER, IS_STEP, OBSERVED, STATUS, TAIL, header_of
from marl_replay.store.spaces import Spec, Tree, to_numpy

_FUTURE, _FINAL, _EPISODE = range(3)
_ACHIEVED, _DESIRED = "achieved_goal", "desired_goal"

# One step of a relabelled window. The first nine are three places for `Core.read`: the step's row, the next
# row and the goal's row. CELL counts over all slots, DRAW over all pools, and OFFSET is the step's place in the window.
_STEP, _NEXT, _GOAL, _CELL, _DRAW, _OFFSET = 0, 3, 6, 9, 10, 11


def check_goals(layout: Layout, agents: list[int]) -> None:
    for agent in agents:
        spec, name = layout.specs["obs"][agent], layout.agents[agent]
        if not (spec.under(_ACHIEVED) and spec.under(_DESIRED)):
            raise ValueError(
                f"hindsight needs a Dict observation with {_ACHIEVED!r} and {_DESIRED!r}, but {name!r} has {spec}."
            )
        achieved, desired = Spec(spec.space[_ACHIEVED]), Spec(spec.space[_DESIRED])
        if achieved.signature != desired.signature:
            raise ValueError(f"hindsight needs goals alike, but {name!r} achieves {achieved} and desires {desired}.")


def _goal_columns(layout: Layout, agent: int, key: str) -> tuple[Spec, list[tuple[int, np.dtype]]]:
    spec, columns = layout.specs["obs"][agent], layout.find(agent, "obs")
    own = [columns[leaf] for leaf in spec.under(key)]
    return Spec(spec.space[key]), [(number, np.dtype((column.leaf.dtype, column.leaf.shape))) for number, column in own]


class Relabeller:
    """`lives` is a catalog of the single `agents`; in a joint sampler it is not the one that draws."""

    def __init__(self, core: Core, agents: list[int], joint: bool, lives: Catalog, options: Hindsight, gamma: float):
        self.core, self.joint, self.lives, self.options, self.gamma = core, joint, lives, options, gamma
        self.team = np.array(agents if joint else [], np.int64)
        self.strategy = ("future", "final", "episode").index(options.strategy)
        self.groups = [shared for group in core.layout.groups if (shared := [a for a in group if a in set(agents)])]
        self._goals = {
            (group[0], key): _goal_columns(core.layout, group[0], key)
            for group in self.groups
            for key in (_ACHIEVED, _DESIRED)
        }

    def prepare(
        self, random: np.ndarray, picks: np.ndarray, cells: np.ndarray
    ) -> tuple[np.ndarray, Callable[..., None]]:
        """Choose goals, and cut `cells` at the first success.

        Returns the goals for `gather`, and a function that then corrects the batch's arrays, given by name.
        """
        core, lives = self.core, self.lives
        lives.refresh()
        relabeled = np.empty(picks.shape[:2], bool)
        goals = np.empty((len(self.team) or len(picks), cells.shape[1]), np.int64)
        windows = np.empty_like(goals)
        size = _choose(
            core.cursors, core.columns, core.block, lives.tracks, lives.spans, lives.first_track, self.team,
            self.strategy, self.options.ratio, random, picks, cells, relabeled, goals, windows,
        )  # fmt: skip
        steps = np.empty((size, 12), np.int64)
        _list_steps(self.team, cells, cells.shape[1] // picks.shape[1], goals, windows, steps)
        rewards, success, mistaken = self._judge(steps)
        if success is not None:
            steps, rewards, success, mistaken = _cut(picks, cells, steps, rewards, success, mistaken)

        def correct(array: Callable[[str], np.ndarray]) -> None:
            array("relabeled")[...] = relabeled.reshape(array("relabeled").shape)
            _sum_rewards(steps, rewards, self.gamma, array("reward").reshape(-1))
            if success is not None:
                self._correct_flags(array, steps[success, _CELL], steps[mistaken & ~success, _CELL])

        return goals, correct

    def _goal(self, key: str, places: np.ndarray, agent: int) -> Tree:
        spec, columns = self._goals[agent, key]
        return spec.build([self.core.take(number, places, dtype) for number, dtype in columns])

    def _ask(self, name: str, steps: np.ndarray, agent: int, key: str, at: int) -> np.ndarray:
        """Call one of the user's functions, with the `key` of the place `at` as the goal."""
        function: GoalFunction = getattr(self.options, name)
        achieved = self._goal(_ACHIEVED, steps[:, _NEXT:], agent)
        extras = self.core.read("extras", steps, agent) or {}
        answer = to_numpy(function(achieved, self._goal(key, steps[:, at:], agent), extras))
        if answer.shape != (len(steps),):
            raise ValueError(f"{name} must return shape ({len(steps)},), one value per goal, but gave {answer.shape}.")
        if name == "reward_fn" and not np.isfinite(answer).all():
            raise ValueError("reward_fn returned a NaN or an infinite reward.")
        return answer

    def _judge(self, steps: np.ndarray) -> tuple[np.ndarray, Any, Any]:
        """For each step: its new reward, whether it reaches the new goal, and whether it ended on the old one."""
        rewards, ends = np.empty(len(steps)), self.options.terminated_fn is not None
        success, mistaken = np.zeros((2, len(steps)), bool) if ends else (None, None)
        for group in self.groups:
            mine: Any = np.flatnonzero(np.isin(steps[:, AGENT], group)) if len(self.groups) > 1 else slice(None)
            part = steps[mine]
            if not len(part):
                continue
            rewards[mine] = self._ask("reward_fn", part, group[0], _ACHIEVED, _GOAL)
            if success is not None and mistaken is not None:
                success[mine] = self._ask("terminated_fn", part, group[0], _ACHIEVED, _GOAL)
                ended = self.core.take(0, part, HEADER)["terminated"].copy()
                if ended.any():
                    ended[ended] = self._ask("terminated_fn", part[ended], group[0], _DESIRED, _STEP)
                mistaken[mine] = ended
        return rewards, success, mistaken

    def _correct_flags(self, array: Callable[[str], np.ndarray], won: np.ndarray, cut_short: np.ndarray) -> None:
        terminated, truncated, discount = (array(name).reshape(-1) for name in ("terminated", "truncated", "discount"))
        decay = self.gamma ** array("_window").astype(np.float64)
        terminated[won], truncated[won], discount[won] = True, False, 0
        terminated[cut_short], truncated[cut_short], discount[cut_short] = (False, True, decay.reshape(-1)[cut_short])
        if self.joint:
            array("next_alive")[...] = (array("_next_age") >= 0) & ~array("terminated")
            array("team_discount")[...] = (decay * array("next_alive")).max(0)


def _cut(
    picks: np.ndarray, cells: np.ndarray, steps: np.ndarray, rewards: np.ndarray, success: Any, mistaken: Any
) -> Any:
    """End each draw with its first success from its start on. Returns what is left of the steps' arrays."""
    counts, draws = steps[:, COUNT], steps[:, _DRAW]
    success &= counts >= picks[..., COUNT].reshape(-1)[draws]
    last = np.full(picks.shape[0] * picks.shape[1], 1 << 62)
    np.minimum.at(last, draws[success], counts[success])
    by_draw = cells.reshape(len(last), -1, 4)
    left = last[:, None] - by_draw[..., COUNT] + 1
    by_draw[..., LIMIT] = np.minimum(by_draw[..., LIMIT], left)
    by_draw[..., COUNT] = np.where(left > 0, by_draw[..., COUNT], -1)
    kept = counts <= last[draws]
    return steps[kept], rewards[kept], success[kept], mistaken[kept]


@helper
def _life(
    cursors: np.ndarray,
    columns: np.ndarray,
    block: int,
    tracks: np.ndarray,
    spans: np.ndarray,
    track: int,
    lane: int,
    agent: int,
    count: int,
) -> tuple[int, int]:
    """The counts of the first and last goal that the life at a row offers: its held `o[1]`, and `o[T]`."""
    header = header_of(cursors, columns, block, lane, agent, count)
    if not load_u8(header + IS_STEP):
        return count, count
    first = max(count - load_i32(header + AGE) + 1, cursors[lane, agent, TAIL], cursors[lane, agent, FLOOR])
    return first, span_field(spans, track, find_span(tracks, spans, track, START, count), STOP)


@kernel
def _choose(
    cursors: np.ndarray,
    columns: np.ndarray,
    block: int,
    tracks: np.ndarray,
    spans: np.ndarray,
    first_track: np.ndarray,
    team: np.ndarray,
    strategy: int,
    ratio: float,
    random: np.ndarray,
    picks: np.ndarray,
    cells: np.ndarray,
    relabeled: np.ndarray,
    goals: np.ndarray,
    windows: np.ndarray,
) -> int:
    """Give each slot's cells a goal (or -1) and the length of their relabelled window. Returns all lengths' sum."""
    time, members, total = cells.shape[1] // picks.shape[1], max(len(team), 1), 0
    for pool in range(len(picks)):
        for i in range(picks.shape[1]):
            j = min(i + 8, picks.shape[1] - 1)
            prefetch(
                header_of(cursors, columns, block, picks[pool, j, LANE], picks[pool, j, AGENT], picks[pool, j, COUNT])
            )
            lane, start = picks[pool, i, LANE], picks[pool, i, COUNT]
            relabeled[pool, i] = uniform(random) < ratio
            goal = first = last = -1
            if relabeled[pool, i]:
                for member in range(members):  # The life that ends last, of those acting at the start.
                    agent = team[member] if len(team) else picks[pool, i, AGENT]
                    low, high = _life(
                        cursors, columns, block, tracks, spans, first_track[agent] + lane, lane, agent, start
                    )
                    if high > start and (high > last or (high == last and low < first)):
                        first, last = low, high
                least = start + 1 if strategy == _FUTURE else first if strategy == _EPISODE else last
                goal = least + below(random, last - least + 1)

            for member in range(members):
                for cell in range(i * time, (i + 1) * time):
                    count, limit, slot = cells[pool, cell, COUNT], cells[pool, cell, LIMIT], pool + member
                    goals[slot, cell], windows[slot, cell] = -1, 0
                    if goal < 0 or count < 0:
                        continue
                    if len(team):  # Clip the goal to this agent's life: its present one, or the one it joins with.
                        agent = team[member]
                        acts = load_u8(header_of(cursors, columns, block, lane, agent, count) + IS_STEP)
                        count += 0 if acts else limit
                        if not load_u8(header_of(cursors, columns, block, lane, agent, count) + STATUS) & OBSERVED:
                            continue
                        first, last = _life(
                            cursors, columns, block, tracks, spans, first_track[agent] + lane, lane, agent, count
                        )
                        limit = limit if acts else 0
                    goals[slot, cell], windows[slot, cell] = (min(max(goal, first), last), min(limit, last - count))
                    total += windows[slot, cell]
    return total


@kernel
def _list_steps(
    team: np.ndarray, cells: np.ndarray, time: int, goals: np.ndarray, windows: np.ndarray, steps: np.ndarray
) -> None:
    n = 0
    for slot in range(len(goals)):
        pool = 0 if len(team) else slot
        for cell in range(goals.shape[1]):
            for offset in range(windows[slot, cell]):
                for at in range(_STEP, _CELL, 3):
                    steps[n, at + AGENT] = team[slot] if len(team) else cells[pool, cell, AGENT]
                    steps[n, at + LANE] = cells[pool, cell, LANE]
                steps[n, _STEP + COUNT] = cells[pool, cell, COUNT] + offset
                steps[n, _NEXT + COUNT] = cells[pool, cell, COUNT] + offset + 1
                steps[n, _GOAL + COUNT] = goals[slot, cell]
                steps[n, _CELL], steps[n, _OFFSET] = slot * goals.shape[1] + cell, offset
                steps[n, _DRAW] = (pool * goals.shape[1] + cell) // time
                n += 1


@kernel
def _sum_rewards(steps: np.ndarray, rewards: np.ndarray, gamma: float, out: np.ndarray) -> None:
    total, discount = 0.0, 1.0
    for n in range(len(steps)):
        if steps[n, _OFFSET] == 0:
            total, discount = 0.0, 1.0
        total += discount * rewards[n]
        discount *= gamma
        out[steps[n, _CELL]] = total
