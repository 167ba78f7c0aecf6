"""Checks a call's dicts, and copies their values into a pending write."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from marl_replay.common import names_in_words
from marl_replay.rings import ADD, PendingWrites, ThreadWriter, no_episode, stage_dicts
from marl_replay.schema import (
    DECLINED,
    LABELS,
    MASK,
    Agent,
    Schema,
    Tree,
    as_flag,
    as_plain,
    as_reward,
    by_agent,
    convert,
    flags_by_agent,
    refusal,
    split_mask,
)

AgentDict: TypeAlias = Mapping[Any, Any]
_NOTHING: AgentDict = {}


class Step(NamedTuple):
    """The arguments of `Store.add`."""

    actions: AgentDict
    observations: AgentDict
    rewards: AgentDict
    terminations: AgentDict
    truncations: AgentDict
    infos: AgentDict | None = None
    extras: AgentDict | None = None


def checked_infos(infos: AgentDict | None) -> AgentDict:
    is_empty = infos is None or (isinstance(infos, (list, tuple)) and not infos)
    return _NOTHING if is_empty else by_agent("infos", infos)


def masks_in(schema: Schema, observations: AgentDict, infos: AgentDict | None) -> dict[Agent, Tree]:
    """The masks that come in the infos, or beside what an observation's space declares."""
    masks = {agent: info.get(MASK) for agent, info in checked_infos(infos).items() if isinstance(info, Mapping)}
    for agent, observation in by_agent("observations", observations).items():
        _, mask = split_mask(schema.observation_spaces.get(agent), observation)  # type: ignore[arg-type]
        if mask is not None:
            masks[agent] = mask
    return masks


def stage_observations(
    writer: ThreadWriter, operation: int, lane: int, observations: AgentDict, infos: AgentDict | None, state: Tree
) -> None:
    """For an operation that is no step."""
    arguments = (_NOTHING, observations, _NOTHING, _NOTHING, _NOTHING, infos, None)
    if stage_dicts.run(writer.dict_path, operation, lane, *arguments, state) != DECLINED:
        return
    if _stage_as_plain(writer, operation, lane, Step(*arguments), state):
        return
    pending = writer.pending
    _check_agents(pending, observations=observations)
    infos = checked_infos(infos)
    pending.start(operation, lane)
    pending.arrays.given[0] = False
    for agent, observation in observations.items():
        _put_observation(pending, 0, agent, observation, infos)
    _put_state(pending, state)


def stage_declined_step(writer: ThreadWriter, lane: int, step: Step, state: Tree) -> None:
    """For a step that the fast path has not taken as it is."""
    if _stage_as_plain(writer, ADD, lane, step, state):
        return
    alive = writer.arrays.cursors["alive"][lane].tolist()
    if not any(alive):
        raise no_episode(lane)
    stage_step(writer.pending, 0, lane, alive, step)
    _put_state(writer.pending, state)


def _stage_as_plain(writer: ThreadWriter, operation: int, lane: int, step: Step, state: Tree) -> bool:
    """Whether the fast path takes the step once its tensors, lists and strided arrays are plain arrays."""
    schema = writer.pending.schema
    infos = step.infos
    keys = [*schema.extras, MASK] if schema.info_masks else schema.extras
    if keys and type(infos) is dict:  # The rest of an info may be anything, and large.
        infos = {
            agent: {key: as_plain(info[key]) for key in keys if key in info} if type(info) is dict else info
            for agent, info in infos.items()
        }
    plain = (*map(as_plain, step[:5]), infos, as_plain(step.extras), as_plain(state))
    return stage_dicts.run(writer.dict_path, operation, lane, *plain) != DECLINED


