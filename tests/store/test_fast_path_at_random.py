"""On random spaces and random calls, the fast path gives the bytes and the refusals of the general checks."""

import contextlib
import warnings

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from marl_replay.schema import map_tree
from tests.optional import tensor
from tests.paths import bytes_of, general_path, only_fast_path
from tests.play import DONE, SEEN, RandomPlay

ORDINARY = [
    lambda array: array,
    lambda array: array if array.ndim > 1 else array.tolist(),
    lambda array: array.astype(np.float64),
    lambda array: array.astype(np.int32) if array.dtype.kind in "iub" else array,
    lambda array: np.stack([array, array], -1)[..., 0],
    tensor,
]
ODD = [
    lambda array: array.tolist(),
    lambda array: None,
    lambda array: array[None],
    lambda array: array[..., None],
    lambda array: array.ravel()[1:],
    lambda array: array + 0.5,
    lambda array: array + 300.0,
    lambda array: array - 1.0,
    lambda array: array * np.nan,
    lambda array: array.astype(np.float16),
    lambda array: array.astype(object),
    lambda array: (array,),
]
KINDS = st.tuples(st.sampled_from(list(SEEN)), st.sampled_from(list(DONE)))
SETTINGS = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 999),
        "kinds": st.lists(KINDS, min_size=1, max_size=3) | KINDS.map(lambda kind: [kind] * 3),
        "masks": st.sampled_from([None, "obs", "infos"]),
        "state": st.sampled_from([False, True, "large"]),
        "extras": st.sampled_from([False, True, "large"]),
        "turn_based": st.booleans(),
        "ending": st.sampled_from([0.05, 0.3]),
    }
)


def outcome(store, method, args, options):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        try:
            getattr(store, method)(*args, **options)
        except ValueError as error:
            return str(error)
    return [str(warning.message) for warning in warned if warning.category is UserWarning]


class Twins(RandomPlay):
    """Its store takes the fast path where it can, and a second one never does."""

    def __init__(self, ways, oddness, **options):
        super().__init__(**options)
        self.general = RandomPlay(**options).store
        self.ways = ways
        self.oddness = oddness
        self.watch = contextlib.nullcontext

    def both(self, method, *args, **options):
        if not self.call(method, args, options):
            assert self.call(method, args, options, changes=False)
        getattr(self.log, method)(*args, **options)

    def call(self, method, args, options, changes=True):
        """Returns whether the stores took it."""
        if changes:
            args = self.changed(args)
            options = {name: value if "lane" in name else self.changed(value) for name, value in options.items()}
        with general_path():
            wanted = outcome(self.general, method, args, options)
        with self.watch():
            assert outcome(self.store, method, args, options) == wanted
        assert bytes_of(self.store) == bytes_of(self.general)
        return type(wanted) is list

    def changed(self, tree):
        def of_leaf(leaf):
            if leaf is None or type(leaf) is list:
                return leaf and [self.changed(group) for group in leaf]
            ways = ODD if self.random.random() < self.oddness else self.ways
            return ways[self.random.integers(len(ways))](np.asarray(leaf))

        return map_tree(of_leaf, tree)

    def arrays(self, spaces_by_agent, rows, by_agent):
        def stacked(make, count):
            return map_tree(lambda *leaves: np.stack(leaves), *(make() for _ in range(count)))

        def of_agent(agent):
            return stacked(lambda: self.value(spaces_by_agent[agent]), rows)

        if by_agent:
            return {agent: of_agent(agent) for agent in self.agents}
        groups = self.store.rings.schema.group_names
        by_group = [map_tree(lambda *leaves: np.stack(leaves, 1), *map(of_agent, group)) for group in groups]
        return by_group if len(by_group) > 1 else by_group[0]

    def batch_call(self, begins):
        """For all lanes, or for some of those that have an episode. Returns whether the stores took it."""
        store = self.store
        random = self.random
        alive = store.rings.cursors["alive"] != 0
        chosen = (alive.any(1) != begins) & (random.random(store.lanes) < 0.95)
        lanes = [chosen, random.permutation(np.flatnonzero(chosen))][random.integers(2)]
        if not chosen.any():
            return True
        lanes = None if chosen.all() and random.random() < 0.5 else lanes
        alive = alive if lanes is None or (lanes is chosen and random.random() < 0.5) else alive[lanes]
        rows = len(alive)
        by_agent = random.random() < 0.3
        ends = random.random((2, *alive.shape)) < self.ending / 2
        present = alive | (random.random(alive.shape) < (0.8 if begins else 0.1))
        present &= ~ends[0] | (random.random(alive.shape) < 0.5)
        options = {"lanes": lanes, "present": None if random.random() < 0.2 else present}
        if store.state_space is not None:
            options["state"] = self.arrays(dict.fromkeys(self.agents, store.state_space), rows, True)["a"]
        actions = store.action_spaces
        if self.masks == "infos" and all(isinstance(space, spaces.Discrete) for space in actions.values()):
            masks = {agent: spaces.MultiBinary(int(space.n)) for agent, space in actions.items()}
            options["action_masks"] = self.arrays(masks, rows, by_agent)
        observations = self.arrays(store.observation_spaces, rows, by_agent)
        if begins:
            return self.call("begin_batch", (observations,), options, changes=store.rings.started)
        if store.extra_spaces:
            options["extras"] = self.arrays(dict.fromkeys(self.agents, spaces.Dict(store.extra_spaces)), rows, by_agent)
        rewards = random.normal(size=alive.shape[: random.integers(1, 3)])
        return self.call("add_batch", (self.arrays(actions, rows, by_agent), observations, rewards, *ends), options)


@settings(max_examples=40)
@given(SETTINGS)
def test_dicts(options):
    play = Twins(ORDINARY, 0.01, capacity=12, lanes=2, **options)

    for _ in range(30):
        play.run(1)
        alive = play.store.rings.cursors["alive"]
        if {(lane, play.agents[agent]) for lane, agent in np.argwhere(alive)} != set(play.log.open):
            break  # An odd flag was taken, so the log no longer says who is alive.


@settings(max_examples=40)
@given(SETTINGS)
def test_arrays(options):
    play = Twins(ORDINARY, 0.01, capacity=24, lanes=6, **options)

    taken = [play.batch_call(begins) for _ in range(15) for begins in (True, False)]

    assert any(taken[1::2])


@pytest.mark.parametrize("way", range(len(ORDINARY)))
@pytest.mark.parametrize("masks", ["obs", "infos"])
@pytest.mark.parametrize("kinds", [[("vector", "discrete")] * 3, [("vector", "discrete"), ("discrete", "shifted")]])
def test_what_environments_really_give_is_not_left_to_the_general_checks(way, masks, kinds):
    options = {"seed": 0, "kinds": kinds, "masks": masks, "state": True, "capacity": 60, "lanes": 6}
    by_dicts = Twins([ORDINARY[way]], 0, **options)
    by_arrays = Twins([ORDINARY[way]], 0, **options)
    by_dicts.watch = by_arrays.watch = only_fast_path

    by_dicts.run(40)
    taken = [by_arrays.batch_call(begins) for _ in range(8) for begins in (True, False)]

    assert all(taken) and by_dicts.store.total_steps > 10


def test_extras_and_nested_values_are_not_either():
    play = Twins(ORDINARY[:1], 0, seed=0, kinds=[("vector", "nested")] * 2, extras=True, capacity=60, lanes=6)
    play.watch = only_fast_path

    play.run(40)

    assert all(play.batch_call(begins) for _ in range(8) for begins in (True, False))
