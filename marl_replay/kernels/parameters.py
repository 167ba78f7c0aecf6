"""The types of a kernel's parameters, which are written as ordinary annotations.

A kernel takes `int`, `float`, `bool`, arrays annotated with `ArrayOf`, subclasses of `Bound`, and `Object`.
"""

import ctypes
import functools
from dataclasses import dataclass
from typing import Annotated, Any, NoReturn, Self, TypeAlias, get_args, get_origin

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import NativeValue, infer_getattr, lower_getattr_generic, models, register_model, unbox

_WORD = ir.IntType(64)
_NUMBERS = {int: types.int64, float: types.float64, bool: types.boolean}


@dataclass(frozen=True)
class ArrayOf:
    """An array of this dtype and number of axes. It is C-contiguous, unless it is `strided`."""

    dtype: Any
    ndim: int = 1
    strided: bool = False

    def numba_type(self) -> types.Array:
        return types.Array(numba.from_dtype(np.dtype(self.dtype)), self.ndim, "A" if self.strided else "C")

    def accepts(self, value: object) -> bool:
        if not isinstance(value, np.ndarray):
            return False
        return value.dtype == self.dtype and value.ndim == self.ndim and (self.strided or value.flags.c_contiguous)


class _ObjectType(types.Opaque):
    """A Python object as it is. `id` would do, but it calls every audit hook, and importing torch installs one."""


_OBJECT = _ObjectType("Python object")
register_model(_ObjectType)(models.OpaqueModel)
unbox(_ObjectType)(lambda _, value, __: NativeValue(value))

Bytes: TypeAlias = Annotated[np.ndarray, ArrayOf(np.uint8)]
Integers: TypeAlias = Annotated[np.ndarray, ArrayOf(np.int64)]
Strided: TypeAlias = Annotated[np.ndarray, ArrayOf(np.int64, strided=True)]
"""Integers, such as one field of an array with named fields."""

Floats: TypeAlias = Annotated[np.ndarray, ArrayOf(np.float64)]

Object: TypeAlias = Annotated[Any, "object"]
"""Any Python object. The kernel may take its address, and the caller keeps it alive."""

Parts: TypeAlias = Annotated[Any, "parts"]
"""The arrays into which another argument is cut. Only the checked mode looks: no access may cross their ends."""

Record: TypeAlias = Any
"""One element of an array with named fields. Assigning to a field changes the array."""

Records: TypeAlias = Any
"""An array with named fields. In a kernel, `records.name` is that field of all of them."""

intrinsic: Any = numba.extending.intrinsic
"""What it decorates takes a typing context first, which its callers do not pass. So mypy must not check them."""


class Bound(int):
    """Named arrays and numbers that are checked once, and then reach kernels as one address.

    A subclass lists its fields as annotations, and a kernel reads them as attributes. The fields cannot be
    replaced, but the arrays' contents can change. `owners` are further arrays, whose addresses the fields hold.
    """

    owners: tuple[np.ndarray, ...]

    def __new__(cls, *owners: np.ndarray, **fields: Any) -> Self:
        words: list[int] = []
        for name, annotation in cls.__annotations__.items():
            check_type(f"{cls.__name__}.{name}", annotation, fields[name])
            words += _as_words(annotation, fields[name])
        buffer = (ctypes.c_int64 * len(words))(*words)
        bound = super().__new__(cls, ctypes.addressof(buffer))
        vars(bound).update(fields, owners=owners, _buffer=buffer)
        return bound

    def __init__(self, *owners: np.ndarray, **fields: Any) -> None:
        super().__init__()

    def replaced(self, *owners: np.ndarray, **changes: Any) -> Self:
        """A new one, with some fields changed, and with other owners if any are given."""
        fields = {name: vars(self)[name] for name in type(self).__annotations__}
        return type(self)(*(owners or self.owners), **{**fields, **changes})

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"{name} is bound. Use replaced({name}=...).")

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(f"A {type(self).__name__} holds addresses, so it cannot be pickled or copied.")


def _as_words(annotation: Any, value: Any) -> list[int]:
    if isinstance(value, np.ndarray):
        return [value.ctypes.data, *value.shape, *value.strides]
    if annotation is float:
        return [int(np.float64(value).view(np.int64))]
    return [int(value)]


def check_type(name: str, annotation: Any, value: object) -> None:
    if annotation in (Object, Parts):
        return
    if get_origin(annotation) is Annotated:
        right = get_args(annotation)[1].accepts(value)
    elif annotation in _NUMBERS:
        right = np.isscalar(value) and np.can_cast(np.asarray(value).dtype, annotation)
    else:
        right = isinstance(value, annotation)
    if not right:
        raise TypeError(f"{name} must be {annotation}, but is {value!r}.")


class _BoundType(types.Type):
    """To a kernel, a `Bound` is a pointer to the words that `_as_words` gave for its fields."""

    def __init__(self, name: str, fields: tuple[tuple[str, types.Type], ...]) -> None:
        self.fields = fields
        super().__init__(name)

    @property
    def key(self) -> object:
        return self.name, self.fields


@functools.cache
def numba_type(annotation: Any) -> types.Type:
    if annotation in (Object, Parts):
        return _OBJECT
    if get_origin(annotation) is Annotated:
        return get_args(annotation)[1].numba_type()
    if annotation in _NUMBERS:
        return _NUMBERS[annotation]
    fields = tuple((name, numba_type(kind)) for name, kind in annotation.__annotations__.items())
    return _BoundType(annotation.__name__, fields)


register_model(_BoundType)(models.OpaqueModel)


@unbox(_BoundType)
def _unbox_bound(kind: _BoundType, value: ir.Value, unboxer: Any) -> NativeValue:
    return NativeValue(unboxer.pyapi.long_as_voidptr(value))


@infer_getattr
class _BoundFields(AttributeTemplate):
    key = _BoundType

    def generic_resolve(self, kind: _BoundType, name: str) -> types.Type | None:  # type: ignore[override]
        return dict(kind.fields).get(name)


@lower_getattr_generic(_BoundType)
def _read_field(context: Any, builder: ir.IRBuilder, kind: _BoundType, pointer: ir.Value, name: str) -> ir.Value:
    first = 0
    for field_name, field in kind.fields:
        size = 1 + 2 * getattr(field, "ndim", 0)
        if field_name == name:
            break
        first += size
    start = builder.bitcast(pointer, _WORD.as_pointer())
    words = [builder.load(builder.gep(start, [_WORD(first + i)])) for i in range(size)]
    for word in words:  # No store changes these, so the compiler need not read them again after one.
        word.set_metadata("invariant.load", builder.module.add_metadata([]))

    if isinstance(field, types.Array):
        data = builder.inttoptr(words[0], cgutils.voidptr_t)
        return make_array(context, builder, field, data, words[1 : 1 + field.ndim], words[1 + field.ndim :])
    if isinstance(field, _BoundType):
        return builder.inttoptr(words[0], cgutils.voidptr_t)
    if field == types.float64:
        return builder.bitcast(words[0], ir.DoubleType())
    return context.cast(builder, words[0], types.int64, field)


def make_array(
    context: Any, builder: ir.IRBuilder, kind: types.Array, start: ir.Value, shape: list[Any], strides: list[Any]
) -> ir.Value:
    """Emit an array over memory that something else owns."""
    array = context.make_array(kind)(context, builder)
    data = builder.bitcast(start, array.data.type)
    itemsize = context.get_abi_sizeof(context.get_data_type(kind.dtype))
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=itemsize, meminfo=None)
    return array._getvalue()  # noqa: SLF001  Numba's extension API has no other name for it.
