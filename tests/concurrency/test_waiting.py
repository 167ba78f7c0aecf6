"""A writer gets on at any point of a draw, a callback or a save, and these still give what they should."""

import concurrent.futures
import contextlib
import itertools
import pickle
import sys
import threading

import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import marl_replay as mr
from marl_replay.files import scratch
from marl_replay.kernels import CHECKED
from marl_replay.rings import RingView, reader
from marl_replay.sampling.gather import GatherPlan
from marl_replay.schema import leaves_of
from tests.concurrency import story
from tests.play import live, numbers_store, one_life
from tests.store.test_signals_and_forks import interrupt_everywhere


@pytest.fixture
def elsewhere():
    """Runs a call in another thread. It must end while this one waits."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        yield lambda *call: thread.submit(*call).result(100)


def before_each(monkeypatch, owner, name, interruption):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: (interruption(), original(*given))[1])


@pytest.mark.parametrize("steps", [1, 3, 60], ids=["a step", "a few", "all rows"])
@pytest.mark.parametrize("options", [{}, {"compress": True}, {"shared": True}], ids=str)
def test_every_draw_is_whole_if_a_writer_comes_between_choosing_and_gathering(monkeypatch, elsewhere, steps, options):
    store = story.new_store(40, 1, width=100, **options)
    writer = story.tell(store, 0)
    list(itertools.islice(writer, 40))
    ways = story.draws(store)
    before_each(monkeypatch, GatherPlan, "fill", lambda: elsewhere(list, itertools.islice(writer, steps)))

    assert story.draw_every_way(ways) > 0.75 * len(ways)


def test_a_writer_may_overwrite_the_whole_store_in_every_call_of_reward_fn(elsewhere):
    store, calls = story.new_store(40, 1), []
    story.play(store, 0, 10)

    def slow(*arguments):
        calls.append(elsewhere(story.play, store, 0, 20))
        elsewhere(sampler.latest)
        return story.distance(*arguments)

    sampler = mr.JointSampler(store, hindsight=mr.Hindsight(slow, ratio=1), gamma=story.GAMMA)

    story.check(sampler.sample(64), 1)
    assert len(calls) == 2


def test_a_writer_does_not_wait_for_the_writer_of_another_lane(elsewhere):
    store = one_life([1], lanes=2)

    class Slow:
        def __array__(self, *_, **__):
            elsewhere(lambda: live(store, [10, 11], lane=1))
            return np.array(2)

    store.add({"a": 1}, {"a": Slow()}, {"a": 5}, {}, {})

    batch = mr.AgentSampler(store).all()
    assert (batch.obs[:2].tolist(), batch.next_obs[:2].tolist(), batch.reward[0]) == ([1, 10], [2, 11], 5)


def test_extend_keeps_its_lanes_and_no_others(monkeypatch, elsewhere):
    store, late = one_life([1, 2], lanes=2), threading.Thread(target=lambda: live(store, [20, 21], lane=1))

    def meanwhile():
        elsewhere(store.add, {"a": 0}, {"a": 3}, {"a": 0}, {}, {})
        late.start()
        late.join(0.1)
        assert late.is_alive()

    before_each(monkeypatch, mr.store.bulk.writing, "write_piece", meanwhile)
    assert store.extend(one_life([10, 11, 12], ends="terminated")) == 2
    late.join()

    assert mr.AgentSampler(store).all().obs.tolist() == [1, 2, 10, 11, 20]


def test_a_life_that_is_truncated_during_a_draw_is_still_open_in_that_batch(monkeypatch):
    store = one_life([1, 2], agents="ab")
    before_each(monkeypatch, GatherPlan, "fill", store.end)
    sampler = mr.JointSampler(store)

    assert [sampler.all().truncated.ravel().tolist() for _ in range(2)] == [[False] * 2, [True] * 2]


def test_the_steps_that_a_fast_writer_leaves_are_drawn_evenly_and_all_again_once_it_has_stopped(monkeypatch):
    store, numbers = one_life([0], capacity=64, seen=spaces.Discrete(10**6)), itertools.count(1)
    sampler = mr.AgentSampler(store, seed=0)
    monkeypatch.setattr(reader, "_COPIED_PER_SECOND_NBYTES", 1e-9)

    def add():
        store.add({"a": 0}, {"a": next(numbers)}, {"a": 0}, {}, {})

    for _ in range(100):
        add()
    before_each(monkeypatch, GatherPlan, "fill", add)
    ages = np.concatenate([-sampler.sample(500).obs + store.total_steps for _ in range(20)])
    monkeypatch.undo()

    counts = np.bincount(ages.astype(int))[2:]
    assert 64 * 7 / 8 <= len(counts) < 63 and stats.chisquare(counts).pvalue > 1e-3
    assert len(sampler) == 63 and len(set(sampler.sample(1).obs) | set(sampler.sample(5000).obs)) == 63


@pytest.mark.parametrize("later", ["add", "end", "clear", "overwrite", "write_back"])
@pytest.mark.parametrize("in_file", [False, True])
def test_a_save_holds_one_moment_whatever_is_written_next(tmp_path, monkeypatch, elsewhere, later, in_file):
    store = story.new_store(20, 1)
    writer, sampler, states = story.tell(store, 0), mr.JointSampler(store, history=2), []
    list(itertools.islice(writer, 32))

    def write_back():
        batch = sampler.all()
        sampler.write_back(batch, extras={"note": -batch.extras["note"]})

    writes = {"add": writer.__next__, "end": store.end, "clear": store.clear, "write_back": write_back}
    writes["overwrite"] = lambda: story.play(store, 0, 10)

    def state_of(own):
        return len(own), own.total_steps, [x.tobytes() for x in leaves_of(mr.JointSampler(own).all().to_dict())]

    def write_once_in_each_try(own, table):
        if len(states) == own.is_detached:
            states.append(state_of(store) if len(store) else None)
            elsewhere(writes[later])
        return RingView.filled(own, table)

    monkeypatch.setattr(scratch, "_MOST_IN_MEMORY_NBYTES", 0 if in_file else 1e9)
    monkeypatch.setattr(reader.Reader, "filled", write_once_in_each_try)
    store.save(tmp_path)
    monkeypatch.undo()

    saved = mr.Store.load(tmp_path)  # The first write has spoiled a try without a copy.
    assert (state_of(saved) if len(saved) else None) == states[1]
    assert not [file for file in tmp_path.iterdir() if not file.name.startswith(("1-", "manifest"))]


def test_a_copy_undoes_the_writes_that_come_after_its_moment():
    store = one_life([1, 2, 3], ends="terminated", agents="ab")
    live(store, [10, 11, 12])
    wanted = pickle.loads(pickle.dumps(store))
    own = reader.Reader(store.rings)
    own.refresh()
    room = own._new_room(None)
    store.end(), store.clear()
    own._notes.lanes["sequence"] = store.rings.lanes["sequence"][0]  # As if these had come just after the noting.

    assert not reader.copy_moment.run(store.rings.arrays, own._notes, room.target, room.arrays)

    assert room.tables["group0"].tobytes() == wanted.rings.tables["group0"].tobytes()


def test_write_back_waits_for_no_draw_however_often_it_spoils_it(monkeypatch, elsewhere):
    store, rewards = one_life([1, 2, 3]), itertools.count()
    batch = (sampler := mr.AgentSampler(store)).all()
    before_each(monkeypatch, GatherPlan, "fill", lambda: elsewhere(write_back))

    def write_back():
        sampler.write_back(batch, reward=[next(rewards)] * 2)

    assert sampler.all().reward.tolist() == (store.reward[0, :2] - 1).tolist()


@pytest.mark.parametrize("readonly", [False, True])
def test_a_draw_ends_also_on_a_store_that_is_too_large_to_copy(tmp_path, monkeypatch, readonly):
    store, writers = story.new_store(40, 1, path=tmp_path), []
    story.play(store, 0, 10)
    sampler = mr.JointSampler(mr.Store.open(tmp_path, readonly=True) if readonly else store, gamma=story.GAMMA)

    def overwrite_all():
        writers.append(threading.Thread(target=story.play, args=(store, 0, 20)))
        writers[-1].start()
        writers[-1].join(0.2 if store.rings.kept_here().all() else 100)

    monkeypatch.setattr(reader, "limit_exceeded_by", lambda _: 1)
    monkeypatch.setattr(reader, "_MOST_FAILING_SECONDS", 0.05)
    before_each(monkeypatch, GatherPlan, "fill", overwrite_all)

    with pytest.raises(RuntimeError, match="too large to copy") if readonly else contextlib.nullcontext():
        story.check(sampler.all(), 1)
    writers[-1].join()


def test_extend_and_a_first_begin_do_not_wait_for_each_other_for_ever():
    store, source = numbers_store(lanes=2), one_life([10, 11], ends="terminated")
    extender = threading.Thread(target=store.extend, args=(source,), daemon=True)

    class Slow:
        def __array__(self, *_, **__):
            extender.start()
            extender.join(0.2)
            return np.array(1)

    beginner = threading.Thread(target=store.begin, args=({"a": Slow()},), daemon=True)
    beginner.start()
    beginner.join(100), extender.join(100)

    assert store.rings.alive(0) == [1] and mr.AgentSampler(store).all().lane.tolist() == [1]


def test_an_interrupted_write_back_leaves_no_lane_taken_while_its_traceback_lives():
    store, errors = one_life([1, 2], shared=True), []
    batch = (sampler := mr.AgentSampler(store)).all()

    def interrupt():
        raise KeyboardInterrupt

    def write_back():
        try:
            sampler.write_back(batch, reward=[1])
        except KeyboardInterrupt as error:
            errors.append(error)
        assert not store.rings.lanes["owner"].any()

    write_back()
    assert interrupt_everywhere(write_back, interrupt, stride=1) == len(errors) > 10


def test_a_handler_may_draw_and_write_anywhere_in_a_draw_that_needs_a_copy(monkeypatch):
    store, is_in_handler = story.new_store(13, 1), []
    writer, sampler = story.tell(store, 0), mr.JointSampler(store, history=2, gamma=story.GAMMA, priority=mr.Priority())
    list(itertools.islice(writer, 20))

    def overwrite():
        profile = sys.getprofile()
        sys.setprofile(None)
        is_in_handler or list(itertools.islice(writer, 9))
        sys.setprofile(profile)

    def handler():
        is_in_handler.append(next(writer))
        story.check(sampler.sample(20), 1, history=2)
        is_in_handler.clear()

    before_each(monkeypatch, GatherPlan, "fill", overwrite)
    story.check(sampler.sample(20), 1, history=2)
    stride = 11 if CHECKED else 1  # The checks add many places.

    assert interrupt_everywhere(lambda: story.check(sampler.sample(20), 1, history=2), handler, stride) > 100


def test_a_walk_of_episodes_gives_none_of_which_an_agent_has_been_overwritten():
    store = numbers_store("ab", capacity=600, turn_based=True)
    for _ in range(290):
        store.begin({"a": 1, "b": 1})
        store.add({"a": 0, "b": 0}, {"a": 2, "b": 2}, {"a": 0, "b": 0}, {"a": True, "b": True}, {})
    episodes = store.episodes()
    next(episodes)

    store.begin({"a": 1})
    for _ in range(600):
        store.add({"a": 0}, {"a": 2}, {"a": 0}, {}, {})

    assert [episode.agents for episode in episodes] == []
