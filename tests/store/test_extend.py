import dataclasses
import threading

import numpy as np
import pytest
from gymnasium import spaces

import marl_replay as mr
from tests.play import NUMBER, live, numbers_store, one_life


def lives(store):
    return [(episode.lane, *episode["a"].obs.tolist(), episode["a"].terminated) for episode in store.episodes()]


def three_episodes():
    """The last is open."""
    return live(live(one_life([1, 2, 3, 4], ends="terminated"), [5, 6], ends="truncated"), [7, 8])


def test_each_episode_goes_to_the_emptiest_lane_without_an_open_life():
    source = three_episodes()
    store = live(numbers_store(lanes=3), [0], lane=0)

    assert store.extend(source) == 5

    assert lives(store) == [(1, 1, 2, 3, 4, True), (2, 5, 6, False), (2, 7, 8, False)]
    assert source.rings.alive(0) == store.rings.alive(0) == [1], "open lives go on"


def test_episodes_can_be_filtered_and_a_store_extended_by_itself():
    source = three_episodes()
    store = numbers_store()

    assert store.extend(episode for episode in source.episodes() if episode["a"].terminated) == 3
    assert store.extend(store) == 3 and store.extend(store.episodes()) == 6 and store.extend([]) == 0
    assert lives(store) == [(0, 1, 2, 3, 4, True)] * 4


def test_an_episode_whose_start_is_gone_is_left_out_with_a_warning():
    source = live(one_life([1, 2, 3, 4], ends="terminated", capacity=5), [5, 6], ends="truncated")
    store = numbers_store()

    with pytest.warns(UserWarning, match="2 of its 3 steps") as caught:
        assert store.extend(source) == 1

    assert lives(store) == [(0, 5, 6, False)] and caught[0].filename == __file__


def test_a_copy_that_overwrites_itself_warns():
    store = numbers_store(capacity=5)

    with pytest.warns(UserWarning, match="needs a capacity of 8") as caught:
        assert store.extend(three_episodes()) == 5

    assert lives(store) == [(0, 5, 6, False), (0, 7, 8, False)] and caught[0].filename == __file__


@pytest.mark.parametrize("as_episodes", [False, True])
def test_an_extra_that_the_source_lacks_is_filled_or_refused(as_episodes):
    source = mr.Store.from_arrays(
        [1.0], [0], [0], [1], extras={"kept": [4], "dropped": [5]}, action_space=spaces.Discrete(3)
    )
    store = numbers_store(["agent_0"], extras={"kept": NUMBER, "expert": spaces.MultiBinary(2)})
    given = list(source.episodes()) if as_episodes else source

    with pytest.raises(ValueError, match="lacks the extra 'expert' of 'agent_0'"):
        store.extend(given)
    store.extend(given, fill={"expert": [0, 1], "kept": 9})

    extras = mr.AgentSampler(store).all().extras
    assert (extras["kept"].tolist(), extras["expert"].tolist()) == ([4], [[0, 1]])


def with_bad_last_life(**changes):
    first, second = three_episodes().episodes()
    return [first, mr.Episode(0, (dataclasses.replace(second["a"], **changes),))]


@pytest.mark.parametrize(
    ("options", "source", "message"),
    [
        ({}, lambda: one_life([1, 2], agents=["z"]), "The source has 'z'"),
        ({"seen": spaces.Box(0, 1, (2,))}, three_episodes, "observation of 'a' has rows of shape"),
        ({"turn_based": True}, three_episodes, "turn_based=False"),
        ({"state_space": NUMBER}, three_episodes, "state of 'a' is missing in the source"),
        ({}, lambda: with_bad_last_life(action=np.array([7])), "action of 'a' holds 7"),
        ({}, lambda: with_bad_last_life(reward=np.array([np.nan])), "reward of 'a' is nan"),
        ({}, lambda: with_bad_last_life(obs=np.zeros(1)), r"observation of 'a' has shape \(1,\)"),
    ],
)
def test_a_source_that_does_not_fit_is_refused_before_anything_is_stored(options, source, message):
    store = numbers_store(**options)

    with pytest.raises(ValueError, match=message):
        store.extend(source())

    assert not store.rings.started


def test_a_list_of_stores_is_refused():
    with pytest.raises(TypeError, match=r"takes one Store, .* but got an iterable with a Store"):
        numbers_store().extend([three_episodes()])


def test_it_is_refused_if_every_lane_has_an_open_life_or_masks_would_be_lost():
    store = one_life([1, 2])
    masked = numbers_store()
    masked.begin({"a": 0}, {"a": {"action_mask": [1, 0, 0]}})
    masked.add({"a": 0}, {"a": 0}, {"a": 0}, {}, {})

    with pytest.raises(ValueError, match="Every lane has an open episode"):
        store.extend(three_episodes())
    store.end()
    with pytest.raises(ValueError, match="The source has an action_mask of 'a'"):
        store.extend(masked)


def test_a_sampler_that_was_built_before_sees_the_copy_and_gives_it_priorities():
    store = numbers_store()
    sampler = mr.AgentSampler(store, priority=mr.Priority())

    store.extend(three_episodes())

    assert sampler.priorities(sampler.indices()).tolist() == [1] * 5
    assert sampler.rollout().obs.tolist() == [[1, 2, 3, 5, 7]]


@pytest.mark.filterwarnings("ignore:The source has episodes", "ignore:The copy overwrites")
def test_two_stores_can_be_extended_with_each_other_at_the_same_time():
    stores = [one_life([1, 2], ends="terminated", capacity=20) for _ in range(2)]

    def work(store, other):
        for _ in range(50):
            store.extend(other)

    threads = [threading.Thread(target=work, args=pair, daemon=True) for pair in (stores, stores[::-1])]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)

    assert not any(thread.is_alive() for thread in threads) and list(map(len, stores)) == [10, 10]
