import doctest
import importlib
import pkgutil

import numpy as np
import pytest
from gymnasium import spaces

import marl_replay as mr
from tests.play import live, numbers_store

MODULES = [module.name for module in pkgutil.walk_packages(mr.__path__, "marl_replay.") if "__" not in module.name]
MODULES = [name for name in MODULES if ".agilerl." not in name]  # These import a trainer that is installed elsewhere.
DOCSTRINGS = [found for name in MODULES for found in doctest.DocTestFinder().find(importlib.import_module(name))]


@pytest.mark.parametrize("docstring", [found for found in DOCSTRINGS if found.examples], ids=lambda found: found.name)
def test_the_example_of_a_docstring_gives_what_it_shows(docstring):
    store = live(numbers_store(["a", "b"], seen=spaces.Discrete(9)), [0, 1, 2, 3], rewards=[1, 2, 3])
    docstring.globs.update(mr=mr, np=np, spaces=spaces, store=store)

    assert doctest.DocTestRunner().run(docstring).failed == 0
