"""What a batch knows about itself, apart from its size and its values."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from marl_replay.batch.fields import FIELDS
from marl_replay.batch.orders import Orders
from marl_replay.common import cached_property, names_in_words
from marl_replay.schema import Agent


class Member(NamedTuple):
    """One agent of a batch."""

    name: Agent
    observation_space: spaces.Space
    action_space: spaces.Space
    delay: int

    def signature(self) -> Hashable:
        """Equal for agents whose observations and actions become vectors in the same way."""
        return _flat_signature(self.observation_space), _flat_signature(self.action_space), self.delay


@dataclasses.dataclass(frozen=True, eq=False)
class BatchLayout:
    """All batches of one sampler share one of these.

    Attributes:
        members: the agents along the agent axis. Without that axis, those whose draws the batch may hold.
        joint: whether a draw is one moment of all members. The team's fields then have no agent axis.
        has_steps: false for `latest()` and for a trajectory, which have observations but no outcomes.
        history, padding, n_step: the sampler's options.
        lane_of: gives the lanes of an `index`.
        store: the identity of the store that all draws are from, or None.
        orders: where `minibatches` gets its orders.
        is_rollout: its time axis runs across episodes, and `index` and `lane` have that axis too.
    """

    members: tuple[Member, ...]
    agent_axis: bool
    joint: bool
    has_steps: bool
    history: int | None
    padding: str
    n_step: int
    state_space: spaces.Space | None
    extras_space: spaces.Space | None
    lane_of: Callable[[Any], Any]
    store: str | None
    orders: Orders
    is_rollout: bool = False

    @cached_property
    def positions(self) -> dict[Agent, int]:
        return {member.name: position for position, member in enumerate(self.members)}

    @property
    def agents(self) -> list[Any]:
        return list(self.positions)

    @property
    def pooled(self) -> bool:
        return not self.agent_axis and len(self.members) > 1

    @cached_property
    def members_are_alike(self) -> bool:
        return len({member.signature() for member in self.members}) == 1

    def is_per_draw(self, name: str) -> bool:
        """Whether a field has no time axis, even if the batch has one."""
        return FIELDS[name].per_draw and not (self.is_rollout and name in ("index", "lane"))

    def has_agent_axis(self, name: str) -> bool:
        """Whether a field has one, as the sampler gives it."""
        return self.agent_axis and not (self.joint and FIELDS[name].of_team)

    def position_of(self, agent: Agent) -> int:
        try:
            return self.positions[agent]
        except (KeyError, TypeError):
            raise KeyError(f"{agent!r} is not in this batch, which has {names_in_words(self.agents)}.") from None

    def of_agent(self, position: int) -> "BatchLayout":
        """The layout of one member's part."""
        if position not in self._parts:
            self._parts[position] = dataclasses.replace(self, members=(self.members[position],), agent_axis=False)
        return self._parts[position]

    @cached_property
    def _parts(self) -> dict[int, "BatchLayout"]:
        return {}

    def with_agent_axis(self, members: Sequence[Member]) -> "BatchLayout":
        return dataclasses.replace(self, members=tuple(members), agent_axis=True)

    @cached_property
    def without_steps(self) -> "BatchLayout":
        return dataclasses.replace(self, has_steps=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchLayout, tuple(getattr(self, field.name) for field in dataclasses.fields(self))


def _flat_signature(space: Any) -> Hashable:
    """Equal for spaces that Gymnasium flattens alike."""
    if isinstance(space, spaces.Dict):
        return tuple((key, _flat_signature(part)) for key, part in space.spaces.items())
    if isinstance(space, spaces.Tuple):
        return tuple(map(_flat_signature, space.spaces))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return space.shape, str(space.dtype), np.ravel(sizes).tobytes(), np.ravel(space.start).tobytes()
    return space.shape, str(space.dtype)
