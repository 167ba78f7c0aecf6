"""The buffer of learners that act on delayed observations."""

from typing import Any, Self

import numpy as np

from marl_replay.batch import Device
from marl_replay.buffers.common import Adapter, Checker, draw_seed, tensors
from marl_replay.common import whole_number
from marl_replay.sampling import AgentSampler
from marl_replay.schema import ONLY_AGENT, Agent, array_space
from marl_replay.store import Store

_NOTHING_SEEN = np.zeros((1, 1, 0), np.float32)
_NEVER = np.zeros(1, bool)


class DelayedBuffer(Adapter):
    """An augmented state is a late state followed by the `delayed_steps` actions since.

    Pushes need not follow each other, so each row keeps its augmented and next states as extras.

    Args:
        device: the torch device of its batches.
        capacity: the pushes to keep.
        seed: without it, one is drawn from NumPy's global generator.

    Attributes:
        store (Store): what holds the steps.

    Examples:
        >>> from marl_replay.buffers import DelayedBuffer
        >>> memory = DelayedBuffer(1, state_dim=1, action_dim=1, device="cpu", capacity=100)
        >>> memory.push([10, 0], [11], [1], 0.5, [11, 1], [12], False)
        >>> augmented, actions, rewards, *_ = memory.sample(1)
        >>> augmented.tolist(), rewards.tolist()
        ([[10.0, 0.0]], [[0.5]])
    """

    _gives_tensors = True

    def __init__(
        self,
        delayed_steps: int,
        state_dim: int,
        action_dim: int,
        device: Any,
        capacity: float = 1e6,
        *,
        seed: int | None = None,
    ) -> None:
        state = whole_number("state_dim", state_dim, 0)
        action = whole_number("action_dim", action_dim, 0)
        augmented = state + action * whole_number("delayed_steps", delayed_steps, 0)
        shapes = {"augmented_state": (augmented,), "state": (state,), "action": (action,), "reward": ()}
        shapes.update(next_augmented_state=(augmented,), next_state=(state,), done=())
        self._check = Checker({name: (shape, np.float32) for name, shape in shapes.items()}, ("action", "reward"))
        extras = {name: array_space(shape, np.float32) for name, shape in shapes.items() if name != "reward"}
        # A row's observation comes before its step is known, so the pushed state is an extra too.
        observation_spaces = {ONLY_AGENT: array_space((0,), np.float32)}
        action_spaces = {ONLY_AGENT: extras.pop("action")}
        self.capacity = whole_number("capacity", capacity, 1)
        self.store = Store(observation_spaces, action_spaces, self.capacity + 1, extras=extras)
        self.store.begin({ONLY_AGENT: ()})
        self._sampler = AgentSampler(self.store, seed=draw_seed(seed))
        self._device = Device(device or "cpu")

    @classmethod
    def from_store(
        cls, store: Store, agent: Agent | None, delayed_steps: int, device: Any = "cpu", *, seed: int | None = None
    ) -> Self:
        """Build the augmented states from one agent's plain recording. Discrete values are one-hot.

        Examples:
            >>> from marl_replay.buffers import DelayedBuffer
            >>> augmented, *_ = DelayedBuffer.from_store(store, "a", delayed_steps=2).sample(32)
            >>> augmented.shape  # One of 9 observations, and twice one of 3 actions.
            torch.Size([32, 15])
        """
        buffer: Self = cls._reading(store)
        buffer._sampler = AgentSampler(store, agent, delay=delayed_steps, seed=draw_seed(seed))
        buffer.capacity = store.capacity
        buffer._device = Device(device)
        return buffer

    @property
    def device(self) -> Any:
        """The torch device of its batches."""
        return self._device.device

    @property
    def size(self) -> int:
        """The steps that can be drawn."""
        return len(self._sampler)

    @property
    def position(self) -> int:
        """The steps ever added, modulo `capacity`."""
        return self.store.total_steps % self.capacity

    def push(
        self,
        augmented_state: Any,
        state: Any,
        action: Any,
        reward: Any,
        next_augmented_state: Any,
        next_state: Any,
        done: Any,
    ) -> None:
        """Add one step, as float32. An augmented state has `state_dim + delayed_steps * action_dim` numbers.

        Raises:
            ValueError: a shape is wrong, or the action or the reward is not finite. Nothing was stored.
        """
        self._check_own()
        before, state, action, reward, after, next_state, done = self._check(
            (augmented_state, state, action, reward, next_augmented_state, next_state, done)
        )
        extras = {
            "augmented_state": before,
            "state": state,
            "next_augmented_state": after,
            "next_state": next_state,
            "done": done,
        }
        self.store.add_batch({ONLY_AGENT: action}, _NOTHING_SEEN, reward, _NEVER, _NEVER, extras={ONLY_AGENT: extras})

    def sample(self, batch_size: int) -> tuple[Any, ...]:
        """`(augmented_states, actions, rewards, next_augmented_states, dones, states, next_states)`.

        Each is a float32 tensor `[B, ...]` on `device`. `rewards` and `dones` are `[B, 1]`.
        """
        batch = self._sampler.sample(batch_size)
        if self._own:
            names = ("augmented_state", "next_augmented_state", "done", "state", "next_state")
            before, after, done, state, next_state = (batch.extras[name] for name in names)
            action = batch.action
        else:
            before = batch.augmented_obs
            after = batch.next_augmented_obs
            done = batch.terminated
            state, next_state, action = map(batch.vector, ("obs", "next_obs", "action"))
        return tensors(self._device, before, action, batch.reward[:, None], after, done[:, None], state, next_state)
