import gymnasium
import numpy as np
import pytest
import supersuit
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper

import marl_replay as mr
from envs import Counting
from marl_replay.environments import make
from tests.compare import compare_samplers
from tests.optional import black_death_v4
from tests.play import NUMBER
from tests.reference import Log, tree
from tests.wrappers.logs import play_parallel


class Tens(gymnasium.Env):
    """Episode `e` goes 10e, 10e + 1, ... and lasts `length` steps. Even episodes terminate."""

    observation_space, action_space = spaces.Dict(at=spaces.Box(0, 999, (1,))), spaces.Discrete(3)

    def __init__(self, length):
        self.length, self.episode = length, -1

    def _seen(self):
        at = 10 * self.episode + self.time
        return {"at": np.array([at], np.float32)}, {"action_mask": np.eye(3, dtype=np.int8)[at % 3], "p": at / 2}

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return self._seen()

    def step(self, action):
        self.time += 1
        (seen, info), over = self._seen(), self.time == self.length
        return seen, float(action), over and self.episode % 2 == 0, over and self.episode % 2 == 1, info


def log_of(store, lengths, steps):
    """What each copy of `Tens` goes through in so many real steps, taking action 1."""
    log = Log(store)
    for lane, (length, count) in enumerate(zip(lengths, steps, strict=True)):
        env, begun = Tens(length), store.rings.cursors["episodes"][lane, 0]
        for _ in range(begun):
            log.begin(*({"agent_0": part} for part in env.reset()), lane=lane)
            for _ in range(min(length, count)):
                log.add(*({"agent_0": part} for part in (1, *env.step(1))), lane=lane)
            count -= length
    return log


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_each_autoreset_mode_stores_the_true_steps_and_no_other(mode, kind, as_list):
    lengths = [1, 2, 3]
    inner = kind([lambda n=n: Tens(n) for n in lengths], copy=False, autoreset_mode=mode)
    env = mr.record(
        gymnasium.wrappers.vector.DictInfoToList(inner) if as_list else inner, capacity=36, extras={"p": NUMBER}
    )
    env.reset()
    for _ in range(12):
        _, _, ends, cuts, _ = env.step(np.ones(3, int))
        if mode is AutoresetMode.DISABLED and (ends | cuts).any():
            env.reset(options={"reset_mask": ends | cuts})
    env.close()

    steps = [6, 8, 9] if mode is AutoresetMode.NEXT_STEP else [12] * 3
    assert env.store.total_steps == sum(steps)
    compare_samplers(env.store, log_of(env.store, lengths, steps), history=2, n_step=2)


def test_a_native_vector_environment():
    env = mr.record(gymnasium.make_vec("CartPole-v1", 4), capacity=1000)
    env.reset(seed=0)
    finals = []
    for _ in range(40):
        seen, _, ends, *_ = env.step(np.zeros(4, int))
        finals += seen[ends].tolist()

    batch = mr.AgentSampler(env.store).all()
    assert sorted(batch.next_obs[batch.terminated].tolist()) == sorted(finals) != [] and (batch.reward == 1).all()


