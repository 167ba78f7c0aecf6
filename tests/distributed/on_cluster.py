"""Tests on a real two-node Ray cluster. test_distributed.py runs them."""

import ast
import gc
import itertools
import os
import pickle
import signal
import threading
import time

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from scipy import stats

import marl_replay as mr
from envs import Counting
from examples.local_ray import local_cluster
from marl_replay import distributed
from marl_replay.distributed.cluster import answers
from marl_replay.distributed.writer import Chunk
from marl_replay.files import manifest
from tests.compare import STEP_FIELDS, assert_same
from tests.docstrings import ON_RAY, examples_in, given_names, run_example
from tests.pages import blocks, program
from tests.play import RandomPlay, live, numbers_store
from tests.reference import tree
from tests.released.test_format_1 import FORMAT_1
from tests.store.test_damage import read_body, with_one_odd_value


@pytest.fixture(scope="module", autouse=True)
def ray():
    with local_cluster(nodes=2, cpus=1):
        import ray

        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"] * 2
        yield ray


def sharded(like, capacity=1000, **options):
    extras = {"state_space": like.state_space, "extras": like.extra_spaces, "turn_based": like.turn_based}
    return distributed.ShardedStore(like.observation_spaces, like.action_spaces, capacity, **extras, **options)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def kill_shard(service, number):
    pid = service.stats()["shards"][number]["pid"]
    os.kill(pid, signal.SIGKILL)
    return lambda: service.stats()["shards"].get(number, {"pid": pid})["pid"] != pid


class Collector:
    """Records a counting environment whose episodes are numbered from `first`, and logs its steps."""

    def __init__(self, writer, first):
        counting = Counting(agents=2, length=7, deaths={"agent_1": 3})
        counting._episode = first
        self.env, self.log = mr.record(counting, store=writer), set()
        self.seen = self.env.reset()[0]

    def run(self, steps, flush=True):
        for _ in range(steps):
            actions = {agent: int(self.seen[agent].sum()) % 4 for agent in self.env.agents}
            after, rewards, *_ = self.env.step(actions)
            self.log |= {(*self.seen[a], actions[a], rewards[a], *after[a]) for a in actions}
            self.seen = after if self.env.agents else self.env.reset()[0]
        if flush:
            self.env.store.flush()
        return self.log

    def pid(self):
        return os.getpid()


def steps_of(batch):
    columns = (batch.obs, batch.action[:, None], batch.reward[:, None], batch.next_obs)
    return set(map(tuple, np.hstack(columns).tolist()))


def start_collector(ray, service, number, first):
    actor = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(Collector)
    return actor.remote(service.writer(number, chunk=5), first)


def test_sampled_steps_are_the_collectors_own_through_the_deaths_of_a_collector_and_a_shard(ray, tmp_path):
    options = {"collectors": 2, "shards": 2, "path": tmp_path / "live", "checkpoint_every": 1e9}
    with distributed.ShardedStore.for_env(Counting(agents=2), 10_000, **options) as service:
        collectors = [start_collector(ray, service, i, 1000 * i) for i in range(2)]
        logs = ray.get([collectors[0].run.remote(10), collectors[1].run.remote(31)])
        sampler = distributed.AgentSampler(service, service.agents)
        assert steps_of(sampler.all()) == logs[0] | logs[1]

        # Collector 0 dies three steps into its second episode.
        os.kill(ray.get(collectors[0].pid.remote()), signal.SIGKILL)
        collectors[0] = start_collector(ray, service, 0, 5000)
        logs[0] |= ray.get(collectors[0].run.remote(7))
        batch = sampler.all()
        assert steps_of(batch) == logs[0] | logs[1]
        assert batch.truncated[(batch.obs[:, 1:] == [2, 2]).all(1)].tolist() == [True, True]
        assert service.stats()["takeovers"] == 1

        # Shard 1 dies 9 steps after its checkpoint, while its collector goes on.
        service.save()
        ray.get(collectors[1].run.remote(9))
        restarted = kill_shard(service, 1)
        running = collectors[1].run.remote(30)
        assert steps_of(sampler.sample(200)) & logs[0]
        logs[1] = ray.get(running)
        wait_for(restarted)
        kept = {step for step in logs[1] if not 31 <= 7 * (step[1] - 1001) + step[2] < 42}
        assert steps_of(sampler.all()) == logs[0] | kept
        facts = service.stats()
        assert (facts["lost_steps"], facts["restarts"], facts["total_steps"]) == (11, 1, 17 + 70 - 11)

        service.save(tmp_path / "saved")
    with distributed.ShardedStore.load(tmp_path / "saved") as loaded:
        assert steps_of(distributed.AgentSampler(loaded, loaded.agents).all()) == logs[0] | kept
        assert loaded.stats()["lost_steps"] == 11


