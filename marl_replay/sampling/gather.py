"""The kernel that turns picks into a batch's bytes.

A *cell* is one place in a batch: a draw, or one position of a drawn sequence. A *slot* is one entry of the
agent axis. Cells go through three passes, a chunk at a time: find their rows, walk their windows, and do the
plan's copies. The next chunk's rows are found and prefetched first, and arrive from memory meanwhile.
"""

import numpy as np

from marl_replay._native import (
    copy,
    helper,
    load_f32,
    load_i32,
    load_number,
    load_u8,
    long_kernel,
    memset,
    on_stack,
    prefetch,
    store_f32,
    store_i32,
    store_i64,
    store_u8,
    unsigned,
)
from marl_replay.sampling.picks import AGENT, COUNT, LANE, LIMIT
from marl_replay.store import rows
from marl_replay.store.rows import row_of

# plan: the sampler's constants, then the offset of each output that is not a copy, then each slot's agent.
# DETAILED asks for the outputs from AGE on. REACH_BACK and REACH_ON are the bytes to prefetch around a header.
# BLANK is the address of zeros, which stand in for every row that is not there.
BLOCK, JOINT, NOW, REPEAT, DETAILED, REACH_BACK, REACH_ON, CHUNK, BLANK = range(9)
INDEX, REWARD, DISCOUNT, TERMINATED, TRUNCATED, ALIVE, NEXT_ALIVE, TEAM_DISCOUNT, VALID = range(9, 18)
AGE, NEXT_AGE, WINDOW = range(18, 21)
SLOTS = 21

# copies[agent, k]: SIZE bytes a row from SOURCE, every STRIDE bytes, to the block's offset TARGET. The copy takes
# FRAMES rows that end LAG steps before t, or before t + m if NEXT. If DEFERRED, it writes only their addresses.
# CODE is a mask's number code, and a relabelled goal comes from GOAL_SOURCE instead.
MODE, SOURCE, STRIDE, SIZE, TARGET, NEXT, FRAMES, LAG, DEFERRED, CODE, GOAL_SOURCE, GOAL_STRIDE = range(12)
COPY_SIZE = 12

# Modes. ONE row; the same for the whole TEAM; observation FRAMES and ACTIONS differ in how they are padded.
DONE, ONE, TEAM, OBSERVATIONS, ACTIONS, MASK = range(6)

# places[column, cell of the chunk]. RING is the first row of the cell's track. ROW and AGE, and their twins at
# t + m, are indexed by NEXT. An age counts the steps into the life; it is -1 where there is no observation.
_AGENT, _RING, _HEADER, _STRIDE, _LIMIT, _ROW, _NEXT_ROW, _AGE, _NEXT_AGE, _GOAL = range(10)
MOST_CELLS = 32
_two_chunks = on_stack(2, 10, MOST_CELLS)


@helper
def _locate(
    cursors: np.ndarray, columns: np.ndarray, plan: np.ndarray, own: int, cells: np.ndarray, places: np.ndarray
) -> None:
    """`own` is the slot's agent, or -1 to take each pick's. A cell without a pick gets the limit -1."""
    block, blank = plan[BLOCK], plan[BLANK]
    for i in range(len(cells)):
        agent = unsigned(cells[i, AGENT] if own < 0 else own)
        lane, count = unsigned(cells[i, LANE]), cells[i, COUNT]
        places[_AGENT, i] = agent
        if count < 0:
            places[_HEADER, i], places[_STRIDE, i], places[_LIMIT, i] = blank, 0, -1
            continue
        row, stride = row_of(cursors, block, lane, agent, count), columns[agent, 0, rows.STRIDE]
        places[_RING, i], places[_ROW, i] = cursors[lane, agent, rows.START], row
        places[_HEADER, i], places[_STRIDE, i] = columns[agent, 0, rows.ADDRESS] + row * stride, stride
        places[_LIMIT, i] = min(cells[i, LIMIT], cursors[lane, agent, rows.HEAD] - 1 - count)

    # One line of every row before a second of any: the processor then looks up their pages side by side.
    for offset in range(-plan[REACH_BACK], plan[REACH_ON] + 63, 64):
        within = min(offset, plan[REACH_ON] - 1)
        for i in range(len(cells)):
            prefetch(places[_HEADER, i] + within)


