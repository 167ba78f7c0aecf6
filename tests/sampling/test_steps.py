"""Steps, windows and batches, on numbers that can be checked in the head."""

import pickle
import threading

import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import marl_replay as mr
from envs import Counting
from tests.optional import torch
from tests.play import RandomPlay, live, numbers_store, one_life


def counted(episodes=1, **options):
    env = mr.record(Counting(**options), capacity=100, state=True)
    for _ in range(episodes):
        env.reset()
        while env.agents:
            env.step(dict.fromkeys(env.agents, 1))
    return env.store


def test_a_time_limit_bootstraps_from_its_own_final_observation():
    batch = mr.AgentSampler(live(one_life([1, 2, 3], ends="truncated"), [10, 11]), gamma=0.5).all()

    assert (batch.obs.tolist(), batch.next_obs.tolist()) == ([1, 2, 10], [2, 3, 11])
    assert (batch.truncated.tolist(), batch.discount.tolist()) == ([False, True, False], [0.5] * 3)


def test_a_time_limit_is_no_end_for_a_team():
    batch = mr.JointSampler(one_life([1, 2], ends="truncated", agents="ab"), gamma=0.5).all()

    assert (batch.team_discount.tolist(), batch.next_alive.tolist()) == ([0.5], [[True], [True]])


def test_the_newest_step_never_reads_an_old_row():
    batch = mr.AgentSampler(one_life([1, 2, 3, 4, 5, 6], capacity=4)).all()

    assert (batch.obs.tolist(), batch.next_obs.tolist()) == ([3, 4, 5], [4, 5, 6])


@pytest.mark.parametrize(("padding", "wanted"), [("zeros", [[0, 1], [0, 7]]), ("repeat", [[1, 1], [7, 7]])])
def test_history_stays_within_the_life(padding, wanted):
    store = live(one_life([1, 2], ends="truncated"), [7, 8])

    assert mr.AgentSampler(store, history=2, padding=padding).all().obs.tolist() == wanted


def test_a_window_stops_at_truncation_and_still_bootstraps():
    store = live(one_life([1, 2, 3], [1, 2], "truncated"), [10, 11], [100])

    batch = mr.AgentSampler(store, n_step=3, gamma=0.5).all()

    assert batch.reward.tolist() == [1 + 0.5 * 2, 2, 100]
    assert (batch.next_obs.tolist(), batch.discount.tolist()) == ([3, 3, 11], [0.25, 0.5, 0.5])


def test_a_batch_shares_memory_with_nothing():
    store = one_life([1, 2, 3])
    sampler = mr.AgentSampler(store, history=2)
    batch = sampler.all()

    batch.next_obs[:] = 0
    later = sampler.all()

    assert batch.obs.tolist() == later.obs.tolist() == [[0, 1], [1, 2]] and later.next_obs.tolist() == [[1, 2], [2, 3]]
    assert store.obs[0, :3].tolist() == [1, 2, 3] and not batch.next_obs.any() and batch.obs.flags.c_contiguous


def test_a_dead_agent_is_never_a_step_and_is_zeros_in_a_team():
    store = numbers_store("ab")
    masks = dict.fromkeys("ab", {"action_mask": [0, 1, 0]})  # noqa: RUF024
    store.begin({"a": 1, "b": 5}, masks)
    store.add({"a": 1, "b": 1}, {"a": 2, "b": 6}, {"a": 1, "b": 1}, {"b": True}, {}, masks)
    store.add({"a": 1, "b": 1}, {"a": 3, "b": 7}, {"a": 1, "b": 1}, {"b": True}, {}, masks)

    dead = mr.JointSampler(store).all()["b"]

    assert len(mr.AgentSampler(store, "b")) == 1
    assert (dead.alive.tolist(), dead.obs.tolist(), dead.reward.tolist()) == ([True, False], [5, 0], [1, 0])
    assert dead.action_mask[1].all() and dead.next_action_mask[1].all()


def test_the_next_mask_is_the_one_at_the_end_of_the_window():
    store = numbers_store()
    store.begin({"a": 0}, {"a": {"action_mask": [1, 1, 1]}})
    for mask in ([0, 1, 1], [0, 0, 1]):
        store.add({"a": 2}, {"a": 0}, {"a": 0}, {}, {}, {"a": {"action_mask": mask}})

    assert mr.AgentSampler(store, n_step=2).all().next_action_mask[0].tolist() == [False, False, True]


def test_a_team_window_stops_where_an_agent_leaves_or_joins():
    store = counted(length=6, deaths={"agent_1": 1}, joins={"agent_2": 3})

    batch = mr.JointSampler(store, n_step=9, gamma=0.5).all()

    assert batch.next_state[:, 1].tolist() == [2, 2, 3, 6, 6, 6]
    assert batch["agent_2"].next_obs[2].tolist() == [2, 1, 3] and not batch["agent_2"].alive[2]


