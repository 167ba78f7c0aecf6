"""Relabelling: choose goals and ask the user's functions before the gather, and correct the batch after it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from marl_replay.kernels import ArrayOf, Floats, kernel
from marl_replay.rings import ROW, Rows
from marl_replay.sampling.drawable import DrawableSteps
from marl_replay.sampling.goals import (
    RELABELLED_STEP,
    GoalRule,
    Hindsight,
    RelabelledSteps,
    ask,
    choose_goals,
    list_steps,
)
from marl_replay.sampling.picks import Picks
from marl_replay.sampling.randomness import RandomStream
from marl_replay.schema import Column, Schema, SpaceSpec, Tree

_ACHIEVED = "achieved_goal"
_DESIRED = "desired_goal"


@dataclass
class Relabelling:
    """What relabelling has decided for one batch. All but the first two have an entry for each of `steps`."""

    relabeled: np.ndarray
    goals: np.ndarray
    """For `gather`."""
    steps: RelabelledSteps
    rewards: np.ndarray
    success: np.ndarray | None = None
    """With a `terminated_fn`: the step reaches the new goal."""
    old_success: np.ndarray | None = None
    """With a `terminated_fn`: the step was recorded as a termination because it reached the old goal."""


class Relabeller:
    def __init__(self, drawable: DrawableSteps, random: RandomStream, options: Hindsight, gamma: float) -> None:
        self._reader = reader = drawable.reader
        self._random = random
        self._options = options
        self._gamma = gamma
        self._joint = drawable.arrays.joint
        agents = drawable.arrays.teams.ravel()
        self._lives = drawable
        if self._joint:  # A goal comes from one agent's life, but the sampler knows only the team's episodes.
            no_lookback = np.zeros_like(drawable.arrays.lookback)
            self._lives = DrawableSteps(reader, agents[:, None].tolist(), 1, no_lookback, joint=False, n_step=1)
        team = agents if self._joint else agents[:0]
        self._rule = GoalRule(team=team, strategy=options.strategy_number, ratio=options.ratio)
        self._groups = [own for group in reader.schema.groups if len(own := np.intersect1d(group, agents))]
        self._goal_columns = {int(group[0]): _goal_columns(reader.schema, group[0]) for group in self._groups}

    def prepare(self, picks: Picks, cells: Picks) -> Relabelling:
        """Choose goals, get their rewards, and cut `cells` at the first success."""
        self._lives.catch_up()
        relabeled = np.empty(picks.shape, bool)
        goals = np.empty((len(self._rule.team) or len(picks), cells.shape[1]), np.int64)
        windows = np.empty_like(goals)
        arrays = (self._reader.arrays, self._lives.arrays, self._rule, self._random.state, self._reader.margin)
        total = choose_goals.run_for(goals.size)(*arrays, picks, cells, relabeled, goals, windows)
        steps = np.empty(total, RELABELLED_STEP)
        list_steps.run_for(total)(self._rule, cells, cells.shape[1] // picks.shape[1], goals, windows, steps)
        result = Relabelling(relabeled, goals, steps, np.empty(len(steps)))
        if self._options.terminated_fn is not None:
            result.success, result.old_success = np.zeros((2, len(steps)), bool)
        for group in self._groups:
            self._judge(result, group)
        if result.success is not None and result.old_success is not None:
            kept = _cut_at_success(picks, cells, steps, result.success)
            return Relabelling(
                relabeled, goals, steps[kept], result.rewards[kept], result.success[kept], result.old_success[kept]
            )
        return result

    def _judge(self, result: Relabelling, group: np.ndarray) -> None:
        """Ask the user's functions about the steps of one group of agents."""
        own: Any = np.isin(result.steps["step"]["agent"], group) if len(self._groups) > 1 else slice(None)
        steps = result.steps[own]
        agent = int(group[0])
        if not len(steps):
            return
        result.rewards[own] = self._ask("reward_fn", agent, steps, _ACHIEVED, steps["goal"])
        if result.success is None or result.old_success is None:
            return
        result.success[own] = self._ask("terminated_fn", agent, steps, _ACHIEVED, steps["goal"])
        ended = self._reader.headers(steps["step"])["terminated"].copy()
        if ended.any():
            ended[ended] = self._ask("terminated_fn", agent, steps[ended], _DESIRED, steps["step"][ended])
        result.old_success[own] = ended

    def _ask(self, name: str, agent: int, steps: RelabelledSteps, goal_key: str, goal_rows: Rows) -> np.ndarray:
        achieved = self._read_goal(agent, _ACHIEVED, steps["next"])
        goal = self._read_goal(agent, goal_key, goal_rows)
        extras = self._reader.read("extras", agent, steps["step"]) or {}
        for rows in (steps["step"], steps["next"], goal_rows):
            self._reader.check(rows)
        return ask(self._options, name, len(steps), achieved, goal, extras)

    def _read_goal(self, agent: int, key: str, rows: Rows) -> Tree:
        spec, columns = self._goal_columns[agent][key]
        return spec.build([self._reader.read_column(column, rows) for column in columns])

    def check(self, result: Relabelling, cells: Picks) -> None:
        """Raise `Overwritten` if the row of a new goal may have changed."""
        if not self._reader.look_for_losses():
            return
        goals = np.empty(result.goals.shape, ROW)
        goals["agent"] = self._rule.team[:, None] if self._joint else cells["agent"]
        goals["lane"] = cells["lane"]
        goals["count"] = result.goals
        self._reader.check(goals)

    def correct(self, result: Relabelling, fields: Mapping[str, np.ndarray]) -> None:
        """Put the new rewards and flags into a gathered batch."""
        fields["relabeled"][...] = result.relabeled.reshape(fields["relabeled"].shape)
        _sum_rewards.run_for(len(result.steps))(result.steps, result.rewards, self._gamma, fields["reward"].reshape(-1))
        if result.success is None or result.old_success is None:
            return
        windows = (fields["_next_age"] - fields["_age"]) * (fields["_age"] >= 0)
        decay = self._gamma ** windows.astype(np.float64)
        terminated, truncated, discount = (fields[name].reshape(-1) for name in ("terminated", "truncated", "discount"))

        won = result.steps["cell"][result.success]
        terminated[won] = True
        truncated[won] = False
        discount[won] = 0

        cut_short = result.steps["cell"][result.old_success & ~result.success]
        terminated[cut_short] = False
        truncated[cut_short] = True
        discount[cut_short] = decay.reshape(-1)[cut_short]

        if self._joint:
            fields["next_alive"][...] = (fields["_next_age"] >= 0) & ~fields["terminated"]
            team_decay = self._gamma ** windows.max(0).astype(np.float64)
            fields["team_discount"][...] = team_decay * fields["next_alive"].any(0)


