import os

import pytest
from gymnasium.error import DependencyNotInstalled
from hypothesis import HealthCheck, settings

from tests.on_device import put_stores_on

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("OMP_NUM_THREADS", "1")

# The same examples on every run. HYPOTHESIS_EXAMPLES=5000 searches further.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("HYPOTHESIS_EXAMPLES", "100")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--skip-missing", action="store_true", help="skip a test that needs a library that is not there")
    parser.addoption("--device", help="put the stores of the property tests on this torch device")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not pytest.importorskip("torch").cuda.is_available():
        (pytest.fail if item.config.getoption("--device") == "cuda" else pytest.skip)("Torch sees no CUDA device.")


@pytest.fixture(autouse=True)
def _stores_on_device(request):
    device = request.config.getoption("--device")
    with pytest.MonkeyPatch.context() as monkeypatch:
        if device and request.node.get_closest_marker("hypothesis"):
            put_stores_on(device, monkeypatch)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except (ImportError, DependencyNotInstalled) as error:
        is_missing = isinstance(error, ModuleNotFoundError) or isinstance(error.__cause__, ModuleNotFoundError)
        if is_missing and item.config.getoption("--skip-missing"):
            pytest.skip(str(error))
        raise


@pytest.fixture(params=[None, "cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def anywhere(request, monkeypatch):
    """The test runs with its stores on the host, and again on each device. It gives that device."""
    if request.param:
        put_stores_on(request.param, monkeypatch)
    return request.param
