"""What an example may need of an environment. Each need gives None, or the words for what is missing."""

import importlib
from collections.abc import Callable
from typing import Any

from gymnasium import spaces

from marl_replay.examples import NAMES
from marl_replay.store import Store

Need = Callable[[Any, Store], str | None]
"""It is given the environment, and an empty store for it."""


def _of_actions(store: Store, wanted: str, fits: Callable[[spaces.Space], bool]) -> str | None:
    for agent, space in store.action_spaces.items():
        if not fits(space):
            return f"{wanted}, but {agent!r} has {space}"
    return None


def discrete_actions(env: Any, store: Store) -> str | None:
    return _of_actions(store, "discrete actions", lambda space: isinstance(space, spaces.Discrete))


def bounded_actions(env: Any, store: Store) -> str | None:
    def fits(space: spaces.Space) -> bool:
        return isinstance(space, spaces.Box) and space.dtype.kind == "f" and space.is_bounded()

    return _of_actions(store, "continuous actions between bounds", fits)


def acting_together(env: Any, store: Store) -> str | None:
    return "agents that act at the same time, but these take turns" if store.turn_based else None


def players_in_turns(env: Any, store: Store) -> str | None:
    if len(store.agents) < 2:
        return "several players, but there is only one"
    return None if store.turn_based else "players that take turns, but these act at the same time"


def one_agent(env: Any, store: Store) -> str | None:
    return None if len(store.agents) == 1 else f"one agent, but there are {len(store.agents)}"


def alike_agents(env: Any, store: Store) -> str | None:
    if len(store.groups) > 1:
        return f"agents with alike spaces, but {store.groups[0].agents[0]!r} and {store.groups[1].agents[0]!r} differ"
    first = store.action_spaces[store.agents[0]]
    if isinstance(first, spaces.Discrete):
        return _of_actions(store, f"the actions {first} for every agent", lambda space: space == first)
    return None


def goals(env: Any, store: Store) -> str | None:
    for agent, space in store.observation_spaces.items():
        if not (isinstance(space, spaces.Dict) and {"achieved_goal", "desired_goal"} <= set(space.keys())):
            return f"observations with an achieved_goal and a desired_goal, but {agent!r} has none"
    return None if hasattr(env.unwrapped, "compute_reward") else "an environment with the method compute_reward"


def examples_for(env: Any, store: Store) -> list[str]:
    """Those that have all they need."""
    examples = {name: importlib.import_module(f"marl_replay.examples.{name}") for name in NAMES}
    return [name for name, example in examples.items() if not any(need(env, store) for need in example.Args.requires)]
