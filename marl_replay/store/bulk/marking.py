"""From the flags and observations of flat arrays to their lives, with the warnings and errors that go with them."""

import math
import warnings
from collections.abc import Sequence
from typing import Annotated, TypeAlias

import numpy as np

from marl_replay.kernels import ArrayOf, Integers, address_of, kernel, load_i64, load_u8
from marl_replay.rings import Lives
from marl_replay.schema import Schema, refusal
from marl_replay.store.bulk import boundaries
from marl_replay.store.bulk.boundaries import Boundaries, Marks, find_lives
from marl_replay.store.bulk.fields import ArrayField, part_of
from marl_replay.store.bulk.fitting import shaped
from marl_replay.store.bulk.writing import PIECE_NBYTES

Fields: TypeAlias = dict[str, ArrayField]
Pairs: TypeAlias = dict[str, tuple[ArrayField, ArrayField]]
"""For each kind of field that has a `next_` twin: the field and its twin."""

_FLAGS = {
    "terminated": (boundaries.TERMINATED, boundaries.BAD_TERMINATED),
    "truncated": (boundaries.TRUNCATED, boundaries.BAD_TRUNCATED),
}
_ROWS_TO_JUDGE_BY = 100
_CALLER = 4
"""The `stacklevel` of the call of `Store.from_arrays`."""

_RowBytes: TypeAlias = Annotated[np.ndarray, ArrayOf(np.uint8, 2, strided=True)]


def lives_in(schema: Schema, fields: Fields, pairs: Pairs, rows: Sequence[int], turn_based: bool) -> Lives:
    """`rows` has the length of each agent's arrays."""
    marks = _marks(schema, fields, pairs, rows)
    traits = {"has_alive": "alive" in fields, "has_next": bool(pairs)}
    together = find_lives(marks, **traits) if len(set(rows)) == 1 else None
    if together is None or (turn_based and together.fault == boundaries.RETURNS_AT_ONCE):
        found = _paired([find_lives(marks[:size, [agent]], **traits) for agent, size in enumerate(rows)])
    else:
        found = together
    _raise_fault(found, fields)
    if not len(found.lives):
        raise refusal("These arrays hold no step. Without next_obs, a life that is truncated needs two rows")
    if found.final_rows:
        warnings.warn(
            f"Without next_obs, the last row of a truncated life is its final observation, and no step. "
            f"That holds for {found.final_rows} of {max(rows)} rows. One that ends an episode is a step for nobody.",
            stacklevel=_CALLER,
        )
    if max(rows) >= _ROWS_TO_JUDGE_BY and found.jumps > 0.9 * max(rows):
        warnings.warn(
            f"In {found.jumps} of {max(rows)} rows, next_obs is not the following obs, so nearly every step is an "
            "episode of its own. For history and n-step returns, each episode's rows must follow each other.",
            stacklevel=_CALLER,
        )
    if turn_based and found.dead_rows and fields["obs"].is_by_agent and "alive" not in fields:
        warnings.warn(
            f"In {found.dead_rows} rows, an agent that was flagged before the others was taken for dead. If its arrays "
            "have only its own turns, say so with an alive that is all true.",
            stacklevel=_CALLER,
        )
    return found.lives


def _paired(by_agent: list[Boundaries]) -> Boundaries:
    """In turn-based play, agents may have only their own turns. Their lives of equal number form an episode."""
    for agent, own in enumerate(by_agent):
        if own.fault:
            return own._replace(agent=agent)
        own.lives["agent"] = agent
    episodes = sorted(own.episodes for own in by_agent)
    if episodes[0] < episodes[-1]:
        warnings.warn(
            f"One agent has {episodes[0]} lives and another {episodes[-1]}. Every step is stored, but "
            "store.episodes() may pair lives of different games.",
            stacklevel=_CALLER + 1,
        )
    lives = np.concatenate([own.lives for own in by_agent])
    lives = lives.take(np.argsort(lives["episode"], kind="stable"))
    return by_agent[0]._replace(lives=lives, final_rows=sum(own.final_rows for own in by_agent), dead_rows=0)


