"""How much memory this process may use."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

OWN_GROUPS = Path("/proc/self/cgroup")
GROUPS = Path("/sys/fs/cgroup")
_SURELY_FITS = 16 << 20


def limit_exceeded_by(nbytes: int) -> int | None:
    """The `memory_limit`, if so many bytes are more than that. For a small size, no file is read."""
    return limit if nbytes > _SURELY_FITS and nbytes > (limit := memory_limit()) else None


def memory_limit() -> int:
    """In bytes: the least of the machine's memory, its container's limit, and the process's own."""
    limits = [psutil.virtual_memory().total]
    for file in _limit_files():
        with contextlib.suppress(OSError, ValueError):  # A group without a limit has no file, or the word "max".
            limits.append(int(file.read_text()))
    if sys.platform != "win32":
        import resource

        own, _ = resource.getrlimit(resource.RLIMIT_AS)
        limits += [own] * (own != resource.RLIM_INFINITY)
    return min(limits)


def _limit_files() -> Iterator[Path]:
    """Those of the process's control groups and of all above them, in version 2 and in version 1."""
    try:
        lines = OWN_GROUPS.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            if not controllers:
                yield GROUPS / group / "memory.max"
            elif "memory" in controllers.split(","):
                yield GROUPS / "memory" / group / "memory.limit_in_bytes"
