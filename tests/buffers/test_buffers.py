"""Each classic interface, called as its users call it."""

import copy
import pickle
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces

import marl_replay as mr
from envs import BitFlipping, Counting
from marl_replay.buffers import (
    DelayedBuffer,
    HindsightBuffer,
    MultiAgentBuffer,
    NStepBuffer,
    SingleAgentBuffer,
    hindsight_sampler,
)
from tests.play import goal_reward, one_life


def recording(env=None, episodes=2):
    """Agent 1 terminates in step 2; the others are truncated in step 4."""
    env = mr.record(env or Counting(deaths={"agent_1": 2}), capacity=100)
    for _ in range(episodes):
        env.reset()
        while env.agents:
            env.step(dict.fromkeys(env.agents, 1))
    return env.store


@pytest.mark.parametrize("seed", range(5))
def test_multi_agent_states_are_what_recent_state_showed(seed):
    buffer, random, steps, pending = (MultiAgentBuffer(20.0, [2], 3, 2, seed=0), np.random.default_rng(seed), {}, None)
    for number in range(1, 90):
        frame = np.full((2, 2), number + 0.7)
        index = buffer.append_obs(frame)
        if pending:
            steps[number - 1] = (
                *pending[:3],
                np.concatenate([pending[0][:, 1:], np.full((2, 1, 2), number)], 1),
                pending[3],
            )
        state, effect = (
            buffer.recent_state(),
            (random.integers(-9, 9, 2), random.integers(0, 9, 2), random.random(2) < 0.4),
        )
        buffer.append_effect((index, frame, *effect))
        assert index == (number - 1) % 20 and len(buffer) == min(number, 20) and (state[:, -1] == number).all()
        assert (buffer.action[:, index] == effect[0]).all() and (buffer.isOver[:, index] == effect[2]).all()
        assert (state[:, :-1] == 0).all() == (pending is None or pending[3].all())
        pending = (state, *effect)
        if effect[2].all() or random.random() < 0.15:
            buffer._hist.clear()
            pending = pending if effect[2].all() else None

    batch = buffer.sample(400)
    assert [part.dtype for part in batch] == [np.uint8, np.int32, np.float32, np.uint8, bool]
    assert all(part.flags.c_contiguous for part in batch) and buffer.state.shape == (2, 20, 2)
    assert set(batch[0][:, 0, -1, 0]) >= {number for number in steps if number >= 72}
    for draw in zip(*batch, strict=True):
        assert all(map(np.array_equal, draw, steps[draw[0][0, -1, 0]]))


def test_multi_agent_on_a_recording_shows_an_absent_agent_as_over():
    states, actions, rewards, _, terminals = MultiAgentBuffer.from_store(recording(), 2).sample(200)

    step = states[:, 0, -1, 2]
    assert (terminals[:, 1] == (step >= 2)).all() and not terminals[:, 0].any() and actions.dtype == np.int32
    assert not states[step > 2, 1].any() and (rewards[:, 0] % 100 == step).all()


@pytest.mark.parametrize("count", [100, 250])
def test_single_agent_next_observation_is_the_one_enqueued_next(count):
    buffer = SingleAgentBuffer(100, 1, [1])
    assert (buffer.n, buffer.i) == (0, -1)
    for i in range(count):
        buffer.enqueue(i, i % 3 == 0, i, i, (i, "info"))

    o, a, r, t, o2, info = buffer.minibatch(2000)

    assert (o2 == o + 1).all() and (a == o).all() and (r == o[:, 0]).all() and (t == (r % 3 == 0)).all()
    assert info.tolist() == [(i, "info") for i in r] and set(r) == set(range(count - 100, count - 1))
    assert (buffer.n, buffer.i, o.shape) == (99, (count - 1) % 100, (2000, 1))
    buffer.reset()
    buffer.enqueue(7, False, 0, 0)
    with pytest.raises(mr.NotEnoughData):
        buffer.minibatch(1)
    with pytest.raises(ValueError, match="reward"):
        buffer.enqueue(8, False, 0, np.nan)
    assert (buffer.n, buffer.i) == (1, 0)


def test_single_agent_on_a_recording_bootstraps_at_a_time_limit():
    for agent, ends in (("agent_0", False), ("agent_1", True)):
        o, _, _, t, o2, _ = SingleAgentBuffer.from_store(recording(), agent).minibatch(100)
        assert (o2 == o + np.array([0, 0, 1])).all() and t.any() == ends


