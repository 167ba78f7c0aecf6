"""The kernels that read a call's dicts and arrays store what the general checks would, or leave the call to them."""

import collections
import itertools
import pickle

import numpy as np
import pytest
from gymnasium import spaces

from marl_replay.kernels import object_layout
from tests.optional import tensor
from tests.play import numbers_store

SEEN = spaces.Box(0, 9, (2, 2), np.float32)
FRAME = np.array([[1, 2], [3, 4]], np.float32)
MISSING = object()
FLAGS = [False, True, np.False_, np.True_, 0, 1, 2, None, MISSING, np.array(True), "yes"]
VALUES = [
    [1, np.int64(2), np.int32(1), True, 1.0, 3, -1, 2**70, np.array(2), np.array([2]), tensor(1), None, MISSING],
    [FRAME, FRAME.T, FRAME[::-1], FRAME.astype(">f4"), FRAME.astype(np.int32), FRAME.ravel(), FRAME[None], FRAME[:1],
     np.broadcast_to(FRAME[0], (2, 2)), np.ma.array(FRAME), FRAME.tolist(), tensor(FRAME), None, MISSING],
    [0.5, 2, np.int64(2), np.float32(0.5), np.float64(0.5), np.float16(0.5), True, np.nan, 10**400, "1", None, MISSING],
    FLAGS,
    FLAGS,
]  # fmt: skip


def outcome(write, general, alive="ab", **options):
    """The store's bytes after `write`, and whether that was refused."""
    store = numbers_store("ab", seen=SEEN, capacity=8, **options)
    for lane in range(store.lanes):
        store.begin(dict.fromkeys(alive, FRAME), lane=lane)
    if general:
        store.rings.writer().fast_path = None
    try:
        write(store)
        refused = False
    except ValueError:
        refused = True
    return refused, store.rings.cursors.tobytes(), store.rings.tables["group0"].tobytes()


def assert_alike(write, **options):
    assert outcome(write, False, **options) == outcome(write, True, **options)


def step_with(entries, kind=dict):
    """A plain step of agent a, and these five entries of agent b."""
    pairs = zip(VALUES, entries, strict=True)
    return [kind({"a": plain[0]} | ({} if entry is MISSING else {"b": entry})) for plain, entry in pairs]


def test_a_plain_step_is_taken_by_the_kernel():
    store, step = numbers_store("ab", seen=SEEN), step_with([values[0] for values in VALUES])
    arrays = np.zeros((1, 2), int), np.stack([FRAME, FRAME])[None], np.zeros((1, 2)), *np.zeros((2, 1, 2), bool)

    assert store.rings.writer().stage_plain_dicts(0, *step)
    assert store.rings.writer().stage_plain_arrays(*arrays)
    assert store.rings.writer().stage_plain_dicts(0, *pickle.loads(pickle.dumps(step))), "as from another process"


@pytest.mark.parametrize("field", object_layout.ARRAY.names[:2] + object_layout.ARRAY.names[3:])
def test_with_other_object_offsets_the_general_path_is_taken(field, monkeypatch):
    right = object_layout.ARRAY
    offsets = [right.fields[name][1] - 8 * (name == field) for name in right.names]
    wrong = np.dtype({"names": right.names, "formats": [right[name] for name in right.names], "offsets": offsets})
    with monkeypatch.context() as patch:
        patch.setattr(object_layout, "ARRAY", wrong)
        object_layout.offsets_are_right.cache_clear()
        store = numbers_store("ab", seen=SEEN)
        store.begin(dict.fromkeys("ab", FRAME))
    object_layout.offsets_are_right.cache_clear()

    store.add(*step_with([values[0] for values in VALUES]))

    assert store.rings.writer().fast_path is None and store.reward[:, 0].tolist() == [0.5, 0.5]


@pytest.mark.parametrize("turn_based", [False, True])
@pytest.mark.parametrize("alive", ["ab", "a", ""])
def test_dicts_with_an_odd_entry_or_with_gaps(alive, turn_based):
    plain = [values[0] for values in VALUES]
    odd = [[*plain[:part], value, *plain[part + 1 :]] for part, values in enumerate(VALUES) for value in values]
    gaps = itertools.product(*([value, MISSING] for value in plain[:3]), *[[False, True, MISSING]] * 2)

    for entries in odd if alive == "ab" else [], gaps:
        for step in map(step_with, entries):
            assert_alike(lambda store, step=step: store.add(*step), alive=alive, turn_based=turn_based)


@pytest.mark.parametrize(
    "kind",
    [collections.OrderedDict, collections.UserDict, lambda d: collections.defaultdict(int, d), lambda d: d | {"c": 0}],
)
def test_other_mappings_and_unknown_agents(kind):
    step = step_with([1, FRAME, 0.5, MISSING, True], kind)

    assert_alike(lambda store: store.add(*step))


@pytest.mark.parametrize("part", range(5))
def test_arrays_of_another_order_dtype_or_shape(part):
    numbers = np.array([[0, 1], [2, 1]])
    plain = [numbers, numbers[..., None, None] + FRAME.astype(int), numbers / 2, numbers == 2, numbers == 0]
    plain[1] = plain[1].astype(np.float32)
    array = plain[part]
    swapped = array.astype(array.dtype.newbyteorder())
    casts = [array.astype(dtype) for dtype in (np.float32, np.float64, np.int32)]

    for odd in array, np.asfortranarray(array), array[::-1], array[:1], array[:, :1], array[0], swapped, None, *casts:
        step = [*plain[:part], odd, *plain[part + 1 :]]
        assert_alike(lambda store, step=step: store.add_batch(*step), lanes=2)
