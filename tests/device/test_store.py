"""A store on a device holds and gives what one on the host does."""

import copy
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces

import marl_replay as mr
from marl_replay.buffers import DelayedBuffer, MultiAgentBuffer, NStepBuffer, SingleAgentBuffer
from marl_replay.rings.device_columns import DeviceColumns
from marl_replay.schema import leaves_of, to_numpy
from tests.compare import assert_same
from tests.play import NUMBER, RandomPlay, live, numbers_store, one_life

KINDS = [("image", "discrete"), ("nested", "box"), ("image", "discrete"), ("image", "box")]
VECTOR = spaces.Box(-np.inf, np.inf, (2,), np.float32)


def twins(device, **options):
    """A store on the host and one on the device, after the same calls."""
    options = {"state": True, "extras": "large", "goals": True, "capacity": 40, "lanes": 2, **options}
    return [RandomPlay(1, KINDS, device=own, **options).run(150).store for own in (None, device)]


def files_of(store, path):
    store.save(path)
    return {file.name: file.read_bytes() for file in path.glob("*.npy")}


def assert_same_batches(got, wanted, device):
    fields = got.to_dict()
    assert {leaf.device.type for leaf in leaves_of(fields) if leaf is not None} == {device}
    assert fields.keys() == wanted.to_dict().keys()
    for name, value in wanted.to_dict().items():
        for tensor, array in zip(leaves_of(fields[name]), leaves_of(value), strict=True):
            assert_same(name, None if tensor is None else to_numpy(tensor), array)


@pytest.mark.parametrize("masks", ["obs", "infos"])
@pytest.mark.parametrize("turn_based", [False, True])
def test_its_checkpoint_is_the_hosts_byte_for_byte_also_after_any_move(device, turn_based, masks, tmp_path):
    on_host, store = twins(device, turn_based=turn_based, masks=masks)
    wanted = files_of(on_host, tmp_path / "host")
    copies = [store, on_host.to(device), store.to(device), mr.Store.load(tmp_path / "host", device=device)]
    copies += [copy.deepcopy(store), pickle.loads(pickle.dumps(store))]

    assert {own.device.type for own in copies} == {device} and store.to(None).device is on_host.device is None
    for number, own in enumerate([*copies, store.to(None), on_host.to(None)]):
        assert files_of(own, tmp_path / str(number)) == wanted


def test_a_compressed_store_moves_and_a_copy_is_apart(device):
    compressed = RandomPlay(1, KINDS, capacity=40, compress=True).run(60)
    store = compressed.store.to(device)
    wanted = mr.IndependentSampler(compressed.store, history=2, seed=0).sample(8)

    compressed.run(60)

    assert_same_batches(mr.IndependentSampler(store, history=2, seed=0).sample(8), wanted, device)


def test_samplers_give_tensors_on_the_stores_device_unless_asked_otherwise(device):
    on_host, store = twins(device, masks="obs")
    options = {"history": 2, "delay": 1, "n_step": 2, "prev_action": True, "seed": 0}

    for asked, place in ((None, device), ("cpu", "cpu")):
        wanted = mr.JointSampler(on_host, **options).sample_sequences(6, 3)
        assert_same_batches(mr.JointSampler(store, device=asked, **options).sample_sequences(6, 3), wanted, place)
    with mr.JointSampler(store, **options).prefetch(6) as batches:
        assert_same_batches(next(batches), mr.JointSampler(on_host, **options).sample(6), device)
    mixes = [mr.Mix([mr.JointSampler(own, seed=0), mr.JointSampler(own, seed=1)], [1, 2]) for own in (store, on_host)]
    assert_same_batches(mixes[0].sample(6), mixes[1].sample(6), device)


