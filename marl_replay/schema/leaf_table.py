"""A table of leaves, by which a kernel checks a caller's value, casts it and copies it to its places.

A *form* is one way to give a value: dicts, tuples and lists, with a `Place` for each leaf. A *field* is the forms that
one value may have. The kernel takes only what the general checks would take, with the same result. It declines
anything else, and those checks then do the work and word the refusal.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

import numpy as np

from marl_replay.kernels import (
    ArrayOf,
    Bound,
    Known,
    Record,
    Strided,
    copy,
    dict_item,
    helper,
    is_dict,
    is_exact_as_float,
    known_objects,
    large_helper,
    list_item,
    load_f32,
    load_f64,
    load_i64,
    load_number,
    load_u8,
    memcpy,
    memset,
    number_code,
    numbers_of,
    object_at,
    offsets_are_right,
    part_of_kernel,
    size_of,
    size_of_number,
    store_f32,
    store_f64,
    store_i64,
    store_number,
    store_u8,
    tuple_item,
    unsigned,
)
from marl_replay.schema.trees import Tree

DECLINED = -1
NO_ROWS = -1
"""As a number of rows: the value has no axis for them, and goes into one."""

# The kinds of node.
_LEAF = 0
_DICT = 1
_TUPLE = 2  # A list will do too.
_LIST = 3

_NODE = np.dtype(
    [
        ("kind", np.int64),
        ("stop", np.int64),  # The nodes beneath it end here.
        ("parent", np.int64),
        ("key", np.int64),  # The address of its key in the parent, or its position there.
        ("size", np.int64),  # Its children, or for a leaf the numbers of one row.
        ("found", np.int64),  # The object that the present call has for it.
        # The rest is for leaves.
        ("code", np.int64),
        ("target", np.int64),  # The address of the first row.
        ("stride", np.int64),
        ("entries", np.int64),  # A value has so many along its first axis for each row.
        ("copies", np.int64),  # A row has so many, side by side.
        ("shape", np.int64),  # The address of a row's.
        ("ndim", np.int64),
        ("fixed_ndim", np.int64),  # If less than ndim, the axes after these hold one number, so any such will do.
        ("is_choice", np.int64),
        ("highest", np.int64),
    ],
    align=True,
)
_WORDS_PER_NODE = _NODE.itemsize // 8
FIELD = np.dtype([("first", np.int64), ("stop", np.int64)], align=True)
"""The nodes of its forms."""
Fields: TypeAlias = Annotated[np.ndarray, ArrayOf(FIELD)]

_FLOAT32 = number_code(np.dtype(np.float32))
_FLOAT64 = number_code(np.dtype(np.float64))
_BOOL = number_code(np.dtype(bool))
_FOREIGN = 1 << 16  # In the code of a dtype that no value is copied into.
_LOW_BITS = 0x7F7F7F7F7F7F7F7F
_LOWEST_BITS = 0x0101010101010101
_EXACT_BELOW = float(2**53)
_MOST_CAST_ONE_BY_ONE = 512  # Of a row. NumPy is faster for more.


@dataclasses.dataclass(frozen=True, eq=False)
class Place:
    """Where a leaf goes.

    Attributes:
        rows: `[rows, *shape]`, in which each row is contiguous.
        agent_axis: a row's first axis is the agents'.
        for_all: a row's first axis is the agents', but the value has none. Each of them gets it.
        is_flat: a row's first axis is the agents', but the value has that and the rows as one axis.
        is_choice: any number but 0 stands for true.
        highest: unless it is 0, the numbers must be from 0 to this.
    """

    rows: np.ndarray
    agent_axis: bool = False
    for_all: bool = False
    is_flat: bool = False
    is_choice: bool = False
    highest: int = 0


class LeafTable(Bound):
    known: Known
    nodes: Annotated[np.ndarray, ArrayOf(_NODE)]
    chosen: Strided  # For each row, its number in an array that has a row for every lane.
    is_usable: bool  # Otherwise no kernel may read an object.


class LeafTableBuilder:
    def __init__(self) -> None:
        self._nodes: list[tuple[int, ...]] = []
        self._keys: list[Any] = []
        self._shapes: dict[tuple[int, ...], np.ndarray] = {}
        self._owners: list[np.ndarray] = []

    def field(self, *forms: Tree) -> tuple[int, int]:
        """A `FIELD`. Its forms are tried in this order."""
        first = len(self._nodes)
        for form in forms:
            self._add(form, parent=-1, key=0)
        return first, len(self._nodes)

    def address_of_key(self, key: Any) -> int:
        self._keys.append(key)
        return id(key)

    def _add(self, form: Tree, parent: int, key: int) -> None:
        number = len(self._nodes)
        if isinstance(form, Place):
            self._nodes.append((_LEAF, number + 1, parent, key, *self._leaf(form)))
            return
        self._nodes.append(())
        kind = _DICT if isinstance(form, dict) else _TUPLE if isinstance(form, tuple) else _LIST
        for position, child in enumerate(form):
            if kind == _DICT:
                self._add(form[child], number, self.address_of_key(child))
            else:
                self._add(child, number, position)
        node = (kind, len(self._nodes), parent, key, len(form))
        self._nodes[number] = node + (0,) * (_WORDS_PER_NODE - len(node))

    def _leaf(self, place: Place) -> Sequence[int]:
        """A node's words from `size` on."""
        rows = place.rows
        shape = rows.shape[1 + (place.for_all or place.is_flat) :]
        entries = rows.shape[1] if place.is_flat else 1
        is_one_number = math.prod(shape[place.agent_axis :]) == 1
        self._owners.append(rows)
        words = {
            "size": entries * math.prod(shape),
            "found": 0,
            "code": number_code(rows.dtype) | _FOREIGN * (not rows.dtype.isnative or rows.dtype.itemsize > 8),
            "target": rows.ctypes.data,
            "stride": rows.strides[0],
            "entries": entries,
            "copies": rows.shape[1] if place.for_all else 1,
            "shape": self._shapes.setdefault(shape, np.array(shape, np.int64)).ctypes.data,
            "ndim": len(shape),
            "fixed_ndim": int(place.agent_axis) if is_one_number else len(shape) + 1,
            "is_choice": place.is_choice,
            "highest": place.highest,
        }
        return list(words.values())

    def table(self, chosen: np.ndarray | None = None) -> LeafTable:
        return LeafTable(
            *self._owners,
            *self._shapes.values(),
            np.fromiter(self._keys, object),
            known=known_objects(),
            nodes=np.array(self._nodes, _NODE),
            chosen=np.zeros(0, np.int64) if chosen is None else chosen,
            is_usable=offsets_are_right(),
        )


