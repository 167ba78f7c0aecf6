"""What some environments of `make test-compat` lack. A test that uses it is skipped there."""

import importlib.metadata
import importlib.util

import gymnasium
import numpy as np
import pytest
from pettingzoo.utils import wrappers

HAS_TORCH = importlib.util.find_spec("torch") is not None
TAXI = next(name for name in gymnasium.registry if name.startswith("Taxi"))


class Optional:
    """Stands for a module, which is imported when a test first uses it."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_"):  # Pytest asks these of everything that it collects.
            raise AttributeError(attribute)
        return getattr(pytest.importorskip(self._name), attribute)


torch = importlib.import_module("torch") if HAS_TORCH else Optional("torch")


def tensor(value):
    """For a list of cases, where it is an array if there is no torch."""
    return torch.tensor(value) if HAS_TORCH else np.array(value)


def black_death_v4(env):
    if not hasattr(wrappers, "BlackDeathParallelV4"):
        pytest.skip("This PettingZoo has no BlackDeathParallelV4.")
    return wrappers.BlackDeathParallelV4(env)


def _is_older(library, *version):
    is_there = importlib.util.find_spec(library) is not None
    return is_there and tuple(map(int, importlib.metadata.version(library).split(".")[:2])) < version


weighs_agents = pytest.mark.skipif(_is_older("torchrl", 0, 15), reason="Its losses cannot yet weigh a group's steps.")
