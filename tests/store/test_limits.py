"""What is too large is refused at once, and what is not costs in proportion to what is held and asked for."""

import os
import resource
import tracemalloc

import numpy as np
import psutil
import pytest
from gymnasium import spaces

import marl_replay as mr
from marl_replay.buffers import NStepBuffer
from marl_replay.common import memory
from marl_replay.files import manifest
from marl_replay.store import episodes
from tests.compare import compare_episodes
from tests.play import NUMBER, RandomPlay, live, numbers_store, one_life
from tests.processes import forked
from tests.store.test_damage import read_body


def resident_growth(work):
    """In MB. What `work` returns is kept until then."""
    before = psutil.Process().memory_info().rss
    kept = work()
    grown = psutil.Process().memory_info().rss - before
    del kept
    return grown / 1e6


def peak_of_arrays(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@pytest.fixture(params=["version 2", "version 1"])
def container(request, tmp_path, monkeypatch):
    """Of 50 MB, set on the group above the process's own."""
    line, folder, name, unlimited = {
        "version 2": ("0::/job/step", "job", "memory.max", "max"),
        "version 1": ("4:cpu,memory:/job/step", "memory/job", "memory.limit_in_bytes", str(2**63 - 4096)),
    }[request.param]
    (tmp_path / folder / "step").mkdir(parents=True)
    (tmp_path / folder / name).write_text("50000000\n")
    (tmp_path / folder / "step" / name).write_text(unlimited)
    (tmp_path / "cgroup").write_text(f"1:name=systemd:/\n{line}\n")
    monkeypatch.setattr(memory, "OWN_GROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "GROUPS", tmp_path)


def test_a_containers_memory_counts_for_stores_and_batches(container):
    with pytest.warns(UserWarning, match=r"its container has 50\.0 MB"):
        store = one_life([1, 2], capacity=10**7)

    with pytest.raises(MemoryError, match=r"A batch of 1,000,000 steps takes \d+\.\d MB, but the limit is 50\.0 MB"):
        mr.AgentSampler(store).sample(10**6)


def test_the_processs_own_limit_counts_too():
    def work(_):
        limit = psutil.virtual_memory().total // 2
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        assert memory.memory_limit() <= limit

    with forked(work) as child:
        assert child.wait() == 0


@pytest.mark.parametrize("options", [{}, {"priority": mr.Priority()}, {"selector": mr.Shuffled()}], ids=str)
def test_a_batch_that_is_too_large_is_refused_before_anything_is_made_for_it(container, options):
    store = live(one_life(range(90), ends="truncated", agents="ab", capacity=200), [1, 2])
    sampler = mr.JointSampler(store, **options)
    sampler.sample_sequences(1, 1), sampler.sample_episodes(1), sampler.get([0])
    calls = [
        lambda: sampler.sample(10**7),
        lambda: sampler.sample(10**400),
        lambda: sampler.prefetch(10**7),
        lambda: sampler.sample_sequences(256, 10**5),
        lambda: sampler.sample_sequences(1, 1, burn_in=10**30),
        lambda: sampler.get_sequences([0], 10**7),
        lambda: sampler.sample_episodes(20_000),
        lambda: NStepBuffer.from_store(store, "a").get_batch(10**7, 2),
    ]

    def refuse_all():
        for call in calls:
            with pytest.raises(MemoryError, match=r"takes .* the limit is 50\.0 MB"):
                call()

    assert peak_of_arrays(refuse_all) < 5


def nested(depth):
    space, value = NUMBER, 1
    for level in range(depth):
        space, value = (spaces.Dict(x=space), {"x": value}) if level % 2 else (spaces.Tuple([space]), (value,))
    return space, value


def test_spaces_may_be_nested_64_deep_and_no_deeper(tmp_path):
    space, value = nested(64)
    one_life([value, value], seen=space).save(tmp_path)
    assert mr.AgentSampler(mr.Store.load(tmp_path)).all().vector().tolist() == [[1]]

    with pytest.raises(ValueError, match=r"observation space of 'a' nests .* more than 64 deep"):
        numbers_store(seen=nested(5000)[0])
    body = read_body(tmp_path)
    body["schema"]["spaces"][0] = {"type": "Tuple", "spaces": [body["schema"]["spaces"][0]]}
    for text in (manifest.with_checksum(body), b"[" * 100_000):
        (tmp_path / "manifest.json").write_bytes(text)
        with pytest.raises(mr.CheckpointError, match=r"64 deep|is damaged"):
            mr.Store.load(tmp_path)


def test_a_manifest_that_is_too_large_is_neither_read_nor_written(tmp_path, monkeypatch):
    one_life([1, 2]).save(tmp_path / "saved")
    os.truncate(tmp_path / "saved/manifest.json", 10**10)
    with pytest.raises(mr.CheckpointError, match=r"10\.0 GB, but the limit for a manifest is 250\.0 MB"):
        mr.Store.load(tmp_path / "saved")

    monkeypatch.setattr(manifest, "MOST_NBYTES", 10_000)
    store = numbers_store(seen=spaces.Box(0, np.arange(1, 2000, dtype=np.float32)))
    with pytest.raises(ValueError, match="limit for a manifest"):
        store.save(tmp_path / "other")
    assert os.listdir(tmp_path) == ["saved"]


def test_an_empty_store_of_very_large_images_loads(tmp_path):
    numbers_store(seen=spaces.Box(0, 255, (2160, 3840, 3), np.uint8), capacity=2).save(tmp_path)

    assert len(mr.Store.load(tmp_path)) == 0


def test_a_samplers_memory_does_not_grow_with_the_other_agents():
    def peak(agents):
        store = one_life([1, 2], agents=range(agents), capacity=4)
        return peak_of_arrays(lambda: mr.AgentSampler(store, agents // 2, priority=mr.Priority()).sample(1))

    peak(2)

    assert peak(30_000) < peak(2) + 0.03  # Under a byte an agent. Equal runs differ by up to 15 kB.


def test_one_lane_of_short_episodes_does_not_size_the_other_lanes_index():
    store = numbers_store(capacity=1000 * 8000, lanes=1000)
    for _ in range(4000):
        live(store, [1, 2], ends="terminated")
    len(mr.AgentSampler(one_life([1, 2])))

    assert resident_growth(lambda: (sampler := mr.AgentSampler(store), len(sampler))) < 20


@pytest.mark.filterwarnings("ignore:When full")
def test_priorities_and_their_state_do_not_grow_with_the_capacity():
    def resume(capacity):
        store = stores[capacity]
        sampler, resumed = (mr.IndependentSampler(store, priority=mr.Priority()) for _ in range(2))
        sampler.sample(4)
        resumed.load_state_dict(sampler.state_dict())
        return sampler, resumed, resumed.sample(4)

    stores = {capacity: one_life(range(9), agents=range(10), capacity=capacity) for capacity in (10, 10**8)}
    resume(10)

    assert resident_growth(lambda: resume(10**8)) < 10


def test_the_first_episode_is_found_without_reading_the_others():
    store = numbers_store(capacity=50_000)
    for _ in range(20_000):
        live(store, [1, 2], ends="terminated")
    next(store.episodes())

    assert peak_of_arrays(lambda: next(store.episodes())) < 0.2


@pytest.mark.parametrize("rows_at_first", [1, 3, 10])
@pytest.mark.parametrize("capacity", [30, 1000])
@pytest.mark.parametrize("turn_based", [False, True])
def test_episodes_are_the_same_however_many_rows_are_read_at_once(monkeypatch, turn_based, capacity, rows_at_first):
    play = RandomPlay(1, [("discrete", "discrete")] * 3, capacity=capacity, lanes=2, turn_based=turn_based, ending=0.5)
    for _ in range(10):
        at_once = [repr(episode) for episode in play.run(20).store.episodes()]
        with monkeypatch.context() as patch:
            patch.setattr(episodes, "_ROWS_AT_FIRST", rows_at_first)
            compare_episodes(play.store, play.log)
            assert [repr(episode) for episode in play.store.episodes()] == at_once


def test_an_episode_shows_itself_in_a_line():
    (episode,) = one_life(range(51), [2] * 50, "terminated", agents=range(9)).episodes()

    assert repr(episode) == "Episode(lane 0, 50 steps, 9 lives of 0, 1, 2, 3, 4, 5 and 3 more)"
    assert repr(episode[3]) == "Life(3, 50 steps from step 0, return 100, terminated)"
