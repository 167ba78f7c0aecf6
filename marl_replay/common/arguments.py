"""Checks of single arguments. Each returns the value in its plain type, or raises a `ValueError` that names it."""

import numbers
from typing import Any


def whole_number(name: str, value: Any, least: int) -> int:
    """Whole floats such as `1e6` pass."""
    number = value
    if type(value) is not int:
        real = isinstance(value, numbers.Real) and not isinstance(value, bool)
        number = int(value) if real and float(value).is_integer() else None
    if number is None or number < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, but is {value!r}.")
    return number


def number_between(name: str, value: object, low: float, high: float) -> float:
    if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}, but is {value!r}.")
    return float(value)


def one_of(name: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, but is {value!r}.")
    return value
