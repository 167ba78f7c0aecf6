"""The frame buffer of multi-agent DQN, with a history of frames."""

from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from marl_replay.buffers.common import Adapter, Checker, check_finite, draw_seed, shape_of
from marl_replay.common import whole_number
from marl_replay.sampling import JointSampler
from marl_replay.schema import array_space, map_tree, to_numpy
from marl_replay.store import Store, add_chained, field_view, header_view


class MultiAgentBuffer(Adapter):
    """`agents` agents that step together. Frames are cast to `dtype` as NumPy's assignment casts them.

    An episode ends when all flags of a step are true, or at `end_episode()`. Until then a flag is plain data.
    """

    def __init__(
        self,
        max_size: float,
        state_shape: Any,
        history_len: int,
        agents: int,
        *,
        dtype: Any = np.uint8,
        seed: int | None = None,
    ) -> None:
        names = range(whole_number("agents", agents, 1))
        shape = shape_of("state_shape", state_shape)
        frames = dict.fromkeys(names, array_space(shape, dtype))
        actions = dict.fromkeys(names, array_space((), np.int32))
        extras = {"is_over": array_space((), bool)}
        self.store = Store(frames, actions, max_size, extras=extras)
        self._read(history_len, seed)
        self._frame = Checker("obs", (len(names), *shape), dtype)
        kinds = {"actions": np.int32, "rewards": np.float32, "terminals": bool}
        self._parts = [Checker(name, (len(names),), kind) for name, kind in kinds.items()]
        self._effect: list[np.ndarray] | None = None
        self._open = False

    def _read(self, history_len: int, seed: int | None) -> None:
        store = self.store
        self._sampler = JointSampler(store, history=history_len, seed=draw_seed(seed))
        self.max_size = store.capacity
        self.history_len = int(history_len)
        self.agents = len(store.agents)
        self.state_shape = store.observation_spaces[store.agents[0]].shape

    @classmethod
    def from_store(cls, store: Store, history_len: int, *, seed: int | None = None) -> Self:
        """Read all agents of a recording. An absent agent has zero frames, and `terminals` true."""
        if len(store.groups) > 1:
            raise ValueError("MultiAgentBuffer stacks its agents, so they need equal shapes. Use mr.JointSampler.")
        buffer: Self = cls._reading(store)
        buffer._read(history_len, seed)
        return buffer

    def append_obs(self, obs: Any) -> int:
        """Add the frames `[A, *state_shape]`, and return their row."""
        self._check_own()
        with np.errstate(invalid="ignore"):
            frame = self._frame(to_numpy(obs).astype(self.store.observation_spaces[0].dtype, copy=False))
        if self._open and self._effect is not None:
            actions, rewards, terminals = self._effect
            add_chained(self.store, actions, frame, rewards, bool(terminals.all()), {"is_over": terminals[None]})
        else:
            self.store.begin_batch(frame[None])
        self._effect = None
        self._open = True
        return self._newest()

    def _newest(self) -> int:
        return (self._cursor("head") - 1) % self.max_size

    def append_effect(self, effect: Any) -> None:
        """Complete the newest frame's step with `(index, obs, actions, rewards, terminals)`."""
        self._check_own()
        index, _, *parts = effect
        if not len(self) or index != self._newest():
            raise ValueError(f"effect is for row {index}, but not for the newest frame. Nothing was stored.")
        actions, rewards, terminals = (check(part) for check, part in zip(self._parts, parts, strict=True))
        check_finite(rewards=rewards)
        self._effect = [actions, rewards, terminals]
        self._open = self._open or bool(terminals.all())
        # The row is no step until the next frame comes, but the arrays show its effect at once.
        rings = self.store.rings
        with rings.writer().in_use:
            header_view(rings, "reward", 0, writable=True)[:, index] = rewards
            field_view(rings, "action", 0, writable=True)[:, index] = actions
            field_view(rings, "extras", 0, writable=True)["is_over"][:, index] = terminals

    def end_episode(self) -> None:
        """End at a time limit: the newest frame is the final observation. Between episodes it does nothing."""
        self._check_own()
        self._open = self._effect is not None and bool(self._effect[2].all())

    @property
    def _hist(self) -> SimpleNamespace:
        """Existing callers end an episode with `_hist.clear()`."""
        return SimpleNamespace(clear=self.end_episode if self._own else lambda: None)

    def recent_state(self) -> np.ndarray:
        """`[A, history_len, *state_shape]`, ending in the newest frame, with zeros before the episode began.

        Once an episode has ended, it is all zeros.
        """
        frames = self._sampler.latest().obs
        has_ended = self._own and (not self._open or (self._effect is not None and self._effect[2].all()))
        return np.zeros_like(frames) if has_ended else frames

    def sample(self, batch_size: int) -> tuple[np.ndarray, ...]:
        """`(states, actions, rewards, next_states, terminals)`, each `[B, A, ...]`."""
        batch = self._sampler.sample(batch_size)
        actions = batch.action
        after = batch.next_obs
        if self._own:
            terminals = batch.extras["is_over"]
        else:
            terminals = batch.terminated | ~batch.alive
            map_tree(lambda frames: frames.__setitem__(~batch.alive, 0), after)
            actions = map_tree(lambda a: a.astype(np.int32) if a.dtype.kind in "iu" else a, actions)
        parts = (batch.obs, actions, batch.reward, after, terminals)
        return map_tree(lambda array: np.ascontiguousarray(array.swapaxes(0, 1)), parts)

    def __len__(self) -> int:
        return int(self.store.rings.rows_held[:, 0].sum())

    def __str__(self) -> str:
        return (
            f"MultiAgentBuffer({len(self):,} of {self.max_size:,} frames, {self.agents} agents, "
            f"shape {self.state_shape}, history {self.history_len})"
        )

    __repr__ = __str__

    @property
    def state(self) -> np.ndarray:
        return self.store.obs

    @property
    def action(self) -> np.ndarray:
        return self.store.action

    @property
    def reward(self) -> np.ndarray:
        return self.store.reward

    @property
    def isOver(self) -> np.ndarray:
        return field_view(self.store.rings, "extras", 0)["is_over"] if self._own else self.store.terminated
