"""Starts a Ray cluster on this machine that talks to nobody else.

Left to its defaults, a Ray head node finds its address by aiming a socket at a public DNS server, asks the clouds'
metadata services where it runs, and listens on every interface. `local_cluster` turns all that off, and where
the system allows it also moves the program into a network namespace that has only loopback.

python examples/local_ray.py -m pytest ...    # Runs any Python command in such a namespace.
"""

import contextlib
import logging
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_INSIDE = "MARL_REPLAY_LOOPBACK_ONLY"
_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system: skip the discovery, and use loopback.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # Even "disabled" is reported, unless there is no address.
}


def isolate(arguments: list[str]) -> None:
    """Start Python again with these arguments, in a new namespace. Returns once inside, or if there can be none."""
    os.environ.update(_SETTINGS)
    os.environ.pop("RAY_ADDRESS", None)
    if os.environ.get(_INSIDE):
        import fcntl

        with socket.socket() as probe:  # SIOCSIFFLAGS: bring loopback up.
            fcntl.ioctl(probe, 0x8914, struct.pack("16sH22x", b"lo", 0x1 | 0x8 | 0x40))
        return
    for flags in ("-n", "-rn") if shutil.which("unshare") else ():
        if subprocess.run(["unshare", flags, "true"], capture_output=True).returncode == 0:
            sys.stdout.flush()
            os.execvpe("unshare", ["unshare", flags, sys.executable, *arguments], {**os.environ, _INSIDE: "1"})


@contextlib.contextmanager
def local_cluster(nodes: int = 1, cpus: int = 4) -> Iterator[None]:
    """Enter this early, and before importing Ray: it may start the program again."""
    if "ray" in sys.modules and any(os.environ.get(name) != value for name, value in _SETTINGS.items()):
        raise RuntimeError("Ray reads its settings when it is imported, so enter local_cluster first.")
    isolate(sys.orig_argv[1:])
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder:
        # A head node that finds this file does not ask the metadata services.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        before = dict(os.environ)
        os.environ.update(HOME=folder, RAY_TMPDIR=folder)
        os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  Else the workers starve on a busy machine.
        import ray
        from ray.cluster_utils import Cluster

        node: dict[str, Any] = {"node_ip_address": "127.0.0.1", "object_store_memory": 300 << 20}
        node.update(num_cpus=cpus, num_gpus=0)
        cluster = Cluster()
        try:
            cluster.add_node(include_dashboard=False, resources={"TPU": 0}, **node)
            for _ in range(nodes - 1):
                cluster.add_node(resources={"TPU": 0}, **node)
            ray.init(address=cluster.address, logging_level=logging.ERROR)
            yield
        finally:
            ray.shutdown()
            cluster.shutdown()
            os.environ.clear()
            os.environ.update(before)


if __name__ == "__main__":
    isolate(sys.argv[1:])
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
