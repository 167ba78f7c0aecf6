"""Giving a batch's fields new values."""

from collections.abc import Mapping

from marl_replay.batch.fields import FIELDS
from marl_replay.batch.values import AssignedByAgent, ByAgent, FieldValues, stack_agents
from marl_replay.common import names_in_words
from marl_replay.schema import Tree, leaves_of, map_tree


def assign(values: FieldValues, name: str, value: Tree) -> None:
    """`batch.<name> = value`. It takes any value: a reader that cannot use it says so."""
    _keep_steps(values, name)
    values[name] = AssignedByAgent(_all_parts(values, name, value)) if _is_by_agent(values, name, value) else value


def replaced(values: FieldValues, changes: Mapping[str, Tree]) -> FieldValues:
    """New values with these fields changed, after checking that they have the batch's axes."""
    if unknown := [name for name in changes if name not in FIELDS or FIELDS[name].is_hidden]:
        raise TypeError(f"A batch has no field {names_in_words(unknown)}. Put values of your own in extras.")
    new = values.with_leaves(lambda leaf: leaf)
    for name, value in changes.items():
        is_by_agent = _is_by_agent(values, name, value)
        if not is_by_agent:
            _refuse_misspelt_agents(values, name, value)
        _check_axes(values, name, value, is_by_agent)
        _keep_steps(new, name)
        new[name] = stack_agents(_all_parts(values, name, value)) if is_by_agent else map_tree(lambda leaf: leaf, value)
    return new


def _keep_steps(values: FieldValues, assigned: str) -> None:
    """With another `index`, a batch still holds the steps that were drawn."""
    if assigned == "index":
        values.stored.update({name: values[name] for name in ("_steps", "lane")})


def _is_by_agent(values: FieldValues, name: str, value: Tree) -> bool:
    layout = values.layout
    if not (layout.agent_axis and isinstance(value, dict) and value) or (layout.joint and FIELDS[name].of_team):
        return False
    # A Dict space may have the agents' names as its keys.
    present = values[name]
    are_own_keys = isinstance(present, dict) and not isinstance(present, ByAgent) and value.keys() <= present.keys()
    return value.keys() <= layout.positions.keys() and not are_own_keys


def _refuse_misspelt_agents(values: FieldValues, name: str, value: Tree) -> None:
    """A dict with some agents' names is meant to be by agent, unless the field itself has such keys."""
    present = values[name]
    has_own_keys = isinstance(present, dict) and not isinstance(present, ByAgent)
    if values.layout.agent_axis and isinstance(value, dict) and not has_own_keys:
        for key in value if value.keys() & values.layout.positions.keys() else ():
            values.layout.position_of(key)


def _all_parts(values: FieldValues, name: str, changed: Mapping[object, Tree]) -> dict[object, Tree]:
    present = values[name]
    return {
        agent: changed[agent] if agent in changed else values.part(name, present, position)
        for agent, position in values.layout.positions.items()
    }


def _check_axes(values: FieldValues, name: str, value: Tree, is_by_agent: bool) -> None:
    wanted = values.leading_shape(name)[is_by_agent:]
    for leaf in leaves_of(value):
        if leaf is None or isinstance(leaf, FieldValues):
            continue
        shape = tuple(getattr(leaf, "shape", ()))
        if name == "extras":  # These may also be the team's, or one for each draw, or a number.
            if shape and values.axes_of(name, leaf, is_part=is_by_agent) is None:
                raise values.lacks_axes(name, leaf)
        elif shape[: len(wanted)] != wanted:
            whose = f" of {names_in_words(value)}" if isinstance(value, dict) else ""
            found = f"has shape {shape}" if hasattr(leaf, "shape") else f"is a {type(leaf).__name__}"
            agents = f" Its agents are {names_in_words(values.layout.agents)}." if whose else ""
            raise ValueError(f"{name}{whose} {found}, but this batch needs an array that begins {wanted}.{agents}")
