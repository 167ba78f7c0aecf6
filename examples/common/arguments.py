"""The flags that every example has."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from marl_replay import environments
from marl_replay.examples.common import simulator
from marl_replay.examples.common.games import Outcome
from marl_replay.examples.common.needs import Need, examples_for
from marl_replay.store import Store

RUNS = Path("runs")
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
    """Such an episode is cut off after so many steps, as is any that an example plays in one piece."""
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
        if self.seed < 0:
            raise SystemExit(f"--seed must be at least 0, but is {self.seed}.")
        for flag in _COUNTS:
            if getattr(self, flag, 1) < 1:
                raise SystemExit(f"--{flag.replace('_', '-')} must be at least 1, but is {getattr(self, flag)}.")

    def check_suits(self, env: Any, store: Store) -> None:
        """Exits if the example does not suit the environment, and names those that do."""
        for need in self.requires:
            if missing := need(env, store):
                self.refuse(f"needs {missing}", examples_for(env, store))

    def refuse(self, reason: str, suited: list[str]) -> NoReturn:
        if not suited:
            raise SystemExit(
                f"{self.name} {reason}. No example suits {self.env}: they take Discrete actions, or a bounded Box if "
                "all agents act at the same time. Its --env-kwargs or a wrapper may offer such actions."
            )
        command = ["marl-replay", "train", suited[0], "--env", self.env]
        command += ["--env-kwargs", self.env_kwargs] * (self.env_kwargs != "{}") + ["--turn-based"] * self.turn_based
        others = f"\nThese suit it too: {', '.join(suited[1:])}." if suited[1:] else ""
        raise SystemExit(f"{self.name} {reason}. For this environment, run:\n    {shlex.join(command)}{others}")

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
