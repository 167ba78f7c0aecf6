"""The decorators that compile a function, and the name under which numba caches the result."""

import functools
import os
import pickle
import re
import sys
import types
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

from marl_replay.common import cached_property
from marl_replay.kernels.checks import CHECKED, checked
from marl_replay.kernels.parameters import numba_type

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they go without numba's reference counting.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True, "boundscheck": CHECKED}
_HELPER_OPTIONS = {**_OPTIONS, "no_cpython_wrapper": True}
_MANY_ITEMS = 1 << 15
_IMPORT = re.compile(r"^from (marl_replay\.[\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)

if hasattr(os, "register_at_fork"):  # A child must not inherit the compiler's lock from another thread.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


class Kernel(Generic[_Parameters, _Result]):
    """A function that Python calls as `kernel.run(...)`. It is compiled on first use, for its annotations.

    `run` takes its arguments by position and trusts their types, except in the checked mode.
    """

    def __init__(self, function: Callable[_Parameters, _Result], releases_gil: bool) -> None:
        self.function = function
        self._releases_gil = releases_gil
        self._dispatchers: list[object] = []
        """They own the machine code. Threads that call first at the same moment make one each."""

    @cached_property
    def run(self) -> Callable[_Parameters, _Result]:
        return self._compile(self._releases_gil)

    def run_for(self, size: int) -> Callable[_Parameters, _Result]:
        """`run`, for a call on so many items. With many, other threads run meanwhile."""
        return self.run if size < _MANY_ITEMS else self._run_long

    @cached_property
    def _run_long(self) -> Callable[_Parameters, _Result]:
        return self._compile(releases_gil=True)

    def _compile(self, releases_gil: bool) -> Callable[_Parameters, _Result]:
        if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
            raise RuntimeError(
                "marl-replay cannot run with NUMBA_DISABLE_JIT=1, because its kernels work on addresses. "
                "Unset it. To look for a fault in a kernel, set MARL_REPLAY_CHECKED=1."
            )
        parameters = {name: kind for name, kind in self.function.__annotations__.items() if name != "return"}
        function = types.FunctionType(self.function.__code__, self.function.__globals__)
        # Numba renews a cached kernel only when its own file changes, though other files are compiled into it.
        variant = "_long" * releases_gil + "_checked" * CHECKED
        function.__qualname__ = f"{function.__name__}_{source_digest(function.__module__):08x}{variant}"
        signature = tuple(map(numba_type, parameters.values()))
        try:
            dispatcher = numba.njit(cache=True, nogil=releases_gil, **_OPTIONS)(function)
            run = dispatcher.compile(signature)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):  # No cache folder, a full or a broken one.
            dispatcher = numba.njit(nogil=releases_gil, **_OPTIONS)(function)
            run = dispatcher.compile(signature)
        self._dispatchers.append(dispatcher)
        return checked(run, function.__name__, parameters) if CHECKED else run


def kernel(function: Callable[_Parameters, _Result]) -> Kernel[_Parameters, _Result]:
    """Compile a short function. It keeps the GIL, since winning that back would cost more than the call."""
    return Kernel(function, releases_gil=False)


def long_kernel(function: Callable[_Parameters, _Result]) -> Kernel[_Parameters, _Result]:
    """Compile a function that may run long, and lets other threads run meanwhile."""
    return Kernel(function, releases_gil=True)


def helper(function: _Function) -> _Function:
    """Compile a function into the kernels that call it. Python cannot call it."""
    compiled: Any = numba.njit(forceinline=True, **_HELPER_OPTIONS)(function)
    return compiled


def part_of_kernel(function: _Function) -> _Function:
    """A helper that is compiled only within its caller. Otherwise the long helpers that it calls are compiled again."""
    compiled: Any = numba.njit(inline="always", **_HELPER_OPTIONS)(function)
    return compiled


def large_helper(function: _Function) -> _Function:
    """A helper that is called, not copied to each place that uses it, which would take long to compile."""
    compiled: Any = numba.njit(**_HELPER_OPTIONS)(function)
    return compiled


def shared_helper(function: _Function) -> _Function:
    """A helper that also stays an ordinary Python function."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def source_digest(module: str) -> int:
    """A checksum of a module's file, and of all the package's files that it imports, directly or not."""
    modules = [module]
    for name in modules:
        modules += [imported for imported in _read_module(name)[1] if imported not in modules]
    return zlib.crc32(repr([_read_module(name)[0] for name in modules]).encode())


@functools.cache
def _read_module(module: str) -> tuple[int, tuple[str, ...]]:
    """The checksum of a module's file, and the package's modules that it imports."""
    source = Path(str(sys.modules[module].__file__)).read_text("utf-8")
    imported = []
    for origin, names in _IMPORT.findall(source):
        imported += [origin, *(f"{origin}.{name}" for name in re.findall(r"\w+", names))]
    return zlib.crc32(source.encode()), tuple(dict.fromkeys(name for name in imported if name in sys.modules))
