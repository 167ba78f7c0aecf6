"""Every example trains and is watched, on each kind of environment that it suits. Some must also learn."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

import marl_replay as mr
from benchmarks.learning import TASKS
from marl_replay.examples import NAMES, qmix
from tests.examples.commands import BRIEF, OWN, brief, command, results, train
from tests.pages import ROOT
from tests.play import numbers_store

PISTONS = '--env butterfly/pistonball-v6 --env-kwargs {"continuous":false,"n_pistons":4,"max_cycles":10}'
VMAS = 'mappo --copies 4 --recurrent --env vmas/navigation --env-kwargs {"max_steps":10}'
ZOMBIES = '--env butterfly/knights_archers_zombies-v11 --env-kwargs {"max_cycles":30}'
LISTENER = "--env mpe/simple_speaker_listener-v4"
RECALL = "marl_replay.envs:Recall"
FROM_7 = '--env-kwargs {"start":7}'


def test_every_example_is_listed():
    files = {file.stem for file in (ROOT / "examples").glob("*.py")}

    assert set(NAMES) == set(BRIEF) == files - {"__init__", "custom_sampler", "local_ray"}


@pytest.mark.parametrize(
    "line",
    [
        f"idqn {LISTENER} --history 2 --prioritized --huber",
        f"idqn --steps 80 {ZOMBIES} --share",
        f"idqn --steps 60 {PISTONS} --cnn --history 2 --share --copies 1",
        f"idqn --env {RECALL} --share --identify",
        "idqn --env classic/tictactoe-v3",
        "idqn --env CartPole-v1",
        "mappo",
        f"mappo --steps 80 {ZOMBIES} --recurrent",
        f"mappo --independent {LISTENER}",
        "mappo --recurrent --device cpu",
        "qmix --prioritized",
        "qmix --env two-step",
        "qmix --vdn --no-recurrent --env Foraging-2s-8x8-2p-2f-coop-v3",
        "recurrent_idqn",
        f"offline {LISTENER}",
        "maddpg",
        "her",
        "delayed_sac",
        "self_play",
        *(
            f"{example} --env {OWN}:{kind} {FROM_7}"
            for example in ("idqn", "mappo", "qmix", "recurrent_idqn", "offline")
            for kind in ("Parallel", "Single")
        ),
        *(f"{example} --env {OWN}:InTurns {FROM_7}" for example in ("idqn", "offline", "self_play")),
        f"maddpg --env {OWN}:Continuous",
        "maddpg --env simple_spread",
        *(f"{example} --env {OWN}:SometimesNoMove" for example in ("idqn", "self_play")),
        f"offline --env {OWN}:WithAbsentAgent",
        f"delayed_sac --env {OWN}:Continuous --delay 0",
    ],
)
def test_an_example_trains_and_is_watched(line):
    result = train(line)

    assert np.isfinite(list(result.values())).all() and "greedy" in result
    if "Foraging" not in line:  # That has only a window.
        command("watch run --out play.gif --episodes 1 --steps 4")
        assert Image.open("play.gif").width <= 480


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_mappo_trains_and_resumes_on_vmas(device):
    train(f"{VMAS} --device {device} --seed 12345")
    command("train mappo --resume --out run --steps 200")

    assert np.isfinite(results()["greedy"]) and mr.Store.load("run/store").total_steps == 200


def test_the_agents_of_a_parallel_environment_may_act_at_different_times():
    result = train("idqn --env marl_replay.envs:TrafficLights --turn-based")

    assert result == {"greedy": -12, "random": -12, "idle": -12}


def test_an_example_runs_as_a_script_and_a_changed_copy_is_watched_with_its_own_code(tmp_path, capsys):
    source = (ROOT / "examples/idqn.py").read_text()
    (tmp_path / "my_dqn.py").write_text(source.replace("layers.append(nn.Flatten())", "layers += [nn.Flatten()] * 2"))
    flags = brief(f"idqn --env {ROOT}/tests/examples/own.py:Single --workers 2 --prioritized")[1:]

    subprocess.run([sys.executable, "my_dqn.py", *flags, "--out", "run"], check=True, timeout=600)
    command("watch run --out play.gif")

    assert "Episode 3: return" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"my_dqn\.py\. Resume it with that script"):
        command("train idqn --resume --out run")
    (tmp_path / "my_dqn.py").unlink()
    with pytest.raises(SystemExit, match="which is gone"):
        command("watch run")


def test_qmix_does_not_take_the_loss_of_an_agent_for_a_gain():
    store = numbers_store(["a", "b"], seen=spaces.Box(0, 9, (1,)))
    store.begin({"a": [0], "b": [0]})
    store.add({"a": 0, "b": 0}, {"a": [1], "b": [1]}, {"a": 1, "b": 3}, {"a": True}, {})
    store.add({"b": 0}, {"b": [2]}, {"b": 3}, {"b": True}, {})
    agents = qmix.Agents(qmix.Args(vdn=True, gamma=0), SimpleNamespace(store=store, sums_rewards=False))
    for parameter in agents.team.parameters():
        parameter.data.zero_()

    assert agents.errors(agents.sampler.sample_episodes(1)).tolist() == [[-(1 + 3) / 2, -3 / 2]]


def test_qmix_trains_a_late_joiner_on_the_memory_that_it_acted_with():
    store = numbers_store(["a", "b"], seen=spaces.Box(0, 9, (1,)))
    copies = SimpleNamespace(store=store, sums_rewards=False, sampler_like=lambda sampler: sampler)
    agents = qmix.Agents(qmix.Args(vdn=True), copies)
    player = agents.player(copies)
    seen = []
    agents.team.q.register_forward_hook(lambda module, inputs, outputs: seen.append(outputs[0].detach()))

    store.begin({"a": [0]})
    for t, (acting, present) in enumerate([("a", "a"), ("a", "ab"), ("ab", "ab"), ("ab", "ab")]):
        player(0)
        ends = dict.fromkeys(acting, t == 3)
        store.add(dict.fromkeys(acting, 1), dict.fromkeys(present, (t + 1,)), dict.fromkeys(acting, 0), ends, {})
    acted = np.concatenate(seen, 2)
    batch = agents.sampler.sample_episodes(1)
    agents.errors(batch)

    assert batch.alive[1].tolist() == [[False, False, True, True]]
    assert np.allclose(seen[-1][:, :, :-1][batch.alive], acted[batch.alive], atol=1e-5)


def test_the_offline_learner_takes_any_checkpoint_of_its_environment():
    command("record mpe/simple_spread-v4 --steps 100 --state --out data")
    rewards = mr.JointSampler(mr.Store.load("data")).all().reward

    result = train("offline --dataset data")

    assert result["dataset"] == pytest.approx(rewards.sum() / 3 / 4, rel=1e-5)


def test_the_sampler_in_a_loop_of_ones_own(capsys):
    command("train custom_sampler")

    assert "1000 steps to draw from" in capsys.readouterr().out


def test_self_play_stores_each_games_win_and_its_loss():
    train("self_play --steps 400 --save")

    games = [[life.reward.sum() for life in game.lives] for game in mr.Store.load("run/store").episodes()]

    assert len(games) > 40 and {tuple(game) for game in games} - {(0, 0)} == {(1, -1), (-1, 1)}


@pytest.mark.slow
@pytest.mark.parametrize("env", ["mpe/simple_spread-v4", "own:InTurns"])
def test_apex_trains_resumes_and_is_watched(env, tmp_path):
    (tmp_path / "own.py").write_text((ROOT / "tests/examples/own.py").read_text())
    line = [sys.executable, "-m", "marl_replay", "train", *brief(f"apex_idqn --env {env} --out run")]

    subprocess.run(line, check=True, timeout=600)
    resumed = subprocess.check_output([*line, "--resume", "--steps", "300"], text=True, timeout=600)
    command("watch run --out play.gif --episodes 1")

    assert np.isfinite(results()["greedy"]) and "300 steps in" in resumed and "6 updates" in resumed


DOORS = "--steps 3000 --gamma 0.5 --eval-episodes 20"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "least", "most"),
    [
        (TASKS["qmix-two-step"].command, 8, 8),
        (TASKS["vdn-two-step"].command, 7, 7),
        (TASKS["her"].command, 0.9, 1),
        (TASKS["recall"].command, 0.9, 1),
        (f"mappo --recurrent --independent --env {RECALL} --steps 60000 --copies 32 --batch-size 600", 0.9, 1),
        (f"idqn --env {OWN}:Parallel {FROM_7} {DOORS}", 3.5, 3.5),
        (f"idqn --env {OWN}:InTurns {FROM_7} {DOORS}", 2.5, 2.5),
        (f"mappo --env {OWN}:Parallel {FROM_7} {DOORS} --copies 8", 3.5, 3.5),
        (f"qmix --env {OWN}:Parallel {FROM_7} {DOORS} --hidden 32 --updates-per-episode 0.5", 3.5, 3.5),
        (f"recurrent_idqn --env {OWN}:Single {FROM_7} {DOORS} --steps-per-update 8 --stride 1", 5, 5),
        (f"maddpg --env {OWN}:Continuous {DOORS} --steps-per-update 2", 3, 5),
        (f"delayed_sac --env {OWN}:Continuous {DOORS} --delay 0", 3, 5),
    ],
)
def test_an_example_reaches_its_threshold(line, least, most):
    command(f"train {line} --out run")

    assert least <= results()["greedy"] <= most