def _goal_columns(schema: Schema, agent: int) -> dict[str, tuple[SpaceSpec, list[Column]]]:
    spec = schema.specs["obs"][agent]
    name = schema.agents[agent]
    columns = {key: schema.columns_of(agent, "obs", key) for key in (_ACHIEVED, _DESIRED)}
    if not all(columns.values()):
        raise ValueError(
            f"hindsight needs a Dict observation with {_ACHIEVED!r} and {_DESIRED!r}, but {name!r} has {spec}."
        )
    achieved = SpaceSpec(spec.space[_ACHIEVED])
    desired = SpaceSpec(spec.space[_DESIRED])
    if achieved.signature != desired.signature:
        raise ValueError(f"hindsight needs goals alike, but {name!r} achieves {achieved} and desires {desired}.")
    return {_ACHIEVED: (achieved, columns[_ACHIEVED]), _DESIRED: (desired, columns[_DESIRED])}


def _cut_at_success(picks: Picks, cells: Picks, steps: RelabelledSteps, success: np.ndarray) -> np.ndarray:
    """End each draw's cells with its first success after the burn-in. Returns which of the steps are left."""
    counts = steps["step"]["count"]
    draws = steps["draw"]
    success &= counts >= picks["count"].reshape(-1)[draws]
    last = np.full(picks.size, 1 << 62)
    np.minimum.at(last, draws[success], counts[success])
    by_draw = cells.reshape(picks.size, -1)
    steps_left = last[:, None] - by_draw["count"] + 1
    by_draw["limit"] = np.minimum(by_draw["limit"], steps_left)
    by_draw["count"] = np.where(steps_left > 0, by_draw["count"], -1)
    return counts <= last[draws]


@kernel
def _sum_rewards(
    steps: RelabelledSteps, rewards: Floats, gamma: float, out: Annotated[np.ndarray, ArrayOf(np.float32)]
) -> None:
    total = 0.0
    discount = 1.0
    for i in range(len(steps)):
        if steps[i].offset == 0:
            total = 0.0
            discount = 1.0
        total += discount * rewards[i]
        discount *= gamma
        out[steps[i].cell] = total
