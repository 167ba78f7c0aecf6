"""Environments as people write them, where that is not as the PettingZoo API has it."""

import gymnasium
import ml_dtypes
import numpy as np
import pytest
from gymnasium import spaces

import marl_replay as mr
from envs import Counting
from tests.optional import tensor, torch
from tests.play import NUMBER, numbers_store
from tests.wrappers.scripted import Scripted, play, steps_of
from tests.wrappers.test_recorders import Turns

pytestmark = pytest.mark.filterwarnings("error")
FIRST, SECOND, PAY = {"a": 1, "b": 10}, {"a": 2, "b": 20}, {"a": 1, "b": -1}


def play_turns(inner):
    env = mr.record(inner, capacity=50)
    env.reset()
    for _ in env.agent_iter():
        env.step(None if env.last()[2] else 1)
    return env.store


class PaysOnlyIntoLast(Turns):
    def step(self, action):
        super().step(action)
        self.rewards = dict.fromkeys(self.rewards, 0)


GAME = [("A", 1, {}), ("B", 2, {"A": 1}), ("A", 3, {"A": 1, "B": 2})]


def test_a_game_that_never_pays_into_rewards_is_stored_as_last_shows_it():
    store = play_turns(PaysOnlyIntoLast(GAME))

    assert mr.AgentSampler(store, ["A", "B"]).all().reward.tolist() == [1, 1, 2]


def test_where_last_disagrees_with_rewards_these_are_stored_with_one_warning():
    class Doubles(Turns):
        def last(self, observe=True):
            seen, reward, ends, *rest = super().last(observe)
            return seen, reward * (1 + ends), ends, *rest

    with pytest.warns(UserWarning, match=r"paid 'A' 1 .* shows 2") as caught:
        store = play_turns(Doubles(GAME))

    assert len(caught) == 1 and mr.AgentSampler(store, ["A", "B"]).all().reward.tolist() == [1, 1, 2]


def test_in_a_game_all_flags_everyone_and_the_dead_need_no_observation():
    inner = Turns(GAME)
    env = mr.record(inner, capacity=50)
    env.reset()
    env.step(0), env.step(0)
    inner.script, inner.observe = [*GAME, ("B", 0, {})], lambda agent: None
    inner.terminations["__all__"] = True
    env.step(0)

    assert steps_of(env.store, "A")[-1] == (3, 1, 0, 0) and steps_of(env.store, "B") == [(2, 2, 0, 0)]


@pytest.mark.parametrize("turn_based", [False, True])
@pytest.mark.parametrize("through", ["recorder", "add"])
@pytest.mark.parametrize(("which", "discount"), [(0, 0), (1, 0.5)], ids=["terminations", "truncations"])
def test_all_flags_every_living_agent(which, discount, through, turn_based):
    flags = [{"a": False, "b": False, "__all__": False} for _ in range(2)]
    flags[which]["__all__"] = np.True_
    if through == "recorder":
        store = play(Scripted(FIRST, ("ab", SECOND, PAY, *flags)), turn_based=turn_based)
    else:
        store = numbers_store("ab", turn_based=turn_based)
        store.begin(FIRST)
        store.add({"a": 0, "b": 0}, SECOND, PAY, *flags)

    assert steps_of(store, "a") == [(1, 1, 2, discount)] and steps_of(store, "b") == [(10, -1, 20, discount)]
    assert len(list(store.episodes())) == 1


def test_an_agent_may_be_named_all():
    store = numbers_store(["a", "__all__"])
    store.begin({"a": 1, "__all__": 1})
    store.add({"a": 0, "__all__": 0}, {"a": 2, "__all__": 2}, {"a": 0, "__all__": 0}, {"__all__": True}, {})

    assert store.terminated[:, 0].tolist() == [False, True]


@pytest.mark.parametrize("seen", [float, np.float32, np.array], ids=["cast", "scalar", "fast path"])
def test_an_agent_that_leaves_without_a_flag_is_truncated_with_one_warning(seen):
    second = {agent: seen(np.float32(value)) for agent, value in SECOND.items()}
    inner = Scripted(FIRST, ("a", second, PAY, {}, {}), ("", {"a": 3}, {"a": 4}, {}, {}))

    with pytest.warns(UserWarning, match="'b' left.*terminations or truncations.*turn_based=True") as caught:
        store = play(inner)

    assert len(caught) == 1 and mr.JointSampler(store).all().truncated.tolist() == [[False, True], [True, False]]


def test_an_agent_that_is_not_asked_is_refused_with_advice():
    with pytest.raises(ValueError, match=r"observation of 'b' is missing.*turn_based=True"):
        play(Scripted(FIRST, ("ab", {"a": 2}, PAY, {}, {})))


