import errno
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from numba.core import caching

from marl_replay.kernels import Bound, Integers, kernel
from tests.pages import ROOT

DIGESTS = """
import marl_replay
from marl_replay.kernels.compiling import source_digest
print(source_digest("marl_replay.rings.commit"), source_digest("marl_replay.sampling.gather.kernel"))
"""


def python(*arguments, cwd=ROOT, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True)


def test_the_checked_mode_stops_every_access_outside_its_owner():
    done = python("-m", "tests.kernels.faulty", MARL_REPLAY_CHECKED="1")

    outcomes = dict(line.split(": ") for line in done.stdout.splitlines())

    assert done.returncode == 0 and len(outcomes) == 17, done.stderr
    assert outcomes == {call: "ran" if "within" in call else "stopped" for call in outcomes}


def test_without_the_compiler_the_error_says_what_to_do():
    program = "from tests.play import one_life; one_life([0, 1])"

    done = python("-c", program, NUMBA_DISABLE_JIT="1")

    assert done.stderr.splitlines()[-1].startswith("RuntimeError: marl-replay cannot run with NUMBA_DISABLE_JIT=1")


def test_a_cached_kernel_is_renewed_when_a_file_that_it_imports_changes(tmp_path):
    shutil.copytree(ROOT / "marl_replay", tmp_path / "marl_replay", ignore=shutil.ignore_patterns("__pycache__"))

    def digests_after_a_change_of(file):
        with open(tmp_path / "marl_replay" / file, "a") as source:
            source.write("# Changed.\n")
        return np.array(python("-c", DIGESTS, cwd=tmp_path).stdout.split())

    first, second, third = map(digests_after_a_change_of, ["cli/play.py", "sampling/picks.py", "kernels/access.py"])

    assert (first != second).tolist() == [False, True] and (second != third).tolist() == [True, True]


def test_kernels_compile_where_no_cache_can_be_written(monkeypatch):
    monkeypatch.setattr(caching.CacheImpl, "_locator_classes", [])

    @kernel
    def twice(number: int) -> int:
        return 2 * number

    assert twice.run(21) == 42


class Numbers(Bound):
    values: Integers


@pytest.mark.parametrize("values", [np.zeros(4), np.zeros(4, np.int64)[::2], np.zeros((2, 2), np.int64), [0]])
def test_an_array_of_another_type_cannot_be_bound(values):
    with pytest.raises(TypeError, match=r"Numbers\.values"):
        Numbers(values=values)


def test_a_kernel_is_compiled_in_memory_if_the_cache_is_full(monkeypatch):
    def full(*_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(caching.IndexDataCacheFile, "save", full)

    @kernel
    def twice(number: int) -> int:
        return 2 * number

    assert twice.run(4) == 8
