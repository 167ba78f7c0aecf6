"""The package works where it is installed, away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

import marl_replay as mr
from tests.pages import ROOT, program


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_readme_and_a_copy_of_idqn(source, tmp_path):
    if source == "wheel":
        copy = shutil.copytree(
            ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "__pyc*")
        )
        call(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, copy, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("This is not a git checkout.")
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env/bin/python"
    call(python, "-m", "pip", "install", "--no-deps", package, cwd=tmp_path)
    # The dependencies are borrowed from this environment, behind the new one's own packages.
    (site,) = (tmp_path / "env/lib").glob("python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copy(ROOT / "examples/idqn.py", tmp_path)

    where = call(python, "-c", f"{program('README.md')}\nprint(mr.__file__)", cwd=tmp_path)
    trained = call(python, "idqn.py", "--steps", "200", "--warmup", "50", "--eval-episodes", "2", cwd=tmp_path)

    assert str(site) in where and (site / "marl_replay/py.typed").exists() and "greedy" in trained
    assert mr.__version__ in call(tmp_path / "env/bin/marl-replay", "--version", cwd=tmp_path)