def test_the_global_seed_makes_a_run_repeatable():
    def run():
        np.random.seed(0)
        return SingleAgentBuffer.from_store(recording(), "agent_0").minibatch(20)[2].tolist()

    assert run() == run()


@pytest.mark.parametrize("inserts", [6, 9, 25])
def test_n_step_windows_are_whole_and_run_across_episode_ends(inserts):
    buffer, process = NStepBuffer(10, 6, 2, 1, 3, seed=0), torch.tensor([[100.0], [200.0]])
    buffer.obs[0].copy_(process)
    buffer.to("cpu")
    for t in range(inserts):
        if t < 6:
            with pytest.raises(mr.NotEnoughData, match=r"^Not enough data!$"):
                buffer.get_batch(1, 1)
        buffer.insert(
            process + t + 1,
            (process + t).expand(2, 3).requires_grad_(),
            -(process[:, 0] + t),
            torch.full((2,), t % 4 != 0),
        )

    batch = buffer.get_batch(200, 3)

    obs = batch["obs_batch"][..., 0]
    assert obs.shape == (4, 400) and (obs.diff(dim=0) == 1).all() and (obs[:, 1::2] == obs[:, ::2] + 100).all()
    assert (batch["action_batch"] == obs[:-1, :, None]).all() and (batch["reward_batch"] == -obs[:-1]).all()
    assert (batch["mask_batch"] == (obs[:-1] % 4 != 0)).all() and all(
        x.is_contiguous() and x.dtype == torch.float32 for x in batch.values()
    )
    assert set(obs[0, ::2].tolist()) == set(range(100 + max(inserts - 9, 0), 100 + inserts - 2))
    assert (buffer.step, buffer.is_full, buffer.masks.shape) == (inserts % 10, inserts >= 10, (10, 2))


def test_n_step_on_a_recording_runs_into_a_termination_but_not_past_a_truncation():
    cut, dead = (NStepBuffer.from_store(recording(), agent).get_batch(100, 3) for agent in ("agent_0", "agent_1"))

    assert set(cut["obs_batch"][0, :, 2].tolist()) == {0, 1, 2} and cut["mask_batch"].all()
    last = dead["obs_batch"][0, :, 2].tolist().index(2)
    assert dead["obs_batch"][:, last, 2].tolist() == [2, 3, 0, 0] and dead["mask_batch"][:, last].tolist() == [0, 0, 0]
    assert dead["action_batch"][:, last].tolist() == [[0, 1, 0, 0], [0] * 4, [0] * 4]


def test_delayed_returns_the_last_pushes_exactly():
    buffer = DelayedBuffer(2, 3, 1, "cpu", capacity=5.0)
    for i in range(13):
        buffer.push([i] * 5, np.full(3, i + 0.1), [i + 0.2], i + 0.3, np.full(5, i + 0.4), [i + 0.5] * 3, i % 2 == 0)

    before, action, reward, after, done, state, next_state = buffer.sample(200)

    i = before[:, :1]
    assert set(i.flatten().tolist()) == set(range(8, 13)) and (buffer.size, buffer.position, buffer.capacity) == (
        5,
        3,
        5,
    )
    assert all(torch.allclose(part, i + k / 10) for k, part in enumerate((state, action, reward, after, next_state), 1))
    assert (done == (i % 2 == 0)).all() and reward.shape == done.shape == (200, 1) and done.dtype == torch.float32


def test_delayed_on_a_recording_builds_the_augmented_states():
    before, action, _, after, done, state, _ = DelayedBuffer.from_store(recording(), "agent_1", 2).sample(100)

    step = state[:, 2]
    assert (before[:, 2] == 0).all() and (before[:, 3:].sum(1) == step).all() and (after[:, -4:] == action).all()
    assert (done[:, 0] == (step == 2)).all()


def episodes(*numbers):
    time = 10.0 * np.array(numbers)[:, None, None] + np.arange(4)[:, None]
    return [time.repeat(2, 2), time, -time[:, :3] - 1, time[:, :3]]


