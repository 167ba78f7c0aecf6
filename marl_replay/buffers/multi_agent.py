"""The frame buffer of multi-agent DQN, with a history of frames."""

import dataclasses
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from marl_replay.batch import Batch, values_of
from marl_replay.buffers.common import Adapter, Checker, draw_seed, shape_of
from marl_replay.common import cached_property, whole_number
from marl_replay.sampling import Fetcher, JointSampler, parts_of
from marl_replay.schema import SpaceSpec, array_space, convert, map_tree, to_numpy
from marl_replay.store import Store, add_chained, field_view, header_view

_FLAGS = (np.zeros(1, bool), np.ones(1, bool))


class MultiAgentBuffer(Adapter):
    """Frames of agents that step together, read with a history.

    An episode ends when all flags of a step are true, or at `end_episode()`. Until then a flag is plain data.

    Args:
        max_size: the frames to keep for each agent.
        state_shape: of one frame.
        history_len: the frames of one state.
        agents: how many they are.
        dtype: frames are cast to it, as NumPy's assignment casts them.
        seed: without it, one is drawn from NumPy's global generator.

    Attributes:
        store (Store): what holds the steps.

    Examples:
        >>> from marl_replay.buffers import MultiAgentBuffer
        >>> memory = MultiAgentBuffer(100, state_shape=(), history_len=2, agents=2)
        >>> row = memory.append_obs([1, 2])
        >>> memory.append_effect((row, None, [0, 1], [0.5, 0.5], [False, False]))
        >>> row = memory.append_obs([3, 4])
        >>> states, actions, rewards, next_states, terminals = memory.sample(1)
        >>> states.tolist(), next_states.tolist()  # [B, agents, history]
        ([[[0, 1], [0, 2]]], [[[1, 3], [2, 4]]])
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
        self._frame = SpaceSpec(array_space((len(names), *shape), dtype))
        kinds = {"actions": np.int32, "rewards": np.float32, "terminals": bool}
        self._check = Checker({name: ((len(names),), kind) for name, kind in kinds.items()}, finite=("rewards",))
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
        """Read all agents of a recording. An absent agent has zero frames, and `terminals` true.

        Examples:
            >>> from marl_replay.buffers import MultiAgentBuffer
            >>> MultiAgentBuffer.from_store(store, history_len=3).recent_state().tolist()
            [[1, 2, 3], [1, 2, 3]]
        """
        if len(store.groups) > 1:
            raise ValueError("MultiAgentBuffer stacks its agents, so they need equal shapes. Use mr.JointSampler.")
        buffer: Self = cls._reading(store)
        buffer._read(history_len, seed)
        return buffer

    def append_obs(self, obs: Any) -> int:
        """Add the frames `[A, *state_shape]`, and return their row."""
        self._check_own()
        frame = to_numpy(obs)
        dtype = self._frame.leaves[0].dtype
        if frame.dtype != dtype:
            with np.errstate(invalid="ignore"):
                frame = frame.astype(dtype)
        frames = convert(self._frame, frame, "obs", ())[0][None]
        if self._open and self._effect is not None:
            actions, rewards, terminals = self._effect
            add_chained(self.store, actions, frames, rewards, _FLAGS[self._effect_ends()], {"is_over": terminals})
        else:
            self.store.begin_batch(frames)
        self._effect = None
        self._open = True
        return self._newest()

    def _newest(self) -> int:
        return (self._cursor("head") - 1) % self.max_size

    def _effect_ends(self) -> bool:
        return self._effect is not None and 0 not in self._effect[2].tobytes()

    def append_effect(self, effect: Any) -> None:
        """Complete the newest frame's step with `(index, obs, actions, rewards, terminals)`.

        `index` is what `append_obs` returned, `obs` is not read, and the others are `[A]`. The step can be drawn once
        the next frame has come.
        """
        self._check_own()
        index, _, *parts = effect
        head = self._cursor("head")
        if not head or index != (head - 1) % self.max_size:
            raise ValueError(f"effect is for row {index}, but not for the newest frame. Nothing was stored.")
        self._effect = actions, rewards, terminals = self._check(parts, self._effect)
        self._open = self._open or self._effect_ends()
        # The row is no step until the next frame comes, but the arrays show its effect at once.
        stored_actions, stored_rewards, stored_terminals = self._views
        with self.store.rings.writer().in_use:
            stored_actions[index] = actions
            stored_rewards[index] = rewards
            stored_terminals[index] = terminals

    @cached_property
    def _views(self) -> list[np.ndarray]:
        """Actions, rewards and terminals as `[max_size, A]`, to be written."""
        rings = self.store.rings
        return [
            field_view(rings, "action", 0, writable=True).T,
            header_view(rings, "reward", 0, writable=True).T,
            field_view(rings, "extras", 0, writable=True)["is_over"].T,
        ]

    def end_episode(self) -> None:
        """End at a time limit: the newest frame is the final observation. Between episodes it does nothing."""
        self._check_own()
        self._open = self._effect_ends()

    @property
    def _hist(self) -> SimpleNamespace:
        """Existing callers end an episode with `_hist.clear()`."""
        return SimpleNamespace(clear=self.end_episode if self._own else lambda: None)

    def recent_state(self) -> np.ndarray:
        """`[A, history_len, *state_shape]`, ending in the newest frame, with zeros before the episode began.

        Once an episode has ended, it is all zeros.
        """
        frames = self._sampler.latest().obs
        has_ended = self._own and (not self._open or self._effect_ends())
        return np.zeros_like(frames) if has_ended else frames

    def sample(self, batch_size: int) -> tuple[np.ndarray, ...]:
        """`(states, actions, rewards, next_states, terminals)`, each `[B, A, ...]`."""
        size = whole_number("batch_size", batch_size, 1)
        team = parts_of(self._sampler)
        team.fetcher.check_size(size)

        def fetch(picks: np.ndarray, _: np.ndarray | None) -> Batch:
            by_agent = picks.repeat(self.agents, 1)
            by_agent["agent"].reshape(size, self.agents)[:] = np.arange(self.agents)
            return self._each.steps(by_agent, None)

        batch = team.selection.draw(size, fetch, team.fetcher.lookback)
        actions = batch.action
        after = batch.next_obs
        if self._own:
            terminals = batch.extras["is_over"]
        else:
            is_absent = values_of(batch)["_age"] < 0
            terminals = batch.terminated | is_absent
            map_tree(lambda frames: frames.__setitem__(is_absent, 0), after)
            actions = map_tree(lambda a: a.astype(np.int32) if a.dtype.kind in "iu" else a, actions)
        parts = (batch.obs, actions, batch.reward, after, terminals)
        return map_tree(lambda array: array.reshape(size, self.agents, *array.shape[1:]), parts)

    @cached_property
    def _each(self) -> Fetcher:
        """It gathers without an agent axis. So the agents of one draw can lie side by side, as `sample` gives them."""
        team = parts_of(self._sampler)
        layout = dataclasses.replace(team.layout, agent_axis=False, joint=False)
        return Fetcher(team.drawable, team.random, layout, team.options, is_listed=False)

    def __len__(self) -> int:
        """The frames held for each agent."""
        return int(self.store.rings.rows_held[:, 0].sum())

    def __str__(self) -> str:
        return (
            f"MultiAgentBuffer({len(self):,} of {self.max_size:,} frames, {self.agents} agents, "
            f"shape {self.state_shape}, history {self.history_len})"
        )

    __repr__ = __str__

    @property
    def state(self) -> np.ndarray:
        """A read-only view `[A, max_size, *state_shape]` of the frames."""
        return self.store.obs

    @property
    def action(self) -> np.ndarray:
        """A read-only view `[A, max_size]` of the actions."""
        return self.store.action

    @property
    def reward(self) -> np.ndarray:
        """A read-only view `[A, max_size]` of the rewards."""
        return self.store.reward

    @property
    def isOver(self) -> np.ndarray:
        """A read-only view `[A, max_size]` of the flags. Of a recording, they are `terminated`."""
        return field_view(self.store.rings, "extras", 0)["is_over"] if self._own else self.store.terminated
