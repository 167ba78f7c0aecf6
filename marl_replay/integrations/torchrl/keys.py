"""Where each key of a collector's batch goes in a store.

What stands both at the root and under "next" is observed, and is stored once: a group's in its agents' observations,
and the rest in the state. Any other key, such as a policy's own, belongs to the step and is an extra.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from marl_replay.integrations.tensordicts import Key, nest
from marl_replay.integrations.torchrl.teams import Group, Teams
from marl_replay.schema import array_space, refusal

FLAGS = ("done", "terminated", "truncated")
DONE = ("done",)
TRAJECTORY = ("collector", "traj_ids")
NOT_PADDING = ("collector", "mask")
COLLECTOR_KEYS = {TRAJECTORY, NOT_PADDING}
"""These may come and go between batches."""
EPISODE_MARK = ("collector", "episode_mark")
"""Our own key. As part of the state, it begins an episode at a reset that shows in no flag and no observation."""


class Form(NamedTuple):
    """Of one transition's value."""

    shape: tuple[int, ...]
    dtype: str


class Entry(NamedTuple):
    """One key's place: a field of the store, and the path in that field's space. Without a group it is the team's."""

    key: Key
    field: str
    path: Key
    group: Group | None


class KeyPlan:
    """The store's spaces for batches with these keys.

    Attributes:
        entries: all keys but the agents' rewards, flags and masks, which a store has in every row.
        reward_keys: for each group, its own reward's key, or that of the reward that all share.
        mask_keys: for each group that has one, the key that says who is alive.
        tells_ends: whether the state has the root's "done".
    """

    def __init__(self, teams: Teams, forms: Mapping[Key, Form]) -> None:
        self.teams = teams = teams.among(forms)
        self.forms = dict(forms)
        self.entries: list[Entry] = []
        self.observation_spaces: dict[Any, spaces.Space] = {}
        self.action_spaces: dict[Any, spaces.Space] = {}
        self.extra_spaces: dict[str, spaces.Space] = {}
        self.reward_keys = {group: self._reward_key(group) for group in teams.groups}
        self.mask_keys = {group: (*group.key, "mask") for group in teams.groups if self._has_mask(group)}
        if lacking := [key for key in teams.action_keys if key not in forms]:
            raise missing(lacking[0])

        in_every_row = set(self.reward_keys.values())
        for group in teams.groups:
            own = [(*group.key, name) for name in FLAGS]
            if group in self.mask_keys:
                own.append(self.mask_keys[group])
            in_every_row.update(own, [("next", *key) for key in own])
        left = [key for key in forms if key not in in_every_row]
        for group in teams.groups:
            own = [key for key in left if group.has(_without_next(key))]
            self._add_group(group, own)
            left = [key for key in left if key not in own]
        self.tells_ends = DONE in self._observed(list(forms))
        if self.tells_ends and DONE not in left:  # A single agent's, which its rows have only as the store sees it.
            left += [DONE, ("next", *DONE)]
        self.state_space = self._add_team(left)

    def _reward_key(self, group: Group) -> Key:
        own = [key for key in self.teams.reward_keys if group.has(key)]
        shared = [key for key in self.teams.reward_keys if not any(other.has(key) for other in self.teams.groups)]
        choices = [("next", *key) for key in (*own, *shared, (*group.key, "reward"), ("reward",))]
        for key in choices:
            if key in self.forms:
                return key
        raise missing(choices[0])

    def _has_mask(self, group: Group) -> bool:
        form = self.forms.get((*group.key, "mask"))
        is_flag_of_each = form is not None and form.dtype == "bool" and np.prod(form.shape) == len(group.agents)
        return bool(group.key) and is_flag_of_each and not self.teams.takes_turns

    def _observed(self, keys: list[Key]) -> list[Key]:
        return [key for key in keys if ("next", *key) in keys and self.forms[key] == self.forms["next", *key]]

    def _add_group(self, group: Group, keys: list[Key]) -> None:
        actions = [key for key in keys if key in self.teams.action_keys]
        observed = self._observed([key for key in keys if key not in actions])
        self.action_spaces.update(dict.fromkeys(group.agents, self._add_field("action", "action", group, actions)))
        seen = self._add_field("obs", "observation", group, observed)
        self.observation_spaces.update(dict.fromkeys(group.agents, seen))
        self._add_extras(group, keys)

    def _add_team(self, keys: list[Key]) -> spaces.Space:
        parts: dict[Key, spaces.Space] = {}
        for key in [EPISODE_MARK, *self._observed(keys)]:
            parts[key] = self._space(key, None)
            self.entries += [Entry(key, "state", key, None), Entry(("next", *key), "next_state", key, None)]
        self._add_extras(None, [*keys, TRAJECTORY])
        return _dict_space(nest(parts))

    def _add_field(self, field: str, usual_name: str, group: Group, keys: list[Key]) -> spaces.Space:
        """If all keys are under the `usual_name`, the field's space is what stands there."""
        start = len(group.key)
        if keys and all(key[start] == usual_name for key in keys):
            start += 1
        for key in keys:
            self.entries.append(Entry(key, field, key[start:], group))
            if field == "obs":
                self.entries.append(Entry(("next", *key), "next_obs", key[start:], group))
        return _dict_space(nest({("all", *key[start:]): self._space(key, group) for key in keys}).get("all", {}))

    def _add_extras(self, group: Group | None, keys: list[Key]) -> None:
        """Groups share an extra, where their keys agree in name and form."""
        placed = {entry.key for entry in self.entries}
        for key in keys:
            if key in placed:
                continue
            space = self._space(key, group)
            name = "/".join(("team", *key) if group is None else _without_group(key, group))
            if self.extra_spaces.get(name, space) != space:
                name = "/".join(key)
            self.extra_spaces[name] = space
            self.entries.append(Entry(key, "extras", (name,), group))

    def _space(self, key: Key, group: Group | None) -> spaces.Space:
        shape, dtype = Form((), "int32") if key in (TRAJECTORY, EPISODE_MARK) else self.forms[key]
        if group is not None and group.key:
            if shape[:1] != (len(group.agents),):
                raise refusal(f"{key} has shape {shape} for each step, but its group has {len(group.agents)} agents")
            shape = shape[1:]
        if key in self.teams.choices and not shape and dtype == "int64":
            return spaces.Discrete(self.teams.choices[key])
        return array_space(shape, dtype)


def _without_next(key: Key) -> Key:
    return key[1:] if key[0] == "next" else key


def _without_group(key: Key, group: Group) -> Key:
    own = _without_next(key)[len(group.key) :]
    return ("next", *own) if key[0] == "next" else own


def missing(key: Key) -> ValueError:
    return refusal(f"The batch lacks the key {key}")


def _dict_space(tree: Any) -> spaces.Space:
    return spaces.Dict([(name, _dict_space(part)) for name, part in tree.items()]) if type(tree) is dict else tree
