"""Keeping the work on some tensors in order, on whichever CUDA streams it is queued."""

from collections.abc import Iterable
from typing import Any


class StreamOrder:
    """Build it right after making the tensors. On other devices than CUDA it does nothing."""

    def __init__(self, device: Any, tensors: Iterable[Any]) -> None:
        import torch

        self._device = device
        self._tensors = list(tensors)
        self._current_stream = torch.cuda.current_stream if device.type == "cuda" else lambda _: None
        self._last: Any = self._current_stream(device)

    def join(self) -> None:
        """What this thread queues next runs after what was queued before. The host does not wait.

        One thread at a time calls this and queues its work.
        """
        stream: Any = self._current_stream(self._device)
        if stream != self._last:
            stream.wait_stream(self._last)
            for tensor in self._tensors:  # Once dropped, its memory must not be used again before this work is done.
                tensor.record_stream(stream)
            self._last = stream
