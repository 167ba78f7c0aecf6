"""The kernels that change a store. One call checks some staged slots, then applies all of them or none.

A slot is: operation, lane (int64 each), a float64 reward per agent, then three bytes per agent (all the
terminations, all the truncations, all the "is given an observation"), then the columns.
"""

import numpy as np
from numba import float64, int64

from marl_replay._native import (
    copy,
    direct,
    fence,
    helper,
    load_f64,
    load_i32,
    load_i64,
    load_number,
    load_u8,
    memcpy,
    memset,
    prefetch,
    store_f32,
    store_i32,
    store_u8,
    unsigned,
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
    START,
    STATUS,
    STEPS_EVER,
    STEPS_HELD,
    STRIDE,
    TAIL,
    TERMINATED,
    TRUNCATED,
)

# ADD is a step. CHAIN is a step after which a flagged agent lives on at once: its next life's first
# observation stands in for the final one. END truncates the open lives, and BEGIN then starts new ones.
# AMEND replaces the final observation of a life that has just ended.
ADD, CHAIN, BEGIN, END, AMEND, CLEAR = range(6)

# settings. A DURABLE store journals each commit. WRITING is the number of slots being applied.
BLOCK, TURN_BASED, DURABLE, SLOT_SIZE, VERSION, WRITING = range(6)

# What `commit` refuses. It returns (slot * agents + agent) * 8 + fault, or 0.
NO_EPISODE, NO_OBSERVATION, BAD_REWARD, BAD_ACTION = 1, 2, 3, 4

# limits[agent, k]: one element of an action. Its slot offset, number code (0: no element) and range.
OFFSET, CODE, LOW, HIGH = range(4)

REWARDS = 16


@helper
def _fault(slot: int, cursors: np.ndarray, limits: np.ndarray, turn_based: bool) -> int:
    """agent * 8 + fault for the first thing wrong with a step, or 0. `cursors` are the lane's."""
    given, fault = slot + REWARDS + 10 * len(cursors), NO_EPISODE
    for agent in range(len(cursors)):
        if not cursors[agent, ALIVE]:
            continue
        fault = 0
        if not load_u8(given + agent):
            if turn_based:
                continue
            return agent * 8 + NO_OBSERVATION
        if not abs(np.float32(load_f64(slot + REWARDS + 8 * agent))) < np.inf:
            return agent * 8 + BAD_REWARD
        for k in range(limits.shape[1]):
            offset, code = int(limits[agent, k, OFFSET]), int(limits[agent, k, CODE])
            if code and not limits[agent, k, LOW] <= load_number(slot + offset, code) <= limits[agent, k, HIGH]:
                return agent * 8 + BAD_ACTION
    return fault


