"""The kernel that turns cells into a batch's bytes.

It goes through the agent axis, and for each entry through the cells, a chunk at a time. A chunk takes three passes:
find its rows, walk their windows, and do the plan's copies. The next chunk's rows are found and prefetched first,
and arrive from memory meanwhile.
"""

from typing import Annotated

import numpy as np

from marl_replay.batch import BURN_IN, NO_STEP
from marl_replay.kernels import (
    ArrayOf,
    Bound,
    Bytes,
    Integers,
    Parts,
    Records,
    address_of,
    copy,
    helper,
    load_number,
    load_u8,
    long_kernel,
    memset,
    on_stack,
    prefetch,
    signed,
    size_of_number,
    store_f32,
    store_i32,
    store_i64,
    store_u8,
    unsigned,
)
from marl_replay.rings import RingArrays, encode_index, header_at, position_of
from marl_replay.sampling.goals import ByCell
from marl_replay.sampling.picks import Picks
from marl_replay.schema import FREE, OBSERVED

# A copy's mode. 0 is no copy: an agent may have fewer than others.
ONE_ROW = 1
TEAM_ROW = 2  # One row, for the whole team.
OBSERVATIONS = 3  # Several frames, which are padded as observations are.
ACTIONS = 4  # Several frames, with zeros before the first.
MASK = 5

COPY = np.dtype(
    [
        ("mode", np.int64),
        ("source", np.int64),  # The address of the value in the agent's first row.
        ("stride", np.int64),
        ("nbytes", np.int64),  # Of one frame in the batch.
        ("target", np.int64),  # The offset of the agent's first cell in the block.
        ("at_next", np.int64),  # It copies at the window's end, t + m, instead of at t.
        ("frames", np.int64),
        ("lag", np.int64),  # The last frame is this many steps earlier.
        ("deferred", np.int64),  # It writes only the frames' addresses, for `copy_large`.
        ("code", np.int64),  # The `number_code` of a mask.
        ("first_part", np.int64),  # A mask's parts are `mask_parts[first_part:end_part]`.
        ("end_part", np.int64),
        ("goal_source", np.int64),  # Where a relabelled cell's frames come from instead, or 0.
        ("goal_stride", np.int64),
    ],
    align=True,
)
MASK_PART = np.dtype([("size", np.int64), ("free", np.int64)], align=True)


class Offsets(Bound):
    """Where in the block each output is that is not a copy, or -1."""

    index: int
    source: int
    lane: int
    reward: int
    discount: int
    terminated: int
    truncated: int
    alive: int
    next_alive: int
    team_discount: int
    valid: int
    age: int
    next_age: int
    steps: int


class PlanArrays(Bound):
    copies: Annotated[np.ndarray, ArrayOf(COPY, 2)]  # [members, copies]. The members are the sampler's agents.
    member_of: Integers  # By agent, from `lowest_agent` on.
    lowest_agent: int
    mask_parts: Annotated[np.ndarray, ArrayOf(MASK_PART)]
    offsets: Offsets
    agents: Integers  # Along the agent axis. Unless the batch is joint, only their number counts.
    draws: int  # Of the whole batch.
    time: int  # The cells of one draw.
    source: int  # In a batch of a `Mix`: whose draws these are, of how many sources. Otherwise 0 of 1.
    sources: int
    joint: bool
    has_steps: bool
    is_rollout: bool  # Its index has the time axis.
    repeats_first: bool
    gamma: float
    reach_back: int  # The bytes to prefetch before a header.
    reach_on: int  # The bytes to prefetch from a header on.
    chunk: int
    blank: int  # The address of zeros, which stand in for every row that is not there.


_PLACE = np.dtype(
    [
        ("agent", np.int64),
        ("member", np.int64),
        ("ring_start", np.int64),
        ("header", np.int64),  # The address of the row's.
        ("stride", np.int64),  # Between headers.
        ("limit", np.int64),  # The most steps of the window, or -1 for a cell without a row.
        ("row", np.int64),  # The position among the agent's rows.
        ("next_row", np.int64),
        ("age", np.int64),  # The steps into the life, or -1 where there is no observation.
        ("next_age", np.int64),
        ("goal_row", np.int64),  # Or -1.
    ],
    align=True,
)
LARGEST_CHUNK = 32
_two_chunks = on_stack(_PLACE, 2, LARGEST_CHUNK)


@helper
def _locate(rings: RingArrays, plan: PlanArrays, only: int, cells: Records, places: Records) -> None:
    """`only` is the agent to read, or -1 for each cell's own."""
    for i in range(len(cells)):
        cell = cells[i]
        place = places[i]
        agent = unsigned(cell.agent if only < 0 else only)
        place.agent = agent
        place.member = plan.member_of[agent - unsigned(plan.lowest_agent)]
        if cell.count < 0:
            place.header = plan.blank
            place.stride = 0
            place.limit = -1
            continue
        cursor = rings.cursors[unsigned(cell.lane), agent]
        headers = rings.columns[agent, 0]
        row = position_of(cursor, rings.ring_size, cell.count)
        place.ring_start = cursor.start
        place.row = row
        place.header = headers.address + row * headers.stride
        place.stride = headers.stride
        place.limit = min(cell.limit, cursor.head - 1 - cell.count)

    # One line of every row before a second of any: the processor then looks up their pages side by side.
    for offset in range(-plan.reach_back, plan.reach_on + 63, 64):
        within = min(offset, plan.reach_on - 1)
        for i in range(len(cells)):
            prefetch(places[i].header + within)


