"""The rollout storage of learners that train on windows of several processes."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from marl_replay.batch import Device, flatten, is_tensor, lacks_float64, like, take, where
from marl_replay.buffers.common import Adapter, Checker, draw_seed, tensors
from marl_replay.common import cached_property, whole_number
from marl_replay.errors import NotEnoughData
from marl_replay.rings import ROW
from marl_replay.sampling import AgentSampler, JointSampler, Sampler, TimeFirst, parts_of
from marl_replay.schema import OBSERVED, Agent, Tree, array_space, to_numpy
from marl_replay.store import Group, Store, field_view, header_view

_NEVER = np.zeros(1, bool)


class NStepBuffer(Adapter):
    """`num_processes` environments that step together and reset themselves. Torch in, torch out, float32.

    They are agents of one lane with one endless life; the masks that mark episode ends are an extra.

    Args:
        buffer_size: the rows for each process.
        replay_initial: the steps to insert before `get_batch` gives anything.
        num_processes: `P`.
        seed: without it, one is drawn from NumPy's global generator.

    Attributes:
        store (Store): what holds the steps.

    Examples:
        >>> from marl_replay.buffers import NStepBuffer
        >>> memory = NStepBuffer(100, replay_initial=0, num_processes=1, obs_size=1, act_size=1)
        >>> memory.insert([[11]], [[0]], reward=[1], mask=[1])
        >>> memory.insert([[12]], [[0]], reward=[2], mask=[1])
        >>> batch = memory.get_batch(1, num_steps=2)
        >>> batch["obs_batch"].tolist(), batch["reward_batch"].tolist()
        ([[[0.0]], [[11.0]], [[12.0]]], [[1.0], [2.0]])
    """

    _gives_tensors = True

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
        self._oldest_mask: Any = np.ones(len(names), np.float32)
        """It belongs to the oldest row, but to a step that has been overwritten."""
        shapes.update(reward=(), mask=())
        self._check = Checker({name: ((len(names), *shape), np.float32) for name, shape in shapes.items()})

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

        Examples:
            >>> from marl_replay.buffers import NStepBuffer
            >>> NStepBuffer.from_store(store, "a").get_batch(1, num_steps=3)["reward_batch"].tolist()
            [[1.0], [2.0], [3.0]]
        """
        buffer: Self = cls._reading(store)
        buffer._read(AgentSampler(store, agent), replay_initial, seed)
        return buffer

    def to(self, device: Any) -> Self:
        """Choose where batches arrive, and move the buffer's own rows there. If they move, `store` is a new one."""
        target = Device(device)
        if self._own:
            self._move_rows(None if target.on_host or lacks_float64(target.device) else target.name)
        self._device = target
        return self

    def _move_rows(self, device: str | None) -> None:
        if device == self.store.rings.schema.device:
            return
        self.store = self.store.to(device)
        self._sampler = JointSampler(self.store)
        vars(self).pop("_stored_masks", None)
        self._oldest_mask = like(to_numpy(self._oldest_mask), self._stored_masks)

    def insert(self, observation: Any, action: Any, reward: Any, mask: Any) -> None:
        """Add a step: the observation after the action, and `mask` 0 where the step ended an episode."""
        self._check_own()
        values = (observation, action, _column(reward), _column(mask))
        row = self._cursor("head") % self.buffer_size
        if self.store.rings.schema.device is None:
            observation, action, reward, mask = self._check(values)
            overwritten = self._stored_masks[:, row].copy()
        else:
            observation, action, reward, mask = self._check.keeping_tensors(values, self.store.rings.schema.device)
            overwritten = self._stored_masks[:, row].clone()
        self.store.add_batch(action, observation, reward, _NEVER, _NEVER, extras={"mask": mask})
        self._oldest_mask = overwritten

    def get_batch(self, batch_size: int, num_steps: int) -> dict[str, Any]:
        """Whole windows of `num_steps` steps, time first. Draw `b` fills the columns `b * P` to `(b + 1) * P`.

        Returns:
            "obs_batch" `[num_steps + 1, B * P, obs_size]`, "action_batch" `[num_steps, B * P, act_size]`, and
            "reward_batch" and "mask_batch" `[num_steps, B * P]`.

        Raises:
            NotEnoughData: there is no whole window, or fewer than `replay_initial` steps were added.
        """
        size = whole_number("batch_size", batch_size, 1)
        steps = whole_number("num_steps", num_steps, 1)
        own = parts_of(self._sampler)
        if (size, steps) not in self._runs:
            own.fetcher.check_size(size, steps)
        names = ("obs_batch", "action_batch", "reward_batch", "mask_batch")
        is_one_life = self._own and self._cursor("episodes") == 1 and own.drawable.reader.schema.device is None
        by_time = own.drawable.reader.attempt(self._of_one_life if is_one_life else self._of_any_lives, size, steps)
        return dict(zip(names, tensors(self._device, *by_time), strict=True))

    @cached_property
    def _runs(self) -> dict[tuple[int, int], TimeFirst]:
        """For the last batch size and number of steps."""
        return {}

    def _of_one_life(self, size: int, steps: int) -> Sequence[np.ndarray]:
        reader = parts_of(self._sampler).drawable.reader
        cursor = reader.cursors[0, 0]
        oldest = max(int(cursor["tail"]), int(cursor["floor"]))
        choices = int(cursor["head"]) - steps - oldest
        if cursor["steps_ever"] < self.replay_initial or choices < 1:
            raise NotEnoughData("Not enough data!")
        starts = np.zeros(size, ROW)
        starts["count"] = counts = self._random.integers(oldest, oldest + choices, size)
        if (size, steps) not in self._runs:
            obs, action, mask = reader.schema.columns[0]
            wanted = [(obs, steps + 1), (action, steps), (None, steps), (mask, steps)]
            self._runs.clear()
            self._runs[size, steps] = TimeFirst(self.num_processes, size, wanted)
        by_time = self._runs[size, steps].read(reader, counts)
        reader.check(starts, ahead=steps)
        return by_time

    def _of_any_lives(self, size: int, steps: int) -> list[np.ndarray]:
        fetcher = parts_of(self._sampler).fetcher
        batch = fetcher.sequences(self._draw_starts(size, steps), None, 0, steps, is_draw=False)
        if self._own:
            parts = [batch.trajectory.obs, batch.action, batch.reward, batch.extras["mask"]]
        else:
            alone = [batch.trajectory.vector(), batch.vector("action"), batch.reward, batch.valid & ~batch.terminated]
            parts = [part[None] for part in alone]
        return [part.swapaxes(0, 2).reshape(part.shape[2], size * len(part), *part.shape[3:]) for part in parts]

    def _draw_starts(self, size: int, steps: int) -> np.ndarray:
        """Picks of steps that are followed by `steps - 1` more, or by a termination. All are equally likely."""
        drawable = parts_of(self._sampler).drawable
        drawable.catch_up()
        firsts, lengths = drawable.spans()
        lasts = firsts[list(ROW.names or ())].astype(ROW)
        lasts["count"] += lengths - 1
        terminated = drawable.reader.headers(lasts)["terminated"]
        choices = np.where(terminated, lengths, np.maximum(lengths - (steps - 1), 0))
        if self.store.total_steps < self.replay_initial or not choices.any():
            raise NotEnoughData("Not enough data!")
        ranks = self._random.integers(choices.sum(), size=size)
        spans = np.searchsorted(choices.cumsum(), ranks, side="right")
        starts = firsts[spans]
        starts["count"] += ranks - (choices.cumsum() - choices)[spans]
        return starts[None]

    @property
    def step(self) -> int:
        """The row that the next action goes to."""
        return max(self._cursor("head", self._sampler.agents[0]) - 1, 0) % self.store.rings.schema.ring_size

    @property
    def is_full(self) -> bool:
        """Whether a row has been overwritten."""
        return self._cursor("tail", self._sampler.agents[0]) > 0

    def _tensor(self, array: Any) -> Any:
        """`[P, buffer_size, ...]` as a tensor `[buffer_size, P, ...]`. It is a copy only if the store is elsewhere."""
        if not is_tensor(array):
            array.flags.writeable = True
        return Device(self.store.rings.schema.device or "cpu").move(array.swapaxes(0, 1))

    def _recorded(self, view: Callable[[Group], Tree]) -> Tree:
        return self._rows_of(self._sampler.agents[0], view)

    def _vectors(self, space: spaces.Space, view: Callable[[Group], Tree], is_real: np.ndarray) -> Any:
        """Torch has no read-only tensors, so a recording is shown as a copy. It is flattened as its batches are."""
        return self._tensor(flatten(space, self._recorded(view), is_real.shape, is_real)[None])

    @property
    def obs(self) -> Any:
        """`[buffer_size, P, obs_size]`. Give the first observation with `obs[0].copy_(...)`."""
        if self._own:
            return self._tensor(self.store.obs)
        agent = self._sampler.agents[0]
        number = self.store.rings.schema.number_of(agent)
        status = self._recorded(lambda _: header_view(self.store.rings, "status", number))
        return self._vectors(self.store.observation_spaces[agent], lambda group: group.obs, status & OBSERVED != 0)

    @property
    def actions(self) -> Any:
        """`[buffer_size, P, act_size]`. Do not write to it."""
        if self._own:
            return self._tensor(self.store.action)
        space = self.store.action_spaces[self._sampler.agents[0]]
        return self._vectors(space, lambda group: group.action, self._recorded(lambda group: group.is_step))

    @property
    def rewards(self) -> Any:
        """`[buffer_size, P]`. Do not write to it."""
        return self._tensor(self.store.reward if self._own else self._recorded(lambda group: group.reward)[None].copy())

    @property
    def masks(self) -> Any:
        """A copy, `[buffer_size, P]`. The mask of step `t` is in row `t + 1`, and rows without one are 1."""
        if not self._own:
            by_lane = self._recorded(lambda group: group.terminated).reshape(self.store.lanes, -1)
            return self._tensor(np.roll(~by_lane, 1, axis=1).reshape(1, -1).astype(np.float32))
        of_steps = where(self.store.is_step, self._stored_masks, np.ones((), np.float32))
        masks = take(of_steps, np.roll(np.arange(self.buffer_size), 1), 1)
        if self.is_full:
            masks[:, (self.step + 1) % self.buffer_size] = self._oldest_mask
        return self._tensor(masks)

    @cached_property
    def _stored_masks(self) -> Any:
        return field_view(self.store.rings, "extras", 0)["mask"]


def _column(values: Any) -> Any:
    """One number per process may also come as `[P, 1]`."""
    return values[:, 0] if getattr(values, "shape", ())[1:] == (1,) else values
