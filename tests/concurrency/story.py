"""Episodes in which every value tells its episode, step and agent, so that any row can be checked by itself.

An observation is all one *code*, `(episode * 8 + t) * 2 + agent`. Episodes have 1 to 7 steps, and "b" dies early in
some. A third end by termination, a third by truncation, and a third are cut off by the next `begin`.
"""

import itertools

import numpy as np
from gymnasium import spaces

import marl_replay as mr

AGENTS, GAMMA = ("a", "b"), 0.5


def new_store(capacity, lanes, width=5, **options):
    goal = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    wide = spaces.Box(-np.inf, np.inf, (width,), np.float64)
    seen = spaces.Dict({"observation": wide, "achieved_goal": goal, "desired_goal": goal})
    return mr.Store(
        dict.fromkeys(AGENTS, seen),
        dict.fromkeys(AGENTS, spaces.Discrete(3)),
        capacity,
        lanes=lanes,
        state_space=goal,
        extras={"note": wide},
        **options,
    )


def length_of(episode, agent):
    return np.where(agent == 0, 1 + episode % 7, np.minimum(1 + episode % 7, 1 + episode % 5))


def terminates(episode, agent):
    return (length_of(episode, agent) < length_of(episode, 0)) | (episode % 3 == 0)


def reward_of(code):
    return code % 11


def mask_of(code):
    return np.arange(3) != np.asarray(code)[..., None] % 3


def tell(store, lane, episodes=None):
    """Write episodes to a lane, and yield after each step. A later call goes on with new ones."""
    width = store.extra_spaces["note"].shape
    first = int(store.rings.cursors["episodes"][lane, 0]) + 2
    for number in itertools.islice(itertools.count(first), episodes):
        episode = number * store.lanes + lane
        lengths = [int(length_of(episode, agent)) for agent in range(2)]
        for t in range(lengths[0] + 1):
            codes = {name: (episode * 8 + t) * 2 + i for i, name in enumerate(AGENTS) if t <= lengths[i]}
            seen = {
                name: {"observation": np.full(width, float(code)), "achieved_goal": [code], "desired_goal": [-episode]}
                for name, code in codes.items()
            }
            infos = {name: {"action_mask": mask_of(code)} for name, code in codes.items()}
            state = [episode * 8 + t]
            if not t:
                store.begin(seen, infos, state=state, lane=lane)
                continue
            ends = {name: t == lengths[i] for i, name in enumerate(AGENTS) if name in codes}
            dies = {name: ends[name] and bool(terminates(episode, AGENTS.index(name))) for name in ends}
            store.add(
                {name: code % 3 for name, code in codes.items()},
                seen,
                {name: reward_of(code - 2) for name, code in codes.items()},
                dies,
                {name: ends[name] and not dies[name] and episode % 3 == 1 for name in ends},
                infos,
                state=state,
                extras={name: {"note": np.full(width, code - 2.0)} for name, code in codes.items()},
                lane=lane,
            )
            yield


def play(store, lane, episodes):
    return sum(1 for _ in tell(store, lane, episodes))


