"""The kernel that stores whole lives. It fills one pending write after the other, and commits each as `add` would.

Most writes lie in a *run*, in which no life begins or ends. In memory that has never been written, a run's rows are
filled directly, agent by agent, which is several times as fast.
"""

from typing import Annotated, TypeAlias

import numpy as np

from marl_replay.kernels import (
    ArrayOf,
    Bound,
    Integers,
    copy,
    helper,
    kernel,
    load_f32,
    load_number,
    record_reader,
    signed,
    unsigned,
)
from marl_replay.rings.commit import advance_sequences, commit, explain
from marl_replay.rings.pending import ADD, BEGIN, RESUME, PendingArrays
from marl_replay.rings.rings import Rings
from marl_replay.rings.rows import RingArrays
from marl_replay.rings.writer import ThreadWriter
from marl_replay.schema import ACTED_BEFORE, HEADER, MAX_AGE, OBSERVED, SHARED, WITH_STEP

LIFE = np.dtype(
    [
        ("episode", np.int64),
        ("agent", np.int64),
        ("start", np.int64),  # The write with its first observation, counted from its episode's or from the very first.
        ("steps", np.int64),  # At least 1.
        ("row", np.int64),  # Where its first step is in the agent's arrays.
        ("terminated", np.int64),
    ],
    align=True,
)
Lives: TypeAlias = Annotated[np.ndarray, ArrayOf(LIFE)]

SOURCE = np.dtype(
    [
        ("role", np.int64),  # 0 beyond the agent's last.
        ("column", np.int64),  # Its number.
        ("offset", np.int64),  # Where the value goes in a pending write.
        ("nbytes", np.int64),
        ("address", np.int64),  # Of the value in row 0, which may be before the array's first.
        ("stride", np.int64),
        ("final_address", np.int64),  # Of the final value of life 0, likewise.
        ("final_stride", np.int64),
    ],
    align=True,
)

PROGRESS = np.dtype(
    [
        ("life", np.int64),  # The agent's present or next life.
        ("end", np.int64),  # The life after its last.
        ("rewards", np.int64),  # The address of the float32 reward of row 0.
        ("reward_stride", np.int64),
    ],
    align=True,
)


class Piece(Bound):
    """Where the values of some consecutive writes are. Its owners are the arrays behind the addresses."""

    lives: Lives  # By agent, then in order. `start` is counted from the very first write.
    agents: Annotated[np.ndarray, ArrayOf(PROGRESS)]
    sources: Annotated[np.ndarray, ArrayOf(SOURCE, 2)]  # [agents, leaves]
    begins: Integers  # Each episode's first write, and at the end the number of all writes.
    lanes: Integers  # Each episode's.


def write_piece(rings: Rings, writer: ThreadWriter, piece: Piece, start: int, stop: int) -> None:
    """Commit the writes with `start <= write < stop`, or raise at the first bad one. Keep the piece's lanes."""
    pending = writer.pending
    if not (rings.storages.are_used or rings.sends_writes):
        fault = _write.run(rings.arrays, pending.arrays, piece, start, stop, True)
        if fault:
            raise explain(pending, fault)
        return
    for write in range(start, stop):  # Python has to see each write.
        _write.run(rings.arrays, pending.arrays, piece, write, write + 1, False)
        rings.commit(writer)


_commit = helper(commit.function)
_writable_header_at = record_reader(HEADER, writes=True)


@helper
def _stage(pending: PendingArrays, piece: Piece, write: int) -> bool:
    """Fill in the first pending write's values. Returns whether anybody takes a step."""
    has_step = False
    has_state = False
    for agent in range(len(piece.agents)):
        own = piece.agents[agent]
        number = own.life
        life = piece.lives[unsigned(min(number, len(piece.lives) - 1))]
        t = write - life.start if number < own.end else -1
        is_final = t == life.steps
        pending.given[0, agent] = t >= 0
        pending.terminated[0, agent] = is_final and life.terminated != 0
        pending.truncated[0, agent] = is_final and life.terminated == 0
        if t < 0:
            continue
        own.life += is_final
        row = life.row + t
        if t:
            pending.reward[0, agent] = load_f32(own.rewards + (row - 1) * own.reward_stride)
            has_step = True
        for leaf in range(piece.sources.shape[1]):
            source = piece.sources[agent, leaf]
            address = source.address + row * source.stride
            if source.role == WITH_STEP:
                address -= source.stride
            elif is_final:
                address = source.final_address + number * source.final_stride
            if source.role and (t or source.role != WITH_STEP) and not (has_state and source.role == SHARED):
                copy(pending.address + source.offset, address, source.nbytes)
        has_state |= not (is_final and life.terminated)  # Only there may zeros stand in for the state.
    return has_step


