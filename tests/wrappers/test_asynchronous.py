"""Parallel environments whose agents act at different times."""

import numpy as np
import pytest
from gymnasium import spaces

import marl_replay as mr
from envs import TrafficLights
from tests.compare import compare_samplers
from tests.reference import Log
from tests.wrappers.scripted import Scripted, play, steps_of
from tests.wrappers.test_delay import Watch

DURATION = {"duration": spaces.Box(0, 99, (), np.int32)}
FIRST = {"a": 1, "b": 10}


@pytest.mark.parametrize(
    ("listed", "between"), [("a", {}), ("ab", {}), ("a", {"b": 99})], ids=["neither", "listed", "shown"]
)
def test_a_step_runs_to_the_next_time_that_the_agent_is_asked(listed, between):
    inner = Scripted(
        FIRST,
        (listed, {"a": 2, **between}, {"a": 1, "b": 1}, {}, {}),
        (listed, {"a": 3, **between}, {"a": 1}, {}, {}),
        ("ab", {"a": 4, "b": 20}, {"a": 1, "b": 4}, {}, {}),
        ("", {"a": 5, "b": 30}, {"a": 1, "b": 8}, {"a": True}, {"b": True}),
    )

    store = play(inner, turn_based=True, extras=DURATION)

    assert steps_of(store, "b") == [(10, 5, 20, 0.5), (20, 8, 30, 0.5)]
    assert mr.AgentSampler(store, "b").all().extras["duration"].tolist() == [3, 1]
    assert steps_of(store, "a") == [(1, 1, 2, 0.5), (2, 1, 3, 0.5), (3, 1, 4, 0.5), (4, 1, 5, 0)]


def test_a_move_that_a_time_limit_cuts_off_unseen_is_no_step_and_the_others_go_on():
    inner = Scripted(
        FIRST,
        ("ab", {"a": 2, "b": 20}, {}, {}, {}),
        ("a", {"a": 3}, {"b": 7}, {}, {"b": True}),
        ("ab", {"a": 4, "b": 50}, {}, {}, {}),
        ("", {"a": 5, "b": 60}, {}, {"__all__": True}, {}),
    )

    (episode,) = play(inner, turn_based=True).episodes()

    lives = [(life.obs.tolist(), life.terminated) for life in episode.lives]
    assert lives == [([1, 2, 3, 4, 5], True), ([10, 20], False), ([50, 60], True)]


def test_an_agent_that_is_asked_must_act():
    env = mr.record(Scripted(FIRST), capacity=9, turn_based=True)
    env.reset()

    with pytest.raises(ValueError, match=r"action of 'b' is missing, though it is in env\.agents"):
        env.step({"a": 0})


def test_traffic_lights_in_two_lanes_against_a_log():
    store = mr.Store.for_env(TrafficLights(), 60, lanes=2, turn_based=True, state=True, extras=DURATION)
    log, random = Log(store), np.random.default_rng(0)
    for lane in (0, 1, 0, 1, 0):
        env = mr.record(TrafficLights(), store=store, lane=lane)
        log.begin(env.reset()[0], state=env.state(), lane=lane)
        actions, paid = {}, {}
        while env.agents:
            actions |= (new := {agent: int(random.integers(3)) for agent in env.agents})
            paid |= {agent: [] for agent in new}
            seen, rewards, *flags, _ = env.step(new)
            paid = {agent: [*paid[agent], rewards[agent]] for agent in paid}
            extras = {agent: {"duration": len(paid[agent])} for agent in seen}
            totals = {agent: sum(paid[agent]) for agent in seen}
            log.add(actions, seen, totals, *flags, state=env.state(), extras=extras, lane=lane)

    compare_samplers(store, log, history=2, n_step=2)


def test_a_delay_counts_the_agents_own_actions():
    watch = Watch(TrafficLights(), {"delay": 2, "history": 2}, turn_based=True)
    seen, _ = watch.env.reset()
    while True:
        for agent, observation in seen.items():
            watch.see(agent, observation, over=not watch.env.agents)
        if not watch.env.agents:
            break
        seen = watch.env.step({agent: int(seen[agent].sum()) % 3 for agent in watch.env.agents})[0]

    watch.check()


def test_an_episode_that_ends_without_flags_is_truncated_with_a_warning():
    inner = Scripted(FIRST, ("", {}, {"a": 1, "b": None}, {}, {}), ("", {"a": 2, "b": 20}, {"a": 3, "b": 5}, {}, {}))

    with pytest.warns(UserWarning, match="'a', 'b' has no flag"):
        store = play(inner, turn_based=True)

    assert steps_of(store, "a") == [(1, 4, 2, 0.5)] and steps_of(store, "b") == [(10, 5, 20, 0.5)]
