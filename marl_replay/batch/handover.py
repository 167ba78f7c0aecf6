"""Passing batches on CUDA from the thread that draws them to the thread that uses them.

Each thread has a current device and a current stream of its own, and a copy to a device is only queued on a stream.
"""

import sys
from typing import Any

from marl_replay.batch.batch import Batch, values_of
from marl_replay.batch.device import Device


class Handover:
    """Build it in the thread that asks for the batches. It does nothing unless CUDA is in use."""

    def __init__(self, device: Device | None) -> None:
        torch: Any = sys.modules.get("torch")
        is_wanted = device is not None and device.device.type == "cuda"
        self._cuda = torch.cuda if is_wanted or (torch and torch.cuda.is_initialized()) else None
        self._current = self._cuda and self._cuda.current_device()

    def start_thread(self) -> None:
        """In the drawing thread: let a bare "cuda" mean what it means to the caller."""
        if self._cuda:
            self._cuda.set_device(self._current)

    def send(self, batch: Batch) -> dict[Any, Any]:
        """In the drawing thread: for each device of the batch, an event that follows all that was queued for it."""
        devices = {tensor.device for tensor in self._tensors(batch)}
        return {device: self._stream(device).record_event() for device in devices}

    def receive(self, batch: Batch, events: dict[Any, Any]) -> None:
        """In the using thread: its streams wait for the batch, and keep its memory until their work is done."""
        for device, event in events.items():
            self._stream(device).wait_event(event)
        for tensor in self._tensors(batch):
            tensor.record_stream(self._stream(tensor.device))

    def _stream(self, device: Any) -> Any:
        return self._cuda.current_stream(device)  # type: ignore[union-attr]

    def _tensors(self, batch: Batch) -> list[Any]:
        if not self._cuda:
            return []
        leaves = list(vars(batch).values())
        values_of(batch).with_leaves(lambda leaf: leaves.append(leaf) or leaf)  # type: ignore[func-returns-value]
        return [leaf for leaf in leaves if getattr(leaf, "is_cuda", False)]