def test_masks_in_observations_come_out_as_on_the_host_whatever_their_parts(device):
    actions = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)])
    masked = spaces.Dict(action_mask=spaces.Box(0, 2, (7,), np.int8))
    plain = spaces.Dict(action_mask=spaces.MultiBinary(3))
    seen = {"a": masked, "b": plain, "c": NUMBER}
    does = {"a": actions, "b": spaces.Discrete(3), "c": spaces.Discrete(3)}
    first = {"a": {"action_mask": [0, 0, 0, 2, 0, 2, 0]}, "b": {"action_mask": [0, 1, 0]}, "c": 0}
    stores = [mr.Store(seen, does, 8, lanes=2, device=own) for own in (device, None)]
    for store in stores:
        store.begin(first, {"c": {"action_mask": [1, 1, 0]}})

    for agents in (["a"], ["b", "c"], ["c", "b"]):
        assert_same_batches(*(mr.JointSampler(store, agents).latest(None) for store in stores), device)
    masks = mr.AgentSampler(stores[0], "a").latest(None).action_mask
    assert masks.tolist() == [[1, 1, 0, 1, 0, 2, 0], [1, 1, 1, 1, 1, 2, 2]]


@pytest.mark.parametrize("dtype", [bool, np.uint16, np.uint64, np.float16])
def test_any_dtype_is_kept(device, dtype):
    store = one_life([[0, 1], [1, 1]], seen=spaces.Box(0, 1, (2,), dtype), device=device)

    assert_same("obs", to_numpy(mr.AgentSampler(store).all().obs), np.array([[0, 1]], dtype))


def test_the_view_of_observations_is_a_tensor_that_shows_later_writes(device):
    store = numbers_store("ab", 4, device=device)
    view = store.obs

    store.begin_batch([[1, 2]])
    store.add_batch([[0, 0]], view[None, :, 0], [0], [False], [False])

    assert view.device.type == device and view.tolist() == [[1, 1, 0, 0], [2, 2, 0, 0]]
    assert store.nbytes >= 2 * 4 * (4 + 12 + 8) and f"on {store.device}" in repr(store)


def test_arrays_and_episodes_come_in_and_moments_are_the_hosts(device):
    obs = np.float32([[1, 2], [3, 4], [5, 9], [7, 8]])
    arrays = (obs, obs / 9, [1, 2, 3, 4], [0, 1, 0, 1])
    store = mr.Store.from_arrays(*arrays, device=device, capacity=20)

    assert store.extend(store) == 4 and store.device.type == device
    sampler = mr.AgentSampler(store)
    assert sampler.all().obs.tolist() == 2 * obs.tolist()
    assert np.allclose(sampler.moments(), [obs.mean(0), obs.std(0)])
    sampler.transform = mr.Normalize(sampler.moments(), epsilon=0)
    assert np.allclose(sampler.all().obs[:4].cpu(), (obs - obs.mean(0)) / obs.std(0), atol=1e-6)


def step_of(device, **changes):
    """For two lanes of two agents."""
    step = {"actions": [[0, 1], [2, 0]], "observations": torch.ones(2, 2, 2), "rewards": [0.0, 1.0]}
    step |= {"terminations": [False, False], "truncations": [False, False], **changes}
    return {name: torch.as_tensor(value, device=device) for name, value in step.items()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": torch.ones(2, 2, 3)}, r"observation of 'a'.* 'b' has shape \(2, 2, 3\), but \(2, 2, 2\)"),
        ({"observations": torch.full((2, 2, 2), 1e300, dtype=torch.float64)}, r"1e\+300, which float32 cannot hold"),
        ({"actions": [[0, 1], [2, 3]]}, "action of 'b' holds 3"),
        ({"rewards": [0, np.nan]}, "reward of 'a' is nan"),
    ],
)
def test_a_refused_call_leaves_even_the_oldest_row(device, change, message):
    store = numbers_store("ab", 4, seen=VECTOR, lanes=2, device=device)
    store.begin_batch(torch.full((2, 2, 2), 5, device=device))
    store.add_batch(**step_of(device))

    with pytest.raises(ValueError, match=f"{message}.*Nothing was stored"):
        store.add_batch(**step_of(device, **change))

    assert store.obs[..., 0].tolist() == [[5, 1, 5, 1]] * 2 and len(store) == 2


