"""Hindsight experience replay for Stable-Baselines3."""

import copy
from typing import Any

import numpy as np
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.her import GoalSelectionStrategy

from marl_replay.batch import Batch
from marl_replay.common import number_between
from marl_replay.integrations.building import end_episodes
from marl_replay.integrations.sb3.buffer import ReplayBuffer
from marl_replay.sampling import Hindsight
from marl_replay.schema import Tree, array_space

_INFO = "info_number"


class HerReplayBuffer(ReplayBuffer, stable_baselines3.HerReplayBuffer):
    """Takes the arguments of Stable-Baselines3's class of this name, and the keywords of our `ReplayBuffer`.

    Each draw is relabelled with the probability `n_sampled_goal / (n_sampled_goal + 1)`. Steps of an episode that is
    still open are drawn too, with the goals achieved so far.

    Examples:
        >>> from stable_baselines3 import DQN
        >>> from stable_baselines3.common.envs import BitFlippingEnv
        >>> from marl_replay.integrations.sb3 import HerReplayBuffer
        >>> model = DQN("MultiInputPolicy", BitFlippingEnv(4), buffer_size=100, replay_buffer_class=HerReplayBuffer)
        >>> model.learn(8).replay_buffer.sample(32).observations["desired_goal"].shape
        torch.Size([32, 4])
    """

    _normalizer: VecNormalize | None = None
    """During a draw of n-step returns, what normalises each new reward."""

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space,
        env: VecEnv,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        **options: Any,
    ) -> None:
        if copy_info_dict and options.get("path") is not None:
            raise ValueError("copy_info_dict=True keeps Python objects in memory, so it cannot be combined with path=.")
        self.env = env
        self.copy_info_dict = copy_info_dict
        self.n_sampled_goal = n_sampled_goal
        self.her_ratio = 1 - 1 / (number_between("n_sampled_goal", n_sampled_goal, 0, np.inf) + 1)
        strategy: Any = str(getattr(goal_selection_strategy, "name", goal_selection_strategy)).lower()
        self._hindsight = Hindsight(self._new_rewards, strategy=strategy, ratio=self.her_ratio)
        self.goal_selection_strategy = GoalSelectionStrategy[strategy.upper()]
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            device,
            n_envs,
            optimize_memory_usage,
            handle_timeout_termination,
            **options,
        )
        # An info may be any object, which no store can hold. A step has its info's place here as an extra.
        self.infos = np.empty((self.buffer_size if copy_info_dict else 0, n_envs), object)

    def _extra_spaces(self) -> dict[str, spaces.Space]:
        return {_INFO: array_space((), np.int64)} if self.copy_info_dict else {}

    def _extras(self) -> list[np.ndarray]:
        return [self.pos * self.n_envs + np.arange(self.n_envs)] if self.copy_info_dict else []

    def _further_options(self) -> dict[str, Any]:
        return {"hindsight": self._hindsight}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "env"}

    def add(self, obs: Tree, next_obs: Tree, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]) -> None:
        """As `ReplayBuffer.add`. With `copy_info_dict`, the infos are kept for `compute_reward`."""
        place = self.pos
        super().add(obs, next_obs, action, reward, done, infos)
        if self.copy_info_dict:
            self.infos[place] = infos

    def truncate_last_trajectory(self) -> None:
        """Truncate the open episode of every environment."""
        end_episodes(self.store)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """As `ReplayBuffer.sample`. A relabelled draw has its reward from the environment's `compute_reward`."""
        self._normalizer = env if self.n_steps > 1 else None
        try:
            return super().sample(batch_size, env)
        finally:
            self._normalizer = None

    def _new_rewards(self, achieved: np.ndarray, goal: np.ndarray, extras: dict[str, np.ndarray]) -> np.ndarray:
        if self.env is None:
            raise ValueError("A loaded HerReplayBuffer needs an environment for its rewards: call set_env first.")
        infos = copy.deepcopy(self.infos.ravel()[extras[_INFO]]) if self.copy_info_dict else [{} for _ in goal]
        achieved, goal = (values if values.ndim > 1 else values[:, None] for values in (achieved, goal))
        (answer,) = self.env.env_method("compute_reward", achieved, goal, infos, indices=[0])
        rewards = np.asarray(answer, np.float32).ravel()
        return rewards if self._normalizer is None else self._normalizer.normalize_reward(rewards)

    def _normalized_rewards(self, batch: Batch, env: VecNormalize) -> np.ndarray:
        rewards = super()._normalized_rewards(batch, env)
        return rewards if self.n_steps == 1 else np.where(batch.relabeled, batch.reward, rewards)
