"""A batch's fields as NumPy arrays: those that were gathered, and those computed from them on first use."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from marl_replay.sampling.form import Form
from marl_replay.store.spaces import Tree, flatten, map_tree

Parts = list[tuple[tuple[int, ...], Tree]]
"""A field: for each set of members among whom it is alike, their values along the agent axis (if any)."""


def assemble(form: Form, name: str, arrays: Sequence[Any]) -> Parts:
    parts = []
    for part in form.fields[name]:
        leaves = [arrays[output] for output in part.outputs]
        parts.append((part.members, part.spec.build(leaves) if part.spec else leaves[0] if leaves else None))
    return parts


def flatten_frames(space: Any, frames: Tree, real: np.ndarray) -> np.ndarray:
    """Gymnasium's `flatten` of each frame, one after the other; zeros where `real`, `[..., frames]`, is false."""
    flat = flatten(space, frames, real.shape)
    flat[~real] = 0
    return flat.reshape(*real.shape[:-1], real.shape[-1] * flat.shape[-1])


def real_observations(age: np.ndarray, history: int | None, delay: int, repeat: bool) -> np.ndarray:
    """Which frames of a stack are not zero padding, for cells that are `age` steps into their life (-1: absent)."""
    oldest_first = np.maximum(age - delay, 0)[..., None] + np.arange(1 - (history or 1), 1)
    return (age >= 0)[..., None] & (repeat | (oldest_first >= 0))


def real_actions(age: np.ndarray, count: int) -> np.ndarray:
    return age[..., None] + np.arange(-count, 0) >= 0


