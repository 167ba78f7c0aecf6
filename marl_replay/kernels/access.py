"""Loads, stores and copies at addresses. Whoever passes an address keeps the array behind it alive."""

import math
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from marl_replay.kernels.checks import emit_check
from marl_replay.kernels.compiling import helper
from marl_replay.kernels.parameters import ArrayOf, intrinsic, make_array

_INT32 = ir.IntType(32)
_WORD = ir.IntType(64)

unsigned: Any = np.uint64
"""An index of this type needs no test for counting from the end."""

signed: Any = np.int64
"""Around a constant, it spares numba from compiling a helper anew for that one value."""

# Likewise for the two bools.
YES: Any = np.True_
NO: Any = np.False_


@intrinsic
def address_of(_: Any, value: types.Type) -> Any:
    """The address of an array's first element, or of an `Object`."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        is_array = isinstance(value, types.Array)
        pointer = context.make_array(value)(context, builder, args[0]).data if is_array else args[0]
        return builder.ptrtoint(pointer, _WORD)

    return types.int64(value), emit


def _pointer(context: Any, builder: ir.IRBuilder, kind: types.Type, address: ir.Value, writes: bool) -> ir.Value:
    stored = context.get_data_type(kind)
    emit_check(context, builder, address, _WORD(context.get_abi_sizeof(stored)), writes)
    return builder.inttoptr(address, stored.as_pointer())


def _loader(kind: types.Type) -> Any:
    """`load(address)` for one number type, at any alignment."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        return builder.load(_pointer(context, builder, kind, args[0], writes=False), align=1)

    return intrinsic(lambda _, address: (kind(types.int64), emit))


def _storer(kind: types.Type) -> Any:
    """`store(address, value)` for one number type, at any alignment."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        builder.store(args[1], _pointer(context, builder, kind, args[0], writes=True), align=1)

    return intrinsic(lambda _, address, value: (types.void(types.int64, kind), emit))


load_u8 = _loader(types.uint8)
load_i16 = _loader(types.int16)
load_i32 = _loader(types.int32)
load_i64 = _loader(types.int64)
load_f32 = _loader(types.float32)
load_f64 = _loader(types.float64)
store_u8 = _storer(types.uint8)
store_i16 = _storer(types.int16)
store_i32 = _storer(types.int32)
store_i64 = _storer(types.int64)
store_f32 = _storer(types.float32)
store_f64 = _storer(types.float64)


def record_reader(dtype: np.dtype, *, writes: bool) -> Any:
    """`record_at(address)`, which gives the record of this dtype there. `writes` says if its fields get assigned."""
    kind = numba.from_dtype(dtype)

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        return _pointer(context, builder, kind, args[0], writes)

    return intrinsic(lambda _, address: (kind(types.int64), emit))


@intrinsic
def memcpy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        emit_check(context, builder, args[0], args[2], writes=True)
        emit_check(context, builder, args[1], args[2], writes=False)
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2]]
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)  # type: ignore[call-arg]

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def memset(_: Any, target: Any, byte: Any, size: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        emit_check(context, builder, args[0], args[2], writes=True)
        cgutils.memset(builder, builder.inttoptr(args[0], cgutils.voidptr_t), args[2], args[1])

    return types.void(types.int64, types.uint8, types.int64), emit


@helper
def copy(target: int, source: int, size: int) -> None:
    """`memcpy`, without the call for the sizes that fields usually have."""
    if 8 <= size <= 16:
        memcpy(target, source, 8)
        memcpy(target + size - 8, source + size - 8, 8)
    elif size == 4:
        memcpy(target, source, 4)
    elif 32 <= size <= 96:
        middle = (size - 32) >> 1
        memcpy(target, source, 32)
        memcpy(target + middle, source + middle, 32)
        memcpy(target + size - 32, source + size - 32, 32)
    else:
        memcpy(target, source, size)


@helper
def clear(target: int, size: int) -> None:
    """`memset` to zero, without the call for one number."""
    if size == 4 or size == 8:
        store_i32(target, 0)
        store_i32(target + size - 4, 0)
    else:
        memset(target, 0, size)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Ask the processor to fetch a cache line. It is only a hint, so any address is harmless."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        # Locality 2 asks for the second-level cache, which has room for far more misses at once than the first.
        locality = _INT32(2)
        for_reading = _INT32(0)
        of_data = _INT32(1)
        builder.call(function, [builder.inttoptr(args[0], cgutils.voidptr_t), for_reading, locality, of_data])

    return types.void(types.int64), emit


@intrinsic
def fence(_: Any) -> Any:
    """Keep the stores on its two sides in order, and the loads too. See docs/protocol.md."""

    def emit(context: Any, builder: ir.IRBuilder, *_: Any) -> None:
        builder.fence("acq_rel")

    return types.void(), emit


@intrinsic
def swap_if(_: Any, address: Any, expected: Any, new: Any) -> Any:
    """In one step, replace an aligned int64 if it is the expected one. Returns what it was."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        pointer = _pointer(context, builder, types.int64, args[0], writes=True)
        return builder.extract_value(builder.cmpxchg(pointer, args[1], args[2], "seq_cst"), 0)

    return types.int64(types.int64, types.int64, types.int64), emit


def on_stack(dtype: np.dtype, *shape: int) -> Any:
    """A function that gives a kernel zeros of this dtype and shape. Their strides are then constants to it."""
    kind = ArrayOf(dtype, len(shape)).numba_type()
    nbytes = math.prod(shape) * dtype.itemsize
    strides = np.empty(shape, dtype).strides

    def emit(context: Any, builder: ir.IRBuilder, *_: Any) -> ir.Value:
        room = cgutils.alloca_once(builder, ir.IntType(8), nbytes)
        room.align = 64
        cgutils.memset(builder, room, _WORD(nbytes), 0)
        return make_array(context, builder, kind, room, [*map(_WORD, shape)], [*map(_WORD, strides)])

    return intrinsic(lambda _: (kind(), emit))
