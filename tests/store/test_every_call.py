"""Every public call in random order. The only outcomes are the reference's batch, or a clear error."""

import copy
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import marl_replay as mr
from tests.compare import Comparison, compare_episodes
from tests.play import RandomPlay, goal_reward, reached
from tests.reference import tree

ANY = st.integers(0, 999)
WAYS_TO_CHOOSE = [{"priority": mr.Priority()}, {}, {"selector": mr.Shuffled()}, {"selector": mr.Recent(2)}]
WINDOWS = [{}, {"history": 3, "n_step": 2}, {"delay": 2, "prev_action": True}, {"stride": 2}]
GOALS = [{}, {"hindsight": mr.Hindsight(goal_reward, terminated_fn=reached)}]


def pick(items, number):
    return items[-1 - number % len(items)]


class EveryCall(RuleBasedStateMachine):
    """Stores that were left behind keep their logs and their samplers, which must go on working."""

    @initialize(
        seed=ANY,
        lanes=st.integers(1, 2),
        ring_size=st.sampled_from([4, 7, 30]),
        turn_based=st.booleans(),
        where=st.sampled_from(["disk", "memory", "compressed"]),
    )
    def start(self, seed, lanes, ring_size, turn_based, where):
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name) / "live" if where == "disk" else None
        options = {"lanes": lanes, "turn_based": turn_based, "path": self.path, "compress": where == "compressed"}
        kinds = [("image" if where == "compressed" else "discrete", "discrete")] * 2
        self.play = RandomPlay(
            seed, kinds, masks="infos", goals=True, state=True, extras=True, capacity=lanes * ring_size, **options
        ).run(9)
        self.refusal = None
        self.comparisons, self.checkpoints, self.states = [], [], []
        self.add_sampler(seed, {"priority": mr.Priority()}, {}, {})
        self.save(0)

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()

    @invariant()
    def the_store_counts_its_steps(self):
        assert len(self.play.store) == len(self.play.log)

    # Writing

    def may_write(self):
        if self.refusal:
            with pytest.raises(ValueError, match=self.refusal):
                self.play.store.clear()
        return not self.refusal

    @rule(calls=st.sampled_from([1, 5, 25]))
    def write(self, calls):
        if self.may_write():
            self.play.run(calls)

    @rule()
    def clear(self):
        if self.may_write():
            self.play.both("clear")

    @rule(ends=st.booleans())
    def write_all_lanes(self, ends):
        """A new episode, and a step of it in which the second agent may die unseen."""
        play, store, log = self.play, self.play.store, self.play.log
        if not self.may_write() or not log.has_masks:
            return

        def each(space, agents=play.agents):
            return [{agent: play.value(space) for agent in agents} for _ in range(store.lanes)]

        def stacked(lanes):
            return tree(lambda *x: np.stack(x), *(tree(lambda *x: np.stack(x), *own.values()) for own in lanes))

        first, second = each(store.observation_spaces["a"]), each(store.observation_spaces["a"])
        extras = each(store.rings.schema.specs["extras"][0].space)
        state = play.value(store.state_space)
        states = tree(lambda x: np.stack([x] * store.lanes), state)
        ones, dies = np.ones((store.lanes, 2), int), np.tile([False, ends], (store.lanes, 1))
        present = ~dies | store.turn_based
        store.begin_batch(stacked(first), state=states)
        store.add_batch(
            ones, stacked(second), ones, dies, 0 * ones, state=states, extras=stacked(extras), present=present
        )
        for lane in range(store.lanes):
            if not present[lane, 1]:
                second[lane][7] = tree(np.zeros_like, second[lane][7])
            one = dict.fromkeys(play.agents, 1)
            log.begin(first[lane], state=state, lane=lane)
            log.add(one, second[lane], one, {7: ends}, {}, state=state, extras=extras[lane], lane=lane)

    @rule(number=ANY)
    def write_back(self, number):
        """The store may move on between the draw and the call."""
        own = Comparison(self.play.store, self.play.log, "agent", [pick(self.play.agents, number)])
        own.check(draws=2)
        if not len(own.sampler) or not self.may_write():
            return
        batch = own.sampler.all()
        self.play.run(number % 3)
        values = self.play.random.normal(size=batch.size)
        own.sampler.write_back(batch, reward=values, extras={"bonus": -values})
        for index, value in zip(batch.index.tolist(), values, strict=True):
            (agent,), lane, row = own.by_index[index]
            self.play.log.rewrite(agent, lane, row, value, {"bonus": -value})

    # Sampling

    @rule(
        number=ANY, way=st.sampled_from(WAYS_TO_CHOOSE), window=st.sampled_from(WINDOWS), goals=st.sampled_from(GOALS)
    )
    def add_sampler(self, number, way, window, goals):
        kind = pick(["agent", "independent"] + ["joint"] * (not self.play.store.turn_based), number)
        self.comparisons.append(Comparison(self.play.store, self.play.log, kind, seed=number, **way, **window, **goals))

    @rule(number=ANY)
    def sample(self, number):
        own = pick(self.comparisons, number)
        own.check(draws=2)
        if len(own.sampler) and "priority" in own.options:
            batch = own.sampler.sample(8)
            assert ((batch.weight > 0) & (batch.weight <= 1)).all()
            own.sampler.update_priorities(batch.index, self.play.random.normal(size=batch.index.shape))

    @rule()
    def walk_episodes(self):
        compare_episodes(self.play.store, self.play.log)

    @rule(number=ANY)
    def keep_state(self, number):
        own = pick(self.comparisons, number)
        self.states.append((own.kind, own.options, own.sampler.state_dict()))

    @precondition(lambda self: self.states)
    @rule(number=ANY, target_number=ANY, is_alike=st.booleans(), window=st.sampled_from(WINDOWS))
    def load_state(self, number, target_number, is_alike, window):
        """Onto any sampler of any store, earlier or later."""
        kind, options, state = pick(self.states, number)
        own = pick(self.comparisons, target_number)
        if is_alike:
            way = {name: options.get(name) for name in ("priority", "selector") if name in options}
            self.comparisons.append(own := Comparison(own.store, own.log, kind, **way, **window, seed=0))
        before = own.sampler.state_dict()
        try:
            own.sampler.load_state_dict(state)
            own.read = None
        except ValueError as error:
            assert "unchanged" in str(error) and own.sampler.state_dict() == before
        self.sample(0 if is_alike else target_number)

    # Keeping

    @rule(number=ANY)
    def save(self, number):
        path = Path(self.folder.name) / f"saved-{number % 2}"
        self.play.store.save(path)
        self.checkpoints = [own for own in self.checkpoints if own[0] != path] + [(path, copy.deepcopy(self.play.log))]

    @rule(number=ANY, how=st.sampled_from(["load", "mmap", 4, 9, 40]))
    def load(self, number, how):
        path, log = pick(self.checkpoints, number)
        capacity = how * log.lanes if isinstance(how, int) else None
        self.go_on_with(mr.Store.load(path, capacity=capacity, mmap=how == "mmap"), log)
        self.refusal = "read-only" if how == "mmap" else None
        if capacity:
            self.play.log.resize(capacity)

    @rule()
    def pass_through_pickle(self):
        self.go_on_with(pickle.loads(pickle.dumps(self.play.store)), self.play.log)

    def go_on_with(self, store, log):
        self.play.store, self.play.log, self.path, self.refusal = store, copy.deepcopy(log), None, None

    @rule()
    def close(self):
        self.play.store.close()
        self.refusal = "closed" if self.path else self.refusal

    @precondition(lambda self: self.path)
    @rule()
    def reopen(self):
        old = self.play.store
        if not self.refusal:
            with pytest.raises(RuntimeError, match="already has a writer"):
                mr.Store.open(self.path)
            old.close()
        self.play.store, self.refusal = mr.Store.open(self.path), None
        for own in self.comparisons:
            with pytest.raises(ValueError, match="opened again"):
                own.sampler.sample(1)
        self.comparisons = [Comparison(self.play.store, x.log, x.kind, **x.options) for x in self.comparisons]


TestEveryCall = EveryCall.TestCase
TestEveryCall.settings = settings(max_examples=settings().max_examples // 2, stateful_step_count=30)
