"""Room for a reader's copy of the rows."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from marl_replay.rings.moment import REGION, Target
from marl_replay.rings.pages import give_back_pages, sparse_zeros, zeros
from marl_replay.rings.pending import PendingWrites
from marl_replay.rings.view import RingView, column_addresses

Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype], np.ndarray]

_SLICE_NBYTES = 1 << 16
_KEPT_NBYTES = 1 << 24


class Room:
    """Tables like those of `source`, for the rows of some agents.

    Attributes:
        arrays: for reading the copy, by the cursors of `source`.
    """

    def __init__(self, source: RingView, agents: range, rows_per_ring: int, allocate: Allocate | None) -> None:
        schema = self.schema = source.schema
        self.tables = {}
        regions = []
        for table in schema.tables:
            shape = (len(table.agents), schema.lanes * rows_per_ring)
            dtype = table.stored_dtype
            own = allocate(shape, dtype) if allocate else zeros(shape, dtype, shape[0] * schema.lanes)
            self.tables[table.name] = own
            for member, agent in enumerate(table.agents):
                if table.shared or agent in agents:
                    addresses = source.tables[table.name][member].ctypes.data, own[member].ctypes.data
                    regions.append((agents.start if table.shared else agent, *addresses, dtype.itemsize))
        owners = (*source.arrays.owners, *self.tables.values())
        self.target = Target(
            *owners,
            regions=np.array(regions, REGION),
            rows_per_ring=rows_per_ring,
            rows_per_slice=max(_SLICE_NBYTES // sum(region[-1] for region in regions), 1),
            first=sparse_zeros(source.cursors.shape, np.int64),
            version=np.zeros(1, np.int64),
            done=sparse_zeros(source.cursors.shape, np.int64),
        )
        columns = column_addresses(self.tables, PendingWrites(schema))
        self.arrays = source.arrays.replaced(*owners, columns=columns, is_shared=False)

    def empty(self) -> None:
        """Give a large room's memory back to the system. It can be used again."""
        if self.schema.nbytes > _KEPT_NBYTES:
            for table in self.tables.values():
                give_back_pages(table)
