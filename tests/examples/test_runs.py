"""What all examples share: finding an environment, the run's folder, stopping and resuming, and watching."""

import importlib
import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pygame
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import marl_replay as mr
from marl_replay.cli import main
from marl_replay.examples import common
from tests.examples.commands import BRIEF, OWN, brief, command, results, train
from tests.pages import ROOT

IN_THIS_PROCESS = sorted(BRIEF.keys() - {"apex_idqn"})
SINGLE = f"--env {OWN}:Single"


def refusal(line):
    with pytest.raises(SystemExit) as stopped:
        main(line.split())
    return str(stopped.value)


@pytest.fixture
def my_doors(tmp_path):
    """A module in the working folder."""
    lines = ["import gymnasium", f"from {OWN} import Single as MyDoors", "gymnasium.register('Doors-v0', MyDoors)"]
    (tmp_path / "my_doors.py").write_text("\n".join(lines))
    yield
    forget_my_doors()


def forget_my_doors():
    gymnasium.registry.pop("Doors-v0", None)
    for name in [name for name in sys.modules if "my_doors" in name]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "env", ["my_doors:MyDoors", "my_doors.py:MyDoors", "./my_doors.py:MyDoors", "my_doors:Doors-v0"]
)
def test_an_environment_is_found_in_the_working_folder_and_again_from_another(env, my_doors, tmp_path, monkeypatch):
    path_before = list(sys.path)
    assert main(["train", *brief(f"idqn --env {env}")]) == 0
    (folder,) = (tmp_path / "runs").iterdir()
    forget_my_doors()
    sys.path[:] = path_before
    (tmp_path / "another").mkdir()
    monkeypatch.chdir(tmp_path / "another")

    command(f"watch ../runs/{folder.name} --out gifs/play.gif")

    assert (tmp_path / "another/gifs/play.gif").exists()


@pytest.mark.parametrize(
    ("line", "reason", "suited"),
    [
        ("idqn --env Pendulum-v1", "needs discrete actions, but 'agent_0' has Box", "maddpg"),
        ('qmix --env mpe/simple_spread-v4 --env-kwargs {"continuous_actions":true}', "discrete actions", "maddpg"),
        ("maddpg --env CartPole-v1", "continuous actions between bounds", "idqn"),
        ("mappo --env classic/tictactoe-v3", "these take turns", "idqn"),
        ("self_play --env mpe/simple_spread-v4", "these act at the same time", "idqn"),
        ("qmix --env mpe/simple_speaker_listener-v4", "'speaker_0' and 'listener_0' differ", "idqn"),
        ("her --env CartPole-v1", "achieved_goal", "idqn"),
        ("delayed_sac --env marl_replay.envs:BitFlipping", "continuous actions", "her"),
        ('idqn --env vmas/navigation --env-kwargs {"max_steps":5}', "batch of tensors", "mappo"),
    ],
)
def test_an_example_that_does_not_suit_gives_a_command_that_works(line, reason, suited):
    message = refusal(f"train {line}")
    assert not Path("runs").exists()
    _, _, example, *flags = shlex.split(message.splitlines()[1])

    assert reason in message and example == suited
    assert "greedy" in train(" ".join([example, *flags]))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"train idqn --env {OWN}:Dials", "No example suits"),
        (f"train idqn --env {OWN}:vector", "It must give one environment"),
        (f"train idqn --env {OWN}:Nothing", "has no class, function or registered id 'Nothing'"),
        (f"train idqn --env {OWN}:Singel", "Is it Single?"),
        ("train idqn --env nowhere.near:Env", "There is no module 'nowhere.near'"),
        ("train idqn --env nothing", "my_module:MyEnv"),
        ("train idqn --env-kwargs x", "must be a JSON object"),
        ("train idqn --copies 0", "--copies must be at least 1"),
        ("train idqn --seed -1", "--seed must be at least 0"),
        ("train idqn --env CartPole-v1 --turn-based", "is a Gymnasium environment"),
        ("train idqn --cnn", "colour images"),
        ("train idqn --env nowhere.py:Env", "There is no file"),
        ("train idqn --resume", "has no run to resume"),
        ("train custom_sampler --steps 1", "takes no flags"),
        ("watch nowhere", "nowhere has no run"),
        ("watch nowhere --out play.mp4", "ends in .gif"),
        ("watch nowhere --episodes 0", "--episodes"),
    ],
)
def test_a_mistake_is_named(line, message):
    assert message in refusal(line) and not Path("runs").exists()


