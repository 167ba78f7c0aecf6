"""Random legal play in any environment."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import pettingzoo
from tqdm import tqdm

from marl_replay.common import whole_number
from marl_replay.environments import close_turn, make, parse_options
from marl_replay.files import check_target
from marl_replay.schema import MASK
from marl_replay.store import Store
from marl_replay.wrappers import record


def random_action(space: Any, observation: Any, info: Mapping[str, Any]) -> Any:
    mask = observation[MASK] if isinstance(observation, Mapping) and MASK in observation else info.get(MASK)
    if mask is None or not isinstance(space, gymnasium.spaces.Discrete):
        return space.sample()
    return space.sample((np.asarray(mask) != 0).astype(np.int8))


def _goes_on(env: Any) -> bool:
    """Whether a parallel environment's episode does. If all agents are recorded, their flags say it."""
    is_alive = any(env.store.rings.alive(0))
    has_others = env.store.agents != getattr(env, "possible_agents", None)
    return (bool(env.agents) and (is_alive or has_others)) or (is_alive and env.store.turn_based)


def _episode(env: Any, seed: int | None) -> Iterator[None]:
    """Plays one episode, pausing after each step."""
    if isinstance(env, pettingzoo.AECEnv):
        env.reset(seed=seed)
        for agent in env.agent_iter():
            observation, _, terminated, truncated, info = env.last()
            if terminated or truncated:
                close_turn(env)
            else:
                env.step(random_action(env.action_space(agent), observation, info))
            yield
    elif isinstance(env, pettingzoo.ParallelEnv):
        seen, infos = env.reset(seed=seed)
        while _goes_on(env):
            asked = [agent for agent in env.agents if agent in seen]
            actions = {a: random_action(env.action_space(a), seen[a], infos.get(a, {})) for a in asked}
            seen, *_, infos = env.step(actions)
            yield
    else:
        observation, info = env.reset(seed=seed)
        while any(env.store.rings.alive(0)):
            observation, *_, info = env.step(random_action(env.action_space, observation, info))
            yield


def _action_spaces(env: Any) -> list[Any]:
    return [env.action_space] if isinstance(env, gymnasium.Env) else list(map(env.action_space, env.possible_agents))


def record_to(out: Path, name: str, steps: int, seed: int, api: str | None, options: str, **recording: Any) -> Store:
    """Record and save. On Ctrl-C, what has been recorded is saved too. `recording` goes to `record`."""
    steps = whole_number("--steps", steps, 1)
    seed = whole_number("--seed", seed, 0)
    check_target(out)
    env = record(make(name, api, **parse_options(options)), capacity=2 * steps + 2, **recording)
    store = env.store
    for number, space in enumerate(_action_spaces(env)):
        space.seed(seed + number)
    try:
        with tqdm(total=steps, unit="step", disable=None) as bar:
            first: int | None = seed
            while store.total_steps < steps:
                for _ in _episode(env, first):
                    bar.update(min(store.total_steps, steps) - bar.n)
                    if store.total_steps >= steps:
                        break
                first = None
    except KeyboardInterrupt:
        store.save(out)
        raise
    finally:
        env.close()
    store.save(out)
    return store