def distance(achieved, goal, extras):
    """A `reward_fn`. It must never see a torn row either."""
    assert (achieved // 16 == goal // 16).all() and (np.abs(extras["note"]) == achieved - 2).all()
    return (goal - achieved)[:, 0]


def reached(achieved, goal, extras):
    return (achieved == goal)[:, 0]


def same(values):
    """The one number of each wide value."""
    assert (values == values[..., :1]).all()
    return values[..., 0]


def check(batch, lanes, history=None, delay=None, **_):
    """Every field of every step of a batch. `write_back` may have changed the sign of a whole note."""
    frames = same(batch.obs["observation"])
    is_real = (batch.t >= 0 if batch.valid is None else batch.valid) & (True if batch.alive is None else batch.alive)
    is_real = np.broadcast_to(is_real, batch.reward.shape)

    def real(values):
        return np.broadcast_to(values, is_real.shape)[is_real]

    def newest(values):
        return (values[..., -1] if history else values)[is_real].astype(np.int64)

    code, window = newest(frames), real(batch.window)
    episode, t, agent = code // 16, code // 2 % 8, code % 2
    lane = batch.lane if batch.lane.ndim == batch.reward.ndim - (batch.alive is not None) else batch.lane[..., None]
    assert (episode > 0).all() and (episode % lanes == real(lane)).all() and (real(batch.t) == t).all()
    assert (window >= 1).all() and (t + window <= length_of(episode, agent)).all()
    assert (newest(same(batch.next_obs["observation"])) == code + 2 * window).all()
    for back in range(history or 0):
        assert (frames[..., -1 - back][is_real] == np.where(t >= back, code - 2 * back, 0)).all()
    if delay:
        assert (newest(same(batch.delayed_obs["observation"])) == code - 2 * np.minimum(t, delay)).all()
    if batch.prev_action is not None:
        assert (batch.prev_action[is_real] == (np.arange(3) == code[:, None] % 3) * (t[:, None] > 0)).all()
    assert (real(batch.action) == (code + 2) % 3).all() and (np.abs(same(batch.extras["note"])[is_real]) == code).all()
    assert (batch.action_mask[is_real] == mask_of(code)).all()
    assert (batch.next_action_mask[is_real] == mask_of(code + 2 * window)).all()
    assert (real(batch.state[..., 0]) == code // 2).all()

    steps = code[:, None] + 2 * np.arange(7)
    rewards, goal = reward_of(steps), newest(batch.obs["desired_goal"][..., 0])
    is_relabeled, is_last = goal > 0, t + window == length_of(episode, agent)
    assert (np.where(is_relabeled, goal // 16 == episode, goal == -episode)).all()
    assert (goal % 2 == agent)[is_relabeled].all() and (is_relabeled.any() <= (batch.relabeled is not None))
    sums = (np.where(is_relabeled[:, None], goal[:, None] - steps - 2, rewards) * GAMMA ** np.arange(7)).cumsum(1)
    assert np.allclose(real(batch.reward), sums[np.arange(len(code)), window - 1])
    assert (real(batch.terminated) == (is_last & terminates(episode, agent)))[~is_relabeled].all()
    assert real(batch.truncated)[is_last & ~terminates(episode, agent) & (episode % 3 == 1) & ~is_relabeled].all()
    assert np.allclose(real(batch.discount), GAMMA**window * ~real(batch.terminated))
    if batch.return_to_go is not None:
        assert np.isclose(real(batch.return_to_go)[:, None], sums).any(1).all()

    codes = np.zeros(is_real.shape, np.int64)
    codes[is_real] = code
    if batch.alive is not None:  # The team is at one moment, and is truncated as one.
        both = is_real.all(0)
        assert (codes[1] == codes[0] + 1)[both].all()
        assert (batch.truncated[0] == batch.truncated[1])[both & ~batch.terminated.any(0)].all()
    if batch.valid is not None:
        follows = is_real[..., 1:] & (batch.t[..., 1:] > 0) & is_real[..., :-1]
        assert (np.diff(codes)[follows] == 2).all()


OPTIONS = [
    {},
    {"history": 3, "n_step": 3, "prev_action": True},
    {"history": 2, "delay": 1, "priority": mr.Priority()},
    {"n_step": 2, "stride": 2, "return_to_go": True},
    {"n_step": 2, "hindsight": mr.Hindsight(distance)},
    {"history": 2, "n_step": 3, "hindsight": mr.Hindsight(distance, strategy="episode", terminated_fn=reached)},
    {"history": 2, "selector": mr.Shuffled()},
    {"n_step": 2, "selector": mr.Recent(3)},
]


def draws(store):
    """Functions that each draw from the store in one way, and check what comes."""
    kinds = (mr.JointSampler, mr.IndependentSampler, lambda store, **options: mr.AgentSampler(store, "b", **options))
    found = []
    for kind, options in itertools.product(kinds, OPTIONS):
        sampler = kind(store, gamma=GAMMA, seed=0, **options)
        calls = [lambda s: s.sample(16), lambda s: s.sample_sequences(4, 3, burn_in=1), lambda s: s.sample_episodes(3)]
        calls += [lambda s: s.all(), newest_rollout, get_newest] * hasattr(sampler, "all")
        calls += [lambda s: mr.Mix([s, s], [1, 1]).sample(8)] * ("selector" not in options)
        calls += [update] * ("priority" in options)
        found += [lambda s=sampler, call=call, own=options: check(call(s), store.lanes, **own) for call in calls]
        found.append(lambda s=sampler, own=options: check_latest(s, **own))
    return [*found, lambda: check_episodes(store), lambda: check_moments(store)]


def update(sampler):
    batch = sampler.sample(8)
    sampler.update_priorities(batch.index, np.random.default_rng(0).random(batch.index.shape))
    return batch


def newest_rollout(sampler):
    try:
        return sampler.rollout()
    except ValueError as error:
        assert isinstance(error, mr.NotEnoughData) or "overwritten before a rollout" in str(error)
        raise mr.NotEnoughData from None


def get_newest(sampler):
    if not len(index := sampler.indices()[-2:]):
        raise mr.NotEnoughData
    try:
        return sampler.get(index)
    except ValueError as error:
        assert "cannot be drawn" in str(error)
        raise mr.NotEnoughData from None


def check_latest(sampler, history=None, **_):
    batch = sampler.latest(None)
    if not batch.alive.any():
        raise mr.NotEnoughData
    frames = same(batch.obs["observation"])[batch.alive]
    code = (frames[:, -1] if history else frames).astype(np.int64)
    assert (code // 2 % 8 == batch.t[batch.alive]).all() and (batch.action_mask[batch.alive] == mask_of(code)).all()
    assert not history or (frames[:, -2] == np.where(code // 2 % 8, code - 2, 0)).all()


def check_episodes(store):
    for episode in store.episodes():
        for life in episode.lives:
            codes = same(life.obs["observation"])
            assert (codes == codes[0] + 2 * np.arange(len(codes))).all() and codes[0] // 2 % 8 == 0
            assert (life.reward == reward_of(codes[:-1])).all() and (life.action_mask == mask_of(codes)).all()


def check_moments(store):
    mean, _ = mr.AgentSampler(store, "a").moments()
    assert np.allclose(mean["observation"], mean["achieved_goal"])


def check_store(store):
    """All rows of a store that stands still."""
    batch = mr.JointSampler(store, history=2, gamma=GAMMA).all()
    check(batch, store.lanes, history=2)
    check_episodes(store)
    assert len(store) == len(mr.JointSampler(store)) == store.is_step.any(0).sum()
    return batch


def draw_every_way(ways):
    """Returns how many found something to draw."""
    drawn = 0
    for draw in ways:
        try:
            draw()
            drawn += 1
        except mr.NotEnoughData:
            pass
    return drawn