class Contents:
    def __init__(self, form: Form, arrays: Sequence[np.ndarray] | None, computed: dict[str, Any] | None = None) -> None:
        self.form, self.arrays = form, arrays
        self._known: dict[str, Parts | None] = computed or {}

    def is_gathered(self, name: str) -> bool:
        return self.arrays is not None and name in self.form.fields

    def parts(self, name: str) -> Parts | None:
        if name not in self._known and self.arrays is not None:
            gathered = name in self.form.fields
            self._known[name] = assemble(self.form, name, self.arrays) if gathered else self._compute(name)
        return self._known.get(name)

    def of(self, name: str, members: tuple[int, ...]) -> Tree:
        """A field for members among whom it is alike."""
        held, tree = next(part for part in self.parts(name) or () if members[0] in part[0])
        if held == members or not self.form.agent_axis or tree is None:
            return tree
        return map_tree(lambda array: array[np.searchsorted(held, members)], tree)

    def _compute(self, name: str) -> Parts | None:
        base = name.removeprefix("next_")
        prefix, form = name.removesuffix(base), self.form
        if name == "first" and form.timed:
            return [(form.members, self.of("_age", form.members) == 0)]
        if base == "prev_action" and f"_{name}" in form.fields:
            return self._by_kind(lambda members: self.flat_actions(f"_{name}", members))
        if base == "augmented_obs" and f"{prefix}delayed_obs" in form.fields:
            return self._by_kind(
                lambda members: np.concatenate(
                    [
                        self.flat_observations(f"{prefix}delayed_obs", members),
                        self.flat_actions(f"{prefix}recent_actions", members),
                    ],
                    axis=-1,
                )
            )
        return None

    def _by_kind(self, compute: Callable[[tuple[int, ...]], np.ndarray]) -> Parts:
        """Compute a field for each set of like members, and join the results if their shapes agree."""
        parts = [(members, compute(members)) for members in (self.form.alike if self.form.agent_axis else [(0,)])]
        if len(parts) == 1 or len({array.shape[1:] for _, array in parts}) > 1:
            return parts
        order = np.argsort(np.concatenate([members for members, _ in parts]))
        return [(self.form.members, np.concatenate([array for _, array in parts])[order])]

    def _age(self, name: str, members: tuple[int, ...]) -> np.ndarray:
        return self.of("_next_age" if "next_" in name else "_age", members)

    def flat_observations(self, name: str, members: tuple[int, ...]) -> np.ndarray:
        form = self.form
        delay = form.delays[members[0]] if "delayed" in name else 0
        real = real_observations(self._age(name, members), form.history, delay, form.repeat)
        return flatten_frames(form.observation_spaces[members[0]], self.of(name, members), real)

    def flat_actions(self, name: str, members: tuple[int, ...]) -> np.ndarray:
        age = self._age(name, members)
        if name == "action":
            real = (age >= 0)[..., None]
        else:
            real = real_actions(age, self.form.delays[members[0]] if "recent" in name else 1)
        return flatten_frames(self.form.action_spaces[members[0]], self.of(name, members), real)

    def flat(self, name: str) -> np.ndarray:
        """One field of a joint batch, with all agents' parts side by side."""
        form, base = self.form, name.removeprefix("next_")
        lead = self.of("_age", form.members).shape[1:]
        parts = self.parts(name)
        if parts is None or name.startswith("_"):
            raise ValueError(f"This batch has no field {name!r} to flatten.")
        if base == "state":
            valid = self.of("valid", form.members) if form.timed else np.ones(lead, bool)
            return flatten_frames(form.state_space, parts[0][1], valid[..., None])
        if form.is_teams(name):
            raise ValueError(f"{name} is the team's, so it has no agents' parts to join.")
        columns: dict[int, np.ndarray] = {}
        for members in form.alike:
            if base in ("obs", "delayed_obs"):
                flat: Any = self.flat_observations(name, members)
            elif base in ("action", "recent_actions"):
                flat = self.flat_actions(name, members)
            elif base == "extras":
                flat = flatten_frames(
                    form.extras_space, self.of(name, members), self._age(name, members)[..., None] >= 0
                )
            else:
                flat = [_plain(self.of(name, (member,)), lead) for member in members]
            columns.update(zip(members, flat, strict=True))
        return np.concatenate([columns[member] for member in form.members], axis=-1, dtype=np.float32)

    def trajectory(self) -> "Contents | None":
        """The fields that a recurrent target network reads, over one more position."""
        form = self.form
        if not form.timed or form.n_step != 1 or self.arrays is None:
            return None
        valid = self.of("valid", form.members)
        longer = np.zeros((*valid.shape[:-1], valid.shape[-1] + 1), bool)
        longer[..., 1:] = valid
        after = longer.copy()
        after[..., :-1] &= ~valid
        longer[..., :-1] |= valid
        computed: dict[str, Any] = {"valid": [(form.members, longer)]}
        for name in ("obs", "action_mask", "state", "prev_action"):
            if (parts := self.parts(name)) is None:
                continue
            computed[name] = []
            for (members, now), (_, then) in zip(parts, self.parts(f"next_{name}") or (), strict=True):
                where = after[list(members)] if form.agent_axis and not form.joint else after
                if form.joint and name != "state":
                    where = np.broadcast_to(after, (len(members), *after.shape))
                extend = lambda a, b: _extend(a, b, where, name == "action_mask")  # noqa: B023, E731
                computed[name].append((members, None if now is None else map_tree(extend, now, then)))
        return Contents(form, None, computed)


def _plain(tree: Tree, lead: tuple[int, ...]) -> np.ndarray:
    leaves = [np.zeros((*lead, 0))]
    if tree is not None:
        map_tree(lambda array: leaves.append(array.reshape(*lead, -1)), tree)
    return np.concatenate(leaves, axis=-1)


def _extend(now: np.ndarray, then: np.ndarray, after: np.ndarray, padding: bool) -> np.ndarray:
    """`now` and one more position. Where `after` is true, the position before gives its `then`."""
    lead = (slice(None),) * (after.ndim - 1)
    longer = np.empty(after.shape + now.shape[after.ndim :], now.dtype)
    longer[(*lead, slice(-1))] = now
    last: Any = (*lead, -1)
    longer[last] = padding
    longer[after] = then[after[..., 1:]]
    return longer
