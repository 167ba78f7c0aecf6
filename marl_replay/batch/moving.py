"""Moving a batch's values: to a device, into pinned memory, or through pickle."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from marl_replay.batch.arrays import is_plain_data, is_tensor
from marl_replay.batch.device import Device
from marl_replay.batch.values import FieldValues


def can_be_tensor(leaf: Any) -> bool:
    return is_tensor(leaf) or (isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc")


def to_device(values: FieldValues, device: Device) -> FieldValues:
    leaves: dict[int, Any] = {}
    values.with_leaves(lambda leaf: leaves.setdefault(id(leaf), leaf) if can_be_tensor(leaf) else leaf)
    moved = dict(zip(leaves, device.move_all(list(leaves.values())), strict=True))
    return values.with_leaves(lambda leaf: moved.get(id(leaf), leaf), device=device)


def pinned(leaf: Any) -> Any:
    """A CPU tensor in pinned memory, if the machine has an accelerator. Anything else as it is."""
    if not is_tensor(leaf) or leaf.device.type != "cpu":
        return leaf
    import torch

    return leaf.pin_memory() if torch.accelerator.is_available() else leaf


@dataclass(frozen=True)
class _PackedTensor:
    array: np.ndarray
    device: str


def packed(values: FieldValues) -> FieldValues:
    """For pickle. Tensors go as arrays: between processes, torch would open a file for each of them."""
    return values.with_leaves(
        lambda leaf: _PackedTensor(leaf.cpu().numpy(), str(leaf.device)) if is_plain_data(leaf) else leaf
    )


def unpacked(values: FieldValues) -> FieldValues:
    return _writable(values).with_leaves(
        lambda leaf: Device(leaf.device).move(leaf.array) if isinstance(leaf, _PackedTensor) else leaf
    )


def _writable(values: FieldValues) -> FieldValues:
    """With copies of the arrays that cannot be written, such as those that Ray hands out."""
    return values.with_leaves(
        lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) and not leaf.flags.writeable else leaf
    )
