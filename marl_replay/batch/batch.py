"""The class that users hold."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import marl_replay.batch.derived  # noqa: F401  It adds the derived fields to FIELDS.
from marl_replay.batch import assigning, joining, minibatches, moving, parts, tensordict, vectors
from marl_replay.batch.device import Device
from marl_replay.batch.fields import FIELDS, check_field
from marl_replay.batch.packed import Packed, unpacked
from marl_replay.batch.values import ByAgent, FieldValues, NoPart
from marl_replay.common import names_in_words
from marl_replay.schema import Agent, Tree, map_tree

_NEEDS_A_LOOK = frozenset([type(None), ByAgent, FieldValues, NoPart, Packed])


class _Size:
    """`batch.size`. Unlike a property, it gives way to a user's own attribute of that name."""

    def __get__(self, batch: "Batch | None", owner: type | None = None) -> Any:
        return self if batch is None else next(iter(values_of(batch).shape), None)


class Batch:
    """Steps drawn from a store, as NumPy arrays or torch tensors. Samplers make batches.

    Leading axes are `[B]` or `[A, B]`, then `[time]` for sequences, episodes and rollouts. A field that does not apply
    is None. One whose shape or dtype differs between the agents is read through `batch[agent]`. A batch from a
    sampler shares no memory with the store or another batch, and no field with another.

    Fields can be assigned, and every method then sees the new value. There is no `len`, because NumPy would take
    a batch for a sequence.

    Below, a draw is step `t` of a life, and its window has `m` steps, at most `n_step`. docs/semantics.md#fields
    defines each field exactly.

    Attributes:
        size (int | None): `B`, or None for the `latest()` of one lane.
        obs: the observation at `t`. With `history`, an axis of frames, oldest first.
        action: the action taken on it.
        reward: float32, the discounted sum of the window's rewards.
        next_obs: `obs` as it is at `t + m`.
        terminated: whether the window's last step ended the life by termination.
        truncated: whether it ended the life by truncation.
        discount: float32, 0 after a termination, otherwise `gamma**m`.
        return_to_go: with that option, the discounted rewards to the end of the life, as far as recorded.
        action_mask: the legal actions at `t`, if the store has masks.
        next_action_mask: those at `t + m`.
        prev_action: with that option, the action before `t`, flattened as float32; zeros at a life's start.
        next_prev_action: the action before `t + m`.
        state: the global state at `t`, if it is recorded.
        next_state: that at `t + m`.
        extras: a dict of the declared fields of step `t`.
        index: int64, a name for the step that is never used again.
        lane: int64, shaped like `index`: the step's lane.
        source: in a batch of a `Mix`, the position of the draw's sampler.
        t: int32, the steps since the life began.
        window: int32, `m`.
        weight: float32 importance weights, with priorities or a selector that gives them.
        agent_index: for a list of agents, the position in that list.
        relabeled: with `hindsight`, whether the draw has a new goal.
        alive: in a joint batch, whether the agent acted at `t`. In `latest()`, whether its life is open.
        next_alive: in a joint batch, whether it has an observation at `t + m`, and did not terminate there.
        team_discount: in a joint batch, `gamma**m` if anyone is `next_alive`, else 0. It has no agent axis.
        valid: with a time axis, the real steps. The rest are padding.
        first: with a time axis, a life's first step.
        team_first: in a joint batch with a time axis, the team's first step of an episode.
        trajectory: of sequences and episodes with `n_step=1`, a batch of the inputs over one more position. Unroll a
            target network over it.
        delayed_obs: with `delay=d`, `obs` as it is at `max(t - d, 0)`.
        next_delayed_obs: the same for `t + m`.
        recent_actions: with `delay=d`, the `d` actions before `t`; zeros before a life's start.
        next_recent_actions: the same for `t + m`.
        augmented_obs: `delayed_obs` and then `recent_actions`, as one float32 vector.
        next_augmented_obs: the same for `t + m`.

    Examples:
        >>> batch = mr.JointSampler(store).all()
        >>> batch.reward = batch.reward * 10
        >>> batch.take([0, 2])["b"].reward.tolist()
        [10.0, 30.0]
    """

    __slots__ = ("__dict__", "__weakref__", "_values")
    __iter__ = None  # `batch[0]` is the agent named 0, not a first item.

    size = _Size()

    # For editors and type checkers. The loop below this class makes a property for each of `FIELDS`.
    obs: Any
    action: Any
    reward: Any
    return_to_go: Any
    next_obs: Any
    terminated: Any
    truncated: Any
    discount: Any
    action_mask: Any
    next_action_mask: Any
    prev_action: Any
    next_prev_action: Any
    state: Any
    next_state: Any
    extras: Any
    index: Any
    source: Any
    lane: Any
    t: Any
    window: Any
    weight: Any
    agent_index: Any
    alive: Any
    next_alive: Any
    team_discount: Any
    valid: Any
    first: Any
    team_first: Any
    trajectory: Any
    delayed_obs: Any
    next_delayed_obs: Any
    recent_actions: Any
    next_recent_actions: Any
    augmented_obs: Any
    next_augmented_obs: Any
    relabeled: Any

    def __init__(self, values: FieldValues) -> None:
        self._values = values

    @property
    def agents(self) -> list[Any]:
        """The agents along the agent axis, or those that `agent_index` counts."""
        return self._values.layout.agents

    # Parts and wholes

    def __getitem__(self, agents: Agent | list[Any]) -> "Batch":
        """`batch[agent]` is one agent's part, without the agent axis. Of a pooled batch, that agent's draws.

        A `list` of names gives copies of those agents' parts, in that order, with an agent axis. Windows stay as
        they were drawn, and `team_discount` is 0 where none of them is `next_alive`.

        Examples:
            >>> batch = mr.JointSampler(store).all()
            >>> batch["b"].obs.shape, batch[["b"]].obs.shape
            ((3,), (1, 3))
        """
        if isinstance(agents, list):
            return Batch(parts.of_agents(self._values, agents))
        return Batch(parts.of_agent(self._values, agents))

    def take(self, draws: Any) -> "Batch":
        """A new batch with copies of these draws: integers, a slice, or a bool mask over `B`.

        Examples:
            >>> batch = mr.AgentSampler(store, "a").all()
            >>> batch.take(batch.reward > 1).obs.tolist()
            [1, 2]
        """
        return Batch(parts.take(self._values, draws))

    def replace(self, **fields: Tree) -> "Batch":
        """A new batch with these fields changed. It shares the other arrays with this one, which stays as it is.

        With an agent axis, `obs={agent: x}` changes those agents' parts. See docs/sampling.md#changing-a-batch.

        Raises:
            ValueError: a value does not begin with the batch's axes.

        Examples:
            >>> batch = mr.AgentSampler(store, "a").all()
            >>> batch.replace(reward=-batch.reward).reward.tolist(), batch.reward.tolist()
            ([-1.0, -2.0, -3.0], [1.0, 2.0, 3.0])
        """
        changes = {name: _unwrapped(value) for name, value in fields.items()}
        return self._with_attributes(assigning.replaced(self._values, changes), lambda value: value)

    @staticmethod
    def concatenate(batches: Iterable["Batch"]) -> "Batch":
        """Batches of the same agents, joined along `B`.

        Time axes are padded to the longest. Of `extras`, the names that all have are kept. A missing `weight` is 1.

        Raises:
            ValueError: the batches differ in anything else. The message names it.

        Examples:
            >>> batch = mr.AgentSampler(store, "a").all()
            >>> mr.Batch.concatenate([batch, batch.take([0])]).obs.tolist()
            [0, 1, 2, 0]
        """
        return Batch(joining.concatenate([values_of(batch) for batch in batches]))

    def minibatches(
        self, size: int, *, epochs: int = 1, chunk: int | None = None, seed: int | None = None, **extras: Tree
    ) -> Iterator["Batch"]:
        """Shuffled parts of a rollout, or of a batch without a time axis. Every valid step comes once an epoch.

        Args:
            size: the steps of a part, or with `chunk` the pieces. An epoch's last part may have fewer.
            epochs: how many passes to make.
            chunk: cut each lane into pieces of so many positions, which are the parts' time axis. A lane's last piece
                is padded, and empty ones are dropped. Without it, the parts have no time axis.
            seed: of the order. Without it, each call gives a new order, which follows from the sampler's seed.
            **extras: arrays that go along in `extras`. Each begins with the shape of `reward`, or is shaped exactly
                like `team_discount` and stays the team's.

        Examples:
            >>> batch = mr.AgentSampler(store, "a").rollout()
            >>> [part.extras["double"].shape for part in batch.minibatches(2, double=2 * batch.reward)]
            [(2,), (1,)]
        """
        return map(Batch, minibatches.minibatches(self._values, size, epochs, chunk, seed, extras))

    # Other forms

    def vector(self, field: str = "obs") -> Any:
        """A field of any space as float32 `[..., size]`, behind the batch's axes: the input of a plain network.

        It is flattened as Gymnasium does, so discrete values are one-hot. The frames of a history follow each
        other, oldest first. An absent agent, and a position that is not `valid`, are zeros.

        Examples:
            >>> mr.AgentSampler(store, "a").all().vector("action").tolist()
            [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
        """
        return _shown(f"vector({field!r})", vectors.vector(self._values, self._checked_field(field)))

    def flat(self, field: str) -> Any:
        """All agents' vectors of a joint batch's field side by side: float32 `[B, total]`, or `[B, time, total]`.

        Raises:
            ValueError: this is not a whole batch of a `JointSampler`, or it lacks the field.

        Examples:
            >>> mr.JointSampler(store).all().flat("action")[1].tolist()  # Both agents took action 1 of 3.
            [0.0, 1.0, 0.0, 0.0, 1.0, 0.0]
        """
        layout = self._values.layout
        if not (layout.joint and layout.agent_axis):
            raise ValueError("flat joins the agents of one moment, so it needs a whole batch of a JointSampler.")
        return vectors.flat(self._values, self._checked_field(field))

    def _checked_field(self, name: str) -> str:
        if name not in _VALUE_FIELDS or self._values.peek(name) is None:
            raise ValueError(f"This batch has no field {name!r} to flatten.")
        return name

    def to_dict(self) -> dict[str, Any]:
        """The fields that apply, without `trajectory`, as a pytree. One that differs between agents is by agent.

        Examples:
            >>> fields = mr.AgentSampler(store, "a").all().to_dict()
            >>> fields["obs"].tolist(), "weight" in fields
            ([0, 1, 2], False)
        """
        found = {name: self._values[name] for name in _VALUE_FIELDS}
        return {name: map_tree(lambda leaf: leaf, value) for name, value in found.items() if value is not None}

    def to_tensordict(self, groups: Mapping[str, Sequence[Agent]] | None = None) -> Any:
        """A `TensorDict` of batch size `[B]`, or `[B, time]`, with the keys that TorchRL's losses read.

        One agent's fields stand at the root. Several agents' stand under their group's name, with the agent axis
        after the batch's. `groups` is by default TorchRL's: `adversary_0` and `adversary_1` form `adversary`.

        The root of a joint batch has the team's flags, and as its reward the mean over the agents that are `alive`.

        With `n_step`, `steps_to_next_obs` has each window's length, to which TorchRL's TD(0) target raises its
        gamma. It looks at the root. An independent batch with several groups has it only under each group's key.

        It needs the extra `tensordict`. See docs/trainers.md#torchrls-losses-without-the-adapter.

        Examples:
            >>> data = mr.JointSampler(store).all().to_tensordict({"team": ["a", "b"]})
            >>> data["team", "action"].tolist()  # [B, agents]
            [[0, 0], [1, 1], [2, 2]]
        """
        return tensordict.to_tensordict(self._values, groups)

    # Moving

    def to(self, device: Any) -> "Batch":
        """This batch as tensors on a torch device, moved in one transfer. It shares memory where torch would.

        Examples:
            >>> mr.AgentSampler(store, "a").all().to("cpu").reward
            tensor([1., 2., 3.])
        """
        target = Device(device)

        def move(leaf: Any) -> Any:
            if isinstance(leaf, Batch):
                return leaf.to(device)
            return target.move(leaf) if moving.can_be_tensor(leaf) else leaf

        return self._with_attributes(moving.to_device(self._values, target), lambda value: map_tree(move, value))

    def pin_memory(self) -> "Batch":
        """This batch with its CPU tensors in pinned memory. A `DataLoader` with `pin_memory=True` calls it."""
        values = self._values.with_leaves(moving.pinned)
        return self._with_attributes(values, lambda value: map_tree(moving.pinned, value))

    def _with_attributes(self, values: FieldValues, change: Callable[[Any], Any]) -> "Batch":
        batch = Batch(values)
        vars(batch).update({name: change(value) for name, value in vars(self).items()})
        return batch

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (moving.packed(self._values),), vars(self) or None

    def __repr__(self) -> str:
        shown = []
        for name in _VALUE_FIELDS:
            value = unpacked(self._values.stored.get(name))
            if isinstance(value, ByAgent):
                shown.append(f"{name}=<by agent>")
            elif value is not None:
                shown.append(f"{name}={map_tree(lambda leaf: list(getattr(leaf, 'shape', ())), value)}")
        return f"Batch({', '.join(shown)})"


