"""Action masks. Their meaning follows the action space, part by part, as in Gymnasium's `space.sample(mask)`."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from marl_replay.schema.spaces import MASK, DoesNotFit, Leaf, SpaceSpec, array_space
from marl_replay.schema.trees import Tree, to_numpy

FREE = 2
"""In the mask of a MultiBinary action, 0 is off, 1 is on, and this leaves the choice."""


class MaskPart(NamedTuple):
    """The elements of a mask that belong to one part of the action."""

    size: int
    free: int
    """0 for a choice, where nonzero is legal. For a MultiBinary, which is kept as given, what a missing mask has."""


class MaskSpec(SpaceSpec):
    """The masks of one action space.

    Format 1 may have a MultiBinary's masks from the infos as a bool array, in which a missing mask is all false.
    With `in_infos`, such an array is still read as a choice. New stores have int8 there.

    Attributes:
        parts: for each leaf, its parts in order.
        batch_dtypes: for each leaf, bool, or int8 if it can hold `FREE`.
        meaning: equal for specs that store and read a mask alike.
    """

    def __init__(self, space: spaces.Space, action_space: spaces.Space, *, in_infos: bool) -> None:
        super().__init__(space)
        self.parts = [_parts_of_leaf(leaf, action_space) for leaf in self.leaves]
        for number, leaf in enumerate(self.leaves):
            if in_infos and leaf.dtype == bool:
                self.parts[number] = tuple(MaskPart(part.size, 0) for part in self.parts[number])
        self.batch_dtypes = [np.dtype(np.int8 if any(p.free == FREE for p in own) else bool) for own in self.parts]
        self.meaning = (self.signature, *self.parts)

    def blank(self, lead: tuple[int, ...] = ()) -> list[np.ndarray]:
        """What is stored for a missing mask."""
        arrays = super().blank(lead)
        for array, leaf, parts in zip(arrays, self.leaves, self.parts, strict=True):
            if any(part.free for part in parts):
                sizes, values = zip(*parts, strict=True)
                array[...] = np.repeat(values, sizes).reshape(leaf.shape)
        return arrays

    def convert(self, value: Tree, lead: tuple[int, ...] = ()) -> list[np.ndarray]:
        """The mask, or any part of it, may be None."""
        if value is None:
            return self.blank(lead)
        given = [value] if self.is_leaf else self.split(_filled(value, self.build(self.blank(lead))))
        return [_convert(*of_leaf, lead) for of_leaf in zip(self.leaves, self.parts, given, strict=True)]


def _filled(value: Tree, blank: Tree) -> Tree:
    if isinstance(value, Mapping) and isinstance(blank, dict):
        return {key: _filled(part, blank.get(key)) for key, part in value.items()}
    if isinstance(value, tuple | list) and isinstance(blank, tuple) and len(value) == len(blank):
        return tuple(map(_filled, value, blank))
    return blank if value is None else value


def _convert(leaf: Leaf, parts: tuple[MaskPart, ...], value: Any, lead: tuple[int, ...]) -> np.ndarray:
    array = value if type(value) is np.ndarray else leaf.as_array(value)
    mask = array != 0
    if any(part.free for part in parts) and (array == FREE).any():
        if all(part.free != FREE for part in parts):
            warnings.warn("A MultiBinary's mask holds 2, but is stored as true, as the first was bool.", stacklevel=2)
        else:
            mask = np.where(array == FREE, FREE, mask)
    return leaf.convert(mask, lead)


def _sub_actions(space: Any) -> dict[Any, spaces.Space]:
    """The parts of an action space that have masks of their own, by key or position."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim:
        return {i: spaces.MultiDiscrete(n) if n.ndim else spaces.Discrete(int(n)) for i, n in enumerate(space.nvec)}
    return {}


def _parts_of_action(space: Any, free: int) -> list[MaskPart]:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        return [MaskPart(size, 0) for size in sizes.tolist()]
    if isinstance(space, spaces.MultiBinary):
        return [MaskPart(math.prod(space.shape), free)]
    return [part for own in _sub_actions(space).values() for part in _parts_of_action(own, free)]


