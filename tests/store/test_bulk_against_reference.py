"""Random recordings, passed through `extend` or through flat arrays, give the reference's batches."""

import copy
import warnings
from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import marl_replay as mr
from marl_replay.store.bulk import marking, writing
from tests.compare import compare_episodes, compare_samplers
from tests.play import DONE, SEEN, RandomPlay
from tests.reference import Log, cast, stack, tree

KINDS = st.lists(st.tuples(st.sampled_from(sorted(SEEN)), st.sampled_from(sorted(DONE))), min_size=1, max_size=3)
SEEDS = st.integers(0, 2**32)
OPTIONS = {"history": 2, "n_step": 3, "prev_action": True, "return_to_go": True, "seed": 0}
FEWER = settings(max_examples=settings().max_examples // 4)


@st.composite
def traits(draw):
    return {
        "kinds": draw(KINDS),
        "masks": draw(st.sampled_from([None, "obs", "infos"])),
        "state": draw(st.sampled_from([False, True, "large"])),
        "extras": draw(st.booleans()),
        "ending": draw(st.sampled_from([0.2, 0.05, 0.9])),
    }


@pytest.fixture(autouse=True, scope="module")
def in_small_pieces():
    with pytest.MonkeyPatch.context() as patch:
        for module in (writing, marking):
            patch.setattr(module, "PIECE_NBYTES", 2000)
        yield


def quietly(function, *arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return function(*arguments, **options)


def ended_episodes(play):
    for lane in range(play.store.lanes):
        play.both("end", lane=lane)
    return compare_episodes(play.store, play.log)


def assert_sound_and_equal(store, log):
    compare_episodes(store, log)
    compare_samplers(store, log, **OPTIONS)
    assert len(copy.deepcopy(store)) == len(store)


@pytest.mark.parametrize("turn_based", [False, True], ids=["parallel", "turn-based"])
@pytest.mark.parametrize("as_episodes", [False, True], ids=["store", "episodes"])
@FEWER
@given(traits=traits(), seed=SEEDS, data=st.data())
def test_extend_gives_the_batches_of_the_reference(turn_based, as_episodes, traits, seed, data, tmp_path_factory):
    def play(seed, **options):
        lanes = data.draw(st.integers(1, 3))
        capacity = lanes * data.draw(st.sampled_from([200, 12]))
        return RandomPlay(seed, **traits, capacity=capacity, lanes=lanes, turn_based=turn_based, **options)

    source = play(seed, compress=data.draw(st.booleans())).run(50)
    keeping = data.draw(st.sampled_from([{}, {"compress": True}, {"path": tmp_path_factory.mktemp("disk") / "store"}]))
    target = play(seed + 1, **keeping).run(data.draw(st.sampled_from([0, 10])))
    target.both("end", lane=0)
    if target.log.has_masks is None:
        target.log.has_masks = source.log.has_masks
    assume(target.log.has_masks == source.log.has_masks)
    assume(target.store.total_steps == 0 or masked(target.store) == masked(source.store))
    before = target.store.total_steps

    copied = quietly(target.store.extend, source.store.episodes() if as_episodes else source.store)

    episodes = compare_episodes(source.store, source.log) if as_episodes else ended_episodes(source)
    target.log.extend(episodes)
    assume(episodes and len(target.log))
    assert copied == target.store.total_steps - before > 0
    assert_sound_and_equal(target.store, target.log)
    target.run(6)
    assume(len(target.log))
    compare_samplers(target.store, target.log, **OPTIONS)
    target.store.close()


def masked(store):
    return set(store.rings.schema.info_masks)


def unbroken(lives):
    """Arrays cannot tell a moment that no life lasts through from the end of an episode."""
    parts = []
    for life in sorted(lives, key=lambda life: life.row):
        if not parts or all(other.row + other.T <= life.row for other in parts[-1]):
            parts.append([])
        parts[-1].append(life)
    return parts


def as_arrays(store, steps):
    """`steps` has, for each agent, a `(life, t)` for each row, or None where it is not alive."""

    def by_agent(space_of, value_of):
        return {
            agent: stack(space_of(agent), [place and value_of(*place) for place in own]) for agent, own in steps.items()
        }

    def flags(value_of):
        return by_agent(lambda _: spaces.Box(0, 1, (), bool), value_of)

    arrays = {
        "action": by_agent(store.action_spaces.get, lambda life, t: life.a[t]),
        "reward": by_agent(lambda _: spaces.Box(-9, 9, ()), lambda life, t: life.r[t]),
        "terminated": flags(lambda life, t: t == life.T - 1 and life.end == "terminated"),
        "truncated": flags(lambda life, t: t == life.T - 1 and life.end == "truncated"),
        "alive": flags(lambda life, t: True),
        "extras": {
            name: by_agent(lambda _: space, lambda life, t: life.extras[t][name])  # noqa: B023
            for name, space in store.extra_spaces.items()
        },
    }
    for prefix, ahead in (("", 0), ("next_", 1)):
        arrays[f"{prefix}obs"] = by_agent(store.observation_spaces.get, lambda life, t: life.o[t + ahead])  # noqa: B023
        if store.rings.schema.info_masks:
            arrays[f"{prefix}action_mask"] = {
                agent: stack(spaces.MultiBinary(int(space.n)), [x and x[0].masks[x[1] + ahead] for x in steps[agent]])
                if isinstance(space, spaces.Discrete)
                else None
                for agent, space in store.action_spaces.items()
            }
        if store.state_space is not None:
            states = {agent: [x and x[0].states[x[1] + ahead] for x in own] for agent, own in steps.items()}
            if store.turn_based:
                arrays[f"{prefix}state"] = {agent: stack(store.state_space, own) for agent, own in states.items()}
            else:
                shared = [next(filter(None, row)) for row in zip(*states.values(), strict=True)]
                arrays[f"{prefix}state"] = stack(store.state_space, shared)
    return arrays


def side_by_side(agents, episodes):
    steps = {agent: [] for agent in agents}
    for lives in episodes:
        acting = {(life.agent, life.row + t): (life, t) for life in lives for t in range(life.T)}
        for row in sorted({row for _, row in acting}):
            for agent in agents:
                steps[agent].append(acting.get((agent, row)))
    return steps


def read_back(play, arrays, episodes, **options):
    source = play.store
    store = quietly(
        mr.Store.from_arrays,
        **arrays,
        agents=source.agents,
        observation_space=source.observation_spaces,
        action_space=source.action_spaces,
        state_space=source.state_space,
        turn_based=source.turn_based,
        **options,
    )
    log = Log(store)
    log.has_masks = play.log.has_masks
    log.extend(episodes)
    assert max(log.written.values()) * store.lanes == store.capacity, "just large enough"
    assert_sound_and_equal(store, log)


def in_order(agents, lives):
    return sorted(lives, key=lambda life: (agents.index(life.agent), life.row))


def recorded(traits, seed, **options):
    play = RandomPlay(seed, **traits, capacity=400, lanes=2, **options).run(50)
    episodes = ended_episodes(play)
    assume(episodes)
    return play, episodes


@FEWER
@given(traits=traits(), seed=SEEDS, lanes=st.integers(1, 3), compress=st.booleans())
def test_arrays_with_next_obs_give_the_batches_of_the_reference(traits, seed, lanes, compress):
    play, episodes = recorded(traits, seed)
    episodes = [in_order(play.agents, part) for lives in episodes for part in unbroken(lives)]
    arrays = as_arrays(play.store, side_by_side(play.agents, episodes))

    read_back(play, arrays, episodes, lanes=lanes, compress=compress)


def without_final_observations(store, lives):
    """What is left of an episode, if only the rows that are steps were saved."""
    end = max(life.row + life.T for life in lives)
    all_terminate = all(life.end == "terminated" for life in lives if life.row + life.T == end)
    left = []
    for life in lives:
        if life.end == "truncated" or (life.row + life.T == end and not all_terminate):
            shorter = {name: getattr(life, name)[:-1] for name in ("o", "masks", "states", "a", "r", "extras")}
            left += [replace(life, **shorter, end="truncated")] * (life.T > 1)
        else:
            zeros = cast(store.observation_spaces[life.agent], None)
            no_mask = tree(np.zeros_like, life.masks[-1]) if life.masks[-1] is not None else None
            left.append(replace(life, o=[*life.o[:-1], zeros], masks=[*life.masks[:-1], no_mask]))
    # A final state is known only if somebody else has it too.
    known = {life.row + t for life in left for t in range(life.T + (life.end == "truncated"))}
    for life in left:
        if life.row + life.T not in known and store.state_space is not None:
            life.states = [*life.states[:-1], cast(store.state_space, None)]
    return left


@FEWER
@given(traits=traits(), seed=SEEDS)
def test_arrays_without_next_obs_invent_nothing_to_bootstrap_from(traits, seed):
    play, episodes = recorded(traits, seed)
    episodes = [in_order(play.agents, part) for lives in episodes for part in unbroken(lives)]
    arrays = as_arrays(play.store, side_by_side(play.agents, episodes))
    arrays = {name: value for name, value in arrays.items() if not name.startswith("next_")}
    left = [lives for lives in (without_final_observations(play.store, lives) for lives in episodes) if lives]
    assume(left)

    read_back(play, arrays, left)


@FEWER
@given(traits=traits(), seed=SEEDS, lanes=st.integers(1, 2))
def test_each_agents_own_turns_give_the_batches_of_the_reference(traits, seed, lanes):
    play, episodes = recorded(traits, seed, turn_based=True)
    lives = {agent: [life for own in episodes for life in own if life.agent == agent] for agent in play.agents}
    steps = {agent: [(life, t) for life in own for t in range(life.T)] for agent, own in lives.items()}
    assume(all(steps.values()))
    paired = [[own[k] for own in lives.values() if k < len(own)] for k in range(max(map(len, lives.values())))]

    read_back(play, as_arrays(play.store, steps), paired, lanes=lanes)
