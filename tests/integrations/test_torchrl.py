"""TorchRL's own collector, losses and trainer, on its own buffer and on ours."""

import copy
import io

import numpy as np
import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs, modules, objectives, trainers
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import marl_replay as mr
from envs import BitFlipping, Counting
from marl_replay.environments import make
from marl_replay.integrations.torchrl import ReplayBuffer
from tests.optional import weighs_agents

pytestmark = pytest.mark.filterwarnings("ignore::Warning:(?!marl_replay)")
FLAGS = ("done", "terminated", "truncated")


def zoo(env, **options):
    return envs.PettingZooWrapper(env, **{"categorical_actions": True, "seed": 0} | options)


def counting(**options):
    return zoo(Counting(deaths={"agent_1": 2}), use_mask=True, return_state=True, **options)


def vmas(scenario="navigation", **options):
    return envs.VmasEnv(scenario, num_envs=3, max_steps=6, seed=0, **options)


def with_returns(env):
    return envs.TransformedEnv(env, envs.Compose(envs.RewardSum(), envs.InitTracker(), envs.StepCounter(4)))


def module(function, group, inputs, *outputs):
    return TensorDictModule(function, [(group, name) for name in inputs], [(group, name) for name in outputs])


def size_of(env, group):
    return env.observation_spec[group, "observation"].shape[-1]


def q_policy(env, group):
    keys = [(group, name) for name in ("action", "action_value", "chosen_action_value")]
    net = nn.Linear(size_of(env, group), env.full_action_spec[keys[0]].n)
    choice = modules.QValueModule("categorical", action_value_key=keys[1], out_keys=keys)
    return TensorDictSequential(module(net, group, ["observation"], "action_value"), choice)


def q_policies(env):
    return TensorDictSequential(*(q_policy(env, group) for group in env.group_map))


CASES = {
    "one group": (lambda: zoo(make("simple_spread", max_cycles=7)), q_policies),
    "two groups": (lambda: zoo(make("simple_adversary", max_cycles=7), return_state=True), q_policies),
    "one-hot actions": (lambda: zoo(Counting(), categorical_actions=False), None),
    "a death ends all": (counting, q_policies),
    "play goes on after a death": (lambda: counting(done_on_any=False), q_policies),
    "Dict observations": (lambda: zoo(BitFlipping(bits=2), use_mask=True, done_on_any=False), None),
    "zombies": (lambda: zoo(make("knights_archers_zombies", max_cycles=9), use_mask=True), None),
    "turns and action masks": (lambda: zoo(make("tictactoe"), use_mask=True), None),
    "copies": (lambda: envs.SerialEnv(2, lambda: counting(done_on_any=False)), None),
    "VMAS": (vmas, None),
    "VMAS, transformed": (lambda: with_returns(vmas(continuous_actions=False)), q_policies),
    "VMAS, two groups": (lambda: vmas("simple_tag", continuous_actions=False), q_policies),
    "one agent": (lambda: with_returns(envs.GymEnv("CartPole-v1")), None),
}


def collect(buffer_of, build, policy_of=None, frames=72):
    torch.manual_seed(0)
    env = build()
    env.set_seed(0)
    buffer = buffer_of(env)
    policy = policy_of and policy_of(env)
    for _ in Collector(env, policy, frames_per_batch=24, total_frames=frames, replay_buffer=buffer):
        pass
    return buffer


def stock(env):
    return TensorDictReplayBuffer(storage=LazyTensorStorage(900, ndim=1 + len(env.batch_size)))


def ours(**options):
    return lambda env: ReplayBuffer(env, 900, **options)