@helper
def _has_shape(node: Record, ndim: int, shape: int) -> bool:
    is_one_number = node.fixed_ndim <= node.ndim
    if ndim < node.fixed_ndim if is_one_number else ndim != node.ndim:
        return False
    for axis in range(ndim):
        if load_i64(shape + 8 * axis) != (load_i64(node.shape + 8 * axis) if axis < node.fixed_ndim else 1):
            return False
    return True


@helper
def _are_bools(node: Record, code: int) -> bool:
    return (size_of_number(code) == 1) & ((node.is_choice != 0) | ((code == _BOOL) & (node.code == _BOOL)))


@helper
def _put_bools(target: int, source: int, size: int) -> None:
    """True for each byte that is not 0, eight at a time. The last eight overlap those before."""
    for i in range(size if size < 8 else 0):
        store_u8(target + i, load_u8(source + i) != 0)
    for start in range(0, 0 if size < 8 else size, 8):
        offset = min(start, size - 8)
        word = load_i64(source + offset)
        store_i64(target + offset, ((word | (word & _LOW_BITS) + _LOW_BITS) >> 7) & _LOWEST_BITS)


@helper
def _put_row(node: Record, target: int, source: int, code: int) -> bool:
    size = node.size
    width = size_of_number(code)
    if _are_bools(node, code):
        _put_bools(target, source, size)
        return True
    if code == node.code and not node.highest:
        copy(target, source, size * width)
        return True
    if code == _FLOAT32 and node.code == _FLOAT64:
        for i in range(size):
            store_f64(target + 8 * i, load_f32(source + 4 * i))
        return True
    if code == _FLOAT64 and node.code == _FLOAT32:
        overflows = False
        for i in range(size):
            double = load_f64(source + 8 * i)
            store_f32(target + 4 * i, double)
            overflows |= (abs(np.float32(double)) == np.inf) & (abs(double) != np.inf)
        return not overflows

    is_exact = is_exact_as_float(code) and is_exact_as_float(node.code)
    if size > _MOST_CAST_ONE_BY_ONE or node.code & _FOREIGN or not is_exact:
        return False
    for i in range(size):
        number = load_number(source + i * width, code)
        if node.is_choice:
            number = 1.0 if number != 0 else 0.0
        if node.highest and not 0 <= number <= node.highest:
            return False
        if abs(number) >= _EXACT_BELOW or not store_number(target + i * size_of_number(node.code), node.code, number):
            return False
    return True


