"""The way to a device, on machines that have none. Torch's `meta` device stands in, beside a record of CUDA's calls."""

import io
import threading
import types

import numpy as np
import pytest
import torch
from gymnasium import spaces

import marl_replay as mr
from marl_replay.batch import arrays, device
from tests.play import one_life


def store_of_doubles():
    return one_life([[1, 2], [3, 4], [5, 6]], seen=spaces.Box(0, 9, (2,), np.float64), agents="ab")


@pytest.mark.parametrize("how", ["sampled", "moved"])
@pytest.mark.parametrize("name", ["cpu", "meta"])
def test_fields_are_tensors_of_their_own(name, how):
    sampler = mr.JointSampler(store_of_doubles(), device=name if how == "sampled" else None)
    batch = sampler.sample(4).to(name) if how == "moved" else sampler.sample(4)
    weight = torch.ones(2, dtype=torch.float64, device=name, requires_grad=True)

    values = (batch.obs * weight).sum()
    batch.reward *= 0.1
    values.backward()
    torch.save((batch.obs, batch.reward, batch.terminated), io.BytesIO())

    assert weight.grad.shape == (2,)


def test_a_batch_is_gathered_on_the_host_whatever_the_default_device():
    with torch.device("meta"):
        sampler = mr.JointSampler(store_of_doubles(), device="meta", history=2)
        batches = sampler.sample_sequences(4, 2), mr.JointSampler(store_of_doubles()).sample(4).to("meta")

        assert [batch.obs.device.type for batch in batches] == ["meta"] * 2
        assert mr.JointSampler(store_of_doubles(), device="cpu").all().flat("obs").tolist()[0] == [1, 2, 1, 2]


def test_a_device_without_float64_gets_float32(monkeypatch):
    assert arrays.lacks_float64(torch.device("mps")) and not arrays.lacks_float64(torch.device("cuda"))
    for module in (arrays, device):
        monkeypatch.setattr(module, "lacks_float64", lambda device: device.type == "meta")
    on_host = mr.JointSampler(store_of_doubles()).sample(4)

    for batch in (mr.JointSampler(store_of_doubles(), device="meta").sample(4), on_host.to("meta")):
        assert (batch.obs.dtype, batch.obs.shape, batch.action.dtype) == (torch.float32, (2, 4, 2), torch.int64)
        assert mr.Batch.concatenate([batch.replace(weight=np.ones(4)), batch.replace(weight=np.ones(4))]).size == 8


class PretendCuda(threading.local):
    """Each thread has a current device and stream of its own. Tensors that were sent there note their streams."""

    index, stream = 0, "default"

    def install(self, monkeypatch):
        calls = []

        class Sent(torch.Tensor):
            is_cuda = True

            def record_stream(self, stream):
                self.kept_for = stream.name

        def current_stream(device):
            return types.SimpleNamespace(
                name=self.stream,
                record_event=lambda: calls.append(("record", self.stream)) or f"event on {self.stream}",
                wait_event=lambda event: calls.append(("wait", self.stream, event)),
            )

        def send_block(_, block, layout, wanted):
            calls.append(("send to", self.index))
            return [torch.from_numpy(layout.cut(block.numpy())[number]).as_subclass(Sent) for number in wanted]

        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: self.index)
        monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(self, "index", index))
        monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
        monkeypatch.setattr(device.Device, "new_block", lambda _, nbytes: torch.empty(nbytes, dtype=torch.uint8))
        monkeypatch.setattr(device.Device, "send_block", send_block)
        return calls


def test_prefetch_delivers_to_the_callers_device_and_makes_the_callers_stream_wait(monkeypatch):
    cuda = PretendCuda()
    calls = cuda.install(monkeypatch)
    sampler = mr.AgentSampler(one_life([1, 2]), device="cuda")
    torch.cuda.set_device(1)
    cuda.stream = "learner"

    with sampler.prefetch(4, depth=1) as batches:
        batch = next(batches)

    assert calls[:2] == [("send to", 1), ("record", "default")]
    assert ("wait", "learner", "event on default") in calls
    assert batch.obs.kept_for == batch.reward.kept_for == batch.index.kept_for == "learner"


@pytest.mark.cuda
def test_on_cuda_a_prefetched_batch_is_whole_on_another_stream():
    frames = [np.full(100_000, number) for number in range(9)]
    sampler = mr.AgentSampler(one_life(frames, seen=spaces.Box(0, 9, (100_000,))), device="cuda")

    with torch.device("cuda"), torch.cuda.stream(torch.cuda.Stream()), sampler.prefetch(64) as batches:
        for _ in range(50):
            batch = next(batches)
            assert (batch.next_obs == batch.obs + 1).all() and (batch.obs == batch.index[:, None]).all()
