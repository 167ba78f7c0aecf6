"""Small things that every layer needs: argument checks, sizes in words, optional imports."""

import importlib
import numbers
from types import ModuleType
from typing import Any


def whole_number(name: str, value: Any, least: int) -> int:
    """`value` as an int. Whole floats such as `1e6` pass."""
    number = value
    if type(value) is not int:
        real = isinstance(value, numbers.Real) and not isinstance(value, bool)
        number = int(value) if real and float(value).is_integer() else None
    if number is None or number < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, but is {value!r}.")
    return number


def number_between(name: str, value: Any, low: float, high: float) -> float:
    if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}, but is {value!r}.")
    return float(value)


def one_of(name: str, value: Any, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, but is {value!r}.")


def size_in_words(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 1000:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} PB"


def names_in_words(names: Any, most: int = 6) -> str:
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'This needs {module}, which comes with the extra marl-replay[{extra}]: run pip install ".[{extra}]" '
            "in a clone of marl-replay."
        ) from error