def test_a_file_may_have_the_name_of_an_installed_module(tmp_path):
    (tmp_path / "select.py").write_text(f"from {OWN} import WithPauses")

    command("record select.py:WithPauses --turn-based --steps 14 --out store")

    assert mr.AgentSampler(mr.Store.load("store"), "early").all().terminated.tolist() == [False, True] * 2
    assert "has no class" in refusal("train idqn --env select:WithPauses")


def test_a_folder_that_cannot_take_the_run_is_refused_before_training(capsys):
    Path("run/store").mkdir(parents=True)
    Path("run/store/notes.txt").touch()

    assert "cannot be saved in run" in refusal("train idqn --out run") and not capsys.readouterr().err


def test_a_run_that_crashes_is_resumed_from_its_last_save(monkeypatch):
    train("idqn --env CartPole-v1")
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("marl_replay.examples.common.run._SECONDS_BETWEEN_SAVES", 0)
        patch.setattr("marl_replay.examples.idqn.Learner.update", None)
        train(f"idqn {SINGLE} --warmup 8")

    assert mr.Store.load("run/store").total_steps == 8 and not Path("run/result.json").exists()
    command("train idqn --resume --out run")
    assert results()["greedy"] <= 5


def test_qmix_says_why_it_cannot_learn(capsys):
    train(f'qmix {SINGLE} --env-kwargs {{"steps":-1}} --eval-steps 3')

    assert "made no update" in capsys.readouterr().out
    assert "larger --capacity" in refusal(f"train qmix {SINGLE} --copies 2 --capacity 8")


def test_an_observation_outside_its_space_is_named(capsys):
    flags = f'{OWN}:Strays --env-kwargs {{"clock":7}}'
    warning = "Warning: The observation of 'agent_0' at ['clock'] holds 7.0, but its space is Box(0.0, 1.0"

    command(f"record {OWN}:Single --steps 20 --out store")
    assert not capsys.readouterr().err
    command(f"record {flags} --steps 20 --out store")
    assert warning in capsys.readouterr().err
    train(f"idqn --env {flags}")
    assert warning in capsys.readouterr().out


def test_weights_that_have_become_nan_do_not_replace_a_run():
    result = train(f"idqn {SINGLE}")

    message = refusal(f'train {" ".join(brief("idqn"))} --env {OWN}:Strays --env-kwargs {{"clock":"nan"}} --out run')

    assert "weights have become NaN" in message and "['clock'] holds nan" in message and results() == result


def test_ended_agents_that_stay_listed_hang_nothing(capsys):
    command(f"record {OWN}:FlagsAll --steps 20 --out store")
    assert len(list(mr.Store.load("store").episodes())) == 4

    assert main(f"record {OWN}:KeepsTheDead --steps 20 --out store".split()) == 1
    assert "'second' has ended, but is still in env.agents" in capsys.readouterr().err
    with pytest.raises(ValueError, match="_was_dead_step"):
        train(f"idqn --env {OWN}:KeepsTheDead")


def test_record_says_where_an_environment_failed(tmp_path, capsys):
    (tmp_path / "faulty.py").write_text("def Env():\n    return {}['oops']")

    assert main(["record", "faulty.py:Env", "--steps", "1", "--out", "store"]) == 1

    assert f"KeyError in {tmp_path}/faulty.py, line 2: 'oops'" in capsys.readouterr().err


def test_a_run_is_inspected_and_watched_against_random_play(capsys):
    command(f"train idqn --env {OWN}:InTurns --steps 1200 --warmup 50 --gamma 0 --eval-episodes 2 --out run")

    command("inspect run")
    command("watch run --out play.gif --episodes 6 --against-random")

    printed = capsys.readouterr().out
    games = re.findall(r"only (\w+) trained: return \S+ \(first (\d).00, second (\d).00", printed)
    assert "1,200 steps held" in printed and [seat for seat, *_ in games] == ["first", "second"] * 3
    assert all(first == "3" if seat == "first" else second == "2" for seat, first, second in games)
    assert {(first, second) for _, first, second in games} != {("3", "2")}


def test_an_error_within_an_environment_keeps_its_traceback(tmp_path):
    (tmp_path / "broken.py").write_text("import a_missing_library")

    with pytest.raises(ModuleNotFoundError, match="a_missing_library"):
        command("train idqn --env broken:Env")


def test_an_endless_episode_is_cut_off(capsys):
    result = train(f'idqn {SINGLE} --env-kwargs {{"steps":-1}} --eval-steps 3 --eval-episodes 99')
    command("watch run --out play.gif --steps 2")

    printed = capsys.readouterr().out
    assert result["greedy"] <= 3 and "3 episodes, and 3 did not end" in printed and "cut off after --steps 2" in printed