def _raise_fault(found: Boundaries, fields: Fields) -> None:
    if found.fault == boundaries.RETURNS_AT_ONCE:
        raise refusal(
            f"{fields['alive'].label(found.agent)} is true in row {found.row + 1}, right after a flag, while others "
            "go on. A final observation needs a row of its own, so it must be false there"
        )
    for name, (_, fault) in _FLAGS.items():
        if found.fault == fault:
            raise _not_a_flag(fields[name], found.agent, found.row)


def _not_a_flag(field: ArrayField, agent: int, row: int) -> ValueError:
    value = field.read_one(agent, row, row + 1).item()
    return refusal(f"{field.label(agent)} is {value} in row {row}, but a flag must be 0 or 1")


def _marks(schema: Schema, fields: Fields, pairs: Pairs, rows: Sequence[int]) -> Marks:
    marks = np.zeros((max(rows), len(rows)), np.uint8)
    size = max(PIECE_NBYTES // (schema.row_nbytes if pairs else 32 * len(rows)), 1)
    for start in range(0, len(marks), size):
        ranges = [(agent, start, min(start + size, own)) for agent, own in enumerate(rows) if start < own]
        targets = [marks[start:stop, agent] for agent, _, stop in ranges]
        for name, (bit, bad_bit) in _FLAGS.items():
            for target, flags in zip(targets, fields[name].read(ranges), strict=True) if name in fields else ():
                target[np.flatnonzero(flags != 0)] |= bit
                target[_not_flags(flags)] |= bad_bit
        for i, alive in enumerate(fields["alive"].read(ranges) if "alive" in fields else ()):
            if len(bad := _not_flags(alive)):
                raise _not_a_flag(fields["alive"], ranges[i][0], start + int(bad[0]))
            targets[i][np.flatnonzero(alive == 0)] |= boundaries.ABSENT
        for kind, pair in pairs.items():
            _mark_jumps(schema, kind, pair, ranges, rows, targets)
    return marks


def _not_flags(values: np.ndarray) -> np.ndarray:
    return np.empty(0, np.int64) if values.dtype == bool else np.flatnonzero((values != 0) & (values != 1))


def _mark_jumps(
    schema: Schema,
    kind: str,
    pair: tuple[ArrayField, ArrayField],
    ranges: list[tuple[int, int, int]],
    rows: Sequence[int],
    targets: list[np.ndarray],
) -> None:
    field, twin = pair
    following = field.read([(agent, start + 1, stop + 1) for agent, start, stop in ranges])
    for (agent, start, stop), target, then, told in zip(ranges, targets, following, twin.read(ranges), strict=True):
        spec = schema.specs[kind][agent]
        if spec is None or (then is None and told is None):
            continue
        size = min(stop, rows[agent] - 1) - start
        name = schema.agents[agent]
        then = shaped(spec, then, field.name, name)
        told = shaped(spec, part_of(told, slice(size)), twin.name, name)
        for leaf, first, second in zip(spec.leaves, then, told, strict=True):
            target[_rows_that_differ(leaf.dtype, first, second)] |= boundaries.JUMPS


def _rows_that_differ(dtype: np.dtype, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """As the store will hold them. NaNs are equal."""
    first = _flat_rows(first, dtype)
    second = _flat_rows(second, dtype)
    rows = np.empty(len(first), np.int64)
    rows = rows[: _list_unequal_rows.run(first.view(np.uint8), second.view(np.uint8), rows)]
    first = first[rows]
    second = second[rows]
    return rows[((first != second) & ((first == first) | (second == second))).any(1)]


def _flat_rows(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`[rows, size]`, with each row in one stretch of memory."""
    with np.errstate(all="ignore"):
        rows = array.reshape(len(array), math.prod(array.shape[1:])).astype(dtype, copy=False)
    return rows if rows.strides[1] == dtype.itemsize else rows.copy()


@kernel
def _list_unequal_rows(first: _RowBytes, second: _RowBytes, rows: Integers) -> int:
    """Those whose bytes differ. Returns how many they are."""
    nbytes = first.shape[1]
    found = 0
    for row in range(len(first)):
        one = address_of(first) + row * first.strides[0]
        other = address_of(second) + row * second.strides[0]
        differences = 0
        for word in range(nbytes >> 3):
            differences |= load_i64(one + 8 * word) ^ load_i64(other + 8 * word)
        for byte in range(nbytes & ~7, nbytes):
            differences |= load_u8(one + byte) ^ load_u8(other + byte)
        rows[found] = row
        found += differences != 0
    return found
