"""For Stable-Baselines3: `DQN("MlpPolicy", env, replay_buffer_class=ReplayBuffer)`."""

from typing import TYPE_CHECKING

from marl_replay.common import lazy_names

if TYPE_CHECKING:
    from marl_replay.integrations.sb3.buffer import ReplayBuffer
    from marl_replay.integrations.sb3.hindsight import HerReplayBuffer

__all__ = ["HerReplayBuffer", "ReplayBuffer"]
__getattr__ = lazy_names(
    __name__, "stable_baselines3", "sb3", {"ReplayBuffer": "buffer", "HerReplayBuffer": "hindsight"}
)