@pytest.mark.filterwarnings("ignore:.*last\\(\\).*")
@pytest.mark.parametrize(
    ("kind", "best"),
    {
        "Parallel": 3.5,
        "FlagsAll": 3.5,
        "WithPauses": 3.5,
        "InTurns": 2.5,
        "NeverClears": 2.5,
        "Single": 5,
        "Pair": 5,
    }.items(),
)
def test_a_return_is_the_mean_over_the_agents_of_all_their_rewards(kind, best):
    copies = common.Copies.for_trial(common.RunArgs(env=f"{OWN}:{kind}", turn_based=kind == "WithPauses"))

    def perfect(explore):
        return dict.fromkeys(copies.store.agents, (copies.env.door,))

    assert copies.play(perfect, 0, seed=0)[0].team_return == best


def test_against_random_each_seat_plays_in_turn_and_only_that_seat():
    copies = common.Copies.for_trial(common.RunArgs(env=f"{OWN}:InTurns"))

    games = common.against_random(copies, lambda _: dict.fromkeys(copies.store.agents, (copies.env.door,)), range(20))

    assert [(seat, outcome.returns[seat]) for seat, outcome in games] == [("first", 3), ("second", 2)] * 10
    assert np.mean([outcome.team_return for _, outcome in games]) < 2.2


def test_a_run_shows_and_logs_its_replay_ratio(capsys):
    train(f"idqn {SINGLE} --steps 400 --tensorboard")  # Of two runs in one folder, only the last is logged.
    result = train(f"idqn {SINGLE} --steps 802 --warmup 0 --batch-size 16 --steps-per-update 4 --tensorboard")

    board = EventAccumulator("run/tensorboard").Reload()
    printed = capsys.readouterr()
    assert "at a replay ratio of 4.0" in printed.out and "replay ratio 4.0" in printed.err
    assert board.Scalars("train/replay_ratio")[-1].value == pytest.approx(200 * 16 / 802)
    assert [event.value for event in board.Scalars("evaluation/greedy")] == [result["greedy"]]
    assert {"train/return", "train/loss"} <= set(board.Tags()["scalars"])


@pytest.mark.parametrize("example", IN_THIS_PROCESS)
def test_watching_plays_the_episodes_of_the_evaluation_with_the_saved_weights(example, capsys):
    continuous = example in ("maddpg", "delayed_sac")
    env = {"her": "--bits 3", "self_play": f"--env {OWN}:InTurns"}.get(example, f"--env {OWN}:Parallel")
    result = train(f"{example} {f'--env {OWN}:Continuous' if continuous else env} --eval-episodes 8 --seed 3")
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch:  # New networks would otherwise start as the trained ones did.
        patch.setattr("marl_replay.examples.common.watching.use_one_core", lambda seed: None)
        command("watch run --out play.gif --episodes 8")

    returns = [float(number) for number in re.findall(r"return (\S+)", capsys.readouterr().out)]
    assert len(returns) == 8 and json.loads(Path("run/settings.json").read_text())["flags"]["seed"] == 3
    if example not in ("her", "self_play"):  # Their results are no returns.
        assert np.mean(returns) == pytest.approx(result.get("online", result["greedy"]), abs=0.01)


def test_a_gif_has_a_frame_for_the_start_and_for_each_step():
    train(f"idqn {SINGLE}")

    command("watch run --out play.gif --episodes 2 --fps 5 --width 20")

    gif = Image.open("play.gif")
    assert (gif.n_frames, gif.size, gif.info["duration"]) == (12, (20, 10), 200)


def test_without_a_file_the_environment_shows_itself(capsys):
    train(f"idqn --env {OWN}:WithWindow")

    command("watch run --episodes 1")

    assert re.findall(r"human at (\d)", capsys.readouterr().out) == list("012345")
    assert "its render() returned None" in refusal("watch run --out play.gif")


def test_an_environment_that_only_gives_images_gets_a_window():
    train(f"idqn {SINGLE}")
    pygame.display.quit()

    command("watch run --episodes 1")

    assert pygame.surfarray.array3d(pygame.display.get_surface())[:, 15, 0].tolist() == [128] * 5 + [0] * 35
    pygame.display.quit()


def test_an_environment_that_cannot_render_is_told_what_it_needs():
    train(f"idqn --env {OWN}:without_render_mode")

    assert "must take render_mode='rgb_array'" in refusal("watch run --out play.gif") and not Path("play.gif").exists()


def test_settings_may_be_saved_again_by_an_editor():
    train(f"idqn {SINGLE}")
    file = Path("run/settings.json")
    text = file.read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_text(text, encoding, newline="\r\n")
        command("watch run --out play.gif --episodes 1")

    file.write_text(text[:40])
    assert "settings.json is damaged" in refusal("watch run")