@pytest.mark.parametrize("seen", [{"a": 2}, {"a": 2, "b": None}])
@pytest.mark.parametrize("turn_based", [False, True])
def test_a_termination_needs_no_observation(seen, turn_based):
    store = play(Scripted(FIRST, ("a", seen, PAY, {"b": True}, {})), turn_based=turn_based)

    assert steps_of(store, "b") == [(10, -1, 0, 0)] and steps_of(store, "a") == [(1, 1, 2, 0.5)]


def test_a_truncation_still_needs_an_observation():
    with pytest.raises(ValueError, match="observation of 'b' is missing"):
        play(Scripted(FIRST, ("a", {"a": 2}, PAY, {}, {"b": True})))


def test_in_add_batch_an_agent_that_terminates_need_not_be_present():
    store, dies = numbers_store("ab"), np.array([[False, True]])
    store.begin_batch([[1, 10]])
    with pytest.raises(ValueError, match="observation of 'b' is missing"):
        store.add_batch([[0, 0]], [[2, 99]], [[1, -1]], dies & False, dies, present=~dies)
    store.add_batch([[0, 0]], [[2, 99]], [[1, -1]], dies, dies & False, present=~dies)

    assert steps_of(store, "b") == [(10, -1, 0, 0)]


@pytest.mark.parametrize(
    ("space", "wrap"),
    [
        (NUMBER, lambda value: value),
        (spaces.Dict(x=NUMBER), lambda value: {"x": value}),
        (spaces.Dict(observation=NUMBER), lambda value: value),
    ],
)
def test_a_mask_beside_what_the_space_declares_is_the_action_mask(space, wrap):
    def seen(value, mask):
        return {"a": {"observation": wrap(value), "action_mask": mask}}

    inner = Scripted(seen(1, [0, 1, 1]), ("a", seen(2, [1, 0, 0]), {"a": 0}, {}, {}), seen=space)
    env = mr.delay_observations(mr.record(inner, capacity=50), 0)
    env.reset()
    shown, *_, infos = env.step({"a": 1})

    batch = mr.AgentSampler(env.store, "a").all()
    assert (batch.vector("obs").tolist(), batch.vector("next_obs").tolist()) == ([[1]], [[2]])
    assert (batch.action_mask.tolist(), batch.next_action_mask.tolist()) == ([[0, 1, 1]], [[1, 0, 0]])
    assert shown["a"].tolist() == [2] and infos["a"]["action_mask"] == [1, 0, 0]


@pytest.mark.parametrize("space", [NUMBER, spaces.Box(0, 1, (3,))])
def test_any_other_dict_for_an_array_is_called_a_dict(space):
    with pytest.raises(ValueError, match=r"observation of 'a' is a dict with the keys \['pixels'\]"):
        numbers_store(seen=space).begin({"a": {"pixels": 1}})


@pytest.mark.parametrize("vector", [[1, 2], np.ones(2), tensor([1.0, 1.0])], ids=["list", "array", "tensor"])
def test_a_reward_vector_is_refused_with_advice(vector):
    advice = r"reward of '[aA]' has shape .*2,?\), but a reward is one number.*extras="
    store = numbers_store()
    store.begin({"a": 1})

    for record in (
        lambda: play(Scripted({"a": 1}, ("a", {"a": 2}, {"a": vector}, {}, {}))),
        lambda: play(Scripted({"a": 1}, ("a", {"a": 2}, {"a": vector}, {}, {})), turn_based=True),
        lambda: store.add_batch([[0]], [[2]], np.array([[vector]]), [[False]], [[False]]),
    ):
        with pytest.raises(ValueError, match=advice):
            record()


def of_old_gym(kind, **attributes):
    """`gym` has classes of the same names, which are not Gymnasium's. Its older ones lack `start`."""
    return type(kind, (), {"__module__": "gym.spaces", **attributes})()


def test_the_spaces_of_the_old_gym_package_are_accepted(tmp_path):
    box = of_old_gym("Box", low=np.zeros(2), high=np.ones(2), shape=(2,), dtype=np.dtype("f4"))
    parts = {
        "box": box,
        "pair": of_old_gym("Tuple", spaces=(of_old_gym("Discrete", n=3, dtype=np.dtype("i8")), box)),
        "bits": of_old_gym("MultiBinary", n=2, dtype=np.dtype("i1")),
        "dials": of_old_gym("MultiDiscrete", nvec=np.array([2, 3]), dtype=np.dtype("i8")),
    }
    unit = spaces.Box(0, 1, (2,))
    wanted = spaces.Dict(
        box=unit,
        pair=spaces.Tuple([spaces.Discrete(3), unit]),
        bits=spaces.MultiBinary(2),
        dials=spaces.MultiDiscrete([2, 3]),
    )
    seen = {"a": wanted.sample()}
    inner = Scripted(seen, ("a", seen, {"a": 1}, {}, {}), seen=of_old_gym("Dict", spaces=parts))

    play(inner).save(tmp_path)

    store = mr.Store.load(tmp_path)
    assert store.observation_spaces["a"] == wanted and len(store) == 1
    assert mr.delay_observations(inner, 0).observation_space("a").shape == (gymnasium.spaces.flatdim(wanted),)
    assert mr.Store({"a": box}, {"a": box}, 9, state_space=box, extras={"x": box}).extra_spaces["x"] == unit


