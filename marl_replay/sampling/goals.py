"""Hindsight's options, and the kernels that choose new goals."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np

from marl_replay.common import number_between, one_of
from marl_replay.kernels import ArrayOf, Bound, Integers, helper, kernel, prefetch, shared_helper
from marl_replay.rings import ROW, RingArrays, header_address, header_of
from marl_replay.sampling.picks import Picks
from marl_replay.sampling.randomness import RandomState, below, uniform
from marl_replay.sampling.spans import DrawableArrays, find_span, ring_of, span_of
from marl_replay.schema import OBSERVED, Tree, to_numpy

GoalFunction: TypeAlias = Callable[[Any, Any, Any], Any]
STRATEGIES = ("future", "final", "episode")
_FUTURE = STRATEGIES.index("future")
_EPISODE = STRATEGIES.index("episode")

RELABELLED_STEP = np.dtype(
    [
        ("step", ROW),
        ("next", ROW),
        ("goal", ROW),
        ("cell", np.int64),  # Whose window the step is in, counted over all agents.
        ("draw", np.int64),  # Counted over all pools.
        ("offset", np.int64),  # The step's place in the window.
    ],
    align=True,
)
RelabelledSteps: TypeAlias = Annotated[np.ndarray, ArrayOf(RELABELLED_STEP)]
ByCell: TypeAlias = Annotated[np.ndarray, ArrayOf(np.int64, 2)]
"""`[agent axis, cells]`."""

NO_GOALS = np.empty((0, 0), np.int64)


@dataclass(frozen=True)
class Hindsight:
    """Replace `desired_goal` by a goal that the same life achieved, and compute the rewards again.

    Give it to a sampler as `hindsight=`. Observations must be Dicts whose `achieved_goal` and `desired_goal` have the
    same space. The store never changes. See docs/semantics.md#hindsight.

    Args:
        reward_fn: `(achieved_goal [N, ...], goal [N, ...], extras) -> [N]`, on NumPy arrays. `extras` is a
            dict of the declared fields, `[N, ...]` each.
        strategy: the goal is achieved later than the step ("future"), at the life's end ("final"), or at
            any time of it ("episode").
        ratio: the probability that a draw is relabelled.
        terminated_fn: like `reward_fn`, and true on success. A relabelled window then ends at its first one.

    Examples:
        >>> seen = spaces.Dict(achieved_goal=spaces.Discrete(9), desired_goal=spaces.Discrete(9))
        >>> store = mr.Store({"a": seen}, {"a": spaces.Discrete(2)}, capacity=100)
        >>> store.begin({"a": {"achieved_goal": 0, "desired_goal": 8}})
        >>> store.add({"a": 1}, {"a": {"achieved_goal": 1, "desired_goal": 8}}, {"a": 0}, {}, {})
        >>> hindsight = mr.Hindsight(lambda achieved, goal, extras: 1.0 * (achieved == goal), ratio=1)
        >>> batch = mr.AgentSampler(store, hindsight=hindsight).sample(1)
        >>> batch.obs["desired_goal"].tolist(), batch.reward.tolist()
        ([1], [1.0])
    """

    reward_fn: GoalFunction
    _: KW_ONLY
    strategy: Literal["future", "final", "episode"] = "future"
    ratio: float = 0.8
    terminated_fn: GoalFunction | None = None

    def __post_init__(self) -> None:
        one_of("strategy", self.strategy, STRATEGIES)
        object.__setattr__(self, "ratio", number_between("ratio", self.ratio, 0, 1))
        if not callable(self.reward_fn) or not (self.terminated_fn is None or callable(self.terminated_fn)):
            raise ValueError("reward_fn and terminated_fn must be functions of (achieved_goal, goal, extras).")

    @property
    def strategy_number(self) -> int:
        """The position of `strategy` among "future", "final" and "episode", as the kernels take it."""
        return STRATEGIES.index(self.strategy)


class GoalRule(Bound):
    team: Integers  # Of a joint sampler. Otherwise it is empty, and each pick names its own agent.
    strategy: int
    ratio: float


@shared_helper
def _earliest_goal(strategy: int, step: Any, first: Any, last: Any) -> Any:
    """A step's new goal is drawn from here to `last`, if its life achieved goals at the times `first` to `last`."""
    return step + 1 if strategy == _FUTURE else first if strategy == _EPISODE else last


def choose_goals_of_arrays(
    hindsight: Hindsight, random: np.random.Generator, steps: np.ndarray, last: int
) -> tuple[np.ndarray, np.ndarray]:
    """`choose_goals` for episodes that are in no store, and all have goals at the times 1 to `last`.

    Returns whether each of these steps is relabelled, and the time of its new goal.
    """
    times = random.integers(_earliest_goal(hindsight.strategy_number, steps, 1, last), last + 1, len(steps))
    return random.random(len(steps)) < hindsight.ratio, times


