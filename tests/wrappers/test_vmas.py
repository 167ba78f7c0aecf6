"""Real VMAS, against a log that is kept copy by copy."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import marl_replay as mr
from tests.compare import compare_episodes, compare_samplers
from tests.reference import Log

torch = pytest.importorskip("torch")
vmas = pytest.importorskip("vmas")

COPIES = 3
pytestmark = pytest.mark.filterwarnings("ignore:The Gymnasium Vector wrapper")


def make(scenario="simple_spread", **options):
    return vmas.make_env(scenario, COPIES, **{"max_steps": 4, "terminated_truncated": True, "seed": 0} | options)


class Logged:
    """Plays a recorder, and tells the log about each copy as if it were a parallel environment."""

    def __init__(self, env, lane=0):
        self.env = env
        self.simulator = getattr(env, "unwrapped", env.env)
        self.names = [agent.name for agent in self.simulator.agents]
        self.log = Log(env.store)
        self.lane = lane
        self.going = set()
        self.ends = set()

    def of_copy(self, values, copy):
        values = values if isinstance(values, dict) else dict(zip(self.names, values, strict=True))
        return {name: np.array(values[name][copy].tolist()) for name in self.env.store.agents}

    def began(self, copies):
        observations = [self.simulator.scenario.observation(agent) for agent in self.simulator.agents]
        for copy in copies:
            self.log.begin(self.of_copy(observations, copy), lane=self.lane + copy)
            self.going.add(copy)

    def step(self):
        actions = [action.squeeze(-1) for action in self.simulator.get_random_actions()]
        taken = [action.clone() for action in actions]
        by_name = self.simulator.dict_spaces and not isinstance(self.env, gymnasium.Env)
        result = self.env.step(dict(zip(self.names, actions, strict=True)) if by_name else actions)
        observations, rewards, terminated, truncated, _ = result
        for copy in sorted(self.going):
            flags = [dict.fromkeys(self.names, bool(own[copy])) for own in (terminated, truncated)]
            values = [self.of_copy(own, copy) for own in (taken, observations, rewards)]
            self.log.add(*values, *flags, lane=self.lane + copy)
            if terminated[copy] or truncated[copy]:
                self.going.remove(copy)
                self.ends.add("terminated" if terminated[copy] else "truncated")

    def compare(self):
        compare_episodes(self.env.store, self.log)
        compare_samplers(self.env.store, self.log, history=2, n_step=2)


@pytest.mark.parametrize(
    ("scenario", "options", "reset_options"),
    [
        ("simple_spread", {"continuous_actions": False}, {}),
        ("simple_speaker_listener", {"dict_spaces": True}, {"return_observations": False}),
        ("navigation", {"continuous_actions": False, "multidiscrete_actions": True}, {"return_info": True}),
    ],
)
def test_partial_resets_and_final_observations_equal_the_log(scenario, options, reset_options, anywhere):
    simulator = make(scenario, device=anywhere or "cpu", **options)
    simulator.scenario.done = lambda: simulator.agents[-1].state.vel[:, 0] > 0.1
    env = mr.record(simulator, capacity=90)
    play = Logged(env)
    random = np.random.default_rng(0)

    env.reset()
    play.began(range(COPIES))
    for _ in range(40):
        play.step()
        # Some copies wait after their end, and some are reset before it.
        for copy in range(COPIES):
            if random.random() < (0.05 if copy in play.going else 0.7):
                env.reset_at(copy, **reset_options)
                play.began([copy])
    play.step()

    assert env.store.agents == play.names and env.store.lanes == env.num_envs == COPIES
    assert play.ends == {"terminated", "truncated"}
    play.compare()


@pytest.mark.parametrize("options", [{}, {"dict_spaces": True, "wrapper_kwargs": {"return_numpy": False}}])
def test_the_gymnasium_vec_wrapper_has_a_lane_for_each_copy(options):
    env = mr.record(make(wrapper="gymnasium_vec", **options), capacity=90)
    play = Logged(env)

    for steps in (6, 2, 4):
        env.reset()
        play.began(range(COPIES))
        for _ in range(steps):
            play.step()

    assert isinstance(env, gymnasium.Env) and len(env.single_action_space) == 3
    assert len(env.store) == COPIES * (4 + 2 + 4)
    play.compare()


def test_some_agents_go_into_some_lanes_of_an_existing_store_without_a_first_reset(anywhere):
    simulator = make(device=anywhere or "cpu")
    store = mr.Store.for_env(simulator, 100, agents=["agent_2", "agent_0"], lanes=5)
    play = Logged(mr.record(simulator, store=store, lane=1, agents=store.agents), lane=1)

    play.began(range(COPIES))
    for steps in (2, 3):
        for _ in range(steps):
            play.step()
        play.env.reset_at(1)
        play.began([1])

    assert len(store) == 4 + 5 + 4
    play.compare()


def test_the_newest_observations_are_there_once_all_ended_copies_are_reset():
    env = mr.record(make(max_steps=1), capacity=90)
    env.step(env.get_random_actions())

    for copy in torch.arange(COPIES):
        assert env.reset_at(copy, return_observations=False) is None

    (seen,) = env.get_from_scenario(True, False, False, False)
    assert mr.JointSampler(env.store, device="cpu").latest(None).obs.equal(torch.stack(seen))


def test_extras_come_from_set_extras_or_the_infos(anywhere):
    number = spaces.Box(-np.inf, np.inf, ())
    simulator = make("navigation", n_agents=2, device=anywhere or "cpu")
    env = mr.record(simulator, capacity=90, extras={"value": number, "pos_rew": number})
    env.set_extras(
        {
            agent: {"value": torch.arange(3, device=simulator.device) + 10 * i}
            for i, agent in enumerate(env.store.agents)
        }
    )

    *_, infos = env.step(env.get_random_actions())

    extras = mr.JointSampler(env.store).all().extras
    assert extras["value"].tolist() == [[0, 1, 2], [10, 11, 12]]
    assert extras["pos_rew"].tolist() == [info["pos_rew"].tolist() for info in infos]
    with pytest.raises(ValueError, match="extra 'value' of 'agent_0' is in neither"):
        env.step(env.get_random_actions())


def test_a_store_on_the_simulators_device_gets_observations_and_extras_as_tensors(monkeypatch):
    env = mr.record(make(), capacity=90, extras={"memory": spaces.Box(0, 1, (50,))}, device="cpu")
    env.reset()
    sizes = []
    numpy = torch.Tensor.numpy
    monkeypatch.setattr(torch.Tensor, "numpy", lambda x, **options: sizes.append(x.shape[-1:]) or numpy(x, **options))

    env.set_extras({agent: {"memory": torch.ones(COPIES, 50)} for agent in env.store.agents})
    observations, *_ = env.step(env.get_random_actions())

    assert sizes and not {(50,), observations[0].shape[-1:]} & set(sizes)
    assert mr.JointSampler(env.store).all().next_obs.equal(torch.stack(observations))


def test_a_bad_action_is_refused_before_the_step_and_loses_nothing():
    env = mr.record(make(continuous_actions=False), capacity=90)
    good = torch.zeros(3, COPIES, dtype=torch.int64)

    with pytest.raises(ValueError, match="action of 'agent_1' holds 9"):
        env.step([good[0], good[1] + 9, good[2]])
    with pytest.raises(ValueError, match="action has 2 parts, but the environment has 3 agents"):
        env.step(list(good[:2]))

    env.step(list(good))
    assert len(env.store) == COPIES


def test_a_reset_past_the_recorder_is_noticed():
    simulator = make()
    env = mr.record(simulator, capacity=90)
    env.step(env.get_random_actions())
    simulator.reset_at(1)

    with pytest.raises(ValueError, match="past the recorder"):
        env.step(env.get_random_actions())

    assert [episode["agent_0"].truncated for episode in env.store.episodes()] == [True] * COPIES


def test_what_cannot_be_recorded_truthfully_is_refused():
    with pytest.raises(ValueError, match="terminated_truncated=True"):
        mr.record(make(terminated_truncated=False), capacity=90)
    with pytest.raises(ValueError, match="no global state"):
        mr.record(make(), capacity=90, state=True)
    with pytest.raises(ValueError, match="does not work on VMAS"):
        mr.delay_observations(mr.record(make(), capacity=90), 1)
