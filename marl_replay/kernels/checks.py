"""The checked mode, which the environment variable MARL_REPLAY_CHECKED=1 turns on.

Each call's argument types are then verified, and each index is tested against its array's shape. Each load, store
and copy at an address must lie within one *owner*: an array or object that the call was given. A fault is an
`IndexError` instead of a crash or a wrong batch. Calls take turns, and are many times slower.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types

from marl_replay.kernels.object_layout import ARRAY, read_record
from marl_replay.kernels.parameters import ArrayOf, Bound, Object, Parts, check_type, intrinsic, make_array

CHECKED = os.environ.get("MARL_REPLAY_CHECKED", "0") not in ("", "0")

_OWNER = np.dtype([("start", np.int64), ("stop", np.int64), ("writable", np.int64)])
_Owner = tuple[int, int, bool]

# Where the running call's owners are, and how many. Kernels find this by name, so that they can be cached.
_SYMBOL = "marl_replay_owners"
_current = (ctypes.c_int64 * 2)()
binding.add_symbol(_SYMBOL, ctypes.addressof(_current))
_turn = threading.RLock()
if CHECKED and hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_turn.acquire, after_in_parent=_turn.release, after_in_child=_turn.release)


def checked(run: Callable[..., Any], name: str, parameters: dict[str, Any]) -> Callable[..., Any]:
    """`run`, with its arguments verified and announced as the owners."""

    def call(*arguments: Any) -> Any:
        owners: list[_Owner] = []
        parts: list[_Owner] = []
        for (parameter, annotation), value in zip(parameters.items(), arguments, strict=True):
            check_type(f"{parameter} of {name}", annotation, value)
            if annotation == Parts:
                parts += map(_extent, value)
            else:
                owners += _object_extents(value, set()) if annotation == Object else _extents(value)
        table = np.array([*parts, *(owner for owner in owners if not _is_cut(owner, parts))], _OWNER)
        with _turn:
            _current[:] = [table.ctypes.data, len(table)]
            return run(*arguments)

    return call


def _is_cut(owner: _Owner, parts: Sequence[_Owner]) -> bool:
    return any(owner[0] <= start < stop <= owner[1] for start, stop, _ in parts)


def _extent(array: np.ndarray) -> _Owner:
    start, stop = getattr(np.lib, "array_utils", np).byte_bounds(array)  # NumPy 1 has it at the top.
    return start, stop if array.size else start, array.flags.writeable


def _extents(value: object) -> Iterator[_Owner]:
    if isinstance(value, np.ndarray):
        yield _extent(value)
    elif isinstance(value, Bound):
        for part in (*value.owners, *vars(value).values()):
            yield from _extents(part)


def _object_extents(value: Any, seen: set[int]) -> Iterator[_Owner]:
    """An object may be read, and so may an array's shape, dtype and data, and what a dict, a list or a tuple holds."""
    if id(value) in seen:
        return
    seen.add(id(value))
    yield id(value), id(value) + type(value).__basicsize__, False
    if isinstance(value, np.ndarray):
        shape = int(read_record(id(value), ARRAY)["shape"])
        yield shape, shape + 8 * value.ndim, False
        yield *_extent(value)[:2], False
        for part in (value.dtype, *(value.flat if value.dtype == object else ())):
            yield from _object_extents(part, seen)
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _object_extents(part, seen)


@intrinsic
def _owners(_: Any) -> Any:
    kind = ArrayOf(_OWNER).numba_type()
    word = ir.IntType(64)

    def emit(context: Any, builder: ir.IRBuilder, *_: Any) -> ir.Value:
        current = ir.GlobalVariable(builder.module, ir.ArrayType(word, 2), _SYMBOL)
        address, count = (builder.load(builder.gep(current, [word(0), word(i)])) for i in range(2))
        start = builder.inttoptr(address, word.as_pointer())
        return make_array(context, builder, kind, start, [count], [word(_OWNER.itemsize)])

    return kind(), emit


def _require_owner(address: int, size: int, writes: bool) -> None:
    if size == 0:
        return
    for owner in _owners():
        if owner.start <= address and 0 < size <= owner.stop - address and (owner.writable or not writes):
            return
    raise IndexError("A kernel read or wrote at an address that none of its arguments owns.")


def emit_check(context: Any, builder: ir.IRBuilder, address: ir.Value, size: ir.Value, writes: bool) -> None:
    """In the checked mode, emit the test of one access."""
    if CHECKED:
        signature = types.void(types.int64, types.int64, types.boolean)
        context.compile_internal(builder, _require_owner, signature, [address, size, ir.IntType(1)(writes)])
