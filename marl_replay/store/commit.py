"""The kernels that change a store. One call checks some staged slots, then applies all of them or none.

A slot is: operation, lane (int64 each), a float64 reward per agent, then three bytes per agent (all the
terminations, all the truncations, all the "is given an observation"), then the columns.
"""

import numpy as np

from marl_replay._native import (
    copy,
    fence,
    helper,
    kernel,
    load_f64,
    load_i32,
    load_i64,
    load_number,
    load_u8,
    memset,
    prefetch,
    store_f32,
    store_i32,
    store_u8,
)
from marl_replay.store.rows import (
    ACTED,
    ACTED_BEFORE,
    ADDRESS,
    AGE,
    ALIVE,
    CURSOR_SIZE,
    DONE,
    EPISODE_NUMBER,
    EPISODES,
    FLOOR,
    HEAD,
    IS_STEP,
    MAX_AGE,
    OBSERVED,
    ORIGIN,
    REWARD,
    ROLE,
    SEEN,
    SHARED,
    SIZE,
    STAGED,
    STATUS,
    STEPS_EVER,
    STEPS_HELD,
    STRIDE,
    TAIL,
    TERMINATED,
    TRUNCATED,
    header_of,
    row_of,
)

# ADD is a step. CHAIN is a step after which a flagged agent lives on at once: its next life's first
# observation stands in for the final one. END truncates the open lives, and BEGIN then starts new ones.
# AMEND replaces the final observation of a life that has just ended.
ADD, CHAIN, BEGIN, END, AMEND, CLEAR = range(6)

# settings. A DURABLE store journals each commit. WRITING is the number of slots being applied.
BLOCK, TURN_BASED, DURABLE, SLOT_SIZE, VERSION, WRITING = range(6)

# What `commit` refuses. It returns (slot * agents + agent) * 8 + fault, or 0.
NO_EPISODE, NO_OBSERVATION, BAD_REWARD, BAD_ACTION = 1, 2, 3, 4

# limits[agent, k]: one element of an action. Its slot offset, number code (0 ends the list) and range.
OFFSET, CODE, LOW, HIGH = range(4)

REWARDS = 16


@helper
def _action_fits(slot: int, limits: np.ndarray, agent: int) -> bool:
    for k in range(limits.shape[1]):
        code = int(limits[agent, k, CODE])
        if code == 0:
            break
        value = load_number(slot + int(limits[agent, k, OFFSET]), code)
        if not limits[agent, k, LOW] <= value <= limits[agent, k, HIGH]:
            return False
    return True


@helper
def _fault(slot: int, cursors: np.ndarray, limits: np.ndarray, turn_based: bool) -> int:
    """agent * 8 + fault for the first thing wrong with a step, or 0."""
    lane, agents = load_i64(slot + 8), cursors.shape[1]
    given = slot + REWARDS + 10 * agents
    fault = NO_EPISODE
    for agent in range(agents):
        if not cursors[lane, agent, ALIVE]:
            continue
        fault = 0
        if not load_u8(given + agent):
            if not turn_based:
                return agent * 8 + NO_OBSERVATION
        elif not abs(np.float32(load_f64(slot + REWARDS + 8 * agent))) < np.inf:
            return agent * 8 + BAD_REWARD
        elif not _action_fits(slot, limits, agent):
            return agent * 8 + BAD_ACTION
    return fault


@helper
def _copy_role(slot: int, columns: np.ndarray, agent: int, row: int, role: int) -> None:
    for column in range(1, columns.shape[1]):
        if columns[agent, column, ROLE] == role:
            target = columns[agent, column, ADDRESS] + row * columns[agent, column, STRIDE]
            copy(target, slot + columns[agent, column, STAGED], columns[agent, column, SIZE])


@helper
def _append_row(
    slot: int, cursors: np.ndarray, columns: np.ndarray, block: int, lane: int, agent: int, age: int
) -> int:
    """Write the track's next row; an `age` of -1 leaves it empty. Returns 1 if it replaced a held step."""
    head = cursors[lane, agent, HEAD]
    if head - cursors[lane, agent, TAIL] == block:  # Withdraw the oldest row before overwriting it.
        cursors[lane, agent, TAIL] += 1
        if cursors[lane, agent, TAIL] - cursors[lane, agent, ORIGIN] == block:
            cursors[lane, agent, ORIGIN] += block
    row = row_of(cursors, block, lane, agent, head)
    header = columns[agent, 0, ADDRESS] + row * columns[agent, 0, STRIDE]
    lost, stale = load_u8(header + IS_STEP), load_u8(header + STATUS) & OBSERVED
    for column in range(1, columns.shape[1]):
        role, size = columns[agent, column, ROLE], columns[agent, column, SIZE]
        target = columns[agent, column, ADDRESS] + row * columns[agent, column, STRIDE]
        if (role == SEEN and age >= 0) or (role == SHARED and agent == 0):
            copy(target, slot + columns[agent, column, STAGED], size)
        elif role == EPISODE_NUMBER:
            store_i32(target, cursors[lane, 0, EPISODES])
        elif stale and (role == SEEN or role == DONE):  # noqa: SIM109
            memset(target, 0, size)
    memset(header, 0, 12)
    store_i32(header + AGE, max(age, 0))
    store_u8(header + STATUS, (age >= 0) * OBSERVED + cursors[lane, agent, ACTED] * ACTED_BEFORE)
    cursors[lane, agent, HEAD] = head + 1  # Publish it.
    prefetch(header + columns[agent, 0, STRIDE])
    prefetch(header + columns[agent, 0, STRIDE] + 64)
    return lost


