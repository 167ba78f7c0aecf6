import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.utils.data import DataLoader

import marl_replay as mr
from marl_replay import export
from tests.compare import assert_same
from tests.play import NUMBER, RandomPlay, numbers_store, one_life
from tests.sampling.test_steps import counted


@pytest.fixture(autouse=True)
def minari_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


@pytest.mark.parametrize(("workers", "context"), [(0, None), (2, "fork"), (1, "spawn")])
def test_workers_and_passes_draw_different_batches(workers, context):
    dataset = export.as_dataset(mr.AgentSampler(one_life(range(90)), seed=0, device="cpu"), 16, batches=3)
    loader = DataLoader(dataset, batch_size=None, num_workers=workers, multiprocessing_context=context)

    batches = [*loader] if context == "spawn" else [*loader, *loader]

    assert len({tuple(batch.index.tolist()) for batch in batches}) == len(batches) == (3 if context == "spawn" else 6)
    assert all(torch.equal(batch.next_obs, batch.obs + 1) for batch in batches)


def torchrl_errors(data, group):
    """TorchRL's own squared DQN errors, for a network whose every value is the step in the observation."""
    from tensordict.nn import TensorDictModule, TensorDictSequential
    from torchrl.modules import QValueModule
    from torchrl.objectives import DQNLoss

    def key(name):
        return (group, name) if group else name

    net = torch.nn.Linear(3, 4, bias=False)
    net.weight.data[:] = torch.tensor([0, 0, 1.0])
    keys = [key(name) for name in ("action", "action_value", "chosen_action_value")]
    values = TensorDictModule(net, [key("observation")], [keys[1]])
    policy = TensorDictSequential(values, QValueModule("categorical", action_value_key=keys[1], out_keys=keys))
    loss = DQNLoss(policy, action_space="categorical", delay_value=False, reduction="none")
    loss.set_keys(
        action=keys[0], action_value=keys[1], value=keys[2], **{n: key(n) for n in ("reward", "done", "terminated")}
    )
    loss.make_value_estimator(gamma=0.5)
    return loss(data)["loss"]


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("kind", [mr.AgentSampler, mr.IndependentSampler, mr.JointSampler])
def test_torchrls_dqn_loss_computes_our_target(kind, n_step):
    store = counted(deaths={"agent_1": 2})
    batch = kind(store, store.agents, gamma=0.5, n_step=n_step, seed=0, device="cpu").sample(40)

    data = batch.to_tensordict()
    errors = torchrl_errors(data, None if kind is mr.AgentSampler else "agent")

    wanted = (batch.obs[..., 2] - batch.reward - batch.discount * batch.next_obs[..., 2]).square()
    assert data.batch_size == (40,) and torch.allclose(errors, wanted if kind is mr.AgentSampler else wanted.T)


def test_a_joint_tensordict_has_groups_and_the_teams_flags():
    batch = mr.JointSampler(counted(deaths={"agent_1": 2})).sample_episodes(2)

    data = batch.to_tensordict({"first": ["agent_0"], "rest": ["agent_1", "agent_2"]})

    assert data["rest", "observation"].shape == (2, 5, 2, 3) and data["next", "first", "reward"].shape == (2, 5, 1, 1)
    assert data["rest", "mask"][0, :, 0].tolist() == [True] * 3 + [False] * 2 and data["next", "state"].shape == (
        2,
        5,
        2,
    )
    assert data["next", "truncated"][0, :, 0].tolist() == [False] * 4 + [True] and not data["next", "terminated"].any()


@pytest.mark.parametrize("turn_based", [False, True])
def test_a_round_trip_through_minari_loses_nothing(turn_based):
    kinds = [("image", "shifted"), ("nested", "nested"), ("discrete", "box"), ("vector", "discrete")]
    play = RandomPlay(2, kinds, masks="infos", state=True, extras=True, ending=0.5, capacity=200, turn_based=turn_based)
    play.log.clear = play.store.clear = lambda: None
    store = play.run(60).store

    twin = export.from_minari([dataset.id for dataset in export.to_minari(store, "test/play").values()])

    assert twin.agents == store.agents and twin.turn_based == turn_based and twin.action_spaces == store.action_spaces
    for before, after in zip(store.episodes(), twin.episodes(), strict=True):
        for old, new in zip(before.lives, after.lives, strict=True):
            assert (old.agent, old.terminated) == (new.agent, new.terminated) and (turn_based or old.start == new.start)
            for name in ("obs", "action", "reward", "action_mask", "state", "extras"):
                assert_same(name, getattr(new, name), getattr(old, name))
    with pytest.raises(FileExistsError):
        export.to_minari(store, "test/play")


