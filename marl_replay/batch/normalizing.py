"""`Normalize`: a transform that standardises observations."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from marl_replay.batch import arrays
from marl_replay.batch.arrays import Array
from marl_replay.batch.batch import Batch, values_of
from marl_replay.batch.layout import BatchLayout, Member
from marl_replay.batch.values import FieldValues
from marl_replay.batch.vectors import age_field, real_frames
from marl_replay.common import names_in_words, number_between
from marl_replay.schema import MASK, DoesNotFit, Leaf, SpaceSpec, Tree, map_tree, to_numpy

_OBSERVATIONS = ("obs", "next_obs", "delayed_obs", "next_delayed_obs")
_MOST_LAYOUTS = 4096


class Normalize:
    """A `transform`: `(x - mean) / (std + epsilon)` for the floating-point parts of all observation fields.

    It keeps dtypes, devices, action masks and zero padding. `state` is left as it is.

    Args:
        moments: `(mean, std)` for all agents, or a dict of those by agent, as `sampler.moments()` gives them.
        epsilon: it is added to `std`, so that a constant value is not divided by 0.

    Examples:
        >>> obs = np.float32([[10], [30]])
        >>> sampler = mr.AgentSampler(mr.Store.from_arrays(obs, obs / 7, [0, 0], [0, 1]))
        >>> sampler.transform = mr.Normalize(sampler.moments(), epsilon=0)
        >>> sampler.all().obs.tolist()
        [[-1.0], [1.0]]
    """

    def __init__(self, moments: Any, epsilon: float = 1e-3) -> None:
        self._epsilon = number_between("epsilon", epsilon, 0, sys.float_info.max)
        if isinstance(moments, Mapping):
            self._moments: Any = {agent: _checked(own, f"moments of {agent!r}") for agent, own in moments.items()}
        else:
            self._moments = _checked(moments, "moments")
        self._scalings: dict[BatchLayout, _Scaling] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._moments, self._epsilon)

    def __repr__(self) -> str:
        return f"Normalize(epsilon={self._epsilon:g})"

    def __call__(self, batch: Batch) -> Batch:
        """A new batch with `obs`, `next_obs`, `delayed_obs` and `next_delayed_obs` standardised."""
        values = values_of(batch)
        changes = {}
        for name in _OBSERVATIONS:
            if values[name] is not None:
                needs = [name, age_field(name)]
                changes[name] = values.for_each_kind(functools.partial(self._field, name), needs, uses_spaces=True)
        return batch.replace(**changes)

    def _field(self, name: str, values: FieldValues) -> Tree:
        """For agents whose observations have the same shapes."""
        if values.layout not in self._scalings:
            if len(self._scalings) >= _MOST_LAYOUTS:
                self._scalings = {}
            self._scalings[values.layout] = _Scaling(values.layout, self._moments, self._epsilon)
        return self._scalings[values.layout].apply(values, name)


def _checked(pair: Any, label: str) -> tuple[Tree, Tree]:
    """Copies in float64."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValueError(f"{label} must be (mean, std), as sampler.moments() gives it, but is {type(pair).__name__}.")
    mean, std = (map_tree(lambda leaf: to_numpy(leaf).astype(np.float64), part) for part in pair)
    return mean, std


class _Scaling:
    """For each leaf, the mean and the divisor: `[1, *shape]` for all members of a layout, or `[members, *shape]`."""

    def __init__(self, layout: BatchLayout, moments: Any, epsilon: float) -> None:
        self._spec = SpaceSpec(layout.members[0].observation_space)
        members = layout.members if isinstance(moments, dict) else layout.members[:1]
        by_member = [self._of_member(member, moments, epsilon) for member in members]
        self._by_leaf = [np.stack(pairs, 1) for pairs in zip(*by_member, strict=True)]
        self._on_devices: dict[tuple[int, Any], Array] = {}

    def _of_member(self, member: Member, moments: Any, epsilon: float) -> list[np.ndarray]:
        if isinstance(moments, dict) and member.name not in moments:
            raise ValueError(f"Normalize has the moments of {names_in_words(moments)}, but not of {member.name!r}.")
        label = f"The moments of {member.name!r}"
        try:
            means, stds = map(self._spec.split, moments[member.name] if isinstance(moments, dict) else moments)
        except DoesNotFit as problem:
            raise ValueError(f"{label} do not fit its observation: a mean or std{problem}.") from None
        pairs = []
        for leaf, mean, std in zip(self._spec.leaves, means, stds, strict=True):
            pair = np.stack([_in_shape(mean, leaf, label), _in_shape(std, leaf, label) + epsilon])
            if (
                leaf.dtype.kind == "f"
                and MASK not in leaf.path
                and not (np.isfinite(pair).all() and pair[1].min(initial=1) > 0)
            ):
                raise ValueError(f"{label}{leaf.where} must be finite, with std + epsilon above 0.")
            pairs.append(pair)
        return pairs

    def apply(self, values: FieldValues, name: str) -> Tree:
        try:
            parts = self._spec.split(values[name])
        except DoesNotFit as problem:
            raise ValueError(f"Normalize needs observations like their space, but {name}{problem}.") from None
        is_real = real_frames(values, name)
        for number, leaf in enumerate(self._spec.leaves):
            part = parts[number]
            if not arrays.is_floating(part) or MASK in leaf.path:
                continue
            if tuple(part.shape) != is_real.shape + leaf.shape:
                shapes = f"has shape {tuple(part.shape)}, not {is_real.shape + leaf.shape}"
                raise ValueError(f"Normalize needs observations like their space, but {name}{leaf.where} {shapes}.")
            mean, divisor = self._along_axes(values, self._pair_like(part, number), is_real.ndim, part)
            scaled = arrays.in_dtype_of(part, (part - mean) / divisor)
            parts[number] = scaled if is_real.all() else arrays.zeroed(scaled, keep=is_real)
        return self._spec.build(parts)

    def _pair_like(self, part: Array, leaf: int) -> Array:
        """It goes to a device once. That transfer blocks, so any stream may use it afterwards."""
        if not arrays.is_tensor(part):
            return self._by_leaf[leaf]
        key = (leaf, part.device)
        if key not in self._on_devices:
            import torch

            with torch.inference_mode(False):
                pair = arrays.fit_for(arrays.as_tensor(self._by_leaf[leaf]), part.device)
                self._on_devices[key] = pair.to(part.device)
        return self._on_devices[key]

    @staticmethod
    def _along_axes(values: FieldValues, pair: Array, axes: int, part: Array) -> Array:
        """A mean and a divisor that broadcast against `part`, which has `axes` before its leaf's."""
        if values.layout.pooled and pair.shape[1] > 1:
            pair = pair[:, arrays.like(values["agent_index"], part)]
        leading = (pair.shape[1], *[1] * (axes - 1)) if axes else ()
        return pair.reshape(2, *leading, *pair.shape[2:])


def _in_shape(moment: Any, leaf: Leaf, label: str) -> np.ndarray:
    try:
        return np.broadcast_to(moment, leaf.shape)
    except ValueError:
        shapes = f"have shape {np.shape(moment)}, but its observation has {leaf.shape}"
        raise ValueError(f"{label}{leaf.where} {shapes}.") from None