def assert_same(found, wanted, has_deaths=False):
    """But an absent agent's values are zeros, survivors are truncated, and one that has terminated is not."""
    for key in wanted.keys(True, True):
        path = (key,) if isinstance(key, str) else key
        group = path[path[0] == "next"]
        expected = wanted[key]
        if has_deaths and (group, "mask") in wanted.keys(True):
            alive = wanted[group, "mask"]
            cut_off = wanted["next", "done"] & ~wanted["next", group, "done"][..., 0]
            if path in [("next", group, "done"), ("next", group, "truncated")]:
                expected = expected | cut_off[..., None]
            elif path == (group, "truncated"):
                expected = expected | ~alive[..., None]
            elif path == ("next", group, "mask"):
                expected = expected & ~cut_off
            elif "action" in path[-1] or path[:2] == (group, "observation"):
                expected = expected * alive.reshape(*alive.shape, *[1] * (expected.ndim - 2))
        elif path == ("next", group, "truncated"):
            expected = expected & ~wanted["next", group, "terminated"]
        if path[-1] == "action_mask":  # As in every batch, a mask without a legal action is all true.
            expected = expected | ~expected.any(-1, keepdim=True)
        if key != "index":
            torch.testing.assert_close(found[key], expected, rtol=0, atol=0, msg=lambda text, k=key: f"{k}: {text}")


@pytest.mark.parametrize("case", CASES)
def test_the_same_collector_leaves_the_same_transitions_in_both_buffers(case):
    theirs = collect(stock, *CASES[case])
    buffer = collect(ours(), *CASES[case])

    assert len(buffer) == len(theirs) == buffer.write_count == 72
    assert_same(buffer[:], theirs[:].reshape(-1), has_deaths="turns" not in case)
    assert buffer.sampler.all().t.max() > 0, "Steps share their observations."
    for key in theirs[:].keys(True):
        assert buffer.sample(5)[key].shape[1:] == buffer[:][key].shape[1:]


def test_the_store_has_the_agents_own_names_lives_and_fields():
    buffer = collect(ours(), counting, q_policies, frames=24)

    episode = next(buffer.store.episodes())

    assert episode["agent_1"].terminated and episode["agent_0"].truncated and not episode["agent_0"].terminated
    assert episode["agent_2"].obs[:, 2].tolist() == [0, 1, 2, 3]
    assert buffer.store.action_spaces["agent_0"].n == 4
    assert set(buffer.store.extra_spaces) == {"action_value", "chosen_action_value", "team/collector/traj_ids"}


def rollout(env, steps=12):
    return env.rollout(steps, break_when_any_done=False)


@pytest.mark.parametrize("form", ["flat", "shuffled", "one by one", "lazy"])
def test_a_batch_in_any_form_gives_the_same_transitions(form):
    env = vmas()
    data = rollout(env)
    data["number"] = torch.arange(36).view(3, 12)
    buffer = ReplayBuffer(env, 900)

    if form == "one by one":
        for step in data.reshape(-1):
            buffer.add(step)
    elif form == "lazy":
        buffer.extend(type(data).lazy_stack(data.unbind(1), 1))
    else:
        buffer.extend(data.reshape(-1)[torch.randperm(36) if form == "shuffled" else slice(None)])

    held = buffer[:]
    assert_same(held[held["number"].argsort()], data.reshape(-1))
    assert form not in ("flat", "lazy") or buffer.sampler.all().t.max() == 5


def test_a_new_trajectory_number_ends_an_episode_unless_an_agents_death_has_caused_it():
    env = counting(done_on_any=False)
    data = rollout(env, 5)
    data["collector", "traj_ids"] = torch.tensor([0, 1, 1, 2, 3])  # "agent_1" dies in the third step.
    buffer = ReplayBuffer(env, 900)

    buffer.extend(data)

    assert [len(episode["agent_0"].reward) for episode in buffer.store.episodes()] == [1, 4]
    assert buffer[:]["collector", "traj_ids"].tolist() == [0, 1, 1, 2, 3]


@pytest.mark.parametrize("build", [lambda: envs.GymEnv("Pendulum-v1"), lambda: counting(done_on_any=False)])
def test_a_step_whose_next_one_never_comes_keeps_its_flags(build):
    env = build()
    data = rollout(env)[::2]
    buffer = ReplayBuffer(env, 900)

    buffer.extend(data)

    assert buffer.sampler.all().truncated[0, :-1].all()
    assert_same(buffer[:], data, has_deaths=True)


