"""A kind of column of the user's own."""

import pickle

import numpy as np
import pytest

import marl_replay as mr
from tests.compare import compare_samplers
from tests.play import SEEN, RandomPlay, live, numbers_store


class Inverted(mr.ColumnStorage):
    """It keeps other bytes than it is given, and cannot keep an image that is all 255."""

    def __init__(self, shape, dtype):
        super().__init__(shape, dtype)
        self.values = {}

    def put(self, key, value):
        if (value == 255).all():
            raise MemoryError("No room.")
        self.values[key] = ~value

    def take(self, keys, out):
        out[...] = [~self.values[key] for key in keys]

    @property
    def nbytes(self):
        return sum(value.nbytes for value in self.values.values())


@pytest.mark.parametrize("turn_based", [False, True])
def test_samplers_copies_and_checkpoints_see_the_values_that_were_added(turn_based, tmp_path):
    kinds = [("image", "discrete"), ("image", "box"), ("vector", "box")]
    play = RandomPlay(0, kinds, capacity=30, lanes=2, turn_based=turn_based, storage=Inverted).run(90)
    play.store.save(tmp_path / "store")

    loaded = [mr.Store.load(tmp_path / "store", storage=kind) for kind in (Inverted, None)]

    for store in (play.store, pickle.loads(pickle.dumps(play.store)), *loaded):
        compare_samplers(store, play.log, history=2, n_step=2)
    assert [
        {type(storage) for storage in store.rings.storages.by_table.values()} == {Inverted} for store in loaded
    ] == [1, 0]


def test_a_full_store_takes_no_more_memory_and_survives_a_failed_put():
    store = numbers_store(capacity=4, seen=SEEN["image"], storage=Inverted)
    empty = store.nbytes
    live(store, [np.full((23, 23), value, np.uint8) for value in range(50)])

    with pytest.raises(MemoryError):
        store.add({"a": 0}, {"a": np.full((23, 23), 255, np.uint8)}, {"a": 0}, {}, {})

    assert mr.AgentSampler(store).all().obs[:, 0, 0].tolist() == [46, 47, 48]
    assert store.nbytes - empty == 5 * 23 * 23


def test_what_cannot_work_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"subclass of mr\.ColumnStorage"):
        numbers_store(storage=Inverted((), np.uint8))
    with pytest.raises(ValueError, match="storage"):
        numbers_store(storage=Inverted, path=tmp_path / "live")
