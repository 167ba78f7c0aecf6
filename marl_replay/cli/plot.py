"""What `inspect --plot` draws: for each agent its returns over time, its episode lengths and its use of each action."""

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_replay.cli.summary import Lives
from marl_replay.common import names_in_words
from marl_replay.rings import Reader
from marl_replay.schema import SpaceSpec, partition
from marl_replay.store import Store, held_steps

_MOST_ROWS = 16
"""Of more agents, those with equal action spaces share a row."""
_MOST_ELEMENTS = 10
_MOST_BARS = 200
_BINS = 40
_ROWS_AT_ONCE = 1 << 14


def check_file(file: Path) -> None:
    from matplotlib.backend_bases import FigureCanvasBase

    formats = FigureCanvasBase.get_supported_filetypes()
    if not file.parent.is_dir() or (file.suffix and file.suffix[1:].lower() not in formats):
        raise ValueError(f"--plot must name an image, such as plot.png, in a folder that exists, but is {file}.")


def figure_of(store: Store, lives: Lives) -> Any:
    from matplotlib.figure import Figure

    agents = store.agents
    rows: list[Any] = [[number] for number in range(len(agents))]
    if len(rows) > _MOST_ROWS:
        rows = list(partition(map(repr, store.action_spaces.values())))
    figure = Figure(figsize=(12, 0.4 + 2.2 * len(rows)), layout="constrained")
    for (returns, lengths, actions), numbers in zip(figure.subplots(len(rows), 3, squeeze=False), rows, strict=True):
        names = [agents[number] for number in numbers]
        ended = np.concatenate([lives[name].ended for name in names])
        returns.set_title(_plain(names_in_words(names)), loc="left", fontweight="bold")
        _draw_returns(returns, ended[np.argsort(ended["end"], kind="stable")]["return"])
        _draw_lengths(lengths, ended["length"])
        _draw_actions(actions, store.rings.schema.specs["action"][numbers[0]], _actions_of(store, numbers))
    return figure


def _plain(text: str) -> str:
    """Escaped, so that it needs no font and is not read as a formula."""
    return text.encode("ascii", "backslashreplace").decode().replace("$", r"\$")


def _draw_returns(axes: Any, returns: np.ndarray) -> None:
    axes.plot(returns, ".", markersize=3, alpha=0.5, rasterized=True)
    window = len(returns) // 20
    if window > 1:
        totals = np.concatenate([[0], returns.cumsum()])
        means = (totals[window:] - totals[:-window]) / window
        axes.plot(np.arange(len(means)) + (window - 1) / 2, means, color="black", label=f"mean of {window:,}")
        axes.legend(loc="lower right", fontsize="small")
    axes.set(xlabel="episode, in the order of their ends", ylabel="return")


def _draw_lengths(axes: Any, lengths: np.ndarray) -> None:
    longest = int(lengths.max(initial=1))
    width = -(-longest // _BINS)
    axes.hist(lengths, np.arange(0, longest + width, width) + 0.5)
    axes.set(xlabel="episode length", ylabel="episodes")


def _actions_of(store: Store, agents: list[int]) -> np.ndarray:
    """`[steps, elements]`: the first few numbers of each held action."""
    reader = Reader(store.rings)
    reader.refresh()
    spec = reader.schema.specs["action"][agents[0]]
    sizes = [math.prod(leaf.shape) for leaf in spec.leaves]
    parts = [np.empty((0, min(sum(sizes), _MOST_ELEMENTS)))]
    for agent in agents:
        for actions in held_steps(reader, agent, "action", _ROWS_AT_ONCE):
            leaves = spec.split(actions)
            flat = [leaf.reshape(len(leaf), size) for leaf, size in zip(leaves, sizes, strict=True)]
            parts += [np.concatenate(flat, 1, dtype=np.float64)[:, :_MOST_ELEMENTS].copy()] if flat else []
    return np.concatenate(parts)


def _draw_actions(axes: Any, spec: SpaceSpec, actions: np.ndarray) -> None:
    axes.set(xlabel="action", ylabel="share of steps")
    steps = max(len(actions), 1)
    if isinstance(spec.space, spaces.Discrete) and spec.space.n <= _MOST_BARS:
        choices = np.arange(spec.space.n) + int(spec.space.start)
        counts = np.bincount(actions[:, 0].astype(np.int64) - choices[0], minlength=len(choices))
        axes.bar(choices, counts / steps)
        axes.locator_params(axis="x", integer=True)
        return
    labels = [
        "".join(f"[{key!r}]" for key in (*leaf.path, *place))
        for leaf in spec.leaves
        for place in itertools.islice(np.ndindex(leaf.shape), _MOST_ELEMENTS)
    ]
    for label, values in zip(labels, actions.T if len(actions) else (), strict=False):
        is_few_integers = (values == values.round()).all() and np.ptp(values) < _MOST_BARS
        counts, edges = np.histogram(
            values, np.arange(values.min(), values.max() + 2) - 0.5 if is_few_integers else _BINS
        )
        axes.stairs(counts / steps, edges, label=_plain(label))
    if actions.size and len(labels) > 1:
        axes.legend(fontsize="x-small", ncols=2)
