"""From the named arrays of a dataset's file to `Store.from_arrays`: which is which, the agents, the action space."""

import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_replay.common import names_in_words
from marl_replay.schema import MASK, Tree, checked_names, leaves_of, refusal
from marl_replay.store import PathLike, Store

USUAL_NAMES = {
    "obs": ("observations", "observation", "obs"),
    "action": ("actions", "action", "act"),
    "reward": ("rewards", "reward", "rew"),
    "terminated": ("terminals", "terminal", "terminations", "terminated"),
    "truncated": ("timeouts", "timeout", "truncations", "truncated"),
    "next_obs": ("next_observations", "next_observation", "next_obs", "obs_next"),
    "alive": ("alive",),
    "action_mask": ("action_masks", "action_mask", "infos/legals", "legals", "infos/action_mask"),
    "next_action_mask": ("next_action_masks", "next_action_mask", "infos/next_legals", "next_legals"),
    "state": ("infos/state", "states", "state"),
    "next_state": ("infos/next_state", "next_states", "next_state"),
}
"""For each argument of `Store.from_arrays`, what files call it. A / leads into a group."""

_REQUIRED = ("obs", "action", "reward", "terminated")
_ROWS_AT_ONCE = 1 << 18
_FEW_AGENTS = 8
"""An axis of more, in a file of no fixed layout, may as well be the steps of an episode."""
_CALLER = 4


def chosen_arrays(arrays: Mapping[str, Any], names: Mapping[str, str | None] | None) -> dict[str, str]:
    """For each argument that the file has, the name of its array or group."""
    names = dict(names or {})
    if unknown := names.keys() - USUAL_NAMES.keys():
        raise ValueError(f"names has {names_in_words(unknown)}, but can only have {', '.join(USUAL_NAMES)}.")
    has = f"The file has {', '.join(map(repr, arrays)) or 'no array'}"
    chosen: dict[str, str] = {}
    for argument, usual in USUAL_NAMES.items():
        taken = {*names.values(), *chosen.values()}
        candidates = dict.fromkeys([*usual, f"next_{chosen['obs']}"]) if argument == "next_obs" else usual
        wanted = [names[argument]] if argument in names else [name for name in candidates if name not in taken]
        found = [name for name in wanted if name is not None and _members(arrays, name)]
        how = f"names={{{argument!r}: NAME}}, or --array {argument}=NAME on the command line"
        if len(found) > 1:
            raise refusal(f"Both {found[0]!r} and {found[1]!r} may be {argument}. Choose with {how}")
        if found:
            chosen[argument] = found[0]
        elif names.get(argument) is not None:
            raise refusal(f"There is no array {names[argument]!r}. {has}")
        elif argument == "terminated" and (done := arrays.keys() & {"done", "dones"}):
            raise refusal(
                f"{min(done)!r} may mark terminations, or time limits too, which must still bootstrap. If it marks "
                f"only terminations, say so with {how}"
            )
        elif argument in _REQUIRED:
            raise refusal(f"No array is called {' or '.join(map(repr, usual))}. {has}. Name it with {how}")
    for argument in ("state", "action_mask"):
        if {"next_obs", argument} <= chosen.keys() and f"next_{argument}" not in chosen:
            raise refusal(
                f"With {chosen['next_obs']!r}, {chosen[argument]!r} needs a next_{argument}, since nothing is invented "
                f"to bootstrap from. Do without it by names={{{argument!r}: None}}, or --array {argument}="
            )
    return chosen


def without_declined(arrays: Mapping[str, Any], names: Mapping[str, str | None] | None) -> dict[str, Any]:
    """Without the arrays that would have been found for an argument that `names` sets to None."""
    names = names or {}
    usual = [name for argument, own in names.items() if own is None for name in USUAL_NAMES.get(argument, ())]
    declined = {member for name in usual if name not in names.values() for member in _members(arrays, name)}
    return {name: array for name, array in arrays.items() if name not in declined}


def _members(arrays: Mapping[str, Any], name: str) -> list[str]:
    return [own for own in arrays if own == name or own.startswith(f"{name}/")]


def tree_at(arrays: Mapping[str, Any], name: str) -> Tree:
    """An array, or a group's arrays as dicts."""
    if name in arrays:
        return arrays[name]
    keys = dict.fromkeys(own.removeprefix(f"{name}/").partition("/")[0] for own in _members(arrays, name))
    return {key: tree_at(arrays, f"{name}/{key}") for key in keys}


