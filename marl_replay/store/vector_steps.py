"""Storing a vector environment's steps as they come."""

from typing import Any

from marl_replay.rings import ThreadWriter, VectorPath, stage_restarts, stage_vector_step, vector_path
from marl_replay.schema import DECLINED, as_plain
from marl_replay.store.store import Store


class VectorSteps:
    """For the copies that write these lanes. The other arguments are those of `vector_path`."""

    def __init__(self, store: Store, lanes: range, final_key: str | None, has_final_info: bool) -> None:
        self._rings = store.rings
        self._first_lane = lanes.start
        self._copies = len(lanes)
        self._finals = (final_key, has_final_info)
        self._writer: ThreadWriter | None = None
        self._path: VectorPath

    def add(self, actions: Any, result: tuple[Any, ...], extras: dict[str, Any]) -> bool:
        """Store what `step` took and returned, and begin the new episodes, unless the fast path declines it."""
        rings = self._rings
        writer = rings.writer()
        if writer is not self._writer:
            self._path = vector_path(writer.pending, rings.cursors, *self._finals)
            self._writer = writer
        path = self._path
        with writer.in_use:
            observations, rewards, terminations, truncations, infos = result
            restarts = stage_vector_step.run(
                path,
                self._first_lane,
                self._copies,
                actions,
                observations,
                rewards,
                terminations,
                truncations,
                infos,
                extras,
            )
            if restarts == DECLINED:
                arrays: Any = map(as_plain, result[:4])
                plain = (actions, *arrays, infos, extras)
                restarts = stage_vector_step.run(path, self._first_lane, self._copies, *plain)
            if restarts == DECLINED:
                return False
            rings.commit(writer, self._copies)
            if restarts:
                stage_restarts.run(path, restarts)
                rings.commit(writer, restarts)
        return True