@helper
def _walk(plan: np.ndarray, gamma: float, out: int, cell: int, team_cell: int, size: int, places: np.ndarray) -> None:
    """Find each window's end, and write what it sums up to. A row that is no step has no reward and no flags."""
    block, joint, detailed = plan[BLOCK], plan[JOINT], plan[DETAILED]
    rewards, discounts = out + plan[REWARD] + 4 * cell, out + plan[DISCOUNT] + 4 * cell
    terminations, truncations = out + plan[TERMINATED] + cell, out + plan[TRUNCATED] + cell
    for i in range(size):
        header, row, limit = places[_HEADER, i], places[_ROW, i], places[_LIMIT, i]
        acts, age = load_u8(header + rows.IS_STEP), load_i32(header + rows.AGE)
        steps, reward, discount = 0, 0.0, 1.0
        while True:
            reward += discount * load_f32(header + rows.REWARD)
            terminated, truncated = load_u8(header + rows.TERMINATED), load_u8(header + rows.TRUNCATED)
            move = 1 if row + 1 < places[_RING, i] + block else 1 - block
            row, header, discount, steps = row + move, header + move * places[_STRIDE, i], discount * gamma, steps + 1
            if steps >= limit or terminated or truncated:
                break
        next_age = age + steps
        if not acts:  # The agent sits out its team's step, but may join at the window's end.
            age, next_age = -1, 0 if load_u8(header + rows.STATUS) & rows.OBSERVED else -1
        places[_NEXT_ROW, i], places[_AGE, i], places[_NEXT_AGE, i] = row, age, next_age
        store_f32(rewards + 4 * i, reward)
        store_f32(discounts + 4 * i, discount if acts and not terminated else 0.0)
        store_u8(terminations + i, terminated)
        store_u8(truncations + i, truncated)
        if detailed:
            store_i32(out + plan[WINDOW] + 4 * (cell + i), steps if limit >= 0 else 0)
        if joint:
            goes_on = next_age >= 0 and not terminated
            store_u8(out + plan[NEXT_ALIVE] + cell + i, goes_on)
            if goes_on:
                store_f32(out + plan[TEAM_DISCOUNT] + 4 * (team_cell + i), discount)


@helper
def _copy_rows(copies: np.ndarray, k: int, target: int, size: int, places: np.ndarray, blank: int) -> None:
    lead = copies[places[_AGENT, 0], k]
    nbytes, stride, at = lead[SIZE], lead[STRIDE], places[_ROW + lead[NEXT]]
    known = places[_LIMIT if lead[MODE] == TEAM else _AGE + lead[NEXT]]
    for i in range(size):
        source = copies[unsigned(places[_AGENT, i]), k, SOURCE] + at[i] * stride
        copy(target + i * nbytes, source if known[i] >= 0 else blank, nbytes)


@helper
def _copy_frames(copies: np.ndarray, k: int, target: int, size: int, places: np.ndarray, plan: np.ndarray) -> None:
    lead, block, blank = copies[places[_AGENT, 0], k], plan[BLOCK], plan[BLANK]
    nbytes, stride, frames, lag, seen = lead[SIZE], lead[STRIDE], lead[FRAMES], lead[LAG], lead[MODE] == OBSERVATIONS
    at, ages = places[_ROW + lead[NEXT]], places[_LIMIT if lead[MODE] == TEAM else _AGE + lead[NEXT]]
    repeat, relabels, deferred = plan[REPEAT], lead[GOAL_SOURCE] != 0, lead[DEFERRED]
    for i in range(size):
        agent, age, ring = unsigned(places[_AGENT, i]), ages[i], places[_RING, i]
        column, step, first_row = copies[agent, k, SOURCE], stride, at[i] - age
        if relabels and places[_GOAL, i] >= 0:  # Every frame is the goal.
            column, step = copies[agent, k, GOAL_SOURCE] + places[_GOAL, i] * copies[agent, k, GOAL_STRIDE], 0
        last, padding = age - lag, blank
        if seen and age >= 0:
            last = max(last, 0)
            if repeat:
                padding = column + (first_row + block if first_row < ring else first_row) * step
        for frame in range(last - frames + 1, last + 1):
            row = first_row + frame
            source = column + (row + block if row < ring else row) * step if frame >= 0 else padding
            if deferred:
                store_i64(target, source)
            else:
                copy(target, source, nbytes)
            target += nbytes


