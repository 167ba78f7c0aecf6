"""The rollout storage of learners that train on windows of several processes."""

from typing import Any, Self

import numpy as np

from marl_replay.batch import Device
from marl_replay.buffers.common import Adapter, Checker, draw_seed, tensors
from marl_replay.common import whole_number
from marl_replay.errors import NotEnoughData
from marl_replay.rings import ROW
from marl_replay.sampling import AgentSampler, JointSampler, Sampler, parts_of
from marl_replay.schema import Agent, array_space
from marl_replay.store import Store, field_view


class NStepBuffer(Adapter):
    """`num_processes` environments that step together and reset themselves. Torch in, torch out, float32.

    They are agents of one lane with one endless life; the masks that mark episode ends are an extra.
    """

    def __init__(
        self,
        buffer_size: float,
        replay_initial: float,
        num_processes: int,
        obs_size: int,
        act_size: int,
        *,
        seed: int | None = None,
    ) -> None:
        names = range(whole_number("num_processes", num_processes, 1))
        shapes: dict[str, tuple[int, ...]] = {
            "observation": (whole_number("obs_size", obs_size, 0),),
            "action": (whole_number("act_size", act_size, 0),),
        }
        observations, actions = (dict.fromkeys(names, array_space(shape, np.float32)) for shape in shapes.values())
        self.store = Store(observations, actions, buffer_size, extras={"mask": array_space((), np.float32)})
        # The first observation is zeros until the caller copies one into obs[0].
        self.store.begin_batch(np.zeros((1, len(names), *shapes["observation"]), np.float32))
        self._read(JointSampler(self.store), replay_initial, seed)
        shapes.update(reward=(), mask=())
        self._checks = [Checker(name, (len(names), *shape), np.float32) for name, shape in shapes.items()]

    def _read(self, sampler: Sampler, replay_initial: float, seed: int | None) -> None:
        self._sampler = sampler
        self._random = np.random.default_rng(draw_seed(seed))
        self._device = Device("cpu")
        self.buffer_size = self.store.capacity
        self.num_processes = len(sampler.agents)
        self.replay_initial = whole_number("replay_initial", replay_initial, 0)

    @classmethod
    def from_store(
        cls, store: Store, agent: Agent | None = None, *, replay_initial: float = 0, seed: int | None = None
    ) -> Self:
        """Read one agent of a recording as one process. Discrete values are one-hot.

        A window may run into a termination, after which all is zeros, but never past a truncation.
        """
        buffer: Self = cls._reading(store)
        buffer._read(AgentSampler(store, agent), replay_initial, seed)
        return buffer

    def to(self, device: Any) -> Self:
        """Choose where batches arrive."""
        self._device = Device(device)
        return self

    def insert(self, observation: Any, action: Any, reward: Any, mask: Any) -> None:
        """Add a step: the observation after the action, and `mask` 0 where the step ended an episode."""
        self._check_own()
        given = (observation, action, _column(reward), _column(mask))
        observation, action, reward, mask = (
            check(value)[None] for check, value in zip(self._checks, given, strict=True)
        )
        never = np.zeros(reward.shape, bool)
        self.store.add_batch(action, observation, reward, never, never, extras={"mask": mask})

    def get_batch(self, batch_size: int, num_steps: int) -> dict[str, Any]:
        """Whole windows of `num_steps` steps, time first. Draw `b` fills the columns `b * P` to `(b + 1) * P`."""
        size = whole_number("batch_size", batch_size, 1)
        steps = whole_number("num_steps", num_steps, 1)
        with self.store.rings.lock:
            batch = self._sampler.get_sequences(self._draw_starts(size, steps), steps)
        if self._own:
            parts = [batch.trajectory.obs, batch.action, batch.reward, batch.extras["mask"]]
        else:
            alone = [batch.trajectory.vector(), batch.vector("action"), batch.reward, batch.valid & ~batch.terminated]
            parts = [part[None] for part in alone]
        by_time = [part.swapaxes(0, 2).reshape(part.shape[2], size * len(part), *part.shape[3:]) for part in parts]
        names = ("obs_batch", "action_batch", "reward_batch", "mask_batch")
        return dict(zip(names, tensors(self._device, *by_time), strict=True))

    def _draw_starts(self, size: int, steps: int) -> np.ndarray:
        """Indices of steps that are followed by `steps - 1` more, or by a termination. All are equally likely."""
        drawable = parts_of(self._sampler).drawable
        drawable.refresh()
        firsts, lengths = drawable.spans()
        lasts = firsts[list(ROW.names or ())].astype(ROW)
        lasts["count"] += lengths - 1
        terminated = self.store.rings.headers(lasts)["terminated"]
        choices = np.where(terminated, lengths, np.maximum(lengths - (steps - 1), 0))
        if self.store.total_steps < self.replay_initial or not choices.any():
            raise NotEnoughData("Not enough data!")
        ranks = self._random.integers(choices.sum(), size=size)
        spans = np.searchsorted(choices.cumsum(), ranks, side="right")
        starts = firsts[spans]
        starts["count"] += ranks - (choices.cumsum() - choices)[spans]
        return drawable.index_of(starts)

    @property
    def step(self) -> int:
        """The row that the next action goes to."""
        return max(self._cursor("head", self._sampler.agents[0]) - 1, 0) % self.store.rings.schema.ring_size

    @property
    def is_full(self) -> bool:
        return self._cursor("tail", self._sampler.agents[0]) > 0

    def _tensor(self, view: np.ndarray) -> Any:
        if self._own:
            view.flags.writeable = True
        else:  # Torch has no read-only tensors, so a recording is shown as a copy.
            agents = self.store.group(self._sampler.agents[0]).agents
            view = view[[agents.index(self._sampler.agents[0])]].astype(np.float32)
        return Device("cpu").from_numpy(view.swapaxes(0, 1))

    @property
    def obs(self) -> Any:
        """`[buffer_size, P, obs_size]`. Give the first observation with `obs[0].copy_(...)`."""
        return self._tensor(self.store.group(self._sampler.agents[0]).obs)

    @property
    def actions(self) -> Any:
        return self._tensor(self.store.group(self._sampler.agents[0]).action)

    @property
    def rewards(self) -> Any:
        return self._tensor(self.store.group(self._sampler.agents[0]).reward)

    @property
    def masks(self) -> Any:
        group = self.store.group(self._sampler.agents[0])
        return self._tensor(
            field_view(self.store.rings, "extras", 0)["mask"] if self._own else group.is_step & ~group.terminated
        )


def _column(values: Any) -> Any:
    """One number per process may also come as `[P, 1]`."""
    return values[:, 0] if getattr(values, "shape", ())[1:] == (1,) else values
