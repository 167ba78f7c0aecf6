"""The three samplers. They differ only in what one draw is."""

from collections.abc import Iterable
from typing import Any, Unpack

import numpy as np

from marl_replay.batch import Batch
from marl_replay.common import names_in_words
from marl_replay.sampling.options import Options
from marl_replay.sampling.sampler import Sampler, transformed
from marl_replay.schema import Agent
from marl_replay.store import Store


def _as_list(agents: Iterable[Agent] | None) -> list[Any] | None:
    if isinstance(agents, str | bytes) or not isinstance(agents, Iterable | None):
        raise ValueError(f"agents must be a list of names, but is {agents!r}.")
    names = None if agents is None else list(agents)
    if names == []:
        raise ValueError("agents must name at least one agent.")
    return names


class _OnePoolSampler(Sampler):
    """A sampler whose steps form one sequence."""

    def all(self) -> Batch:
        """Every drawable step once: by agent, then lane, oldest first. Never relabelled or weighted.

        Raises:
            NotEnoughData: no step can be drawn yet.

        Examples:
            >>> mr.AgentSampler(store, ["a", "b"]).all().obs.tolist()
            [0, 1, 2, 0, 1, 2]
        """

        def fetch() -> Batch:
            self._on_stride.require_steps()
            self._checked_size(self._on_stride.least)
            picks = self._on_stride.every_step()
            if self._reader.margin:  # A writer would overwrite the oldest before this call had them.
                at_risk = self._reader.at_risk(picks, self._fetcher.lookback)
                picks = np.delete(picks, at_risk, axis=1) if len(at_risk) < picks.size else picks
            return self._fetcher.steps(picks, None, is_draw=False)

        return self._attempt(fetch)

    def indices(self) -> np.ndarray:
        """`all().index`, without gathering the steps: int64 NumPy on any device, and empty if there are none.

        Examples:
            >>> sampler = mr.AgentSampler(store, "a")
            >>> sampler.get(sampler.indices()[-2:]).reward.tolist()
            [2.0, 3.0]
        """
        with self._reader.lock:
            self._on_stride.refresh()
            return self._on_stride.index_of(self._on_stride.every_step()[0])

    def rollout(self) -> Batch:
        """The steps added since the last call; at first, from the oldest that was drawable when this was built.

        `B` is the lanes, and for a list of agents by agent, then lane. Each has its steps in order, across episode
        ends, and is padded at its end. A position is what `get` gives for it. `valid` marks the real steps, and
        `first` each life's first. `index` and `lane` have the time axis too, with -1 in padding.
        See docs/on-policy.md#rollouts.

        Raises:
            NotEnoughData: there is no new step.
            ValueError: unread steps were overwritten. The next call goes on from what is held.

        Examples:
            >>> mr.JointSampler(store).rollout().reward.tolist()
            [[[1.0, 2.0, 3.0]], [[1.0, 2.0, 3.0]]]
        """

        def fetch() -> tuple[Batch, np.ndarray]:
            cells, after = self._unread.cells()
            return self._fetcher.rollout(cells), after

        with self._reader.lock:
            batch, after = self._reader.attempt(fetch)
            before = self._unread.place
            self._unread.place = after
        try:
            return transformed(batch, self._options["transform"])
        except BaseException:  # Nobody has got these steps, so they are still unread.
            with self._reader.lock:
                if self._unread.place is after:
                    self._unread.place = before
            raise


class AgentSampler(_OnePoolSampler):
    """Draws steps of one agent: leading axes `[B]`. It has all the methods of `Sampler`.

    Args:
        agent: its name. None is enough if the store has one agent. Given a `list` of one group's agents, it draws a
            step of any of them, for shared parameters, and `batch.agent_index` says whose.
        **options: those of `Sampler`.

    Examples:
        >>> mr.AgentSampler(store, "a").sample(32).obs.shape
        (32,)
        >>> mr.AgentSampler(store, ["a", "b"]).all().agent_index.tolist()
        [0, 0, 0, 1, 1, 1]
    """

    _agent_axis = False

    def __init__(self, store: Store, agent: Agent | list[Any] | None = None, **options: Unpack[Options]) -> None:
        agents = _as_list(agent) if isinstance(agent, list) else None if agent is None else [agent]
        if isinstance(store, Store):
            schema = store.rings.schema
            if agents is None and len(schema.agents) > 1:
                raise ValueError(f"Name an agent, or a list of them: the store has {names_in_words(schema.agents)}.")
            if agents and len({schema.records[schema.number_of(name)].name for name in agents}) > 1:
                raise ValueError(f"{names_in_words(agents)} cannot be pooled: they are not of one group of spaces.")
        super().__init__(store, agents, agents if isinstance(agent, list) else agent, options)


class IndependentSampler(Sampler):
    """Draws for each agent steps of its own: leading axes `[A, B]`.

    It has all the methods of `Sampler`, but no `all`, `indices` or `rollout`.

    Args:
        agents: a list of names; by default all.
        **options: those of `Sampler`.

    Examples:
        >>> batch = mr.IndependentSampler(store).sample(32)
        >>> batch.obs.shape, batch.index.shape, batch["b"].obs.shape
        ((2, 32), (2, 32), (32,))
    """

    def __init__(self, store: Store, agents: Iterable[Agent] | None = None, **options: Unpack[Options]) -> None:
        names = _as_list(agents)
        super().__init__(store, names, names, options)


class JointSampler(_OnePoolSampler):
    """Draws environment steps in which one of `agents` acted, for all of them: leading axes `[A, B]`.

    `alive` says who acted. A window also stops where one of them leaves or joins. It has all the methods of `Sampler`.

    Args:
        agents: a list of names; by default all.
        **options: those of `Sampler`.

    Raises:
        ValueError: the store is turn-based.

    Examples:
        >>> batch = mr.JointSampler(store).sample(32)
        >>> batch.obs.shape, batch.index.shape, batch.team_discount.shape
        ((2, 32), (32,), (32,))
    """

    _joint = True

    def __init__(self, store: Store, agents: Iterable[Agent] | None = None, **options: Unpack[Options]) -> None:
        if isinstance(store, Store) and store.turn_based:
            raise ValueError(
                "A JointSampler needs agents that act at the same moments, but this store is turn-based. "
                "Use an AgentSampler, with a list of agents for self-play, or an IndependentSampler."
            )
        names = _as_list(agents)
        super().__init__(store, names, names, options)
