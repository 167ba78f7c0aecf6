"""Prints the lowest versions that pyproject.toml allows, as constraints for pip, or with --names what it depends on.

PyTorch is left out, since each further build of it is a download of gigabytes.
"""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
requirements = project["dependencies"]
only_names = "--names" in sys.argv
if not only_names:
    extras = project["optional-dependencies"]
    requirements += [own for extra in extras.keys() - {"examples"} for own in extras[extra]]  # Those need newer ones.
for requirement in requirements:
    found = re.fullmatch(r"([\w-]+)(?:\[.*\])?>=(.+)", requirement)
    if found and found[1] != "torch":
        print(found[1] if only_names else f"{found[1]}=={found[2]}")
