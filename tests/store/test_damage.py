"""Files and states with damage whose checksums are right. The only outcomes are the right batch, or a clear error."""

import contextlib
import copy
import json
import shutil

import numpy as np
import pytest
import xxhash
from gymnasium import spaces

import marl_replay as mr
from marl_replay.files import manifest
from marl_replay.schema import leaves_of
from tests.compare import Comparison
from tests.play import RandomPlay, live, numbers_store, one_life

KINDS = [("vector", "discrete"), ("nested", "box"), ("vector", "discrete")]
ODD_VALUES = [None, True, -1, 0, 1, 2, 3, 0.5, 10**6, 2**40, 2**63, 10**30, float("nan"), float("inf"), "", "x"]
ODD_VALUES += ["int8", "object", "Box", "Dict", [], [0], [[1, 2]], [2**40] * 3, {}, {"bytes": 1}]


def played(seed, **options):
    return RandomPlay(seed, KINDS, masks="infos", capacity=40, lanes=2, turn_based=seed % 2, **options).run(15 * seed)


def steps_of(store):
    """All steps, without names. On the way, it reads the store in every other manner."""
    found = [len(store)]
    list(store.episodes())
    for kind, agents in [(mr.AgentSampler, [agent]) for agent in store.agents] + [(mr.JointSampler, None)]:
        if kind is mr.JointSampler and store.turn_based:
            continue
        sampler = kind(store, agents, history=2, n_step=3, priority=mr.Priority())
        sampler.latest(lane=None)
        if not len(sampler):
            continue
        batch = sampler.all()
        assert sampler.can_get(sampler.sample_sequences(8, 3, burn_in=1).index).all()
        for name in ("obs", "action", "reward", "next_obs", "discount", "truncated", "t"):
            parts = [getattr(batch[agent], name) for agent in batch.agents]
            found.append(sorted(leaf.tobytes() for leaf in leaves_of(tuple(parts))))
        with contextlib.suppress(mr.NotEnoughData):
            assert sampler.can_get(sampler.sample_episodes(4).index).all()
    return found


def read_body(folder):
    body = json.loads((folder / "manifest.json").read_text())
    del body["checksum"]
    return body


def correct_checksums(folder):
    body = read_body(folder)
    for name in body.get("xxh3_64", ()):
        body["xxh3_64"][name] = xxhash.xxh3_64_hexdigest(np.load(folder / f"1-{name}.npy", "r").view(np.uint8))
    (folder / "manifest.json").write_bytes(manifest.with_checksum(body))


def damage_a_number(folder, random):
    """One of those that say which rows are steps, and how they belong together."""
    names = ("cursors", "group0", "group1", "episode0", "settings", "stage")
    files = sorted(file for file in folder.glob("*.npy") if file.stem.removeprefix("1-") in names)
    array = np.load(files[random.integers(len(files))], "r+").reshape(-1)
    if not array.size:
        return
    at = random.integers(array.size)
    if array.dtype.names:
        header, name = array["header"][at], random.choice(["age", "status", "is_step", "terminated", "truncated"])
        if name == "status" and not (header["age"] or header["is_step"]):
            return  # Whether an agent joined and never acted is a value, like a reward. Either can be true.
        array = array["header"][name].view(np.int32 if name == "age" else np.uint8)
    bit = random.integers(3) if random.random() < 0.6 else random.integers(8 * array.itemsize)
    array[at] ^= np.array(1, array.dtype) << np.array(bit, array.dtype)


def is_refused(open_store, wanted):
    try:
        store = open_store()
    except mr.CheckpointError as error:
        assert "Nothing was loaded" in str(error)
        return True
    with store:
        assert steps_of(store) == wanted
    return False


@pytest.mark.parametrize("seed", range(1, 7))
@pytest.mark.parametrize("how", ["load", "mmap", "open"])
def test_a_flipped_bit_in_rows_or_cursors(tmp_path, how, seed):
    random, whole, folder = np.random.default_rng(seed), tmp_path / "whole", tmp_path / "damaged"
    with played(seed, path=whole if how == "open" else None).store as store:
        wanted = steps_of(store)
        if how != "open":
            store.save(whole)

    refused = 0
    for _ in range(60):
        shutil.copytree(whole, folder, dirs_exist_ok=True)
        damage_a_number(folder, random)
        correct_checksums(folder)
        refused += is_refused(
            lambda: mr.Store.open(folder) if how == "open" else mr.Store.load(folder, mmap=how == "mmap"), wanted
        )
    assert refused >= 10