@helper
def _walk(
    rings: RingArrays, plan: PlanArrays, out: int, cell: int, team_cell: int, cells: Records, places: Records
) -> None:
    """Find each window's end, and write what it sums up to. A row that is no step has no reward and no flags."""
    offsets = plan.offsets
    rewards = out + offsets.reward + 4 * cell
    discounts = out + offsets.discount + 4 * cell
    terminations = out + offsets.terminated + cell
    truncations = out + offsets.truncated + cell
    gamma = plan.gamma
    ring_size = rings.ring_size
    for i in range(len(cells)):
        place = places[i]
        address = place.header
        row = place.row
        acts = header_at(address).is_step
        age = signed(header_at(address).age)
        steps = 0
        reward = 0.0
        discount = 1.0
        while True:
            header = header_at(address)
            reward += discount * header.reward
            discount *= gamma
            steps += 1
            terminated = header.terminated
            truncated = header.truncated
            move = 1 if row + 1 < place.ring_start + ring_size else 1 - ring_size
            row += move
            address += move * place.stride
            if steps >= place.limit or terminated or truncated:
                break
        if truncated:  # A life that is open by the cursors has been truncated only since.
            cursor = rings.cursors[cells[i].lane, place.agent]
            truncated = not (cursor.alive and cells[i].count + steps == cursor.head - 1 and header_at(address).age)
        next_age = age + steps
        if not acts:  # The agent sits out its team's step, but may join at the window's end.
            age = -1
            next_age = 0 if header_at(address).status & OBSERVED else -1
        place.next_row = row
        place.age = age
        place.next_age = next_age
        store_f32(rewards + 4 * i, reward)
        store_f32(discounts + 4 * i, discount if acts and not terminated else 0.0)
        store_u8(terminations + i, terminated)
        store_u8(truncations + i, truncated)
        if offsets.next_age >= 0:
            store_i32(out + offsets.next_age + 4 * (cell + i), next_age)
        if plan.joint:
            goes_on = next_age >= 0 and not terminated
            store_u8(out + offsets.next_alive + cell + i, goes_on)
            if goes_on:
                store_f32(out + offsets.team_discount + 4 * (team_cell + i), discount)


@helper
def _copy_rows(plan: PlanArrays, number: int, target: int, size: int, places: Records) -> None:
    """All agents of a chunk agree in a copy, but for its sources."""
    job = plan.copies[places[0].member, number]
    nbytes = job.nbytes
    stride = job.stride
    rows = places.next_row if job.at_next else places.row
    known = places.limit if job.mode == TEAM_ROW else places.next_age if job.at_next else places.age
    for i in range(size):
        source = plan.copies[unsigned(places[i].member), number].source + rows[i] * stride
        copy(target + i * nbytes, source if known[i] >= 0 else plan.blank, nbytes)


@helper
def _copy_frames(plan: PlanArrays, ring_size: int, number: int, target: int, size: int, places: Records) -> None:
    job = plan.copies[places[0].member, number]
    nbytes = job.nbytes
    frames = job.frames
    lag = job.lag
    deferred = job.deferred
    are_observations = job.mode == OBSERVATIONS
    rows = places.next_row if job.at_next else places.row
    ages = places.limit if job.mode == TEAM_ROW else places.next_age if job.at_next else places.age
    for i in range(size):
        place = places[i]
        own = plan.copies[unsigned(place.member), number]
        source = own.source
        stride = own.stride
        if own.goal_source and place.goal_row >= 0:  # Every frame is the goal.
            source = own.goal_source + place.goal_row * own.goal_stride
            stride = 0
        age = ages[i]
        ring_start = place.ring_start
        first_row = rows[i] - age  # Of the life. It may lie before the ring's start, and wraps around then.
        last = age - lag
        padding = plan.blank
        if are_observations and age >= 0:
            last = max(last, 0)
            if plan.repeats_first:
                padding = source + (first_row + ring_size if first_row < ring_start else first_row) * stride
        for frame in range(last - frames + 1, last + 1):
            row = first_row + frame
            address = source + (row + ring_size if row < ring_start else row) * stride if frame >= 0 else padding
            if deferred:
                store_i64(target, address)
            else:
                copy(target, address, nbytes)
            target += nbytes


