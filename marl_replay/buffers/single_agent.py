"""The ring buffer of DDPG-style learners."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from marl_replay.buffers.common import Adapter, Checker, draw_seed, shape_of
from marl_replay.rings import count_of
from marl_replay.sampling import AgentSampler
from marl_replay.schema import ONLY_AGENT, Agent, Tree, array_space, map_tree
from marl_replay.store import Group, Store, add_chained


class SingleAgentBuffer(Adapter):
    """One agent's ring of steps, as DDPG-style learners use it.

    Args:
        size: the rows of the ring.
        dimO: the size or the shape of an observation.
        dimA: the size or the shape of an action.
        dtype: observations are stored in it.
        seed: without it, one is drawn from NumPy's global generator.

    Attributes:
        store (Store): what holds the steps.

    Examples:
        >>> from marl_replay.buffers import SingleAgentBuffer
        >>> memory = SingleAgentBuffer(100, dimO=1, dimA=1)
        >>> memory.enqueue([10], False, [0.5], 1.0)
        >>> memory.enqueue([11], False, [0.5], 2.0)
        >>> o, a, r, t, o2, info = memory.minibatch(1)
        >>> o.tolist(), r.tolist(), o2.tolist()
        ([[10.0]], [1.0], [[11.0]])
    """

    def __init__(self, size: float, dimO: Any, dimA: Any, dtype: Any = np.float32, *, seed: int | None = None) -> None:
        observation_shape = shape_of("dimO", dimO)
        action_shape = shape_of("dimA", dimA)
        observation_spaces = {ONLY_AGENT: array_space(observation_shape, dtype)}
        self.store = Store(observation_spaces, {ONLY_AGENT: array_space(action_shape, np.float32)}, size)
        self._sampler = AgentSampler(self.store, seed=draw_seed(seed))
        forms = {
            "observation": (observation_shape, dtype),
            "terminal": ((), bool),
            "action": (action_shape, np.float32),
            "reward": ((), np.float32),
        }
        self._check = Checker(forms, finite=("action", "reward"))
        self._last: list[np.ndarray] | None = None
        """The observation, terminal, action and reward of the last `enqueue`."""
        self._infos: dict[int, Any] = {}
        self._enqueued = 0

    @classmethod
    def from_store(cls, store: Store, agent: Agent | None = None, *, seed: int | None = None) -> Self:
        """Read one agent of a recording. `t` is `terminated`, so a time limit bootstraps.

        Examples:
            >>> from marl_replay.buffers import SingleAgentBuffer
            >>> o, a, r, t, o2, info = SingleAgentBuffer.from_store(store, "a").minibatch(4)
            >>> (o2 - o).tolist()
            [1, 1, 1, 1]
        """
        buffer: Self = cls._reading(store)
        buffer._sampler = AgentSampler(store, agent, seed=draw_seed(seed))
        buffer._infos = {}
        buffer._last = None
        return buffer

    @property
    def size(self) -> int:
        """The rows of the ring."""
        return self.store.capacity

    @property
    def n(self) -> int:
        """The rows enqueued, at most `size - 1`."""
        return min(self._enqueued if self._own else len(self._sampler), self.size - 1)

    @property
    def i(self) -> int:
        """The newest row since `reset()`, or -1."""
        written = self._enqueued if self._own else self._cursor("head", self._sampler.agents[0])
        return (written - 1) % (self.size // self.store.lanes) if written else -1

    @property
    def observations(self) -> Tree:
        """`[size, *dimO]`, with the newest in row `i`. It is read-only, and may be a copy."""
        return self._shown(lambda group: group.obs)

    @property
    def actions(self) -> Tree:
        """`[size, *dimA]`, in the rows of `observations`. It is read-only, and may be a copy."""
        return self._shown(lambda group: group.action, part_of_last=2)

    @property
    def rewards(self) -> np.ndarray:
        """`[size]`, in the rows of `observations`. It is read-only, and may be a copy."""
        return self._shown(lambda group: group.reward, part_of_last=3)

    @property
    def terminals(self) -> np.ndarray:
        """`[size]` bool, in the rows of `observations`. It is read-only, and may be a copy."""
        return self._shown(lambda group: group.terminated, part_of_last=1)

    @property
    def info(self) -> np.ndarray:
        """`[size]` objects, in the rows of `observations`, and None where none was given. It is a read-only copy."""
        infos = np.empty(self.size, object)
        for row, info in self._infos.items():
            infos[row] = info
        return self._shown(lambda group: [infos] * len(group.agents))

    def _shown(self, view: Callable[[Group], Tree], part_of_last: int | None = None) -> Tree:
        """The newest row's step is still to be stored, and after `reset()` the store does not start at its row 0."""
        rows = self._rows_of(self._sampler.agents[0], view)
        newest = None if self._last is None or part_of_last is None else self._last[part_of_last]
        shift = (self._enqueued - self._cursor("head")) % self.size if self._own else 0
        if shift or newest is not None:
            rows = np.roll(rows, shift, axis=0)
        if newest is not None:
            rows[self.i] = newest[0]
        map_tree(lambda array: array.setflags(write=False), rows)
        return rows

    def enqueue(self, observation: Any, terminal: Any, action: Any, reward: Any, info: Any = None) -> None:
        """Add the observation acted on, and whether that step ended the episode.

        The step can be drawn once the next one has come. `info` is kept beside the store, and is not saved with it.
        """
        self._check_own()
        last = self._last
        given = self._check((observation, terminal, action, reward), last)
        if last is None:
            self.store.begin_batch({ONLY_AGENT: given[0]})
        else:
            _, ends, move, pay = last
            add_chained(self.store, {ONLY_AGENT: move}, {ONLY_AGENT: given[0]}, pay, ends)
        self._last = given
        self._enqueued += 1
        if info is not None:
            self._infos[(self._cursor("head") - 1) % self.size] = info
        elif self._infos:
            self._infos.pop((self._cursor("head") - 1) % self.size, None)

    def minibatch(self, size: int) -> tuple[Any, ...]:
        """`(o, a, r, t, o2, info)`. `o2` is the observation enqueued next, also after a terminal step."""
        batch = self._sampler.sample(size)
        infos = np.empty(len(batch.index), object)
        if self._infos:
            rows = count_of(batch.index, agents=1, lanes=1) % self.size
            infos[:] = np.fromiter(map(self._infos.get, rows.tolist()), object)
        actions = map_tree(lambda array: array.astype(np.float32, copy=False), batch.action)
        return batch.obs, actions, batch.reward, batch.terminated, batch.next_obs, infos

    def reset(self) -> None:
        """Drop all steps. A buffer that reads a recording refuses this."""
        self._check_own()
        self.store.clear()
        self._last = None
        self._infos = {}
        self._enqueued = 0

    def __repr__(self) -> str:
        return f"SingleAgentBuffer({self.n:,} of {self.size:,} rows)"