def test_what_is_not_stored_may_hold_anything(device):
    """The second lane is not chosen, and "b" dies unseen."""
    store = numbers_store("ab", 8, seen=spaces.Box(0, 255, (), np.uint8), lanes=2, device=device)
    store.begin_batch([torch.tensor([1, 2], device=device)] * 2)
    observations = torch.tensor([[3.0, 99], [-1, np.nan]], requires_grad=True)
    flags = {"terminations": [[False, True]] * 2, "present": [[True, False]] * 2, "lanes": [True, False]}

    store.add_batch(**step_of(device, observations=observations, **flags))

    assert mr.JointSampler(store).all().next_obs.tolist() == [[3], [0]] and not store.obs.requires_grad


def test_tensors_of_any_kind_give_what_they_give_on_the_host(device):
    """A list of two dtypes, float8, half precision under autocast, and a TensorDict."""
    tensordict = pytest.importorskip("tensordict")
    seen = spaces.Dict(count=spaces.Box(0, 2**30, (), np.int64), half=spaces.Box(0, 9, (), np.float16))
    counts = [torch.tensor([2**24 + 1], device=device), torch.ones(1, device=device)]
    halves = torch.full((2, 1), 1.5, device=device).to(torch.float8_e4m3fn)
    whole = tensordict.TensorDict({"count": torch.ones(2, 1), "half": torch.ones(2, 1)}, [2, 1], device=device)

    for own in (None, device):
        store = numbers_store(seen=seen, lanes=2, device=own)
        store.begin_batch({"count": counts, "half": halves})
        with torch.autocast(device):
            store.add_batch(
                [[0], [0]], whole, torch.full((2,), 0.5, dtype=torch.float16, device=device), [0, 0], [0, 0]
            )

        batch = mr.AgentSampler(store).all()
        assert batch.obs["count"].tolist() == [2**24 + 1, 1] and batch.obs["half"].tolist() == [1.5, 1.5]
        assert batch.next_obs["count"].tolist() == [1, 1] and batch.reward.tolist() == [0.5, 0.5]


def test_write_back_takes_tensors_and_the_last_of_repeats_wins(device):
    store = mr.Store.from_arrays([1.0, 2, 3], [0.0] * 3, [0] * 3, [0, 0, 1], extras={"x": [7.0] * 3}, device=device)
    sampler = mr.AgentSampler(store)
    batch = sampler.get(sampler.indices()[[0, 2] * 500])
    values = torch.arange(1000, device=device)

    sampler.write_back(batch, reward=-values, extras={"x": values})

    assert sampler.all().extras["x"].tolist() == [998, 7, 999] and sampler.all().reward.tolist() == [-998, 0, -999]


def test_values_that_an_interrupt_has_kept_from_their_row_arrive_before_the_next_draw(device, monkeypatch):
    store = one_life([1, 2], capacity=2, device=device)
    seen = torch.full((1, 1), 3.0, device=device)
    put = DeviceColumns._put_what_is_owed

    def interrupted(columns):
        if store.total_steps == 2:
            raise KeyboardInterrupt
        put(columns)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DeviceColumns, "_put_what_is_owed", interrupted)
        store.add_batch([[0]], seen, [0], [0], [0])
    seen.fill_(99)  # A simulator uses its buffer again.

    batch = mr.AgentSampler(store).all()
    assert (batch.obs.tolist(), batch.next_obs.tolist()) == ([2], [3])


def test_a_store_made_in_inference_mode_can_be_written_outside_it(device):
    with torch.inference_mode():
        store = one_life([1, 2], device=device)
        normalize = mr.Normalize((0, 2), epsilon=0)
        normalize(mr.AgentSampler(store).all())

    store.add({"a": 0}, {"a": 3}, {"a": 0}, {}, {})

    batch = mr.AgentSampler(store).all()
    batch.next_obs.requires_grad_()
    assert normalize(batch).next_obs.tolist() == [1, 1.5]


