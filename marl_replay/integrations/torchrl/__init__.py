"""For TorchRL: `Collector(env, policy, replay_buffer=ReplayBuffer(env, capacity))`."""

from typing import TYPE_CHECKING

from marl_replay.common import lazy_names

if TYPE_CHECKING:
    from marl_replay.integrations.torchrl.buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]
__getattr__ = lazy_names(__name__, "torchrl", "torchrl", {"ReplayBuffer": "buffer"})
