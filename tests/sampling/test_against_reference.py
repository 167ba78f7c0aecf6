"""All options at once, on tiny stores that wrap many times."""

import math
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import marl_replay as mr
from marl_replay.sampling import fetching
from tests.compare import Comparison
from tests.play import DONE, SEEN, RandomPlay, goal_reward, reached

KINDS = st.tuples(st.sampled_from(sorted(SEEN)), st.sampled_from(sorted(DONE)))
WAYS_TO_CHOOSE = [{}, {"priority": mr.Priority()}, {"selector": mr.Recent(2)}, {"selector": mr.Shuffled()}]


def packing(is_on):
    """Episodes of any size are packed where they can be, or none."""
    return mock.patch.object(fetching, "_LEAST_PACKED_NBYTES", 0 if is_on else math.inf)


@st.composite
def cases(draw, kind, goals):
    count, lanes, block = (
        draw(st.integers(1, 3)),
        draw(st.integers(1, 3)),
        draw(st.sampled_from([8, 2, 3, 5, 13, 40])),
    )
    # Agents may agree in their observations, their actions, both or neither.
    alike, first = [kind == "agent" or draw(st.booleans()) for _ in range(2)], draw(KINDS)
    kinds = [tuple(first[i] if alike[i] else own for i, own in enumerate(draw(KINDS))) for _ in range(count)]
    play = RandomPlay(
        draw(st.integers(0, 2**32)),
        kinds,
        masks=draw(st.sampled_from([None, "obs", "infos"])),
        goals=goals,
        state=draw(st.sampled_from([False, True, "large"])),
        extras=draw(st.sampled_from([False, True, "large"])),
        ending=draw(st.sampled_from([0.2, 0.05, 0.9])),
        capacity=lanes * block,
        lanes=lanes,
        turn_based=kind != "joint" and draw(st.booleans()),
        compress=draw(st.booleans()),
    )
    agents = draw(st.permutations(play.agents))[: count - draw(st.integers(0, count - 1))]
    history = draw(st.none() | st.integers(1, min(block, 4)))
    delays = st.integers(0, min(block - (history or 1), 3))
    by_agent = st.nothing() if kind == "agent" else st.fixed_dictionaries(dict.fromkeys(agents, delays))
    options = {
        "history": history,
        "padding": draw(st.sampled_from(["zeros", "repeat"])),
        "n_step": draw(st.sampled_from([1, 1, 2, 3, 50])),
        "gamma": draw(st.sampled_from([0.5, 0.99, 1, 0])),
        "delay": draw(st.none() | delays | by_agent),
        "prev_action": draw(st.booleans()),
        **draw(st.sampled_from(WAYS_TO_CHOOSE)),
        "stride": draw(st.sampled_from([1, 2, 3])),
        "seed": 0,
    }
    if goals:
        options["hindsight"] = mr.Hindsight(
            goal_reward,
            strategy=draw(st.sampled_from(["future", "final", "episode"])),
            terminated_fn=draw(st.sampled_from([reached, None])),
        )
    else:
        options["return_to_go"] = draw(st.booleans())
    return play, agents, options


@pytest.mark.parametrize("goals", [False, True], ids=["plain", "hindsight"])
@pytest.mark.parametrize("kind", ["agent", "independent", "joint"])
@given(data=st.data())
def test_every_field_equals_the_reference(kind, goals, data):
    play, agents, options = data.draw(cases(kind, goals))
    comparison = Comparison(play.store, play.log, kind, agents, **options)

    for calls in (0, 12, 2, 45):
        play.run(calls)
        assert len(play.store) == len(play.log)
        with packing(calls != 2):
            comparison.check()


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("kind", ["independent", "joint"])
def test_agents_of_different_groups_share_the_fields_in_which_they_agree(kind, compress):
    kinds = [("image", "discrete"), ("nested", "discrete"), ("image", "box"), ("image", "discrete")]
    play = RandomPlay(3, kinds, masks="infos", state=True, extras=True, capacity=40, lanes=2, compress=compress)
    comparison = Comparison(play.store, play.log, kind, play.agents, history=2, delay=1, seed=0)

    play.run(60)

    comparison.check()