def test_a_store_that_does_not_fit_is_a_memory_error_with_its_size(device):
    with pytest.raises(MemoryError, match=rf"A store of 4[.0]* TB does not fit on {device}"):
        numbers_store(capacity=1e6, seen=spaces.Box(0, 1, (1_000_000,)), device=device)


def test_what_cannot_work_is_refused(tmp_path):
    for name, value in (("path", tmp_path / "live"), ("shared", True), ("compress", True)):
        with pytest.raises(ValueError, match=f"cannot be combined with {name}="):
            numbers_store(device="cpu", **{name: value})
    with pytest.raises(ValueError, match="cannot be combined with mmap="):
        mr.Store.load(tmp_path, mmap=True, device="cpu")
    with pytest.raises(ValueError, match="device must be a torch device"):
        numbers_store(device="gpu")
    with pytest.raises(ValueError, match="observation of 'a' is float128, which torch does not have"):
        numbers_store(seen=spaces.Box(0, 1, (), np.longdouble), device="cpu")
    for make in (SingleAgentBuffer.from_store, lambda store: MultiAgentBuffer.from_store(store, 2)):
        with pytest.raises(ValueError, match=r"gives NumPy arrays, but this store is on cpu\. Use store\.to\(None\)"):
            make(numbers_store(device="cpu"))
    assert not list(tmp_path.iterdir())


def test_a_subclass_may_have_a_device_of_its_own():
    class Own(mr.Store):
        def __init__(self, device):
            super().__init__({"a": NUMBER}, {"a": spaces.Discrete(3)}, 10)
            self.device = device

    store = live(Own("cuda"), [1, 2])

    assert store.device == "cuda" and type(SingleAgentBuffer.from_store(store).minibatch(1)[0]) is np.ndarray


def arrays_of(buffer):
    return [buffer.obs, buffer.actions, buffer.rewards, buffer.masks, *buffer.get_batch(5, 2).values()]


def test_an_n_step_buffer_moves_its_rows_and_gives_the_same(device):
    on_host, moved = (NStepBuffer(5, 0, 2, 3, 1, seed=0) for _ in range(2))
    random = torch.Generator().manual_seed(0)
    for t in range(12):
        if t in (0, 7):  # On "cpu", `to` leaves the rows in their arrays.
            moved.to("cpu").to(device)._move_rows(str(torch.empty(0, device=device).device))
        step = [torch.rand(shape, generator=random) for shape in ((2, 3), (2, 1), (2, 1), (2,))]
        for buffer, place in ((on_host, "cpu"), (moved, device)):
            if t == 0:
                buffer.obs[0].copy_(step[0] + 1)
            buffer.insert(*(part.to(place) for part in step))
        if t > 1:
            got = arrays_of(moved)
            assert {tensor.device.type for tensor in got} == {moved.store.device.type} == {device}
            assert all(map(torch.equal, (tensor.cpu() for tensor in got), arrays_of(on_host)))


def test_the_classic_buffers_that_give_tensors_read_a_store_on_a_device(device):
    stores = [one_life([[1, 2], [3, 4], [5, 6], [7, 8]], seen=VECTOR, capacity=6, device=own) for own in (device, None)]

    got, wanted = (
        [*arrays_of(NStepBuffer.from_store(store, seed=0)), *DelayedBuffer.from_store(store, "a", 1, seed=0).sample(4)]
        for store in stores
    )

    assert all(map(torch.equal, (tensor.cpu() for tensor in got), wanted))


def test_extras_that_have_the_agents_names_are_read_by_name_as_on_the_host(device):
    numbers = {"a": {"a": [1.0], "b": [2.0]}, "b": {"a": [3.0], "b": [4.0]}}
    extras = {
        name: {agent: torch.tensor(x, device=device) for agent, x in own.items()} for name, own in numbers.items()
    }

    for own in (None, device):
        store = numbers_store("ab", extras={"a": NUMBER, "b": NUMBER}, device=own)
        store.begin_batch([[0, 0]])
        store.add_batch([[0, 0]], [[0, 0]], [0], [0], [0], extras=extras)

        assert mr.JointSampler(store).all().extras["a"].tolist() == [[1], [2]]
