"""Reading Python objects from a kernel, which must hold the GIL. An object is its address, and 0 is none."""

from typing import Any

from numba import types

from marl_replay.kernels.access import record_reader
from marl_replay.kernels.object_layout import ARRAY, DTYPE, OBJECT

object_at = record_reader(OBJECT, writes=False)
array_at = record_reader(ARRAY, writes=False)
dtype_at = record_reader(DTYPE, writes=False)

dict_item: Any = types.ExternalFunction("PyDict_GetItem", types.int64(types.int64, types.int64))
dict_size: Any = types.ExternalFunction("PyDict_Size", types.int64(types.int64))
list_item: Any = types.ExternalFunction("PyList_GetItem", types.int64(types.int64, types.int64))
as_int: Any = types.ExternalFunction("PyLong_AsLongLong", types.int64(types.int64))
as_float: Any = types.ExternalFunction("PyFloat_AsDouble", types.float64(types.int64))
error_occurred: Any = types.ExternalFunction("PyErr_Occurred", types.int64())
clear_error: Any = types.ExternalFunction("PyErr_Clear", types.void())
