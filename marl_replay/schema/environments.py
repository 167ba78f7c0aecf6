"""What a store needs to know of an environment: its kind, agents, spaces and number of copies."""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium
import pettingzoo
from gymnasium import spaces

from marl_replay.common import names_in_words
from marl_replay.schema.declared import standard_spaces
from marl_replay.schema.spaces import Agent, array_space
from marl_replay.schema.trees import to_numpy
from marl_replay.schema.vmas import NO_VMAS_STATE, is_vmas, simulator_of, vmas_spaces

ONLY_AGENT = "agent_0"


class Kind(enum.Enum):
    PARALLEL = enum.auto()
    AEC = enum.auto()
    SINGLE = enum.auto()
    GYMNASIUM_VECTOR = enum.auto()
    SUPERSUIT_VECTOR = enum.auto()
    # A Gymnasium environment, or a vector of them, whose Tuple spaces have a part for each of the named agents.
    TUPLE = enum.auto()
    TUPLE_VECTOR = enum.auto()
    VMAS = enum.auto()
    VMAS_VECTOR = enum.auto()  # In its `gymnasium_vec` wrapper.


@dataclass(frozen=True)
class Description:
    kind: Kind
    observation_spaces: dict[Agent, spaces.Space]
    action_spaces: dict[Agent, spaces.Space]
    copies: int = 1


def layers(env: Any) -> Iterator[Any]:
    """The environment and all that it wraps, outermost first; of several copies, the first."""
    while env is not None:
        yield env
        own = getattr(env, "__dict__", {})
        inner = [own.get(name) for name in ("env", "aec_env", "par_env", "venv")] + own.get("vec_envs", [])[:1]
        env = next((candidate for candidate in inner if hasattr(candidate, "step")), None)


def kind_of(env: Any) -> Kind:
    if isinstance(env, pettingzoo.ParallelEnv):
        return Kind.PARALLEL
    if isinstance(env, pettingzoo.AECEnv):
        return Kind.AEC
    if is_vmas(env):
        return Kind.VMAS_VECTOR if isinstance(env, gymnasium.Env) else Kind.VMAS
    if isinstance(env, gymnasium.Env):
        return Kind.SINGLE
    if isinstance(env, gymnasium.vector.VectorEnv):
        return Kind.GYMNASIUM_VECTOR if hasattr(env, "single_observation_space") else Kind.SUPERSUIT_VECTOR
    if hasattr(env, "step_wait"):
        raise ValueError(
            f"{type(env).__name__} merges termination and truncation, as the stable_baselines3 base class does. "
            'Record the vector environment made with base_class="gymnasium", and put SuperSuit\'s '
            "SB3VecEnvWrapper around the recorder."
        )
    raise TypeError(f"A PettingZoo, Gymnasium or VMAS environment is needed, but this is a {type(env).__name__}.")


def checked_names(agents: Iterable[Agent] | None) -> list[Agent] | None:
    if isinstance(agents, str) or not isinstance(agents, Iterable | None):
        raise ValueError(f"agents must be a list of names, but is {agents!r}.")
    names = None if agents is None else list(agents)
    if names is not None and (not names or len(set(names)) < len(names)):
        raise ValueError(f"agents must name at least one agent, and each once, but is {names}.")
    return names


