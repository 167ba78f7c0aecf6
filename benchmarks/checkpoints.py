"""Checkpoints of a compressed store, on real frames."""

import functools
import tempfile
from pathlib import Path

import marl_replay as mr
from benchmarks.sampling import pistonball, replayed
from benchmarks.timing import Row, against_own

ROWS = 20_000


def megabytes_in(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.iterdir()) / 1e6


def check(folder: Path, plain: mr.Store) -> None:
    wanted = mr.AgentSampler(plain, seed=0).sample(1000)
    drawn = mr.AgentSampler(mr.Store.load(folder), seed=0).sample(1000)
    if not ((drawn.obs == wanted.obs).all() and (mr.Store.load(folder, mmap=True).obs == plain.obs).all()):
        raise AssertionError(f"The {folder.name} checkpoint has wrong frames.")


def checkpoints():
    source = pistonball()
    stores = {name: replayed(source, ROWS, compress=name == "compressed") for name in ("compressed", "plain")}
    with tempfile.TemporaryDirectory() as directory:
        folders = {name: Path(directory, name) for name in stores}
        saves = {name: functools.partial(stores[name].save, folder) for name, folder in folders.items()}
        saving = against_own("`compress=True`: `save`", saves, None, rounds=5)
        for folder in folders.values():
            check(folder, stores["plain"])

        on_disk = megabytes_in(folders["compressed"])
        in_memory = stores["compressed"].nbytes / 1e6
        plain = megabytes_in(folders["plain"])
        sizes = {"on disk": on_disk, "in memory": in_memory, "plain": plain}
        work = "`compress=True`: size of a checkpoint"
        yield Row(work, on_disk / in_memory, "times that in memory", at_most=1, measured=sizes, unit="MB")
        yield Row(f"{work}, against plain", plain / on_disk, "times less", at_least=10)
        yield saving
        loads = {name: functools.partial(mr.Store.load, folder) for name, folder in folders.items()}
        yield against_own("`compress=True`: `load`", loads, None, rounds=5)
