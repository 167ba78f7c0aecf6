"""Compares everything that a sampler returns with the reference."""

from itertools import pairwise

import numpy as np
import pytest

import marl_replay as mr
from tests import reference
from tests.reference import Reader, tree

STEP_FIELDS = ["obs", "action_mask", "state", "prev_action", "delayed_obs", "recent_actions", "augmented_obs"]
STEP_FIELDS += [f"next_{name}" for name in STEP_FIELDS]
STEP_FIELDS += [
    "action",
    "reward",
    "return_to_go",
    "terminated",
    "truncated",
    "discount",
    "extras",
    "alive",
    "next_alive",
    "team_discount",
    "t",
    "window",
]
ROUNDED = {"reward", "return_to_go", "discount", "team_discount", "returns"}


def assert_same(name, got, wanted):
    def leaf(wanted, got):
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), name
        same = np.allclose(got, wanted, 1e-5, 1e-5) if name in ROUNDED else got.tobytes() == wanted.tobytes()
        assert same, f"{name}: got {got}, wanted {wanted}"

    assert (got is None) == (wanted is None), f"{name}: got {got}, wanted {wanted}"
    if wanted is not None:
        assert type(got) is type(wanted) or not isinstance(wanted, dict | tuple), name
        tree(leaf, wanted, got)


def assert_cell(part, at, wanted, names=STEP_FIELDS):
    """One agent's fields at one place of a batch. Those that the reference lacks must be None."""
    for name in names:
        value = getattr(part, name)
        assert_same(name, None if value is None else tree(lambda array: array[at], value), wanted.get(name))


