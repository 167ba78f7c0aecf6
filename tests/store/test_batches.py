"""The forms that `begin_batch` and `add_batch` take."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import marl_replay as mr
from tests.compare import compare_samplers
from tests.optional import torch
from tests.play import DONE, NUMBER, SEEN, RandomPlay, numbers_store
from tests.reference import stack

KINDS = st.lists(st.tuples(st.sampled_from(sorted(SEEN)), st.sampled_from(sorted(DONE))), min_size=1, max_size=3)


class AsDicts:
    """Passes each call of one lane on as a batch of dicts by agent, with a mask for its lane."""

    def __init__(self, store, all_rows):
        self.store = store
        self.all_rows = all_rows

    def __getattr__(self, name):
        return getattr(self.store, name)

    def rows(self, space, value, lane):
        return stack(
            space, [value if own == lane else None for own in range(self.store.lanes)] if self.all_rows else [value]
        )

    def by_agent(self, spaces_by_agent, values, lane):
        return {agent: self.rows(spaces_by_agent.get(agent, NUMBER), value, lane) for agent, value in values.items()}

    def keywords(self, infos, state, lane):
        masks = {agent: info["action_mask"] for agent, info in infos.items() if "action_mask" in info}
        mask_spaces = {agent: spaces.MultiBinary(len(mask)) for agent, mask in masks.items()}
        has_masks = self.store.rings.schema.info_masks or not self.store.rings.started
        return {
            "action_masks": self.by_agent(mask_spaces, masks, lane) if masks and has_masks else None,
            "state": state and self.rows(self.store.state_space, state, lane),
            "lanes": np.arange(self.store.lanes) == lane,
        }

    def begin(self, observations, infos, *, state, lane):
        seen = self.by_agent(self.store.observation_spaces, observations, lane)
        self.store.begin_batch(seen, **self.keywords(infos, state, lane))

    def add(self, actions, observations, rewards, ends, cuts, infos, *, state, extras, lane):
        store = self.store
        known = {agent: infos.get(agent, {}) | (extras or {}).get(agent, {}) for agent in actions}
        extras = {name: {agent: known[agent][name] for agent in actions} for name in store.extra_spaces}
        store.add_batch(
            self.by_agent(store.action_spaces, actions, lane),
            self.by_agent(store.observation_spaces, observations, lane),
            *(self.by_agent({}, values, lane) for values in (rewards, ends, cuts)),
            extras={
                name: self.by_agent(dict.fromkeys(actions, space), extras[name], lane)
                for name, space in store.extra_spaces.items()
            },
            **self.keywords(infos, state, lane),
        )


@settings(max_examples=settings().max_examples // 3)
@given(KINDS, st.integers(0, 999), st.sampled_from([None, "obs", "infos"]), st.tuples(*[st.booleans()] * 4))
def test_dicts_by_agent_and_a_mask_of_lanes_give_the_batches_of_the_reference(kinds, seed, masks, flags):
    state, extras, turn_based, all_rows = flags
    play = RandomPlay(seed, kinds, masks=masks, state=state, extras=extras, turn_based=turn_based, capacity=60, lanes=3)
    store = play.store
    play.store = AsDicts(store, all_rows)

    play.run(40)

    assume(len(play.log))
    compare_samplers(store, play.log, history=2, n_step=2)


def test_one_reward_and_one_flag_for_each_lane_are_the_whole_teams():
    store = numbers_store(["a", "b"], lanes=2)
    zeros = np.zeros((2, 2))
    store.begin_batch(zeros)

    store.add_batch(zeros, zeros, torch.tensor([1.0, 2.0]), [True, False], {"__all__": np.array([[0.0], [1.0]])})

    batch = mr.JointSampler(store).all()
    assert batch.reward.tolist() == [[1, 2], [1, 2]]
    assert batch.terminated.tolist() == [[True, False]] * 2 and batch.truncated.tolist() == [[False, True]] * 2


def test_a_dict_space_with_the_agents_names_as_keys_can_be_given_either_way():
    store = numbers_store(["a", "b"], seen=spaces.Dict(a=NUMBER, b=NUMBER), lanes=2)

    store.begin_batch({"a": [[1, 2]], "b": [[3, 4]]}, lanes=[0])
    store.begin_batch({"a": {"a": [1], "b": [3]}, "b": {"a": [2], "b": [4]}}, lanes=torch.tensor([False, True]))

    newest = mr.JointSampler(store).latest(None).obs
    assert newest["a"].tolist() == [[1, 1], [2, 2]] and newest["b"].tolist() == [[3, 3], [4, 4]]


BOTH = {"a": [0, 0], "b": [0, 0]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": {"a": [0, 0]}}, "action of 'b' is missing"),
        ({"rewards": {"b": [0, 0]}}, "reward of 'a' is missing"),
        ({"observations": {"a": [0, 0]}}, "observation of 'b' is missing"),
        ({"observations": BOTH | {"c": [0, 0]}}, "observation is given for 'c', but the agents are 'a', 'b'"),
        ({"terminations": {"c": [0, 0]}}, "terminated is given for 'c'"),
        ({"observations": BOTH | {"b": [0, 0, 0]}}, r"observation of 'b' has shape \(3,\), but \(2,\) is needed"),
        ({"rewards": [1, 2, 3]}, r"reward of 'a', 'b' has shape \(3,\)"),
        ({"lanes": [True, False, True]}, r"or a bool mask of shape \(2,\)"),
    ],
)
def test_a_bad_dict_is_refused_by_agent_and_field_and_stores_nothing(change, message):
    store = numbers_store(["a", "b"], lanes=2)
    store.begin_batch(BOTH)
    good = {"actions": BOTH, "observations": BOTH, "rewards": BOTH, "terminations": {}, "truncations": {}}

    with pytest.raises(ValueError, match=message):
        store.add_batch(**good | change)

    assert len(store) == 0
    store.add_batch(**good)
    assert len(store) == 2
