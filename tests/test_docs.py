import inspect
import re
import shlex
import subprocess
import sys

import pytest

import marl_replay as mr
from marl_replay import buffers, cli, distributed, export
from tests.pages import ROOT, blocks, program

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
ON_RAY = "docs/distributed.md"  # Run by tests/distributed/on_cluster.py.


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


@pytest.mark.parametrize("page", [page for page in PAGES if program(page) and page != ON_RAY])
def test_the_code_of_a_page_runs_and_its_assertions_hold(page):
    exec(compile(program(page), page, "exec"), {})


def test_the_program_with_workers_runs(tmp_path):
    (tmp_path / "program.py").write_text(blocks("docs/processes.md", "py")[0])

    subprocess.run([sys.executable, "program.py"], check=True, timeout=300)


def test_the_commands_of_the_export_page_run(tmp_path):
    for line in blocks("docs/export.md", "sh")[0].splitlines():
        assert cli.main(shlex.split(line)[1:]) == 0

    assert (tmp_path / "spread.png").exists() and any((tmp_path / "datasets").iterdir())


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", (ROOT / page).read_text()):
        assert ((ROOT / page).parent / target).exists(), target


def test_the_reference_names_all_that_is_public():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text() + (ROOT / "docs/semantics.md").read_text()))
    classes = [mr.Store, mr.AgentSampler, mr.Batch, distributed.ShardedStore, distributed.Writer]
    members = [(name, getattr(kind, name)) for kind in classes for name in dir(kind) if not name.startswith("_")]
    members += [(name, getattr(module, name)) for module in (mr, distributed, export) for name in module.__all__]
    functions = [member for _, member in members if inspect.isroutine(member) and callable(member)]
    arguments = {name for function in functions for name in inspect.signature(function).parameters} - {"self"}

    assert {name for name, _ in members} | arguments | set(buffers.__all__) <= words
