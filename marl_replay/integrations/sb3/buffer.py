"""A replay buffer for Stable-Baselines3's off-policy algorithms."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from marl_replay.batch import Batch
from marl_replay.common import cached_property, number_between, whole_number
from marl_replay.integrations.building import end_episodes, open_store, split_options, to_tensors, warn_of_default_gamma
from marl_replay.rings import ROW, count_of
from marl_replay.sampling import DEFAULT_GAMMA, AgentSampler
from marl_replay.schema import ONLY_AGENT, Tree
from marl_replay.store import Input, Store, TransitionWriter

_SAMPLER_OPTIONS = ("priority", "selector", "stride", "seed")


class ReplayBuffer(buffers.ReplayBuffer):
    """Give this class as `replay_buffer_class`, for any observation space. It has none of its base's arrays.

    The first seven arguments are Stable-Baselines3's. The others go into `replay_buffer_kwargs`.

    Args:
        optimize_memory_usage: it changes nothing, since each observation is always stored once.
        n_steps: for n-step returns. The algorithm does not pass its own.
        gamma: for n-step returns. The algorithm does not pass this either, so repeat its `gamma` here.
        **options: `path`, `compress` or `storage` for the store; `priority`, `selector`, `stride` or `seed` for the
            sampler. A store that is already at `path` is continued.

    Attributes:
        store (Store): one agent, with a lane for each environment. Box actions are scaled to `[-1, 1]`.
        sampler (AgentSampler): it gives NumPy arrays.
        last_batch: the `mr.Batch` behind the newest samples, with their `index` and `weight`.

    Examples:
        >>> from stable_baselines3 import DQN
        >>> from marl_replay.integrations.sb3 import ReplayBuffer
        >>> model = DQN("MlpPolicy", "CartPole-v1", buffer_size=100, replay_buffer_class=ReplayBuffer).learn(8)
        >>> len(model.replay_buffer.store), model.replay_buffer.sample(32).observations.shape
        (8, torch.Size([32, 4]))
    """

    last_batch: Batch | None = None

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        **options: Any,
    ) -> None:
        steps_per_env = max(whole_number("buffer_size", buffer_size, 0) // n_envs, 1)
        buffers.BaseBuffer.__init__(self, steps_per_env, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = whole_number("n_steps", n_steps, 1)
        self.gamma = DEFAULT_GAMMA if gamma is None else number_between("gamma", gamma, 0, 1)
        warn_of_default_gamma(self.n_steps, gamma)
        if optimize_memory_usage:  # A second `learn` then marks a step as done here. We see the reset by ourselves.
            self.dones = {}  # type: ignore[assignment]
        self._keys = list(observation_space.spaces) if isinstance(observation_space, spaces.Dict) else None
        self._no_flags = np.zeros(n_envs, bool)
        generator: Any = np.random.get_state()
        random_state = np.append(generator[1], generator[2])
        self._store_options, self._sampler_options = split_options(options, _SAMPLER_OPTIONS, random_state)
        if options.get("path") is None:  # Loading a model builds a buffer too, and must not claim the files.
            self._open()

    def _open(self) -> None:
        self.sampler  # noqa: B018  It is built on first use, and the store with it.

    def _extra_spaces(self) -> dict[str, spaces.Space]:
        return {}

    def _extras(self) -> list[np.ndarray]:
        """Those of the step that is being added."""
        return []

    def _further_options(self) -> dict[str, Any]:
        return {}

    @cached_property
    def store(self) -> Store:
        """One agent, with a lane for each environment. With `path`, it is opened on first use."""
        actions = self.action_space
        if isinstance(actions, spaces.Box):
            actions = spaces.Box(-1, 1, actions.shape, np.float32)
        return open_store(
            {ONLY_AGENT: self.observation_space},
            {ONLY_AGENT: actions},
            (self.buffer_size + 1) * self.n_envs,  # A lane's newest row is no step yet.
            lanes=self.n_envs,
            extras=self._extra_spaces(),
            **self._store_options,
        )

    @cached_property
    def sampler(self) -> AgentSampler:
        """The sampler behind `sample`. It gives NumPy arrays."""
        options = self._sampler_options | self._further_options()
        return AgentSampler(self.store, n_step=self.n_steps, gamma=self.gamma, **options)

    @cached_property
    def _writer(self) -> TransitionWriter:
        paths = [()] if self._keys is None else [(key,) for key in self._keys]
        inputs = [Input(field, [ONLY_AGENT], path) for field in ("obs", "next_obs") for path in paths]
        inputs += [Input(field, [ONLY_AGENT]) for field in ("action", "reward", "terminated", "truncated")]
        inputs += [Input("extras", [ONLY_AGENT], (name,)) for name in self._extra_spaces()]
        return TransitionWriter(self.store, inputs)

    def __getstate__(self) -> dict[str, Any]:
        self._open()
        return {name: value for name, value in vars(self).items() if name not in ("last_batch", "_writer")}

    def add(self, obs: Tree, next_obs: Tree, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]) -> None:
        """Store one step of every environment. An episode begins wherever `obs` is not the last `next_obs`.

        Raises:
            ValueError: a value does not fit its space, or an action or a reward is not finite. Nothing was stored.

        Examples:
            >>> from marl_replay.integrations.sb3 import ReplayBuffer
            >>> buffer = ReplayBuffer(100, spaces.Discrete(9), spaces.Discrete(2), device="cpu")
            >>> buffer.add(np.array([3]), np.array([4]), np.array([1]), np.array([0.5]), np.array([False]), [{}])
            >>> buffer.sample(1).next_observations.tolist()
            [[4]]
        """
        terminated = done
        if not np.count_nonzero(done):
            terminated = done = self._no_flags
        elif self.handle_timeout_termination:
            terminated = np.logical_and(done, [not info.get("TimeLimit.truncated") for info in infos])
        if self._keys is None:
            arrays = [obs, next_obs, action, reward, terminated, done]
        else:
            arrays = [*map(obs.get, self._keys), *map(next_obs.get, self._keys), action, reward, terminated, done]
        self._writer.write(arrays + self._extras(), self.n_envs)
        self.pos += 1
        if self.pos == self.buffer_size:
            self.pos = 0
            self.full = True

    def size(self) -> int:
        """The steps held for each environment. An episode's final observation takes the place of one."""
        return len(self.store) // self.n_envs

    def reset(self) -> None:
        """Truncate the open episodes, and drop all steps."""
        super().reset()
        end_episodes(self.store)
        self.store.clear()

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """`ReplayBufferSamples`, or for Dict observations `DictReplayBufferSamples`, on `self.device`.

        Raises:
            NotEnoughData: the buffer is empty.
        """
        self.last_batch = batch = self.sampler.sample(batch_size)
        return self._samples_of(batch, env)

    def _samples_of(self, batch: Batch, env: VecNormalize | None) -> Any:
        obs = self._as_shown(batch.obs, env)
        next_obs = self._as_shown(batch.next_obs, env)
        rewards = batch.reward if env is None else self._normalized_rewards(batch, env)
        actions = batch.action.reshape(-1, self.action_dim)
        scalars = [batch.terminated.astype(np.float32), rewards]
        if self.n_steps > 1:  # Without discounts, the algorithm takes its own gamma.
            scalars.append((self.gamma**batch.window).astype(np.float32))
        arrays = [*obs, actions, *next_obs, *(values[:, None] for values in scalars)]  # In the samples' order.
        tensors = iter(to_tensors(arrays, self.device))
        if self._keys is None:
            return ReplayBufferSamples(*tensors)
        observations = {key: next(tensors) for key in self._keys}
        action_tensor = next(tensors)
        next_observations = {key: next(tensors) for key in self._keys}
        return DictReplayBufferSamples(observations, action_tensor, next_observations, *tensors)

    def _as_shown(self, obs: Tree, env: VecNormalize | None) -> list[np.ndarray]:
        """The observation's arrays, normalised, and with Discrete values as `[B, 1]`."""
        obs = obs if env is None else env.normalize_obs(obs)
        arrays = [obs] if self._keys is None else [obs[key] for key in self._keys]
        return [array if array.ndim > 1 else array[:, None] for array in arrays]

    def _normalized_rewards(self, batch: Batch, env: VecNormalize) -> np.ndarray:
        """Normalising clips, so each reward of a window is normalised before they are summed."""
        if self.n_steps == 1:
            return env.normalize_reward(batch.reward)
        offsets = np.arange(batch.window.max())
        in_window = offsets < batch.window[:, None]
        rows = np.zeros(in_window.shape, ROW)
        rows["lane"] = batch.lane[:, None]
        rows["count"] = count_of(batch.index, 1, self.n_envs)[:, None] + offsets * in_window
        rewards = self.store.rings.headers(rows.ravel())["reward"].reshape(rows.shape)
        return ((env.normalize_reward(rewards) * in_window) @ self.gamma**offsets).astype(np.float32)