@helper
def _are_good_steps(pending: PendingArrays, piece: Piece, agent: int, row: int, size: int) -> bool:
    """Whether a commit would take the rewards and actions of `size` rows."""
    own = piece.agents[agent]
    are_good = True
    for i in range(row, row + size):
        are_good &= abs(load_f32(own.rewards + i * own.reward_stride)) < np.inf
    for limit in pending.limits[agent]:
        for source in piece.sources[agent]:
            within = limit.offset - source.offset
            for i in range(row, row + size if limit.code and 0 <= within < source.nbytes else row):
                are_good &= (
                    limit.low <= load_number(source.address + i * source.stride + within, limit.code) <= limit.high
                )
    return are_good


@helper
def _length_of_run(rings: RingArrays, pending: PendingArrays, piece: Piece, lane: int, write: int, stop: int) -> int:
    """How many writes from this one on can be done as a run. It may be 0."""
    size = min(stop - write, rings.ring_size - rings.cursors[lane, 0].head)
    has_step = False
    for agent in range(len(piece.agents)):
        own = piece.agents[agent]
        if own.life < own.end:
            life = piece.lives[own.life]
            is_alive = life.start < write
            size = min(size, life.start + min(life.steps, MAX_AGE) - write if is_alive else life.start - write)
            has_step |= is_alive
    if size <= 0 or not has_step or rings.cursors[lane, 0].tail:
        return 0
    for agent in range(len(piece.agents)):
        if rings.cursors[lane, agent].alive:
            life = piece.lives[piece.agents[agent].life]
            if not _are_good_steps(pending, piece, agent, life.row + write - life.start - 1, size):
                return 0
    return size


@helper
def _write_run(rings: RingArrays, piece: Piece, lane: int, write: int, size: int) -> None:
    """What `size` commits would do to a parallel store whose rings have not wrapped."""
    for agent in range(len(piece.agents)):
        cursor = rings.cursors[lane, agent]
        headers = rings.columns[agent, 0]
        newest = cursor.start + cursor.head - 1
        cursor.head += size
        if not cursor.alive:
            for position in range(newest + 1, newest + 1 + size):
                _writable_header_at(headers.address + position * headers.stride).status = cursor.acted * ACTED_BEFORE
            continue
        cursor.acted = True
        own = piece.agents[agent]
        life = piece.lives[own.life]
        t = write - life.start
        row = life.row + t
        for leaf in piece.sources[agent]:
            column = rings.columns[agent, leaf.column]
            back = signed(leaf.role == WITH_STEP)
            target = column.address + (newest + 1 - back) * column.stride
            source = leaf.address + (row - back) * leaf.stride
            nbytes = leaf.nbytes
            target_stride = column.stride
            source_stride = leaf.stride
            for i in range(size if leaf.role else 0):
                copy(target + i * target_stride, source + i * source_stride, nbytes)
        address = headers.address + newest * headers.stride
        stride = headers.stride
        rewards = own.rewards + (row - 1) * own.reward_stride
        reward_stride = own.reward_stride
        for i in range(size):
            step = _writable_header_at(address + i * stride)
            step.is_step = True
            step.reward = load_f32(rewards + i * reward_stride)
            following = _writable_header_at(address + (i + 1) * stride)
            following.age = t + i
            following.status = OBSERVED + ACTED_BEFORE
    rings.cursors[lane, 0].steps_held += size
    rings.cursors[lane, 0].steps_ever += size


@kernel
def _write(rings: RingArrays, pending: PendingArrays, piece: Piece, start: int, stop: int, commits: bool) -> int:
    """Returns the fault of a commit, or 0. Unless it `commits`, it only fills the pending write."""
    takes_runs = commits and not rings.is_shared and not rings.turn_based
    episode = 0
    write = start
    while write < stop:
        while write >= piece.begins[episode + 1]:
            episode += 1
        lane = piece.lanes[episode]
        size = _length_of_run(rings, pending, piece, lane, write, stop) if takes_runs else 0
        if size:
            advance_sequences(rings, piece.lanes[episode : episode + 1])
            _write_run(rings, piece, lane, write, size)
            advance_sequences(rings, piece.lanes[episode : episode + 1])
            write += size
            continue
        has_step = _stage(pending, piece, write)
        pending.operation[0] = BEGIN if write == piece.begins[episode] else ADD if has_step else RESUME
        pending.lane[0] = lane
        fault = _commit(rings, pending, signed(1)) if commits else 0
        if fault:
            return fault
        write += 1
    return 0
