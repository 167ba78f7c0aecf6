"""A batch has one truth, on any device."""

import collections
import io
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.utils.data import DataLoader

import marl_replay as mr
from marl_replay.batch import BlockLayout, Device
from marl_replay.export import as_dataset
from tests.play import NUMBER, live, numbers_store

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
READERS = {
    "part": lambda batch: batch["b"].obs,
    "team": lambda batch: batch[["b"]].obs[0],
    "flat": lambda batch: batch.flat("obs")[:, 1],
    "vector": lambda batch: batch.vector()[1, :, 0],
    "take": lambda batch: batch.take(slice(None)).obs[1],
    "concatenate": lambda batch: mr.Batch.concatenate([batch]).obs[1],
    "replace": lambda batch: batch.replace(reward=None).obs[1],
    "to": lambda batch: batch.to("cpu").obs[1],
    "pin_memory": lambda batch: batch.pin_memory().obs[1],
    "to_dict": lambda batch: batch.to_dict()["obs"][1],
    "to_tensordict": lambda batch: batch.to_tensordict()["b", "observation"][:, 0],
    "pickle": lambda batch: pickle.loads(pickle.dumps(batch)).obs[1],
}


def joint(**options):
    return mr.JointSampler(live(numbers_store(["a", "b"]), [0, 1, 2, 3], ends="truncated"), **options)


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_every_reader_sees_an_assigned_field(read, device):
    batch = joint(device=device).all()
    assert read(batch).tolist() == [0, 1, 2]

    batch.obs = batch.obs + 10

    assert read(batch).tolist() == [10, 11, 12]


def test_every_reader_sees_an_assigned_extra():
    store = numbers_store(["a", "b"], extras={"old": NUMBER})
    store.begin({"a": 0, "b": 0})
    store.add(*[{"a": 0, "b": 0}] * 3, {}, {}, {key: {"old": 1} for key in "ab"})
    batch = mr.JointSampler(store).all()

    batch.extras["new"] = np.float32([[2], [3]])

    copies = [batch, batch.take([0]), batch.to("cpu"), pickle.loads(pickle.dumps(batch))]
    assert [copy["b"].extras["new"].tolist() for copy in copies] == [[3]] * 4
    assert batch.to_dict()["extras"]["new"].tolist() == [[2], [3]]
    assert batch.to_tensordict()["b", "extras", "new"].tolist() == [[3]]


def test_derived_fields_are_built_again_after_an_assignment():
    batch = joint(delay=0).sample_episodes(1)
    assert batch.trajectory.obs[0].tolist() == [[0, 1, 2, 3]] and batch.augmented_obs[0].tolist() == [[[0], [1], [2]]]

    batch.next_obs = batch.next_obs + 10
    batch.delayed_obs = batch.delayed_obs + 20

    assert batch.trajectory.obs[0].tolist() == [[0, 1, 2, 13]]
    assert batch["b"].augmented_obs.tolist() == [[[20], [21], [22]]]


def test_a_new_part_of_a_dict_observation_counts_as_an_assignment():
    store = live(numbers_store(seen=spaces.Dict(x=NUMBER)), [{"x": 1}, {"x": 2}], ends="truncated")
    batch = mr.AgentSampler(store).sample_episodes(1)
    assert batch.trajectory.obs["x"].tolist() == [[1, 2]]

    batch.obs["x"] = batch.obs["x"] * 5

    assert batch.trajectory.obs["x"].tolist() == [[5, 2]]


def test_assigning_to_an_agents_part_changes_only_that_part():
    batch = joint().all()
    part = batch["a"]

    part.obs = part.obs + 10

    assert part.take([1]).obs.tolist() == [11] and batch["a"].obs.tolist() == [0, 1, 2]


def test_a_value_that_has_lost_the_batchs_axes_is_refused_where_it_is_needed():
    batch = joint().all()

    batch.obs = batch.obs.reshape(6)

    assert batch["b"].next_obs.tolist() == [1, 2, 3] and batch.to("cpu").obs.shape == (6,)
    for name in ("part", "team", "flat", "vector", "take", "concatenate", "to_tensordict"):
        with pytest.raises(ValueError, match=r"obs has shape \(6,\)"):
            READERS[name](batch)
    batch.obs = None
    batch.extras = {"names": ["x", "y", "z"]}
    with pytest.raises(ValueError, match="extras holds a list"):
        batch.take([0])


