import re
import shlex
import subprocess
import sys

import pytest

from marl_replay import cli
from marl_replay.batch import FIELDS
from tests.pages import ROOT, blocks, program

PAGES = ["README.md", "CONTRIBUTING.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
RUN_ELSEWHERE = [
    "docs/distributed.md",  # By tests/distributed/on_cluster.py.
    "docs/tutorial.md",  # It has a test of its own.
]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


@pytest.mark.parametrize("page", [page for page in PAGES if program(page) and page not in RUN_ELSEWHERE])
def test_the_code_of_a_page_runs_and_its_assertions_hold(page):
    exec(compile(program(page), page, "exec"), {})


def test_the_program_with_workers_runs(tmp_path):
    (tmp_path / "program.py").write_text(blocks("docs/processes.md", "py")[0])

    subprocess.run([sys.executable, "program.py"], check=True, timeout=300)


def test_the_commands_of_the_command_line_page_run(tmp_path):
    for line in blocks("docs/cli.md", "sh")[0].splitlines():
        assert cli.main(shlex.split(line)[1:]) == 0

    assert (tmp_path / "spread.png").exists() and any((tmp_path / "datasets").iterdir())


def anchors(path):
    """Those of a page's headings, as GitHub makes them."""
    prose = re.sub(r"^```.*?^```$", "", path.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor and not anchor.startswith("marl_replay."):  # MkDocs makes those from the docstrings.
            assert anchor in anchors(target), f"{file}#{anchor}"


def test_the_tables_of_fields_have_every_field_of_a_batch():
    first_cells = re.findall(r"^\|([^|]*)\|", (ROOT / "docs/semantics.md").read_text(), re.MULTILINE)
    listed = set(re.findall(r"`(\w+)`", "".join(first_cells)))

    assert {name for name, field in FIELDS.items() if not field.is_hidden} <= listed
