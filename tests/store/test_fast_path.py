"""The kernels that read a call's dicts and arrays store what the general checks would, or leave the call to them."""

import collections
import itertools
import pickle

import numpy as np
import pytest
from gymnasium import spaces

from marl_replay.kernels import object_layout
from marl_replay.schema import array_space
from tests.optional import tensor
from tests.paths import bytes_of, general_path, only_fast_path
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


def refusal_of(write, store):
    try:
        write(store)
    except ValueError as error:
        return str(error)
    return None


def outcome(write, alive="ab", **options):
    """Why `write` was refused, if it was, and the store's bytes after it."""
    store = numbers_store("ab", seen=SEEN, capacity=12, **options)
    for lane in range(store.lanes):
        store.begin(dict.fromkeys(alive, FRAME), lane=lane)
    return refusal_of(write, store), bytes_of(store)


def assert_alike(write, **options):
    with general_path():
        wanted = outcome(write, **options)
    assert outcome(write, **options) == wanted


def step_with(entries, kind=dict):
    """A plain step of agent a, and these five entries of agent b."""
    pairs = zip(VALUES, entries, strict=True)
    return [kind({"a": plain[0]} | ({} if entry is MISSING else {"b": entry})) for plain, entry in pairs]


def test_a_step_from_another_process_is_taken_by_the_kernel():
    store = numbers_store("ab", seen=SEEN)
    step = pickle.loads(pickle.dumps(step_with([values[0] for values in VALUES])))

    with only_fast_path():
        store.begin(step[1])
        store.add(*step)

    assert store.obs[:, 1].tolist() == [FRAME.tolist()] * 2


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

    assert not store.rings.writer().dict_path.table.is_usable and store.reward[:, 0].tolist() == [0.5, 0.5]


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


EDGES = [0, 1, -1, 2, 127, 128, 255, 256, -129, 2**31, 2**53 + 1, -(2**63), 2**63, 0.5, 1e39, np.inf, np.nan]
DTYPES = [np.dtype(char) for char in "?bBhHiIlLefd"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("stored", DTYPES, ids=str)
def test_each_cast_at_the_edges_of_the_dtypes(stored):
    fast = numbers_store(seen=array_space((1,), stored))
    general = numbers_store(seen=array_space((1,), stored))
    values = [np.array([edge]).astype(dtype) for edge in EDGES for dtype in DTYPES]

    for value in [*values, *(array[0] for array in values), *EDGES]:
        with general_path():
            wanted = refusal_of(lambda store: store.begin({"a": value}), general)  # noqa: B023
        assert refusal_of(lambda store: store.begin({"a": value}), fast) == wanted, repr(value)  # noqa: B023
        assert bytes_of(fast) == bytes_of(general), repr(value)


@pytest.mark.parametrize("lanes", [None, [True] * 3, [True, False, True], [2, 0], [2, 1, 0]], ids=str)
@pytest.mark.parametrize("part", range(5))
@pytest.mark.parametrize("rows", range(5))
def test_an_array_with_another_number_of_rows(rows, part, lanes):
    def arrays(rows):
        numbers = np.arange(2 * rows).reshape(rows, 2) % 3
        return [numbers, np.float32(numbers[..., None, None] + FRAME), numbers / 2, numbers == 2, numbers == 0]

    step = arrays(2 if lanes == [2, 0] else 3)
    step[part] = arrays(rows)[part]

    assert_alike(lambda store: store.add_batch(*step, lanes=lanes and np.array(lanes)), lanes=3)