@helper
def _write(slot: int, cursors: np.ndarray, columns: np.ndarray, block: int, turn_based: bool) -> None:
    """Complete each agent's newest row as a step, if it acted, and give it a new one. `cursors` are the lane's."""
    operation, agents = load_i64(slot), len(cursors)
    flags, stepping = slot + REWARDS + 8 * agents, operation <= CHAIN
    cursors[0, EPISODES] += operation == BEGIN
    steps = lost = 0
    for agent in range(agents):
        cursor, headers, stride = cursors[agent], columns[agent, 0, ADDRESS], columns[agent, 0, STRIDE]
        head, alive, acted, start = (cursor[HEAD], cursor[ALIVE], cursor[ACTED] * (operation != BEGIN), cursor[START])
        position = head - cursor[ORIGIN]
        new = start + (position - block if position >= block else position)
        newest = (new if new > start else new + block) - 1
        given = operation != END and load_u8(flags + 2 * agents + agent) != 0
        terminated = stepping and load_u8(flags + agent) != 0
        ended = terminated or (stepping and load_u8(flags + agents + agent) != 0)
        acts, age = alive != 0 and stepping and given, 0 if given and not ended else -1  # -1: an empty row.

        header = headers + newest * stride
        if acts:
            store_f32(header + REWARD, load_f64(slot + REWARDS + 8 * agent))
            store_u8(header + IS_STEP, 1)
            store_u8(header + TERMINATED, terminated)
            store_u8(header + TRUNCATED, ended and not terminated)
            acted = 0 if ended and operation == CHAIN else 1
            alive, age, steps = int(not ended), min(load_i32(header + AGE) + 1, MAX_AGE) * acted, steps + 1
        elif alive and not stepping:
            if load_i32(header + AGE) > 0:
                store_u8(header + stride * (-1 if newest > start else block - 1) + TRUNCATED, 1)
            alive = 0
        cursor[ALIVE], cursor[ACTED] = alive or age == 0, acted
        if operation == END or (age < 0 and turn_based):
            continue

        if head - cursor[TAIL] == block:  # Withdraw the oldest row before overwriting it.
            cursor[TAIL] += 1
            cursor[ORIGIN] += block * (cursor[TAIL] - cursor[ORIGIN] == block)
        header = headers + new * stride
        lost, stale = lost + load_u8(header + IS_STEP), load_u8(header + STATUS) & OBSERVED
        for column in range(1, columns.shape[1]):
            entry = columns[agent, column]
            role, size, step, staged = entry[ROLE], entry[SIZE], entry[STRIDE], slot + entry[STAGED]
            target = entry[ADDRESS] + new * step
            if role == DONE and acts:
                copy(target + (newest - new) * step, staged, size)
            if (role == SEEN and age >= 0) or (role == SHARED and agent == 0):
                copy(target, staged, size)
            elif role == EPISODE_NUMBER:
                store_i32(target, cursors[0, EPISODES])
            elif stale and role != SHARED:
                memset(target, 0, 8) if size == 8 else memset(target, 0, size)
        memset(header, 0, 12)
        store_i32(header + AGE, max(age, 0))
        store_u8(header + STATUS, (age >= 0) * OBSERVED + acted * ACTED_BEFORE)
        cursor[HEAD] = head + 1  # Publish it.
        prefetch(header + stride)
        prefetch(header + stride + 64)
    cursors[0, STEPS_HELD] += steps - lost if turn_based else min(steps, 1) - min(lost, 1)
    cursors[0, STEPS_EVER] += steps if turn_based else min(steps, 1)


@direct(int64, int64, int64[::1], int64[:, :, :, ::1], int64[:, :, ::1], float64[:, :, ::1])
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
        lane = unsigned(load_i64(stage + i * size + 8))
        fault = _fault(stage + i * size, live[lane], limits, turn_based) if load_i64(stage + i * size) <= CHAIN else 0
        if fault:
            return i * agents * 8 + fault
        if settings[DURABLE]:
            memcpy(cursors[1, lane].ctypes.data, live[lane].ctypes.data, 8 * agents * CURSOR_SIZE)
    if settings[DURABLE]:
        fence()
        settings[WRITING] = slots
        fence()

    for i in range(slots):
        slot = stage + i * size
        operation, own = load_i64(slot), live[unsigned(load_i64(slot + 8))]
        if operation <= END:
            _write(slot, own, columns, block, turn_based)
        # CLEAR and AMEND stand here: as a helper on `row_of`, they add a tenth to the first batch's compile time.
        for agent in range(agents if operation > END else 0):
            cursor, headers, stride = own[agent], columns[agent, 0, ADDRESS], columns[agent, 0, STRIDE]
            newest = cursor[HEAD] - 1
            if operation == CLEAR:
                for count in range(max(cursor[FLOOR], cursor[TAIL]), newest):
                    store_u8(headers + (cursor[START] + (count - cursor[ORIGIN]) % block) * stride + IS_STEP, 0)
                cursor[FLOOR], cursor[STEPS_HELD] = max(newest, 0), 0
            elif load_u8(slot + REWARDS + 10 * agents + agent):
                row = cursor[START] + (newest - cursor[ORIGIN]) % block
                for entry in columns[agent]:
                    if entry[ROLE] == SEEN:
                        memcpy(entry[ADDRESS] + row * entry[STRIDE], slot + entry[STAGED], entry[SIZE])

    settings[VERSION] += 1
    if settings[DURABLE]:
        fence()
        settings[WRITING] = 0
        fence()
    return 0
