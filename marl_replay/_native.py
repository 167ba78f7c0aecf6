"""What compiled kernels are made of: the decorators, and loads, stores and copies at raw addresses.

Kernels work on bytes, so one compilation serves every space. An address is a plain integer, and whoever
passes one keeps the array behind it alive.
"""

import functools
import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they go without numba's reference counting.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_BYTES = ir.IntType(8).as_pointer()
_INT32 = ir.IntType(32)

# Numba renews a cached kernel only when the kernel's own file changes. These files hold the constants and
# helpers that kernels elsewhere compile in, so their digest goes into every cache entry's name.
_COMPILED_IN = ("_native.py", "store/rows.py", "store/commit.py", "sampling/picks.py", "sampling/catalog.py")
_DIGEST = zlib.crc32(b"".join((Path(__file__).parent / name).read_bytes() for name in _COMPILED_IN))


def _compile(function: Any, nogil: bool) -> Any:
    function.__qualname__ += f"_{_DIGEST:08x}"
    try:
        return numba.njit(cache=True, nogil=nogil, **_OPTIONS)(function)
    except RuntimeError:  # Neither the package nor the user's cache folder can be written.
        return numba.njit(nogil=nogil, **_OPTIONS)(function)


def kernel(function: _Function) -> _Function:
    """Compile a short function. It keeps the GIL: winning it back would cost more than the call."""
    return _compile(function, nogil=False)


def long_kernel(function: _Function) -> _Function:
    """Compile a function that may run long, and lets other threads run meanwhile."""
    return _compile(function, nogil=True)


def helper(function: _Function) -> _Function:
    """Compile a function into the kernels that call it."""
    options = {"forceinline": True, "no_cpython_wrapper": True, **_OPTIONS}
    return numba.njit(**options)(function)


class _Borrowed(types.Opaque):
    """A Python object as it is. `id` would do, but calls every audit hook, and importing torch installs one."""


OBJECT = _Borrowed("borrowed object")
register_model(_Borrowed)(models.OpaqueModel)
unbox(_Borrowed)(lambda _, value, __: NativeValue(value))


def _address_of(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.ptrtoint(args[0], ir.IntType(64))

    return types.int64(OBJECT), emit


address_of: Any = intrinsic(_address_of)


class Direct:
    """A kernel of one signature, which may hold `OBJECT`s. `call` does not check its arguments' types."""

    def __init__(self, signature: tuple[Any, ...], function: Callable[..., Any]) -> None:
        self._signature = signature
        self._kernel: Any = kernel(function)

    @functools.cached_property
    def call(self) -> Callable[..., int]:
        return self._kernel.compile(self._signature)


def direct(*signature: Any) -> Callable[[Callable[..., Any]], Direct]:
    return functools.partial(Direct, signature)


def _accessors(kind: Any) -> tuple[Any, Any]:
    """`load(address)` and `store(address, value)` for one number type, at any alignment."""

    def pointer(context: Any, builder: Any, address: Any) -> Any:
        return builder.inttoptr(address, context.get_value_type(kind).as_pointer())

    def load(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            return builder.load(pointer(context, builder, args[0]), align=1)

        return kind(types.int64), emit

    def store(_: Any, address: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
            builder.store(args[1], pointer(context, builder, args[0]), align=1)

        return types.void(types.int64, kind), emit

    return intrinsic(load), intrinsic(store)


load_u8, store_u8 = _accessors(types.uint8)
load_i16, _ = _accessors(types.int16)
load_i32, store_i32 = _accessors(types.int32)
load_i64, store_i64 = _accessors(types.int64)
load_f32, store_f32 = _accessors(types.float32)
load_f64, store_f64 = _accessors(types.float64)


def _memcpy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        to, start = (builder.inttoptr(address, _BYTES) for address in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


def _memset(_: Any, target: Any, byte: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(args[0], _BYTES), args[2], args[1])

    return types.void(types.int64, types.uint8, types.int64), emit


def _prefetch(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [_BYTES, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        # Locality 2 asks for the second-level cache, which has room for far more misses at once than the first.
        # Zen 5's first level has enough, and locality 3 saves the second trip.
        _, processor, _ = context.codegen().magic_tuple()
        read, locality, data = _INT32(0), _INT32(3 if processor == "znver5" else 2), _INT32(1)
        builder.call(function, [builder.inttoptr(args[0], _BYTES), read, locality, data])

    return types.void(types.int64), emit


def _fence(_: Any) -> Any:
    def emit(context: Any, builder: Any, *_: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


memcpy: Any = intrinsic(_memcpy)
memset: Any = intrinsic(_memset)
prefetch: Any = intrinsic(_prefetch)  # Only a hint: any address is harmless.
fence: Any = intrinsic(_fence)
unsigned: Any = np.uint64  # Such an index needs no check for counting from the end.


def on_stack(*shape: int) -> Any:
    """A function that gives a kernel int64 zeros of this shape. Their place and strides are then constants to it."""
    kind, word = types.Array(types.int64, len(shape), "C"), ir.IntType(64)

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        room = cgutils.alloca_once(builder, word, math.prod(shape))
        room.align = 64
        cgutils.memset(builder, room, word(8 * math.prod(shape)), 0)
        array, strides = context.make_array(kind)(context, builder), np.empty(shape, np.int64).strides
        sizes, steps = [*map(word, shape)], [*map(word, strides)]
        context.populate_array(array, data=room, shape=sizes, strides=steps, itemsize=8, meminfo=None)
        return array._getvalue()

    return intrinsic(lambda _: (kind(), emit))


@helper
def copy(target: int, source: int, size: int) -> None:
    """`memcpy`, without the call for the sizes that fields usually have."""
    if size == 8:
        memcpy(target, source, 8)
    elif 32 <= size <= 96:
        middle = (size - 32) >> 1
        memcpy(target, source, 32)
        memcpy(target + middle, source + middle, 32)
        memcpy(target + size - 32, source + size - 32, 32)
    else:
        memcpy(target, source, size)


FLOAT, SIGNED, UNSIGNED = 0x100, 0x200, 0x400


def number_code(dtype: np.dtype) -> int:
    """How `load_number` reads this dtype: its kind, plus its size in bytes."""
    return {"f": FLOAT, "i": SIGNED}.get(dtype.kind, UNSIGNED) + dtype.itemsize


@helper
def load_number(address: int, code: int) -> float:
    """A number of any dtype, for range checks. Of a float16 it tells only zero, finite or infinite."""
    if code == SIGNED + 8 or code == UNSIGNED + 8:
        return float(load_i64(address))
    if code == FLOAT + 4:
        return float(load_f32(address))
    if code == FLOAT + 8:
        return load_f64(address)
    if code == FLOAT + 2:
        magnitude = load_i16(address) & 0x7FFF
        return np.inf if magnitude >= 0x7C00 else float(magnitude)
    size = code & 0xFF
    whole = load_i32(address) if size == 4 else load_i16(address) if size == 2 else load_u8(address)
    span = 1 << 8 * size
    whole &= span - 1
    return float(whole - span if code & SIGNED and 2 * whole >= span else whole)
