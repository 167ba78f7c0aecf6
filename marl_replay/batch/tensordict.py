"""A batch in TorchRL's layout."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from marl_replay.batch.arrays import Array, like
from marl_replay.batch.device import Device
from marl_replay.batch.moving import to_device
from marl_replay.batch.parts import of_agent
from marl_replay.batch.values import ByAgent, FieldValues
from marl_replay.common import names_in_words, require
from marl_replay.schema import Agent, Tree, map_tree

_STEPS = "steps_to_next_obs"
_WITH_NEXT = ("action_mask", "prev_action", "delayed_obs", "recent_actions", "augmented_obs")


def to_tensordict(values: FieldValues, groups: Mapping[str, Sequence[Agent]] | None) -> Any:
    """See `Batch.to_tensordict`."""
    make = require("tensordict", "tensordict").TensorDict
    layout = values.layout
    if not layout.has_steps:
        raise ValueError("to_tensordict needs a batch of steps, not latest() or a trajectory.")
    values = to_device(values, values.device or Device("cpu"))
    if not layout.agent_axis:
        return make(_agent_fields(values, with_draws=True), batch_size=values.shape)

    import torch

    if layout.joint and layout.n_step > 1:  # An absent agent has the team's window too.
        values["window"] = values["window"].amax(0).expand_as(values["window"])
    whole = make(_team_fields(values) if layout.joint else {}, batch_size=values.shape)
    groups = groups or _by_prefix(layout.agents)
    for name, agents in groups.items():
        parts = [_agent_fields(of_agent(values, agent), with_draws=not layout.joint) for agent in agents]
        try:
            stacked: Any = torch.stack([make(part, batch_size=values.shape) for part in parts], len(values.shape))
        except RuntimeError as error:
            raise ValueError(f"{names_in_words(agents)} differ in shape: put them in different groups=.") from error
        whole["next", name] = stacked.pop("next")
        whole[name] = stacked
        if len(groups) == 1 and _STEPS in stacked and not layout.joint:
            whole[_STEPS] = stacked[_STEPS]
    return whole


def _by_prefix(agents: list[Any]) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = {}
    for agent in agents:
        name = re.sub(r"_\d+$", "", agent) if isinstance(agent, str) else "agents"
        groups.setdefault(name, []).append(agent)
    return groups


def _with_string_keys(tree: Tree) -> Tree:
    """A `TensorDict` has only string keys, so a Tuple's parts are "0", "1" and so on."""
    if isinstance(tree, dict | tuple):
        parts = tree.items() if isinstance(tree, dict) else enumerate(tree)
        return {str(key): _with_string_keys(part) for key, part in parts}
    return tree


def _entries(values: FieldValues, **names: str) -> dict[str, Any]:
    """For each key, the field of that name, if it applies."""
    return {key: _with_string_keys(values[name]) for key, name in names.items() if values[name] is not None}


def _flags(terminated: Array, truncated: Array) -> dict[str, Array]:
    flags = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
    return {key: flag[..., None] for key, flag in flags.items()}


def _draw_fields(values: FieldValues) -> dict[str, Any]:
    """What a whole draw has, repeated along a sequence's time."""
    same = {name: name for name in ("index", "source", "relabeled", "agent_index")}
    fields = _entries(values, priority_weight="weight", **same)
    if not values.has_time:
        return fields
    with_time = {key: value[:, None] if value.ndim == 1 else value for key, value in fields.items()}
    repeated = {key: value.expand(values.shape) for key, value in with_time.items()}
    return {**_entries(values, valid="valid"), **repeated}


def _for_each_cell(values: FieldValues, extra: Any) -> Array:
    """An assigned extra may be one number for the batch, or have no time axis. It is then repeated."""
    tensor = like(extra, values["reward"])
    axes = values.axes_of("extras", extra)
    if tensor.ndim == 0:
        return tensor.expand(values.shape)
    if axes is None:
        raise values.lacks_axes("extras", extra)
    return tensor[:, None].expand(*values.shape, *tensor.shape[1:]) if values.has_time and not axes.time else tensor


def _agent_fields(values: FieldValues, with_draws: bool) -> dict[str, Any]:
    """`with_draws` says that the draws and the state are this agent's, not a team's."""
    now = _entries(values, observation="obs", action="action", mask="alive")
    if values["extras"] is not None:
        now["extras"] = _with_string_keys(map_tree(lambda leaf: _for_each_cell(values, leaf), values["extras"]))
    then = _entries(values, observation="next_obs", mask="next_alive")
    then.update(reward=values["reward"][..., None], discount=values["discount"][..., None])
    terminated = values["terminated"].bool()
    if values["alive"] is not None:  # An agent that did not act must not bootstrap, whoever joins in its place.
        terminated = terminated | ~values["alive"].bool()
    then.update(_flags(terminated, values["truncated"].bool()))
    for name in _WITH_NEXT + ("state",) * with_draws:
        now.update(_entries(values, **{name: name}))
        then.update(_entries(values, **{name: f"next_{name}"}))
    if values["return_to_go"] is not None:
        now["return_to_go"] = values["return_to_go"][..., None]
    if values["first"] is not None:
        now["is_init"] = values["first"][..., None]
    if with_draws:
        now.update(_draw_fields(values))
    if values.layout.n_step > 1:
        now[_STEPS] = values["window"][..., None].long()
    return {**now, "next": then}


def _team_fields(values: FieldValues) -> dict[str, Any]:
    alive = values["alive"].bool()
    next_alive = values["next_alive"].bool()
    is_over = ~(next_alive & ~values["truncated"].bool()).any(0) & alive.any(0)
    terminated = is_over & ~next_alive.any(0)
    then = {**_entries(values, state="next_state"), **_flags(terminated, is_over & ~terminated)}
    if not isinstance(values["reward"], ByAgent):  # A reward that all share must not count once for each survivor.
        then["reward"] = ((values["reward"] * alive).sum(0) / alive.sum(0).clamp(min=1))[..., None]
    now = {**_draw_fields(values), **_entries(values, state="state")}
    if values.layout.n_step > 1:
        now[_STEPS] = as_team_windows(values["window"][0, ..., None].long())
    return {**now, "next": then}


def as_team_windows(steps: Array) -> Array:
    """The root's `steps_to_next_obs`, for the team's reward and for a group's."""
    from marl_replay.batch.team_windows import TeamWindows

    return steps.as_subclass(TeamWindows)
