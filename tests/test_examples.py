"""Every example runs briefly, as a user would start it, and the quickest are trained to their thresholds."""

import importlib
import json
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

import marl_replay as mr
from benchmarks.learning import TASKS
from marl_replay.cli import main
from tests.pages import ROOT
from tests.play import numbers_store


def command(line, out):
    script, *flags = line.split()
    return [sys.executable, str(ROOT / "examples" / script), *flags, "--out", str(out)]


def run(line, out):
    done = subprocess.run(command(line, out), cwd=out, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    assert (out / "curve.png").stat().st_size and (out / "curve.csv").read_text().startswith("step,")
    return json.loads((out / "result.json").read_text())


IDQN = "idqn.py --warmup 40 --batch-size 16"
OFFLINE = "offline.py --teacher-steps 200 --dataset-steps 200 --updates 20 --online-steps 100 --batch-size 16"
PISTONS = '--env butterfly/pistonball-v6 --env-kwargs {"continuous":false,"n_pistons":4,"max_cycles":10}'
VMAS = 'mappo.py --steps 200 --copies 4 --recurrent --env vmas/navigation --env-kwargs {"max_steps":10}'
ZOMBIES = '--env butterfly/knights_archers_zombies-v11 --env-kwargs {"max_cycles":30}'


@pytest.mark.parametrize(
    "line",
    [
        f"{IDQN} --steps 240 --env mpe/simple_speaker_listener-v4 --history 2 --prioritized --huber",
        f"{IDQN} --steps 80 {ZOMBIES} --share --copies 2",
        f"{IDQN} --steps 60 {PISTONS} --cnn --history 2 --share --copies 1",
        f"{IDQN} --steps 240 --env envs:Recall --share --identify",
        f"{IDQN} --steps 400 --copies 1 --workers 2 --prioritized",
        "mappo.py --steps 200 --copies 4",
        f"mappo.py --steps 80 {ZOMBIES} --copies 2 --recurrent",
        "mappo.py --steps 200 --copies 4 --independent --env mpe/simple_speaker_listener-v4",
        f"{VMAS} --device cpu",
        "mappo.py --steps 200 --copies 4 --recurrent --device cpu",
        pytest.param(f"{VMAS} --device cuda", marks=pytest.mark.cuda),
        "qmix.py --steps 200 --copies 4 --prioritized",
        "qmix.py --steps 200 --copies 4 --env envs:Recall",
        "qmix.py --steps 200 --copies 2 --vdn --no-recurrent --env Foraging-2s-8x8-2p-2f-coop-v3",
        f"{OFFLINE} --env mpe/simple_speaker_listener-v4",
        "maddpg.py --steps 200 --warmup 50",
        "her.py --steps 200",
        "delayed_sac.py --steps 250 --warmup 200",
        "apex_idqn.py --steps 200 --round-steps 50",
    ],
)
def test_an_example_runs_briefly(line, tmp_path):
    result = run(f"{line} --eval-episodes 2", tmp_path)

    assert np.isfinite(result["greedy"]).all()


def test_qmix_trains_a_late_joiner_on_the_memory_that_it_acted_with(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    qmix = importlib.import_module("qmix")
    store = numbers_store(["a", "b"], seen=spaces.Box(0, 9, (1,)))
    learner = qmix.Learner(qmix.Args(vdn=True), SimpleNamespace(store=store, team_reward="mean"))
    player = qmix.Player(learner, store)
    seen = []
    learner.team.agents.register_forward_hook(lambda module, inputs, outputs: seen.append(outputs[0].detach()))

    store.begin({"a": [0]})
    for t, (acting, present) in enumerate([("a", "a"), ("a", "ab"), ("ab", "ab"), ("ab", "ab")]):
        player.act(epsilon=0)
        ends = dict.fromkeys(acting, t == 3)
        store.add(dict.fromkeys(acting, 1), dict.fromkeys(present, (t + 1,)), dict.fromkeys(acting, 0), ends, {})
    acted = np.concatenate(seen, 2)
    batch = learner.sampler.sample_episodes(1)
    learner.errors(batch)

    assert batch.alive[1].tolist() == [[False, False, True, True]]
    assert np.allclose(seen[-1][:, :, :-1][batch.alive], acted[batch.alive], atol=1e-5)


def test_the_offline_learner_takes_any_checkpoint_of_its_environment(tmp_path):
    assert main(["record", "mpe/simple_spread-v4", "--steps", "100", "--state", "--out", str(tmp_path / "data")]) == 0
    rewards = mr.JointSampler(mr.Store.load(tmp_path / "data")).all().reward

    result = run(f"{OFFLINE} --eval-episodes 2 --dataset {tmp_path / 'data'}", tmp_path)

    assert result["dataset"][0] == pytest.approx(rewards.sum() / 3 / 4, rel=1e-5)


def test_the_sampler_in_a_loop_of_ones_own():
    printed = subprocess.check_output([sys.executable, ROOT / "examples/custom_sampler.py"], text=True)

    assert "1000 steps to draw from" in printed


def test_self_play_stores_each_games_win_and_its_loss(tmp_path):
    run("self_play.py --steps 400 --eval-episodes 2 --save", tmp_path)

    games = [[life.reward.sum() for life in game.lives] for game in mr.Store.load(tmp_path / "store").episodes()]

    assert len(games) > 40 and {tuple(game) for game in games} - {(0, 0)} == {(1, -1), (-1, 1)}


def test_idqn_saves_on_ctrl_c_and_resumes(tmp_path):
    line = f"{IDQN} --prioritized --eval-episodes 2 --hidden 8 --history 2 --env mpe/simple-v3"
    with subprocess.Popen(command(f"{line} --steps 1000000", tmp_path), stderr=subprocess.PIPE) as training:
        seen = b""
        while not re.search(rb"[1-9]\d\d+/1000000", seen):  # The progress bar shows a hundred steps or more.
            seen += (more := training.stderr.read1())
            assert more, seen
        training.send_signal(signal.SIGINT)
        training.communicate()
    before = mr.Store.load(tmp_path / "store")

    changed = subprocess.run(command("idqn.py --resume --hidden 64", tmp_path), capture_output=True, text=True)
    run(f"idqn.py --steps {before.total_steps + 80} --resume", tmp_path)

    after = mr.Store.load(tmp_path / "store")
    assert changed.returncode == 1 and "has hidden=8, which cannot change" in changed.stderr
    assert training.returncode == 130 and after.total_steps == before.total_steps + 80
    assert (after.obs[before.is_step] == before.obs[before.is_step]).all()

    run(f"idqn.py --steps {after.total_steps + 200} --resume --workers 2", tmp_path)

    last = mr.Store.load(tmp_path / "store")
    assert 200 <= last.total_steps - after.total_steps <= 200 + last.lanes
    assert (last.obs[after.is_step] == after.obs[after.is_step]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "least", "most"),
    [
        (TASKS["qmix-two-step"].command, 8, 8),
        (TASKS["vdn-two-step"].command, 7, 7),
        (TASKS["her"].command, 0.9, 1),
        (TASKS["recall"].command, 0.9, 1),
        ("mappo.py --recurrent --independent --env envs:Recall --steps 60000 --copies 32 --batch-size 600", 0.9, 1),
    ],
)
def test_an_example_reaches_its_threshold(line, least, most, tmp_path):
    assert least <= run(line, tmp_path)["greedy"][0] <= most