def test_a_shard_on_disk_loses_nothing_and_goes_on_with_the_open_episode(tmp_path):
    with sharded(numbers_store(), collectors=1, path=tmp_path / "live", on_disk=True) as service:
        writer = live(service.writer(0), [1, 2, 3])
        writer.flush()
        sampler = distributed.AgentSampler(service, priority=mr.Priority(alpha=1, beta=1))
        old = sampler.all().index

        restarted = kill_shard(service, 0)
        writer.add({"a": 0}, {"a": 4}, {"a": 0}, {}, {})
        writer.flush()
        wait_for(restarted)

        assert sampler.all().next_obs.tolist() == [2, 3, 4]
        assert service.stats()["lost_steps"] == 0
        sampler.update_priorities(old, [50, 70])
        assert (sampler.sample(50).weight == 1).all()


@pytest.fixture(scope="module")
def unequal():
    """Steps 0 to 1 in one shard, and 10 to 17 in the other."""
    with sharded(numbers_store(["a", "b"]), collectors=2, shards=2) as service:
        live(service.writer(0), [0, 1, 2], ends="truncated").flush()
        writer = service.writer(1)
        live(live(writer, [10, 11, 12, 13, 14], ends="terminated"), [14, 15, 16, 17, 18], ends="terminated").flush()
        yield service


def test_unequal_shards_are_drawn_as_one_store_would_be(unequal):
    batch = distributed.IndependentSampler(unequal, seed=0).sample(5000)
    episodes = distributed.JointSampler(unequal, seed=0).sample_episodes(900)

    for drawn, kinds in ((batch.obs[0], 10), (batch.obs[1], 10), (batch.obs[0, :500], 10), (episodes.obs[0, :, 0], 3)):
        counts = np.unique(drawn, return_counts=True)[1]
        assert len(counts) == kinds and stats.chisquare(counts).pvalue > 1e-3
    assert (episodes.valid.sum(1) == np.where(episodes.obs[0, :, 0] == 0, 2, 4)).all()


def test_priorities_and_weights_span_the_shards_and_resume(unequal):
    sampler = distributed.AgentSampler(
        unequal, "b", priority=mr.Priority(alpha=1, beta=0.5, epsilon=0), seed=0, device="cpu"
    )
    every = sampler.all()
    sampler.update_priorities(every.index, 20 - every.obs)
    with pytest.raises(ValueError, match="NaN"):
        sampler.update_priorities(every.index, every.obs / every.obs)
    twin = pickle.loads(pickle.dumps(sampler))

    with sampler.prefetch(6000, depth=1, per_call=1) as batches:
        batch = next(batches)

    seen, counts = np.unique(batch.obs, return_counts=True)
    priorities = 20 - seen.astype(float)
    assert stats.chisquare(counts, 6000 * priorities / priorities.sum()).pvalue > 1e-3
    assert np.allclose(batch.weight, ((20 - batch.obs) / 3) ** -0.5)
    assert twin.sample(6000).index.tolist() == batch.index.tolist()


@pytest.fixture
def round_trips(monkeypatch):
    """For each time that the learner waits for its shards, for how many."""
    waits = []

    def counted(calls, timeout):
        waits.extend([len(calls)] * bool(calls))
        return answers(calls, timeout)

    monkeypatch.setattr("marl_replay.distributed.asking.answers", counted)
    return waits


def test_a_draw_and_its_update_take_one_round_trip(unequal, round_trips):
    sampler = distributed.IndependentSampler(unequal, priority=mr.Priority(alpha=1, epsilon=0), seed=0)
    batch = sampler.sample(256)
    round_trips.clear()

    for _ in range(20):
        sampler.update_priorities(batch.index, np.where(batch.obs == 0, 0.99, 1))
        batch = sampler.sample(256)

    assert round_trips == [2] * 20
    assert np.allclose(batch.weight, np.where(batch.obs == 0, 1, 0.99**0.4))


