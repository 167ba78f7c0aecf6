"""Sending arrays to a torch device, and fetching them. Torch is imported only when a device is asked for."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from marl_replay.batch.arrays import Array, as_tensor, is_plain_data, lacks_float64, moved_to
from marl_replay.batch.block import BlockLayout, block_layout
from marl_replay.schema import to_numpy, torch_dtype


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

    @property
    def name(self) -> str:
        """The same for all spellings, such as "cuda" and "cuda:0"."""
        return str(self._torch.empty(0, device=self.device).device)

    def __repr__(self) -> str:
        return repr(self.name)

    @contextlib.contextmanager
    def naming_lack_of_memory(self, message: Callable[[], str]) -> Iterator[None]:
        """If the device runs out of memory in the block, that is a `MemoryError`."""
        try:
            yield
        except self._torch.OutOfMemoryError as error:
            raise MemoryError(message()) from error

    def move(self, array: Array) -> Array:
        """An array or tensor on this device. A transfer to CUDA does not block."""
        return moved_to(self.device, array)

    def new_block(self, nbytes: int) -> Array:
        """Bytes on the host, for `send_block`. Torch reuses pinned ones only once their transfer has finished."""
        return self._torch.empty(nbytes, dtype=self._torch.uint8, device="cpu", pin_memory=self._pins)

    def send_block(self, block: Array, layout: BlockLayout, wanted: Iterable[int]) -> list[Array]:
        """The `wanted` arrays of a block on this device, after one transfer.

        They are copied apart there. As views of one tensor, a change to one would count for autograd as a change to
        all, and `torch.save` would refuse their different dtypes.
        """
        if lacks_float64(self.device) and np.dtype(np.float64) in layout.dtypes:  # Those are cast on the host.
            arrays = layout.cut(block.numpy())
            return [self.move(arrays[number]) for number in wanted]
        pieces = self._torch.split_with_sizes_copy(block.to(self.device, non_blocking=self._pins), layout.piece_nbytes)
        return [
            pieces[number]
            .view(torch_dtype(layout.dtypes[number]))
            .as_strided(layout.shapes[number], layout.strides[number])
            for number in wanted
        ]

    def send(self, arrays: Sequence[np.ndarray]) -> list[Array]:
        """Copies of arrays on this device, after one transfer."""
        if not arrays:
            return []
        layout = block_layout(tuple(array.shape for array in arrays), tuple(array.dtype for array in arrays))
        block = self.new_block(layout.nbytes)
        for target, array in zip(layout.cut(block.numpy()), arrays, strict=True):
            target[...] = array
        return self.send_block(block, layout, range(len(arrays)))

    def move_all(self, arrays: Sequence[Array]) -> list[Array]:
        """As `move` for each. Those that are plain data on the host travel together."""
        tensors = [as_tensor(array) for array in arrays]
        together = {} if self.on_host else {i: t.numpy() for i, t in enumerate(tensors) if self._can_pack(t)}
        for i, tensor in zip(together, self.send(list(together.values())), strict=True):
            tensors[i] = tensor
        return [self.move(tensor) for tensor in tensors]

    def _can_pack(self, tensor: Array) -> bool:
        return tensor.device.type == "cpu" and is_plain_data(tensor) and not (self._pins and tensor.is_pinned())

    def fetch(self, tensors: Sequence[Array]) -> dict[int, np.ndarray]:
        """Copies on the host of tensors on this device, by their positions. It is one transfer, and waits for it."""
        torch = self._torch
        by_dtype: dict[Any, list[int]] = {}
        for position, tensor in sorted(enumerate(tensors), key=lambda item: -item[1].itemsize):  # So all are aligned.
            by_dtype.setdefault(tensor.dtype, []).append(position)
        if not by_dtype:
            return {}
        with torch.autocast("cpu", enabled=False):  # It would refuse float16.
            runs = [torch.cat([tensors[i].reshape(-1) for i in own]).view(torch.uint8) for own in by_dtype.values()]
        fetched = torch.cat(runs).cpu().split([len(run) for run in runs])
        arrays = {}
        for (dtype, positions), run in zip(by_dtype.items(), fetched, strict=True):
            numbers = to_numpy(run.view(dtype))
            for position in positions:
                size = tensors[position].numel()
                arrays[position] = numbers[:size].reshape(tensors[position].shape)
                numbers = numbers[size:]
        return arrays
