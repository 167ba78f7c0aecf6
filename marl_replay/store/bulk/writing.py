"""Writing placed lives, a piece of a few megabytes at a time, so that their source may be larger than the memory."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
from tqdm import tqdm

from marl_replay.rings import PROGRESS, SOURCE, Lives, PendingWrites, Piece, Rings, ThreadWriter, write_piece
from marl_replay.schema import LABELS, Schema, SpaceSpec, array_space, check_action, refusal
from marl_replay.store.bulk.placing import Placement

PIECE_NBYTES = 1 << 24
OBSERVED = ("obs", "mask", "state")
"""The kinds of field that a life has once more than it has steps."""

_REWARD = SpaceSpec(array_space((), np.float32))


class Wanted(NamedTuple):
    """What a piece needs of one agent: the rows with `start <= row < stop`, and the final values of `ended`."""

    agent: int
    start: int
    stop: int
    lives: Lives
    ended: Lives

    def is_step(self) -> np.ndarray:
        """For each of the rows. The others may hold anything."""
        edges = np.stack([self.lives["row"], self.lives["row"] + self.lives["steps"]], 1).ravel()
        sizes = np.diff(edges.clip(self.start, self.stop))
        return (np.arange(len(sizes)) % 2 == 0).repeat(sizes)


Leaves: TypeAlias = dict[str, list[np.ndarray]]
"""For each kind of field, an array `[n, *shape]` for each leaf, in the store's dtypes."""


class Values(NamedTuple):
    rows: Leaves
    finals: Leaves


Source: TypeAlias = Callable[[list[Wanted]], list[Values]]


def specs_of(schema: Schema, agent: int) -> dict[str, SpaceSpec]:
    """The kinds of field that a source must give for an agent."""
    return {"reward": _REWARD} | {kind: spec for kind in LABELS if (spec := schema.specs[kind][agent])}


def check_lives(schema: Schema, placement: Placement, source: Source, names_row: bool = False) -> None:
    """Raise what `write_lives` would, and store nothing. `names_row` is for a source whose rows the user knows."""
    for _, _, all_wanted in _pieces(schema, placement):
        for wanted, values in zip(all_wanted, source(all_wanted), strict=True):
            steps = np.flatnonzero(wanted.is_step())
            if _problem(schema, wanted.agent, values, steps) is None:
                continue
            while len(steps) > 1:
                first, second = np.array_split(steps, 2)
                steps = first if _problem(schema, wanted.agent, values, first) else second
            where = f"In row {wanted.start + steps[0]}, " if names_row else ""
            raise ValueError(f"{where}{_problem(schema, wanted.agent, values, steps)}") from None


def _problem(schema: Schema, agent: int, values: Values, steps: np.ndarray) -> ValueError | None:
    """With the actions or rewards of these rows."""
    name = schema.agents[agent]
    try:
        check_action(schema.specs["action"][agent], [leaf[steps] for leaf in values.rows["action"]], name)
    except ValueError as error:
        return error
    rewards = values.rows["reward"][0][steps]
    bad = rewards[~np.isfinite(rewards)]
    return refusal(f"reward of {name!r} is {bad[0]}, not a finite float32") if len(bad) else None


def write_lives(
    rings: Rings, writer: ThreadWriter, placement: Placement, source: Source, progress: bool = False
) -> None:
    """Keep their lanes. `progress` shows a bar on a terminal."""
    with tqdm(total=int(placement.begins[-1]), unit="row", unit_scale=True, disable=None if progress else True) as bar:
        for start, stop, all_wanted in _pieces(rings.schema, placement):
            piece = _bind(writer.pending, placement, start, all_wanted, source(all_wanted))
            write_piece(rings, writer, piece, start, stop)
            bar.update(stop - start)


def _pieces(schema: Schema, placement: Placement) -> Iterator[tuple[int, int, list[Wanted]]]:
    """Ranges of writes, each with what it needs of the agents that have a life in it."""
    total = int(placement.begins[-1])
    edges = np.append(np.arange(0, total, max(PIECE_NBYTES // schema.row_nbytes, 1)), total)
    by_agent = np.split(placement.lives, placement.lives["agent"].searchsorted(range(1, len(schema.agents))))
    # For each agent and edge: how many of its lives have begun before, and how many have ended.
    begun = [lives["start"].searchsorted(edges) for lives in by_agent]
    ended = [(lives["start"] + lives["steps"]).searchsorted(edges) for lives in by_agent]
    for i in range(len(edges) - 1):
        start, stop = edges[i : i + 2].tolist()
        all_wanted = []
        for agent, own in enumerate(by_agent):
            lives = own[ended[agent][i] : begun[agent][i + 1]]
            if len(lives):
                first = lives[0]
                last = lives[-1]
                first_row = int(first["row"] + max(start - first["start"] - 1, 0))
                end_row = int(last["row"] + min(stop - last["start"], last["steps"]))
                all_wanted.append(Wanted(agent, first_row, end_row, lives, own[ended[agent][i] : ended[agent][i + 1]]))
        yield start, stop, all_wanted


def _bind(
    pending: PendingWrites, placement: Placement, start: int, all_wanted: list[Wanted], all_values: list[Values]
) -> Piece:
    schema = pending.schema
    agents = np.zeros(len(schema.agents), PROGRESS)
    sources = np.zeros((len(agents), max(map(len, schema.columns))), SOURCE)
    owners: list[np.ndarray] = []

    def locate(array: np.ndarray, first: int) -> tuple[int, int]:
        """The address that entry 0 would have if the array's first is entry `first`, and the stride."""
        owners.append(array if array[:1].flags.c_contiguous else np.ascontiguousarray(array))
        stride = owners[-1].strides[0]
        return owners[-1].ctypes.data - first * stride, stride

    first_life = 0
    for wanted, values in zip(all_wanted, all_values, strict=True):
        end = first_life + len(wanted.lives)
        agents[wanted.agent] = (first_life, end, *locate(values.rows["reward"][0], wanted.start))
        entries = []
        for kind in LABELS:
            for leaf, column in enumerate(schema.columns_of(wanted.agent, kind)):
                offset = pending.value_offset(wanted.agent, column)
                rows = locate(values.rows[kind][leaf], wanted.start)
                finals = locate(values.finals[kind][leaf], first_life) if kind in OBSERVED else (0, 0)
                entries.append((column.role, column.number, offset, column.leaf.nbytes, *rows, *finals))
        sources[wanted.agent, : len(entries)] = entries
        first_life = end
    episode = placement.begins.searchsorted(start, side="right") - 1
    # The kernel looks at a life even for an agent that has none, so there must be one.
    lives = np.concatenate([wanted.lives for wanted in all_wanted] or [placement.lives[:1]])
    return Piece(
        *owners,
        lives=lives,
        agents=agents,
        sources=sources,
        begins=placement.begins[episode:],
        lanes=placement.lanes[episode:],
    )
