"""A sampler's options, checked once."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypedDict

from marl_replay._util import names_in_words, number_between, one_of, whole_number
from marl_replay.store.layout import Layout

GoalFunction = Callable[[Any, Any, Any], Any]


@dataclass(frozen=True, kw_only=True)
class Priority:
    """Draw a step in proportion to `(abs(error) + epsilon) ** alpha`.

    `batch.weight` is `(priority / least priority in the batch) ** -beta`. Anneal it through `sampler.beta`.
    """

    alpha: float = 0.6
    beta: float = 0.4
    epsilon: float = 1e-6

    def __post_init__(self) -> None:
        for name in ("alpha", "beta", "epsilon"):
            object.__setattr__(self, name, number_between(name, getattr(self, name), 0, sys.float_info.max))


@dataclass(frozen=True)
class Hindsight:
    """Replace `desired_goal` by a goal that the same life achieved, and compute the rewards again.

    Args:
        reward_fn: `(achieved_goal [N, ...], goal [N, ...], extras) -> [N]`, on NumPy arrays. `extras` is a
            dict of the declared fields, `[N, ...]` each.
        strategy: the goal is achieved later than the step ("future"), at the life's end ("final"), or at
            any time of it ("episode").
        ratio: the probability that a draw is relabelled.
        terminated_fn: like `reward_fn`, and true on success. A relabelled window then ends at its first one.
    """

    reward_fn: GoalFunction
    _: KW_ONLY
    strategy: Literal["future", "final", "episode"] = "future"
    ratio: float = 0.8
    terminated_fn: GoalFunction | None = None

    def __post_init__(self) -> None:
        one_of("strategy", self.strategy, "future", "final", "episode")
        object.__setattr__(self, "ratio", number_between("ratio", self.ratio, 0, 1))
        if not callable(self.reward_fn) or not (self.terminated_fn is None or callable(self.terminated_fn)):
            raise ValueError("reward_fn and terminated_fn must be functions of (achieved_goal, goal, extras).")


class Keywords(TypedDict, total=False):
    """The options that every sampler takes."""

    history: int | None
    padding: Literal["zeros", "repeat"]
    n_step: int
    gamma: float
    delay: int | Mapping[Any, int] | None
    prev_action: bool
    hindsight: Hindsight | None
    priority: Priority | None
    seed: int | None
    device: Any


@dataclass(frozen=True, kw_only=True)
class Options:
    history: int | None = None
    padding: Literal["zeros", "repeat"] = "zeros"
    n_step: int = 1
    gamma: float = 0.99
    delay: int | Mapping[Any, int] | None = None
    prev_action: bool = False
    hindsight: Hindsight | None = None
    priority: Priority | None = None
    seed: int | None = None
    device: Any = None

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            "n_step": whole_number("n_step", self.n_step, 1),
            "gamma": number_between("gamma", self.gamma, 0, 1),
            "delay": checked_delay(self.delay),
            "history": None if self.history is None else whole_number("history", self.history, 1),
            "seed": None if self.seed is None else whole_number("seed", self.seed, 0),
        }
        vars(self).update(checked)
        one_of("padding", self.padding, "zeros", "repeat")
        for name, kind in (("hindsight", Hindsight), ("priority", Priority)):
            if not isinstance(getattr(self, name), kind | None):
                raise ValueError(f"{name} must be an mr.{kind.__name__} or None, but is {getattr(self, name)!r}.")

    def delay_of(self, agent: Any) -> int:
        return delay_of(self.delay, agent)

    def lookback(self, agent: Any) -> int:
        """How many rows before a step its fields reach."""
        return max((self.history or 1) - 1 + self.delay_of(agent), int(self.prev_action))

    def check_against(self, layout: Layout, agents: list[Any]) -> None:
        for agent in self.delay if isinstance(self.delay, Mapping) else ():
            layout.number_of(agent)
        for agent in agents:
            if self.lookback(agent) >= layout.schema.block:
                raise ValueError(
                    f"history and delay need {self.lookback(agent) + 1} rows of {agent!r}, but a lane has only "
                    f"{layout.schema.block}. Raise the store's capacity."
                )


def checked_delay(delay: Any) -> Any:
    if isinstance(delay, Mapping):
        return {agent: whole_number(f"delay of {agent!r}", steps, 0) for agent, steps in delay.items()}
    return None if delay is None else whole_number("delay", delay, 0)


def delay_of(delay: Any, agent: Any) -> int:
    if not isinstance(delay, Mapping):
        return delay or 0
    if agent not in delay:
        raise ValueError(f"delay names {names_in_words(delay)}, but needs every agent: {agent!r} is missing.")
    return delay[agent]
