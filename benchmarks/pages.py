"""Writes measured figures into the docs."""

import os
import platform
import re
from pathlib import Path

import psutil
from llvmlite.binding import get_host_cpu_name


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    model = re.search(r"model name\s*: (.*)", text)
    virtual = " virtual" if "hypervisor" in text else ""
    return (
        f"{os.cpu_count()}{virtual} cores of {model[1] if model else platform.machine()} ({get_host_cpu_name()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, Python {platform.python_version()}"
    )


def replace_section(page: Path, name: str, text: str) -> None:
    """Replace what stands between `<!-- name -->` and `<!-- /name -->`."""
    before, start, rest = page.read_text().partition(f"<!-- {name} -->")
    _, end, after = rest.partition(f"<!-- /{name} -->")
    if not end:
        raise ValueError(f"{page} has no section {name}.")
    page.write_text(f"{before}{start}\n{text}\n{end}{after}")
