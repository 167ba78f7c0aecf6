"""Operations that work alike on NumPy arrays and on torch tensors, whose gradients they keep.

If arrays and tensors are mixed, the result is a tensor. Torch is imported only once there is one.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy array or a torch tensor."""


def is_tensor(value: object) -> bool:
    return hasattr(value, "detach")


def is_plain_data(value: object) -> bool:
    """Whether this is a tensor that a NumPy array can stand in for without loss."""
    tensor: Any = value
    return is_tensor(tensor) and not (tensor.requires_grad or tensor.is_meta or "bfloat" in str(tensor.dtype))


def as_tensor(array: Array) -> Array:
    """A CPU tensor that shares the array's memory, if torch can."""
    import torch

    if is_tensor(array):
        return array
    array = np.asarray(array)
    can_share = array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if can_share else array.copy())


def like(array: Array, model: Array) -> Array:
    """`array` as a tensor on the device of `model`, if that is a tensor."""
    return moved_to(model.device, array) if is_tensor(model) else array


def moved_to(device: Any, array: Array) -> Array:
    """An array or tensor on a torch device. A transfer to CUDA does not block."""
    tensor = fit_for(as_tensor(array), device)
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def lacks_float64(device: Any) -> bool:
    return device.type == "mps"


def fit_for(tensor: Array, device: Any) -> Array:
    """The tensor in a dtype that the device has."""
    return tensor.float() if lacks_float64(device) and str(tensor.dtype) == "torch.float64" else tensor


def _alike(arrays: Sequence[Array]) -> list[Array]:
    model = next(filter(is_tensor, arrays), None)
    return [like(array, model) for array in arrays]


def concatenate(arrays: Sequence[Array], axis: int) -> Array:
    if not any(map(is_tensor, arrays)):
        return np.concatenate(arrays, axis)
    import torch

    is_together = all(is_tensor(array) and array.device == arrays[0].device for array in arrays)
    return torch.cat(list(arrays) if is_together else _alike(arrays), axis)


def stack(arrays: Sequence[Array]) -> Array:
    return concatenate([array[None] for array in arrays], 0)


def where(condition: Array, chosen: Array, otherwise: Array) -> Array:
    """`condition` has the first axes of the other two."""
    condition, chosen, otherwise = _alike([condition, chosen, otherwise])
    condition = condition.reshape(tuple(condition.shape) + (1,) * (chosen.ndim - condition.ndim))
    return chosen.where(condition, otherwise) if is_tensor(chosen) else np.where(condition, chosen, otherwise)


def part_of(array: Array, position: int) -> Array:
    """`array[position]`, in the same memory. On the host, a change to it counts for autograd as none to the others."""
    if is_plain_data(array) and array.device.type == "cpu":
        return as_tensor(array.numpy()[position, ...])
    return array[position, ...]


def take(array: Array, positions: np.ndarray, axis: int) -> Array:
    """A copy of these positions along an axis."""
    return array.index_select(axis, like(positions, array)) if is_tensor(array) else np.take(array, positions, axis)


def full(model: Array, shape: Sequence[int], value: float) -> Array:
    """An array of the kind, dtype and device of `model`."""
    return model.new_full(shape, value) if is_tensor(model) else np.full(shape, value, model.dtype)


def padded(array: Array, axis: int, length: int, value: float) -> Array:
    """`array`, with `value` added to the end of an axis until that has this length."""
    shape = list(array.shape)
    shape[axis] = length - shape[axis]
    return concatenate([array, full(array, shape, value)], axis) if shape[axis] else array


def zeroed(array: Array, keep: Array) -> Array:
    """Zeros where `keep`, which has the array's first axes, is false. A NumPy array may be changed in place."""
    if is_tensor(array) or is_tensor(keep):
        return where(keep, array, full(array, (), 0))
    array[~keep] = 0
    return array


def as_float32(array: Array) -> Array:
    return array.float() if is_tensor(array) else array.astype(np.float32, copy=False)


def as_bool(array: Array) -> Array:
    return array.bool() if is_tensor(array) else array.astype(bool, copy=False)


def as_int64(array: Array) -> Array:
    return array.long() if is_tensor(array) else array.astype(np.int64, copy=False)


def is_floating(array: Array) -> bool:
    return array.is_floating_point() if is_tensor(array) else array.dtype.kind == "f"


def in_dtype_of(model: Array, array: Array) -> Array:
    """What is too large for float16 becomes its largest number, since an infinity times a discount of 0 is NaN."""
    if str(model.dtype) in ("float16", "torch.float16"):
        largest = float(np.finfo(np.float16).max)
        array = array.clip(-largest, largest)
    return array.to(model.dtype) if is_tensor(array) else np.asarray(array, model.dtype)