@helper
def _copy_masks(copies: np.ndarray, k: int, target: int, size: int, places: np.ndarray) -> None:
    """Masks as bools; all true where there is none, or no legal action."""
    for i in range(size):
        entry = copies[places[_AGENT, i], k]
        actions, code, legal = entry[SIZE], entry[CODE], False
        source = entry[SOURCE] + places[_ROW + entry[NEXT], i] * entry[STRIDE]
        for action in range(actions if places[_AGE + entry[NEXT], i] >= 0 else 0):
            width = code & 0xFF
            allowed = (load_u8(source + action) if width == 1 else load_number(source + action * width, code)) != 0
            store_u8(target + action, allowed)
            legal |= allowed
        if not legal:
            memset(target, 1, actions)
        target += actions


@long_kernel
def gather(
    cursors: np.ndarray,
    columns: np.ndarray,
    plan: np.ndarray,
    copies: np.ndarray,
    gamma: float,
    picks: np.ndarray,
    cells: np.ndarray,
    goals: np.ndarray,
    block_out: np.ndarray,
) -> None:
    """Fill a batch. `goals` is `[slots, cells]`: the count of each relabelled goal's row or -1; or it is empty."""
    out, block, joint, total = int(np.int64(block_out.ctypes.data)), plan[BLOCK], plan[JOINT], cells.shape[1]
    lanes, agents = cursors.shape[0], cursors.shape[1]
    if plan[TEAM_DISCOUNT] >= 0:
        memset(out + plan[TEAM_DISCOUNT], 0, 4 * total)
    for pool in range(len(picks) if plan[INDEX] >= 0 else 0):
        indices = out + plan[INDEX] + 8 * pool * picks.shape[1]
        for i in range(picks.shape[1]):
            store_i64(
                indices + 8 * i, (picks[pool, i, COUNT] * agents + picks[pool, i, AGENT]) * lanes + picks[pool, i, LANE]
            )

    most, scratch = plan[CHUNK], _two_chunks()
    slot, first, turn = 0, -most, 0  # The first turn only finds the first chunk.
    while slot < len(plan) - SLOTS:
        places, coming = scratch[turn], scratch[1 - turn]
        next_slot, next_first = (slot, first + most) if first + most < total else (slot + 1, 0)
        if next_slot < len(plan) - SLOTS:
            chunk = cells[0 if joint else next_slot, next_first : next_first + most]
            _locate(cursors, columns, plan, plan[SLOTS + next_slot] if joint else -1, chunk, coming)
        if first < 0:
            first, turn = 0, 1 - turn
            continue

        chunk, cell = cells[0 if joint else slot, first : first + most], slot * total + first
        size = len(chunk)
        if plan[NOW]:
            for i in range(size):
                alive = places[_LIMIT, i] >= 0 and cursors[chunk[i, LANE], places[_AGENT, i], rows.ALIVE] != 0
                places[_AGE, i] = load_i32(places[_HEADER, i] + rows.AGE) if alive else -1
        else:
            _walk(plan, gamma, out, cell, first, size, places)

        if plan[VALID] >= 0 and not (joint and slot):
            valids = out + plan[VALID] + cell
            for i in range(size):
                store_u8(valids + i, places[_LIMIT, i] >= 0)
        if plan[ALIVE] >= 0:
            alives = out + plan[ALIVE] + cell
            for i in range(size):
                store_u8(alives + i, places[_AGE, i] >= 0)
        if plan[DETAILED]:
            ages, next_ages = out + plan[AGE] + 4 * cell, out + plan[NEXT_AGE] + 4 * cell
            for i in range(size):
                store_i32(ages + 4 * i, places[_AGE, i])
                store_i32(next_ages + 4 * i, places[_NEXT_AGE, i])
        for i in range(size if len(goals) else 0):
            goal = goals[slot, first + i]
            places[_GOAL, i] = row_of(cursors, block, chunk[i, LANE], places[_AGENT, i], goal) if goal >= 0 else -1

        for k in range(copies.shape[1]):
            entry = copies[places[_AGENT, 0], k]
            target = out + entry[TARGET] + first * entry[SIZE] * entry[FRAMES]
            if entry[MODE] == MASK:
                _copy_masks(copies, k, target, size, places)
            elif entry[MODE] >= OBSERVATIONS or entry[DEFERRED]:
                _copy_frames(copies, k, target, size, places, plan)
            elif entry[MODE] != DONE:
                _copy_rows(copies, k, target, size, places, plan[BLANK])
        slot, first, turn = next_slot, next_first, 1 - turn