@pytest.mark.parametrize("ending", [0.05, 0.9])
@pytest.mark.parametrize("kind", [mr.AgentSampler, mr.JointSampler])
def test_draws_are_uniform(kind, ending):
    play = RandomPlay(1, [("discrete", "box")] * 3, ending=ending, capacity=240, lanes=3)
    play.log.clear = play.store.clear = lambda: None
    play.run(400)
    for agents in (play.agents, play.agents[:1]):
        sampler = kind(play.store, agents, history=2, seed=0)
        for index, least in ((sampler.sample(20_000).index, len(sampler)), (sampler.sample_episodes(5000).index, 2)):
            counts = np.unique(index, return_counts=True)[1]
            assert len(counts) >= least and stats.chisquare(counts).pvalue > 1e-3


def test_a_rare_agent_is_drawn_uniformly_and_agents_independently():
    store = counted(episodes=3, length=30, joins={"agent_2": 28})

    batch = mr.IndependentSampler(store, seed=0).sample(6000)

    counts = np.unique(batch.index[2], return_counts=True)[1]
    assert len(counts) == 6 and stats.chisquare(counts).pvalue > 1e-3
    assert abs(np.corrcoef(batch.obs[:2, :, 2])[0, 1]) < 0.05


def test_equal_seeds_give_equal_batches_without_global_random_state():
    store, before = counted(3), np.random.get_state()[1].copy()

    first, second, other = (mr.JointSampler(store, seed=seed).sample(20).index.tolist() for seed in (1, 1, 2))

    assert first == second != other and (np.random.get_state()[1] == before).all()


def test_nothing_to_draw_names_the_agent():
    with pytest.raises(mr.NotEnoughData, match="for 'agent_2' yet"):
        mr.IndependentSampler(counted(joins={"agent_2": 99})).sample(1)


@pytest.mark.parametrize(
    "options",
    [{"n_step": 0}, {"n_step": 1.5}, {"history": 0}, {"history": 101}, {"delay": 100}, {"delay": -1},
     {"delay": {"agent_0": 1}}, {"gamma": 1.1}, {"padding": "edge"}, {"priority": True},
     {"hindsight": mr.Hindsight(max)}, {"device": "abacus"}, {"seed": -1}],
    ids=str,
)  # fmt: skip
def test_an_option_that_makes_no_sense_is_refused_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        mr.JointSampler(counted(), **options)


def test_wrong_agents_and_unknown_options_are_refused():
    store = counted()
    mixed = RandomPlay(0, [("vector", "box"), ("image", "box")], capacity=9).store
    for build, problem in (
        (lambda: mr.AgentSampler(store), "Name an agent"),
        (lambda: mr.AgentSampler(store, "z"), "Unknown agent 'z'"),
        (lambda: mr.JointSampler(store, ["agent_0"] * 2), "once"),
        (lambda: mr.IndependentSampler(store, "agent_0"), "list"),
        (lambda: mr.AgentSampler(mixed, mixed.agents), "pooled"),
        (lambda: mr.JointSampler(numbers_store(turn_based=True)), "turn-based"),
        (lambda: mr.JointSampler(store).sample(0), "batch_size"),
    ):
        with pytest.raises(ValueError, match=problem):
            build()
    with pytest.raises(TypeError, match="no option 'nstep'"):
        mr.JointSampler(store, nstep=3)


def test_a_field_that_differs_between_agents_is_read_by_agent():
    play = RandomPlay(0, [("vector", "discrete"), ("nested", "discrete")], capacity=50).run(20)
    batch = mr.JointSampler(play.store).sample(4)

    with pytest.raises(ValueError, match=r"batch\[agent\]\.obs"):
        _ = batch.obs
    assert batch.action.shape == (2, 4) and batch[7].obs["z"][1].shape == (4, 2) and batch.weight is None
    assert "obs=<by agent>" in repr(batch)


def test_a_pooled_batch_gives_an_agent_its_own_draws():
    batch = mr.AgentSampler(counted(), ["agent_2", "agent_0"]).all()

    assert batch.agent_index.tolist() == [0] * 5 + [1] * 5
    assert batch["agent_2"].obs[:, 0].tolist() == [2] * 5


def test_flat_joins_the_agents_one_hot_with_zeros_for_the_absent():
    store = counted(agents=2, length=2, deaths={"agent_1": 0})

    batch = mr.JointSampler(store, history=2).all()

    assert batch.flat("action").tolist() == [[0, 1, 0, 0] * 2, [0, 1, 0, 0, 0, 0, 0, 0]]
    assert batch.flat("obs").tolist() == [[0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 1, 0], [0, 1, 0, 0, 1, 1] + [0] * 6]
    assert batch.flat("reward").tolist() == [[100, 10100], [101, 0]] and batch.flat("alive").dtype == np.float32
    assert batch.flat("state").tolist() == batch.state.tolist()
    assert mr.JointSampler(store).sample_episodes(3).flat("next_obs").shape == (3, 2, 6)
    with pytest.raises(ValueError, match="JointSampler"):
        mr.IndependentSampler(store).sample(1).flat("obs")