def _parts_of_leaf(leaf: Leaf, action_space: Any) -> tuple[MaskPart, ...]:
    """One array may have the masks of several parts side by side. One of any other size is a single choice."""
    for key in leaf.path:
        is_row = isinstance(action_space, spaces.MultiDiscrete) and key in range(action_space.nvec.size)
        if is_row and action_space.nvec.ndim == 1:  # It is one choice, and listing all the others would be slow.
            return (MaskPart(math.prod(leaf.shape), 0),)
        action_space = _sub_actions(action_space).get(key)
    space: Any = leaf.space
    highest = space.high if isinstance(space, spaces.Box) else getattr(space, "nvec", 2) - 1
    parts = _parts_of_action(action_space, FREE if np.any(np.asarray(highest) >= FREE) else 1)
    size = math.prod(leaf.shape)
    needed = sum(part.size for part in parts)
    if isinstance(action_space, spaces.MultiBinary) and size == 2 * needed:  # For each bit: may it be 0, may it be 1.
        return (MaskPart(2, 0),) * needed
    return tuple(parts) if size == needed else (MaskPart(size, 0),)


def mask_space(example: Tree, action_space: Any, lead: int = 0) -> spaces.Space:
    """The space of masks like this one, without its `lead` leading axes. Raises `DoesNotFit`."""
    subs = _sub_actions(action_space)
    parts = _parts_of_action(action_space, FREE)
    is_binary = any(part.free for part in parts)
    if example is None and subs:
        example = dict.fromkeys(subs) if isinstance(action_space, spaces.Dict) else (None,) * len(subs)
    elif example is None:
        shape = action_space.shape if is_binary else (parts[0].size,) if parts else ()
        example = np.zeros((1,) * lead + shape, np.int8)
    if isinstance(example, Mapping):
        return spaces.Dict([(key, mask_space(part, subs.get(key), lead)) for key, part in example.items()])
    if _is_tuple_of_masks(example, len(subs), is_binary):
        return spaces.Tuple([mask_space(part, subs.get(i), lead) for i, part in enumerate(example)])
    try:
        array = to_numpy(example)
    except (ValueError, TypeError):
        raise DoesNotFit(f" is neither an array nor a mask for each part of {action_space}") from None
    shape = array.shape[lead:]
    if is_binary and math.prod(shape) == sum(part.size for part in parts):
        return spaces.Box(0, 1 if array.dtype == bool else FREE, shape, np.int8)
    return array_space(shape, bool)


def _is_tuple_of_masks(example: Any, sub_actions: int, is_binary: bool) -> bool:
    """A list is one, unless its masks are choices of one shape. These are the rows of an array."""
    if isinstance(example, tuple):
        return not all(map(np.isscalar, example))
    is_list = isinstance(example, list) or (isinstance(example, np.ndarray) and example.dtype == object)
    if not is_list or len(example) != sub_actions or all(map(np.isscalar, example)):
        return False
    try:
        return is_binary or to_numpy(list(example)).dtype == object
    except (ValueError, TypeError):
        return True


def has_size_of_one_mask(value: Tree, action_space: spaces.Space) -> bool:
    """Whether all its arrays together have as many elements as a mask of this action space."""

    def size(part: Tree) -> int:
        if isinstance(part, Mapping | tuple | list):
            return sum(map(size, part.values() if isinstance(part, Mapping) else part))
        return 0 if part is None else math.prod(getattr(part, "shape", ()))

    return size(value) == sum(part.size for part in _parts_of_action(action_space, FREE))


def split_mask(space: spaces.Space, observation: Tree) -> tuple[Tree, Tree]:
    """An observation as its space declares it, and the mask that it has beyond that, or None."""
    if type(observation) is np.ndarray or not isinstance(observation, Mapping) or MASK not in observation:
        return observation, None
    declared = space.spaces.keys() if isinstance(space, spaces.Dict) else set()
    rest = {key: part for key, part in observation.items() if key != MASK}
    if declared and rest.keys() == declared:
        return rest, observation[MASK]
    if rest.keys() == {"observation"} and MASK not in declared:
        return rest["observation"], observation[MASK]
    return observation, None
