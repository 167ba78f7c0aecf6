"""One argument of `Store.from_arrays`, in any of its forms. It is only ever read a slice of rows at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_replay.common import names_in_words
from marl_replay.schema import Agent, Tree, array_space, leaves_of, map_tree, refusal, to_numpy


class ArrayField:
    """`[T, A, ...]`, a dict by agent of `[T, ...]`, or one `[T, ...]` for all. Each may be dicts and tuples of those.

    Args:
        has_agent_axis: whether arrays that are not by agent have one.
        is_scalar: it is a reward or a flag, so `[T]` and `[T, 1]` are everyone's.
    """

    def __init__(
        self, name: str, value: Tree, agents: Sequence[Agent], has_agent_axis: bool, is_scalar: bool = False
    ) -> None:
        self.name = name
        self._agents = agents
        self.is_by_agent = isinstance(value, Mapping) and self._names_agents(value, has_agent_axis)
        self._trees = [self._as_tree(value[agent]) for agent in agents] if self.is_by_agent else [self._as_tree(value)]
        if is_scalar and not all(hasattr(tree, "shape") for tree in self._trees):
            raise refusal(f"{name} must be an array, or a dict of one for each of agents=[...]")
        is_everyones = is_scalar and not self.is_by_agent and tuple(self._trees[0].shape[1:]) in ((), (1,))
        self._is_stacked = has_agent_axis and not self.is_by_agent and not is_everyones
        for leaf in self._leaves(0) if self._is_stacked else ():
            if tuple(leaf.shape[1:2]) != (len(agents),):
                wanted = f"[T, {len(agents)}, ...] for {names_in_words(agents)}"
                raise refusal(f"{name} has shape {tuple(leaf.shape)}, but must be {wanted}, or a dict by agent")
        for agent in range(len(self._trees)) if is_scalar else ():
            if self.shape_of_row(agent) not in ((), (1,)):
                advice = "" if has_agent_axis else ". For several agents, name them: agents=[...]"
                shape = tuple(self._trees[agent].shape)
                raise refusal(f"{self.label(agent)} has shape {shape}, but must have one number a step{advice}")

    def _names_agents(self, value: Mapping[Any, Any], has_agent_axis: bool) -> bool:
        named = value.keys() & set(self._agents)
        if named and has_agent_axis and (odd := value.keys() ^ set(self._agents)):
            raise refusal(f"{self.name} is a dict by agent, but it and agents differ in {names_in_words(odd)}")
        return value.keys() == set(self._agents)

    def _as_tree(self, value: Any) -> Tree:
        if isinstance(value, Mapping):
            return {key: self._as_tree(part) for key, part in value.items()}
        if isinstance(value, tuple):
            if any(map(np.isscalar, value)):
                advice = "A tuple is taken for the parts of a Tuple space, so give a list or an array"
                raise refusal(f"{self.name} is a tuple of numbers. {advice}")
            return tuple(map(self._as_tree, value))
        if value is None:
            return None
        array = value if hasattr(value, "shape") else self._as_numpy(value)
        if not len(array.shape):
            raise refusal(f"{self.name} must be an array with a row for each step, but is {value!r}")
        self._as_numpy(array[:1])
        return array

    def _as_numpy(self, value: Any) -> np.ndarray:
        try:
            array = to_numpy(value)
        except (ValueError, TypeError) as error:
            raise refusal(f"{self.name} is not an array of numbers ({error})") from None
        if array.dtype.kind not in "biuf":
            raise refusal(f"{self.name} must hold numbers, but holds {array.dtype}")
        return array

    def _tree(self, agent: int) -> Tree:
        return self._trees[agent if self.is_by_agent else 0]

    def _leaves(self, agent: int) -> list[Any]:
        return [leaf for leaf in leaves_of(self._tree(agent)) if leaf is not None]

    def label(self, agent: int) -> str:
        return f"{self.name} of {self._agents[agent]!r}"

    def lengths(self, agent: int) -> set[int]:
        return {int(leaf.shape[0]) for leaf in self._leaves(agent)}

    def shape_of_row(self, agent: int) -> tuple[int, ...]:
        return tuple(self._tree(agent).shape[1 + self._is_stacked :])

    def read(self, ranges: Sequence[tuple[int, int, int]]) -> list[Tree]:
        """For each `(agent, start, stop)`, those rows as NumPy arrays. What the agents share is read only once."""
        if self.is_by_agent:
            return [self._rows(self._trees[agent], start, stop) for agent, start, stop in ranges]
        first = min((start for _, start, _ in ranges), default=0)
        block = self._rows(self._trees[0], first, max((stop for *_, stop in ranges), default=0))
        parts = []
        for agent, start, stop in ranges:
            rows = slice(start - first, stop - first)
            parts.append(part_of(block, (rows, agent) if self._is_stacked else rows))
        return parts

    def read_one(self, agent: int, start: int, stop: int) -> Tree:
        return self.read([(agent, start, stop)])[0]

    def _rows(self, tree: Tree, start: int, stop: int) -> Tree:
        return map_tree(lambda leaf: None if leaf is None else self._as_numpy(leaf[start:stop]), tree)

    def space(self, agent: int) -> spaces.Space:
        """The space of all values of these shapes and dtypes, with floats as float32."""
        return self._space_of(self.read_one(agent, 0, 1), agent)

    def _space_of(self, tree: Tree, agent: int) -> spaces.Space:
        if isinstance(tree, dict):
            return spaces.Dict([(key, self._space_of(part, agent)) for key, part in tree.items()])
        if isinstance(tree, tuple):
            return spaces.Tuple(self._space_of(part, agent) for part in tree)
        if tree is None:
            raise refusal(f"{self.label(agent)} is missing")
        return array_space(tree.shape[1:], np.float32 if tree.dtype.kind == "f" else tree.dtype.newbyteorder("="))


def part_of(tree: Tree, where: Any) -> Tree:
    return map_tree(lambda leaf: None if leaf is None else leaf[where], tree)