cuda = pytest.param("cuda", marks=pytest.mark.cuda)


@pytest.mark.parametrize("device", ["cpu", "meta", cuda])
def test_a_device_gives_the_same_fields_as_tensors(device):
    store = RandomPlay(0, [("image", "nested")] * 2, state=True, capacity=50).run(30).store
    options = {"history": 2, "delay": 1, "seed": 0}
    wanted = mr.JointSampler(store, **options).sample_sequences(4, 3)

    for batch in (mr.JointSampler(store, device=device, **options).sample_sequences(4, 3), wanted.to(device)):
        for read in (lambda b: b.obs, lambda b: b.action["say"][0], lambda b: b.augmented_obs, lambda b: b[7].reward,
                     lambda b: b.flat("action"), lambda b: b.trajectory.state["map"], lambda b: b.valid):  # fmt: skip
            tensor, array = read(batch), torch.from_numpy(read(wanted))
            assert (tensor.device.type, tensor.dtype, tensor.shape) == (device, array.dtype, array.shape)
            assert device == "meta" or torch.equal(tensor.cpu(), array)
        assert device == "meta" or torch.equal(batch.to("cpu").obs, torch.from_numpy(wanted.obs))


@pytest.mark.parametrize("device", [cuda])
def test_batches_in_flight_to_cuda_keep_their_own_pinned_memory(device):
    store = RandomPlay(0, [("image", "box")], capacity=500).run(400).store
    on_host, on_device = (mr.AgentSampler(store, history=4, seed=0, device=d) for d in ("cpu", device))

    batches = [on_device.sample(256) for _ in range(50)]

    assert all(torch.equal(batch.obs.cpu(), on_host.sample(256).obs) for batch in batches)
    assert batches[0].obs.untyped_storage().data_ptr() != batches[0].reward.untyped_storage().data_ptr()


def test_moving_or_pickling_a_batch_keeps_what_the_caller_changed():
    batch = mr.JointSampler(counted()).sample(2)
    batch.obs[:] = 7
    batch.reward = np.zeros(5)

    for twin in (batch.to("cpu"), pickle.loads(pickle.dumps(batch))):
        assert (twin.obs == 7).all() and twin.reward.tolist() == [0] * 5 and (twin["agent_1"].obs == 7).all()


def test_on_gives_the_same_options_on_another_store():
    sampler = mr.AgentSampler(one_life([1, 2]), history=3, padding="repeat")

    assert sampler.on(one_life([5, 6])).latest().obs.tolist() == [5, 5, 6]


def test_a_tuple_is_one_name():
    store = one_life([1, 2], agents=[("a", 1), "b"], seen=spaces.Discrete(3))

    assert mr.AgentSampler(store, ("a", 1)).all().agent_index is None


def test_prefetch_gives_the_samplers_batches_and_ends_cleanly():
    store, threads = counted(3), threading.active_count()
    plain = mr.JointSampler(store, seed=0)

    with mr.JointSampler(store, seed=0).prefetch(8, depth=3) as batches:
        assert all((next(batches).index == plain.sample(8).index).all() for _ in range(10))
    assert list(batches) == [] and threading.active_count() == threads

    dropped = plain.prefetch(8)
    thread = dropped._thread
    del dropped
    thread.join(30)
    assert not thread.is_alive()


def test_prefetch_passes_an_error_on():
    batches = mr.AgentSampler(numbers_store()).prefetch(8)

    with pytest.raises(mr.NotEnoughData):
        next(batches)
    assert list(batches) == []


@pytest.mark.parametrize("size", [512, 513, 640, 2049, 4096])
@pytest.mark.parametrize("history", [1, 3])
def test_large_frames_come_whole_at_any_size(size, history):
    frames = np.random.default_rng(0).integers(1, 256, (11, size), np.uint8)
    store = one_life(frames, seen=spaces.Box(0, 255, (size,), np.uint8))

    batch = mr.AgentSampler(store, history=history).all()

    padded = np.concatenate([np.zeros((history - 1, size), np.uint8), frames])
    stacks = np.stack([padded[t : t + history] for t in range(11)])
    assert np.array_equal(batch.obs, stacks[:-1]) and np.array_equal(batch.next_obs, stacks[1:])


def test_a_mask_as_large_as_an_image_comes_as_bools():
    masks = np.arange(600) % [[2], [3]] == 0
    seen = spaces.Dict(action_mask=spaces.MultiBinary(600))
    store = mr.Store({"a": seen}, {"a": spaces.Discrete(600)}, 10)

    batch = mr.AgentSampler(live(store, [{"action_mask": mask} for mask in masks])).all()

    assert np.array_equal([batch.action_mask[0], batch.next_action_mask[0]], masks)
    assert np.array_equal([batch.obs["action_mask"][0], batch.next_obs["action_mask"][0]], masks)