class Comparison:
    """`kind` is "agent" (one, or a pooled list), "independent" or "joint"."""

    def __init__(self, store, log, kind, agents=None, **options):
        self.store, self.log, self.kind, self.options = store, log, kind, options
        self.agents = agents or store.agents
        classes = {"agent": mr.AgentSampler, "independent": mr.IndependentSampler, "joint": mr.JointSampler}
        self.sampler = classes[kind](store, list(self.agents), **options)
        self.random = np.random.default_rng(0)
        self.reader = Reader(log, self.agents, kind == "joint", **options)
        self.read = set(self.reader.recorded_steps()) - set(self.reader.steps())
        """The steps that no rollout owes, or None if that is not known."""

    def check(self, draws=6):
        """Call it again after more writes: the sampler is kept, so that it has to catch up."""
        self.reader = reader = Reader(self.log, self.agents, self.kind == "joint", **self.options)
        steps = reader.steps()
        on_stride = [step for step in steps if reader.on_stride(*step)]
        pools = reader.teams if self.kind == "independent" else [None]

        def poorest(steps):
            return min(sum(pool in (None, step[0]) for step in steps) for pool in pools)

        self.check_latest()
        self.check_indices(steps, on_stride)
        self.check_rollout()
        assert len(self.sampler) == poorest(on_stride)
        if poorest(on_stride):
            if self.kind != "independent":
                batch = self.sampler.all()
                assert batch.weight is None and batch.index.tolist() == self.sampler.indices().tolist()
                self.check_batch(batch)
            sequences = self.sampler.sample_sequences(draws // 2, 3, burn_in=2)
            for batch, burn_in in ((self.sampler.sample(draws), None), (sequences, 2)):
                assert {self.by_index[index] for index in batch.index.ravel()} <= set(on_stride)
                self.check_batch(batch, burn_in)
        else:
            with pytest.raises(mr.NotEnoughData):
                self.sampler.sample(1)
        if poorest(steps):
            self.check_get()
        prioritized = "priority" in self.options and bool(self.random.integers(2))
        if poorest(episodes := reader.episodes()):
            batch = self.sampler.sample_episodes(2, prioritized=prioritized)
            drawn = [self.by_index[index] for index in batch.index.ravel()]
            assert set(drawn) <= set(episodes) and (batch.weight is not None) == prioritized
            assert batch.valid.shape[-1] == max(reader.episode_rows(*step)[-1] - step[2] + 1 for step in drawn)
            self.check_batch(batch, burn_in=0)
        else:
            with pytest.raises(mr.NotEnoughData):
                self.sampler.sample_episodes(1, prioritized=prioritized)

    def check_indices(self, steps, on_stride):
        options = self.options | {"stride": 1}
        if self.kind == "independent":
            samplers = [mr.AgentSampler(self.store, agent, **options) for agent in self.agents]
        else:
            samplers = [type(self.sampler)(self.store, list(self.agents), **options)]
        index = np.concatenate([sampler.indices() for sampler in samplers])
        self.by_index = dict(zip(index.tolist(), steps, strict=True))
        assert len(self.by_index) == len(steps)
        if self.kind != "independent":
            assert [self.by_index[index] for index in self.sampler.indices()] == on_stride

    def check_get(self):
        """Of all integers up to well beyond the newest index, `get` takes the drawable steps' and no other."""
        independent = self.kind == "independent"
        integers = np.arange(-20, max(self.by_index) + 50)
        pools = self.reader.teams if independent else [None]
        own = [[index for index, step in self.by_index.items() if pool in (None, step[0])] for pool in pools]

        def shaped(rows):
            return np.array(rows if independent else rows[0])

        can_get = self.sampler.can_get(shaped([integers] * len(pools)))
        assert_same("can_get", can_get, shaped([np.isin(integers, indices) for indices in own]))
        ends = shaped([[indices[-1], indices[0]] for indices in own])
        for batch, burn_in in ((self.sampler.get(ends), None), (self.sampler.get_sequences(ends, 2, burn_in=1), 1)):
            assert_same("index", batch.index, ends)
            assert batch.weight is None and batch.relabeled is None
            self.check_batch(batch, burn_in)

    def check_rollout(self):
        """Every step comes once, unless an error says that it was overwritten."""
        if self.kind == "independent" or self.read is None:
            return
        reader = self.reader
        unread = reader.unread(self.read)
        self.read |= set(unread)
        held = [step for step in unread if reader.drawable(*step)]
        if held != unread:
            with pytest.raises(ValueError, match=r"overwritten .* a capacity of \d+ would do"):
                self.sampler.rollout()
        if not held:
            with pytest.raises(mr.NotEnoughData):
                self.sampler.rollout()
            return

        batch = self.sampler.rollout()
        lanes = [(team, lane) for team in reader.teams for lane in range(self.log.lanes)]
        rows = [[step[2] for step in held if step[:2] == lane] for lane in lanes]
        time = max(map(len, rows))
        index_of = {step: index for index, step in self.by_index.items()}
        parts = {agent: batch if self.kind == "agent" else batch[agent] for agent in self.agents}
        returns = self.returns_of(batch)
        assert batch.valid.shape == (len(lanes), time)
        assert batch.trajectory is None and batch.weight is None and batch.relabeled is None
        for i, ((team, lane), own) in enumerate(zip(lanes, rows, strict=True)):
            own += [None] * (time - len(own))
            assert_same("index", batch.index[i], np.array([index_of.get((team, lane, row), -1) for row in own]))
            assert_same("lane", batch.lane[i], np.array([-1 if row is None else lane for row in own]))
            assert self.kind == "joint" or team == (self.agents[batch.agent_index[i]],)
            self.check_time_axis(parts, returns, i, team, lane, own, [reader.step(team, lane, row) for row in own])
        self.check_minibatches(batch)

    def check_minibatches(self, rollout):
        """Each position of a part is the rollout's position with the same index."""
        chunk = [None, 1, 3][self.random.integers(3)]
        places = {index: place for place, index in np.ndenumerate(rollout.index) if index >= 0}
        whole = mr.Batch.concatenate(rollout.minibatches(4, chunk=chunk))
        assert sorted(whole.index[whole.index >= 0].tolist()) == sorted(places)
        for agent in self.agents if self.kind == "joint" else [None]:
            part, source = (whole, rollout) if agent is None else (whole[agent], rollout[agent])
            for at, index in list(np.ndenumerate(whole.index))[:3]:
                if index >= 0:
                    fields = {name: getattr(source, name) for name in STEP_FIELDS}
                    place = places[index]
                    wanted = {k: tree(lambda x, place=place: x[place], v) for k, v in fields.items() if v is not None}
                    assert_cell(part, at, wanted)

    def check_latest(self):
        everywhere = self.sampler.latest(lane=None)
        for lane in range(self.log.lanes):
            parts, shared = self.reader.latest(lane)
            batch = self.sampler.latest(lane)
            for agent, wanted in parts.items():
                assert_cell(batch[agent], (), wanted | shared)
                assert_cell(everywhere[agent], lane, wanted | shared)

    def check_batch(self, batch, burn_in=None):
        parts = {agent: batch if self.kind == "agent" else batch[agent] for agent in self.agents}
        returns = self.returns_of(batch)
        for lead in self.agents if self.kind == "independent" else self.agents[:1]:
            for i, index in enumerate(parts[lead].index.tolist()):
                step = self.by_index[index]
                assert_same("lane", parts[lead].lane[i], np.int64(step[1]))
                if self.kind == "agent":
                    assert step[0] == (self.agents[batch.agent_index[i]],)
                elif self.kind == "independent":
                    assert step[0] == (lead,)
                relabeled = batch.relabeled is not None and parts[lead].relabeled[i]
                failures = []
                for goal_row in self.reader.goal_rows(*step) if relabeled else [None]:
                    try:
                        self.check_draw(parts, returns, i, step, burn_in, goal_row)
                        break
                    except AssertionError as failure:
                        failures.append(f"goal row {goal_row}: {failure}")
                else:
                    raise AssertionError(f"step {step}:\n" + "\n".join(failures))

    def check_draw(self, parts, returns, i, step, burn_in, goal_row):
        team, lane, start = step
        if burn_in is None:
            own, shared = self.reader.step(*step, goal_row, start)
            for agent in team:
                assert_cell(parts[agent], i, own[agent] | shared)
            return
        length = parts[team[0]].valid.shape[-1] - burn_in
        rows = self.reader.sequence_rows(team, lane, start, burn_in, length, goal_row)
        cells = [self.reader.step(team, lane, row, goal_row, start) for row in [*rows, None]]
        self.check_time_axis(parts, returns, i, team, lane, rows, cells[:-1])
        for agent in team:
            part, wanted = parts[agent], [own[agent] | shared for own, shared in cells]
            if self.reader.n_step > 1:
                assert part.trajectory is None
                continue
            for position, row in enumerate([*rows, None]):
                follows = row is None and position > 0 and rows[position - 1] is not None
                names = ["obs", "action_mask", "state", "prev_action"]
                source = {n: wanted[position - 1].get(f"next_{n}") for n in names} if follows else wanted[position]
                assert_cell(part.trajectory, (i, position), source, names)

    def check_time_axis(self, parts, returns, i, team, lane, rows, cells):
        for agent in team:
            assert parts[agent].valid[i].tolist() == [row is not None for row in rows], "valid"
            for position, (own, shared) in enumerate(cells):
                assert_cell(parts[agent], (i, position), own[agent] | shared, [*STEP_FIELDS, "first", "team_first"])
        if returns:
            for agent in [*team, None] if self.kind == "joint" else team:
                self.check_returns(returns, i, agent, team, lane, rows, cells)

    def returns_of(self, batch):
        """For the agents (True) and the team (False): random inputs, and both returns of them."""
        if batch.valid is None or self.reader.n_step > 1:
            return {}
        returns = {}
        for of_agents in (True, False)[: 1 + (self.kind == "joint")]:
            discount = batch.discount if of_agents else batch.team_discount
            is_real = batch.alive if of_agents and self.kind == "joint" else batch.valid
            value, next_value, lam = self.random.random((3, *discount.shape))
            value[~is_real] = lam[~is_real] = next_value[discount == 0] = np.nan
            reward = None if of_agents else ["sum", "mean"][self.random.integers(2)]
            horizon = [None, 1, 2, 3][self.random.integers(4)]
            target = mr.lambda_return(batch, next_value, lam, reward=reward, horizon=horizon)
            advantage = mr.gae(batch, value, next_value, lam, reward=reward)
            returns[of_agents] = (reward, horizon, [value, next_value, lam, target, advantage])
        return returns

    def check_returns(self, returns, i, agent, team, lane, rows, cells):
        """Those of one agent, or with None the team's."""
        how, horizon, arrays = returns[agent is not None]
        at = i if agent is None or self.kind == "agent" else (self.agents.index(agent), i)
        value, next_value, lam, target, advantage = (array[at] for array in arrays)
        acting = [{} if row is None else self.reader.acting(team, lane, row) for row in rows]
        if agent is None:
            reward = [sum(part["reward"] for part in own.values()) for own, _ in cells]
            reward = [r / max(len(now), 1) if how == "mean" else r for r, now in zip(reward, acting, strict=True)]
            discount = [shared["team_discount"] for _, shared in cells]
        else:
            reward, discount = ([own[agent][name] for own, _ in cells] for name in ("reward", "discount"))
        goes_on = [self.reader.goes_on(agent, team, lane, *pair) for pair in pairwise([*rows, None])]
        inputs = (reward, discount, goes_on, next_value, lam)
        wanted = np.zeros((2, len(rows)), np.float32)
        for t, now in enumerate(acting):
            if now if agent is None else agent in now:
                wanted[0, t] = reference.lambda_return(t, *inputs, horizon or len(rows))
                wanted[1, t] = reference.advantage(t, *inputs, value)
        assert_same("returns", np.stack([target, advantage]), wanted)


def compare_samplers(store, log, **options):
    """Each kind of sampler that the store allows, on all its agents."""
    assert len(store) == len(log) > 0
    for group in store.groups:
        alike = {}
        for agent in group.agents:
            alike.setdefault(repr(store.action_spaces[agent]), []).append(agent)
        for agents in alike.values():
            Comparison(store, log, "agent", agents, **options).check(draws=2)
    for kind in ["independent"] + ["joint"] * (not store.turn_based):
        Comparison(store, log, kind, **options).check(draws=2)


def compare_episodes(store, log):
    """Returns the log's episodes that the store has. In turn-based play, it may pass over those next to lost rows."""

    def told(agent, rewards, terminated):
        return agent, np.float32(rewards).tolist(), terminated

    def logged(lives):
        return [told(x.agent, x.r, x.end == "terminated") for x in lives]

    wanted = log.episodes()
    found = [[told(x.agent, x.reward, x.terminated) for x in episode.lives] for episode in store.episodes()]
    if log.turn_based and not all(log.holds(life, 0) for life in log.lives):
        wanted = [lives for lives in wanted if logged(lives) in found]
    assert found == list(map(logged, wanted))
    return wanted
