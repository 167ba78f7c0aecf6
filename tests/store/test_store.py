"""What a store holds, and the faults that other buffers are known for."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import psutil
import pytest
from gymnasium import spaces

import marl_replay as mr
from tests.optional import torch
from tests.play import NUMBER, RandomPlay, live, numbers_store, one_life


def test_the_views_show_rows_in_ring_order_and_later_writes():
    store = numbers_store(["a", "b"], capacity=4)
    obs = store.obs

    live(live(store, [1, 2, 3], [5, 6], "terminated"), [10, 11], [7])

    assert obs.tolist() == [[11, 2, 3, 10]] * 2
    assert store.reward[0].tolist() == [0, 6, 0, 7]
    assert store.action[0].tolist() == [0, 1, 0, 0]
    assert store.is_step[0].tolist() == [False, True, False, True]
    assert store.terminated[0].tolist() == [False, True, False, False]
    assert (len(store), store.total_steps) == (2, 3)
    with pytest.raises(ValueError, match="read-only"):
        obs[0, 0] = 0


def test_capacity_is_rounded_down_to_equal_lanes():
    assert numbers_store(capacity=1e3, lanes=3).capacity == 999
    for capacity in (5, 6.5, -1, "9", float("inf"), True):
        with pytest.raises(ValueError, match="capacity"):
            numbers_store(capacity=capacity, lanes=3)


def test_agents_with_different_shapes_form_groups():
    seen = {"a": spaces.Box(0, 1, (2,)), "b": spaces.Dict(x=spaces.Discrete(2)), "c": spaces.Box(-5, 5, (2,))}
    store = mr.Store(seen, dict.fromkeys(seen, spaces.Discrete(2)), 10)

    assert store.group("c").agents == ["a", "c"]
    assert store.group("a").obs.shape == (2, 10, 2)
    assert store.group("b").obs["x"].shape == (1, 10)
    with pytest.raises(ValueError, match=r"store\.group"):
        _ = store.obs


@pytest.mark.parametrize(
    "space", [spaces.Text(3), spaces.Sequence(NUMBER), spaces.Graph(NUMBER, None), spaces.OneOf([NUMBER])]
)
def test_a_space_without_a_fixed_size_is_refused_by_name(space):
    with pytest.raises(ValueError, match=rf"'a'\['x'\] is a {type(space).__name__}"):
        numbers_store(seen=spaces.Dict(x=space))


def test_memory_is_taken_as_the_store_fills():
    one_life([1, 2])
    before = psutil.Process().memory_info().rss

    store = numbers_store(capacity=1_000_000, seen=spaces.Box(0, 255, (2000,), np.uint8))
    live(store, np.ones((5, 2000), np.uint8))

    assert store.nbytes > 2e9 and psutil.Process().memory_info().rss - before < 50e6


def test_a_capacity_beyond_memory_warns_and_one_beyond_reach_fails_both_with_the_size():
    frame = spaces.Box(0, 255, (1000, 1000), np.uint8)
    with pytest.warns(UserWarning, match=r"takes \d+\.\d [GT]B"):
        numbers_store(capacity=psutil.virtual_memory().total // 500_000, seen=frame)
    for capacity in (1e12, 1e30):
        with pytest.raises(MemoryError, match=" PB"):
            numbers_store(capacity=capacity, seen=frame)


@pytest.mark.parametrize(
    "seen", [spaces.Box(0, 1, (18,)), spaces.Box(0, 9, (3,), np.uint8), spaces.Box(0, 9, (84, 84), np.uint8)]
)
def test_a_row_takes_at_most_16_bytes_beyond_its_data(seen):
    store = numbers_store(["a", "b"], seen=seen)

    assert store.nbytes / (2 * store.capacity) - (seen.sample().nbytes + 8 + 4) <= 16


def test_clear_drops_the_steps_but_an_open_life_keeps_its_history():
    store = one_life([1, 2, 3])
    sampler = mr.AgentSampler(store, history=3)
    old = sampler.all().index

    store.clear()
    assert (len(store), len(sampler), store.is_step.sum(), store.total_steps) == (0, 0, 0, 2)
    store.add({"a": 0}, {"a": 4}, {"a": 0}, {}, {})

    assert sampler.all().obs.tolist() == [[1, 2, 3]]
    assert sampler.all().index[0] not in old


def test_values_are_copied_and_tensors_let_go():
    store = mr.Store({"a": spaces.Box(0, 9, (2,))}, {"a": spaces.Box(0, 9, (2,))}, 10)
    first, action = np.array([1, 2], np.float32), torch.ones(2, requires_grad=True) * 2
    store.begin({"a": first})
    store.add(
        {"a": action}, {"a": [action[0], 4]}, {"a": action.sum()[None]}, {"a": torch.tensor(False)}, {"a": np.uint8(1)}
    )
    reference = weakref.ref(action)

    first[:] = 0
    del action
    gc.collect()

    batch = mr.AgentSampler(store).all()
    assert reference() is None
    assert [x.tolist() for x in (batch.obs, batch.action, batch.next_obs)] == [[[1, 2]], [[2, 2]], [[2, 4]]]
    assert (batch.reward.item(), batch.truncated.item()) == (4, True)


def fresh():
    seen, done = (
        spaces.Box(0, 255, (2,), np.uint8),
        {"a": spaces.Discrete(3, start=1), "b": spaces.Discrete(3, start=1)},
    )
    store = mr.Store(dict.fromkeys(done, seen), done, 2)
    good = {
        "actions": 1,
        "observations": np.ones(2, np.uint8),
        "rewards": 0.5,
        "terminations": False,
        "truncations": False,
    }
    step = {name: dict.fromkeys(done, value) for name, value in good.items()}
    store.begin(step["observations"])
    store.add(**step)
    return store, step


def contents(store):
    return [table.tobytes() for table in store.rings.tables.values()] + [store.rings.cursors.tobytes()]


BAD = {
    "observation": [[0.5, 1], [300, 1], [-1, 1], [np.nan, 1], np.ones(3, np.uint8), np.ones((1, 2), np.uint8),
                    1, None, "ab", [1, [2]], {"x": 1}],
    "action": [0, 4, 1.5, np.nan, [1, 2], None, "1", 2**70, 1j],
    "reward": [np.nan, np.inf, 1e39, [1, 2], None, "1", 1j, 10**400],
    "termination": [[False, False], 0.5, "no", np.zeros(2, bool)],
}  # fmt: skip


@pytest.mark.parametrize(
    ("field", "value"),
    [(field, value) for field, values in BAD.items() for value in values],
    ids=lambda x: repr(x)[:20],
)
def test_a_bad_value_is_refused_by_agent_and_field_and_nothing_changes(field, value):
    store, step = fresh()
    before = contents(store)

    with pytest.raises(ValueError, match=rf"{field} of 'b'.*Nothing was stored"):
        store.add(**{**step, f"{field}s": {**step[f"{field}s"], "b": value}})

    assert contents(store) == before
    store.add(**step)
    assert store.total_steps == 2


@pytest.mark.parametrize("part", ["actions", "observations", "rewards", "terminations", "truncations"])
def test_an_unknown_agent_is_refused(part):
    store, step = fresh()
    with pytest.raises(ValueError, match=f"{part} name 'z'"):
        store.add(**{**step, part: {**step[part], "z": step[part]["a"]}})


def test_add_outside_an_episode_and_a_wrong_lane_are_refused():
    store, step = fresh()
    with pytest.raises(ValueError, match="lane"):
        store.add(**step, lane=-1)
    store.add(**{**step, "truncations": {"a": True, "b": True}})
    for ends in ({}, step["terminations"]):
        with pytest.raises(ValueError, match="outside an episode"):
            store.add(**{**step, "terminations": ends})


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_an_action_must_be_finite_but_may_leave_its_box_and_an_observation_may_be_nan(dtype, value):
    store = mr.Store({"a": NUMBER}, {"a": spaces.Box(-1, 1, (2,), dtype)}, 5)
    store.begin({"a": np.nan})
    store.add({"a": [-9, 6e4]}, {"a": np.inf}, {"a": 0}, {}, {})
    with pytest.raises(ValueError, match=r"action of 'a'.*not finite"):
        store.add({"a": np.array([0, value], dtype)}, {"a": 0}, {"a": 0}, {}, {})


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64])
def test_each_element_of_a_discrete_action_is_checked_in_any_dtype(dtype):
    top, low = min(np.iinfo(dtype).max - 2, 2**40), max(np.iinfo(dtype).min, -5)
    store = mr.Store({"a": NUMBER}, {"a": spaces.MultiDiscrete([2, 2], dtype, start=[low, top - 1])}, 5)
    store.begin({"a": 0})
    store.add({"a": [low, top]}, {"a": 0}, {"a": 0}, {}, {})
    for action in ([low + 2, top], [low, top + 1]):
        with pytest.raises(ValueError, match=r"action of 'a'.*outside"):
            store.add({"a": action}, {"a": 0}, {"a": 0}, {}, {})


def test_state_and_extras_must_be_as_declared():
    store = numbers_store(state_space=NUMBER, extras={"p": NUMBER})
    step = ({"a": 0}, {"a": 0}, {"a": 0}, {}, {})
    with pytest.raises(ValueError, match="state is missing"):
        store.begin({"a": 0})
    store.begin({"a": 0}, state=1)
    for extras, problem in (
        ({}, "'p' of 'a' is in neither"),
        ({"p": 1, "q": 1}, "'q' of 'a' was not"),
        ({"p": [1, 2]}, r"'a' at \['p'\]"),
    ):
        with pytest.raises(ValueError, match=problem):
            store.add(*step, state=1, extras={"a": extras})
    with pytest.raises(ValueError, match="no state_space"):
        numbers_store().begin({"a": 0}, state=1)


def test_a_refused_first_begin_does_not_settle_the_masks():
    store = numbers_store()
    with pytest.raises(ValueError, match="action_mask of 'a'"):
        store.begin({"a": 0}, {"a": {"action_mask": [1, 1]}})

    assert mr.AgentSampler(live(store, [1, 2])).all().action_mask is None


def test_add_batch_stores_what_add_does():
    seen = {"a": NUMBER, "b": spaces.Dict(x=NUMBER), "c": NUMBER}
    options = {"lanes": 3, "state_space": NUMBER, "extras": {"p": NUMBER}}
    by_arrays, by_dicts = (mr.Store(seen, dict.fromkeys(seen, spaces.Discrete(2)), 15, **options) for _ in range(2))
    random = np.random.default_rng(0)

    def grouped(values, wrap=lambda x: x):
        return [values[:, [0, 2]], wrap(values[:, [1]])]

    def named(values, present):
        return {agent: value for agent, value, here in zip(seen, values, present, strict=True) if here}

    for _ in range(60):
        lanes = random.permutation(3)[:2]
        obs, rewards, extra, state = *random.random((3, 2, 3)), random.random(2)
        actions, masks, ends = (
            random.integers(2, size=(2, 3)),
            random.integers(2, size=(2, 3, 2)),
            random.random((2, 2, 3)) < 0.2,
        )
        alive = np.array([by_dicts.rings.alive(lane) for lane in lanes], bool)
        present, steps = alive | (random.random((2, 3)) < 0.5), alive.any(1).all()
        shared = {"action_masks": grouped(masks), "state": state, "present": present, "lanes": lanes}
        arrays = grouped(obs, lambda x: {"x": x})
        if steps:
            by_arrays.add_batch(
                grouped(actions), arrays, rewards, *ends, extras=[{"p": p} for p in grouped(extra)], **shared
            )
        else:
            by_arrays.begin_batch(arrays, **shared)
        for i, lane in enumerate(lanes):
            frames = named([obs[i, 0], {"x": obs[i, 1]}, obs[i, 2]], present[i])
            infos = named([{"action_mask": m, "p": p} for m, p in zip(masks[i], extra[i], strict=True)], [1] * 3)
            parts = [named(values[i], present[i]) for values in (actions, rewards, *ends)]
            if steps:
                by_dicts.add(parts[0], frames, *parts[1:], infos, state=state[i], lane=lane)
            else:
                by_dicts.begin(frames, infos, state=state[i], lane=lane)

    assert len(by_arrays) > 0 and contents(by_arrays) == contents(by_dicts)


def test_one_bad_lane_refuses_the_whole_batch():
    store, zeros = numbers_store(["a", "b"], lanes=2), np.zeros((2, 2), int)
    store.begin_batch(zeros)
    before = contents(store)
    for change, problem in (
        ({"actions": [[0, 0], [0, 3]]}, "action of 'b'"),
        ({"rewards": [[0, 0], [np.nan, 0]]}, "reward of 'a'"),
        ({"observations": [0, 0]}, "observation of 'a', 'b' has shape"),
        ({"present": [[1, 1], [1, 0]]}, "observation of 'b' is missing"),
        ({"lanes": [1, 1]}, "lanes"),
        ({"lanes": [0, 2]}, "lanes"),
    ):
        with pytest.raises(ValueError, match=problem):
            store.add_batch(
                **dict.fromkeys(["actions", "observations", "rewards", "terminations", "truncations"], zeros) | change
            )
        assert contents(store) == before


@pytest.mark.parametrize("turn_based", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_episodes_are_those_that_have_ended_and_are_wholly_held(seed, turn_based):
    play = RandomPlay(seed, [("vector", "box")] * 3, ending=0.5, capacity=40, lanes=2, turn_based=turn_based).run(90)
    log, episodes = play.log, {}
    for life in sorted(log.lives, key=lambda life: (life.lane, life.episode, log.agents.index(life.agent))):
        episodes.setdefault((life.lane, life.episode), []).append(life)
    whole = [
        [(life.agent, life.r, life.end, np.stack(life.o).tolist()) for life in lives if life.T]
        for lives in episodes.values()
        if all(life.end and log.holds(life, 0) for life in lives) and any(life.T for life in lives)
    ]

    walked = [
        [
            (x.agent, x.reward.tolist(), "terminated" if x.terminated else "truncated", x.obs.tolist())
            for x in episode.lives
        ]
        for episode in play.store.episodes()
    ]

    # A turn-based store cannot tell whether an agent took part in an episode older than its oldest row.
    assert [episode for episode in whole if episode in walked] == walked
    assert turn_based or walked == whole
    assert walked[-1:] == whole[-1:] or not walked


def test_a_compressed_store_is_smaller_and_says_that_it_has_no_obs_view():
    frames = np.zeros((300, 84, 84), np.uint8) + np.arange(300, dtype=np.uint8)[:, None, None]
    plain, packed = (
        live(numbers_store(seen=spaces.Box(0, 255, (84, 84), np.uint8), compress=c), frames) for c in (False, True)
    )

    assert packed.nbytes < plain.nbytes / 10 and packed.reward.shape == (1, 100)
    with pytest.raises(AttributeError, match="compressed"):
        _ = packed.obs


def test_repr_is_a_summary():
    assert repr(one_life([1, 2, 3], agents=["a", ("b", 1)])) == (
        "Store(2 steps, capacity 100, 1 lane, 4.8 kB)\n  'a', ('b', 1): obs float32, action Discrete(3)"
    )


def test_importing_the_package_imports_neither_torch_nor_ray():
    code = (
        "import sys, marl_replay, marl_replay.buffers, marl_replay.export, marl_replay.distributed, marl_replay.cli\n"
    )
    subprocess.run(
        [sys.executable, "-c", code + "assert not {'torch', 'ray', 'minari'} & set(sys.modules)"], check=True
    )
