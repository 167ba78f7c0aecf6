"""TorchRL's multi-agent losses, on one and the same `to_tensordict()`."""

import io

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import modules, objectives
from torchrl.data import Bounded

import marl_replay as mr
from tests.optional import weighs_agents
from tests.sampling.test_steps import counted

pytestmark = pytest.mark.filterwarnings("ignore")
GROUP_KEYS = {name: ("agent", name) for name in ("reward", "done", "terminated")}


def module(function, inputs, *outputs):
    return TensorDictModule(function, [("agent", name) for name in inputs], [("agent", name) for name in outputs])


@pytest.mark.parametrize("priority", [None, mr.Priority()])
@pytest.mark.parametrize("n_step", [1, 3])
def test_the_mixers_loss_computes_the_teams_target(n_step, priority):
    sampler = mr.JointSampler(counted(deaths={"agent_1": 2}), gamma=0.5, n_step=n_step, priority=priority, device="cpu")
    batch = sampler.sample(40)
    net = nn.Linear(3, 4, bias=False)
    net.weight.data[:] = torch.tensor([0, 0, 1.0])  # Every value is the step in the observation.
    keys = [("agent", name) for name in ("action", "action_value", "chosen_action_value")]
    choice = modules.QValueModule("categorical", action_value_key=keys[1], out_keys=keys)
    mixer = TensorDictModule(modules.VDNMixer(3, "cpu"), [keys[2]], ["chosen_action_value"])
    policy = TensorDictSequential(module(net, ["observation"], "action_value"), choice)
    loss = objectives.QMixerLoss(policy, mixer, action_space="categorical", delay_value=False)
    loss.set_keys(action=keys[0], action_value=keys[1], local_value=keys[2])
    loss.make_value_estimator(gamma=0.5)

    loss(data := batch.to_tensordict())["loss"].backward()

    reward = batch.reward.sum(0) / batch.alive.sum(0)
    target = reward + batch.team_discount * batch.next_obs[..., 2].sum(0)
    assert torch.allclose(data["td_error"][:, 0], (batch.obs[..., 2].sum(0) - target).square())


def test_the_roots_window_survives_what_is_done_to_a_tensordict():
    data = mr.JointSampler(counted(), n_step=3).sample_sequences(4, 2).to_tensordict()
    torch.save(data["steps_to_next_obs"], file := io.BytesIO())
    file.seek(0)

    for own in (data.clone(), data.reshape(-1), data[:2], torch.cat([data, data]), data.to("cpu")):
        for reward in (own["next", "reward"], own["next", "agent", "reward"]):
            assert own["steps_to_next_obs"].view_as(reward).shape == reward.shape
    assert data["steps_to_next_obs"].shape == torch.load(file, weights_only=True).shape == (4, 2, 1)


class Critic(nn.Linear):
    def forward(self, observation, action):
        return super().forward(torch.cat([observation, action], -1))


@weighs_agents
@pytest.mark.parametrize("kind", [mr.JointSampler, mr.IndependentSampler])
@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("name", ["DDPG", "SAC"])
def test_the_losses_for_continuous_actions_run(name, n_step, kind):
    box = dict.fromkeys(["agent_0", "agent_1"], spaces.Box(-1, 1, (2,)))
    store, no = mr.Store(box, box, 50), np.zeros((1, 2), bool)
    store.begin_batch(np.zeros((1, 2, 2)))
    for value in np.linspace(0, 0.5, 9):
        store.add_batch(np.full((1, 2, 2), value), np.full((1, 2, 2), value), no + value, no, no)
    critic = module(Critic(4, 1), ["observation", "action"], "value")
    if name == "DDPG":
        loss = objectives.DDPGLoss(module(nn.Linear(2, 2), ["observation"], "action"), critic)
    else:
        net = module(nn.Sequential(nn.Linear(2, 4), NormalParamExtractor()), ["observation"], "loc", "scale")
        keys = {"in_keys": {key: ("agent", key) for key in ("loc", "scale")}, "out_keys": [("agent", "action")]}
        actor = modules.ProbabilisticActor(net, **keys, distribution_class=modules.TanhNormal, return_log_prob=True)
        loss = objectives.SACLoss(actor, critic, target_entropy=-2, action_spec=Bounded(-1, 1, (2, 2)))
        loss.set_keys(action=("agent", "action"))
    loss.set_keys(state_action_value=("agent", "value"), **GROUP_KEYS)

    losses = loss(kind(store, n_step=n_step, priority=mr.Priority()).sample(8).to_tensordict())

    assert all(value.isfinite() and value.requires_grad for key, value in losses.items() if key.startswith("loss"))
