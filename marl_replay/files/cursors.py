"""Cursors as files have them: as plain integers, for rings that are packed end to end."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from marl_replay.files.manifest import damaged
from marl_replay.rings import RingView, find_damage
from marl_replay.schema import Schema, Table


def as_integers(cursors: np.ndarray) -> np.ndarray:
    """A view with a last axis for the fields of a cursor."""
    return cursors[..., None].view(np.int64)


def rows_per_member(cursors: np.ndarray, table: Table) -> np.ndarray:
    """How many rows each member of a table has, over all lanes."""
    return (cursors["head"] - cursors["tail"]).sum(0)[list(table.agents)]


def packed_starts(cursors: np.ndarray) -> np.ndarray:
    """Where each ring begins among its agent's rows, if only filled rows are kept."""
    held = cursors["head"] - cursors["tail"]
    return held.cumsum(0) - held


def check_cursors(file: Path, cursors: np.ndarray, schema: Schema, *, was_resized: bool) -> None:
    """Kernels trust the cursors with addresses, so those from a file must be possible ones.

    `was_resized` says whether the store may once have been loaded with another capacity.
    """
    held = cursors["head"] - cursors["tail"]
    wrapped = cursors["tail"] - cursors["origin"]
    rules = [
        (as_integers(cursors) >= 0) & (as_integers(cursors) < 2**62),
        (wrapped >= 0) & (wrapped < schema.ring_size),
        (held >= 0) & (held <= schema.ring_size),
        (held == schema.ring_size) | (wrapped == 0),  # Only a full ring has wrapped.
        cursors["head"] < 2**62 // cursors.size,  # An index must fit an int64.
        cursors["floor"] <= np.maximum(cursors["head"] - 1, 0),
        cursors["acted"] <= 1,
        cursors["steps_held"] <= cursors["steps_ever"],
        (cursors["episodes"][:, :1] > 0) | (cursors["head"] == 0),
        cursors["alive"] <= np.minimum(held, 1),
    ]
    if not was_resized:
        rules += [cursors["origin"] % schema.ring_size == 0, (held == schema.ring_size) | (cursors["tail"] == 0)]
    if not schema.turn_based:  # The rings of a lane move together.
        rules += [cursors[name] == cursors[name][:, :1] for name in ("head", "tail", "floor", "origin")]
    if not all(rule.all() for rule in rules):
        raise damaged(file, "is damaged: it holds impossible write positions")


def check_rows(rings: RingView, file_of: Callable[[str], Path]) -> None:
    """The rows must fit each other and the cursors. `file_of` gives the file of an array's name."""
    if damage := find_damage(rings):
        whose = f"the rows of {rings.schema.agents[damage.agent]!r} in lane {damage.lane}"
        problem = f"or {file_of('cursors').name} is damaged: {whose} cannot have been recorded like this"
        raise damaged(file_of(rings.schema.records[damage.agent].name), problem)
