"""Putting new rewards and extras into the steps that a batch was drawn from."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from marl_replay.batch import FieldValues, take, zeroed
from marl_replay.common import names_in_words
from marl_replay.rings import ROW, Rings, agent_of, count_of, lane_of, rewrite
from marl_replay.schema import (
    DeviceValue,
    DoesNotFit,
    Leaf,
    Schema,
    SpaceSpec,
    Tree,
    array_space,
    device_value,
    refusal,
    to_numpy,
)

_REWARD = SpaceSpec(array_space((), np.float32))


def write_back(rings: Rings, batch: FieldValues, reward: Any, extras: Mapping[str, Tree] | None) -> None:
    """See `Sampler.write_back`."""
    schema = rings.schema
    if not batch.layout.has_steps:
        raise refusal("write_back needs a batch of steps, not latest() or a trajectory")
    if batch.layout.store != rings.identity:
        raise refusal("This batch is from another store, or from several, so its steps are not this sampler's")
    if reward is not None and batch.layout.n_step > 1:
        raise refusal(f"reward of a batch with n_step={batch.layout.n_step} sums several steps. Use n_step=1")
    if not isinstance(extras, Mapping | None):
        raise refusal(f"extras must be a dict by name, but are a {type(extras).__name__}")
    if undeclared := [name for name in extras or () if name not in schema.extras]:
        raise refusal(f"extra {names_in_words(undeclared)} was not declared with the store")

    rows, is_written = _rows_of(batch, schema)
    values = _Values(schema, rows["agent"], is_written)
    new_reward = None if reward is None else values.checked("reward", _REWARD, reward, is_reward=True)[0]
    new_extras = {
        name: values.checked(f"extra {name!r}", SpaceSpec(schema.extras[name]), value, is_reward=False)
        for name, value in (extras or {}).items()
    }
    rewrite(rings, rows[is_written], new_reward, new_extras)


def _rows_of(batch: FieldValues, schema: Schema) -> tuple[np.ndarray, np.ndarray]:
    """The row behind each entry of the batch's `reward`, and whether it is a step to write."""
    index = to_numpy(batch["_steps"])
    agents = len(schema.agents)
    rows = np.empty(batch.leading_shape("reward"), ROW)
    rows["lane"] = lane_of(index, schema.lanes)
    rows["count"] = count_of(index, agents, schema.lanes)
    if batch.layout.joint:  # An index names only the team's first agent.
        rows["agent"].T[...] = [schema.numbers[agent] for agent in batch.layout.agents]
    else:
        rows["agent"] = agent_of(index, agents, schema.lanes)
    return rows, (index >= 0) & (batch["_age"] >= 0)


class _Values:
    """Checks values that have the axes of a batch's `reward`. What is not written may hold anything."""

    def __init__(self, schema: Schema, agents: np.ndarray, is_written: np.ndarray) -> None:
        self._schema = schema
        self._agents = agents
        self._is_written = is_written

    def checked(self, label: str, spec: SpaceSpec, value: Tree, *, is_reward: bool) -> list[Any]:
        """One array per leaf, with the written entries one after the other. Extras on the store's device stay there."""
        try:
            arrays = self._converted(spec, value, self._is_written, is_reward)
        except DoesNotFit as problem:
            raise self._refusal(label, spec, value, is_reward, problem) from None
        written = np.flatnonzero(self._is_written)
        pairs = zip(arrays, spec.leaves, strict=True)
        return [take(array.reshape(self._is_written.size, *leaf.shape), written, 0) for array, leaf in pairs]

    def _refusal(self, label: str, spec: SpaceSpec, value: Tree, is_reward: bool, problem: Exception) -> Exception:
        """Name the first agent whose own entries are wrong, or all if the shape is."""
        agents = np.unique(self._agents).tolist()
        problems = {}
        for agent in agents:
            try:
                self._converted(spec, value, self._is_written & (self._agents == agent), is_reward)
            except DoesNotFit as own:
                problems[self._schema.agents[agent]] = str(own)
        first = next(iter(problems.values()), str(problem))
        who = names_in_words(agent for agent, own in problems.items() if own == first)
        return refusal(f"{label}{who and ' of ' + who}{first}")

    def _converted(self, spec: SpaceSpec, value: Tree, mask: np.ndarray, is_reward: bool) -> list[Any]:
        """As `spec.convert`, with zeros where the mask is false."""
        arrays = []
        for leaf, part in zip(spec.leaves, spec.split(value), strict=True):
            own = None if is_reward else device_value(part, self._schema.device)
            array = _converted_array(leaf, part, mask) if own is None else _converted_tensor(leaf, own.tensor, mask)
            if is_reward and not np.isfinite(array).all():
                raise DoesNotFit(f" is {array[~np.isfinite(array)][0]}, not a finite float32")
            arrays.append(array)
        return arrays


def _converted_array(leaf: Leaf, value: Any, mask: np.ndarray) -> np.ndarray:
    try:
        array = to_numpy(value)
    except (ValueError, TypeError) as error:
        raise DoesNotFit(f"{leaf.where} is not an array of numbers ({error})") from None
    if array.shape[: mask.ndim] == mask.shape:
        array = array.copy()
        array[~mask] = 0
    return leaf.convert(array, mask.shape)


def _converted_tensor(leaf: Leaf, tensor: Any, mask: np.ndarray) -> Any:
    if tensor.shape[: mask.ndim] == mask.shape:
        tensor = zeroed(tensor, keep=mask)
    converted: Any = leaf.convert(DeviceValue(tensor), mask.shape)
    return converted.tensor