@part_of_kernel
def _put_leaf(table: LeafTable, node: Record, value: int, first_row: int, rows: int, all_rows: int) -> bool:
    code, data, ndim, shape = numbers_of(table.known, value)
    has_all_rows = False
    if rows != NO_ROWS:
        if not ndim:
            return False
        has_all_rows = load_i64(shape) != rows * node.entries
        if has_all_rows and load_i64(shape) != all_rows:
            return False
        ndim -= 1
        shape += 8
    if not code or not _has_shape(node, ndim, shape):
        return False
    given_nbytes = node.size * size_of_number(code)
    nbytes = node.size * size_of_number(node.code)
    # The commonest cases have loops of their own, which are a quarter faster.
    if code == node.code and node.copies == 1 and not (has_all_rows or node.highest):
        target = node.target + first_row * node.stride
        stride = node.stride
        if _are_bools(node, code):
            for row in range(abs(rows)):
                _put_bools(target + row * stride, data + row * nbytes, nbytes)
        else:
            for row in range(abs(rows)):
                copy(target + row * stride, data + row * nbytes, nbytes)
        return True
    for row in range(abs(rows)):
        target = node.target + (first_row + row) * node.stride
        source = data + (table.chosen[row] if has_all_rows else row) * given_nbytes
        if not _put_row(node, target, source, code):
            return False
        for twin in range(1, node.copies):
            memcpy(target + twin * nbytes, target, nbytes)
    return True


@large_helper
def put_field(table: LeafTable, field: Record, value: int, first_row: int, rows: int, all_rows: int) -> int:
    """Copy a value into so many rows of its places. Returns the number of its form, or `DECLINED`.

    An array may have `all_rows` rows instead, of which the table's `chosen` are read.
    """
    known = table.known
    nodes = table.nodes
    form = 0
    root = field.first
    number = root
    while number < field.stop:
        node = nodes[unsigned(number)]
        found = value
        if number != root:
            parent = nodes[unsigned(node.parent)]
            if parent.kind == _DICT:
                found = dict_item(parent.found, node.key)
            elif object_at(parent.found).type == known.tuple_type:
                found = tuple_item(parent.found, node.key)
            else:
                found = list_item(parent.found, node.key)

        if not found:
            fits = False
        elif node.kind == _LEAF:
            fits = _put_leaf(table, node, found, first_row, rows, all_rows)
        else:
            kind = object_at(found).type
            is_sequence = kind == known.list_type or (kind == known.tuple_type and node.kind == _TUPLE)
            fits = (is_dict(known, found) if node.kind == _DICT else is_sequence) and size_of(found) == node.size
            node.found = found

        number += 1
        if not fits:
            form += 1
            root = nodes[unsigned(root)].stop
            number = root
        elif number == nodes[unsigned(root)].stop:
            return form
    return DECLINED


@large_helper
def clear_field(table: LeafTable, field: Record, row: int) -> None:
    """Put zeros into one row of the places of a field's first form."""
    for number in range(field.first, table.nodes[field.first].stop if field.first < field.stop else 0):
        node = table.nodes[number]
        memset(node.target + row * node.stride, 0, node.copies * node.size * size_of_number(node.code))