def test_minari_itself_reads_images_back_exactly():
    import minari

    frames = np.random.default_rng(0).integers(0, 256, (4, 40, 40, 3), np.uint8)
    export.to_minari(one_life(frames, [1, 2, 3], "truncated", seen=spaces.Box(0, 255, (40, 40, 3), np.uint8)), "pixels")

    (episode,) = minari.load_dataset("pixels/a-v0").iterate_episodes()

    assert (episode.observations == frames).all() and episode.rewards.tolist() == [1, 2, 3]
    assert episode.truncations.tolist() == [False, False, True] and "total_steps=3" in repr(episode)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_dataset_from_elsewhere_is_imported_if_its_lengths_agree():
    import minari
    from minari.data_collector import EpisodeBuffer

    def dataset(name, seen):
        episode = EpisodeBuffer(
            observations=np.array(seen),
            actions=[0, 1],
            rewards=[5, 6],
            terminations=[False] * 2,
            truncations=[False] * 2,
        )
        return minari.create_dataset_from_buffers(
            name, [episode] * 2, observation_space=spaces.Discrete(9), action_space=spaces.Discrete(2)
        )

    batch = mr.AgentSampler(export.from_minari(dataset("good-v0", [1, 2, 3]))).all()

    assert (batch.next_obs.tolist(), batch.truncated.tolist()) == ([2, 3] * 2, [False, True] * 2)
    with pytest.raises(ValueError, match="3 observations"):
        export.from_minari(dataset("short-v0", [1, 2]))


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(ImportError, match=r'pip install ".\[minari\]"'):
        export.to_minari(one_life([1, 2]), "name")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_extras_and_a_state_are_read_from_the_infos_of_a_dataset_from_elsewhere():
    import minari
    from minari.data_collector import EpisodeBuffer

    infos = {"with_reset": np.array([0, 7, 8]), "without": np.array([5, 6]), "state": np.array([10, 20, 30])}
    flags = {"terminations": [False, True], "truncations": [False, False]}
    episode = EpisodeBuffer(observations=np.array([1, 2, 3]), actions=[0, 1], rewards=[5, 6], infos=infos, **flags)
    dataset = minari.create_dataset_from_buffers(
        "infos-v0", [episode], observation_space=spaces.Discrete(9), action_space=spaces.Discrete(2)
    )

    store = export.from_minari(dataset, extras={"with_reset": NUMBER, "without": NUMBER}, state_space=NUMBER)

    batch = mr.AgentSampler(store).all()
    assert (batch.extras["with_reset"].tolist(), batch.extras["without"].tolist()) == ([7, 8], [5, 6])
    assert batch.next_state.tolist() == [20, 30]
    with pytest.raises(ValueError, match="infos of 'agent_0' have no 'other'"):
        export.from_minari(dataset, extras={"other": NUMBER})


@pytest.mark.parametrize("key", [3, "a/b", "", "."])
def test_a_key_that_minari_cannot_hold_is_refused_by_name_or_survives(tmp_path, key):
    odd, value = spaces.Dict({key: NUMBER}), {key: 4}
    with pytest.raises(ValueError, match=f"observation space of 'a' has the key {key!r}"):
        export.to_minari(one_life([(value,)] * 2, ends="terminated", seen=spaces.Tuple([odd])), "keys")
    assert not any(tmp_path.iterdir())

    store = numbers_store(state_space=odd, extras={key: NUMBER})
    store.begin({"a": 1}, state=value)
    store.add({"a": 0}, {"a": 2}, {"a": 0}, {"a": True}, {}, state=value, extras={"a": value})

    batch = mr.AgentSampler(export.from_minari(export.to_minari(store, "keys"))).all()
    assert batch.state == batch.extras == value