def test_hindsight_replaces_random_old_episodes_and_hands_views_to_the_callback():
    buffer = HindsightBuffer(13, 2, 1, 1, 3, lambda held, size: held, False, seed=0)
    with pytest.raises(mr.NotEnoughData):
        buffer.sample_buffer(1)
    buffer.store_transitions(episodes(1, 2, 3))
    assert (buffer.counter, buffer.size, len(buffer.sample_buffer(1)["goal"])) == (3, 4, 3)

    buffer.store_transitions(episodes(4, 5, 6))

    held = buffer.sample_buffer(1)
    numbers = held["observation"][:, 0, 0] / 10
    assert {4, 5, 6} < set(numbers) and len(set(numbers)) == 4
    assert list(held) == ["observation", "achieved_goal", "goal", "actions", "observation_next", "achieved_goal_next"]
    assert all(map(np.array_equal, held.values(), [*episodes(*numbers), *(x[:, 1:] for x in episodes(*numbers)[:2])]))
    with pytest.raises(ValueError, match="goal has shape"):
        buffer.store_transitions([*episodes(7)[:2], np.zeros((1, 4, 1)), episodes(7)[3]])


def test_the_ready_hindsight_callback_relabels_and_follows_priorities():
    buffer = HindsightBuffer(6, 2, 1, 1, 3, hindsight_sampler(goal_reward, seed=0), True)
    buffer.store_transitions([*episodes(1, 2), [[1, 0, 0], [0, 3, 0]]])

    batch = buffer.sample_buffer(4000)

    now, goal = batch["achieved_goal"], batch["goal"]
    assert set(now.flat) == {10, 21} and (now == 21).mean() == pytest.approx(0.75, abs=0.03)
    assert set(goal[now == 21]) == {-22, 22, 23} and (goal > 0).mean() == pytest.approx(0.8, abs=0.03)
    assert (batch["reward"] == (goal == now + 1) - 1.0).all()


def test_no_episode_changes_under_a_running_callback():
    def callback(held, _):
        writer.start()
        writer.join(0.2)
        return held["observation"][0, 0, 0]

    buffer = HindsightBuffer(3, 2, 1, 1, 3, callback, False)
    buffer.store_transitions(episodes(1))
    writer = threading.Thread(target=buffer.store_transitions, args=(episodes(2),))

    assert buffer.sample_buffer(1) == 10
    writer.join()
    assert buffer.buffer["observation"][0, 0, 0] == 20


def test_hindsight_on_a_recording():
    buffer = HindsightBuffer.from_store(recording(BitFlipping(2, 5)), "agent_0", BitFlipping.compute_reward, ratio=1)

    batch = buffer.sample_buffer(50)

    assert buffer.counter == 2 and batch["actions"].shape == (50, 5) and batch["goal"].dtype == np.float64
    assert (batch["reward"][:, 0] == BitFlipping.compute_reward(batch["achieved_goal_next"], batch["goal"])).all()
    with pytest.raises(ValueError, match="reads a recording"):
        buffer.store_transitions(episodes(1))


@pytest.mark.parametrize("inserts", [0, 2, 3, 4, 9])
def test_the_mask_of_a_step_is_in_the_next_row(inserts):
    memory, wanted = NStepBuffer(4, 0, 2, 1, 1), torch.ones(4, 2)
    for t in range(inserts):
        wanted[(t + 1) % 4] = mask = torch.tensor([t % 2, t / 16])
        memory.insert(torch.zeros(2, 1), torch.zeros(2, 1), torch.zeros(2), mask)

    assert torch.equal(memory.masks, wanted)


def test_the_arrays_of_a_recording_are_flattened_as_its_batches_are():
    seen = spaces.Dict(place=spaces.Discrete(2), speed=spaces.Box(0, 9, ()))
    observations = [{"place": t % 2, "speed": t + 5} for t in range(3)]
    memory = NStepBuffer.from_store(one_life(observations, [1, 2], "terminated", seen=seen, capacity=4))

    assert memory.obs[:, 0].tolist() == [[1, 0, 5], [0, 1, 6], [1, 0, 7], [0, 0, 0]]
    assert memory.actions[:, 0].tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 0], [0, 0, 0]]
    assert (memory.rewards[:, 0].tolist(), memory.masks[:, 0].tolist()) == ([1, 2, 0, 0], [1, 1, 0, 1])


