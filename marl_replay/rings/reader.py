"""Reading a store that others are writing, without making them wait. See docs/protocol.md."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from time import perf_counter, sleep
from typing import Any, TypeVar

import numpy as np

from marl_replay.common import held_here, limit_exceeded_by, new_lock
from marl_replay.errors import NotEnoughData
from marl_replay.rings.moment import REWRITTEN, TOO_SMALL, copy_moment
from marl_replay.rings.noting import (
    BLOCKED,
    NOT_NOTED,
    NOTHING_LOST,
    SAFE_RANGE,
    UNDER_WAY,
    Notes,
    are_safe,
    find_losses,
    list_below_head,
    note,
    order_memory,
)
from marl_replay.rings.owners import REWRITING
from marl_replay.rings.pages import sparse_zeros
from marl_replay.rings.rings import Rings
from marl_replay.rings.room import Allocate, Room
from marl_replay.rings.rows import CURSOR, LANE
from marl_replay.rings.storages import Storages
from marl_replay.rings.view import RingView

Result = TypeVar("Result")

_COPIED_PER_SECOND_NBYTES = 1e9
_MOST_EMPTY_TRIES = 20
_MOST_POOR_COPIES = 3
_MOST_SPOILED_COPIES = 100
_MOST_BLOCKED_SECONDS = 5
_MOST_FAILING_SECONDS = 5


class Overwritten(Exception):
    """A writer has changed rows that were being read."""


class Reader(RingView):
    """A store's rows, by the cursors as of the last `refresh`. A writer may change them at any time.

    So what has been read is good only after a `check`. `attempt` repeats a piece of work until that passes.

    Args:
        agents: those whose rows will be read; by default all.

    Attributes:
        lock: for the threads that use this one reader, and whatever follows its cursors. No writer needs it.
        version: `version[0]` rises whenever the cursors change.
        margin: how many more writes a ring may see before the present draw ends, going by the last ones.
        is_detached: whether the rows are a copy just now, which no writer changes.
    """

    is_detached: bool

    def __init__(self, rings: Rings, agents: range | None = None) -> None:
        self.rings = rings
        self.agents = agents = range(len(rings.schema.agents)) if agents is None else agents
        self._commits = rings.commits
        self._is_shared = rings.backend.is_shared
        self.cursors = sparse_zeros(rings.cursors.shape, CURSOR)
        self._notes = Notes(
            cursors=self.cursors,
            first_agent=agents.start,
            end_agent=agents.stop,
            lanes=np.full(rings.schema.lanes, NOT_NOTED, LANE),
            version=np.zeros(1, np.int64),
            safe=sparse_zeros(rings.cursors.shape, SAFE_RANGE),
        )
        self.version = self._notes.version.data
        self.lock = new_lock()
        self.margin = 0
        self._last_margin = 0
        self._noted_commits = -1
        self._version_in_use = -1
        self._room: Room | None = None
        self._show_store()

    def _show_store(self) -> None:
        store = vars(self.rings).copy()  # In one step, since another thread may be adding masks.
        arrays = store["arrays"].replaced(cursors=self.cursors)
        shown = {name: store[name] for name in ("schema", "tables", "storages")}
        vars(self).update(shown, arrays=arrays, is_detached=False)

    def blocks_others(self) -> bool:
        """Whether this thread holds a lock that another needs to use this reader, as it may in a signal handler."""
        return held_here(self.lock)() or held_here(self.rings.storages.lock)()

    # Noting the cursors

    def refresh(self) -> None:
        """Note the cursors as they are now. Hold the lock."""
        rings = self.rings
        commits = self._commits[0]
        if commits == self._noted_commits or self.is_detached:
            return
        found = note.run(rings.arrays, self._notes)
        has_stalled = found == UNDER_WAY  # A write that was under way at the last time still is.
        if found & BLOCKED or has_stalled:
            self._note_when_free()
        if self._is_shared:
            rings.follow()
        else:
            self._noted_commits = commits
        if self.schema is not rings.schema:
            self._show_store()

    def is_current(self, version: int) -> bool:
        """Whether the cursors of this version are known to be the store's. It needs no lock."""
        return self._commits[0] == self._noted_commits and self.version[0] == version

    def refresh_within_attempt(self) -> None:
        """For work that has read nothing yet that it relies on."""
        self.refresh()
        self._version_in_use = self.version[0]

    def _note_when_free(self) -> None:
        rings = self.rings
        stuck: dict[tuple[int, int], float] = {}
        while True:
            rings.catch_up()
            if not note.run(rings.arrays, self._notes) & BLOCKED:
                return
            sleep(0)
            for lane in np.flatnonzero(rings.lanes["sequence"] % 2).tolist() if rings.backend.refusal else ():
                since = stuck.setdefault((lane, int(rings.lanes["sequence"][lane])), perf_counter())
                if perf_counter() - since > _MOST_BLOCKED_SECONDS:
                    raise RuntimeError(
                        f"The writer of lane {lane} has died or stopped while it changed stored rows. This store is "
                        "read-only, so it cannot repair them. Open it once with Store.open(path)."
                    )

    # Checking what was read

    def look_for_losses(self) -> bool:
        """Whether any noted row has changed. If so, the notes say which. This also sets the `margin`."""
        if self.is_detached or self._commits[0] == self._noted_commits:
            self.margin = 0
            return False
        lost = find_losses.run(self.rings.arrays, self._notes)
        if self._is_shared:
            self.rings.backend.check_readable()
        margin = min(2 * lost + 2, self.schema.ring_size // 8) if lost > 0 else 0
        self.margin = min(margin, self._last_margin)  # One long pause of this thread says little about the next draw.
        self._last_margin = margin
        return lost != NOTHING_LOST

    def check(self, rows: np.ndarray, back: int = 0, ahead: int = 0) -> None:
        """Raise `Overwritten` if a writer may have changed these rows, or so many `back` or `ahead` of one.

        `rows` has the fields of a `ROW`, in any shape. Call this within an `attempt`.
        """
        if self._commits[0] == self._noted_commits:
            self.margin = 0
        elif self.look_for_losses() and not are_safe.run_for(rows.size)(self._notes, *_fields_of(rows), back, ahead):
            raise Overwritten
        # This comes last: a signal handler or a callback may have noted other cursors, even just now.
        if self.version[0] != self._version_in_use:
            raise Overwritten

    def oldest_intact(self, lane: int) -> np.ndarray:
        """For each agent, the count before which rows have been overwritten or cleared by now."""
        if not self.is_detached:
            order_memory.run()
        cursors = (self if self.is_detached else self.rings).cursors[lane]
        oldest = np.maximum(cursors["tail"], cursors["floor"])
        return oldest if self.schema.turn_based else np.full_like(oldest, oldest.max())

    def check_unchanged(self) -> None:
        """Raise `Overwritten` if anything at all has been written since the `refresh`, or was being written then."""
        if not self.is_detached and self._commits[0] != self._noted_commits:
            order_memory.run()
            sequences = self._notes.lanes["sequence"]
            if (self.rings.lanes["sequence"][: len(sequences)] != sequences).any() or (sequences % 2).any():
                raise Overwritten

    def at_risk(self, rows: np.ndarray, back: int) -> np.ndarray:
        """The flat positions of those rows of which `margin` more writes would overwrite one so far `back`."""
        found = np.empty(rows.size, np.int64)
        distance = self.schema.ring_size - self.margin - back
        return found[: list_below_head.run_for(rows.size)(self._notes, *_fields_of(rows), distance, found)]

    # Trying again

    def attempt(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Refresh and call `work`, which ends with a `check`, until that passes. It takes the lock."""
        with self.lock:
            outer = self._version_in_use
            started = perf_counter()
            try:
                if self._commits[0] != self._noted_commits:
                    self.refresh()
                self._version_in_use = self.version[0]
                return work(*arguments)
            except (Overwritten, NotEnoughData) as error:
                # A lack of steps may have been told from rows that were changing.
                if isinstance(error, NotEnoughData) and not self.look_for_losses():
                    raise
            finally:
                self._version_in_use = outer
            try:
                return self._attempt_again(functools.partial(work, *arguments), started)
            finally:
                self._version_in_use = outer

    def _attempt_again(self, work: Callable[[], Result], started: float) -> Result:
        empty_tries = 0
        was_copy = False
        while True:
            self.margin = self._last_margin
            try:
                with self._help_after(perf_counter() - started):
                    self.refresh_within_attempt()
                    was_copy = self.is_detached
                    return work()
            except Overwritten:
                pass
            except NotEnoughData:
                empty_tries += 1
                if empty_tries >= _MOST_EMPTY_TRIES or not (was_copy or self.look_for_losses()):
                    raise

    def _help_after(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        """What the next try needs, once those before it have failed for so long."""
        rings = self.rings
        nbytes = rings.nbytes_held * len(self.agents) // len(self.schema.agents)
        if seconds <= nbytes / _COPIED_PER_SECOND_NBYTES:
            return contextlib.nullcontext()
        if limit_exceeded_by(4 * nbytes) is None:
            return self.detached()
        if seconds <= _MOST_FAILING_SECONDS:
            return contextlib.nullcontext()
        if not rings.may_write:
            raise RuntimeError(
                "Writers change this store's rows faster than this call can read them, and it is too large to copy. "
                "A read-only store cannot make them wait. Ask for fewer steps at a time."
            )
        return rings.keeping(np.arange(self.schema.lanes))

    def as_of_one_moment(self, work: Callable[[], Result], allocate: Allocate | None = None) -> Result:
        """Call `work`, which reads all rows and calls `check_unchanged`. If that raises, call it again on a copy."""
        with self.lock:
            try:
                self.refresh()
                self.check_unchanged()
                return work()
            except Overwritten:
                pass
            with self.detached(allocate):
                self.refresh()
                self.recount(np.arange(self.schema.lanes))
                return work()

    def detached(self, allocate: Allocate | None = None) -> contextlib.AbstractContextManager[None]:
        """During the block, the rows are a copy: the store of one moment, less the oldest rows that it lost meanwhile.

        `allocate` gives the copy's arrays, if they are not to be in memory. Hold the lock. A device may have no room
        for a copy, so there the writers wait instead, and the block must begin with a `refresh`.
        """
        return self.storages.lock if self.storages.on_device else self._on_copy(allocate)

    @contextlib.contextmanager
    def _on_copy(self, allocate: Allocate | None) -> Iterator[None]:
        room = None
        try:
            while not self.is_detached:
                room, storages = self._copy(allocate)
                vars(self).update(tables=room.tables, arrays=room.arrays, storages=storages, is_detached=True, margin=0)
                if self.version[0] != room.target.version[0]:  # A signal handler has noted other cursors meanwhile.
                    self._show_store()
            self.rings.backend.check_readable()
            yield
        finally:
            self._noted_commits = -1
            self._show_store()
            if room is not None:
                room.empty()

    def _copy(self, allocate: Allocate | None) -> tuple[Room, Storages]:
        """It leaves the copy's cursors in the notes."""
        rings = self.rings
        self.refresh()
        room = self._new_room(allocate)
        poor_copies = 0
        spoiled_copies = 0
        while True:
            held = rings.rows_held[:, self.agents].sum()
            holds_rewrites = spoiled_copies > 0 and rings.may_write
            with rings.keeping_lock(REWRITING) if holds_rewrites else contextlib.nullcontext():
                fault, storages = self._copy_into(room)
            if rings.started and room.schema is not rings.schema:
                fault = TOO_SMALL
            if not fault:  # Half of the rows are lost only if this thread had to pause.
                poor_copies += 1
                if 2 * self.rows_held.sum() >= held or poor_copies > _MOST_POOR_COPIES:
                    return room, storages
            spoiled_copies += fault == REWRITTEN
            if spoiled_copies > _MOST_SPOILED_COPIES:
                raise RuntimeError("write_back keeps changing this store. A read-only one cannot make it wait.")
            self.refresh()
            if fault & TOO_SMALL:
                room = self._new_room(allocate)

    def _copy_into(self, room: Room) -> tuple[int, Storages]:
        """Returns why it cannot or 0, and the compressed values of the same moment."""
        storages = self.rings.storages
        with storages.lock if storages.by_table else contextlib.nullcontext():
            self._noted_commits = -1
            fault = copy_moment.run(self.rings.arrays, self._notes, room.target, room.arrays)
            return fault, storages.copy() if storages.by_table and not fault else storages

    def _new_room(self, allocate: Allocate | None) -> Room:
        ring_size = self.schema.ring_size
        if allocate is not None:  # All of it may have to be reserved, so it is only a little larger than needed.
            return Room(self, self.agents, min(int(self.rows_held.max() * 1.1) + 10_000, ring_size), allocate)
        if self._room is None or self._room.schema is not self.schema:
            self._room = Room(self, self.agents, ring_size, None)
        return self._room


def _fields_of(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    flat = rows.reshape(-1)
    return flat["agent"], flat["lane"], flat["count"]