def test_the_width_of_a_vector_follows_from_the_dtype_and_never_from_the_values():
    batch = mr.AgentSampler(live(numbers_store(seen=spaces.Discrete(3)), [2, 1, 0])).all()
    halved = batch.replace(obs=batch.obs / 2)

    assert batch.vector().tolist() == [[0, 0, 1], [0, 1, 0]]
    assert (halved.take([0]).vector().tolist(), halved.vector().tolist()) == ([[1]], [[1], [0.5]])


def test_a_vector_has_the_frames_that_the_batch_has():
    batch = joint(history=2).all()

    batch.obs = batch.obs + 10

    assert batch.vector().tolist() == batch.obs.tolist() == [[[10, 10], [10, 11], [11, 12]]] * 2


def test_extras_for_a_whole_draw_or_batch_are_repeated_in_a_tensordict():
    batch = joint().sample_episodes(2).replace(extras={"return": np.float32([[1, 2], [3, 4]]), "epoch": 7})

    extras = batch.to_tensordict()["b", "extras"]

    assert extras["return"][..., 0].tolist() == [[3] * 3, [4] * 3] and (extras["epoch"] == 7).all()


def test_attributes_of_a_trajectory_and_named_tuples_survive_a_move():
    batch = joint().sample_episodes(1)
    batch.trajectory.memory = collections.namedtuple("Memory", "hidden cell")(np.zeros(1), np.ones(1))

    assert torch.equal(batch.to("cpu").trajectory.memory.cell, torch.ones(1, dtype=torch.float64))


def test_a_change_in_place_to_one_agents_part_disturbs_no_other():
    batch = joint(device="cpu").all()

    assert_tensors_are_apart(batch["a"].obs, batch["b"].obs, [])

    assert batch.obs.tolist() == [[0, 1, 2], [1, 2, 3]]


def test_gradients_flow_through_an_assigned_field():
    batch = joint(device="cpu").all()
    scale = torch.tensor(1.0, requires_grad=True)
    batch.obs = batch.obs * scale

    mr.Batch.concatenate([batch.take([2]), batch]).flat("obs").sum().backward()

    assert scale.grad == 2 * (2 + 0 + 1 + 2)


def assert_tensors_are_apart(first, second, others):
    weight = torch.ones((), device=first.device, requires_grad=True)
    loss = (first * weight).sum()
    second += 1
    loss.backward()
    torch.save([first, second, *others], io.BytesIO())
    assert weight.grad == first.sum()


@pytest.mark.parametrize("device", DEVICES)
def test_a_change_in_place_disturbs_no_other_field_and_torch_saves_them_all(device):
    for batch in (joint(device=device).all(), joint().all().to(device)):
        assert_tensors_are_apart(batch.obs, batch.reward, batch.to_dict().values())


def test_arrays_that_travel_to_a_device_as_one_block_arrive_apart():
    """The way to an accelerator, with the processor as its end."""
    arrays = [
        np.float32([[1, 2, 3]]),
        np.float32([4]),
        np.array([True, False]),
        np.int64(5),
        np.zeros((0, 2), np.uint8),
    ]
    layout = BlockLayout([array.shape for array in arrays], [array.dtype for array in arrays])
    device = Device("cpu")
    block = device.new_block(layout.nbytes)
    for target, array in zip(layout.cut(block.numpy()), arrays, strict=True):
        target[...] = array

    tensors = device.send_block(block, layout, range(len(arrays)))

    assert [(t.numpy().dtype, t.tolist()) for t in tensors] == [(array.dtype, array.tolist()) for array in arrays]
    assert_tensors_are_apart(*tensors[:2], tensors[2:])


def test_on_another_device_every_field_has_its_shape_and_dtype():
    options = {"delay": 1, "prev_action": True, "priority": mr.Priority()}

    def forms(batch):
        return {name: (value.shape, value.dtype, value.device.type) for name, value in batch.to_dict().items()}

    on_cpu = forms(joint(device="cpu", **options).sample_sequences(4, 2))
    wanted = {name: (shape, dtype, "meta") for name, (shape, dtype, _) in on_cpu.items()}

    assert forms(joint(device="meta", **options).sample_sequences(4, 2)) == wanted
    assert forms(joint(**options).sample_sequences(4, 2).to("meta")) == wanted


@pytest.mark.cuda
def test_a_data_loader_pins_a_batch():
    (batch,) = DataLoader(as_dataset(joint(device="cpu"), 4, batches=1), batch_size=None, pin_memory=True)

    assert batch.obs.is_pinned() and batch["a"].reward.is_pinned()