def stage_step(pending: PendingWrites, write: int, lane: int, alive: list[int], step: Step) -> None:
    """`alive` says whose values are needed. Others' are ignored."""
    schema = pending.schema
    actions, observations, rewards = step[:3]
    terminations = flags_by_agent("terminations", step.terminations, schema.numbers)
    truncations = flags_by_agent("truncations", step.truncations, schema.numbers)
    infos = checked_infos(step.infos)
    extras = step.extras or _NOTHING
    _check_agents(
        pending,
        actions=actions,
        observations=observations,
        rewards=rewards,
        terminations=terminations,
        truncations=truncations,
        extras=extras,
    )
    arrays = pending.arrays
    arrays.operation[write] = ADD
    arrays.lane[write] = lane
    arrays.given[write] = False
    for number, agent in enumerate(schema.agents):
        observation = observations.get(agent)
        if not alive[number] and observation is None:
            continue
        terminated = arrays.terminated[write, number] = as_flag(terminations.get(agent), "termination", agent)
        truncated = arrays.truncated[write, number] = as_flag(truncations.get(agent), "truncation", agent)
        named = observation is not None or agent in actions or agent in rewards or terminated or truncated
        if alive[number] and (named or not schema.turn_based):
            action = actions.get(agent)
            reward = rewards.get(agent)
            if observation is None and terminated:  # Nothing bootstraps from it.
                spec = schema.specs["obs"][number]
                observation = spec.build(spec.blank())
            for label, value in (("action", action), ("observation", observation), ("reward", reward)):
                if value is None:
                    raise refusal(f"{label} of {agent!r} is missing, though the agent is alive")
            _put(pending, write, "action", number, agent, action)
            arrays.reward[write, number] = as_reward(reward, agent)
            if extras or schema.extras:
                _put_extras(pending, write, agent, extras.get(agent) or _NOTHING, infos)
        elif observation is None or terminated or truncated:
            continue
        _put_observation(pending, write, agent, observation, infos)


def _put_state(pending: PendingWrites, state: Tree) -> None:
    for target, array in zip(pending.group_targets["state"][0], checked_state(pending.schema, state), strict=True):
        target[0] = array


def checked_state(schema: Schema, state: Tree, lead: tuple[int, ...] = ()) -> list[np.ndarray]:
    """One array for each leaf of the store's state."""
    spec = schema.specs["state"][0]
    if spec is None and state is not None:
        raise refusal("state was given, but the store has no state_space")
    if spec is not None and state is None:
        raise refusal("state is missing, though the store has a state_space")
    return [] if spec is None else convert(spec, state, "state", (), lead)


def _check_agents(pending: PendingWrites, **dicts: AgentDict) -> None:
    agents = pending.schema.numbers.keys()
    for label, values in dicts.items():
        if not by_agent(label, values).keys() <= agents:
            unknown = names_in_words(key for key in values if key not in agents)
            raise refusal(f"{label} name {unknown}, but the store's agents are {names_in_words(agents)}")


def _info_of(infos: AgentDict, agent: Agent) -> Mapping[str, Any]:
    info = infos.get(agent)
    if type(info) is dict or isinstance(info, Mapping):
        return info
    if isinstance(info, np.ndarray) or info:
        raise refusal(f"info of {agent!r} must be a dict, but is a {type(info).__name__}")
    return _NOTHING


def _put(pending: PendingWrites, write: int, kind: str, number: int, agent: Agent, value: Tree) -> None:
    arrays = convert(pending.schema.specs[kind][number], value, LABELS[kind], (agent,))
    for target, array in zip(pending.targets[kind][number], arrays, strict=True):
        target[write] = array


def _put_observation(pending: PendingWrites, write: int, agent: Agent, observation: Tree, infos: AgentDict) -> None:
    schema = pending.schema
    number = schema.numbers[agent]
    pending.arrays.given[write, number] = True
    observation, mask = split_mask(schema.observation_spaces[agent], observation)
    _put(pending, write, "obs", number, agent, observation)
    if schema.specs["mask"][number]:
        _put(pending, write, "mask", number, agent, _info_of(infos, agent).get(MASK) if mask is None else mask)
    elif mask is not None or (schema.info_masks and _has_mask_only_in_info(schema, agent, infos)):
        problem = f"The action_mask of {agent!r} is not stored, since the store's first begin showed none of its shape"
        warnings.warn(f"{problem}. Put one into that call's infos, even if the agent does not act yet.", stacklevel=1)


def _has_mask_only_in_info(schema: Schema, agent: Agent, infos: AgentDict) -> bool:
    return schema.mask_in_obs(schema.numbers[agent]) is None and _info_of(infos, agent).get(MASK) is not None


def _put_extras(pending: PendingWrites, write: int, agent: Agent, given: Mapping[str, Any], infos: AgentDict) -> None:
    declared = pending.schema.extras
    if not isinstance(given, Mapping):
        raise refusal(f"extras of {agent!r} must be a dict by name, but are a {type(given).__name__}")
    if undeclared := given.keys() - declared.keys():
        raise refusal(f"extra {names_in_words(undeclared)} of {agent!r} was not declared with the store")
    values = {name: given[name] if name in given else _info_of(infos, agent).get(name) for name in declared}
    if missing := [name for name, value in values.items() if value is None]:
        raise refusal(f"extra {names_in_words(missing)} of {agent!r} is in neither the extras nor the infos")
    if values:
        _put(pending, write, "extras", pending.schema.numbers[agent], agent, values)
