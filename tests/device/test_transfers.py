"""What travels between the host and a device. Torch's `meta` device holds no data, so nothing can be read from it."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.utils._python_dispatch import TorchDispatchMode

import marl_replay as mr
from marl_replay.buffers import NStepBuffer
from marl_replay.schema import leaves_of

WIDE = spaces.Box(0, 9, (1000,), np.float32)
SEEN = spaces.Dict(wide=WIDE, action_mask=spaces.MultiBinary(3))
WIDE_NBYTES = 4000


class Traffic(TorchDispatchMode):
    """Notes the size of each transfer, and each operation on the device that is no view. What is fetched is zeros."""

    def __init__(self):
        super().__init__()
        self.sent = []
        self.fetched = []
        self.launches = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options = options or {}
        if (
            function is torch.ops.aten._to_copy.default
            and options.get("device", arguments[0].device) != arguments[0].device
        ):
            source = arguments[0]
            (self.fetched if source.is_meta else self.sent).append(source.nbytes)
            return torch.zeros(source.shape, dtype=options.get("dtype", source.dtype), device=options["device"])
        result = function(*arguments, **options)
        results = result if isinstance(result, list | tuple) else [result]
        if not function.is_view and any(getattr(own, "is_meta", False) and own.numel() for own in results):
            self.launches.append(function)
        return result


def on_meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def step_of(store, dtype=torch.float32):
    lead = (store.lanes, len(store.agents))
    flags = on_meta(*lead, dtype=torch.bool)
    return {
        "actions": on_meta(*lead, dtype=torch.int64),
        "observations": {"wide": on_meta(*lead, 1000, dtype=dtype), "action_mask": on_meta(*lead, 3, dtype=torch.int8)},
        "rewards": on_meta(*lead),
        "terminations": flags,
        "truncations": flags,
        "state": on_meta(store.lanes, 1000),
        "extras": {"memory": on_meta(*lead, 1000)},
    }


def filled(agents=3, lanes=4):
    spaces_by_agent = (dict.fromkeys(range(agents), space) for space in (SEEN, spaces.Discrete(3)))
    store = mr.Store(
        *spaces_by_agent, 20 * lanes, lanes=lanes, state_space=WIDE, extras={"memory": WIDE}, device="meta"
    )
    step = step_of(store)
    with Traffic():
        store.begin_batch(step["observations"], state=step["state"])
        for _ in range(6):
            store.add_batch(**step)
    return store


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_add_batch_fetches_once_and_only_the_small_values(dtype):
    store = filled()

    with Traffic() as traffic:
        store.add_batch(**step_of(store, dtype))

    checks_of_cast = 4 * (dtype == torch.float64)
    assert traffic.fetched == [4 * 3 * (8 + 4 + 1 + 1) + checks_of_cast]
    assert len(traffic.sent) == 1 and traffic.sent[0] < WIDE_NBYTES and len(store) == 4 * 7


def test_add_batch_does_not_wait_if_the_small_values_are_on_the_host():
    store = filled()
    zeros = np.zeros((4, 3))
    step = step_of(store) | dict.fromkeys(["actions", "rewards", "terminations", "truncations"], zeros)
    step["observations"] = {agent: {k: x[:, agent] for k, x in step["observations"].items()} for agent in store.agents}

    with Traffic() as traffic:
        store.add_batch(**step, lanes=np.arange(4) < 3)

    assert not traffic.fetched and len(traffic.sent) == 1 and len(store) == 4 * 6 + 3


@pytest.mark.parametrize("options", [{}, {"history": 4, "n_step": 3, "delay": 1, "priority": mr.Priority()}])
@pytest.mark.parametrize(
    "kind", [mr.JointSampler, mr.IndependentSampler, lambda s, **o: mr.AgentSampler(s, s.agents, **o)]
)
def test_a_draw_is_one_small_transfer_and_as_many_launches_for_any_agents_and_lanes(kind, options):
    launches = []
    for agents, lanes in ((2, 1), (12, 64)):
        sampler = kind(filled(agents, lanes), **options)

        with Traffic() as traffic:
            batch = sampler.sample(32)

        assert batch.obs["wide"].is_meta and not traffic.fetched
        assert len(traffic.sent) == 1 and traffic.sent[0] < agents * 32 * 300
        launches.append(traffic.launches)
    assert launches[0] == launches[1]
    assert launches[0].count(torch.ops.aten.index_select.default) == (9 if not options else 13)


def test_derived_fields_returns_and_write_back_fetch_nothing():
    sampler = mr.JointSampler(filled(), history=2, delay=1, prev_action=True)
    sampler.transform = mr.Normalize(({"wide": 0, "action_mask": 0}, {"wide": 1, "action_mask": 1}))

    with Traffic() as traffic:
        batch = sampler.sample_sequences(4, 3)
        rollout = sampler.rollout()
        advantage = mr.gae(rollout, rollout.reward, rollout.reward, 0.9)
        part = next(rollout.minibatches(4, advantage=advantage))
        sampler.write_back(batch, extras={"memory": 2 * batch.extras["memory"]})
        derived = (batch.augmented_obs, batch.trajectory.obs, batch.flat("obs"), part.obs, sampler.latest().obs)

    assert all(tensor.is_meta for tensor in leaves_of(derived))
    assert not traffic.fetched
    assert max(traffic.sent) <= 4 * WIDE_NBYTES  # The largest is the moments, in float64.


def test_moments_fetch_only_their_results():
    sampler = mr.AgentSampler(filled(), [0, 1, 2])

    with Traffic() as traffic:
        sampler.moments("state")

    assert traffic.fetched == [8 * 1000] * 2


def test_an_n_step_buffer_keeps_its_observations_on_the_device():
    with Traffic():
        buffer = NStepBuffer(8, 0, 2, 1000, 1).to("meta")

    with Traffic() as traffic:
        for _ in range(3):
            buffer.insert(on_meta(2, 1000), on_meta(2, 1), on_meta(2), on_meta(2))
        batch = buffer.get_batch(4, 2)

    assert buffer.obs.is_meta and batch["obs_batch"].shape == (3, 8, 1000) and traffic.fetched == [2 * (4 + 4)] * 3


class Full(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if (options or {}).get("device") == torch.device("meta") and function is not torch.ops.aten.empty.memory_format:
            raise torch.OutOfMemoryError
        return function(*arguments, **options or {})


def test_running_out_of_memory_gives_the_size_and_stores_nothing():
    store = filled()
    sampler = mr.AgentSampler(store, 0)
    zeros = np.zeros((4, 3))
    step = step_of(store) | dict.fromkeys(["actions", "rewards", "terminations", "truncations"], zeros)

    with Full():
        with pytest.raises(MemoryError, match=r"A store of 2\.2\d* MB does not fit on meta"):
            store.to("meta")
        with pytest.raises(MemoryError, match=r"A batch of 1,000 steps takes 20\.\d+ MB, for which meta has no room"):
            sampler.sample(1000)
        with pytest.raises(MemoryError, match=r"no room for a write of 112\.0 kB\. Nothing was stored"):
            store.add_batch(**step)

    assert len(store) == 4 * 6
