"""`Mix`: batches with a fixed share from each of several samplers."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from marl_replay.batch import Batch, Normalize
from marl_replay.common import number_between, whole_number
from marl_replay.errors import NotEnoughData
from marl_replay.sampling.mixed_batches import SharedBlock, check_alike, has_priorities, joined
from marl_replay.sampling.prefetch import Prefetcher
from marl_replay.sampling.sampler import DAMAGED_STATE, Sampler, parts_of
from marl_replay.sampling.selectors import FOREIGN_INDEX, NO_PRIORITIES, checked_update
from marl_replay.sampling.shares import apportion, checked_shares
from marl_replay.schema import SpaceSpec

_STATE_VERSION = 1


class Mix:
    """Each batch has its share from each sampler, in their order. `batch.source` says whose a draw is.

    What rounding leaves over is made up in later batches. A sampler with nothing to draw leaves its share to the
    others. Each source's weights are scaled to a mean of 1, so that the shares hold in the loss too. Each sampler's
    `transform` is applied to its own part. See docs/offline.md#mixing-sources.

    Args:
        samplers: of one class, with the same agents, on any stores.
        shares: a number for each, of any scale. A sampler with a share of 0 is never drawn from.

    Raises:
        ValueError: spaces differ in shape or dtype. Other differences are refused at the first draw.

    Examples:
        >>> mix = mr.Mix([mr.AgentSampler(store, "a"), mr.AgentSampler(store, "a", n_step=3)], [0.25, 0.75])
        >>> mix.sample(4).source.tolist()
        [0, 1, 1, 1]
    """

    def __init__(self, samplers: Iterable[Sampler], shares: Iterable[float]) -> None:
        self._samplers = _checked_samplers(samplers)
        self.shares = shares
        self._owed = [0.0] * len(self._samplers)
        self._parts = [parts_of(sampler) for sampler in self._samplers]
        self._weighted = has_priorities(self._parts)
        self._is_checked = False
        # A subclass that draws in its own way must be asked for its batches.
        kinds = [type(sampler) for sampler in self._samplers]
        are_plain = all(k.sample is Sampler.sample and k.sample_sequences is Sampler.sample_sequences for k in kinds)
        self._shared_block = SharedBlock(self._parts, self._weighted) if are_plain else None

    @property
    def samplers(self) -> tuple[Sampler, ...]:
        """The samplers, in the order that `batch.source` counts."""
        return self._samplers

    @property
    def shares(self) -> tuple[float, ...]:
        """Each sampler's share of a batch. They sum to 1, and can be set."""
        return self._shares

    @shares.setter
    def shares(self, shares: Iterable[float]) -> None:
        self._shares = checked_shares(shares, len(self._samplers))

    def __len__(self) -> int:
        """The drawable steps of the samplers that have a share."""
        return sum(map(len, itertools.compress(self._samplers, self._shares)))

    def __repr__(self) -> str:
        return f"Mix({list(self._samplers)}, [{', '.join(f'{share:g}' for share in self._shares)}])"

    # Drawing

    def sample(self, batch_size: int) -> Batch:
        """As `Sampler.sample`. `index` is for this `Mix`.

        Raises:
            NotEnoughData: no sampler that has a share can draw a step.

        Examples:
            >>> empty = mr.Store(store.observation_spaces, store.action_spaces, capacity=100)
            >>> mix = mr.Mix([mr.AgentSampler(empty, "a"), mr.AgentSampler(store, "a")], [1, 1])
            >>> mix.sample(4).source.tolist()  # The first has nothing yet.
            [1, 1, 1, 1]
        """
        if type(batch_size) is not int or batch_size < 1:
            batch_size = whole_number("batch_size", batch_size, 1)
        return self._draw(batch_size, None, 0)

    def sample_sequences(self, batch_size: int, length: int, *, burn_in: int = 0) -> Batch:
        """As `Sampler.sample_sequences`.

        Examples:
            >>> mix = mr.Mix([mr.AgentSampler(store, "a"), mr.AgentSampler(store, "a")], [1, 1])
            >>> mix.sample_sequences(4, length=2, burn_in=1).obs.shape
            (4, 3)
        """
        batch_size = whole_number("batch_size", batch_size, 1)
        return self._draw(batch_size, whole_number("length", length, 1), whole_number("burn_in", burn_in, 0))

    def prefetch(self, batch_size: int, depth: int = 2) -> Prefetcher:
        """An endless iterator of `sample(batch_size)`, drawn up to `depth` ahead on a background thread."""
        draw = functools.partial(self.sample, whole_number("batch_size", batch_size, 1))
        locks = [parts.drawable.reader.blocks_others for parts in self._parts]
        return Prefetcher(draw, depth, self._parts[0].fetcher.device, lambda: any(held() for held in locks))

    def _draw(self, batch_size: int, length: int | None, burn_in: int) -> Batch:
        """It takes no lock of its own. Of threads that draw at once, one may lose its remainders."""
        if not self._is_checked:
            check_alike(self._parts)
            self._is_checked = True
        shares = list(self._shares)
        # One `Normalize` for all treats each draw alike, so it may as well see the whole batch.
        transform = self._parts[0].options["transform"]
        shared_block = self._shared_block if transform is None or type(transform) is Normalize else None
        for source, parts in enumerate(self._parts):
            if not parts.selection.has_steps():
                shares[source] = 0
            elif parts.options["transform"] is not transform:
                shared_block = None
        batch = None
        if shared_block and any(shares):
            owed = self._owed.copy()
            try:
                time = () if length is None else (burn_in + length,)
                batch = shared_block.draw(apportion(batch_size, shares, owed), time, burn_in)
            except NotEnoughData:  # Another thread has just cleared a store.
                pass
        if batch is None:
            owed = self._owed.copy()
            batch = joined(self._draw_apart(batch_size, length, burn_in, shares, owed), self._weighted)
        elif transform is not None:
            batch = transform(batch)
        self._owed = owed
        return batch

    def _draw_apart(
        self, batch_size: int, length: int | None, burn_in: int, shares: list[float], owed: list[float]
    ) -> list[list[Batch]]:
        """Each source's batches. It has several if it takes over from one that turns out to have nothing."""
        by_source: list[list[Batch]] = [[] for _ in shares]
        missing = batch_size
        while missing:
            if not any(shares):
                raise NotEnoughData("No sampler of this Mix that has a share can draw a step yet.")
            for source, count in enumerate(apportion(missing, shares, owed)):
                sampler = self._samplers[source]
                try:
                    if count and length is None:
                        by_source[source].append(sampler.sample(count))
                    elif count and length is not None:
                        by_source[source].append(sampler.sample_sequences(count, length, burn_in=burn_in))
                    missing -= count
                except NotEnoughData:
                    shares[source] = 0
        return by_source

    def update_priorities(self, index: Any, errors: Any) -> None:
        """Hand each error to the sampler that its step is from, if that has priorities or a selector with `update`.

        Raises:
            ValueError: as `Sampler.update_priorities`, or none of the samplers has priorities. None was changed.

        Examples:
            >>> sampler = mr.AgentSampler(store, "a", priority=mr.Priority(alpha=1, epsilon=0))
            >>> mix = mr.Mix([sampler, mr.AgentSampler(store, "a")], [1, 1])
            >>> mix.update_priorities(mix.sample(2).index, [5.0, 7.0])
            >>> sorted(sampler.priorities(sampler.indices()).tolist())
            [1.0, 1.0, 5.0]
        """
        index, errors = checked_update(index, errors)
        learners = [source for source, parts in enumerate(self._parts) if parts.selection.learns]
        if not learners:
            raise ValueError(NO_PRIORITIES.replace("This sampler has no", "No sampler of this Mix has"))
        if (index < 0).any():
            raise ValueError(FOREIGN_INDEX)
        own_index, sources = np.divmod(index, len(self._parts))
        updates = {}
        for source in learners:
            if len(own := np.flatnonzero(sources == source)):
                updates[source] = own_index[own], errors[own]
        for source in list(updates)[1:]:  # The first checks its own before it changes anything.
            self._parts[source].selection.check_update(*updates[source])
        for source, update in updates.items():
            self._samplers[source].update_priorities(*update)

    # Resuming

    def state_dict(self) -> dict[str, Any]:
        """The shares, their remainders, and the state of each sampler, as plain Python values."""
        states = [sampler.state_dict() for sampler in self._samplers]
        return {"version": _STATE_VERSION, "shares": list(self._shares), "owed": list(self._owed), "samplers": states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on where `state_dict()` was taken. If it is refused, all samplers are as they were."""
        try:
            if state["version"] > _STATE_VERSION:
                raise ValueError("it is from a newer release")
            states = list(state["samplers"])
            if not len(states) == len(state["owed"]) == len(self._samplers):
                raise ValueError(f"it is not of a Mix of {len(self._samplers)} samplers")
            checked_shares(state["shares"], len(states))
            shares = tuple(map(float, state["shares"]))  # Scaling them again could change their last bits.
            owed = [number_between("owed", value, -len(states), len(states)) for value in state["owed"]]
        except DAMAGED_STATE as error:
            raise ValueError(f"This state cannot be loaded: {error}. The Mix is unchanged.") from None
        before = []
        try:
            for sampler, own in zip(self._samplers, states, strict=True):
                earlier = sampler.state_dict()
                sampler.load_state_dict(own)
                before.append((sampler, earlier))
        except ValueError:
            for sampler, earlier in reversed(before):
                sampler.load_state_dict(earlier)
            raise
        self._shares = shares
        self._owed = owed

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_parts", "_shared_block")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Mix.__init__(self, state["_samplers"], state["_shares"])
        vars(self).update(state)


def _checked_samplers(given: Iterable[Sampler]) -> tuple[Sampler, ...]:
    if not isinstance(given, Iterable):
        raise TypeError(f"A Mix takes a list of samplers, but got a {type(given).__name__}.")
    samplers = tuple(given)
    if not samplers:
        raise ValueError("A Mix needs at least one sampler.")
    for sampler in samplers:
        if not isinstance(sampler, Sampler):
            kind = f"{type(sampler).__module__}.{type(sampler).__name__}"
            raise TypeError(f"A Mix takes samplers on a Store, not on Ray and no other Mix, but got a {kind}.")
    seen: dict[str, tuple[int, SpaceSpec]] = {}
    for position, sampler in enumerate(samplers):
        for label, spec in _specs_of(sampler).items():
            first, model = seen.setdefault(label, (position, spec))
            if spec.signature != model.signature:
                raise ValueError(f"The {label} is {model} in sampler {first}, but {spec} in sampler {position}.")
    return samplers


def _specs_of(sampler: Sampler) -> dict[str, SpaceSpec]:
    schema = sampler.store.rings.schema
    specs = {f"extra {name!r}": SpaceSpec(space) for name, space in schema.extras.items()}
    if schema.state_space is not None:
        specs["state"] = schema.specs["state"][0]
    for agent in sampler.agents:
        specs[f"observation of {agent!r}"] = schema.specs["obs"][schema.numbers[agent]]
        specs[f"action of {agent!r}"] = schema.specs["action"][schema.numbers[agent]]
    return specs
