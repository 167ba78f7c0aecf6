"""Compares everything that a sampler returns with the reference."""

import numpy as np
import pytest

import marl_replay as mr
from tests.reference import Reader, tree

STEP_FIELDS = ["obs", "action_mask", "state", "prev_action", "delayed_obs", "recent_actions", "augmented_obs"]
STEP_FIELDS += [f"next_{name}" for name in STEP_FIELDS]
STEP_FIELDS += [
    "action",
    "reward",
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
ROUNDED = {"reward", "discount", "team_discount"}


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

    def check(self, draws=6):
        """Call it again after more writes: the sampler is kept, so that it has to catch up."""
        self.reader = reader = Reader(self.log, self.agents, self.kind == "joint", **self.options)
        steps = reader.steps()
        pools = reader.teams if self.kind == "independent" else [None]

        def poorest(steps):
            return min(sum(pool in (None, step[0]) for step in steps) for pool in pools)

        self.check_latest()
        assert len(self.sampler) == poorest(steps)
        if not poorest(steps):
            with pytest.raises(mr.NotEnoughData):
                self.sampler.sample(1)
            return
        self.check_all(steps)
        self.check_batch(self.sampler.sample(draws))
        self.check_batch(self.sampler.sample_sequences(draws // 2, 3, burn_in=2), burn_in=2)
        self.check_get()
        if poorest(episodes := reader.episodes()):
            batch = self.sampler.sample_episodes(2)
            drawn = [self.by_index[index] for index in batch.index.ravel()]
            assert set(drawn) <= set(episodes)
            assert batch.valid.shape[-1] == max(reader.episode_rows(*step)[-1] - step[2] + 1 for step in drawn)
            self.check_batch(batch, burn_in=0)
        else:
            with pytest.raises(mr.NotEnoughData):
                self.sampler.sample_episodes(1)

    def check_all(self, steps):
        if self.kind == "independent":
            singles = [mr.AgentSampler(self.store, agent, **self.options) for agent in self.agents]
            index = np.concatenate([sampler.all().index for sampler in singles])
        else:
            index = (batch := self.sampler.all()).index
        self.by_index = dict(zip(index.tolist(), steps, strict=True))
        assert len(self.by_index) == len(steps)
        if self.kind != "independent":
            assert batch.weight is None
            self.check_batch(batch)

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
        if not independent:
            assert self.sampler.indices().tolist() == own[0]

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
                        self.check_draw(parts, i, step, burn_in, goal_row)
                        break
                    except AssertionError as failure:
                        failures.append(f"goal row {goal_row}: {failure}")
                else:
                    raise AssertionError(f"step {step}:\n" + "\n".join(failures))

    def check_draw(self, parts, i, step, burn_in, goal_row):
        team, lane, start = step
        if burn_in is None:
            own, shared = self.reader.step(*step, goal_row, start)
            for agent in team:
                assert_cell(parts[agent], i, own[agent] | shared)
            return
        length = parts[team[0]].valid.shape[-1] - burn_in
        rows = self.reader.sequence_rows(team, lane, start, burn_in, length, goal_row)
        cells = [self.reader.step(team, lane, row, goal_row, start) for row in [*rows, None]]
        for agent in team:
            part, wanted = parts[agent], [own[agent] | shared for own, shared in cells]
            assert part.valid[i].tolist() == [row is not None for row in rows], "valid"
            for position in range(len(rows)):
                assert_cell(part, (i, position), wanted[position], [*STEP_FIELDS, "first", "team_first"])
            if self.reader.n_step > 1:
                assert part.trajectory is None
                continue
            for position, row in enumerate([*rows, None]):
                follows = row is None and position > 0 and rows[position - 1] is not None
                names = ["obs", "action_mask", "state", "prev_action"]
                source = {n: wanted[position - 1].get(f"next_{n}") for n in names} if follows else wanted[position]
                assert_cell(part.trajectory, (i, position), source, names)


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
    """A turn-based store that has lost rows may pass over whole episodes next to them."""

    def told(agent, rewards, terminated):
        return agent, np.float32(rewards).tolist(), terminated

    wanted = [[told(x.agent, x.r, x.end == "terminated") for x in lives] for lives in log.episodes()]
    found = [[told(x.agent, x.reward, x.terminated) for x in episode.lives] for episode in store.episodes()]
    if log.turn_based and not all(log.holds(life, 0) for life in log.lives):
        wanted = [lives for lives in wanted if lives in found]
    assert found == wanted
