"""One run of an example: its folder, progress, signals, checkpoint and evaluation."""

import json
import shlex
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import pettingzoo
import torch
from tqdm import tqdm

import marl_replay as mr
from marl_replay.environments import observations_outside_spaces
from marl_replay.examples import CHECKPOINT, RESULT, SETTINGS, STORE, WEIGHTS
from marl_replay.examples.common.agents import BaseAgents
from marl_replay.examples.common.arguments import RunArgs
from marl_replay.examples.common.copies import Copies
from marl_replay.examples.common.evaluation import against_random, baselines, evaluation_seeds, scores
from marl_replay.examples.common.report import Summary, print_results, summarise, write_curve
from marl_replay.examples.common.settings import settings_of
from marl_replay.examples.common.signals import noting_signals
from marl_replay.files import atomic_write, check_target

_SECONDS_BETWEEN_SAVES = 300
_REPORTS = 200
"""How often a run renews the figures beside its progress bar, and logs them."""

Agents = TypeVar("Agents", bound=BaseAgents)


def use_one_core(seed: int) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Idle units leave tiny numbers in Adam, which the processor is slow with.
    torch.manual_seed(seed)


class Run:
    """Call `copies`, `keep`, `train` and `finish`, in this order.

    Attributes:
        curve: `[step, score]` for each episode of training.
        results: those so far. They are kept when the run is resumed.
        steps: the environment steps so far, for an example that has no store of its own to count them.
    """

    def __init__(self, args: RunArgs) -> None:
        args.check()
        use_one_core(args.seed)
        self.args = args
        self.folder = args.folder
        try:
            check_target(self.folder / STORE)
        except OSError as error:
            raise SystemExit(f"The run cannot be saved in {self.folder}: {error}") from None
        self._saved = torch.load(self.folder / CHECKPOINT, "cpu", weights_only=True) if args.resume else {}
        self.curve: list[list[float]] = self._saved.get("curve", [])
        self.results: Summary = self._saved.get("results", {})
        self.steps: int = self._saved.get("steps", 0)
        self._store: mr.Store | None = None
        self._losses: list[torch.Tensor] = []
        self._board: Any = None
        self._started = time.monotonic()
        self._saved_at = self._started

    def copies(self, count: int, capacity: int, **options: Any) -> Copies:
        """The copies to learn from. Their store is saved with the run. `options` are those of `Copies.new`."""
        saved = self.folder / STORE if self._saved else None
        copies = Copies.new(self.args, count, capacity, saved=saved, **options)
        copies.curve = self.curve
        self._store = copies.store
        return copies

    def keep(self, agents: Agents) -> Agents:
        """These agents are saved with the run. If it is resumed, they go on from where they were."""
        self._agents = agents
        self.folder.mkdir(parents=True, exist_ok=True)
        if self._saved:
            for part, state in zip(agents.parts, self._saved["parts"], strict=True):
                part.load_state_dict(state)
            torch.set_rng_state(self._saved["random"])
        if self.args.tensorboard:
            self._board = self._open_board()
        return agents

    def _open_board(self) -> Any:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise SystemExit("--tensorboard needs the package tensorboard: pip install tensorboard") from None
        folder = self.folder / "tensorboard"
        for stale in [] if self._saved else folder.glob("events.out.tfevents.*"):
            stale.unlink()
        return SummaryWriter(folder, flush_secs=5)

    def _steps(self) -> int:
        return self.steps if self._store is None else self._store.total_steps

    def log_losses(self, losses: list[torch.Tensor]) -> None:
        """The mean of the newest goes to TensorBoard."""
        self._losses = losses or self._losses

    def train(self, total: int, done: Callable[[], int] | None = None, unit: str = "step") -> Iterator[float]:
        """Yield the part of the work that is done, until it is all. Save then, on Ctrl-C, and now and again.

        The work is environment steps, unless `done` counts another `unit`.
        """
        done = done or self._steps
        reported = -total
        episodes = len(self.curve)
        with (
            noting_signals() as signals,
            tqdm(total=total, initial=min(done(), total), unit=unit, mininterval=1) as bar,
        ):
            while (count := done()) < total and not signals:
                yield count / total
                if done() >= min(reported + total / _REPORTS, total):
                    reported = done()
                    self._report_progress(bar, reported, self.curve[episodes:])
                    episodes = len(self.curve)
                bar.update(min(done(), total) - bar.n)
                if time.monotonic() > self._saved_at + _SECONDS_BETWEEN_SAVES:
                    self._save()
            self._save()
        if signals:
            self._close_board()
            print(f"Saved {self.folder} at {unit} {done()}. Go on with --resume --out {shlex.quote(str(self.folder))}")
            raise SystemExit(128 + signals[0])

    def _report_progress(self, bar: tqdm, count: int, new_episodes: list[list[float]]) -> None:
        self._refuse_lost_weights()
        measure = self.args.measure
        figures = {"replay_ratio": self._agents.replay_ratio()}
        recent = [score for _, score in self.curve[-min(100, 1 + len(self.curve) // 10) :]]
        shown = f"{measure} {np.mean(recent):.2f}, " if recent else ""
        bar.set_postfix_str(f"{shown}replay ratio {figures['replay_ratio']:.1f}", refresh=False)
        if not self._board:
            return
        if new_episodes:
            figures[measure] = float(np.mean([score for _, score in new_episodes]))
        if self._losses:
            figures["loss"] = torch.stack(self._losses).mean().item()
        for name, value in figures.items():
            self._board.add_scalar(f"{'train' if bar.unit == 'step' else bar.unit}/{name}", value, count)

    def _strays(self) -> list[str]:
        return [] if self._store is None else observations_outside_spaces(self._store)

    def _refuse_lost_weights(self) -> None:
        if not all(weight.isfinite().all() for weight in self._agents.weights.parameters()):
            causes = self._strays() or ["Try smaller observations and rewards, or a lower --learning-rate."]
            raise SystemExit("\n".join(["The weights have become NaN or infinite, and were not saved.", *causes]))

    def _close_board(self) -> None:
        if self._board:
            self._board.close()

    def _save(self) -> None:
        """The states are taken before the store is saved, and written after it: they must never be ahead of it."""
        self._refuse_lost_weights()
        checkpoint = {
            "parts": [part.state_dict() for part in self._agents.parts],
            "random": torch.get_rng_state(),
            "curve": self.curve,
            "results": self.results,
            "steps": self.steps,
        }
        if self._store is not None:
            self._store.save(self.folder / STORE)
        with atomic_write(self.folder / CHECKPOINT, durable=False) as file:
            torch.save(checkpoint, file)
        with atomic_write(self.folder / WEIGHTS, durable=False) as file:
            torch.save(self._agents.weights.state_dict(), file)
        with atomic_write(self.folder / SETTINGS, durable=False) as file:
            file.write_text(settings_of(self.args))
        (self.folder / RESULT).unlink(missing_ok=True)  # It is of other weights.
        write_curve(self.folder, self.curve, {}, self.args.measure)
        self._saved_at = time.monotonic()

    @property
    def seeds(self) -> range:
        """Of the episodes on which the run is judged."""
        return evaluation_seeds(self.args.seed, self.args.eval_episodes)

    def trial(self) -> Copies:
        """Copies for those episodes."""
        device = None if self._store is None else self._store.device
        return Copies.for_trial(self.args, self.args.eval_episodes, device=device)

    def add_result(self, name: str, episode_scores: Any) -> None:
        self.results[name] = summarise(np.asarray(episode_scores, float))

    def evaluate(self, name: str = "greedy") -> None:
        """Note the scores of the agents as they are now. Among opponents, their mean says little."""
        trial = self.trial()
        player = self._agents.player(trial)
        self.add_result(name, scores(self.args, trial, player, self.seeds))
        if isinstance(trial.env, pettingzoo.AECEnv) and len(trial.store.agents) > 1:
            games = against_random(trial, player, self.seeds)
            self.add_result(f"{name} against random", [outcome.returns[seat] for seat, outcome in games])

    def finish(self, name: str = "greedy") -> None:
        """Evaluate the agents beside the baselines, and report."""
        self.evaluate(name)
        for baseline, episode_scores in baselines(self.args, self.trial(), self.seeds).items():
            self.add_result(baseline, episode_scores)
        self.report()

    def report(self) -> None:
        write_curve(self.folder, self.curve, self.results, self.args.measure)
        (self.folder / RESULT).write_text(json.dumps(self.results))
        for name, (mean, _) in self.results.items() if self._board else ():
            self._board.add_scalar(f"evaluation/{name}", mean, self._steps())
        self._close_board()
        seconds = time.monotonic() - self._started
        print(f"{self._steps():,} steps in {seconds:.0f} s, at a replay ratio of {self._agents.replay_ratio():.1f}.")
        for sentence in self._strays():
            print(f"Warning: {sentence}")
        if not self._agents.replay_ratio():
            print("The agents have made no update. The run is too short, or its episodes never end.")
        print(f"Mean {self.args.measure} ± standard error, over {self.args.eval_episodes} episodes:")
        print_results(self.results)
        print(f"Saved {self.folder}. To see it play: marl-replay watch {shlex.quote(str(self.folder))} --out play.gif")
