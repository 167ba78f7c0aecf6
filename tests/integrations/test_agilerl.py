"""AgileRL's own training loop, on its own memory and on ours. `make test-agilerl` runs these where it is installed."""

import functools
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces

import marl_replay as mr
from envs import Counting
from marl_replay.environments import make
from tests.docstrings import IN_AGILERL, examples_in, lacking, public_names, run_example
from tests.pages import blocks

pytest.importorskip("agilerl")

from agilerl.algorithms import MADDPG, MATD3
from agilerl.components import ReplayBuffer as StockBuffer
from agilerl.components.data import MultiAgentTransition, transition_to_tensordict
from agilerl.training.train_multi_agent_off_policy import train_multi_agent_off_policy
from agilerl.vector.pz_async_vec_env import AsyncPettingZooVecEnv

from marl_replay.integrations.agilerl import KeepFinalObservation, ReplayBuffer, VectorEnv

pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
COPIES = 2


def train(env, memory, algorithm=MADDPG, learning_delay=0):
    """Two generations of 24 steps, each followed by an evaluation in the same environment."""
    torch.manual_seed(0)
    np.random.seed(0)
    env.reset(seed=0)
    copies = getattr(env, "num_envs", 1)
    seen = getattr(env, "single_observation_space", env.observation_space)
    actions = getattr(env, "single_action_space", env.action_space)
    agents = env.possible_agents
    learner = algorithm([*map(seen, agents)], [*map(actions, agents)], agents, vect_noise_dim=copies, batch_size=8)
    settings = {"max_steps": 48, "evo_steps": 24, "learning_delay": learning_delay, "wb": False, "verbose": False}
    train_multi_agent_off_policy(env, "test", algorithm.__name__, [learner], memory, **settings)
    return learner


def all_of_theirs(memory, copies=COPIES):
    return memory.storage[: len(memory)].view(-1, copies).permute(1, 0).reshape(-1)


def all_of_ours(memory):
    return memory._as_tensordict(memory.sampler.all())


def on_both(build, copies=COPIES):
    """The transitions of a run on its own memory, and of the same run on ours. No learning sets the two apart."""
    theirs = StockBuffer(500)
    train(AsyncPettingZooVecEnv([build] * copies) if copies > 1 else build(), theirs, learning_delay=500)
    env = VectorEnv([build] * copies) if copies > 1 else KeepFinalObservation(build())
    ours = ReplayBuffer(env, 500)
    train(env, ours, learning_delay=500)
    assert (len(ours), ours.size, ours.counter) == (len(theirs), theirs.size, theirs.counter) == (48, 48, 48)
    return all_of_theirs(theirs, copies), all_of_ours(ours)


