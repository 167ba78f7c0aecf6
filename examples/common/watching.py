"""Playing the trained agents of a run, into a GIF or in the environment's window."""

import importlib
import itertools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from marl_replay.environments import import_file
from marl_replay.examples import CHECKPOINT, SETTINGS, WEIGHTS
from marl_replay.examples.common.arguments import RUNS
from marl_replay.examples.common.copies import Copies
from marl_replay.examples.common.evaluation import among_others, evaluation_seeds, random_player, seat_of
from marl_replay.examples.common.run import use_one_core
from marl_replay.examples.common.settings import read_settings, restored

_NO_SCREEN = "There is no screen here. For a file instead, add --out play.gif"
_USUAL_FPS = 10
_MOST_FPS = 50
"""Viewers slow down a GIF that is faster."""
_PAUSE = 0.7
"""The seconds for which an episode's last frame stays."""


def _no_run(folder: Path) -> SystemExit:
    if (folder / CHECKPOINT).exists():
        return SystemExit(f"{folder} has no {SETTINGS}. To write it, repeat the run's command with --resume.")
    runs = [str(file.parent) for place in (folder, RUNS) for file in sorted(place.glob(f"*/{SETTINGS}"))]
    known = f" Runs are in: {', '.join(dict.fromkeys(runs))}." if runs else ""
    return SystemExit(f"{folder} has no run: `marl-replay train` saves one at its end, and on Ctrl-C.{known}")


class Playback:
    """The agents of a run, in a copy of its environment that renders."""

    def __init__(self, folder: Path, in_window: bool, against_random: bool) -> None:
        if not (folder / SETTINGS).is_file():
            raise _no_run(folder)
        settings = read_settings(folder)
        settings["flags"].pop("device", None)
        script = settings["script"]
        if script and not Path(script).is_file():
            raise SystemExit(f'This run is of {script}, which is gone. Give its place as "script" in {SETTINGS}.')
        if script:
            example = import_file(Path(script))
        else:
            example = importlib.import_module(f"marl_replay.examples.{settings['example']}")
        self.args = restored(example.Args, settings, folder)
        use_one_core(self.args.seed)

        self.metadata = getattr(Copies.for_trial(self.args).env, "metadata", {})
        modes = self.metadata.get("render_modes") or ["human", "rgb_array"]
        self.has_own_window = in_window and "human" in modes
        self.copies = self._rendering("human" if self.has_own_window else "rgb_array")
        agents = example.Agents(self.args, self.copies)
        agents.weights.load_state_dict(torch.load(self.args.folder / WEIGHTS, "cpu", weights_only=True))
        self._player = agents.player(self.copies)
        self._against_random = against_random

    def _rendering(self, mode: str) -> Copies:
        try:
            return Copies.for_trial(self.args, render_mode=mode)
        except (TypeError, ValueError, AssertionError) as error:  # Without that argument it could be made.
            raise self._cannot_draw(f"making it with render_mode={mode!r} raised {error!r}") from None

    def _cannot_draw(self, reason: str) -> SystemExit:
        return SystemExit(
            f"{self.args.env} cannot be shown: {reason}. It must take render_mode='rgb_array', and its render() must "
            "then return an image, uint8 of shape [height, width, 3]."
        )

    def _render(self, game: Any) -> Image.Image | None:
        try:
            frame = game.render()
        except NotImplementedError:
            raise self._cannot_draw("it has no render()") from None
        if self.has_own_window:
            return None
        if frame is None:
            raise self._cannot_draw("its render() returned None")
        frame = np.asarray(frame)
        if frame.dtype.kind not in "iu" or frame.ndim < 2 or frame.shape[2:] not in [(), (3,), (4,)]:
            raise self._cannot_draw(f"its render() gave {frame.dtype} of shape {frame.shape}")
        return Image.fromarray(frame.astype(np.uint8)).convert("RGB")

    def frames(self, seeds: range, steps: int, fps: float) -> Iterator[tuple[Image.Image | None, float]]:
        """Each picture, with the seconds that it stays. It is None if the environment has shown it itself."""
        for number, seed in enumerate(seeds, 1):
            player = self._player
            title = f"Episode {number}"
            if self._against_random:
                seat = seat_of(self.copies, seed)
                player = among_others(self.copies, player, seat, random_player(self.copies, seed))
                title += f", with only {seat} trained"
            for game in itertools.islice(self.copies.episode(player, 0, seed), steps + 1):
                yield self._render(game), 1 / fps if game.asked else max(1 / fps, _PAUSE)
            (outcome,) = game.outcomes()
            parts = ", ".join(f"{agent} {own:.2f}" for agent, own in outcome.returns.items())
            each = f" ({parts})" if 1 < len(outcome.returns) <= 8 else ""
            cut = f", cut off after --steps {steps}" if game.asked else ""
            print(f"{title}: return {outcome.team_return:.2f}{each}{cut}", flush=True)


def _write_gif(frames: Iterator[tuple[Any, float]], out: Path, width: int) -> None:
    images = []
    milliseconds = []
    for image, seconds in frames:
        image.thumbnail((width, image.height))
        images.append(image.quantize(dither=Image.Dither.NONE))
        milliseconds.append(1000 * max(seconds, 1 / _MOST_FPS))
    images[0].save(out, "GIF", save_all=True, append_images=images[1:], duration=milliseconds, loop=0)


def _show_in_window(frames: Iterator[tuple[Image.Image | None, float]], title: str) -> None:
    """An environment that only gives images gets a window of ours."""
    due = time.perf_counter()
    for image, seconds in frames:
        if image is not None and not _draw(image, title):
            return
        due = max(due + seconds, time.perf_counter())
        time.sleep(max(due - time.perf_counter(), 0))


def _draw(image: Image.Image, title: str) -> bool:
    """Whether the window is still wanted."""
    try:
        import pygame
    except ImportError:
        raise SystemExit("This environment has no window of its own. Add --out, or: pip install pygame-ce") from None
    window = pygame.display.get_surface() or pygame.display.set_mode(image.size)
    pygame.display.set_caption(title)
    window.blit(pygame.image.frombytes(image.tobytes(), image.size, "RGB"), (0, 0))
    pygame.display.flip()
    return not any(event.type == pygame.QUIT for event in pygame.event.get())


def watch(
    folder: Path,
    out: Path | None,
    episodes: int,
    seed: int | None,
    steps: int,
    fps: float | None,
    width: int,
    against_random: bool,
) -> None:
    """Without `seed`, the episodes are the first of those on which the run was judged."""
    if out and (out.suffix.lower() != ".gif" or out.is_dir()):
        raise SystemExit(f"--out must name a file that ends in .gif, but is {out}.")
    file = out and out.absolute()
    playback = Playback(folder, out is None, against_random)
    has_screen = sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"}
    if not (out or has_screen):
        if not playback.has_own_window:
            raise SystemExit(_NO_SCREEN)
        print(_NO_SCREEN, file=sys.stderr)  # It may still show itself as text.
    seeds = evaluation_seeds(playback.args.seed, episodes) if seed is None else range(seed, seed + episodes)
    frames = playback.frames(seeds, steps, fps or playback.metadata.get("render_fps") or _USUAL_FPS)
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        _write_gif(frames, file, width)
        print(f"Saved {out}.")
    else:
        _show_in_window(frames, playback.args.folder.name)
