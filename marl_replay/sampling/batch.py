"""What a sampler returns."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from marl_replay._util import names_in_words
from marl_replay.sampling.contents import Contents, assemble
from marl_replay.sampling.device import Device
from marl_replay.sampling.form import Sheet
from marl_replay.store.spaces import Agent, Tree, map_tree


class _Field:
    """A field that is put together on first use. Those that are one gathered array never get here."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, batch: "Batch | None", owner: type | None = None) -> Any:
        if batch is None:
            return self
        value = vars(batch)[self.name] = batch._made[self.name] = batch._read(self.name)
        return value


class Batch:
    """Steps drawn from a store, as NumPy arrays or torch tensors. docs/semantics.md defines each field.

    Leading axes are `[B]` or `[A, B]`, then `[time]` for sequences and episodes. A field that does not apply
    is None. One whose shape or dtype differs between the agents is read through `batch[agent]`. The batch
    shares no memory with the store or another batch, and no field with another.
    """

    obs = _Field()
    action = _Field()
    reward = _Field()
    next_obs = _Field()
    terminated = _Field()
    truncated = _Field()
    discount = _Field()
    action_mask = _Field()
    next_action_mask = _Field()
    prev_action = _Field()
    next_prev_action = _Field()
    state = _Field()
    next_state = _Field()
    extras = _Field()
    index = _Field()
    weight = _Field()
    agent_index = _Field()
    alive = _Field()
    next_alive = _Field()
    team_discount = _Field()
    valid = _Field()
    first = _Field()
    trajectory = _Field()
    delayed_obs = _Field()
    next_delayed_obs = _Field()
    recent_actions = _Field()
    next_recent_actions = _Field()
    augmented_obs = _Field()
    next_augmented_obs = _Field()
    relabeled = _Field()

    __iter__ = None  # `batch[0]` is the agent named 0, not a first item.

    _member: int | None = None
    _contents: Contents | None = None

    def __init__(
        self, sheet: Sheet, block: np.ndarray, arrays: Sequence[np.ndarray], device: Device | None, sent: Any = None
    ) -> None:
        """`arrays` are cut from `block`. `sent` is the same bytes as a tensor, if they are in one already."""
        shown = arrays
        if device is None:
            plain = sheet.pick_plain(arrays)
        elif device.on_host:
            plain = list(map(device.from_numpy, sheet.pick_plain(arrays)[:-1]))
        else:
            sent = device.move(block if sent is None else sent)
            shown = device.cut(sheet, sent)
            plain = sheet.pick_plain(shown)
        self.__dict__ = dict(zip(sheet.plain, plain))  # noqa: B905
        self._held, self._plain = (sheet, block, arrays, device, sent, shown), plain

    _held: tuple[Sheet, np.ndarray, Sequence[np.ndarray], Device | None, Any, Sequence[Any]]

    @functools.cached_property
    def _made(self) -> dict[str, Any]:
        """The fields as this batch has made them, whatever the caller has assigned since."""
        return dict(zip(self._held[0].plain, self._plain, strict=False))

    @property
    def agents(self) -> list[Any]:
        """The agents along the agent axis, or those that `agent_index` counts."""
        agents = self._held[0].form.agents
        return list(agents) if self._member is None else [agents[self._member]]

    @property
    def _fields(self) -> Contents:
        if self._contents is None:
            self._contents = Contents(self._held[0].form, self._held[2])
        return self._contents

    def _view(self, contents: Contents, member: int | None) -> "Batch":
        view = object.__new__(Batch)
        vars(view).update(_held=self._held, _made={}, _contents=contents, _member=member)
        return view

    def _place(self, tree: Tree) -> Tree:
        device = self._held[3]
        return tree if device is None or tree is None else map_tree(device.move, tree)

    def _read(self, name: str) -> Any:
        contents, member = self._fields, self._member
        form = contents.form
        if name == "trajectory":
            longer = contents.trajectory()
            return longer and self._view(longer, member)
        parts = assemble(form, name, self._held[5]) if contents.is_gathered(name) else contents.parts(name)
        if parts is None:
            return None
        if member is None and len(parts) > 1:
            kinds = names_in_words(form.agents[members[0]] for members, _ in parts)
            raise ValueError(f"{name} differs in shape or dtype between {kinds}: read it as batch[agent].{name}.")
        members, tree = next((part for part in parts if member in part[0]), parts[0])
        if member is not None and tree is not None and not form.is_teams(name):
            if form.agent_axis:
                tree = map_tree(lambda array: array[members.index(member), ...], tree)
            elif form.pooled:
                own = np.flatnonzero(self._held[2][self._held[0].numbers["agent_index"]] == member)
                tree = map_tree(lambda array: array[own], tree)
        return self._place(tree)

    def __getitem__(self, agent: Agent) -> "Batch":
        """One agent's part, by name, without the agent axis. Of a pooled batch, that agent's draws."""
        if agent not in self.agents:
            raise KeyError(f"{agent!r} is not in this batch, which has {names_in_words(self.agents)}.")
        return self._view(self._fields, self._held[0].form.agents.index(agent))

    def flat(self, field: str) -> Any:
        """All agents' parts of a joint batch's field side by side: float32 `[B, total]`, or `[B, time, total]`.

        Discrete values are one-hot. Absent agents and padding are zeros.
        """
        if not self._held[0].form.joint or self._member is not None or self._fields.arrays is None:
            raise ValueError("flat joins the agents of one moment, so it needs a whole batch of a JointSampler.")
        return self._place(self._fields.flat(field))

    def _assigned(self) -> dict[str, Any]:
        """The attributes that the caller has set."""
        made, own = self._made, vars(self)
        return {k: v for k, v in own.items() if not k.startswith("_") and (k not in made or made[k] is not v)}

    def to(self, device: Any) -> "Batch":
        """This batch as tensors on a torch device, moved in one transfer. It shares memory where torch would."""
        sheet, block, arrays, before, sent, _ = self._held
        target = Device(device)
        if target.on_host and before is not None and not before.on_host:
            block, sent = sent.cpu().numpy(), None
            arrays = sheet.cut(block)
        moved = _like(Batch(sheet, block, arrays, target, sent), self._computed(), self._member)
        for name, value in {**self._made, **self._assigned()}.items():
            if name not in sheet.form.fields or value is not self._made.get(name):
                setattr(moved, name, value.to(device) if isinstance(value, Batch) else map_tree(_mover(target), value))
        return moved

    def _computed(self) -> Contents | None:
        return self._fields if self._fields.arrays is None else None

    def to_tensordict(self, groups: Mapping[str, Sequence[Agent]] | None = None) -> Any:
        """This batch in TorchRL's layout, batch axis first. See `marl_replay.export.to_tensordict`."""
        from marl_replay.export import to_tensordict

        return to_tensordict(self, groups)

    def __reduce__(self) -> tuple[Any, ...]:
        sheet, block, _, device, sent, _ = self._held
        block = block if device is None or device.on_host else sent.cpu().numpy()
        return _unpickle, (sheet, block, device, self._computed(), self._member), self._assigned() or None

    def __repr__(self) -> str:
        shown = []
        for name in self._held[0].form.fields:
            if name.startswith("_") or not self._fields.parts(name):
                continue
            if self._member is None and len(self._fields.parts(name) or ()) > 1:
                shown.append(f"{name}=<by agent>")
            elif (tree := getattr(self, name)) is not None:
                shown.append(f"{name}={map_tree(lambda array: list(array.shape), tree)}")
        return f"Batch({', '.join(shown)})"


def _mover(device: Device) -> Any:
    return lambda value: device.move(value) if hasattr(value, "shape") else value


def _like(batch: Batch, computed: Contents | None, member: int | None) -> Batch:
    return batch if computed is None and member is None else batch._view(computed or batch._fields, member)


def _unpickle(sheet: Sheet, block: np.ndarray, device: Device | None, computed: Any, member: int | None) -> Batch:
    block = block if block.flags.writeable else block.copy()
    return _like(Batch(sheet, block, sheet.cut(block), device), computed, member)