def test_a_draw_follows_the_totals_of_its_own_moment_however_far_they_have_moved():
    with sharded(numbers_store(), collectors=2, shards=2) as service:
        live(service.writer(0), [0, 1]).flush()
        sampler = distributed.AgentSampler(service, seed=0)
        assert set(sampler.sample(50).obs) == {0}
        live(service.writer(1), range(10, 20)).flush()

        counts = np.unique(sampler.sample(2000).obs, return_counts=True)[1]

        assert len(counts) == 10 and stats.chisquare(counts).pvalue > 1e-3


def test_episodes_are_padded_to_the_longest_that_is_in_the_batch(unequal):
    sampler = distributed.JointSampler(unequal, seed=0)

    batches = [sampler.sample_episodes(1) for _ in range(100)]

    assert all(batch.valid.all() for batch in batches) and {batch.obs.shape[-1] for batch in batches} == {2, 4}


def test_prefetch_gets_many_batches_a_call_and_each_has_weights_of_its_own(unequal, round_trips):
    sampler = distributed.JointSampler(unequal, priority=mr.Priority(alpha=1, beta=1, epsilon=0), seed=0)
    every = sampler.all()
    sampler.update_priorities(every.index, 20 - every.obs[0])
    sampler.sample(1), round_trips.clear()

    with sampler.prefetch(4, per_call=100) as prefetched:
        batches = list(itertools.islice(prefetched, 1000))

    assert 10 <= len(round_trips) <= 12
    for batch in batches:
        assert batch.obs.shape == (2, 4) and (batch.next_obs == batch.obs + 1).all()
        assert np.allclose(batch.weight, (20 - batch.obs[0]).min() / (20 - batch.obs[0]))
    seen, counts = np.unique([batch.obs[0] for batch in batches], return_counts=True)
    priorities = 20 - seen.astype(float)
    assert stats.chisquare(counts, 4000 * priorities / priorities.sum()).pvalue > 1e-3


def test_prefetch_gives_what_a_subclass_draws(unequal):
    class Doubled(distributed.JointSampler):
        def sample(self, batch_size):
            return super().sample(2 * batch_size)

    with Doubled(unequal).prefetch(4) as batches:
        assert next(batches).size == 8


def test_a_prefetched_batch_is_no_staler_than_stated(unequal):
    sampler = distributed.JointSampler(unequal, priority=mr.Priority(alpha=1, epsilon=0), seed=0)
    every = sampler.all()
    with sampler.prefetch(50, depth=2, per_call=5) as batches:
        for _ in range(7):
            next(batches)
        sampler.update_priorities(every.index, every.obs[0] == 12)

        later = list(itertools.islice(batches, 2 + 2 * 5, 30))

    assert all((batch.obs == 12).all() for batch in later)


@pytest.mark.parametrize("priority", [None, mr.Priority()])
def test_a_stride_spans_the_shards(unequal, priority):
    sampler = distributed.AgentSampler(unequal, "a", stride=2, priority=priority, seed=0)

    seen, counts = np.unique(sampler.sample(1000).obs, return_counts=True)

    assert seen.tolist() == sorted(sampler.all().obs) == [0, 10, 12, 14, 16] and len(sampler) == 5
    assert stats.chisquare(counts).pvalue > 1e-3


def test_episodes_are_drawn_by_priority_over_all_shards_and_padded_to_a_length(unequal):
    sampler = distributed.JointSampler(unequal, priority=mr.Priority(alpha=1, beta=1, epsilon=0), seed=0)
    every = sampler.all()
    sampler.update_priorities(every.index, 20 - every.obs[0])

    batch = sampler.sample_episodes(1800, length=6, prioritized=True)

    firsts, counts = np.unique(batch.obs[0, :, 0], return_counts=True)
    assert firsts.tolist() == [0, 10, 14] and stats.chisquare(counts, [1000, 500, 300]).pvalue > 1e-3
    assert np.allclose(batch.weight, 6 / (20 - batch.obs[0, :, 0])) and batch.valid.shape == (1800, 6)
    assert mr.lambda_return(batch, np.zeros((1800, 6)), lam=1, reward="sum").shape == (1800, 6)
    with pytest.raises(ValueError, match="length"):
        sampler.sample_episodes(100, length=3)


def test_a_new_step_enters_with_the_highest_priority_of_any_shard():
    with sharded(numbers_store(), collectors=2, shards=2) as service:
        live(service.writer(0), [0, 1]).flush()
        sampler = distributed.AgentSampler(service, priority=mr.Priority(alpha=1, beta=1))
        sampler.update_priorities(sampler.all().index, [9])
        len(sampler)
        live(service.writer(1), [5, 6]).flush()

        batch = sampler.sample(100)

        assert set(batch.obs) == {0, 5} and np.allclose(batch.weight, 1)


