"""Sending arrays to a torch device. Torch is imported only when a device is asked for."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from marl_replay.batch.arrays import Array, as_tensor, fit_for, is_plain_data, lacks_float64
from marl_replay.batch.block import BlockLayout


class Device:
    def __init__(self, device: Any) -> None:
        import torch

        self._torch: Any = torch
        try:
            self.device = torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"device must be a torch device or None, but is {device!r} ({error}).") from None
        self.on_host = self.device.type == "cpu"
        self._pins = self.device.type == "cuda"
        if self._pins and not torch.cuda.is_available():
            raise ValueError(f"device is {device!r}, but torch sees no CUDA device.")
        self.from_numpy = torch.from_numpy

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (str(self.device),)

    def __repr__(self) -> str:
        """The same for all spellings, such as "cuda" and "cuda:0"."""
        return repr(str(self._torch.empty(0, device=self.device).device))

    def move(self, array: Array) -> Array:
        """An array or tensor on this device. A transfer to CUDA does not block."""
        tensor = fit_for(as_tensor(array), self.device)
        if self._pins and tensor.device.type == "cpu":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def new_block(self, nbytes: int) -> Array:
        """Bytes on the host, for `send_block`. Torch reuses pinned ones only once their transfer has finished."""
        return self._torch.empty(nbytes, dtype=self._torch.uint8, device="cpu", pin_memory=self._pins)

    def send_block(self, block: Array, layout: BlockLayout) -> list[Array]:
        """A block's arrays on this device, after one transfer.

        They are copied apart there. As views of one tensor, a change to one would count for autograd as a change to
        all, and `torch.save` would refuse their different dtypes.
        """
        if lacks_float64(self.device) and np.dtype(np.float64) in layout.dtypes:  # Those are cast on the host.
            return [self.move(array) for array in layout.cut(block.numpy())]
        pieces = self._torch.split_with_sizes_copy(self.move(block), layout.piece_nbytes)
        tensors = []
        for piece, nbytes, shape, dtype in zip(pieces, layout.array_nbytes, layout.shapes, layout.dtypes, strict=True):
            tensors.append(piece[:nbytes].view(self.from_numpy(np.empty(0, dtype)).dtype).view(shape))
        return tensors

    def move_all(self, arrays: Sequence[Array]) -> list[Array]:
        """As `move` for each. Those that are plain data on the host travel together."""
        tensors = [as_tensor(array) for array in arrays]
        together = {} if self.on_host else {i: t.numpy() for i, t in enumerate(tensors) if self._can_pack(t)}
        if together:
            layout = BlockLayout([a.shape for a in together.values()], [a.dtype for a in together.values()])
            block = self.new_block(layout.nbytes)
            for target, array in zip(layout.cut(block.numpy()), together.values(), strict=True):
                target[...] = array
            for i, tensor in zip(together, self.send_block(block, layout), strict=True):
                tensors[i] = tensor
        return [self.move(tensor) for tensor in tensors]

    def _can_pack(self, tensor: Array) -> bool:
        return tensor.device.type == "cpu" and is_plain_data(tensor) and not (self._pins and tensor.is_pinned())
