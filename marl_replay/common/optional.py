"""Libraries that only some users install."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'This needs {module}, which comes with the extra marl-replay[{extra}]: run pip install ".[{extra}]" '
            "in a clone of marl-replay."
        ) from error
