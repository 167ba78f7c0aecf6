"""Batches as torch tensors. Torch is imported only when a device is asked for."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from marl_replay.sampling.form import Sheet


class Device:
    """Moves a batch's block to a torch device in one transfer, and cuts it into tensors there."""

    def __init__(self, device: Any) -> None:
        import torch

        self._torch = torch
        try:
            self.device = torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"device must be a torch device or None, but is {device!r} ({error}).") from None
        self.on_host, self.pins = self.device.type == "cpu", self.device.type == "cuda"
        if self.pins and not torch.cuda.is_available():
            raise ValueError(f"device is {device!r}, but torch sees no CUDA device.")
        self.from_numpy = torch.from_numpy

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (str(self.device),)

    def pinned(self, nbytes: int) -> Any:
        """Page-locked bytes. Torch hands them out again only once a transfer from them has finished."""
        return self._torch.empty(nbytes, dtype=self._torch.uint8, pin_memory=True)

    def move(self, value: Any) -> Any:
        """An array or tensor on this device. A transfer to CUDA does not block."""
        tensor = self._torch.as_tensor(value)
        if self.pins and tensor.device.type == "cpu":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def cut(self, sheet: Sheet, block: Any) -> Sequence[Any]:
        """The outputs, as views of a block that is on this device."""
        tensors = []
        for shape, dtype, offset in zip(sheet.shapes, sheet.dtypes, sheet.offsets, strict=True):
            piece = block[offset : offset + math.prod(shape) * dtype.itemsize]
            tensors.append(piece.view(self.from_numpy(np.empty(0, dtype)).dtype).view(shape))
        return tensors
