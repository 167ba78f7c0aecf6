"""AgileRL's vector environments reset within `step`, and drop the final observation. These keep it."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from agilerl.vector.pz_async_vec_env import AsyncPettingZooVecEnv
from pettingzoo import ParallelEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper

from marl_replay.schema import Agent, Tree


class Ending(NamedTuple):
    """What AgileRL's transition does not tell of a step."""

    truncated: list[Agent]
    final_observations: dict[Agent, Tree] | None
    """None, unless the episode is over."""


class KeepFinalObservation(BaseParallelWrapper):
    """Wrap one environment in this, outermost, to train on it without `VectorEnv`. It changes nothing that it returns."""

    def __init__(self, env: ParallelEnv) -> None:
        super().__init__(env)
        self.ending: Ending | None = None
        """Of the newest step, if that ended a life. It outlasts the reset that follows."""

    def step(self, actions: Any) -> Any:
        observations, _, terminations, truncations, _ = result = self.env.step(actions)
        truncated = [agent for agent, flag in truncations.items() if flag]
        is_over = all(flag or agent in truncated for agent, flag in terminations.items())
        final = copy.deepcopy(dict(observations)) if is_over else None
        self.ending = Ending(truncated, final) if truncated or is_over else None
        return result

    def take_endings(self) -> list[Ending | None] | None:
        """For each copy, the newest step's ending; or None if no copy has one. It is given only once."""
        ending = self.ending
        self.ending = None
        return None if ending is None else [ending]


class VectorEnv(AsyncPettingZooVecEnv):
    """`AsyncPettingZooVecEnv`, with the same arguments, which puts each copy into a `KeepFinalObservation`."""

    def __init__(self, env_fns: Sequence[Callable[[], ParallelEnv]], *args: Any, **options: Any) -> None:
        self._endings: list[Ending | None] | None = None
        super().__init__([functools.partial(_kept, build) for build in env_fns], *args, **options)

    def step_wait(self, timeout: float | None = None) -> Any:
        _, _, terminations, truncations, _ = result = super().step_wait(timeout)
        has_ended = any((flags == 1).any() for flags in (*terminations.values(), *truncations.values()))
        self._endings = list(self.get_attr("ending")) if has_ended else None
        return result

    def take_endings(self) -> list[Ending | None] | None:
        """As that of `KeepFinalObservation`."""
        endings = self._endings
        self._endings = None
        return endings


def _kept(build: Callable[[], ParallelEnv]) -> KeepFinalObservation:
    return KeepFinalObservation(build())
