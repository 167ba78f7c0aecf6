"""A memory for AgileRL's `train_multi_agent_off_policy`."""

from typing import Any, NamedTuple

import numpy as np
import torch
from agilerl.components import replay_buffer
from gymnasium import spaces
from tensordict import TensorDict

from marl_replay.batch import Batch, ByAgent, Device, values_of
from marl_replay.common import whole_number
from marl_replay.integrations.agilerl.environments import Ending, KeepFinalObservation, VectorEnv
from marl_replay.integrations.building import end_episodes, open_store, split_options
from marl_replay.integrations.tensordicts import Key, build_tensordict, part_at
from marl_replay.sampling import JointSampler
from marl_replay.schema import Agent, DoesNotFit, Leaf, array_space, refusal, to_numpy
from marl_replay.store import Input, TransitionWriter

_SAMPLER_OPTIONS = ("selector", "stride", "transform", "seed")
_FLAGS = ("terminated", "truncated", "acts", "joins")


class _Observed(NamedTuple):
    """One array of one agent's observation."""

    number: int
    agent: Agent
    leaf: Leaf
    key: Key
    """Under "obs" and "next_obs"."""


class ReplayBuffer(replay_buffer.ReplayBuffer):
    """The `memory` for MADDPG and MATD3. At a time limit, `next_obs` is the episode's true final observation.

    Args:
        env: the `VectorEnv` or `KeepFinalObservation` that the trainer is given.
        capacity: as for `Store`. A step of all agents takes one row, and an episode's final observation one more.
        device: of the draws.
        **options: `path`, `compress` or `storage` for the store; `selector`, `stride`, `transform` or `seed` for the
            sampler. These learners know no discounts or weights, so there are no n-step returns or priorities.

    Attributes:
        store: a lane for each copy. Its actions are the actors' outputs, as AgileRL stores them.
        sampler: a `JointSampler` of NumPy arrays.
        env: it is not pickled. Assign it again to add to a loaded memory.
        size (int): the same as `len(memory)`.

    Examples:
        >>> from agilerl.algorithms import MADDPG
        >>> from agilerl.training.train_multi_agent_off_policy import train_multi_agent_off_policy
        >>> from marl_replay.envs import Counting
        >>> from marl_replay.integrations.agilerl import KeepFinalObservation, ReplayBuffer
        >>> env = KeepFinalObservation(Counting(agents=2))
        >>> memory = ReplayBuffer(env, capacity=100)
        >>> agents = env.possible_agents
        >>> learner = MADDPG([*map(env.observation_space, agents)], [*map(env.action_space, agents)], agents)
        >>> settings = {"max_steps": 10, "evo_steps": 10, "verbose": False}
        >>> _ = train_multi_agent_off_policy(env, "counting", "MADDPG", [learner], memory, **settings)
        >>> len(memory), memory.sample(32)["obs", "agent_0"].shape
        (10, torch.Size([32, 3]))
    """

    def __init__(
        self, env: VectorEnv | KeepFinalObservation, capacity: float, *, device: Any = "cpu", **options: Any
    ) -> None:
        if isinstance(env, VectorEnv):
            seen, actions, lanes = env.single_observation_space, env.single_action_space, env.num_envs
        elif isinstance(env, KeepFinalObservation):
            seen, actions, lanes = env.observation_space, env.action_space, 1
        else:
            raise TypeError(
                f"env is a {type(env).__name__}, which drops final observations. Build it with this module's "
                "VectorEnv(env_fns), or wrap a single environment in KeepFinalObservation(env)."
            )
        super().__init__(whole_number("capacity", capacity, 1), Device(device).device)
        store_options, sampler_options = split_options(options, _SAMPLER_OPTIONS, torch.get_rng_state().numpy())
        self.env: VectorEnv | KeepFinalObservation | None = env
        self._agents = agents = list(env.possible_agents)
        self.store = open_store(
            {agent: _without_float64(seen(agent)) for agent in agents},
            {agent: array_space([spaces.flatdim(actions(agent))], np.float32) for agent in agents},
            self.max_size,
            lanes=lanes,
            **store_options,
        )
        self.sampler = JointSampler(self.store, **sampler_options)
        self.counter = self.store.total_steps
        self._observed = [
            _Observed(number, agent, leaf, (agent, *map(_name_of_part, leaf.path)))
            for number, agent in enumerate(agents)
            for leaf in self.store.rings.schema.specs["obs"][number].leaves
        ]
        inputs = [Input(field, [own.agent], own.leaf.path) for field in ("obs", "next_obs") for own in self._observed]
        inputs += [Input("action", [agent]) for agent in agents]
        inputs += [Input(field, agents, agent_axis=True) for field in ("reward", *_FLAGS)]
        self._writer = TransitionWriter(self.store, inputs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"env": None}

    def __len__(self) -> int:
        """The steps held, over all copies of the environment."""
        return len(self.store)

    size = property(__len__)

    @property
    def is_full(self) -> bool:
        """Whether every row of every lane is in use."""
        return bool((self.store.rings.rows_held == self.store.rings.schema.ring_size).all())

    def clear(self) -> None:
        """Truncate the open episodes, and drop all steps."""
        end_episodes(self.store)
        self.store.clear()

    def add(self, data: TensorDict) -> None:
        """Store the step that the environment has just taken: `obs`, `action`, `reward`, `next_obs` and `done`.

        Raises:
            ValueError: a value is missing or does not fit. Nothing was stored.
        """
        if self.env is None:
            raise refusal("A loaded memory needs its environment, for the final observations: assign memory.env")
        count = data.batch_size.numel()
        obs = _arrays(data, "obs", [own.key for own in self._observed])
        next_obs = _arrays(data, "next_obs", [own.key for own in self._observed])
        keys: list[Key] = [(agent,) for agent in self._agents]
        actions = [array.reshape(count, -1) for array in _arrays(data, "action", keys)]
        reward, done = (np.column_stack(_arrays(data, field, keys)) for field in ("reward", "done"))

        is_told = ~np.isnan(reward + done)  # A missing agent is NaN.
        terminated = done == 1
        acts = is_told.copy()
        truncated = np.zeros_like(acts)
        if (endings := self.env.take_endings()) and len(endings) == count:
            next_obs = [array.copy() for array in next_obs]
            for lane, ending in enumerate(endings):
                if ending is not None:
                    truncated[lane] = [agent in ending.truncated for agent in self._agents]
                    acts[lane] &= [agent not in ending.joined for agent in self._agents]
                    self._restore(ending, [array[lane, ...] for array in next_obs])
        if np.count_nonzero(terminated | ~acts):
            obs = self._without_nan(obs)
            next_obs = self._without_nan(next_obs)
        self._writer.write([*obs, *next_obs, *actions, reward, terminated, truncated, acts, is_told], count)
        self.counter += count

    def _restore(self, ending: Ending, next_obs: list[np.ndarray]) -> None:
        """Put back into one copy's values what the vector environment has dropped."""
        if ending.final_observations is None:
            return
        for own, target in zip(self._observed, next_obs, strict=True):
            final = ending.final_observations.get(own.agent)
            try:
                value = 0 if final is None else own.leaf.convert(part_at(final, own.leaf.path))
            except DoesNotFit as problem:
                raise refusal(f"final observation of {own.agent!r}{problem}") from None
            target[...] = value

    def _without_nan(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """For the spaces of integers, which cannot hold a missing agent's placeholder."""
        pairs = zip(self._observed, arrays, strict=True)
        return [array if own.leaf.dtype.kind == "f" else np.nan_to_num(array) for own, array in pairs]

    def sample(self, batch_size: int, return_idx: bool = False, *, beta: float = 0.4) -> TensorDict:
        """Steps with replacement, as float32 in the nesting of `add`. As in AgileRL's own memory, `beta` is unused.

        Raises:
            NotEnoughData: the memory is empty.
        """
        return self._as_tensordict(self.sampler.sample(batch_size), return_idx)

    def _as_tensordict(self, batch: Batch, return_idx: bool = False) -> TensorDict:
        values = values_of(batch)
        alive = values["alive"]
        has_absent = not alive.all()

        def of_agent(field: str, number: int, path: tuple[Any, ...] = ()) -> np.ndarray:
            value = values[field]
            is_apart = isinstance(value, ByAgent)
            array = part_at(value[self._agents[number]], path) if is_apart else part_at(value, path)[number]
            return (array if array.ndim > 1 else array[:, None]).astype(np.float32, copy=False)

        arrays: dict[Key, np.ndarray] = {}
        for field, present in (("obs", alive), ("next_obs", alive | values["next_alive"])):
            for own in self._observed:
                arrays[field, *own.key] = array = of_agent(field, own.number, own.leaf.path)
                if has_absent and own.leaf.dtype.kind == "f":
                    array[~present[own.number]] = np.nan
        for number, agent in enumerate(self._agents):
            arrays["action", agent] = of_agent("action", number)
            for key, field in (("reward", "reward"), ("done", "terminated")):
                arrays[key, agent] = array = of_agent(field, number)
                if has_absent:
                    array[~alive[number]] = np.nan
        if return_idx:
            arrays["idxs",] = values["index"]
        return build_tensordict(arrays, alive.shape[1], self.device, {})


def _arrays(data: TensorDict, field: str, keys: list[Key]) -> list[np.ndarray]:
    node = data.get(field, None)
    tensors = [None if node is None else node.get(key, None) for key in keys]
    for key, tensor in zip(keys, tensors, strict=True):
        if tensor is None:
            raise refusal(f"{field} of {key[0]!r}{''.join(f'[{name!r}]' for name in key[1:])} is missing")
    return list(map(to_numpy, tensors))


def _name_of_part(key: str | int) -> str:
    return key if isinstance(key, str) else f"tuple_obs_{key}"


def _without_float64(space: Any) -> spaces.Space:
    """AgileRL has made every value float32 before we see it."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _without_float64(part)) for key, part in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_without_float64, space.spaces))
    return array_space(space.shape, np.float32) if space.dtype == np.float64 else space