def assert_same(found, wanted):
    torch.testing.assert_close(found.to_dict(), wanted.to_dict(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("copies", [1, COPIES])
def test_its_own_memory_bootstraps_from_the_next_episode_and_ours_does_not(copies):
    theirs, ours = on_both(Counting, copies)

    _, episode, step = theirs["obs", "agent_0"].T
    is_last = step == 4
    assert is_last.sum() >= 8 and not theirs["done", "agent_0"].any()
    assert theirs["next_obs", "agent_0"][is_last].tolist() == [[0, number + 1, 0] for number in episode[is_last]]
    assert ours["next_obs", "agent_0"][is_last].tolist() == [[0, number, 5] for number in episode[is_last]]
    assert_same(ours[~is_last], theirs[~is_last])
    assert_same(ours.exclude("next_obs"), theirs.exclude("next_obs"))


def test_agents_with_different_spaces_and_continuous_actions():
    build = functools.partial(make, "simple_speaker_listener", max_cycles=5, continuous_actions=True)
    theirs, ours = on_both(build)

    differs = (ours["next_obs", "listener_0"] != theirs["next_obs", "listener_0"]).any(1)
    assert differs.nonzero().ravel().tolist() == [start + step for start in (0, 12, 24, 36) for step in (4, 9)]
    assert_same(ours[~differs], theirs[~differs])
    assert_same(ours.exclude("next_obs"), theirs.exclude("next_obs"))


def comings_and_goings():
    return Counting(deaths={"agent_1": 1}, joins={"agent_2": 2})


@pytest.mark.parametrize("copies", [1, COPIES])
def test_a_missing_agent_is_nan_as_in_its_own_memory(copies):
    theirs, ours = on_both(comings_and_goings, copies)

    step = theirs["obs", "agent_0"][:, 2]
    for agent, acts in (("agent_1", step <= 1), ("agent_2", step >= 2)):
        theirs["action", agent][~acts] = 0
        for field in ("obs", "reward", "done"):  # Its own memory has leftovers next to a death or a join.
            theirs[field, agent][~acts] = torch.nan
        theirs["next_obs", agent][step >= 2 if agent == "agent_1" else step == 0] = torch.nan
    assert_same(ours[step < 4], theirs[step < 4])
    assert ours["next_obs", "agent_1"][step == 4].isnan().all()
    assert ours["done", "agent_1"][step == 1].all() and not ours["next_obs", "agent_2"][step == 1].isnan().any()


@pytest.mark.parametrize("algorithm", [MADDPG, MATD3])
def test_the_algorithms_learn_from_it_and_evaluation_leaves_no_step(algorithm):
    env = VectorEnv([comings_and_goings] * COPIES)
    memory = ReplayBuffer(env, 500)

    learner = train(env, memory, algorithm)

    assert memory.sampler.stats()["drawn"] > 32 and len(memory) == 48
    assert np.isfinite([loss[1] for loss in learner.learn(memory.sample(8)).values()]).all()
    lives = [{life.agent: len(life.reward) for life in episode.lives} for episode in memory.store.episodes()]
    assert lives.count({"agent_0": 5, "agent_1": 2, "agent_2": 3}) == 8


class Mixed(Counting):
    """Its observations have an image, a choice and doubles. It cuts off "agent_2" alone, in its third step."""

    def __init__(self, is_dict):
        super().__init__(deaths={"agent_1": 1})
        parts = {"image": spaces.Box(0, 255, (3, 20, 20), np.uint8), "step": spaces.Discrete(9)}
        parts["vector"] = spaces.Box(0, 99, (3,), np.float64)
        self._seen = spaces.Dict(parts) if is_dict else spaces.Tuple(parts.values())

    def _observe(self, agents):
        seen = {}
        for agent, vector in super()._observe(agents).items():
            parts = {"image": np.full((3, 20, 20), vector[2], np.uint8), "step": int(vector[2]), "vector": vector / 3}
            seen[agent] = parts if isinstance(self._seen, spaces.Dict) else tuple(parts.values())
        return seen

    def step(self, actions):
        result = super().step(actions)
        if self._time == 3:
            result[3]["agent_2"] = True
            self.agents.remove("agent_2")
        return result


def play(env, memories, steps):
    obs, _ = env.reset(seed=0)
    for _ in range(steps):
        next_obs, reward, done, *_ = env.step(dict.fromkeys(env.possible_agents, np.zeros(COPIES, int)))
        action = dict.fromkeys(env.possible_agents, np.zeros((COPIES, 4)))
        data = MultiAgentTransition(obs=obs, action=action, reward=reward, next_obs=next_obs, done=done)
        data = transition_to_tensordict(data)
        data.batch_size = torch.Size([COPIES])
        for memory in memories:
            memory.add(data.clone())
        obs = next_obs
    env.close()
    return data


@pytest.mark.parametrize("is_dict", [True, False])
@pytest.mark.parametrize("compress", [False, True])
def test_observations_of_several_parts_and_dtypes(is_dict, compress):
    env = VectorEnv([functools.partial(Mixed, is_dict)] * COPIES)
    memory, stock = ReplayBuffer(env, 500, compress=compress), StockBuffer(500)

    play(env, [memory, stock], 5)

    ours, theirs = all_of_ours(memory), all_of_theirs(stock)
    assert_same(ours["obs", "agent_0"], theirs["obs", "agent_0"])
    assert_same(ours["next_obs", "agent_2"][:3], theirs["next_obs", "agent_2"][:3])
    image = ours["next_obs", "agent_0", "image" if is_dict else "tuple_obs_0"]
    assert image[:, 0, 0, 0].tolist() == [1, 2, 3, 4, 5] * COPIES
    episode = next(memory.store.episodes())
    assert [(len(life.reward), life.terminated) for life in episode.lives] == [(5, False), (2, True), (3, False)]


def test_bad_input_is_refused_by_name(tmp_path):
    env = VectorEnv([Counting] * COPIES)
    memory = ReplayBuffer(env, 8, path=tmp_path)
    data = play(env, [memory], 3)
    assert memory.is_full and memory.sample(4, True)["idxs"].shape == (4,)

    with pytest.raises(ValueError, match=r"reward of 'agent_1' is missing"):
        memory.add(data.exclude(("reward", "agent_1")))
    with pytest.raises(ValueError, match=r"action of 'agent_2' holds inf.*Nothing was stored"):
        memory.add(data.set(("action", "agent_2"), torch.full((COPIES, 4), torch.inf)))
    with pytest.raises(TypeError, match="drops final observations"):
        ReplayBuffer(Counting(), 500)
    with pytest.raises(TypeError, match="cannot use the option 'n_step'"):
        ReplayBuffer(env, 500, n_step=3)
    assert len(memory) == memory.counter == 6

    memory.clear()
    with pytest.raises(mr.NotEnoughData):
        memory.sample(1)


def test_a_pickled_memory_goes_on_once_it_has_an_environment():
    env = VectorEnv([Counting] * COPIES)
    memory = ReplayBuffer(env, 500)
    data = play(env, [memory], 3)

    loaded = pickle.loads(pickle.dumps(memory))

    assert_same(loaded.sample(9), memory.sample(9))
    with pytest.raises(ValueError, match=r"assign memory\.env"):
        loaded.add(data)
    loaded.env = VectorEnv([Counting] * COPIES)
    play(loaded.env, [loaded], 5)
    assert len(loaded) == 16 and all_of_ours(loaded)["next_obs", "agent_0"][-1].tolist() == [0, 1, 5]


def test_the_code_of_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = [block for block in blocks("docs/trainers.md", "py") if "agilerl" in block]

    exec(code, names := {})

    assert len(names["memory"]) > 0


@pytest.mark.parametrize("docstring", examples_in(IN_AGILERL), ids=lambda docstring: docstring.name)
def test_the_example_of_a_docstring_gives_what_it_shows(docstring, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    report = run_example(docstring)

    assert not report, report


def test_all_that_is_public_has_a_docstring_and_each_class_an_example():
    assert [fault for name, value in public_names(IN_AGILERL).items() for fault in lacking(name, value)] == []
