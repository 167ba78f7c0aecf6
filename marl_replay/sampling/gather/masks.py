"""Copying action masks, from any dtype."""

from marl_replay.kernels import (
    Bytes,
    Parts,
    address_of,
    helper,
    load_i64,
    load_number,
    load_u8,
    long_kernel,
    memset,
    prefetch,
    size_of_number,
    store_i64,
    store_u8,
    unsigned,
)
from marl_replay.sampling.gather.arrays import Copies, Places, PlanArrays
from marl_replay.schema import FREE

_CELLS_AHEAD = 16
_ONES = 0x0101010101010101
_LOW_BITS = 0x7F7F7F7F7F7F7F7F


@helper
def _copy_by_words(target: int, source: int, actions: int) -> bool:
    """Eight or more bytes as bools. The last word overlaps the one before. Returns whether any is true."""
    found = 0
    for action in range(0, actions, 8):
        offset = min(action, actions - 8)
        word = load_i64(source + offset)
        store_i64(target + offset, ((word & _LOW_BITS) + _LOW_BITS | word) >> 7 & _ONES)
        found |= word
    return found != 0


@helper
def _copy_by_elements(target: int, source: int, actions: int, code: int, free: int) -> bool:
    """Returns whether any is not zero."""
    width = size_of_number(code)
    found = False
    for action in range(actions):
        value = load_u8(source + action) if width == 1 else load_number(source + action * width, code)
        store_u8(target + action, free if free == FREE and value == FREE else value != 0)
        found |= value != 0
    return found


@long_kernel
def copy_masks(plan: PlanArrays, copies: Copies, first_cell: int, places: Places, block: Bytes, outputs: Parts) -> None:
    """A choice comes out as bools, which are all true if it has no legal action. A MultiBinary's is as given."""
    total = places.shape[1]
    for position in range(len(places) if total else 0):
        for number in range(copies.shape[1]):
            first = copies[places[position, 0].member, number]
            at_next = first.at_next
            nbytes = first.nbytes
            start = address_of(block) + first.target + first_cell * nbytes
            memset(start, 1, total * nbytes)
            for i in range(total if nbytes else 0):
                place = places[position, i]
                is_there = (place.next_age if at_next else place.age) >= 0
                if not (is_there or plan.has_free_masks):
                    continue
                ahead = places[position, unsigned(min(i + _CELLS_AHEAD, total - 1))]
                prefetch(copies[unsigned(ahead.member), number].source + ahead.row * first.stride)
                job = copies[unsigned(place.member), number]
                width = size_of_number(job.code)
                source = job.source + (place.next_row if at_next else place.row) * job.stride
                target = start + i * nbytes
                for part_number in range(job.first_part, job.end_part):
                    part = plan.mask_parts[unsigned(part_number)]
                    actions = part.size
                    if not is_there:
                        is_missing = part.free == FREE
                    elif width == 1 and actions >= 8 and not part.free:
                        is_missing = not _copy_by_words(target, source, actions)
                    else:
                        is_missing = not (_copy_by_elements(target, source, actions, job.code, part.free) or part.free)
                    if is_missing:
                        memset(target, max(part.free, 1), actions)
                    source += actions * width
                    target += actions