def test_the_workers_of_a_collector_get_a_lane_each():
    data = torch.stack([rollout(zoo(Counting(length=length)), 8) for length in (8, 4)])
    buffer = ReplayBuffer(zoo(Counting()), 900, lanes=2)

    for part in data.split(2, 1):
        buffer.extend(part.reshape(-1))

    assert sorted(len(episode["agent_0"].reward) for episode in buffer.store.episodes()) == [4, 4, 8]


@pytest.mark.parametrize("kind", [envs.SerialEnv, envs.ParallelEnv])
@pytest.mark.parametrize("build", [lambda: envs.GymEnv("CartPole-v1"), counting], ids=["Gymnasium", "PettingZoo"])
def test_copies_of_an_environment_need_not_have_started_and_stay_whole(kind, build):
    env = envs.TransformedEnv(kind(2, build, **{"mp_start_method": "fork"} if kind is envs.ParallelEnv else {}))
    buffer = ReplayBuffer(env, 900)
    env.reset()
    ReplayBuffer(env, 900)

    buffer.extend(rollout(env, 3))
    env.close()

    assert len(buffer) == 6 and buffer.store.lanes == 2 and buffer.store.agents[0] == "agent_0"


def test_each_of_several_groups_has_its_own_team_reward_and_may_have_its_own_buffer():
    env = CASES["two groups"][0]()
    data = rollout(env)
    both, one = ReplayBuffer(env, 900), ReplayBuffer(env, 900)

    both.extend(data)
    one.extend(data.exclude("adversary", ("next", "adversary")))

    assert ("next", "reward") not in both[:].keys(True) and one.store.agents == ["agent_0", "agent_1"]
    for group in ("adversary", "agent"):
        assert (both[:]["next", "team_reward", group] == data["next", group, "reward"].mean(1)).all()
    assert (one[:]["next", "reward"] == both[:]["next", "team_reward", "agent"]).all()
    assert_same(one[:], data.exclude("adversary", ("next", "adversary")))


def test_a_reward_that_was_moved_to_the_root_is_everyones():
    env = zoo(Counting(length=3))
    data = rollout(env, 3).exclude(("next", "agent", "reward")).set(("next", "reward"), torch.tensor([[1.0], [2], [4]]))
    buffer = ReplayBuffer(env, 900, n_step=2, gamma=0.5)

    buffer.extend(data)

    assert buffer[:]["next", "reward"].tolist() == [[1 + 0.5 * 2], [2 + 0.5 * 4], [4]]


def test_the_policys_keys_are_zeros_in_random_play_before_and_after_it():
    env = counting(done_on_any=False)
    chosen = env.rollout(5, q_policies(env))
    random = rollout(env, 5)
    buffer = ReplayBuffer(env, 900, n_step=2, gamma=0.5)

    for data in (random, chosen, random):
        buffer.extend(data)

    values = buffer[:]["agent", "action_value"][:, 0]
    assert (values[5:10] == chosen["agent", "action_value"][:, 0]).all()
    assert not values[:5].any() and not values[10:].any()
    assert (buffer[:5].exclude("index") == buffer[10:].exclude("index")).all()


def test_the_padding_of_split_trajectories_is_no_step():
    env = counting()
    buffer = ReplayBuffer(env, 900)

    for data in Collector(env, None, frames_per_batch=7, total_frames=7, split_trajs=True):
        buffer.extend(data)

    assert data.numel() == 9 and buffer[:]["agent", "observation"][:, 0, 2].tolist() == [0, 1, 2, 0, 1, 2, 0]


def test_n_step_returns_say_how_far_they_reach():
    buffer = collect(ours(n_step=2, gamma=0.5), lambda: zoo(Counting(length=3)), frames=24)

    data = buffer[:3]

    first = data["next", "agent", "reward"][2, 0].item() - 2
    assert data["next", "agent", "reward"][:, 0, 0].tolist() == [1.5 * first + 0.5, 1.5 * first + 2, first + 2]
    assert data["steps_to_next_obs"].tolist() == [[2], [2], [1]]
    assert data["next", "done"].tolist() == [[False], [True], [True]]
    assert (data["next", "reward"] == data["next", "agent", "reward"].mean(1)).all()


