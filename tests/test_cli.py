import json
import os

import pytest

import marl_replay as mr
from marl_replay.cli import main, play, plot, summary
from tests.optional import TAXI
from tests.play import DONE, RandomPlay, live, numbers_store, one_life

NAMES = ["../a/b", "é\n[red]$x^$", 3, ("t", 1)]


@pytest.mark.parametrize("env", ["mpe/simple_speaker_listener-v4", "classic/tictactoe_v3", "rps", TAXI])
def test_record_plays_legally_and_repeatably(tmp_path, env):
    for name in "ab":
        assert main(["record", env, "--steps", "40", "--out", str(tmp_path / name)]) == 0

    store = mr.Store.load(tmp_path / "a")
    batch = mr.AgentSampler(store, store.agents[0]).all()
    assert 40 <= len(store) <= 41
    assert batch.action_mask is None or batch.action_mask[range(len(batch.action)), batch.action].all()
    assert (tmp_path / "a/manifest.json").read_text() == (tmp_path / "b/manifest.json").read_text()


def test_inspect_and_export_take_any_name(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "unused"))
    store = one_life([0, 1, 2], [1, 2], "terminated", agents=NAMES, path=tmp_path / "live")
    live(live(store, [0, 1], [5], "truncated"), [0, 1], [100]).save(tmp_path / "saved")
    store.close()

    assert main(["inspect", str(tmp_path / "live"), "--json", "--plot", str(tmp_path / "plot.png")]) == 0
    agent = json.loads(capsys.readouterr().out)["agents"][3]
    assert [agent[key] for key in ("name", "steps", "episodes", "terminated", "truncated")] == [["t", 1], 4, 2, 1, 1]
    assert agent["return"] == {"mean": 4, "std": 1, "min": 3, "max": 5}
    assert (tmp_path / "plot.png").read_bytes()[1:4] == b"PNG"

    assert main(["inspect", str(tmp_path / "saved")]) == 0
    assert all(
        line.startswith(repr(name)) for line, name in zip(capsys.readouterr().out.splitlines()[3:], NAMES, strict=True)
    )

    pytest.importorskip("minari")
    assert main(["export", str(tmp_path / "saved"), "--name", "odd", "--out", str(tmp_path / "out")]) == 0
    assert capsys.readouterr().out.count("2 episodes, 3 steps") == len(list((tmp_path / "out/odd").glob("*-v0"))) == 4


@pytest.mark.parametrize("is_live", [True, False], ids=["on disk", "checkpoint"])
def test_inspect_follows_a_store_while_it_is_written(tmp_path, capsys, monkeypatch, is_live):
    store = one_life([1, 2], [3], "terminated", path=tmp_path if is_live else None)

    def writes():
        yield  # Nothing changes, so nothing is shown.
        live(store, [10, 11, 12], [4, 5], "truncated")
        yield is_live or store.save(tmp_path)
        raise KeyboardInterrupt

    is_live or store.save(tmp_path)
    pauses = writes()
    monkeypatch.setattr("marl_replay.cli.following.time.sleep", lambda _: next(pauses))

    assert main(["inspect", str(tmp_path), "--follow", "--json"]) == 130

    shown = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(facts["steps"], facts["agents"][0]["return"]["max"]) for facts in shown] == [(1, 3), (3, 9)]


def test_the_plot_has_each_agents_returns_in_time_its_lengths_and_its_actions():
    store = numbers_store(["a", "b"], lanes=2)
    live(store, [0, 0, 0, 0], [1, 1, 1], "truncated", lane=0)
    live(store, [0, 0], [7], "truncated", lane=1)

    axes = plot.figure_of(store, summary.lives_of(store)).axes

    returns, lengths, actions = axes[3:]
    assert returns.get_title("left") == "'b'" and returns.lines[0].get_ydata().tolist() == [7, 3]
    assert [bar.get_height() for bar in lengths.patches] == [1, 0, 1]
    assert [bar.get_height() for bar in actions.patches] == [0.5, 0.25, 0.25]


@pytest.mark.parametrize("calls", [0, 60])
def test_the_plot_takes_any_action_space_and_any_number_of_agents(tmp_path, calls):
    store = RandomPlay(0, [("vector", kind) for kind in DONE if kind != "discrete"], capacity=99).run(calls).store
    crowd = one_life([0, 1], agents=range(100))

    figure = plot.figure_of(store, summary.lives_of(store))
    figure.savefig(tmp_path / "plot.png", dpi=30)

    assert [len(axes.patches) for axes in figure.axes[2::3]] == ([4, 2, 10, 4] if calls else [4, 0, 0, 0])
    assert len(plot.figure_of(crowd, summary.lives_of(crowd)).axes) == 3


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        ("record nothing --steps 1 --out {0}/new", "has the id 'nothing'"),
        ("record rps --steps 0 --out {0}/new", "--steps"),
        ("record rps --steps 1 --out {0}", "not a checkpoint"),
        ("record rps --steps 1 --out {0}/new --env-kwargs x", "JSON"),
        ("import {0}/missing.npz --out {0}/new", "does not exist"),
        ("import {0}/mine.txt --out {0}/new", "is not a vault"),
        ("import {0}/missing.npz --out {0}", "not a checkpoint"),
        ("inspect {0}", "manifest.json is missing"),
        ("export {0}/new --name xy", "does not exist"),
    ],
)
def test_an_error_is_one_line_and_a_failure(tmp_path, capsys, command, problem):
    (tmp_path / "mine.txt").touch()

    assert main(command.format(tmp_path).split()) == 1

    (line,) = capsys.readouterr().err.splitlines()
    assert problem in line


@pytest.mark.parametrize("out", ["file/saved", "file", "x" * 300 + "/saved", "new/" + "x" * 300])
def test_record_finds_an_impossible_target_before_it_makes_the_environment(tmp_path, capsys, monkeypatch, out):
    (tmp_path / "file").touch()
    monkeypatch.setattr(play, "make", lambda *_: pytest.fail("It has begun to record."))

    assert main(["record", "rps", "--steps", "9", "--out", str(tmp_path / out)]) == 1

    assert len(capsys.readouterr().err.splitlines()) == 1 and os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("export --name ab --out new --dataset-version -1", "version must be a whole number of at least 0"),
        ("export --name a/../b --out new", "name must be"),
        ("inspect --plot missing/plot.png", "--plot must name an image"),
        ("inspect --plot plot.doc", "--plot must name an image"),
    ],
)
def test_a_wrong_flag_is_one_line_and_leaves_nothing(tmp_path, capsys, monkeypatch, flags, problem):
    pytest.importorskip("minari" if "export" in flags else "matplotlib")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "unused"))
    one_life([1, 2], ends="terminated").save("saved")

    assert main([*flags.split(), "saved"]) == 1

    (line,) = capsys.readouterr().err.splitlines()
    assert problem in line and os.listdir(tmp_path) == ["saved"]


@pytest.mark.filterwarnings("ignore")
def test_record_takes_a_tuple_of_agents_and_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    line = "record lbforaging:Foraging-5x5-2p-1f-v3 --steps 60 --out=~/saved --agents left right"

    assert main(line.split()) == 0

    store = mr.Store.load(tmp_path / "saved")
    assert (store.agents, len(store)) == (["left", "right"], 60)
