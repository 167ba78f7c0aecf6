"""Writes and draws on different CUDA streams."""

import threading
import types

import pytest
import torch
from gymnasium import spaces

import marl_replay as mr
from marl_replay.batch import StreamOrder
from tests.play import numbers_store

LANES = 64
SIZE = 20_000


def test_each_stream_waits_for_the_one_before_it(monkeypatch):
    calls = []

    class Stream(str):
        def wait_stream(self, other):
            calls.append(f"{self} waits for {other}")

    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: current)
    current = Stream("maker")
    tensor = types.SimpleNamespace(record_stream=lambda stream: calls.append(f"kept for {stream}"))
    order = StreamOrder(torch.device("cuda"), [tensor])

    for name in ("maker", "learner", "learner", "maker"):
        current = Stream(name)
        order.join()

    assert calls == ["learner waits for maker", "kept for learner", "maker waits for learner", "kept for maker"]


def counting_store():
    """Every number of an observation is its row's count."""
    store = numbers_store(capacity=4 * LANES, seen=spaces.Box(0, 1e6, (SIZE,)), lanes=LANES, device="cuda")
    store.begin_batch(torch.zeros(LANES, 1, SIZE, device="cuda"))
    return store


def add(store, count):
    store.add_batch([[0]] * LANES, torch.full((LANES, 1, SIZE), count, device="cuda").float(), *[[0] * LANES] * 3)


def is_whole(batch):
    return (batch.obs == batch.t[:, None]).all() & (batch.next_obs == batch.obs + 1).all()


@pytest.mark.cuda
@pytest.mark.parametrize("slow", ["writer", "reader"])
def test_a_write_and_a_draw_on_two_streams_never_tear_a_row(slow):
    """One stream is held up on the device, so without an order the other would overtake it."""
    store = counting_store()
    sampler = mr.AgentSampler(store)
    streams = {"writer": torch.cuda.Stream(), "reader": torch.cuda.Stream()}
    verdicts = []
    for count in range(1, 60):
        with torch.cuda.stream(streams[slow]):
            torch.cuda._sleep(5_000_000)
        with torch.cuda.stream(streams["writer"]):
            add(store, count)
        with torch.cuda.stream(streams["reader"]):
            verdicts.append(is_whole(sampler.sample(64)))
    torch.cuda.synchronize()

    assert all(verdicts)


@pytest.mark.cuda
def test_a_writing_thread_with_a_stream_of_its_own_never_tears_a_row():
    store = counting_store()
    add(store, 1)

    def write():
        with torch.cuda.stream(torch.cuda.Stream()):
            for count in range(2, 1000):
                add(store, count)

    writer = threading.Thread(target=write)
    writer.start()
    with torch.cuda.stream(torch.cuda.Stream()), mr.AgentSampler(store).prefetch(64) as batches:
        verdicts = [bool(is_whole(next(batches))) for _ in range(300)]
    writer.join()

    assert all(verdicts) and store.total_steps == 999 * LANES


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_draw_never_waits_for_the_device_and_add_batch_waits_once():
    store = counting_store()
    add(store, 1)
    sampler = mr.JointSampler(store, history=2, delay=1, prev_action=True, transform=mr.Normalize((0, 1)))
    sampler.sample(1)
    small = torch.zeros(LANES, 1, device="cuda")
    step = (small, torch.zeros(LANES, 1, SIZE, dtype=torch.float64, device="cuda"), small, small, small)

    try:
        torch.cuda.set_sync_debug_mode("error")
        batch = sampler.sample_sequences(4, 2)
        derived = [batch.augmented_obs, batch.trajectory.obs, batch.flat("obs"), batch.prev_action, batch.t]
        derived += [mr.gae(batch, batch.reward, batch.reward, 0.9), sampler.latest().obs, sampler.rollout().obs]
        add(store, 2)
        torch.cuda.set_sync_debug_mode("warn")
        with pytest.warns(UserWarning, match="synchronizing") as waits:
            store.add_batch(*step)
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert len(waits) == 1 and all(tensor.is_cuda for tensor in derived)
