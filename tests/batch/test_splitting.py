"""Minibatches against the slow way: NumPy's permutation, and `take` for each part."""

import collections
import itertools

import numpy as np
import pytest
import torch

import marl_replay as mr
from marl_replay.batch import minibatches, parts, values_of
from marl_replay.batch.shuffling import permutations
from marl_replay.schema import leaves_of
from tests.play import RandomPlay, one_life

Pair = collections.namedtuple("Pair", "left right")
ALIKE = [("vector", "discrete")] * 3
UNLIKE = [("nested", "box"), ("image", "nested"), ("nested", "wide")]


def described(value):
    """Structure, types, dtypes, shapes and values, as something that `==` compares."""
    if isinstance(value, dict):
        return type(value), [(key, described(part)) for key, part in value.items()]
    if isinstance(value, tuple):
        return type(value), [described(part) for part in value]
    if hasattr(value, "stored"):
        known = tuple((leaf, axes) for leaf, axes in value.known_axes)
        return value.shape, value.layout.is_rollout, value.device, described((value.stored, value.computed(), known))
    if hasattr(value, "dtype"):
        return type(value), value.dtype, tuple(value.shape), getattr(value, "requires_grad", None), value.tolist()
    return value


def assert_as_the_slow_way(batch, monkeypatch, size, **options):
    def run():
        return [described(values_of(part)) for part in batch.minibatches(size, epochs=2, seed=3, **options)]

    found = run()
    with monkeypatch.context() as slow:
        slow.setattr(minibatches, "splitter", lambda whole, _: lambda draws: parts.take(whole, draws))
        slow.setattr(minibatches, "permutations", lambda draws, random: map(random.permutation, [draws] * 2))
        assert found == run() != []


@pytest.mark.parametrize("length", [0, 1, 2, 3, 4, 5, 8, 9, 100, 4096, 4097, 70_000])
def test_the_orders_are_numpys(length):
    values = 3 * np.arange(length)
    for seed in range(20 if length < 5000 else 2):
        random = np.random.default_rng(seed)
        for order in itertools.islice(permutations(values, np.random.default_rng(seed)), 5):
            assert np.array_equal(order, random.permutation(values))


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize(("call", "chunk"), [("all", None), ("rollout", None), ("rollout", 3)])
@pytest.mark.parametrize(
    ("kind", "kinds"), [(mr.JointSampler, ALIKE), (mr.JointSampler, UNLIKE), (mr.AgentSampler, ALIKE)]
)
@pytest.mark.parametrize("size", [1, 3, 1000])
def test_parts_are_those_of_take(size, kind, kinds, call, chunk, device, monkeypatch):
    play = RandomPlay(size, kinds, masks="infos", state=True, extras=True, capacity=60, lanes=2).run(25)
    batch = getattr(kind(play.store, play.store.agents, history=2, device=device), call)()
    batch.t[...] += 100  # A derived field that was changed in place goes along as it is.
    team = {"team": batch.team_discount[..., None][..., 0] + 1} if kind is mr.JointSampler else {}

    assert_as_the_slow_way(batch, monkeypatch, size, chunk=chunk, own=batch.reward * 2, **team)


def test_parts_of_an_independent_batch(monkeypatch):
    play = RandomPlay(0, UNLIKE, capacity=60).run(25)

    assert_as_the_slow_way(mr.IndependentSampler(play.store, priority=mr.Priority()).sample(10), monkeypatch, 4)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_arrays_of_every_kind_go_along(device, monkeypatch):
    batch = mr.AgentSampler(one_life(range(11)), device=device).all()
    numbers = np.arange(10.0)
    wide = np.arange(10 * 600).reshape(10, 600)
    batch.extras = {
        **{f"{n} bytes": wide[:, :n].astype(np.uint8) for n in (0, 1, 2, 3, 4, 8, 31, 32, 33, 96, 97, 512, 513)},
        "strided": wide[:, ::200],
        "backwards": numbers[::-1],
        "broadcast": np.broadcast_to(7, (10, 2)),
        "big-endian": numbers.astype(">f4"),
        "words": np.array(list("abcdefghij")),
        "objects": np.array([None, *range(9)]),
        "masked": np.ma.masked_less(numbers, 3),
        "nested": Pair(numbers, ({"deep": -numbers}, 5)),
        "complex": torch.tensor(numbers * 1j),
        "conjugate": torch.tensor(numbers * 1j).conj(),
        "bfloat": torch.tensor(numbers).bfloat16(),
        "transposed": torch.tensor(wide[:3, :10]).T,
        "parameter": torch.nn.Parameter(torch.tensor(numbers), requires_grad=False),
        "number": 0.5,
    }

    assert_as_the_slow_way(batch, monkeypatch, 4)


def test_gradients_flow_through_parts():
    batch = mr.AgentSampler(one_life(range(6)), device="cpu").rollout()
    value = torch.zeros(1, 5, requires_grad=True)

    sum((part.extras["value"] * part.obs).sum() for part in batch.minibatches(2, value=value)).backward()

    assert value.grad.tolist() == [[0, 1, 2, 3, 4]]


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_part_is_a_copy_of_the_batch_as_it_is_then(device):
    batch = mr.AgentSampler(one_life(range(5)), device=device).rollout()
    epochs = batch.minibatches(4, epochs=2)

    first = next(epochs)
    batch.obs[...] += 10
    second = next(epochs)

    assert (sorted(first.obs.tolist()), sorted(second.obs.tolist())) == ([0, 1, 2, 3], [10, 11, 12, 13])
    leaves = [np.asarray(leaf) for leaf in leaves_of((batch.to_dict(), first.to_dict(), second.to_dict()))]
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(leaves, 2))


def test_a_tensor_whose_memory_moves_between_two_parts():
    batch = mr.AgentSampler(one_life(range(5)), device="cpu").all()
    value = torch.ones(4)
    epochs = batch.minibatches(4, epochs=2, value=value)

    next(epochs)
    value.share_memory_().fill_(2)

    assert next(epochs).extras["value"].tolist() == [2] * 4


def test_a_change_to_one_field_of_a_part_leaves_anothers_gradient_alone():
    (part,) = mr.AgentSampler(one_life(range(5)), device="cpu").all().minibatches(4)
    weight = torch.ones((), requires_grad=True)
    loss = (weight * part.obs).sum()

    part.reward.add_(1)
    loss.backward()

    assert weight.grad == 0 + 1 + 2 + 3
