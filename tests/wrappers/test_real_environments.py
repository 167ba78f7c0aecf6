"""Every environment that installs, through each API that it has, against a log of what it returned.

Atari is left out: its ROMs do not come with the package.
"""

import gymnasium
import pytest
import supersuit
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import api_test, parallel_api_test, parallel_seed_test, seed_test
from pettingzoo.test.example_envs import generated_agents_env_v0, generated_agents_parallel_v0

import marl_replay as mr
from envs import BitFlipping, Counting, TwoStep
from marl_replay.environments import make, pettingzoo_ids
from tests.compare import Comparison, compare_samplers
from tests.optional import TAXI
from tests.play import reached
from tests.reference import Log
from tests.wrappers.logs import play_aec, play_parallel, play_single

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

OPTIONS = {"history": 2, "n_step": 3, "gamma": 0.9, "prev_action": True, "seed": 0}
SHORT = {"butterfly": {"max_cycles": 7}, "sisl": {"max_cycles": 7}, "mpe": {"max_cycles": 5}}


def ids(api):
    takes_turns = [name for name in pettingzoo_ids(api) if name.startswith("classic/") and "/rps" not in name]
    names = [name for name in pettingzoo_ids(api) if api == "aec" or name not in takes_turns]
    return [name for name in names if not name.startswith("atari/")]


def make_short(api, name):
    options = SHORT.get(name.split("/")[0], {})
    if "pistonball" in name:
        env = make(name, api, n_pistons=4, **options)
        return supersuit.resize_v1(supersuit.color_reduction_v0(env, mode="full"), 32, 32)
    return make(name, api, **options)


def recorded(env, play, steps, **options):
    env = mr.record(env, **options)
    log = Log(env.store)
    play(env, log, steps)
    return env.store, log


@pytest.mark.parametrize("name", ids("parallel"))
def test_parallel(name):
    state = name.startswith("mpe") or "pursuit-v6" in name
    compare_samplers(*recorded(make_short("parallel", name), play_parallel, 19, capacity=17, state=state), **OPTIONS)


@pytest.mark.parametrize("name", ids("aec"))
def test_aec(name):
    env = make_short("aec", name)
    turns = 150 if name.startswith("classic") else 18 * len(env.possible_agents)
    compare_samplers(*recorded(env, play_aec, turns, capacity=15, state=name.startswith("mpe")), **OPTIONS)


@pytest.mark.parametrize(("api", "play", "steps"), [("parallel", play_parallel, 400), ("aec", play_aec, 1500)])
def test_knights_and_archers_who_die_one_by_one(api, play, steps):
    pace = "spawn_rate" if "butterfly/knights_archers_zombies-v10" in ids(api) else "spawn_delay"
    env = make("knights_archers_zombies", api, max_zombies=30, **{pace: 2})
    store, log = recorded(env, play, steps, capacity=130)

    lengths = [{life.T for life in log.lives if life.episode == e} for e in log.episode.values() for e in range(1, e)]
    assert any(len(own) > 1 for own in lengths)
    compare_samplers(store, log, **OPTIONS)


def test_walkers_who_fall():
    env = make("sisl/multiwalker", "parallel")
    store, log = recorded(env, play_parallel, 200, capacity=150, state=True)

    assert store.terminated.any()
    compare_samplers(store, log, **OPTIONS)


def test_hundreds_of_agents():
    from magent2.environments import battle_v4

    store, log = recorded(battle_v4.parallel_env(max_cycles=2), play_parallel, 3, capacity=4)

    assert len(store.agents) == 162
    Comparison(store, log, "joint", n_step=2).check(draws=2)


def test_a_frame_stack_that_reuses_its_array():
    env = supersuit.frame_stack_v2(make_short("parallel", "mpe/simple_spread"), 3)
    compare_samplers(*recorded(env, play_parallel, 12, capacity=20), **OPTIONS)


@pytest.mark.parametrize(
    "name", ["CartPole-v1", "Pendulum-v1", TAXI, "Blackjack-v1", "gymnasium_robotics:PointMaze_UMaze-v3"]
)
def test_gymnasium(name):
    store, log = recorded(gymnasium.make(name, max_episode_steps=14), play_single, 60, capacity=40)

    compare_samplers(store, log, **OPTIONS)
    assert mr.AgentSampler(store).agents == ["agent_0"]
    if "Maze" in name:
        hindsight = mr.Hindsight(gymnasium.make(name).unwrapped.compute_reward, terminated_fn=reached)
        compare_samplers(store, log, hindsight=hindsight, **OPTIONS)


@pytest.mark.parametrize(
    ("build", "play"),
    [(generated_agents_parallel_v0.parallel_env, play_parallel), (generated_agents_env_v0.env, play_aec)],
)
def test_an_environment_without_possible_agents_needs_their_names(build, play):
    def seeded():
        env, reset = build(), None
        reset, env.reset = env.reset, lambda seed=None, options=None: reset(seed=1)
        env.reset()
        return env

    env = seeded()
    with pytest.raises(ValueError, match=r"no possible_agents.*agents="):
        mr.record(env, capacity=50)

    compare_samplers(*recorded(env, play, 40, capacity=50, agents=list(env.agents)), n_step=2)


def delayed(env):
    return mr.delay_observations(mr.record(env, capacity=100), 2, history=2)


@pytest.mark.parametrize("wrap", [lambda env: mr.record(env, capacity=100), delayed], ids=["recorded", "delayed"])
def test_the_wrappers_pass_the_libraries_own_checks(wrap):
    for name in ("mpe/simple_speaker_listener", "butterfly/knights_archers_zombies"):
        parallel_api_test(wrap(make_short("parallel", name)), num_cycles=30)
        parallel_seed_test(lambda name=name: wrap(make_short("parallel", name)), num_cycles=20)
    for name in ("classic/tictactoe", "classic/texas_holdem_no_limit", "mpe/simple_spread"):
        api_test(wrap(make_short("aec", name)), num_cycles=30)
        seed_test(lambda name=name: wrap(make_short("aec", name)), num_cycles=20)
    for name in ("CartPole-v1", "Pendulum-v1"):
        check_env(wrap(gymnasium.make(name)), skip_render_check=True)


@pytest.mark.parametrize(
    "env", [BitFlipping(3, 4), TwoStep(), Counting(deaths={"agent_0": 1}, joins={"agent_2": 2})], ids=str
)
def test_our_own_environments_follow_the_parallel_api(env):
    parallel_api_test(env, num_cycles=30)
    compare_samplers(*recorded(env, play_parallel, 12, capacity=30), **OPTIONS)
