"""Puts examples/ and envs/ into the package. All else is in pyproject.toml.

The links in marl_replay/ do that for a checkout. A build does not rely on them, since not every system has links.
"""

from setuptools import find_packages, setup

FOLDERS = {"marl_replay.examples": "examples", "marl_replay.envs": "envs"}

library = find_packages(include=["marl_replay*"], exclude=[f"{name}*" for name in FOLDERS])
others = [f"marl_replay.{name}" for name in find_packages(include=[f"{folder}*" for folder in FOLDERS.values()])]
setup(packages=library + others, package_dir=FOLDERS)
