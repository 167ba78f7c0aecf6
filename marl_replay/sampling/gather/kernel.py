"""The kernel that every batch runs: it walks each cell's window, and copies from the records at its two ends.

It goes through the agent axis, and for each entry through the cells, a chunk at a time. A chunk takes three passes:
find its rows, walk their windows, and copy. The next chunk's rows are found first, and arrive from memory meanwhile.
"""

import numpy as np

from marl_replay.kernels import (
    Bytes,
    Parts,
    Records,
    address_of,
    copy,
    helper,
    long_kernel,
    memset,
    on_stack,
    prefetch,
    signed,
    store_f32,
    store_i32,
    store_i64,
    store_u8,
    unsigned,
)
from marl_replay.rings import RingArrays, encode_index, header_at, position_of
from marl_replay.sampling.gather.arrays import Places, PlanArrays
from marl_replay.sampling.picks import Picks
from marl_replay.schema import OBSERVED

_WINDOW = np.dtype(
    [
        ("agent", np.int64),
        ("ring_start", np.int64),
        ("stride", np.int64),  # Between headers.
        ("limit", np.int64),  # The most steps, or -1 for a cell without a row.
        ("header", np.int64),  # The address of the row's.
        ("next_header", np.int64),
        ("row", np.int64),  # This and the rest are as in a `PLACE`.
        ("next_row", np.int64),
        ("age", np.int64),
        ("next_age", np.int64),
    ],
    align=True,
)
LARGEST_CHUNK = 32
_two_chunks = on_stack(_WINDOW, 2, LARGEST_CHUNK)


@helper
def _locate(rings: RingArrays, plan: PlanArrays, only: int, cells: Records, windows: Records) -> None:
    """`only` is the agent to read, or -1 for each cell's own."""
    for i in range(len(cells)):
        cell = cells[i]
        window = windows[i]
        agent = unsigned(cell.agent if only < 0 else only)
        window.agent = agent
        if cell.count < 0:
            window.header = plan.blank
            window.stride = 0
            window.limit = -1
            continue
        cursor = rings.cursors[unsigned(cell.lane), agent]
        headers = rings.columns[agent, 0]
        row = position_of(cursor, rings.ring_size, cell.count)
        window.ring_start = cursor.start
        window.row = row
        window.header = headers.address + row * headers.stride
        window.stride = headers.stride
        window.limit = min(cell.limit, cursor.head - 1 - cell.count)

    # One line of every row, in a loop of its own: the processor then looks up their pages side by side.
    for i in range(len(cells)):
        prefetch(windows[i].header - plan.reach_back)


@helper
def _walk(
    rings: RingArrays,
    plan: PlanArrays,
    out: int,
    cell: int,
    team_cell: int,
    cells: Records,
    windows: Records,
    coming: Records,
) -> None:
    """Find each window's end, and write what it sums up to. A row that is no step has no reward and no flags.

    The other lines of the `coming` rows are prefetched on the way. All at once, they would stall the processor.
    """
    offsets = plan.offsets
    rewards = out + offsets.reward + 4 * cell
    discounts = out + offsets.discount + 4 * cell
    terminations = out + offsets.terminated + cell
    truncations = out + offsets.truncated + cell
    gamma = plan.gamma
    ring_size = rings.ring_size
    for i in range(len(cells)):
        for offset in range(plan.reach_on - 1, -plan.reach_back, -64):
            prefetch(coming[i].header + offset)
        window = windows[i]
        address = window.header
        row = window.row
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
            move = 1 if row + 1 < window.ring_start + ring_size else 1 - ring_size
            row += move
            address += move * window.stride
            if steps >= window.limit or terminated or truncated:
                break
        if truncated:  # A life that is open by the cursors has been truncated only since.
            cursor = rings.cursors[cells[i].lane, window.agent]
            truncated = not (cursor.alive and cells[i].count + steps == cursor.head - 1 and header_at(address).age)
        next_age = age + steps
        if not acts:  # The agent sits out its team's step, but may join at the window's end.
            age = -1
            next_age = 0 if header_at(address).status & OBSERVED else -1
        window.next_header = address
        window.next_row = row
        window.age = age
        window.next_age = next_age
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
def _copy_from_records(rings: RingArrays, plan: PlanArrays, out: int, first: int, size: int, windows: Records) -> None:
    """All agents of a chunk have records of one layout."""
    agent = windows[0].agent
    for job in plan.record_copies[plan.member_of[agent - plan.lowest_agent]]:
        nbytes = job.nbytes
        target = out + job.target + first * nbytes
        offset = job.source - rings.columns[agent, 0].address
        headers = windows.next_header if job.at_next else windows.header
        ages = windows.next_age if job.at_next else windows.age
        for i in range(size if nbytes else 0):
            copy(target + i * nbytes, headers[i] + offset if ages[i] >= 0 else plan.blank, nbytes)


@helper
def _name_draws(rings: RingArrays, plan: PlanArrays, picks: Picks, first_draw: int, out: int) -> None:
    """Write `index`, and for a `Mix` also `source` and `lane`."""
    offsets = plan.offsets
    lanes, agents = rings.cursors.shape
    for pool in range(len(picks)):
        first = out + 8 * (pool * plan.draws + first_draw)
        for i in range(picks.shape[1]):
            pick = picks[pool, i]
            index = encode_index(pick.agent, pick.lane, pick.count, agents, lanes)
            store_i64(first + offsets.index + 8 * i, index * plan.sources + plan.source)
            if offsets.source >= 0:
                store_i64(first + offsets.source + 8 * i, plan.source)
                store_i64(first + offsets.lane + 8 * i, pick.lane)


@long_kernel
def gather(
    rings: RingArrays,
    plan: PlanArrays,
    picks: Picks,
    cells: Picks,
    first_draw: int,
    places: Places,
    block: Bytes,
    outputs: Parts,
) -> None:
    """Fill a batch's block from `first_draw` on, and `places` unless that is empty."""
    out = address_of(block)
    offsets = plan.offsets
    total = cells.shape[1]
    start = first_draw * plan.time
    if offsets.team_discount >= 0:
        memset(out + offsets.team_discount + 4 * start, 0, 4 * total)
    if offsets.index >= 0:
        _name_draws(rings, plan, picks, first_draw, out)

    scratch = _two_chunks()
    turn = 0
    position = 0  # On the agent axis.
    first = -plan.chunk  # The first turn only finds the first chunk.
    while position < len(plan.agents):
        windows = scratch[turn]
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
            _walk(rings, plan, out, cell, start + first, chunk, windows, scratch[turn])
        else:
            for i in range(size):
                window = windows[i]
                alive = window.limit >= 0 and rings.cursors[chunk[i].lane, window.agent].alive != 0
                window.age = header_at(window.header).age if alive else -1

        for i in range(size):
            window = windows[i]
            store_i32(out + offsets.age + 4 * (cell + i), window.age)
            if offsets.alive >= 0:
                store_u8(out + offsets.alive + cell + i, window.age >= 0)
            if offsets.valid >= 0 and not (plan.joint and position):
                store_u8(out + offsets.valid + cell + i, window.limit >= 0)
            if len(places):
                place = places[unsigned(position), unsigned(first + i)]
                place.agent = window.agent
                place.member = plan.member_of[unsigned(window.agent - plan.lowest_agent)]
                place.ring_start = window.ring_start
                place.row = window.row if window.limit >= 0 else -1
                place.next_row = window.next_row
                place.age = window.age
                place.next_age = window.next_age
        if size:
            _copy_from_records(rings, plan, out, start + first, size, windows)
        position = next_position
        first = next_first
