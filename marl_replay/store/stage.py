"""Checks a call's values and copies them into slots, from where one kernel call commits them.

Nothing here touches a row, so a refusal or an interrupt leaves the store as it was.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from marl_replay._native import number_code
from marl_replay._util import names_in_words
from marl_replay.store import commit, rows
from marl_replay.store.layout import MASK, Layout, Table
from marl_replay.store.spaces import Agent, Leaf, Misfit, Spec, Tree, array_space, map_tree, to_numpy

LABELS = {"obs": "observation", "action": "action", "extras": "extras", "mask": MASK, "state": "state"}
_REWARD = Spec(array_space((), np.float64)).leaves[0]
_FLAG = Spec(array_space((), bool)).leaves[0]
_NOTHING: Mapping[Any, Any] = {}


def refusal(problem: str) -> ValueError:
    return ValueError(f"{problem}. Nothing was stored.")


def convert(spec: Spec, value: Tree, label: str, who: Any, lead: tuple[int, ...] = ()) -> list[np.ndarray]:
    """`Spec.convert`, with an error that names the field and the agents (`who`, a tuple of names)."""
    try:
        return spec.convert(value, lead)
    except Misfit as misfit:
        raise refusal(f"{label}{' of ' + names_in_words(who) if who else ''}{misfit}") from None


def check_action(spec: Spec, arrays: list[np.ndarray], agent: Agent) -> None:
    """Refuse an action that is outside its discrete space, or not finite."""
    for leaf, array in zip(spec.leaves, arrays, strict=True):
        limits = leaf.limits()
        if limits is None:
            continue
        fits = np.isfinite(array) if leaf.dtype.kind == "f" else (array >= limits[0]) & (array <= limits[1])
        if not fits.all():
            why = "not finite" if leaf.dtype.kind == "f" else f"outside {leaf.space}"
            raise refusal(f"action of {agent!r}{leaf.where} holds {array[~fits].flat[0]}, which is {why}")


def as_mask(value: Any, spec: Spec) -> Tree:
    """Any nonzero entry of a mask marks a legal action."""
    try:
        return to_numpy(value) != 0 if spec.is_leaf else map_tree(lambda part: to_numpy(part) != 0, value)
    except (ValueError, TypeError):
        return value  # `convert` says what is wrong with it.


def slot_dtype(layout: Layout) -> np.dtype:
    """A slot as `commit` reads it. A field is `[agents of its table, *shape]`."""
    count = len(layout.agents)
    fields: dict[str, Any] = {"operation": np.int64, "lane": np.int64, "reward": (np.float64, (count,))}
    fields.update(dict.fromkeys(("terminated", "truncated", "given"), (bool, (count,))))
    for columns in layout.columns:
        for column in columns:
            table, leaf = column.table, column.leaf
            fields[column.key] = (leaf.dtype, (len(table.agents), *leaf.shape))
            if table.compressed:
                fields[f"{table.name}/handle"] = (np.int64, (len(table.agents),))
    return np.dtype(list(fields.items()), align=True)


class Stage:
    """One slot for each lane. The dict methods fill the first; the batch methods, as many as they name."""

    def __init__(self, layout: Layout, slots: np.ndarray) -> None:
        self.layout = layout
        self.slots = slots
        self.address = slots.ctypes.data
        self.fields = {name: slots[name] for name in slots.dtype.names or ()}
        self.offsets = {name: info[1] for name, info in (slots.dtype.fields or {}).items()}
        self._names = layout.numbers.keys()
        self._first = {name: view[0] for name, view in self.fields.items() if view.ndim > 1}
        # targets[kind][agent]: for each leaf, its `[slots, *shape]` view.
        self.targets = {kind: [self._views(a, kind) for a in range(len(layout.agents))] for kind in LABELS}
        self.has_state = layout.schema.state_space is not None
        self.all_lanes = np.arange(len(slots))
        # Where each group's arrays go: its spec, its agents, and a `[slots, agents, *shape]` view per leaf.
        self._by_group = {
            kind: [
                (
                    layout.specs[kind][members[0]],
                    tuple(layout.agents[member] for member in members),
                    [self.fields[column.key] for _, column in layout.find(members[0], kind)],
                )
                for members in layout.groups
            ]
            for kind in ("obs", "action", "extras")
        }

    def _views(self, agent: int, kind: str) -> list[np.ndarray]:
        return [self.fields[c.key][:, c.table.member(agent)] for _, c in self.layout.find(agent, kind)]

    def offset(self, agent: int, number: int) -> int:
        """Where in a slot the agent's value of a column is."""
        column = self.layout.columns[agent][number - 1]
        table = column.table
        name, size = (f"{table.name}/handle", 8) if table.compressed else (column.key, column.leaf.nbytes)
        return self.offsets[name] + table.member(agent) * size

    def limits(self) -> np.ndarray:
        """The range of every element of every agent's action, for `commit`."""
        lists: list[list[tuple[float, ...]]] = []
        for agent in range(len(self.layout.agents)):
            lists.append([])
            for number, column in self.layout.find(agent, "action"):
                leaf, start = column.leaf, self.offset(agent, number)
                if limits := leaf.limits():
                    lows, highs = (np.broadcast_to(limit, leaf.shape).ravel().tolist() for limit in limits)
                    offsets = range(start, start + leaf.nbytes, leaf.dtype.itemsize)
                    codes = [number_code(leaf.dtype)] * len(offsets)
                    lists[-1].extend(zip(offsets, codes, lows, highs, strict=True))
        table = np.zeros((len(lists), max(map(len, lists)), 4))
        for agent, entries in enumerate(lists):
            table[agent, : len(entries)] = np.reshape(entries, (-1, 4))
        return table

    def start(self, operation: int, lanes: Any, count: int = 1) -> None:
        self.fields["operation"][:count] = operation
        self.fields["lane"][:count] = lanes

    # One lane, from dicts

    def _known(self, **dicts: Any) -> None:
        for label, values in dicts.items():
            if not isinstance(values, Mapping):
                raise refusal(f"{label} must be a dict by agent, but is a {type(values).__name__}")
            if not values.keys() <= self._names:
                unknown = names_in_words(key for key in values if key not in self._names)
                raise refusal(f"{label} name {unknown}, but the store's agents are {names_in_words(self._names)}")

    def _put(self, kind: str, number: int, value: Tree, who: tuple[Agent, ...]) -> None:
        arrays = convert(self.layout.specs[kind][number], value, LABELS[kind], who)
        for target, array in zip(self.targets[kind][number], arrays, strict=True):
            target[0] = array

    def _put_seen(self, number: int, agent: Agent, observation: Tree, infos: Mapping[Agent, Any]) -> None:
        self._first["given"][number] = True
        self._put("obs", number, observation, (agent,))
        if spec := self.layout.specs["mask"][number]:
            mask = (infos.get(agent) or _NOTHING).get(MASK)
            if mask is not None:
                self._put("mask", number, as_mask(mask, spec), (agent,))
            else:
                for target in self.targets["mask"][number]:
                    target[0] = False

    def put_state(self, state: Tree, lead: tuple[int, ...] = ()) -> None:
        spec = self.layout.specs["state"][0]
        if spec is None and state is not None:
            raise refusal("state was given, but the store has no state_space")
        if spec is None:
            return
        if state is None:
            raise refusal("state is missing, though the store has a state_space")
        arrays = convert(spec, state, "state", (), lead)
        for (_, column), array in zip(self.layout.find(0, "state"), arrays, strict=True):
            target = self.fields[column.key]
            target[: lead[0] if lead else 1] = array[:, None] if lead else array

    def observations(self, operation: int, lane: int, observations: Any, infos: Any, state: Tree) -> None:
        self._known(observations=observations)
        self.start(operation, lane)
        self._first["given"][:] = False
        for agent, observation in observations.items():
            self._put_seen(self.layout.numbers[agent], agent, observation, infos or _NOTHING)
        self.put_state(state)

    def step(self, lane: int, alive: list[int], values: tuple[Any, ...], infos: Any, extras: Any) -> None:
        """Stage the five dicts of a step. `alive` says whose values are needed; the others' are ignored."""
        actions, observations, rewards, terminations, truncations = values
        infos, extras = infos or _NOTHING, extras or _NOTHING
        self._known(
            actions=actions,
            observations=observations,
            rewards=rewards,
            terminations=terminations,
            truncations=truncations,
            extras=extras,
        )
        self.start(commit.ADD, lane)
        first, turn_based = self._first, self.layout.schema.turn_based
        first["given"][:] = False
        for number, agent in enumerate(self.layout.agents):
            observation = observations.get(agent)
            named = observation is not None or agent in actions or agent in rewards
            acts = alive[number] and (named or not turn_based or terminations.get(agent) or truncations.get(agent))
            if not acts and observation is None:
                continue
            terminated = first["terminated"][number] = _flag(terminations.get(agent), "termination", agent)
            truncated = first["truncated"][number] = _flag(truncations.get(agent), "truncation", agent)
            if acts:
                action, reward = actions.get(agent), rewards.get(agent)
                for label, value in (("action", action), ("observation", observation), ("reward", reward)):
                    if value is None:
                        raise refusal(f"{label} of {agent!r} is missing, though the agent is alive")
                self._put("action", number, action, (agent,))
                first["reward"][number] = reward if type(reward) is float else scalar(reward, "reward", agent)
                if extras or self.layout.schema.extras:
                    self._put_extras(number, agent, extras.get(agent) or _NOTHING, infos.get(agent) or _NOTHING)
            if acts or not (terminated or truncated):
                self._put_seen(number, agent, observation, infos)

    def _put_extras(self, number: int, agent: Agent, given: Mapping[str, Any], info: Mapping[str, Any]) -> None:
        declared = self.layout.schema.extras
        if not isinstance(given, Mapping):
            raise refusal(f"extras of {agent!r} must be a dict by name, but are a {type(given).__name__}")
        if undeclared := given.keys() - declared.keys():
            raise refusal(f"extra {names_in_words(undeclared)} of {agent!r} was not declared with the store")
        values = {name: given[name] if name in given else info.get(name) for name in declared}
        if missing := [name for name, value in values.items() if value is None]:
            raise refusal(f"extra {names_in_words(missing)} of {agent!r} is in neither the extras nor the infos")
        if values:
            self._put("extras", number, values, (agent,))

    # Many lanes, from arrays

    def _per_group(self, kind: str, values: Any) -> Any:
        if len(self.layout.groups) == 1:
            return (values,)
        if not isinstance(values, list) or len(values) != len(self.layout.groups):
            raise refusal(f"{LABELS[kind]} must be a list with an entry for each of the store's groups")
        return values

    def put_arrays(self, kind: str, values: Any, count: int) -> None:
        """Stage `[count, agents, ...]` values: one tree, or a list of one per group if there are several."""
        for value, (spec, who, targets) in zip(self._per_group(kind, values), self._by_group[kind]):  # noqa: B905
            for target, array in zip(targets, convert(spec, value, LABELS[kind], who, (count, len(who)))):  # noqa: B905
                target[:count] = array

    def put_masks(self, values: Any, count: int) -> None:
        layout = self.layout
        per_group = [None] * len(layout.groups) if values is None else self._per_group("mask", values)
        for members, masks in zip(layout.groups, per_group, strict=True):
            converted: dict[Any, list[np.ndarray]] = {}
            for position, member in enumerate(members):
                spec, targets = layout.specs["mask"][member], self.targets["mask"][member]
                if spec and masks is not None and spec.signature not in converted:
                    who, lead = (layout.agents[member],), (count, len(members))
                    converted[spec.signature] = convert(spec, as_mask(masks, spec), MASK, who, lead)
                for leaf, target in enumerate(targets):
                    target[:count] = masks is not None and converted[spec.signature][leaf][:, position]

    def put_scalars(self, name: str, values: Any, count: int) -> None:
        """Stage `[count, agents]` rewards or flags."""
        target = self.fields[name]
        lead = (count, target.shape[1])
        if not (type(values) is np.ndarray and values.shape == lead and values.dtype.char in _FITS[target.dtype.char]):
            try:
                values = (_REWARD if name == "reward" else _FLAG).convert(values, lead)
            except Misfit as misfit:
                raise refusal(f"{name} of {names_in_words(self._names)}{misfit}") from None
        target[:count] = values

    def explain(self, code: int) -> ValueError:
        """The error for what `commit` has refused."""
        place, fault = divmod(code, 8)
        slot, number = divmod(place, len(self.layout.agents))
        agent = self.layout.agents[number]
        if fault == commit.NO_EPISODE:
            return no_episode(self.fields["lane"][slot])
        if fault == commit.NO_OBSERVATION:
            return refusal(f"observation of {agent!r} is missing, though the agent is alive")
        if fault == commit.BAD_REWARD:
            return refusal(f"reward of {agent!r} is {self.fields['reward'][slot, number]}, not a finite float32")
        try:
            arrays = [target[slot, ...] for target in self.targets["action"][number]]
            check_action(self.layout.specs["action"][number], arrays, agent)
        except ValueError as error:
            return error
        return refusal(f"action of {agent!r} is outside its space")


