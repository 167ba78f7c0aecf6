"""The flags that every example has, and how they are read from the command line and from a run's folder."""

import contextlib
import inspect
import json
import os
import re
import sys
import typing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import tyro

from marl_replay import environments
from marl_replay.examples.common import simulator
from marl_replay.examples.common.games import Outcome
from marl_replay.examples.common.needs import Need

RUNS = Path("runs")
SETTINGS = "settings.json"
WEIGHTS = "weights.pt"
CHECKPOINT = "learners.pt"

_COUNTS = ("copies", "batch_size", "steps_per_update", "rollout", "collectors", "eval_episodes", "eval_steps")


@dataclass(kw_only=True)
class RunArgs:
    """The flags of every example. A subclass adds those of its algorithm."""

    name: ClassVar[str]
    """The example's, as `marl-replay train` takes it."""
    requires: ClassVar[tuple[Need, ...]] = ()
    """What an environment must be like."""
    fixed: ClassVar[tuple[str, ...]] = ()
    """The flags that a resumed run cannot change, beside those of the environment."""
    measure: ClassVar[str] = "return"
    """What `score` gives."""

    env: str = "mpe/simple_spread-v4"
    """An id of PettingZoo or Gymnasium, or `module:callable` for an environment of your own."""
    env_kwargs: str = "{}"
    """Arguments of the environment, as JSON."""
    turn_based: bool = False
    """The agents of a parallel environment act at different times. An AEC environment does not need this flag."""
    seed: int = 0
    eval_episodes: int = 200
    """The episodes that the trained agents play at the end, and each baseline too."""
    eval_steps: int = 10_000
    """Such an episode is cut off after so many steps."""
    idle_action: int | None = 0
    """The discrete action that does nothing, for the idle baseline. With None there is no such baseline."""
    out: Path | None = None
    """The run's folder; by default under runs/."""
    resume: bool = False
    """Go on from the run's folder, which is written on Ctrl-C and at the end. The run's flags are restored, but for
    those that are given again."""
    tensorboard: bool = False
    """Log to TensorBoard, in the run's folder."""

    def check(self) -> None:
        for flag in _COUNTS:
            if getattr(self, flag, 1) < 1:
                raise SystemExit(f"{spelled(flag)} must be at least 1, but is {getattr(self, flag)}.")

    def env_defaults(self) -> dict[str, Any]:
        """Arguments of the environment, beneath those of `env_kwargs`."""
        return {}

    def make_env(self, **options: Any) -> Any:
        """One copy of the environment. `options` are added to those of `env_kwargs`."""
        try:
            options = self.env_defaults() | environments.parse_options(self.env_kwargs) | options
            return environments.make(self.env, **options)
        except environments.CannotMake as error:
            raise SystemExit(str(error)) from None

    def score(self, outcome: Outcome) -> float:
        return outcome.team_return

    @property
    def lookback(self) -> int:
        """How many observations before the newest the agents need in order to act."""
        return 1

    @property
    def is_vmas(self) -> bool:
        return self.env.startswith(simulator.PREFIX)

    @property
    def label(self) -> str:
        """The name of the run's folder, without its seed."""
        return self.labelled(self.name.replace("_", "-"))

    def labelled(self, algorithm: str, usual: str | None = None) -> str:
        """A label that names the environment, unless it is the `usual` one."""
        return algorithm if self.env == usual else algorithm + "-" + re.sub(r"[^\w.]", "-", self.env)

    @property
    def folder(self) -> Path:
        return Path(self.out).expanduser() if self.out else RUNS / f"{self.label}-{self.seed}"


Args = TypeVar("Args", bound=RunArgs)


def spelled(flag: str) -> str:
    return f"--{flag.replace('_', '-')}"


def settings_of(args: RunArgs) -> str:
    """The text of the run's settings file. An example that was run as a script may be a changed copy."""
    module = sys.modules[type(args).__module__]
    is_shipped = module.__package__ == "marl_replay.examples"
    settings = {
        "example": args.name,
        "script": None if is_shipped else os.path.abspath(inspect.getfile(module)),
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


def read_args(kind: type[Args]) -> Args:
    """The command line's flags, and with `--resume` those of the run beneath them."""
    is_script = sys.modules["__main__"].__spec__ is None
    program = None if is_script else f"marl-replay train {kind.name}"
    description = sys.modules[kind.__module__].__doc__
    args = tyro.cli(kind, prog=program, description=description)
    if not args.resume:
        return args
    folder = _folder_to_resume(args)
    if not (folder / SETTINGS).exists():  # The first release saved no flags, so they must be given again.
        return replace(args, out=folder)
    before = restored(kind, read_settings(folder), folder)
    args = replace(tyro.cli(kind, prog=program, default=before), out=before.out)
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
    choices = " or ".join(f"--out {run}" for run in runs or ["FOLDER"])
    raise SystemExit(f"{args.folder} has no run to resume. Name its folder: {choices}.")