@pytest.mark.parametrize("by", ["flags", "time limit"])
def test_recent_state_is_zeros_once_the_episode_has_ended(by):
    memory = MultiAgentBuffer(9, (1,), 2, 1)
    index = memory.append_obs([[7]])
    memory.append_effect((index, None, [0], [0], [by == "flags"]))
    assert memory.recent_state().ravel().tolist() == [0, 0 if by == "flags" else 7]

    memory.end_episode()
    assert not memory.recent_state().any()

    memory.append_obs([[8]])
    assert memory.recent_state().ravel().tolist() == [0, 8]


def test_the_single_agent_buffers_arrays_have_the_newest_row_at_i():
    memory = SingleAgentBuffer(4, 1, 1)
    for rows in (6, 3):
        memory.reset()
        for t in range(rows):
            memory.enqueue([t], t % 2, [10 + t], 20 + t, {"t": t})
            arrays = (memory.observations, memory.terminals, memory.actions, memory.rewards)
            for back in range(min(t + 1, 4)):
                row, old = memory.i - back, t - back
                assert [array[row].item() for array in arrays] == [old, old % 2, 10 + old, 20 + old]
                assert memory.info[row] == {"t": old}
    assert not any(array.flags.writeable for array in (*arrays, memory.info))
    assert SingleAgentBuffer.from_store(recording(), "agent_1").terminals[:4].tolist() == [0, 0, 1, 0]


def test_the_sizes_of_the_originals_can_be_read():
    memory = HindsightBuffer(105, 4, 2, 3, 10, None, per=False)
    reading = HindsightBuffer.from_store(memory.store, None, goal_reward)

    assert (memory.maxsize, memory.horizon, memory.nS, memory.nA, memory.nG) == (105, 10, 4, 2, 3)
    assert (reading.horizon, reading.nS, reading.nA, reading.nG) == (None, 4, 2, 3)
    assert DelayedBuffer(2, 3, 1, "cpu", 9).device == torch.device("cpu")


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda buffer: pickle.loads(pickle.dumps(buffer))])
@pytest.mark.parametrize(
    ("make", "add", "sample"),
    [
        (
            lambda: SingleAgentBuffer(8, 2, 1, seed=0),
            lambda buffer, t: buffer.enqueue([t, t], t % 4 == 3, [t], t),
            lambda buffer: buffer.minibatch(16),
        ),
        (
            lambda: NStepBuffer(8, 0, 2, 1, 1, seed=0),
            lambda buffer, t: buffer.insert([[t], [-t]], [[t], [t]], [t, t], [1, t % 2]),
            lambda buffer: buffer.get_batch(16, 2).values(),
        ),
        (
            lambda: DelayedBuffer(1, 1, 1, "cpu", 8, seed=0),
            lambda buffer, t: buffer.push([t, t], [t], [t], t, [t + 1, t + 1], [t + 1], False),
            lambda buffer: buffer.sample(16),
        ),
    ],
)
def test_a_copy_goes_on_as_the_original_does_and_apart_from_it(make, add, sample, twin_of):
    buffer = make()
    for t in range(6):
        add(buffer, t)
    sample(buffer)

    twin = twin_of(buffer)
    for own in (buffer, twin):
        for t in range(6, 11):
            add(own, t)

    assert [part.tolist() for part in sample(twin)] == [part.tolist() for part in sample(buffer)]


def test_a_push_keeps_its_values_while_another_thread_pushes(monkeypatch):
    buffer = DelayedBuffer(1, 1, 1, "cpu", 8, seed=0)
    writer = buffer.store.rings.writer

    def push(*numbers):
        for t in numbers:
            buffer.push([t, t], [t], [t], t, [t, t], [t], False)

    def let_another_push_first():
        monkeypatch.undo()
        other = threading.Thread(target=push, args=(2, 3))
        other.start()
        other.join()
        return writer()

    push(0)
    monkeypatch.setattr(buffer.store.rings, "writer", let_another_push_first)
    push(1)

    assert buffer.store.reward[0, :4].tolist() == [0, 2, 3, 1]


def test_an_interrupted_enqueue_leaves_the_step_before_it_as_it_was(monkeypatch):
    buffer = SingleAgentBuffer(8, 1, 1)
    buffer.enqueue([1], False, [1], 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(buffer.store.rings, "commit", mock.Mock(side_effect=KeyboardInterrupt))
        buffer.enqueue([2], False, [2], 2)

    buffer.enqueue([3], False, [3], 3)

    assert [part.item() for part in buffer.minibatch(1)[:5]] == [1, 1, 1, False, 3]
