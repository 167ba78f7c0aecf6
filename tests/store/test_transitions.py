"""Whole transitions, as trainers give them, come back as they were given."""

import pickle
import tempfile

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import marl_replay as mr
from marl_replay.rings.fast_path import finder
from marl_replay.store import Input, TransitionWriter

AGENTS = ["a", "b", "c"]
FIELDS = ("obs", "next_obs", "action", "reward", "terminated", "truncated", "acts", "joins")


def build(capacity=1000, size=3, **options):
    seen = dict.fromkeys(AGENTS, spaces.Box(0, np.inf, (size,), np.float32))
    choices = dict.fromkeys(AGENTS, spaces.Discrete(4))
    extras = {"number": spaces.Discrete(10_000)}
    store = mr.Store(seen, choices, capacity, state_space=spaces.Discrete(10_000), extras=extras, **options)
    inputs = [Input(field, AGENTS, agent_axis=True) for field in FIELDS]
    inputs += [Input("state", AGENTS), Input("next_state", AGENTS), Input("extras", AGENTS, ("number",))]
    return store, TransitionWriter(store, inputs)


def play(rng, steps, size=3, unrest=0.15):
    """Transitions with deaths, joins and resets that no flag announces, and the number of episodes."""
    log = []
    alive = np.zeros(3, bool)
    episodes = 0
    for number in range(steps):
        if not alive.any() or rng.random() < unrest:
            alive = (rng.random(3) >= unrest) | (np.arange(3) == rng.integers(3))
            obs = rng.random((3, size), np.float32)
            state = 2 * number
            episodes += 1
        joins = ~alive & (rng.random(3) < unrest)
        terminated, truncated = alive & (rng.random((2, 3)) < unrest)
        step = {"obs": obs, "next_obs": rng.random((3, size), np.float32), "action": rng.integers(4, size=3)}
        step |= {"reward": rng.random(3, np.float32), "terminated": terminated, "truncated": truncated}
        log.append(step | {"acts": alive, "joins": joins, "state": state, "next_state": 2 * number + 1, "n": number})
        obs, state, alive = step["next_obs"], 2 * number + 1, (alive | joins) & ~terminated & ~truncated
    return log, episodes


def write(writer, log):
    writer.write([np.array([step[name] for step in log]) for name in log[0]], len(log))


def assert_holds(store, log):
    batch = mr.JointSampler(store).all()
    numbers = batch.extras["number"].max(0)
    assert len(set(numbers.tolist())) == len(numbers) == len(store)
    for draw, step in enumerate(log[number] for number in numbers):
        acts = step["acts"]
        assert (batch.alive[:, draw] == acts).all()
        for name in ("obs", "next_obs", "action", "reward", "terminated"):
            assert (getattr(batch, name)[acts, draw] == step[name][acts]).all(), name
        assert batch.truncated[step["truncated"] & ~step["terminated"], draw].all()
        assert (batch.state[draw], batch.next_state[draw]) == (step["state"], step["next_state"])


@settings(max_examples=60)
@given(
    st.integers(0, 2**32),
    st.integers(1, 3),
    st.sampled_from([12, 1000]),
    st.sampled_from(["plain", "large", "compress", "disk"]),
    st.booleans(),
)
def test_transitions_come_back_in_whatever_order_and_pieces_they_are_given(seed, lanes, capacity, kind, shuffles):
    rng = np.random.default_rng(seed)
    size = 3 if kind in ("plain", "disk") else 131
    log, _ = play(rng, 40, size)
    order = rng.permutation(40) if shuffles else np.arange(40)
    with tempfile.TemporaryDirectory() as folder:
        store, writer = build(
            capacity, size, lanes=lanes, compress=kind == "compress", path=folder if kind == "disk" else None
        )

        for piece in np.split(order, np.unique(rng.integers(1, 40, 5))):
            write(writer, [log[number] for number in piece])

        assert store.total_steps == 40 and (capacity < 80 or len(store) == 40)
        assert_holds(store, log)
        store.close()


@pytest.mark.parametrize("options", [{}, {"size": 131}, {"size": 131, "compress": True}])
@pytest.mark.parametrize("seed", range(5))
def test_only_an_episodes_first_observation_takes_a_row_more(seed, options):
    log, episodes = play(np.random.default_rng(seed), 60, options.get("size", 3))
    store, writer = build(**options)

    write(writer, log[:25])
    store, writer = pickle.loads(pickle.dumps((store, writer)))
    write(writer, log[25:])

    assert store.rings.rows_held.tolist() == [[60 + episodes] * 3]


@pytest.mark.parametrize("options", [{}, {"size": 131}, {"size": 131, "compress": True}])
@pytest.mark.parametrize("name", ["obs", "state"])
def test_the_least_difference_begins_an_episode(name, options):
    log, _ = play(np.random.default_rng(0), 2, options.get("size", 3), unrest=0)
    log[1][name] = log[1][name] + 0
    if name == "obs":
        log[1]["obs"][2, -1] = np.nextafter(log[1]["obs"][2, -1], np.float32(2))
    else:
        log[1]["state"] += 1
    store, writer = build(**options)

    write(writer, log)

    assert_holds(store, log)
    assert mr.JointSampler(store, n_step=2).all().window.tolist() == [[1, 1]] * 3


@pytest.mark.parametrize("options", [{}, {"size": 131, "compress": True}])
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("reward", np.array([0, np.nan, 0], np.float32), "reward of 'b' is nan"),
        ("action", np.array([0, 0, 4]), "action of 'c' holds 4"),
        ("action", np.array([0, 0, 0.5]), "action of 'a', 'b', 'c' holds 0.5"),
    ],
)
def test_a_bad_last_transition_leaves_the_store_as_it_was(name, value, message, options):
    log, _ = play(np.random.default_rng(0), 9, options.get("size", 3), unrest=0)
    store, writer = build(**options)
    write(writer, log[:3])
    cursors = store.rings.cursors.copy()

    with pytest.raises(ValueError, match=f"{message}.*Nothing was stored"):
        write(writer, [*log[4:8], log[8] | {name: value}])

    assert (store.rings.cursors == cursors).all()


@pytest.mark.parametrize("reads_objects", [True, False])
def test_other_dtypes_and_strides_give_the_same_store(reads_objects, monkeypatch):
    monkeypatch.setattr(finder, "offsets_are_right", lambda: reads_objects)
    log, _ = play(np.random.default_rng(0), 20)
    store, writer = build()
    arrays = [np.array([step[name] for step in log[10:]]) for name in log[0]]

    write(writer, log[:10])
    writer.write([np.asfortranarray(array, np.float64) for array in arrays], 10)

    assert len(store) == 20
    assert_holds(store, log)
