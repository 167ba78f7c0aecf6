"""The code in the README and the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def program(page):
    """A page's Python blocks, one after the other."""
    return "\n".join(blocks(page, "python"))
