"""The copies that follow a ring back, as history does, or that read a table of their own."""

from marl_replay.kernels import Bytes, Parts, address_of, copy, long_kernel, prefetch, store_i64, unsigned
from marl_replay.rings import BLANK_ROW, RingArrays, position_of
from marl_replay.sampling.gather.arrays import OBSERVATIONS, ROW_NUMBERS, TEAM_ROW, Copies, Places, PlanArrays
from marl_replay.sampling.goals import ByCell
from marl_replay.sampling.picks import Picks

_CELLS_AHEAD = 8
_MOST_PREFETCHED = 1024  # Bytes of a frame. Beyond, the processor sees the pattern by itself.


@long_kernel
def copy_frames(
    rings: RingArrays,
    plan: PlanArrays,
    copies: Copies,
    cells: Picks,
    goals: ByCell,
    first_cell: int,
    places: Places,
    block: Bytes,
    outputs: Parts,
) -> None:
    """`goals` has the count of each cell's new goal or -1, or is empty."""
    ring_size = rings.ring_size
    for position in range(len(places) if places.size else 0):
        for number in range(copies.shape[1]):
            job = copies[places[position, 0].member, number]
            nbytes = job.nbytes
            frames = job.frames
            lag = job.lag
            at_next = job.at_next
            deferred = job.deferred
            mode = job.mode
            blank = BLANK_ROW if deferred == ROW_NUMBERS else plan.blank
            target = address_of(block) + job.target + first_cell * nbytes * frames
            for i in range(places.shape[1] if mode else 0):
                place = places[position, i]
                own = copies[unsigned(place.member), number]
                # A field's `next_` twin finds the same rows in the cache, and `copy_large` prefetches for itself.
                ahead = places[position, unsigned(min(i + _CELLS_AHEAD, places.shape[1] - 1))]
                newest = copies[unsigned(ahead.member), number].source + (ahead.row - lag) * own.stride
                for frame in range(0 if deferred or at_next else frames):
                    for offset in range(0, min(nbytes, _MOST_PREFETCHED), 64):
                        prefetch(newest - frame * own.stride + offset)
                source = own.source
                stride = own.stride
                if own.goal_source and len(goals) and goals[position, i] >= 0:  # Every frame is the goal.
                    cursor = rings.cursors[cells[0 if plan.joint else position, i].lane, place.agent]
                    source = own.goal_source + position_of(cursor, ring_size, goals[position, i]) * own.goal_stride
                    stride = 0
                age = min(place.row, 0) if mode == TEAM_ROW else place.next_age if at_next else place.age
                ring_start = place.ring_start
                # Of the life. It may lie before the ring's start, and wraps around then.
                first_row = (place.next_row if at_next else place.row) - age
                last = age - lag
                padding = blank
                if mode == OBSERVATIONS and age >= 0:
                    last = max(last, 0)
                    if plan.repeats_first:
                        padding = source + (first_row + ring_size if first_row < ring_start else first_row) * stride
                for frame in range(last - frames + 1, last + 1):
                    row = first_row + frame
                    row += ring_size if row < ring_start else 0
                    address = source + row * stride if frame >= 0 else padding
                    if deferred:
                        store_i64(target, address)
                    else:
                        copy(target, address, nbytes)
                    target += nbytes