@helper
def _copy_masks(plan: PlanArrays, number: int, target: int, size: int, places: Records) -> None:
    """A choice comes out as bools, which are all true if it has no legal action. A MultiBinary's is as given."""
    for i in range(size):
        place = places[i]
        job = plan.copies[place.member, number]
        code = job.code
        width = size_of_number(code)
        source = job.source + (place.next_row if job.at_next else place.row) * job.stride
        is_there = (place.next_age if job.at_next else place.age) >= 0
        for part in plan.mask_parts[job.first_part : job.end_part]:
            actions = part.size
            free = part.free
            has_legal = False
            for action in range(actions if is_there else 0):
                value = load_u8(source + action) if width == 1 else load_number(source + action * width, code)
                store_u8(target + action, free if free == FREE and value == FREE else value != 0)
                has_legal |= value != 0
            if not (is_there if free else has_legal):
                memset(target, max(free, 1), actions)
            source += actions * width
            target += actions


@helper
def _name_steps(rings: RingArrays, plan: PlanArrays, picks: Picks, cells: Picks, first_draw: int, out: int) -> None:
    """Write the outputs that say which steps the batch has."""
    offsets = plan.offsets
    lanes, agents = rings.cursors.shape
    source = plan.source
    sources = plan.sources
    time = plan.time
    for pool in range(len(picks)):
        first = out + 8 * (pool * plan.draws + first_draw)
        indices = first + offsets.index
        for i in range(picks.shape[1]):
            pick = picks[pool, i]
            store_i64(
                indices + 8 * i, encode_index(pick.agent, pick.lane, pick.count, agents, lanes) * sources + source
            )
        for i in range(picks.shape[1] if offsets.source >= 0 else 0):
            store_i64(first + offsets.source + 8 * i, source)
            store_i64(first + offsets.lane + 8 * i, picks[pool, i].lane)
    for pool in range(len(picks) if offsets.steps >= 0 else 0):
        steps = out + offsets.steps + 8 * (pool * plan.draws + first_draw) * time
        for i in range(picks.shape[1]):
            pick = picks[pool, i]
            for cell in range(i * time, (i + 1) * time):
                count = cells[pool, unsigned(cell)].count
                index = encode_index(pick.agent, pick.lane, count, agents, lanes)
                step = NO_STEP if count < 0 else BURN_IN if count < pick.count else index
                store_i64(steps + 8 * cell, step)
                if plan.is_rollout:
                    store_i64(out + offsets.index + 8 * cell, step)


@long_kernel
def gather(
    rings: RingArrays,
    plan: PlanArrays,
    picks: Picks,
    cells: Picks,
    goals: ByCell,
    first_draw: int,
    block: Bytes,
    outputs: Parts,
) -> None:
    """Fill a batch's block from `first_draw` on. `goals` has the count of each cell's new goal or -1, or is empty."""
    out = address_of(block)
    offsets = plan.offsets
    total = cells.shape[1]
    start = first_draw * plan.time
    if offsets.team_discount >= 0:
        memset(out + offsets.team_discount + 4 * start, 0, 4 * total)
    if offsets.index >= 0:
        _name_steps(rings, plan, picks, cells, first_draw, out)

    scratch = _two_chunks()
    turn = 0
    position = 0  # On the agent axis.
    first = -plan.chunk  # The first turn only finds the first chunk.
    while position < len(plan.agents):
        places = scratch[turn]
        turn = 1 - turn
        next_position = position
        next_first = first + plan.chunk
        if next_first >= total:
            next_position += 1
            next_first = 0
        if next_position < len(plan.agents):
            coming = cells[0 if plan.joint else next_position, next_first : next_first + plan.chunk]
            _locate(rings, plan, plan.agents[next_position] if plan.joint else -1, coming, scratch[turn])
        if first < 0:
            first = 0
            continue

        chunk = cells[0 if plan.joint else position, first : first + plan.chunk]
        size = len(chunk)
        cell = position * plan.draws * plan.time + start + first
        if plan.has_steps:
            _walk(rings, plan, out, cell, start + first, chunk, places)
        else:
            for i in range(size):
                place = places[i]
                alive = place.limit >= 0 and rings.cursors[chunk[i].lane, place.agent].alive != 0
                place.age = header_at(place.header).age if alive else -1

        for i in range(size):
            store_i32(out + offsets.age + 4 * (cell + i), places[i].age)
        for i in range(size if offsets.alive >= 0 else 0):
            store_u8(out + offsets.alive + cell + i, places[i].age >= 0)
        for i in range(size if offsets.valid >= 0 and not (plan.joint and position) else 0):
            store_u8(out + offsets.valid + cell + i, places[i].limit >= 0)
        for i in range(size if len(goals) else 0):
            goal = goals[position, first + i]
            cursor = rings.cursors[chunk[i].lane, places[i].agent]
            places[i].goal_row = position_of(cursor, rings.ring_size, goal) if goal >= 0 else -1

        for number in range(plan.copies.shape[1]):
            job = plan.copies[places[0].member, number]
            target = out + job.target + (start + first) * job.nbytes * job.frames
            if job.mode == MASK:
                _copy_masks(plan, number, target, size, places)
            elif job.mode >= OBSERVATIONS or job.deferred:
                _copy_frames(plan, rings.ring_size, number, target, size, places)
            elif job.mode:
                _copy_rows(plan, number, target, size, places)
        position = next_position
        first = next_first