def values_of(batch: Batch) -> FieldValues:
    """The values behind a batch, with its layout and its hidden fields."""
    if not isinstance(batch, Batch):
        raise TypeError(f"An mr.Batch is needed, but this is a {type(batch).__name__}.")
    return batch._values


def _unpickle(values: FieldValues) -> Batch:
    return Batch(moving.unpacked(values))


def _unwrapped(value: Any) -> Tree:
    return values_of(value) if isinstance(value, Batch) else value


def _shown(name: str, value: Tree) -> Any:
    """A value as the user gets it."""
    if type(value) is ByAgent:
        agents = names_in_words(value)
        raise ValueError(f"{name} differs in shape or dtype between {agents}: read it as batch[agent].{name}.")
    if not isinstance(value, FieldValues):
        return value
    batch = Batch(value)
    value.attributes = batch.__dict__ = value.attributes if value.attributes is not None else {}
    return batch


def _field_property(name: str) -> property:
    def read(batch: Batch) -> Any:
        value = batch._values.stored.get(name)
        return _shown(name, batch._values[name]) if type(value) in _NEEDS_A_LOOK else value

    def write(batch: Batch, value: Any) -> None:
        assigning.assign(batch._values, name, _unwrapped(value))

    return property(read, write, lambda batch: write(batch, None))


_VALUE_FIELDS = [name for name, field in FIELDS.items() if not field.is_hidden and name != "trajectory"]
for _field in FIELDS.values():
    check_field(_field, taken_names=vars(Batch))
    if not _field.is_hidden:
        setattr(Batch, _field.name, _field_property(_field.name))