def with_one_odd_value(data, random):
    """A copy of nested dicts and lists, in which one entry is changed or missing."""
    data = copy.deepcopy(data)
    places, containers = [], [data]
    for container in containers:
        for key in list(container) if isinstance(container, dict) else range(len(container)):
            places.append((container, key))
            containers += [container[key]] * isinstance(container[key], dict | list)
    container, key = places[random.integers(len(places))]
    if random.random() < 0.15:
        del container[key]
    elif isinstance(container[key], bytes) and random.random() < 0.8:
        changed = bytearray(container[key])
        changed[random.integers(len(changed))] = random.integers(256)
        container[key] = bytes(changed)
    else:
        container[key] = ODD_VALUES[random.integers(len(ODD_VALUES))]
    return data


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", [3, 4])
@pytest.mark.parametrize("how", ["load", "mmap", "open"])
def test_an_odd_value_in_a_manifest(tmp_path, how, seed):
    random, folder = np.random.default_rng(seed), tmp_path / "store"
    with played(seed, state=True, extras=True, path=folder if how == "open" else None).store as store:
        wanted = steps_of(store)
        if how != "open":
            store.save(folder)
    body = read_body(folder)

    refused = 0
    for _ in range(200):
        (folder / "manifest.json").write_bytes(manifest.with_checksum(with_one_odd_value(body, random)))
        refused += is_refused(
            lambda: mr.Store.open(folder) if how == "open" else mr.Store.load(folder, mmap=how == "mmap"), wanted
        )
    assert refused >= 100


@pytest.mark.parametrize(
    "way", [{"priority": mr.Priority()}, {"selector": mr.Shuffled()}], ids=["priority", "selector"]
)
@pytest.mark.parametrize("kind", ["independent", "joint"])
@pytest.mark.filterwarnings("ignore:NumPy will stop allowing")  # NumPy 1 takes -1 for a generator's state.
def test_an_odd_value_in_a_samplers_state(kind, way):
    random, play = np.random.default_rng(0), played(4)
    own = Comparison(play.store, play.log, kind, history=2, seed=0, **way)
    own.check()
    state, refused = own.sampler.state_dict(), 0

    for _ in range(300):
        before = own.sampler.state_dict()
        try:
            own.sampler.load_state_dict(with_one_odd_value(state, random))
        except ValueError as error:
            assert "unchanged" in str(error) and own.sampler.state_dict() == before
            refused += 1
        batch = own.sampler.sample(50)
        assert own.sampler.can_get(batch.index).all() and (batch.weight is None or (batch.weight <= 1).all())
        own.check_batch(batch.take([0]))
    assert refused >= 100


def test_a_state_from_after_a_clear_gives_the_steps_of_an_earlier_store_the_highest_priority():
    store = one_life(range(6))
    earlier = copy.deepcopy(store)
    sampler = mr.AgentSampler(store, priority=mr.Priority(alpha=1, epsilon=0))
    sampler.update_priorities(sampler.indices()[:1], [7])
    store.clear()
    sampler.update_priorities([0], [1])

    resumed = sampler.on(earlier)
    resumed.load_state_dict(sampler.state_dict())

    assert resumed.priorities(resumed.indices()).tolist() == [7] * 5
    assert set(resumed.sample(200).obs) == set(range(5))


def test_a_state_gives_no_priority_to_what_is_no_step_in_this_store():
    sampler = mr.AgentSampler(one_life(range(6)), priority=mr.Priority())
    sampler.sample(1)
    other = sampler.on(one_life([10, 11, 12], ends="terminated"))
    for seen in (20, 30, 40):
        other.store.begin({"a": seen})

    other.load_state_dict(sampler.state_dict())

    assert set(other.sample(200).obs) == {10, 11}


@pytest.mark.parametrize("words", [[0], [9], range(10)], ids=["head", "episodes", "all"])
def test_a_store_on_disk_with_zeroed_cursors_is_refused_and_keeps_its_rows(tmp_path, words):
    with numbers_store(path=tmp_path) as store:
        store.begin({"a": 1}, {"a": {"action_mask": [0, 1, 1]}})
    np.load(tmp_path / "cursors.npy", "r+")[..., list(words)] = 0

    with pytest.raises(mr.CheckpointError, match=r"cursors\.npy"):
        mr.Store.open(tmp_path)

    assert np.load(tmp_path / "group0.npy")["obs0"][0, 0] == 1
    assert np.load(tmp_path / "masks0.mask0.npy")[0, 0].tolist() == [0, 1, 1]


def test_a_store_on_disk_that_died_while_settling_its_masks_opens(tmp_path):
    with numbers_store(path=tmp_path) as store:
        before = (tmp_path / "manifest.json").read_bytes()
        store.rings._adopt_masks({"a": spaces.Box(0, 1, (30,), bool)})
    (tmp_path / "manifest.json").write_bytes(before)

    assert len(live(mr.Store.open(tmp_path), [1, 2])) == 1