def test_a_bad_action_is_refused_before_any_copy_moves_and_a_lost_final_observation_is_not_guessed():
    inner = SyncVectorEnv([lambda: Tens(2)] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    step = inner.step
    inner.step = lambda actions: (*step(actions)[:4], {})
    env = mr.record(inner, capacity=20)
    env.reset()

    with pytest.raises(ValueError, match="action of 'agent_0' holds 7"):
        env.step([1, 7])
    env.step([1, 1])
    with pytest.raises(ValueError, match="final_obs"):
        env.step([1, 1])

    assert mr.AgentSampler(env.store).all().truncated.tolist() == [True, True]


class Masked(BaseParallelWrapper):
    """Puts a mask in the infos, which tells the step."""

    def _mask(self, observations, *rest):
        infos = {agent: {"action_mask": np.eye(4, dtype=np.int8)[int(seen[2])]} for agent, seen in observations.items()}
        return observations, *rest[:-1], infos

    def reset(self, seed=None, options=None):
        return self._mask(*self.env.reset(seed, options))

    def step(self, actions):
        return self._mask(*self.env.step(actions))


def vectorised(env, copies=0, **options):
    env = supersuit.pettingzoo_env_to_vec_env_v1(env)
    return supersuit.concat_vec_envs_v1(env, copies, **options) if copies else env


@pytest.mark.parametrize(("copies", "cpus"), [(0, 0), (3, 0), (3, 2)])
def test_supersuit_copies_are_lanes_with_their_true_final_observations(copies, cpus):
    inner, lanes = vectorised(Masked(Counting(agents=2, length=3)), copies, num_cpus=cpus), copies or 1
    if cpus:
        with pytest.raises(ValueError, match="agents="):
            mr.record(inner, capacity=60)
    env = mr.record(inner, capacity=60, agents=["agent_0", "agent_1"] if cpus else None, extras={"p": NUMBER})
    env.reset()
    with pytest.raises(ValueError, match="set_extras"):
        env.step(np.zeros(2 * lanes, int))
    for _ in range(4):
        env.set_extras({"p": np.arange(2 * lanes)})
        env.step_async(np.arange(2 * lanes) % 4)
        env.step_wait()
    inner.close()

    batch = mr.JointSampler(env.store).all()["agent_1"]
    assert batch.next_obs.tolist() == [[1, 1, 1], [1, 1, 2], [1, 1, 3], [1, 2, 1]] * lanes
    assert batch.obs[3].tolist() == [1, 2, 0] and batch.truncated.tolist() == [False, False, True, False] * lanes
    assert batch.action_mask.argmax(1).tolist() == [0, 1, 2, 0] * lanes and batch.next_action_mask[2].all()
    assert batch.extras["p"].tolist() == np.repeat(2 * np.arange(lanes) + 1, 4).tolist()
    assert (batch.action == batch.extras["p"] % 4).all()


def test_what_supersuit_hides_is_refused_with_advice():
    with pytest.raises(ValueError, match='base_class="gymnasium"'):
        mr.record(vectorised(Counting(), 2, base_class="stable_baselines3"), capacity=50)
    with pytest.raises(ValueError, match="store=store, lane=i"):
        mr.record(vectorised(Counting(), 2), capacity=50, state=True)


def test_stable_baselines_wrapper_goes_around_the_recorder():
    from supersuit.vector.sb3_vector_wrapper import SB3VecEnvWrapper

    recorder = mr.record(vectorised(make("simple_spread", max_cycles=2), 2), capacity=50)
    env = SB3VecEnvWrapper(recorder)
    env.reset()
    for _ in range(3):
        env.step(np.zeros(6, int))

    assert len(recorder.store) == 6


def test_black_death_inside_worker_processes_is_noticed():
    def hidden(env):
        return mr.record(vectorised(env, 2, num_cpus=2), capacity=50, agents=env.possible_agents)

    def play(env):
        env.reset()
        try:
            for _ in range(4):
                env.step(np.zeros(6, int))
        finally:
            env.close()

    with pytest.raises(ValueError, match="black_death_v3"):
        play(hidden(supersuit.black_death_v3(Counting(length=3))))
    with pytest.warns(UserWarning, match="only zeros"):
        play(hidden(black_death_v4(Counting(deaths={"agent_1": 0}))))


def test_copies_with_early_deaths_share_a_store():
    store = mr.Store.for_env(Counting(), 40, lanes=2, state=True)
    log = Log(store)
    for lane in range(2):
        play_parallel(mr.record(Counting(deaths={"agent_1": lane}), store=store, lane=lane), log, 12, lane)

    compare_samplers(store, log, n_step=2)


@pytest.mark.parametrize("mode", [*AutoresetMode, "supersuit"])
def test_a_delayed_vector_environment_shows_what_the_sampler_gives(mode):
    if mode == "supersuit":
        inner = vectorised(Counting(agents=1, length=4), 2)
    else:
        inner = SyncVectorEnv([lambda: Tens(2), lambda: Tens(5)], autoreset_mode=mode)
    env = mr.delay_observations(mr.record(inner, capacity=100), 2, history=2)
    sampler, finals = mr.AgentSampler(env.store, delay=2, history=2), []
    seen, _ = env.reset()
    for step in range(9):
        now = sampler.latest(lane=None)
        assert (seen[now.alive] == now.augmented_obs[now.alive]).all()
        seen, _, ends, cuts, infos = env.step(np.full(2, step % 3))
        for slot in np.flatnonzero(ends | cuts):
            final = infos[slot]["terminal_observation"] if mode == "supersuit" else infos.get("final_obs", seen)[slot]
            finals.append(final.tolist())
        if mode is AutoresetMode.DISABLED and (ends | cuts).any():
            seen, _ = env.reset(options={"reset_mask": ends | cuts})

    batch = sampler.all()
    tree(
        np.testing.assert_array_equal,
        sorted(batch.next_augmented_obs[batch.terminated | batch.truncated].tolist()),
        sorted(finals),
    )