_FITS = {"d": "dfl", "?": "?"}


def no_episode(lane: int) -> ValueError:
    return refusal(f"add was called outside an episode: no agent of lane {lane} is alive, so call begin first")


def scalar(value: Any, label: str, agent: Agent, leaf: Leaf = _REWARD) -> Any:
    try:
        return leaf.convert(value).item()
    except Misfit as misfit:
        raise refusal(f"{label} of {agent!r}{misfit}") from None


def _flag(value: Any, label: str, agent: Agent) -> bool:
    if value is None or isinstance(value, bool | np.bool_):
        return bool(value)
    return scalar(value, label, agent, _FLAG)


def column_table(layout: Layout, stage: Stage, arrays: Mapping[str, Any]) -> np.ndarray:
    """`columns` as kernels read it. `arrays[table][member]` are that member's rows."""

    def addresses(table: Table, agent: int) -> int:
        return arrays[table.name][table.member(agent)].ctypes.data

    table = np.zeros((len(layout.agents), 1 + max(map(len, layout.columns)), 5), np.int64)
    for agent, columns in enumerate(layout.columns):
        record = layout.records[agent]
        header = addresses(record, agent) + record.offset("header")
        table[agent, 0] = header, record.dtype.itemsize, rows.HEADER.itemsize, rows.UNUSED, 0
        for number, column in enumerate(columns, 1):
            stride = column.table.stored_dtype.itemsize
            size = stride if column.table.compressed else column.leaf.nbytes
            address = addresses(column.table, agent) + column.offset
            table[agent, number] = address, stride, size, column.role, stage.offset(agent, number)
    return table
