"""Environments by their id."""

import contextlib
import importlib
import importlib.util
import os
import re
from pathlib import Path
from typing import Any

import gymnasium
import pettingzoo

_HAS_REGISTRY = hasattr(pettingzoo, "make")
"""Before PettingZoo 1.27, each environment is a module."""
_BUILDERS = {"parallel": "parallel_env", "aec": "env"}


def pettingzoo_ids(api: str) -> list[str]:
    """Without a registry, those of both APIs."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    with contextlib.suppress(ImportError):
        importlib.import_module("mpe2")  # Registers the mpe/... ids.
    return list(getattr(pettingzoo, f"{api}_registry") if _HAS_REGISTRY else _modules_by_id())


def _modules_by_id() -> dict[str, str]:
    files = sorted(Path(pettingzoo.__file__).parent.glob("*/*_v[0-9]*.py"))
    modules = [(file.parent.name, f"pettingzoo.{file.parent.name}", file) for file in files]
    if (spec := importlib.util.find_spec("mpe2")) and spec.origin:
        modules += [("mpe", "mpe2", file) for file in sorted(Path(spec.origin).parent.glob("*_v[0-9]*.py"))]
    return {f"{family}/{_as_id(file.stem)}": f"{package}.{file.stem}" for family, package, file in modules}


def _as_id(name: str) -> str:
    return re.sub(r"_v(\d+)$", r"-v\1", name)


def make(name: str, api: str | None = None, /, **options: Any) -> Any:
    """A PettingZoo id may lack its family and its version. Without an `api`, the parallel one is preferred."""
    if name in gymnasium.registry or ":" in name:  # Gymnasium imports the module before a colon.
        return gymnasium.make(name, **options)
    for kind in [api] if api else list(_BUILDERS):
        for known in pettingzoo_ids(kind):
            spellings = (known, known.rpartition("/")[2])
            if not any(_as_id(name) in (spelling, spelling.rpartition("-v")[0]) for spelling in spellings):
                continue
            if _HAS_REGISTRY:
                return pettingzoo.make(kind, known, **options)
            if build := getattr(importlib.import_module(_modules_by_id()[known]), _BUILDERS[kind], None):
                return build(**options)
    raise ValueError(
        f"No {api + ' ' if api else ''}environment has the id {name!r}. Ids look like classic/chess-v6 or CartPole-v1."
    )