def is_equal(one, other):
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(is_equal(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(is_equal, one, other))
    return torch.equal(one, other) if torch.is_tensor(one) else one == other


@pytest.mark.parametrize("example", IN_THIS_PROCESS)
def test_a_resumed_run_has_all_that_was_saved_and_goes_on(example):
    steps = "--online-steps" if example == "offline" else "--steps"
    assert main(["train", *brief(example)]) == 0
    (folder,) = Path("runs").absolute().iterdir()
    before = torch.load(folder / "learners.pt")
    result = results(folder)

    command(f"train {example} --resume")
    unchanged = torch.load(folder / "learners.pt")
    for then, now in zip(before["parts"], unchanged["parts"], strict=True):
        assert "version" in now or is_equal(then, now)  # A sampler's state has that key, and counts the new reset.
    assert results(folder)["greedy"] == result["greedy"]

    command(f"train {example} --resume {steps} 300 --learning-rate 1e-5")
    after = torch.load(folder / "learners.pt")
    store = mr.Store.load(folder / "store")
    assert 300 <= store.total_steps < 320 and (len(store) == store.total_steps or example == "mappo")
    assert max(part["param_groups"][0]["lr"] for part in after["parts"] if "param_groups" in part) <= 1e-5
    assert not is_equal(after["parts"][0], before["parts"][0])
    assert after["curve"][: len(before["curve"])] == before["curve"]
    assert "has hidden=" in refusal(f"train {example} --resume --hidden 5")


def test_a_run_is_not_resumed_by_another_example():
    train(f"idqn {SINGLE}")

    assert "has a run of idqn, not of qmix" in refusal("train qmix --resume --out run")


@pytest.mark.parametrize("phase", ["learn_offline", "learn_online"])
def test_the_offline_learner_is_stopped_and_resumed_in_either_phase(phase, monkeypatch):
    offline = importlib.import_module("marl_replay.examples.offline")
    learn = getattr(offline.Agents, phase)

    def interrupted(agents, *arguments):
        if agents.sources is not agents.samplers:  # It is not the teacher.
            signal.raise_signal(signal.SIGTERM)
        return learn(agents, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(offline.Agents, phase, interrupted)
        assert refusal(f"train {' '.join(brief(f'offline {SINGLE}'))} --out run") == "143"
    command("train offline --resume --out run")

    assert list(results()) == ["dataset", "greedy", "online", "random", "idle"]
    assert torch.load("run/weights.pt")["0._extra_state"][1] == 10 + 120 // 8


def test_ctrl_c_saves_a_run_with_workers_which_goes_on_without_them():
    flags = brief("idqn --prioritized --hidden 8 --history 2 --env mpe/simple-v3 --steps 1000000 --workers 1 --out run")
    line = [sys.executable, ROOT / "examples/idqn.py", *flags[1:]]
    with subprocess.Popen(line, stderr=subprocess.PIPE) as training:
        seen = b""
        while not re.search(rb"[1-9]\d\d+/1000000", seen):  # The progress bar shows a hundred steps or more.
            seen += (more := training.stderr.read1())
            assert more, seen
        training.send_signal(signal.SIGINT)
        training.communicate()
    before = mr.Store.load("run/store")

    command("watch run --out play.gif --episodes 1")
    command(f"train idqn --resume --out run --steps {before.total_steps + 80} --workers 0")

    after = mr.Store.load("run/store")
    assert training.returncode == 130 and after.total_steps == before.total_steps + 80
    assert (after.obs[before.is_step] == before.obs[before.is_step]).all()

    command(f"train idqn --resume --out run --steps {after.total_steps + 200} --workers 2")

    last = mr.Store.load("run/store")
    assert 200 <= last.total_steps - after.total_steps <= 200 + last.lanes
    assert (last.obs[after.is_step] == after.obs[after.is_step]).all()


def test_a_run_of_the_first_release_is_resumed_and_can_then_be_watched():
    """It has 40 steps, and was saved by `idqn.py` with these flags."""
    flags = "--env mpe/simple-v3 --copies 2 --hidden 4 --capacity 200 --warmup 8 --batch-size 4 --eval-episodes 2"
    shutil.copytree(ROOT / "tests/released/format_1/idqn_run", "run")
    weights = torch.load("run/learners.pt")["parts"][0]
    assert "repeat the run's command with --resume" in refusal("watch run")

    command(f"train idqn {flags} --steps 40 --resume --out run")
    command("watch run --out play.gif --episodes 1")

    assert is_equal(list(torch.load("run/weights.pt").values()), list(weights.values()))
    command("train idqn --steps 80 --resume --out run")
    assert mr.Store.load("run/store").total_steps == 80
