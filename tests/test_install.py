"""The package works where it is installed, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import marl_replay as mr
from tests.pages import ROOT, blocks, program

pytestmark = pytest.mark.slow
NOT_SOURCE = shutil.ignore_patterns(".git", ".venv", ".whl", ".*_cache", ".hypothesis", "__pycache__", "*.egg-info")
OUTPUT = {"build", "dist", "runs", "site", "PKG-INFO", "setup.cfg", ".gitignore"}


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A folder with a copy of the source, its sdist, and the wheel that was built from that."""
    folder = tmp_path_factory.mktemp("built")

    def ignore(parent, names):
        return NOT_SOURCE(parent, names) | (OUTPUT if Path(parent) == ROOT else set())

    shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=ignore)
    call(sys.executable, "-m", "build", "--outdir", folder, folder / "source", cwd=folder)
    return folder


def requirements_of(distribution, extras=()):
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield requirement


def borrow_dependencies(site):
    """Links to what the installed package requires without extras, in place of a download of gigabytes."""
    (package,) = metadata.distributions(name="marl-replay", path=[str(site)])
    wanted = list(requirements_of(package))
    seen = set()
    while wanted:
        requirement = wanted.pop()
        if (key := (canonicalize_name(requirement.name), *requirement.extras)) not in seen:
            seen.add(key)
            distribution = metadata.distribution(requirement.name)
            wanted += requirements_of(distribution, requirement.extras)
            for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(distribution.locate_file(top))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_trains_and_watches_an_environment_of_ones_own(source, tmp_path, request):
    if source == "wheel":
        (package,) = request.getfixturevalue("built").glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("This is not a git checkout.")
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env/bin/python"
    command = tmp_path / "env/bin/marl-replay"
    call(python, "-m", "pip", "install", "--no-deps", package, cwd=tmp_path)
    (site,) = (tmp_path / "env/lib").glob("python*/site-packages")
    assert {path.name for path in site.iterdir()}.isdisjoint({"examples", "envs", "tests"})
    borrow_dependencies(site)
    (tmp_path / "couriers.py").write_text(blocks("docs/tutorial.md", "py")[0])

    call(command, "train", "idqn", "--env", "couriers:Couriers", "--steps", "20000", "--out", "run", cwd=tmp_path)
    call(command, "watch", "run", "--out", "play.gif", cwd=tmp_path)

    assert json.loads((tmp_path / "run/result.json").read_text())["greedy"][0] > 0.7
    assert (tmp_path / "play.gif").read_bytes().startswith(b"GIF")
    assert (site / "marl_replay/py.typed").exists() and mr.__version__ in call(command, "--version", cwd=tmp_path)

    (site / "with_extras.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copy(ROOT / "examples/idqn.py", tmp_path)
    where = call(python, "-c", f"{program('README.md')}\nprint(mr.__file__)", cwd=tmp_path)
    trained = call(python, "idqn.py", "--steps", "200", "--warmup", "50", "--eval-episodes", "2", cwd=tmp_path)

    assert str(site) in where and "greedy" in trained


def test_a_checkout_without_links_gives_the_same_wheel(built, tmp_path):
    source = shutil.copytree(built / "source", tmp_path / "source", symlinks=True, ignore=NOT_SOURCE)
    for link in (source / "marl_replay/examples", source / "marl_replay/envs"):
        if link.is_symlink():  # Git writes such a file instead.
            target = os.readlink(link)
            link.unlink()
            link.write_text(target)

    call(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source, cwd=tmp_path)

    with_links, without = (set(zipfile.ZipFile(*folder.glob("*.whl")).namelist()) for folder in (built, tmp_path))
    assert with_links == without and "marl_replay/examples/common/run.py" in without


def test_the_sdist_has_all_of_the_source_and_its_tests_run(built, tmp_path):
    def files(folder):
        names = {file.relative_to(folder) for file in folder.rglob("*") if file.is_file()}
        return {name for name in names if name.parts[0] not in OUTPUT and not name.parts[0].endswith(".egg-info")}

    shutil.unpack_archive(*built.glob("*.tar.gz"), tmp_path, filter="data")
    (unpacked,) = tmp_path.iterdir()

    assert files(built / "source") - files(unpacked) == set()
    call(sys.executable, "-m", "pytest", "-q", "-k", "test_tutorial or test_format or test_links", cwd=unpacked)
