"""Sorting a call's tensors, for a store on their device: some stay there, and the rest come to the host at once."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from marl_replay.batch import Device
from marl_replay.schema import Column, DeviceValue, DoesNotFit, Schema, Tree, device_value


class CallTensors:
    """Give it each argument, and then call `fetched`."""

    def __init__(self, schema: Schema, device: Device) -> None:
        self._schema = schema
        self._device = device
        self._tensors: list[Any] = []
        self._losses: list[tuple[DeviceValue, Any, _Fetched]] = []
        self.has_device_values = False

    def for_host(self, value: Tree) -> Tree:
        """An argument that the host needs whole, such as the actions."""
        return _replaced(value, self._to_fetch)

    def for_device(self, kind: str, value: Tree) -> Tree:
        """Observations, state or extras. What goes into a column on the device becomes a `DeviceValue`."""
        value = _replaced(value, lambda _: None)  # In plain dicts, a part is the same object at each look.
        found: dict[int, DeviceValue | None] = {}
        parts = list(self._parts(kind, value))
        for column, part in parts:
            if id(part) not in found or not column.on_device:
                found[id(part)] = device_value(part, self._schema.device) if column.on_device else None
        for column, part in parts:
            own = found[id(part)]
            if own is not None and own.can_lose(column.leaf.dtype):
                self._losses.append((own, column.leaf.dtype, self._fetch(own.find_losses(column.leaf.dtype))))
        self.has_device_values |= any(found.values())
        return _replaced(value, lambda part: found.get(id(part)) or self._to_fetch(part))

    def fetched(self, arguments: list[Tree]) -> list[Tree]:
        """The arguments, as the other two methods gave them, with arrays for the host. It waits for the device once."""
        arrays = self._device.fetch(self._tensors)
        for value, dtype, place in self._losses:
            value.losses[dtype] = arrays[place]
        return _replaced(arguments, lambda part: arrays[part] if type(part) is _Fetched else None)

    def _parts(self, kind: str, value: Tree) -> Iterator[tuple[Column, Any]]:
        """Each part with its column, in any form that the value might have. Its checks come later, and decide."""
        schema = self._schema
        readings = []
        if kind == "state" or len(schema.groups) == 1:
            readings.append((0, value))
        elif isinstance(value, list):
            readings += [(group[0], own) for group, own in zip(schema.groups, value, strict=False)]
        if kind != "state" and isinstance(value, dict):
            readings += [(number, value[agent]) for agent, number in schema.numbers.items() if agent in value]
        for agent, own in readings:
            if spec := schema.specs[kind][agent]:
                with contextlib.suppress(DoesNotFit):
                    yield from zip(schema.columns_of(agent, kind), spec.split(own), strict=True)

    def _to_fetch(self, part: Any) -> "_Fetched | None":
        value = None if isinstance(part, list | tuple) else device_value(part, self._schema.device)
        return None if value is None else self._fetch(value.tensor)

    def _fetch(self, tensor: Any) -> "_Fetched":
        self._tensors.append(tensor)
        return _Fetched(len(self._tensors) - 1)


class _Fetched(int):
    """In place of a tensor: its position among those to fetch."""


def _replaced(value: Any, replacement: Callable[[Any], Any]) -> Any:
    """Dicts, lists and tuples like `value`, in which each part with a `replacement` other than None is that."""
    if value is None:
        return None
    if (new := replacement(value)) is not None:
        return new
    if isinstance(value, Mapping):
        return {key: _replaced(part, replacement) for key, part in value.items()}
    if isinstance(value, list | tuple):
        parts = [_replaced(part, replacement) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    return value
