"""A run's settings: read from the command line, saved in its folder, and restored from there."""

import contextlib
import filecmp
import inspect
import json
import os
import shlex
import sys
import typing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

import tyro

from marl_replay.examples import CHECKPOINT, SETTINGS
from marl_replay.examples.common.arguments import RUNS, RunArgs

Args = TypeVar("Args", bound=RunArgs)


def _changed_script(kind: type[RunArgs]) -> str | None:
    """The example's file, unless it is as the package has it."""
    file = os.path.abspath(inspect.getfile(kind))
    shipped = Path(__file__).parents[1] / f"{kind.name}.py"
    return None if shipped.exists() and filecmp.cmp(file, shipped) else file


def settings_of(args: RunArgs) -> str:
    """The text of the run's settings file."""
    settings = {
        "example": args.name,
        "script": _changed_script(type(args)),
        "working_folder": os.getcwd(),
        "flags": {flag: value for flag, value in asdict(args).items() if flag not in ("out", "resume")},
    }
    return json.dumps(settings, indent=2, default=str) + "\n"


def read_settings(folder: Path) -> dict[str, Any]:
    try:
        settings = json.loads((folder / SETTINGS).read_bytes())
        return {key: settings[key] for key in ("example", "script", "working_folder", "flags")}
    except (ValueError, LookupError, TypeError) as error:
        raise SystemExit(f"{folder / SETTINGS} is damaged: {error!r}.") from None


def restored(kind: type[Args], settings: dict[str, Any], folder: Path) -> Args:
    """The flags of the run in `folder`. It moves to where the run was started, so its environment is found again."""
    hints = typing.get_type_hints(kind)
    flags: dict[str, Any] = {"out": folder.absolute()}
    for flag, value in settings["flags"].items():
        if flag not in hints:
            raise SystemExit(f"{folder / SETTINGS} has {flag!r}, which is no flag of {kind.name}.")
        flags[flag] = Path(value) if value and Path in typing.get_args(hints[flag]) else value
    sys.path.append(os.getcwd())
    with contextlib.suppress(OSError):  # The run may come from another machine.
        os.chdir(settings["working_folder"])
    return kind(**flags)


def read_args(kind: type[Args], flags: list[str] | None = None, program: str | None = None) -> Args:
    """The command line's flags, and with `--resume` those of the run beneath them."""
    description = (sys.modules[kind.__module__].__doc__ or "").partition("\n")[0]
    args = tyro.cli(kind, args=flags, prog=program, description=description)
    if not args.resume:
        return args
    folder = _folder_to_resume(args)
    if not (folder / SETTINGS).exists():  # The first release saved no flags, so they must be given again.
        return replace(args, out=folder)
    settings = read_settings(folder)
    if settings["script"] and not _changed_script(kind):
        raise SystemExit(f"The run in {folder} is of {settings['script']}. Resume it with that script.")
    before = restored(kind, settings, folder)
    args = replace(tyro.cli(kind, args=flags, prog=program, default=before), out=before.out)
    for flag in ("env", "env_kwargs", "turn_based", *kind.fixed):
        if getattr(args, flag) != getattr(before, flag):
            raise SystemExit(f"The run in {folder} has {flag}={getattr(before, flag)!r}, which cannot change.")
    return args


def _example_of(folder: Path) -> str | None:
    if not (folder / CHECKPOINT).exists():
        return None
    return read_settings(folder)["example"] if (folder / SETTINGS).exists() else "idqn"


def _folder_to_resume(args: RunArgs) -> Path:
    """The run's own. If no flag says which, the example's only run."""
    example = _example_of(args.folder)
    if example == args.name:
        return args.folder
    if example:
        raise SystemExit(f"{args.folder} has a run of {example}, not of {args.name}.")
    runs = [folder for folder in sorted(RUNS.glob("*")) if _example_of(folder) == args.name]
    if len(runs) == 1 and args.folder == type(args)().folder:
        return runs[0]
    choices = " or ".join(f"--out {shlex.quote(str(run))}" for run in runs) or "--out FOLDER"
    raise SystemExit(f"{args.folder} has no run to resume. Name its folder: {choices}.")