def test_infos_as_a_list_are_refused():
    store, seen = numbers_store(extras={"x": NUMBER}), np.array(1, np.float32)
    plain = numbers_store()
    for own in (store, plain):
        with pytest.raises(ValueError, match="infos must be a dict by agent, but is a list"):
            own.begin({"a": seen}, [{}])
        own.begin({"a": seen})
        with pytest.raises(ValueError, match="infos must be a dict by agent"):
            own.add({"a": 0}, {"a": seen}, {"a": 0}, {}, {}, [{}])
    with pytest.raises(ValueError, match="info of 'a' must be a dict"):
        store.add({"a": 0}, {"a": seen}, {"a": 0}, {}, {}, {"a": [1]})

    assert len(store) == len(plain) == 0


@pytest.mark.parametrize("masked", [np.ma.masked, np.ma.array([1], mask=True), [np.ma.masked]])
@pytest.mark.parametrize(("position", "field"), enumerate(["action", "observation", "reward", "termination"]))
def test_a_masked_value_is_refused(position, field, masked):
    store, step = numbers_store(), [{"a": np.ma.array(0)} for _ in range(5)]
    store.begin({"a": 1})

    with pytest.raises(ValueError, match=f"{field} of 'a' .*masked"):
        store.add(*step[:position], {"a": masked}, *step[position + 1 :])
    store.add(*step)

    assert len(store) == 1


@pytest.mark.parametrize("library", [ml_dtypes, torch])
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn"])
def test_short_floats_are_numbers(name, library):
    """JAX's are those of ml_dtypes."""

    def short(value):
        dtype = getattr(library, name)
        return torch.tensor(value).to(dtype) if library is torch else np.array(value, dtype)

    store = numbers_store()
    store.begin({"a": short(1.0)})
    store.add({"a": short(2.0)}, {"a": short(3.0)}, {"a": short(0.5)}, {}, {})
    sampler = mr.AgentSampler(store, priority=mr.Priority(alpha=1, epsilon=0))
    sampler.update_priorities([0], short([4.0]))

    assert steps_of(store, "a") == [(1, 0.5, 3, 0.5)] and sampler.priorities([0]).tolist() == [4]


def test_a_final_reward_that_only_the_closing_turn_shows_is_stored():
    class OwnLast(Turns):
        def last(self, observe=True):
            seen, _, ends, *rest = super().last(observe)
            return seen, {"A": 1, "B": -1, "C": 0}[self.agent_selection] * ends, ends, *rest

    store = play_turns(OwnLast([("A", 1, {}), ("B", 2, {})]))

    assert mr.AgentSampler(store, ["A", "B"]).all().reward.tolist() == [1, -1]


def test_in_a_game_the_masks_of_those_who_move_later_are_stored_too():
    inner = Turns(GAME)
    masks = {"A": [0, 1], "B": [0, 1, 2], "C": [1, 0]}
    inner.action_space = lambda agent: spaces.MultiBinary(3) if agent == "B" else spaces.Discrete(2)
    inner.observe = lambda agent: {"observation": 1, "action_mask": masks[agent]}
    env = mr.record(inner, capacity=9)
    env.reset()
    env.step(1)

    assert mr.AgentSampler(env.store, "B").latest().action_mask.tolist() == [0, 1, 2]


def test_a_mask_that_the_store_has_no_place_for_gets_a_warning():
    store = mr.Store(dict.fromkeys("ab", NUMBER), {"a": spaces.Discrete(2), "b": spaces.MultiBinary(2)}, 9)
    store.begin({"a": 1}, {"a": {"action_mask": [0, 1]}})

    with pytest.warns(UserWarning, match="action_mask of 'b' is not stored"):
        store.add({"a": 1}, SECOND, PAY, {}, {}, {"b": {"action_mask": [0, 2]}})


@pytest.mark.parametrize("kind", ["parallel", "at different times", "single"])
@pytest.mark.parametrize(
    ("method", "cut", "problem"),
    [
        ("reset", 0, r"reset\(\) must return \(observation, info\), but returned a (dict|ndarray)"),
        ("step", slice(4), r"step\(\) must return \(observation, reward, .*, info\), but returned 4 values"),
    ],
)
def test_an_environment_that_returns_too_little_is_told_what_is_missing(kind, method, cut, problem):
    env = gymnasium.make("MountainCar-v0").unwrapped if kind == "single" else Counting(agents=2)
    whole = getattr(env, method)
    setattr(env, method, lambda *arguments, **options: whole(*arguments, **options)[cut])
    recorder = mr.record(env, 10, turn_based=kind == "at different times")

    with pytest.raises(ValueError, match=problem):
        recorder.reset()
        recorder.step(0 if kind == "single" else dict.fromkeys(env.agents, 0))

    assert len(recorder.store) == 0
