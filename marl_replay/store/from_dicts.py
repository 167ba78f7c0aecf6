"""Checks a call's dicts, and copies their values into the first pending write."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from marl_replay.common import names_in_words
from marl_replay.rings import ADD, PendingWrites
from marl_replay.schema import LABELS, MASK, Agent, Tree, as_mask, convert, refusal, scalar

AgentDict: TypeAlias = Mapping[Any, Any]
_NOTHING: AgentDict = {}


def stage_observations(
    pending: PendingWrites, operation: int, lane: int, observations: AgentDict, infos: AgentDict | None, state: Tree
) -> None:
    _check_agents(pending, observations=observations)
    pending.start(operation, lane)
    pending.arrays.given[0] = False
    for agent, observation in observations.items():
        _put_observation(pending, pending.schema.numbers[agent], agent, observation, infos or _NOTHING)
    stage_state(pending, state)


def stage_step(
    pending: PendingWrites,
    lane: int,
    alive: list[int],
    dicts: tuple[AgentDict, ...],
    infos: AgentDict | None,
    extras: AgentDict | None,
) -> None:
    """`dicts` are the first five arguments of `add`. `alive` says whose values are needed. Others' are ignored."""
    actions, observations, rewards, terminations, truncations = dicts
    infos = infos or _NOTHING
    extras = extras or _NOTHING
    _check_agents(
        pending,
        actions=actions,
        observations=observations,
        rewards=rewards,
        terminations=terminations,
        truncations=truncations,
        extras=extras,
    )
    schema = pending.schema
    arrays = pending.arrays
    pending.start(ADD, lane)
    arrays.given[0] = False
    for number, agent in enumerate(schema.agents):
        observation = observations.get(agent)
        named = observation is not None or agent in actions or agent in rewards
        acts = alive[number] and (named or not schema.turn_based or terminations.get(agent) or truncations.get(agent))
        if not acts and observation is None:
            continue
        terminated = arrays.terminated[0, number] = _flag(terminations.get(agent), "termination", agent)
        truncated = arrays.truncated[0, number] = _flag(truncations.get(agent), "truncation", agent)
        if acts:
            action = actions.get(agent)
            reward = rewards.get(agent)
            for label, value in (("action", action), ("observation", observation), ("reward", reward)):
                if value is None:
                    raise refusal(f"{label} of {agent!r} is missing, though the agent is alive")
            _put(pending, "action", number, agent, action)
            arrays.reward[0, number] = reward if type(reward) is float else scalar(float, reward, "reward", (agent,))
            if extras or schema.extras:
                _put_extras(pending, number, agent, extras.get(agent) or _NOTHING, infos.get(agent) or _NOTHING)
        if acts or not (terminated or truncated):
            _put_observation(pending, number, agent, observation, infos)


def stage_state(pending: PendingWrites, state: Tree, writes: int | None = None) -> None:
    """One state for the first pending write, or `[writes, *shape]` for several."""
    spec = pending.schema.specs["state"][0]
    if spec is None:
        if state is not None:
            raise refusal("state was given, but the store has no state_space")
        return
    if state is None:
        raise refusal("state is missing, though the store has a state_space")
    arrays = convert(spec, state, "state", (), () if writes is None else (writes,))
    for target, array in zip(pending.group_targets["state"][0], arrays, strict=True):
        if writes is None:
            target[0] = array
        else:
            target[:writes] = array[:, None]


def _check_agents(pending: PendingWrites, **dicts: AgentDict) -> None:
    agents = pending.schema.numbers.keys()
    for label, values in dicts.items():
        if not isinstance(values, Mapping):
            raise refusal(f"{label} must be a dict by agent, but is a {type(values).__name__}")
        if not values.keys() <= agents:
            unknown = names_in_words(key for key in values if key not in agents)
            raise refusal(f"{label} name {unknown}, but the store's agents are {names_in_words(agents)}")


def _flag(value: object, label: str, agent: Agent) -> bool:
    is_plain = value is None or isinstance(value, bool | np.bool_)
    return bool(value if is_plain else scalar(bool, value, label, (agent,)))


def _put(pending: PendingWrites, kind: str, number: int, agent: Agent, value: Tree) -> None:
    arrays = convert(pending.schema.specs[kind][number], value, LABELS[kind], (agent,))
    for target, array in zip(pending.targets[kind][number], arrays, strict=True):
        target[0] = array


def _put_observation(pending: PendingWrites, number: int, agent: Agent, observation: Tree, infos: AgentDict) -> None:
    pending.arrays.given[0, number] = True
    _put(pending, "obs", number, agent, observation)
    if spec := pending.schema.specs["mask"][number]:
        mask = (infos.get(agent) or _NOTHING).get(MASK)
        if mask is not None:
            _put(pending, "mask", number, agent, as_mask(mask, spec))
        else:
            for target in pending.targets["mask"][number]:
                target[0] = False


def _put_extras(
    pending: PendingWrites, number: int, agent: Agent, given: Mapping[str, Any], info: Mapping[str, Any]
) -> None:
    declared = pending.schema.extras
    if not isinstance(given, Mapping):
        raise refusal(f"extras of {agent!r} must be a dict by name, but are a {type(given).__name__}")
    if undeclared := given.keys() - declared.keys():
        raise refusal(f"extra {names_in_words(undeclared)} of {agent!r} was not declared with the store")
    values = {name: given[name] if name in given else info.get(name) for name in declared}
    if missing := [name for name, value in values.items() if value is None]:
        raise refusal(f"extra {names_in_words(missing)} of {agent!r} is in neither the extras nor the infos")
    if values:
        _put(pending, "extras", number, agent, values)
