"""The kernel that turns picks into a batch's bytes.

A *cell* is one place in a batch: a draw, or one position of a drawn sequence. A *slot* is one entry of the
agent axis. For each cell the kernel walks the window, then does the copies that the plan lists for its agent.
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
    prefetch,
    store_f32,
    store_i32,
    store_i64,
    store_u8,
)
from marl_replay.sampling.picks import AGENT, COUNT, LANE, LIMIT
from marl_replay.store import rows
from marl_replay.store.rows import row_of

# plan: the sampler's constants, then the offset of each output that is not a copy, then each slot's agent.
# DETAILED asks for the outputs from AGE on. REACH_BACK and REACH_ON are the bytes to prefetch around a header.
BLOCK, JOINT, NOW, REPEAT, DETAILED, REACH_BACK, REACH_ON = range(7)
INDEX, REWARD, DISCOUNT, TERMINATED, TRUNCATED, ALIVE, NEXT_ALIVE, TEAM_DISCOUNT, AGE, NEXT_AGE, WINDOW = range(7, 18)
SLOTS = 18

# copies[agent, k]: SIZE bytes a row from SOURCE, every STRIDE bytes, to the block's offset TARGET. The copy
# takes FRAMES rows that end LAG steps before t, or before t + m if NEXT. CODE is a mask's number code, and
# a relabelled goal comes from GOAL_SOURCE instead.
MODE, SOURCE, STRIDE, SIZE, TARGET, NEXT, FRAMES, LAG, CODE, GOAL_SOURCE, GOAL_STRIDE = range(11)
COPY_SIZE = 11

# Modes. ONE row; the same for the whole TEAM; observation FRAMES and ACTIONS differ in how they are padded.
DONE, ONE, TEAM, OBSERVATIONS, ACTIONS, MASK = range(6)

_AHEAD = 12  # Cells between a prefetch and its use: enough to keep the memory system full.


@helper
def _copy_frames(
    copies: np.ndarray, agent: int, k: int, target: int, row: int, ring: int, block: int, age: int, goal: int, repeat: int
) -> None:
    """The frames that end LAG steps before `row`, which is `age` steps into its life in the ring from `ring`."""
    size, frames, last = copies[agent, k, SIZE], copies[agent, k, FRAMES], age - copies[agent, k, LAG]
    seen = copies[agent, k, MODE] == OBSERVATIONS
    last = max(last, 0) if seen else last
    for frame in range(last - frames + 1, last + 1):
        if frame < 0 and not (seen and repeat):
            memset(target, 0, size)
        elif goal >= 0 and copies[agent, k, GOAL_SOURCE]:
            copy(target, copies[agent, k, GOAL_SOURCE] + goal * copies[agent, k, GOAL_STRIDE], size)
        else:
            source = row - age + max(frame, 0)
            source += block if source < ring else 0
            copy(target, copies[agent, k, SOURCE] + source * copies[agent, k, STRIDE], size)
        target += size


@helper
def _copy_mask(target: int, source: int, actions: int, code: int) -> None:
    """A mask as bools; all true if `source` is 0 or has no legal action."""
    legal = False
    if source and code & 0xFF == 1:
        for action in range(actions):
            allowed = load_u8(source + action) != 0
            store_u8(target + action, allowed)
            legal |= allowed
    elif source:
        for action in range(actions):
            allowed = load_number(source + action * (code & 0xFF), code) != 0
            store_u8(target + action, allowed)
            legal |= allowed
    if not legal:
        memset(target, 1, actions)


@long_kernel
def gather(
    cursors: np.ndarray,
    columns: np.ndarray,
    plan: np.ndarray,
    copies: np.ndarray,
    gamma: float,
    cells: np.ndarray,
    goals: np.ndarray,
    block_out: np.ndarray,
) -> None:
    """Fill a batch. `goals` is `[slots, cells]`: the count of each relabelled goal's row or -1; or it is empty."""
    out, block, joint, size = np.int64(block_out.ctypes.data), plan[BLOCK], plan[JOINT], cells.shape[1]
    now, detailed, back, on = plan[NOW], plan[DETAILED], plan[REACH_BACK], plan[REACH_ON]
    rewards, discounts = out + plan[REWARD], out + plan[DISCOUNT]
    terminations, truncations = out + plan[TERMINATED], out + plan[TRUNCATED]
    lanes, agents, slots = cursors.shape[0], cursors.shape[1], len(plan) - SLOTS
    if joint and not now:
        memset(out + plan[TEAM_DISCOUNT], 0, 4 * size)

    for slot in range(slots):
        pool = 0 if joint else slot
        for i in range(-_AHEAD, size):
            if i + _AHEAD < size:
                agent = plan[SLOTS + slot] if joint else cells[pool, i + _AHEAD, AGENT]
                row = row_of(cursors, block, cells[pool, i + _AHEAD, LANE], agent, cells[pool, i + _AHEAD, COUNT])
                header = columns[agent, 0, rows.ADDRESS] + row * columns[agent, 0, rows.STRIDE]
                line = (header - back) & -64
                while line < header + on:
                    prefetch(line)
                    line += 64
            if i < 0:
                continue

            agent = plan[SLOTS + slot] if joint else cells[pool, i, AGENT]
            lane, count, limit = cells[pool, i, LANE], cells[pool, i, COUNT], cells[pool, i, LIMIT]
            ring, cell = cursors[lane, agent, rows.START], slot * size + i
            headers, stride = columns[agent, 0, rows.ADDRESS], columns[agent, 0, rows.STRIDE]
            row = next_row = row_of(cursors, block, lane, agent, count)
            age = next_age = -1  # Steps into the life at t and at t + m; -1 where there is no observation.
            steps, terminated, truncated, reward, discount = 0, 0, 0, 0.0, 1.0
            if count >= 0 and now:
                age = load_i32(headers + row * stride + rows.AGE) if cursors[lane, agent, rows.ALIVE] else -1
            elif count >= 0 and load_u8(headers + row * stride + rows.IS_STEP):
                age = load_i32(headers + row * stride + rows.AGE)
                limit = min(limit, cursors[lane, agent, rows.HEAD] - 1 - count)
                while steps < limit and not (terminated or truncated):
                    header = headers + next_row * stride
                    reward += discount * load_f32(header + rows.REWARD)
                    terminated, truncated = load_u8(header + rows.TERMINATED), load_u8(header + rows.TRUNCATED)
                    discount *= gamma
                    steps += 1
                    next_row = ring if next_row + 1 == ring + block else next_row + 1
                next_age = age + steps
            elif count >= 0:  # The agent sits out its team's step, but may join at the window's end.
                steps, next_row = limit, row_of(cursors, block, lane, agent, count + limit)
                next_age = 0 if load_u8(headers + next_row * stride + rows.STATUS) & rows.OBSERVED else -1
                for _ in range(steps):
                    discount *= gamma

            if not now:
                store_f32(rewards + 4 * cell, reward)
                store_f32(discounts + 4 * cell, 0.0 if terminated or age < 0 else discount)
                store_u8(terminations + cell, terminated)
                store_u8(truncations + cell, truncated)
                if plan[INDEX] >= 0 and slot == pool:
                    store_i64(out + plan[INDEX] + 8 * cell, (count * agents + agent) * lanes + lane)
            if detailed:
                store_i32(out + plan[AGE] + 4 * cell, age)
                store_i32(out + plan[NEXT_AGE] + 4 * cell, next_age)
                store_i32(out + plan[WINDOW] + 4 * cell, steps)
            if joint or now:
                store_u8(out + plan[ALIVE] + cell, age >= 0)
            if joint and not now:
                store_u8(out + plan[NEXT_ALIVE] + cell, next_age >= 0 and not terminated)
                if next_age >= 0 and not terminated:
                    store_f32(out + plan[TEAM_DISCOUNT] + 4 * i, discount)

            for k in range(copies.shape[1]):
                mode, nbytes, ahead = copies[agent, k, MODE], copies[agent, k, SIZE], copies[agent, k, NEXT]
                at, its_age = (next_row, next_age) if ahead else (row, age)
                source = copies[agent, k, SOURCE] + at * copies[agent, k, STRIDE]
                target = out + copies[agent, k, TARGET]
                if (mode == ONE and its_age >= 0) or (mode == TEAM and count >= 0):
                    copy(target + i * nbytes, source, nbytes)
                elif mode == DONE:
                    break
                elif mode == MASK:
                    _copy_mask(target + i * nbytes, source if its_age >= 0 else 0, nbytes, copies[agent, k, CODE])
                elif mode == TEAM or its_age < 0:
                    nbytes *= copies[agent, k, FRAMES]
                    memset(target + i * nbytes, 0, nbytes)
                else:
                    goal = goals[slot, i] if len(goals) else -1
                    goal = row_of(cursors, block, lane, agent, goal) if goal >= 0 else -1
                    target += i * nbytes * copies[agent, k, FRAMES]
                    _copy_frames(copies, agent, k, target, at, ring, block, its_age, goal, plan[REPEAT])
