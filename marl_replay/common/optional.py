"""Libraries that only some users install."""

import importlib
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'This needs {module}, which comes with the extra marl-replay[{extra}]: run pip install ".[{extra}]" '
            "in a clone of marl-replay."
        ) from error


def lazy_names(package: str, module: str, extra: str, files: Mapping[str, str]) -> Callable[[str], Any]:
    """The `__getattr__` of a package whose names need an optional `module`. `files` says where each name is."""

    def find(name: str) -> Any:
        if name not in files:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        require(module, extra)
        return getattr(importlib.import_module(f"{package}.{files[name]}"), name)

    return find
