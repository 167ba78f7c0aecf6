"""The docstrings, their examples, and the reference that is built from them."""

import doctest
import html
import inspect
import multiprocessing
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from marl_replay.batch.fields import FIELDS
from marl_replay.integrations import agilerl
from marl_replay.sampling import Options, Prefetcher
from marl_replay.wrappers.base import Recorder
from tests.docstrings import IN_AGILERL, ON_RAY, examples_in, lacking, public_members, public_names, run_example
from tests.pages import ROOT

PACKAGES = ["", ".export", ".buffers", ".distributed", ".integrations.sb3", ".integrations.torchrl"]
PUBLIC = {name: value for package in PACKAGES for name, value in public_names(f"marl_replay{package}").items()}
PUBLIC["marl_replay.sampling.Prefetcher"] = Prefetcher
RECORDER = "marl_replay.wrappers.base.Recorder"
NOT_FOR_USERS = {"marl_replay.Hindsight.strategy_number"}
MADE_BY_THE_LIBRARY = {"Batch", "Group", "Prefetcher", "Sampler", "Steps", "Writer"}

EXAMPLES = {docstring.name: docstring for docstring in examples_in("marl_replay", without=[ON_RAY, IN_AGILERL])}
WITH_JAX = EXAMPLES.pop("marl_replay.export.vault.from_vault")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_of_a_docstring_gives_what_it_shows(name):
    report = run_example(EXAMPLES[name])

    assert not report, report


@pytest.mark.slow
def test_the_example_that_writes_a_vault_gives_what_it_shows():
    """In another process, since JAX's threads would endanger the tests that fork."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        report = pool.submit(run_example, WITH_JAX).result()

    assert not report, report


def test_an_example_sees_only_the_names_that_the_reference_gives():
    docstring = doctest.DocTestParser().get_doctest(">>> Store", {"Store": None}, "example", None, 0)

    assert "NameError" in run_example(docstring)


def test_all_that_is_public_has_a_docstring_and_each_class_and_function_an_example():
    assert [fault for name, value in PUBLIC.items() for fault in lacking(name, value)] == []
    assert lacking("set_extras", Recorder.set_extras) == []


def test_the_page_on_batches_names_every_field():
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs/semantics.md").read_text()))

    assert {name for name, field in FIELDS.items() if not field.is_hidden} <= named


def entries_of(site):
    """The text of each entry of the reference, by its full name. A class's ends where its first member's begins."""
    entries = {}
    for page in [site / "api.html", *site.glob("api/*.html")]:
        article = page.read_text().partition("<article")[2].partition("</article>")[0]
        _, *parts = re.split(r'<h\d id="(marl_replay\.[\w.]+)"[^>]*>', article)
        for name, part in zip(parts[::2], parts[1::2], strict=True):
            entries[name] = html.unescape(re.sub(r"<[^>]+>", "", part))
    return entries


def words_of(text):
    return set(re.findall(r"\w+", text))


def arguments_of(name, value):
    value = getattr(value, "__func__", value)
    if not inspect.isfunction(value) or value.__name__ != name:  # An alias, or a method that is refused on Ray.
        return set()
    return set(inspect.signature(value).parameters) - {"self", "cls"}


def test_the_reference_has_every_public_name_member_and_argument(tmp_path):
    """It builds the whole site, but leaves broken links to `make docs`."""
    command = [sys.executable, "-m", "mkdocs", "build", "--quiet", "--site-dir", tmp_path / "site"]
    subprocess.run(command, cwd=ROOT, check=True, timeout=300)
    entries = entries_of(tmp_path / "site")

    assert {*PUBLIC, *(f"{IN_AGILERL}.{name}" for name in agilerl.__all__), f"{RECORDER}.set_extras"} <= entries.keys()
    assert "store" in words_of(entries[RECORDER])
    assert Options.__annotations__.keys() <= words_of(entries["marl_replay.Sampler"])

    members = {name: public_members(value) for name, value in PUBLIC.items()}
    missing = []
    for name, value in PUBLIC.items():
        call = value.__init__ if inspect.isclass(value) else value
        wanted = arguments_of(call.__name__, call)
        if value.__name__ in MADE_BY_THE_LIBRARY:
            assert f"{value.__name__}(" not in entries[name].partition("Examples:")[0], name
        elif not wanted <= words_of(entries[name]):
            missing.append(f"{name}({wanted})")
        for member, own in members[name].items():
            # An inherited member needs to stand under only one of the classes that have it.
            owners = [other for other in PUBLIC if member in members[other] and members[other][member] is own]
            texts = [entries.get(f"{owner}.{member}", entries[owner]) for owner in owners]
            if not any({member, *arguments_of(member, own)} <= words_of(text) for text in texts):
                missing.append(f"{name}.{member}")
    assert set(missing) == NOT_FOR_USERS
