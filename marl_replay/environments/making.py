"""Environments by their id, or by the module that has them."""

import contextlib
import difflib
import importlib
import importlib.util
import json
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium
import pettingzoo

_HAS_REGISTRY = hasattr(pettingzoo, "make")
"""Before PettingZoo 1.27, each environment is a module."""
_BUILDERS = {"parallel": "parallel_env", "aec": "env"}


class CannotMake(ValueError):
    """The name or the arguments of an environment are wrong."""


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


def _without_version(name: str) -> str:
    return name.rpartition("-v")[0]


def _look_first_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def import_file(file: Path) -> ModuleType:
    """It can import its neighbours. Its own name does not matter, even if an installed module has it too."""
    file = file.expanduser().resolve()
    name = re.sub(r"\W", "_", str(file))
    if name not in sys.modules:
        if not file.is_file():
            raise CannotMake(f"There is no file {file}.")
        _look_first_in(file.parent)
        spec: Any = importlib.util.spec_from_file_location(name, file)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException as error:
            del sys.modules[name]
            if isinstance(error, ImportError) and "relative import" in str(error):
                raise CannotMake(f"{file} is part of a package. Name it as in package.module:MyEnv.") from None
            raise
    return sys.modules[name]


def _import(name: str) -> ModuleType:
    """A module by its file or its name. It may lie in the working folder."""
    _look_first_in(Path.cwd())
    if name.endswith(".py"):
        return import_file(Path(name))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # It exists, but something that it imports does not.
            raise
        raise CannotMake(f"There is no module {name!r}, neither in {Path.cwd()} nor installed.") from None


def parse_options(text: str) -> dict[str, Any]:
    """An environment's arguments, from the flag `--env-kwargs`."""
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        example = '{"size": 8}'
        raise CannotMake(f"--env-kwargs must be a JSON object, as in '{example}', but is {text!r}.") from None


def make(name: str, api: str | None = None, /, **options: Any) -> Any:
    """`name` is an id of PettingZoo or Gymnasium, `module:callable`, or `module:id` if that module registers it.

    A PettingZoo id may lack its family and its version. Without an `api`, the parallel one is preferred.
    """
    module_name, _, name = name.rpartition(":")
    if name.startswith("Foraging-"):
        module_name = module_name or "lbforaging"
    if module_name:
        module = _import(module_name)
        found: Any = module
        for part in name.split("."):
            found = getattr(found, part, None)
        if callable(found):
            return found(**options)
    if name in gymnasium.registry or name in {_without_version(known) for known in gymnasium.registry}:
        return gymnasium.make(name, **{"disable_env_checker": True, **options})  # It would warn of a Tuple's rewards.
    for kind in [api] if api else list(_BUILDERS):
        for known in pettingzoo_ids(kind):
            spellings = (known, known.rpartition("/")[2])
            if not any(_as_id(name) in (spelling, _without_version(spelling)) for spelling in spellings):
                continue
            if _HAS_REGISTRY:
                return pettingzoo.make(kind, known, **options)
            if build := getattr(importlib.import_module(_modules_by_id()[known]), _BUILDERS[kind], None):
                return build(**options)
    if module_name:
        guess = "".join(f" Is it {near}?" for near in difflib.get_close_matches(name, dir(module), 1))
        raise CannotMake(f"{module!r} has no class, function or registered id {name!r}.{guess}")
    if name.startswith("mpe/") and not importlib.util.find_spec("mpe2"):
        raise CannotMake(f"{name} needs the package mpe2. Install it, or the extra `examples` of marl-replay.")
    raise CannotMake(
        f"No {api + ' ' if api else ''}environment has the id {name!r}. Ids look like classic/chess-v6 or CartPole-v1, "
        "and an environment of your own like my_module:MyEnv."
    )
