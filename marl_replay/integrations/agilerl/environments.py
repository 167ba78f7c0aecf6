"""AgileRL's vector environments reset within `step`, and drop the final observation. These keep it."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from agilerl.vector.pz_async_vec_env import AsyncPettingZooVecEnv
from pettingzoo import ParallelEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper

from marl_replay.schema import Agent, Tree


class Ending(NamedTuple):
    """What AgileRL's transition does not tell of a step."""

    truncated: list[Agent]
    joined: list[Agent]
    """They have a reward and a flag, but have not acted."""
    final_observations: dict[Agent, Tree] | None
    """None, unless the episode is over."""


class KeepFinalObservation(BaseParallelWrapper):
    """Wrap one environment in this, outermost, to train on it without `VectorEnv`. It changes no result.

    Examples:
        >>> from marl_replay.envs import Counting  # Agent i sees [i, episode, step].
        >>> from marl_replay.integrations.agilerl import KeepFinalObservation
        >>> env = KeepFinalObservation(Counting(agents=1, length=1))
        >>> _ = env.reset()
        >>> _ = env.step({"agent_0": 0})
        >>> _ = env.reset()
        >>> env.ending.final_observations["agent_0"].tolist()
        [0.0, 1.0, 1.0]
    """

    def __init__(self, env: ParallelEnv) -> None:
        super().__init__(env)
        self.ending: Ending | None = None
        """Of the newest step, if a life ended or began in it. It outlasts the reset that follows."""

    def step(self, actions: Any) -> Any:
        """Step the environment, and note in `ending` who was truncated or joined, and any final observations."""
        acting = set(self.env.agents)
        observations, _, terminations, truncations, _ = result = self.env.step(actions)
        joined = [agent for agent in terminations if agent not in acting]
        truncated = [agent for agent, flag in truncations.items() if flag]
        is_over = all(flag or agent in truncated for agent, flag in terminations.items())
        final = copy.deepcopy(dict(observations)) if is_over else None
        self.ending = Ending(truncated, joined, final) if truncated or joined or is_over else None
        return result

    def take_endings(self) -> list[Ending | None] | None:
        """For each copy, the newest step's ending; or None if no copy has one. It is given only once.

        `ReplayBuffer.add` calls this, so do not call it yourself while a memory is being filled.
        """
        ending = self.ending
        self.ending = None
        return None if ending is None else [ending]


class VectorEnv(AsyncPettingZooVecEnv):
    """`AsyncPettingZooVecEnv`, with the same arguments, which puts each copy into a `KeepFinalObservation`.

    Examples:
        >>> from marl_replay.envs import Counting  # Agent i sees [i, episode, step].
        >>> from marl_replay.integrations.agilerl import VectorEnv
        >>> env = VectorEnv([lambda: Counting(agents=1, length=1)])
        >>> _ = env.reset()
        >>> observations, *_ = env.step({"agent_0": np.array([0])})
        >>> observations["agent_0"].tolist()  # The next episode has begun.
        [[0.0, 2.0, 0.0]]
        >>> env.take_endings()[0].final_observations["agent_0"].tolist()
        [0.0, 1.0, 1.0]
        >>> env.close()
    """

    def __init__(self, env_fns: Sequence[Callable[[], ParallelEnv]], *args: Any, **options: Any) -> None:
        self._endings: list[Ending | None] | None = None
        self._were_alive: np.ndarray | bool = False
        super().__init__([functools.partial(_kept, build) for build in env_fns], *args, **options)

    def reset_async(self, *args: Any, **options: Any) -> None:
        """As in AgileRL: tell every copy to reset."""
        self._were_alive = False
        super().reset_async(*args, **options)

    def step_wait(self, timeout: float | None = None) -> Any:
        """As in AgileRL: wait for the step's results. If a life ended or began, it also fetches the copies' endings."""
        _, _, terminations, truncations, _ = result = super().step_wait(timeout)
        flags = np.add(list(terminations.values()), list(truncations.values()), dtype=float)  # NaN for the missing.
        are_alive = flags == 0
        has_changed = (flags > 0).any() or (are_alive > self._were_alive).any()
        self._were_alive = are_alive
        self._endings = list(self.get_attr("ending")) if has_changed else None
        return result

    def take_endings(self) -> list[Ending | None] | None:
        """As that of `KeepFinalObservation`."""
        endings = self._endings
        self._endings = None
        return endings


def _kept(build: Callable[[], ParallelEnv]) -> KeepFinalObservation:
    return KeepFinalObservation(build())