def ask(hindsight: Hindsight, name: str, steps: int, achieved: Tree, goal: Tree, extras: Tree) -> np.ndarray:
    """Call "reward_fn" or "terminated_fn" on so many steps, and check its answer."""
    answer = to_numpy(getattr(hindsight, name)(achieved, goal, extras))
    if answer.shape != (steps,):
        raise ValueError(f"{name} must return shape ({steps},), one value per goal, but gave {answer.shape}.")
    if name == "reward_fn" and not np.isfinite(answer).all():
        raise ValueError("reward_fn returned a NaN or an infinite reward.")
    return answer


@helper
def _goals_of_life(
    rings: RingArrays, lives: DrawableArrays, margin: int, lane: int, agent: int, count: int
) -> tuple[int, int]:
    """The counts of the first and the last goal that the life at a row offers: its held `o[1]`, and `o[T]`."""
    header = header_of(rings, lane, agent, count)
    cursor = rings.cursors[lane, agent]
    if not header.is_step or count >= cursor.head - 1:
        return count, count
    ring = ring_of(lives, agent, lane)
    span = span_of(lives, ring, find_span(lives, ring, lives.spans.start, count))
    not_at_risk = min(cursor.head + margin - rings.ring_size, count)
    return max(count - header.age + 1, cursor.tail, cursor.floor, not_at_risk), span.stop


@kernel
def choose_goals(
    rings: RingArrays,
    lives: DrawableArrays,
    rule: GoalRule,
    random: RandomState,
    margin: int,
    picks: Picks,
    cells: Picks,
    relabeled: Annotated[np.ndarray, ArrayOf(bool, 2)],
    goals: ByCell,
    windows: ByCell,
) -> int:
    """Give each cell the count of its goal's row, or -1, and the length of its window. Returns the lengths' sum."""
    time = cells.shape[1] // picks.shape[1]
    joint = len(rule.team) > 0
    members = max(len(rule.team), 1)
    total = 0
    for pool in range(len(picks)):
        for i in range(picks.shape[1]):
            ahead = picks[pool, min(i + 8, picks.shape[1] - 1)]
            prefetch(header_address(rings, ahead.lane, ahead.agent, ahead.count))
            pick = picks[pool, i]
            relabeled[pool, i] = uniform(random) < rule.ratio
            goal = first = last = -1
            if relabeled[pool, i]:
                for member in range(members):  # Find the life that ends last, of those that act at the start.
                    agent = rule.team[member] if joint else pick.agent
                    low, high = _goals_of_life(rings, lives, margin, pick.lane, agent, pick.count)
                    if high > pick.count and (high > last or (high == last and low < first)):
                        first = low
                        last = high
                earliest = _earliest_goal(rule.strategy, pick.count, first, last)
                goal = earliest + below(random, last - earliest + 1)

            for member in range(members):
                for cell in range(i * time, (i + 1) * time):
                    count = cells[pool, cell].count
                    limit = cells[pool, cell].limit
                    goals[pool + member, cell] = -1
                    windows[pool + member, cell] = 0
                    if goal < 0 or count < 0:
                        continue
                    if joint:  # Clip the goal to this agent's life: its present one, or the one it joins with.
                        agent = rule.team[member]
                        if not header_of(rings, pick.lane, agent, count).is_step:
                            count += limit
                            limit = 0
                        if not header_of(rings, pick.lane, agent, count).status & OBSERVED:
                            continue
                        first, last = _goals_of_life(rings, lives, margin, pick.lane, agent, count)
                    goals[pool + member, cell] = min(max(goal, first), last)
                    windows[pool + member, cell] = max(min(limit, last - count), 0)
                    total += windows[pool + member, cell]
    return total


@kernel
def list_steps(rule: GoalRule, cells: Picks, time: int, goals: ByCell, windows: ByCell, steps: RelabelledSteps) -> None:
    """Spell out the steps of the windows that `choose_goals` gave."""
    joint = len(rule.team) > 0
    listed = 0
    for position in range(len(goals)):
        pool = 0 if joint else position
        for i in range(goals.shape[1]):
            cell = cells[pool, i]
            for offset in range(windows[position, i]):
                entry = steps[listed]
                for row in (entry.step, entry.next, entry.goal):
                    row.agent = rule.team[position] if joint else cell.agent
                    row.lane = cell.lane
                entry.step.count = cell.count + offset
                entry.next.count = cell.count + offset + 1
                entry.goal.count = goals[position, i]
                entry.cell = position * goals.shape[1] + i
                entry.draw = (pool * goals.shape[1] + i) // time
                entry.offset = offset
                listed += 1