def test_other_options_add_their_fields_to_each_group():
    options = {"history": 2, "prev_action": True, "delay": 1, "return_to_go": True}
    buffer = collect(ours(**options), *CASES["two groups"])

    data, batch = buffer[:], buffer.sampler.all()

    for key, field in [("observation", "obs"), *((name, name) for name in ("prev_action", "augmented_obs"))]:
        assert (data["agent", key][:, 1].numpy() == getattr(batch["agent_1"], field)).all()
        assert (data["next", "adversary", key][:, 0].numpy() == getattr(batch["adversary_0"], f"next_{field}")).all()
    assert (data["agent", "return_to_go"][:, 0, 0].numpy() == batch["agent_0"].return_to_go).all()


def test_hindsight_relabels_a_groups_goals_and_rewards():
    hindsight = mr.Hindsight(lambda achieved, goal, _: 7.0 * (achieved == goal).all(-1), ratio=1)
    data = collect(ours(hindsight=hindsight, seed=0), *CASES["Dict observations"]).sample(64)["next", "agent"]

    reached = (data["observation", "achieved_goal"] == data["observation", "desired_goal"]).all(-1)

    assert set(data["reward"].unique().tolist()) == {0, 7} and reached[data["reward"][..., 0] == 7].all()


def test_bad_batches_are_refused_by_key_and_nothing_is_stored():
    env = counting()
    data = rollout(env)
    buffer = ReplayBuffer(env, 900, n_step=2, gamma=0.5)
    with pytest.raises(ValueError, match=r"\('next', 'reward'\) would not fit"):
        buffer.extend(data.clone().set(("next", "reward"), torch.zeros(12, 1)))
    buffer.extend(data)
    broken = data.clone()
    broken["next", "agent", "reward"][-1, 2] = torch.inf

    with pytest.raises(ValueError, match=r"reward of 'agent_2' is inf.*Nothing was stored"):
        buffer.extend(broken)
    with pytest.raises(ValueError, match=r"lacks the key \('next', 'state'\)"):
        buffer.extend(data.exclude(("next", "state")))
    with pytest.raises(ValueError, match=r"traj_ids'\) holds 2147483648"):
        buffer.extend(data.clone().set(("collector", "traj_ids"), torch.full((12,), 2**31)))
    with pytest.raises(ValueError, match="Give a batch_size"):
        buffer.sample()
    assert len(buffer) == 12
    with pytest.warns(UserWarning, match=r"did not have the keys \[\('next', 'late'\)\]"):
        buffer.extend(data.clone().set(("next", "late"), torch.zeros(12)))


def test_a_group_whose_agents_differ_is_refused():
    env = zoo(make("simple_adversary"), group_map=envs.MarlGroupMapType.ALL_IN_ONE_GROUP)

    with pytest.raises(ValueError, match="group_map"):
        ReplayBuffer(env, 900)


# Learning


class Critic(nn.Linear):
    def forward(self, observation, action):
        return super().forward(torch.cat([observation, action], -1))


def loss_of(name, env, group):
    """The loss, and the policy that it trains."""
    action, value = (group, "action"), (group, "action_value")
    own = {key: (group, key) for key in ("reward", "done", "terminated")}
    if name in ("DQN", "QMIX"):
        policy = q_policy(env, group)
        chosen = (group, "chosen_action_value")
        if name == "DQN":
            loss = objectives.DQNLoss(policy, action_space="categorical")
            loss.set_keys(action=action, action_value=value, value=chosen, **own)
        else:
            mixer = TensorDictModule(modules.VDNMixer(len(env.group_map[group]), "cpu"), [chosen], [chosen[1]])
            loss = objectives.QMixerLoss(policy, mixer, action_space="categorical")
            loss.set_keys(action=action, action_value=value, local_value=chosen)
            if len(env.group_map) > 1:
                loss.set_keys(reward=("team_reward", group))
        return loss, policy
    spec = env.full_action_spec_unbatched[action]
    inputs, outputs = size_of(env, group), spec.shape[-1]
    critic = module(Critic(inputs + outputs, 1), group, ["observation", "action"], "value")
    if name == "DDPG":
        policy = module(nn.Sequential(nn.Linear(inputs, outputs), nn.Sigmoid()), group, ["observation"], "action")
        loss = objectives.DDPGLoss(policy, critic)
    else:
        net = nn.Sequential(nn.Linear(inputs, 2 * outputs), NormalParamExtractor())
        policy = modules.ProbabilisticActor(
            module(net, group, ["observation"], "loc", "scale"),
            in_keys={key: (group, key) for key in ("loc", "scale")},
            out_keys=[action],
            distribution_class=modules.TanhNormal,
            distribution_kwargs={"low": spec.low, "high": spec.high},
            return_log_prob=True,
        )
        loss = objectives.SACLoss(policy, critic, target_entropy=-2, action_spec=spec)
        loss.set_keys(action=action)
    loss.set_keys(state_action_value=(group, "value"), **own)
    return loss, policy