@pytest.mark.parametrize("turn_based", [False, True])
def test_every_field_is_what_a_local_sampler_gives(turn_based):
    kinds = [("image", "discrete"), ("nested", "shifted"), ("image", "box")]
    play = RandomPlay(3, kinds, masks="infos", state=True, extras=True, capacity=60, lanes=2, turn_based=turn_based)
    with sharded(play.store, 120, collectors=2, shards=2, lanes=2, compress=True) as service:
        play.others.append(writer := service.writer(1, chunk=7))
        play.run(150)
        while len(play.store) < 30:  # The play clears the store now and then.
            play.run(10)
        writer.flush()
        options = {"history": 2, "n_step": 2, "delay": 1, "prev_action": True}

        for kind in ["IndependentSampler"] + ["JointSampler"] * (not turn_based):
            remote = getattr(distributed, kind)(service, **options)
            for batch in (remote.sample(8), remote.sample_sequences(4, 3), remote.sample_episodes(3)):
                for agent in play.agents:
                    local = (
                        mr.JointSampler(play.store, **options)
                        if kind == "JointSampler"
                        else mr.AgentSampler(play.store, agent, **options)
                    )
                    every = local.all()[agent]
                    rows = np.nonzero((batch[agent].index // 2 // 1024)[:, None] == every.index)[1]
                    for name in STEP_FIELDS:
                        got, wanted = getattr(batch[agent], name), getattr(every, name)
                        if wanted is not None:
                            wanted = tree(lambda x: x[rows], wanted)  # noqa: B023
                            got = got if batch.valid is None else tree(lambda x: x[:, 0], got)
                        assert_same(name, got, wanted)


def test_a_transform_runs_in_the_learner_and_lanes_are_numbered_over_all_collectors():
    def mark(batch):
        return batch.replace(reward=batch.reward + os.getpid())

    with sharded(numbers_store(), collectors=3, shards=2, lanes=2) as service:
        for collector in range(3):
            writer = service.writer(collector)
            live(live(writer, [2 * collector, 9]), [2 * collector + 1, 9], lane=1).flush()

        batch = distributed.IndependentSampler(service, transform=mark, seed=0).sample(100)

        assert batch.lane.tolist() == batch.obs.tolist() and set(batch.lane[0]) == set(range(6))
        assert (batch.reward == os.getpid()).all()


def test_what_needs_all_steps_in_one_process_is_refused_by_name():
    with sharded(numbers_store(), collectors=1) as service:
        sampler, on_writer = distributed.AgentSampler(service), mr.AgentSampler(live(service.writer(0), [0, 1]))

        for name in ("indices", "get", "get_sequences", "can_get", "priorities", "write_back", "rollout"):
            with pytest.raises(NotImplementedError, match=name):
                getattr(sampler, name)()
        for name in ("moments", "stats"):
            with pytest.raises(NotImplementedError, match=name):
                getattr(sampler, name)()
        with pytest.raises(TypeError, match="not on Ray"):
            mr.Mix([sampler], [1])
        with pytest.raises(ValueError, match="selector"):
            distributed.AgentSampler(service, selector=mr.Shuffled())
        with pytest.raises(ValueError, match="write_back"):
            on_writer.write_back(on_writer.all(), reward=[1])


def test_a_writer_sends_whole_episodes_and_the_shards_sum_their_returns_to_go():
    play = RandomPlay(0, [("vector", "discrete")] * 2, masks="infos", extras=True, capacity=400).run(150)
    local = mr.Store(play.store.observation_spaces, play.store.action_spaces, 400, extras=play.store.extra_spaces)
    with sharded(play.store, collectors=1) as service:
        writer = service.writer(0, keep=8)

        assert writer.extend(play.store) == local.extend(play.store) > 8
        writer.flush()

        got = distributed.JointSampler(service, return_to_go=True).all()
        wanted = mr.JointSampler(local, return_to_go=True).all()
        for name in STEP_FIELDS:
            assert_same(name, getattr(got, name), getattr(wanted, name))


def test_a_chunk_sent_twice_is_stored_once_and_a_gap_joins_nothing(ray):
    with sharded(numbers_store(), collectors=1) as service:
        writer, shard, chunks = service.writer(0), service._shards[0], []
        rings = writer.rings
        rings.chunk, rings.send = 10**6, lambda: None
        for calls in ([1, 2], [3], [4], [10, 11]):
            live(writer, calls) if len(calls) > 1 else writer.add({"a": 0}, {"a": calls[0]}, {"a": 0}, {}, {})
            writes = np.frombuffer(b"".join(rings.waiting), np.uint8)
            chunks.append(Chunk(0, rings.epoch, len(chunks), writer.total_steps, {}, writes))
            rings.waiting.clear()

        assert not ray.get(shard.write.remote(chunks[2], oldest=False))
        assert all(ray.get([shard.write.remote(chunks[number], oldest=True) for number in (0, 0, 2, 3)]))

        batch, facts = distributed.AgentSampler(service).all(), service.stats()
        assert (batch.obs.tolist(), batch.next_obs.tolist(), batch.truncated.tolist()) == (
            [1, 10],
            [2, 11],
            [True, False],
        )
        assert (facts["repeated_chunks"], facts["lost_steps"]) == (1, 2)

        live(service.writer(0), [20, 21]).flush()
        with pytest.raises(RuntimeError, match="taken over"):
            ray.get(shard.write.remote(chunks[1], oldest=True))


def test_a_stalled_shard_holds_its_collector_back(ray):
    with sharded(numbers_store(), collectors=1) as service:
        writer, pid = service.writer(0, chunk=2, in_flight=3), service.stats()["shards"][0]["pid"]
        writer.begin({"a": 0})
        writer.flush()
        thread = threading.Thread(target=live, args=(writer, list(range(100))))
        os.kill(pid, signal.SIGSTOP)
        try:
            thread.start()
            thread.join(2)
            assert thread.is_alive() and writer.total_steps <= 2 * (3 + 1)
        finally:
            os.kill(pid, signal.SIGCONT)
        thread.join()
        writer.close()
        assert len(service) == 99


def test_the_code_of_the_docs_page_runs():
    exec(program("docs/distributed.md"), {"__name__": "__main__"})


def test_the_examples_of_the_docstrings_give_what_they_show(tmp_path, monkeypatch):
    """They share one service, since a shard takes seconds to start."""
    monkeypatch.chdir(tmp_path)
    exec(blocks("docs/api/distributed.md", "py")[0], names := given_names())

    with names["service"] as service:
        reports = [run_example(own, distributed=distributed, service=service) for own in examples_in(ON_RAY)]

    assert reports and not any(reports), "".join(reports)


def test_a_sharded_store_and_its_samplers_state_of_format_1_open_whole():
    with distributed.ShardedStore.load(FORMAT_1 / "sharded") as service:
        sampler = distributed.JointSampler(service, priority=mr.Priority(alpha=1, epsilon=0))
        sampler.load_state_dict(ast.literal_eval((FORMAT_1 / "sharded_sampler_state.txt").read_text()))

        every, batch = sampler.all(), sampler.sample(500)

        assert every.obs.tolist() == [[1, 2, 11, 12]] * 2 and every.terminated[0].tolist() == [False, True] * 2
        assert np.allclose(batch.weight, 1 / batch.obs[0])  # Each step's priority was set to its observation.


@pytest.mark.parametrize("bounds", ["equal", "each its own"])
def test_a_shard_with_images_restarts(tmp_path, bounds):
    shape = (84, 84, 4)
    high = 255 if bounds == "equal" else np.random.default_rng(0).uniform(200, 255, shape).astype(np.float32)
    like = numbers_store(seen=spaces.Box(0, high, shape, np.uint8 if bounds == "equal" else np.float32))
    with sharded(like, 50, collectors=1, path=tmp_path / "live") as service:
        writer = live(service.writer(0), [np.full(shape, 1), np.full(shape, 2)], ends="terminated")
        writer.flush()
        service.save()
        gc.collect()

        wait_for(kill_shard(service, 0))
        live(writer, [np.full(shape, 3), np.full(shape, 4)]).flush()

        assert distributed.AgentSampler(service).all().next_obs.max((1, 2, 3)).tolist() == [2, 4]


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("emptied", ["ledger.json", "store/*cursors.npy"])
def test_a_shard_restarts_from_what_the_death_of_its_node_has_left(tmp_path, emptied, on_disk):
    with sharded(numbers_store(), collectors=1, path=tmp_path, on_disk=on_disk) as service:
        writer = live(service.writer(0), [1, 2])
        writer.flush()
        service.save()
        pid = service.stats()["shards"][0]["pid"]
        os.kill(pid, signal.SIGSTOP)
        next(tmp_path.glob(f"shard-0/{emptied}")).write_bytes(b"")
        os.kill(pid, signal.SIGKILL)

        writer.add({"a": 0}, {"a": 3}, {"a": 0}, {}, {})  # Its episode is broken off.
        live(writer, [10, 11]).flush()

        kept = [2] if emptied == "ledger.json" else []
        assert distributed.AgentSampler(service).all().next_obs.tolist() == [*kept, 11]
        assert service.stats()["lost_steps"] == 2 - len(kept)
        assert len(list(tmp_path.glob("shard-0/damaged-*"))) == 1 - len(kept)


def test_a_shard_that_cannot_open_its_store_yet_is_down_until_it_can(tmp_path):
    with sharded(numbers_store(), collectors=1, path=tmp_path, on_disk=True) as service:
        live(writer := service.writer(0), [1, 2]).flush()
        pid = service.stats()["shards"][0]["pid"]
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: not psutil.pid_exists(pid))

        with mr.Store.open(tmp_path / "shard-0/store"):
            writer.add({"a": 0}, {"a": 3}, {"a": 0}, {}, {})
            writer.rings.send()
            wait_for(lambda: "cannot open its store" in repr(error_of(service._shards[0].stats.remote())))
            assert service.stats()["down"] == [0]
            _, write = writer.rings.sent[0]  # Ray may retry it later than that call, so wait for its refusal too.
            assert "cannot open its store" in repr(error_of(write))
        with pytest.warns(UserWarning, match="already has a writer"):
            writer.flush()

        assert distributed.AgentSampler(service).all().next_obs.tolist() == [2, 3]


def error_of(call):
    import ray

    try:
        ray.get(call)
    except ray.exceptions.RayError as error:
        return getattr(error, "cause", error)


def test_a_shard_that_was_killed_for_memory_is_down_like_any_other(ray, unequal, monkeypatch):
    get, failures = ray.get, []

    def get_or_fail(*arguments):
        if failures and failures.pop():
            raise ray.exceptions.OutOfMemoryError("The node was running low on memory.")
        return get(*arguments)

    monkeypatch.setattr(ray, "get", get_or_fail)
    monkeypatch.setattr("marl_replay.distributed.writer._MOST_SECONDS", 1e9)  # One chunk, however long the claim takes.
    (sampler := distributed.JointSampler(unequal)).sample(1)
    failures.append(True)
    assert set(sampler.sample(100).obs[0]) <= set(range(10, 18))

    with sharded(numbers_store(), collectors=1) as service:
        failures += [True, False, True]  # The claim, and then the chunk.
        with pytest.warns(UserWarning, match="Waiting for a shard: OutOfMemoryError"):
            live(service.writer(0), [1, 2]).flush()
        assert not failures and (len(service), service.stats()["repeated_chunks"]) == (1, 1)


def test_damage_to_a_saved_service_or_a_samplers_state_is_refused(tmp_path, unequal):
    random = np.random.default_rng(0)
    unequal.save(tmp_path)
    body = read_body(tmp_path)
    for plan in (None, {**body["plan"], "shards": 10**9}, {**body["plan"], "collectors": 3}, {"shards": 2}):
        (tmp_path / "manifest.json").write_bytes(manifest.with_checksum({**body, "plan": plan}))
        with pytest.raises(mr.CheckpointError, match="does not describe"):
            distributed.ShardedStore.load(tmp_path)
    (tmp_path / "manifest.json").write_bytes(manifest.with_checksum(body))
    (tmp_path / "shard-1/store/1-group0.npy").unlink()
    with pytest.raises(mr.CheckpointError, match="is missing"):
        distributed.ShardedStore.load(tmp_path)

    sampler = distributed.JointSampler(unequal, priority=mr.Priority())
    sampler.sample(1)
    state = sampler.state_dict()
    for _ in range(60):
        try:
            sampler.load_state_dict(with_one_odd_value(state, random))
        except ValueError as error:
            assert "unchanged" in str(error)
        batch = sampler.sample(20)
        assert (batch.next_obs == batch.obs + 1).all()
    with pytest.raises(MemoryError, match="the limit is"):
        sampler.sample_sequences(10**6, 10**6)
