"""A MkDocs hook, so that the same Markdown works on a git host and in the site.

README.md becomes the home page. Every other file or folder outside docs/ that a page links to gets a page of its own.
A docstring's plain mention of a page, such as docs/offline.md#from-files, becomes a link, and is checked.
"""

import logging
import posixpath
import re
from pathlib import Path
from typing import ClassVar
from xml.etree.ElementTree import Element

from markdown import Extension, Markdown
from markdown.inlinepatterns import InlineProcessor
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
IMAGES = (".gif", ".jpg", ".png", ".svg")
LANGUAGES = {".py": "python", ".toml": "toml", ".yml": "yaml", "Makefile": "make"}
CODE_OR_LINK = re.compile(
    r"(?P<ticks>`+).+?(?P=ticks)|\]\((?!\w+:|/)(?P<path>[^)#\s]+)(?P<anchor>#[^)\s]*)?\)", re.DOTALL
)


def place_of(path: str) -> str:
    """Where a path of the repository stands in the site."""
    if path == "README.md":
        return "index.md"
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    if path.endswith(".md") and "/" not in path:
        return path
    visible = re.sub(r"(^|/)\.", r"\1dot-", path)  # Web servers often hide names that begin with a dot.
    return f"source/{visible}" if path.endswith((".md", *IMAGES)) else f"source/{visible}.md"


def relative(place: str, page: str) -> str:
    return posixpath.relpath(place, posixpath.dirname(page) or ".")


def markdown_of(path: str) -> str:
    """A page as it is, a list of a folder's files, or a source file as one block of code."""
    file = ROOT / path
    if file.is_dir():
        names = sorted(own.name for own in file.iterdir() if own.suffix in (".md", *LANGUAGES))
        return f"# {path}/\n\n" + "".join(f"- [`{name}`]({file.name}/{name})\n" for name in names)
    text = file.read_text(encoding="utf-8")
    if file.suffix == ".md":
        return text
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"# `{path}`\n\n{fence}{LANGUAGES.get(file.suffix or file.name, 'text')}\n{text.rstrip()}\n{fence}\n"


def with_links_of_the_site(path: str) -> tuple[str, list[str]]:
    """A page's Markdown, and the paths that it links to. A link that leads nowhere stays, for MkDocs to report."""
    targets = []

    def rewrite(match: re.Match[str]) -> str:
        if match["path"] is None:
            return match[0]
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), match["path"]))
        if target.startswith("..") or not (ROOT / target).exists():
            return match[0]
        targets.append(target)
        anchor = match["anchor"] if target.endswith(".md") else None
        return f"]({relative(place_of(target), place_of(path))}{anchor or ''})"

    text = markdown_of(path)
    is_code = (ROOT / path).is_file() and not path.endswith(".md")
    return text if is_code else CODE_OR_LINK.sub(rewrite, text), targets


def on_files(files: Files, config: MkDocsConfig) -> Files:
    waiting = ["README.md", "CONTRIBUTING.md", *(f"docs/{file.src_uri}" for file in files.documentation_pages())]
    seen = set(waiting)
    while waiting:
        path = waiting.pop()
        place = place_of(path)
        file = files.get_file_from_path(place)
        if file is None:
            inclusion = InclusionLevel.NOT_IN_NAV if place.startswith("source/") else InclusionLevel.INCLUDED
            file = File.generated(config, place, content=b"", inclusion=inclusion)
            files.append(file)
        if path.endswith(IMAGES):
            file.content_bytes = (ROOT / path).read_bytes()
            continue
        file.content_string, targets = with_links_of_the_site(path)
        new = {target for target in targets if not target.startswith("docs/")} - seen
        waiting += sorted(new)
        seen |= new
    return files


class Mention(InlineProcessor):
    """The path of a page, outside code and links."""

    ANCESTOR_EXCLUDES = ("a",)
    page = ""
    """The one that is being rendered."""
    anchors: ClassVar[set[tuple[str, str]]] = set()
    """The pages and anchors that were mentioned."""

    def handleMatch(self, match: re.Match[str], data: str) -> tuple[Element, int, int]:
        link = Element("a", href=relative(match["place"], self.page) + (match["anchor"] or ""))
        link.text = match[0]
        if match["anchor"]:
            self.anchors.add((match["place"], match["anchor"].removeprefix("#")))
        return link, *match.span()


class Mentions(Extension):
    def extendMarkdown(self, md: Markdown) -> None:
        pattern = r"(?<![\w/])docs/(?P<place>[\w/-]+\.md)(?P<anchor>#[\w-]+)?"
        md.inlinePatterns.register(Mention(pattern, md), "mention", 75)


@event_priority(100)  # Before mkdocstrings takes the extensions, with which it renders the docstrings.
def on_config(config: MkDocsConfig) -> None:
    Mention.anchors.clear()
    config.markdown_extensions.append(Mentions())


def on_page_markdown(markdown: str, page: Page, **_: object) -> None:
    Mention.page = page.file.src_uri


def on_env(_environment: object, files: Files, **_: object) -> None:
    """All pages are rendered now. MkDocs checks that a docstring's page exists, but not its anchor."""
    for place, anchor in sorted(Mention.anchors):
        file = files.get_file_from_path(place)
        if file and file.page and anchor not in (file.page.present_anchor_ids or ()):
            logging.getLogger("mkdocs.hooks").warning(f"docs/{place}#{anchor} is mentioned, but has no such anchor.")