@helper
def _write(slot: int, cursors: np.ndarray, columns: np.ndarray, block: int, turn_based: bool) -> None:
    operation, lane, agents = load_i64(slot), load_i64(slot + 8), cursors.shape[1]
    flags = slot + REWARDS + 8 * agents
    stepping = operation <= CHAIN
    cursors[lane, 0, EPISODES] += operation == BEGIN
    steps = lost = 0
    for agent in range(agents):
        given = operation != END and load_u8(flags + 2 * agents + agent) != 0
        newest, alive = cursors[lane, agent, HEAD] - 1, cursors[lane, agent, ALIVE]
        terminated = stepping and load_u8(flags + agent) != 0
        ended = terminated or (stepping and load_u8(flags + agents + agent) != 0)
        age = 0 if given and not ended else -1
        if alive:
            row = row_of(cursors, block, lane, agent, newest)
            header = columns[agent, 0, ADDRESS] + row * columns[agent, 0, STRIDE]
            if not stepping:
                if load_i32(header + AGE) > 0:
                    store_u8(header_of(cursors, columns, block, lane, agent, newest - 1) + TRUNCATED, 1)
                alive = 0
            elif given:
                _copy_role(slot, columns, agent, row, DONE)
                store_f32(header + REWARD, load_f64(slot + REWARDS + 8 * agent))
                store_u8(header + IS_STEP, 1)
                store_u8(header + TERMINATED, terminated)
                store_u8(header + TRUNCATED, ended and not terminated)
                steps += 1
                chained = ended and operation == CHAIN
                age = 0 if chained else min(load_i32(header + AGE) + 1, MAX_AGE)
                alive = int(not ended)
                cursors[lane, agent, ACTED] = not chained
        if operation == BEGIN:
            cursors[lane, agent, ACTED] = 0
        cursors[lane, agent, ALIVE] = alive or age == 0
        if operation != END and (age >= 0 or not turn_based):
            lost += _append_row(slot, cursors, columns, block, lane, agent, age)
    if not turn_based:
        steps, lost = min(steps, 1), min(lost, 1)
    cursors[lane, 0, STEPS_HELD] += steps - lost
    cursors[lane, 0, STEPS_EVER] += steps


@helper
def _revise(slot: int, cursors: np.ndarray, columns: np.ndarray, block: int) -> None:
    operation, lane, agents = load_i64(slot), load_i64(slot + 8), cursors.shape[1]
    for agent in range(agents):
        newest = cursors[lane, agent, HEAD] - 1
        if operation == CLEAR:
            for count in range(max(cursors[lane, agent, FLOOR], cursors[lane, agent, TAIL]), newest):
                store_u8(header_of(cursors, columns, block, lane, agent, count) + IS_STEP, 0)
            cursors[lane, agent, FLOOR] = max(newest, 0)
            cursors[lane, agent, STEPS_HELD] = 0
        elif load_u8(slot + REWARDS + 10 * agents + agent):
            _copy_role(slot, columns, agent, row_of(cursors, block, lane, agent, newest), SEEN)


@kernel
def commit(
    stage: int, slots: int, settings: np.ndarray, cursors: np.ndarray, columns: np.ndarray, limits: np.ndarray
) -> int:
    """Apply the first `slots` slots at the address `stage`, each to a lane of its own.

    `cursors` is `[2, lanes, agents, CURSOR_SIZE]`. A durable store first copies the lanes' cursors to the
    second half, so that a commit cut short by the death of the process can be run again from its start.
    """
    block, turn_based, size = settings[BLOCK], settings[TURN_BASED] != 0, settings[SLOT_SIZE]
    live, agents = cursors[0], cursors.shape[2]
    for i in range(slots):
        if load_i64(stage + i * size) <= CHAIN:
            fault = _fault(stage + i * size, live, limits, turn_based)
            if fault:
                return i * agents * 8 + fault
    if settings[DURABLE]:
        for i in range(slots):
            lane = load_i64(stage + i * size + 8)
            for agent in range(agents):
                for k in range(CURSOR_SIZE):
                    cursors[1, lane, agent, k] = live[lane, agent, k]
        fence()
        settings[WRITING] = slots
        fence()
    for i in range(slots):
        if load_i64(stage + i * size) <= END:
            _write(stage + i * size, live, columns, block, turn_based)
        else:
            _revise(stage + i * size, live, columns, block)
    settings[VERSION] += 1
    if settings[DURABLE]:
        fence()
        settings[WRITING] = 0
        fence()
    return 0