WORLDS = {
    "PettingZoo": lambda smooth: zoo(make("simple_adversary", max_cycles=7, continuous_actions=smooth)),
    "VMAS": lambda smooth: vmas("simple_tag", continuous_actions=smooth),
}


@weighs_agents
@pytest.mark.parametrize("name", ["DQN", "QMIX", "DDPG", "SAC"])
@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize("n_step", [1, 3])
def test_each_groups_loss_falls_and_sets_the_priorities(name, world, n_step):
    torch.manual_seed(0)
    env = WORLDS[world](name in ("DDPG", "SAC"))
    losses, policies = zip(*(loss_of(name, env, group) for group in env.group_map), strict=True)
    buffer = ReplayBuffer(env, 900, batch_size=32, priority=mr.Priority(alpha=1, epsilon=1), n_step=n_step, gamma=0.99)
    for _ in Collector(
        env, TensorDictSequential(*policies), frames_per_batch=24, total_frames=48, replay_buffer=buffer
    ):
        pass

    for loss in losses:
        objectives.SoftUpdate(loss, tau=0.01)

        def error(loss=loss):
            loss(data := buffer[:])
            return data["td_error"].mean()

        before = error()
        key = {"DDPG": "loss_value", "SAC": "loss_qvalue"}.get(name, "loss")
        optimizer = torch.optim.Adam(loss.parameters(), 0.01)
        for _ in range(25):
            optimizer.zero_grad()
            loss(data := buffer.sample())[key].backward()
            optimizer.step()
            buffer.update_tensordict_priority(data)

        assert error() < before
        last = data["td_error"][-1].max().item()
        assert buffer.sampler.priorities(data["index"][-1:]) == pytest.approx(last + 1)


@pytest.mark.parametrize("name", ["DQN", "QMIX"])
def test_a_loss_is_what_it_is_on_the_stock_buffer_with_deaths(name):
    def build():
        return counting(done_on_any=False)

    theirs = collect(stock, build)[:]
    loss, _ = loss_of(name, build(), "agent")
    objectives.SoftUpdate(loss, tau=0.01)
    if name == "DQN":
        loss.loss_mask_key = ("agent", "mask")
    else:  # A mixer also counts the absent, so both get the same values for them.
        theirs["agent", "action"] *= theirs["agent", "mask"]
        theirs["agent", "observation"] *= theirs["agent", "mask"][..., None]
        theirs["next", "reward"] = theirs["next", "agent", "reward"].sum(1) / theirs["agent", "mask"].sum(1, True)

    assert loss(collect(ours(), build)[:])["loss"] == loss(theirs)["loss"]


def test_an_absent_agents_error_sets_no_priority():
    buffer = collect(ours(priority=mr.Priority(alpha=1, epsilon=1)), lambda: counting(done_on_any=False))
    data = buffer[:5]
    data["td_error"] = torch.tensor([1.0, 50, 3]).expand(5, 3)[..., None]

    buffer.update_tensordict_priority(data)

    assert buffer.sampler.priorities(data["index"]).tolist() == [51, 51, 51, 4, 4]


