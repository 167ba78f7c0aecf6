"""What a TorchRL environment declares about its agents."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from torchrl.data import Categorical
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, TransformedEnv

from marl_replay.integrations.tensordicts import Key, as_key
from marl_replay.schema import ONLY_AGENT


@dataclass(frozen=True)
class Group:
    """Agents whose values stand under one key, along an axis. A single agent has the key `()`, and no axis."""

    key: Key
    agents: tuple[Any, ...]
    first: int
    """The position of its first agent in the store."""

    @property
    def positions(self) -> slice:
        """Its part of an agent axis."""
        return slice(self.first, self.first + len(self.agents))

    def has(self, key: Key) -> bool:
        return key[: len(self.key)] == self.key


@dataclass(frozen=True)
class Teams:
    groups: tuple[Group, ...]
    action_keys: tuple[Key, ...]
    reward_keys: tuple[Key, ...]
    choices: dict[Key, int]
    """The number of choices of each categorical action."""
    lanes: int
    takes_turns: bool
    """Then a group's "mask" says whose turn it is, not who is alive."""

    def among(self, keys: Collection[Key]) -> "Teams":
        """Without the groups that have none of these keys, as in a buffer that is kept for one group."""
        groups: list[Group] = []
        for group in [group for group in self.groups if any(map(group.has, keys))] or self.groups:
            groups.append(replace(group, first=sum(len(other.agents) for other in groups)))
        gone = [group for group in self.groups if group.key not in [other.key for other in groups]]

        def kept(keys: tuple[Key, ...]) -> tuple[Key, ...]:
            return tuple(key for key in keys if not any(group.has(key) for group in gone))

        actions = kept(self.action_keys)
        return replace(self, groups=tuple(groups), action_keys=actions, reward_keys=kept(self.reward_keys))


def teams_of(env: EnvBase) -> Teams:
    if not isinstance(env, EnvBase):
        raise TypeError(f"env must be a TorchRL environment, such as a PettingZooWrapper, but is {type(env).__name__}.")
    action_keys = tuple(map(as_key, env.action_keys))
    specs = {key: env.full_action_spec[key] for key in action_keys}
    sizes = dict(_group_of(env, key) for key in action_keys)
    if () in sizes and len(sizes) > 1:
        raise ValueError(f"Either all actions or none must be in groups of agents, but they are {action_keys}.")
    one = None if () in sizes else _one_copy(env)
    names = getattr(one, "group_map", None) or {}
    groups: list[Group] = []
    for key, size in sizes.items():
        agents = names.get(key[-1], ()) if key else ()
        if len(agents) != size:
            agents = [f"{'_'.join(key)}_{number}" for number in range(size)] if key else [ONLY_AGENT]
        groups.append(Group(key, tuple(agents), sum(len(group.agents) for group in groups)))
    return Teams(
        groups=tuple(groups),
        action_keys=action_keys,
        reward_keys=tuple(map(as_key, env.reward_keys)),
        choices={key: int(spec.n) for key, spec in specs.items() if type(spec) is Categorical and spec.n > 0},
        lanes=math.prod(env.batch_size),
        takes_turns=getattr(one, "parallel", True) is False,
    )


def _group_of(env: EnvBase, action_key: Key) -> tuple[Key, int]:
    """The key of an action's group, and its size."""
    for length in range(1, len(action_key)):
        shape = env.full_action_spec[action_key[:length]].shape
        if len(shape) > len(env.batch_size):
            return action_key[:length], shape[len(env.batch_size)]
    return (), 1


def _one_copy(env: EnvBase) -> EnvBase:
    """Asking a `ParallelEnv` for an attribute that its copies lack would end its workers, so we build one more."""
    if isinstance(env, TransformedEnv):
        return _one_copy(env.base_env)
    if isinstance(env, ParallelEnv | SerialEnv):
        build = env.create_env_fn[0]
        return _one_copy(build if isinstance(build, EnvBase) else build(**env.create_env_kwargs[0]))
    return env