def store_from(
    arrays: Mapping[str, Any],
    chosen: dict[str, str],
    store_path: PathLike | None,
    options: dict[str, Any],
    is_flat_file: bool,
) -> Store:
    """`arrays` have a `shape` and a `dtype`, and give NumPy arrays for slices of their first axis."""
    fields = {argument: tree_at(arrays, name) for argument, name in chosen.items()}
    agents = checked_names(options.pop("agents", None)) or _agents_in(fields, is_flat_file)
    used = {member for name in chosen.values() for member in _members(arrays, name)}
    extras = _extras(arrays, options.pop("extras", None), used, fields, agents)
    if options.get("action_space") is None:
        options["action_space"] = _action_space(fields, agents)
    return Store.from_arrays(**fields, agents=agents, extras=extras, path=store_path, **options)


def _agents_in(fields: dict[str, Tree], is_flat_file: bool) -> list[Any] | None:
    """Rewards and flags are one number for each agent, so they show whether there are several."""
    for name in ("reward", "terminated", "truncated", "alive"):
        value = fields.get(name)
        if isinstance(value, dict):
            return list(value)
        if value is not None and len(value.shape) > 1 and value.shape[1] > 1:
            if is_flat_file and value.shape[1] > _FEW_AGENTS:
                warnings.warn(
                    f"{name} has shape {tuple(value.shape)}, which is read as {value.shape[1]} agents. If so, name "
                    "them with agents=, or --agents. If its axes are episodes and steps, reshape the arrays first.",
                    stacklevel=_CALLER,
                )
            return [f"agent_{number}" for number in range(value.shape[1])]
    return None


def _extras(
    arrays: Mapping[str, Any], wanted: Iterable[str] | None, used: set[str], fields: dict[str, Tree], agents: Any
) -> dict[str, Tree]:
    """By default, all other arrays of numbers that have a row for each step."""
    if wanted is None:
        rows = tuple(leaves_of(fields["reward"])[0].shape[:1])
        others = {name: own for name, own in arrays.items() if name not in used and not name.startswith("metadata/")}
        wanted = [name for name, own in others.items() if tuple(own.shape[:1]) == rows and own.dtype.kind in "biuf"]
        if left_out := [name for name, own in others.items() if name not in wanted and own.shape]:
            problem = f"{names_in_words(left_out)} has no row of numbers for each step, and was left out."
            warnings.warn(problem, stacklevel=_CALLER)
        if odd := [name for name in wanted if not name.startswith("infos/")]:
            warnings.warn(
                f"{names_in_words(odd)} has no known meaning, and is stored as an extra. If it has one, give it with "
                "names=, or with --array on the command line.",
                stacklevel=_CALLER,
            )
    extras = {}
    for name in [wanted] if isinstance(wanted, str) else wanted:
        if not _members(arrays, name):
            raise refusal(f"extras names {name!r}, but the file has no such array")
        tree = tree_at(arrays, name)
        is_own = agents is None or all(tuple(leaf.shape[1:2]) == (len(agents),) for leaf in leaves_of(tree))
        is_by_agent = isinstance(tree, dict) and tree.keys() == set(agents or ())
        short = name.removeprefix("infos/")
        extras[name if short in arrays else short] = tree if is_own or is_by_agent else dict.fromkeys(agents, tree)
    return extras


def _action_space(fields: dict[str, Tree], agents: list[Any] | None) -> Any:
    """A file declares none. None leaves continuous actions to `from_arrays`."""
    action = fields["action"]
    mask = fields.get("action_mask")
    if mask is None and isinstance(fields["obs"], dict):
        mask = fields["obs"].get(MASK)
    if not (isinstance(action, dict) and action.keys() == set(agents or ())):
        return _space_of(action, mask, 1 + (agents is not None), "action")
    masks = mask if isinstance(mask, dict) else {}
    by_agent = {agent: _space_of(own, masks.get(agent), 1, f"action of {agent!r}") for agent, own in action.items()}
    return by_agent if any(space is not None for space in by_agent.values()) else None


def _space_of(action: Tree, mask: Tree, lead: int, label: str) -> spaces.Space | None:
    if isinstance(action, dict) or len(action.shape) < lead or not action.shape[0]:
        return None
    shape = tuple(action.shape[lead:])
    is_one_number = math.prod(shape) == 1
    if is_one_number and len(getattr(mask, "shape", ())) == lead + 1:
        return spaces.Discrete(mask.shape[-1])
    if np.dtype(action.dtype).kind not in "biu":
        return None
    highest = np.zeros(shape, np.int64)
    for start in range(0, action.shape[0], _ROWS_AT_ONCE):
        highest = np.maximum(highest, action[start : start + _ROWS_AT_ONCE].max(tuple(range(lead))).astype(np.int64))
    space = spaces.Discrete(highest.item() + 1) if is_one_number else spaces.MultiDiscrete(highest + 1)
    warnings.warn(
        f"The space of {label} is taken to be {space}, from the largest in the data. If there are more actions, pass "
        "action_space=, or --actions on the command line.",
        stacklevel=_CALLER + 1,
    )
    return space
