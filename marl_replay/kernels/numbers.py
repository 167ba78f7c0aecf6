"""Reading and writing a number whose dtype is known only when the kernel runs."""

import numpy as np

from marl_replay.kernels.access import (
    load_f32,
    load_f64,
    load_i16,
    load_i32,
    load_i64,
    load_u8,
    store_f32,
    store_f64,
    store_i16,
    store_i32,
    store_i64,
    store_u8,
)
from marl_replay.kernels.compiling import helper

_FLOAT = 0x100
_SIGNED = 0x200
_UNSIGNED = 0x400
_BOOL = 0x800


def number_code(dtype: np.dtype) -> int:
    """How `load_number` reads this dtype: its kind, plus its size in bytes. It is never 0."""
    return {"f": _FLOAT, "i": _SIGNED, "b": _BOOL}.get(dtype.kind, _UNSIGNED) + dtype.itemsize


@helper
def size_of_number(code: int) -> int:
    return code & 0xFF


@helper
def load_number(address: int, code: int) -> float:
    """A number of any dtype, for range checks. Of a float16 it tells only zero, finite or infinite."""
    if code == _SIGNED + 8 or code == _UNSIGNED + 8:
        return float(load_i64(address))
    if code == _FLOAT + 4:
        return float(load_f32(address))
    if code == _FLOAT + 8:
        return load_f64(address)
    if code == _FLOAT + 2:
        magnitude = load_i16(address) & 0x7FFF
        return np.inf if magnitude >= 0x7C00 else float(magnitude)
    size = size_of_number(code)
    whole = load_i32(address) if size == 4 else load_i16(address) if size == 2 else load_u8(address)
    span = 1 << 8 * size
    whole &= span - 1
    return float(whole - span if code & _SIGNED and 2 * whole >= span else whole)


@helper
def is_exact_as_float(code: int) -> bool:
    """Whether `load_number` and `store_number` are exact for all numbers of this dtype below 2**53."""
    return code != _FLOAT + 2 and code != _UNSIGNED + 8


@helper
def store_number(address: int, code: int, number: float) -> bool:
    """Returns whether the dtype can hold a number that is below 2**53 or NaN. A float may be rounded."""
    if code == _FLOAT + 8:
        store_f64(address, number)
        return True
    if code == _FLOAT + 4:
        store_f32(address, number)
        return True
    if number != number:
        return False
    whole = int(number)
    size = size_of_number(code)
    if size == 8:
        store_i64(address, whole)
        return whole == number
    if size == 4:
        store_i32(address, whole)
    elif size == 2:
        store_i16(address, whole)
    else:
        store_u8(address, whole)
    span = 2 if code & _BOOL else 1 << 8 * size
    lowest = -(span >> 1) if code & _SIGNED else 0
    return whole == number and lowest <= whole < lowest + span
