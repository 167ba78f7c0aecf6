import subprocess
import sys
from pathlib import Path

import pytest

from envs import Counting

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_on_a_cluster_of_two_nodes(pytestconfig):
    """Runs on_cluster.py in a process of its own, with only a loopback network where the system allows that."""
    command = [sys.executable, "examples/local_ray.py", "-m", "pytest", "-q", "-x", "tests/distributed/on_cluster.py"]
    if pytestconfig.getoption("--skip-missing"):
        command.append("--skip-missing")

    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1500)

    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


def test_the_library_never_starts_ray():
    import ray

    from marl_replay.distributed import ShardedStore

    with pytest.raises(RuntimeError, match=r"ray\.init"):
        ShardedStore.for_env(Counting(), 100, collectors=1)

    assert not ray.is_initialized()
