"""Which steps a sampler has not yet given in a rollout. Hold the reader's lock."""

from typing import Any

import numpy as np

from marl_replay.common import names_in_words
from marl_replay.errors import NotEnoughData
from marl_replay.kernels import Integers, kernel
from marl_replay.sampling.drawable import DrawableSteps
from marl_replay.sampling.picks import PICK, Picks
from marl_replay.sampling.spans import DrawableArrays, bit_of, set_pick


class UnreadSteps:
    """At first, all steps from the oldest that can be drawn.

    Attributes:
        place: for each ring of the `DrawableSteps`, the count at which the unread rows begin. It is replaced, never
            changed.
    """

    def __init__(self, drawable: DrawableSteps) -> None:
        self._drawable = drawable
        drawable.reader.refresh()
        cursors = self._cursors()
        self.place = np.maximum(cursors["tail"], cursors["floor"])
        # The oldest steps may have lost their history. Only then is it worth listing all drawable steps this early.
        if cursors["tail"].any() and drawable.arrays.lookback.any():
            drawable.catch_up()
            self.place = drawable.arrays.by_ring["low"].copy()

    def _cursors(self) -> np.ndarray:
        by_ring = self._drawable.arrays.by_ring
        return self._drawable.reader.cursors[by_ring["lane"], by_ring["agent"]]

    def _starts(self) -> np.ndarray:
        """`place`, moved over what `clear()` has dropped, and over the rows that are gone if none was a step."""
        cursors = self._cursors()
        starts = np.maximum(self.place, cursors["floor"])
        after_lost_step = self._drawable.reader.rings.after_lost_step[:, self._drawable.arrays.teams]
        has_lost_nothing = after_lost_step.max(-1).T.ravel() <= starts  # The axes were lanes, teams and members.
        return np.where(has_lost_nothing, np.maximum(starts, cursors["tail"]), starts)

    def cells(self) -> tuple[Picks, np.ndarray]:
        """Each ring's unread steps, `[rings, time]` and padded at the end, and the `place` after them.

        Raises:
            NotEnoughData: there is none.
            ValueError: some cannot be drawn any more. Those then count as read.
        """
        drawable = self._drawable
        drawable.catch_up()
        by_ring = drawable.arrays.by_ring
        starts = self._starts()
        if (starts < by_ring["low"]).any():
            self.place = np.maximum(starts, by_ring["low"])
            raise self._overwritten(starts)
        cells = np.empty((len(starts), max((by_ring["high"] - starts).max(), 0)), PICK)
        time = _list_steps.run_for(cells.size)(drawable.arrays, starts, cells)
        if not time:
            raise NotEnoughData(f"The store has no new step of {self._names(slice(None))} for a rollout.")
        return cells.take(np.arange(time), axis=1), np.maximum(starts, by_ring["high"])

    def _names(self, teams: Any) -> str:
        agents = self._drawable.reader.schema.agents
        return names_in_words(agents[number] for number in self._drawable.arrays.teams[teams].ravel())

    def _overwritten(self, starts: np.ndarray) -> ValueError:
        arrays = self._drawable.arrays
        schema = self._drawable.reader.schema
        teams = (starts < arrays.by_ring["low"]).reshape(-1, schema.lanes).any(1)
        rows = (self._cursors()["head"] - starts).max() + arrays.lookback.max()
        return ValueError(
            f"Steps of {self._names(teams)} were overwritten before a rollout had them. The store's capacity is "
            f"{schema.capacity}, and a capacity of {rows * schema.lanes} would do. The next rollout goes on from "
            "what is held."
        )

    def state(self) -> list[int]:
        return self._starts().tolist()

    def place_in(self, state: Any) -> np.ndarray:
        """The `place` of a saved `state()`."""
        place = np.array(state, np.int64).reshape(self.place.shape)
        if not ((place >= 0) & (place <= self._cursors()["head"])).all():
            raise ValueError("its place for the next rollout is damaged")
        return place


@kernel
def _list_steps(drawable: DrawableArrays, starts: Integers, cells: Picks) -> int:
    """Returns the most steps that a ring has."""
    most = 0
    for ring in range(len(cells)):
        own = cells[ring]
        listed = 0
        for count in range(starts[ring], min(drawable.by_ring[ring].high, starts[ring] + len(own))):
            set_pick(own[listed], drawable, ring, count)
            listed += bit_of(drawable, ring, count)
        for position in range(listed, len(own)):
            set_pick(own[position], drawable, ring, -1)
        most = max(most, listed)
    return most
