"""Who may change a lane: a lock in one word, which names its owner. See docs/protocol.md.

A *token* is a process id, shifted left, and a number for the thread. In a lane's `owner`, its lowest bit says that
the lane is *kept* beyond the present kernel.
"""

import os
import sysconfig
import threading

import numpy as np
import psutil

from marl_replay.kernels import Strided, address_of, fence, helper, kernel, signed, swap_if, unsigned
from marl_replay.rings.rows import LANE, RingArrays
from marl_replay.schema import Schema

KEPT = 1
ALL_TAKEN = -1

# The store's further locks, counted from the end of the lanes' own.
FIRST_WRITE = 0
REWRITING = 1
REPAIRING = 2
FURTHER_LOCKS = 3

_LANE_NBYTES = LANE.itemsize
_SPINS = 20_000  # Some tens of microseconds, which is longer than most commits.
_THREAD_BITS = 32
_HAS_GIL = not sysconfig.get_config_var("Py_GIL_DISABLED")


def lanes_shape(schema: Schema) -> tuple[int, int]:
    """Of the int64 array "lanes". Each row is a cache line, so that the writers of two lanes share none."""
    words = LANE.itemsize // 8
    return schema.lanes + FURTHER_LOCKS + schema.lanes * -(-len(schema.agents) // words), words


def split_lanes(lines: np.ndarray, schema: Schema) -> tuple[np.ndarray, np.ndarray]:
    """That array as `RingArrays.lanes` and `RingArrays.after_lost_step`."""
    locks = schema.lanes + FURTHER_LOCKS
    return lines[:locks].view(LANE)[:, 0], lines[locks:].reshape(schema.lanes, -1)


def own_token() -> int:
    thread = threading.get_native_id() % 2 ** (_THREAD_BITS - 1)
    return os.getpid() << _THREAD_BITS | thread << 1


def is_dead(owner: int) -> bool:
    """A killed process that its parent has not yet waited for is dead too, once all its threads have ended."""
    if owner >> _THREAD_BITS == os.getpid():
        return False
    try:
        process = psutil.Process(owner >> _THREAD_BITS)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False


@helper
def give_back(rings: RingArrays, lanes: Strided, owner: int) -> None:
    """Those of these lanes that have exactly this owner."""
    fence()
    for lane in lanes:
        if rings.lanes[unsigned(lane)].owner == owner:
            rings.lanes[unsigned(lane)].owner = 0


@helper
def take(rings: RingArrays, lanes: Strided, owner: int) -> int:
    """Returns `ALL_TAKEN`, or gives all back and returns a lane that is another's. What this thread keeps, it has."""
    for lane in lanes:
        if _HAS_GIL and not (rings.is_shared or owner & KEPT or rings.lanes[unsigned(lane)].owner):
            continue  # No other thread can write before this kernel ends.
        spins = _SPINS if rings.is_shared else 0
        while True:
            found = swap_if(address_of(rings.lanes) + lane * _LANE_NBYTES, signed(0), owner)
            if found == 0 or found == owner | KEPT:
                break
            while spins > 0 and not found & KEPT and rings.lanes[lane].owner == found:
                spins -= 1
                fence()
            if spins <= 0 or found & KEPT:
                give_back(rings, lanes, owner)
                return lane
    return ALL_TAKEN


@kernel
def try_to_keep(rings: RingArrays, lanes: Strided, token: int) -> int:
    return take(rings, lanes, token | KEPT)


@kernel
def stop_keeping(rings: RingArrays, lanes: Strided, token: int) -> None:
    give_back(rings, lanes, token | KEPT)


@kernel
def replace_owner(rings: RingArrays, lane: int, old: int, new: int) -> None:
    """Nothing happens if the lane has another owner by now."""
    swap_if(address_of(rings.lanes) + lane * _LANE_NBYTES, old, new)
