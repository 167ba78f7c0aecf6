"""What compiled code is made of. See "Kernels" in docs/architecture.md.

Kernels work on bytes, so one compilation serves every space. An address is a plain integer.
"""

from marl_replay.kernels.access import (
    address_of,
    copy,
    fence,
    load_f32,
    load_f64,
    load_i64,
    load_u8,
    memcpy,
    memset,
    on_stack,
    prefetch,
    record_reader,
    signed,
    store_f32,
    store_i32,
    store_i64,
    store_u8,
    unsigned,
)
from marl_replay.kernels.checks import CHECKED
from marl_replay.kernels.compiling import helper, kernel, long_kernel, shared_helper
from marl_replay.kernels.numbers import load_number, number_code, size_of_number
from marl_replay.kernels.object_layout import C_CONTIGUOUS, offsets_are_right
from marl_replay.kernels.objects import (
    array_at,
    as_float,
    as_int,
    clear_error,
    dict_item,
    dict_size,
    error_occurred,
    object_at,
)
from marl_replay.kernels.parameters import ArrayOf, Bound, Bytes, Floats, Integers, Object, Parts, Record, Records

__all__ = [
    "CHECKED",
    "C_CONTIGUOUS",
    "ArrayOf",
    "Bound",
    "Bytes",
    "Floats",
    "Integers",
    "Object",
    "Parts",
    "Record",
    "Records",
    "address_of",
    "array_at",
    "as_float",
    "as_int",
    "clear_error",
    "copy",
    "dict_item",
    "dict_size",
    "error_occurred",
    "fence",
    "helper",
    "kernel",
    "load_f32",
    "load_f64",
    "load_i64",
    "load_number",
    "load_u8",
    "long_kernel",
    "memcpy",
    "memset",
    "number_code",
    "object_at",
    "offsets_are_right",
    "on_stack",
    "prefetch",
    "record_reader",
    "shared_helper",
    "signed",
    "size_of_number",
    "store_f32",
    "store_i32",
    "store_i64",
    "store_u8",
    "unsigned",
]
