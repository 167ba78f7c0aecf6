"""A tensor that is checked and cast where it is. `Leaf.convert` takes one in place of an array."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from marl_replay.schema.trees import numpy_dtype, to_numpy, torch_dtype


@dataclass(frozen=True, eq=False)
class DeviceValue:
    """The rows of `tensor` that the mask `chosen` names, or all. The others may hold anything.

    Attributes:
        losses: what `find_losses` has given for some dtypes, if that was fetched together with other values.
    """

    tensor: Any
    chosen: np.ndarray | None = None
    losses: dict[np.dtype, np.ndarray] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(self.tensor.shape)
        return shape if self.chosen is None else (int(np.count_nonzero(self.chosen)), *shape[1:])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reshape(self, shape: tuple[int, ...]) -> "DeviceValue":
        of_all_rows = shape if self.chosen is None else (len(self.chosen), *shape[1:])
        return replace(self, tensor=self.tensor.reshape(of_all_rows))

    def cut(self, chosen: np.ndarray) -> "DeviceValue":
        """These rows, if it has one for each entry of the mask."""
        return replace(self, chosen=chosen) if self.shape[:1] == chosen.shape else self

    def can_lose(self, dtype: np.dtype) -> bool:
        return not np.can_cast(numpy_dtype(self.tensor.dtype), dtype)

    def find_losses(self, dtype: np.dtype) -> Any:
        """A tensor with a bool for each row: whether it has a number that `dtype` cannot hold."""
        tensor = self.tensor
        cast = tensor.to(torch_dtype(dtype))
        is_lost = cast.isinf() & tensor.isfinite() if dtype.kind == "f" else cast.double() != tensor.double()
        return is_lost[..., None, None].flatten(1).any(1)

    def first_lost_row(self, dtype: np.dtype) -> np.ndarray | None:
        """Without `losses` for this dtype, it may wait for the device."""
        if not self.can_lose(dtype):
            return None
        is_lost = self.losses[dtype] if dtype in self.losses else to_numpy(self.find_losses(dtype))
        rows = np.flatnonzero(is_lost if self.chosen is None else is_lost & self.chosen)
        return to_numpy(self.tensor[int(rows[0])]) if len(rows) else None

    def astype(self, dtype: np.dtype) -> "DeviceValue":
        return DeviceValue(self.tensor.to(torch_dtype(dtype)), self.chosen)


def device_value(value: Any, device: str | None) -> DeviceValue | None:
    """None, unless the value is a dense tensor of real numbers on that device, or a list of equal ones."""
    if device is None:
        return None
    import torch

    if isinstance(value, list | tuple):
        parts = [device_value(part, device) for part in value]
        tensors = [part.tensor for part in parts if part]
        are_equal = len(tensors) == len(parts) and len({(tensor.shape, tensor.dtype) for tensor in tensors}) == 1
        return DeviceValue(torch.stack(tensors)) if are_equal else None
    is_there = isinstance(value, torch.Tensor) and str(value.device) == device
    if not is_there or value.layout != torch.strided or value.is_complex():
        return None
    is_float8 = value.is_floating_point() and value.itemsize == 1  # Torch can do little else with those.
    return DeviceValue((value.float() if is_float8 else value).detach().resolve_neg())