@pytest.mark.parametrize("size", [1, 2])
def test_of_groups_of_one_size_each_needs_its_own_errors(size):
    agents = [f"agent_{number}" for number in range(2 * size)]
    groups = {"red": agents[:size], "blue": agents[size:]}
    env = zoo(Counting(2 * size, deaths={"agent_0": 0}), use_mask=True, done_on_any=False, group_map=groups)
    buffer = ReplayBuffer(env, 900, priority=mr.Priority(alpha=1, epsilon=1))
    buffer.extend(rollout(env, 2))
    data = buffer[:]
    errors = torch.tensor([50.0, 1])[:size].expand(2, size)[..., None]

    with pytest.warns(UserWarning, match="fit several groups"):
        buffer.update_tensordict_priority(data.clone().set("td_error", errors))
    data["red", "td_error"] = errors
    data["blue", "td_error"] = torch.full_like(errors, 3)
    buffer.update_tensordict_priority(data)

    assert buffer.sampler.priorities(data["index"]).tolist() == [51, 4]


@weighs_agents
def test_torchrls_trainer_fills_it_and_learns_from_it():
    env = counting()
    loss, policy = loss_of("DQN", env, "agent")
    objectives.SoftUpdate(loss, tau=0.01)
    buffer = ReplayBuffer(env, 900, priority=mr.Priority())
    trainer = trainers.Trainer(
        collector=Collector(env, policy, frames_per_batch=12, total_frames=36, init_random_frames=12),
        total_frames=36,
        frame_skip=1,
        optim_steps_per_batch=2,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters()),
        progress_bar=False,
    )
    trainers.ReplayBufferTrainer(buffer, batch_size=8).register(trainer)

    trainer.train()

    assert len(buffer) == 36 and buffer.sampler.stats()["drawn"] >= 32
    assert len(np.unique(buffer.sampler.priorities(buffer.sampler.indices()))) > 1


# Keeping it


@pytest.mark.parametrize("way", ["state_dict", "dumps", "deepcopy"])
def test_a_saved_buffer_goes_on_with_the_same_draws(way, tmp_path):
    buffer = collect(ours(priority=mr.Priority()), *CASES["two groups"])
    buffer.update_priority(buffer[:]["index"], torch.arange(72))
    loaded = ReplayBuffer(CASES["two groups"][0](), 900, priority=mr.Priority())

    if way == "state_dict":
        torch.save(buffer.state_dict(), file := io.BytesIO())
        file.seek(0)
        loaded.load_state_dict(torch.load(file, weights_only=True))
    elif way == "dumps":
        buffer.dumps(tmp_path)
        buffer.dumps(tmp_path)
        loaded.loads(tmp_path)
    else:
        loaded = copy.deepcopy(buffer)

    assert (loaded.sample(32) == buffer.sample(32)).all()
    loaded.extend(buffer[:3].exclude(("next", "reward")))
    assert (len(loaded), len(buffer)) == (75, 72)


def test_a_compressed_buffers_state_stays_compressed():
    build, _ = CASES["zombies"]
    buffer = collect(ours(compress=True, seed=0), build)
    loaded = ReplayBuffer(build(), 900, compress=True)

    state = buffer.state_dict()
    loaded.load_state_dict(state)

    assert any(name.endswith(".lz4.npy") for name in state)
    assert (loaded.sample(32) == buffer.sample(32)).all()


def test_another_environments_state_is_refused():
    state = collect(ours(), lambda: zoo(Counting(agents=2))).state_dict()
    buffer = collect(ours(), lambda: zoo(Counting(agents=3)))

    with pytest.raises(ValueError):
        buffer.load_state_dict(state)

    assert len(buffer.store.agents) == 3 and len(buffer) == 72


def test_a_store_on_disk_holds_the_policys_keys_and_can_be_emptied(tmp_path):
    buffer = collect(ours(path=tmp_path, device="meta", batch_size=4), *CASES["one group"])

    assert "on disk" in repr(buffer.store) and next(iter(buffer))["agent", "action_value"].device.type == "meta"
    buffer.empty()
    assert len(buffer) == 0
