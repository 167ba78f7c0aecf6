"""Making a store's writes take the general checks, or the fast path."""

import contextlib
from unittest import mock

from marl_replay.rings import rings
from marl_replay.schema import leaf_table
from marl_replay.store import from_batches, from_dicts


@contextlib.contextmanager
def general_path():
    """For a store that is written only within such blocks. Its lanes are committed one by one, too."""
    with (
        mock.patch.object(leaf_table, "offsets_are_right", lambda: False),
        mock.patch.object(rings, "_MANY_LANES", 10**9),
    ):
        yield


@contextlib.contextmanager
def only_fast_path():
    declined = mock.Mock(side_effect=AssertionError("The fast path has declined this."))
    with (
        mock.patch.object(from_dicts, "_check_agents", declined),
        mock.patch.object(from_batches, "_BatchCall", declined),
    ):
        yield


def bytes_of(store):
    arrays = {"cursors": store.rings.cursors, "lost": store.rings.arrays.after_lost_step, **store.rings.tables}
    return {name: array.tobytes() for name, array in arrays.items()}