def describe(env: Any, agents: Iterable[Agent] | None) -> Description:
    kind = kind_of(env)
    names = checked_names(agents)
    if kind in (Kind.PARALLEL, Kind.AEC):
        possible = getattr(env, "possible_agents", None)
        if names is None and possible is None:
            raise ValueError("This environment has no possible_agents: name the agents to record with agents=[...].")
        names = _among(names, possible)
        if not (callable(env.observation_space) and callable(env.action_space)):
            raise ValueError("In PettingZoo, observation_space and action_space must be methods that take an agent.")
        return _description(kind, names, map(env.observation_space, names), map(env.action_space, names), 1)
    if kind in (Kind.VMAS, Kind.VMAS_VECTOR):
        observations, actions = vmas_spaces(env)
        names = _among(names, list(actions))
        copies = simulator_of(env).num_envs
        return _description(kind, names, map(observations.get, names), map(actions.get, names), copies)
    if kind is Kind.SUPERSUIT_VECTOR:
        names = _agents_of_one_copy(env, names)
    names = names or [ONLY_AGENT]
    prefix = "single_" if kind is Kind.GYMNASIUM_VECTOR else ""
    observation = getattr(env, f"{prefix}observation_space")
    action = getattr(env, f"{prefix}action_space")
    copies = 1 if kind is Kind.SINGLE else env.num_envs
    if kind is Kind.SUPERSUIT_VECTOR or len(names) == 1:
        return _description(kind, names, [observation] * len(names), [action] * len(names), copies // len(names))
    if not has_parts_for_agents(observation, action) or len(action.spaces) != len(names):
        raise ValueError(
            f"agents has {len(names)} names, but a Gymnasium environment has one agent, unless its observation and "
            "action spaces are Tuples with a part for each name."
        )
    kind = Kind.TUPLE if kind is Kind.SINGLE else Kind.TUPLE_VECTOR
    return _description(kind, names, observation.spaces, action.spaces, copies)


def _among(names: list[Agent] | None, possible: list[Agent] | None) -> list[Agent]:
    """The agents to record."""
    if names and possible is not None and (unknown := set(names) - set(possible)):
        raise ValueError(f"agents names {names_in_words(unknown)}; possible are {names_in_words(possible)}.")
    return names or list(possible or ())


def has_parts_for_agents(observation_space: Any, action_space: Any) -> bool:
    """Whether both are Tuple spaces of one length, with several parts."""
    parts = [getattr(space, "spaces", None) for space in (observation_space, action_space)]
    lengths = {len(own) if isinstance(own, tuple | list) else 0 for own in parts}
    return len(lengths) == 1 and min(lengths) > 1


def _description(
    kind: Kind, names: list[Agent], observation_spaces: Iterable[Any], action_spaces: Iterable[Any], copies: int
) -> Description:
    return Description(
        kind,
        standard_spaces(dict(zip(names, observation_spaces, strict=True)), "The observation space of"),
        standard_spaces(dict(zip(names, action_spaces, strict=True)), "The action space of"),
        copies,
    )


def _agents_of_one_copy(env: Any, names: list[Agent] | None) -> list[Agent]:
    """The agents of one copy of a SuperSuit vector environment, in the order of its arrays."""
    inner = next((layer for layer in layers(env) if isinstance(layer, pettingzoo.ParallelEnv)), None)
    if inner is not None:
        possible = list(inner.possible_agents)
        if names is not None and names != possible:
            raise ValueError(f"agents must be this environment's, in order: {names_in_words(possible)}.")
        return possible
    if names is None and hasattr(env, "vec_envs"):  # Copies of a Gymnasium environment.
        return [ONLY_AGENT]
    if names is None:
        raise ValueError(
            "This vector environment's worker processes hide the agents' names: pass agents=env.possible_agents, "
            "taken from the parallel environment."
        )
    per_worker = getattr(env, "idx_starts", [env.num_envs])
    if any(start % len(names) for start in per_worker):
        raise ValueError(f"agents has {len(names)} names, which do not divide the {env.num_envs} entries into copies.")
    return names


def store_arguments(env: Any, state: bool, agents: Iterable[Agent] | None, options: dict[str, Any]) -> tuple[Any, ...]:
    """The observation spaces, action spaces and options of a store for this environment."""
    found = describe(env, agents)
    options = {"lanes": found.copies, "turn_based": found.kind is Kind.AEC, **options}
    if state and options.get("state_space") is None:
        options["state_space"] = _state_space(env, found.kind)
    return found.observation_spaces, found.action_spaces, options


def _state_space(env: Any, kind: Kind) -> spaces.Space:
    if kind is Kind.SUPERSUIT_VECTOR:
        raise ValueError(
            "state=True cannot work on a SuperSuit vector environment, which resets a copy before its final "
            "state() can be read. Record each parallel environment into a lane of one store: "
            "mr.record(env, store=store, lane=i, state=True)."
        )
    if kind in (Kind.VMAS, Kind.VMAS_VECTOR):
        raise ValueError(NO_VMAS_STATE)
    if (space := getattr(env, "state_space", None)) is not None:
        return space
    try:
        example = to_numpy(env.state())
        return array_space(example.shape, example.dtype)
    except Exception as error:
        raise ValueError(
            f"state=True needs a state_space, or a state() that works now, but that raised {error!r}. "
            "Reset the environment first, or pass state_space=."
        ) from error
