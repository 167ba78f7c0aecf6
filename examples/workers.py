"""Collecting in other processes, into a shared store, with the learner's newest weights."""

import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import marl_replay as mr

LEAD = 128
"""The workers may be so many steps ahead of the learner's last look. This keeps the replay ratio."""

SPAWN = multiprocessing.get_context("spawn")
Collector = tuple[nn.Module, Iterator[list]]
"""The networks that act, and turns of play. Each turn gives the episodes that it has finished."""


def in_workers(
    start: Callable[[mr.Store, range], Collector], count: int, store: mr.Store, networks: nn.Module, steps: int
) -> Iterator[list]:
    """Turns like a collector's own, which `count` processes play. Each calls `start` with its share of the lanes."""
    weights = parameters_to_vector(networks.parameters()).detach().cpu().share_memory_()
    limit = SPAWN.RawValue("q", 0)
    finished = SPAWN.SimpleQueue()
    arguments = [(start, store, range(i, store.lanes, count), weights, limit, finished) for i in range(count)]
    processes = [SPAWN.Process(target=_work, args=own, daemon=True) for own in arguments]
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # They inherit this: Ctrl-C is the learner's to act on.
    for process in processes:
        process.start()
    signal.signal(signal.SIGINT, handler)
    try:
        while True:
            weights.copy_(parameters_to_vector(networks.parameters()).detach())
            before = store.total_steps
            limit.value = min(before + LEAD, steps)
            episodes = []
            while store.total_steps == before < steps or not finished.empty():
                if not all(process.is_alive() for process in processes):
                    raise SystemExit("A worker has failed. Its error is above.")
                episodes += [] if finished.empty() else finished.get()
                time.sleep(0.0002)
            yield episodes
    finally:
        for process in processes:  # Even in the middle of an add, that does the store no harm.
            process.kill()
            process.join()


def _work(start, store, lanes, weights, limit, finished) -> None:
    torch.set_num_threads(1)
    networks, turns = start(store, lanes)
    while multiprocessing.parent_process().is_alive():
        if store.total_steps >= limit.value:
            time.sleep(0.001)
            continue
        vector_to_parameters(weights.clone(), networks.parameters())
        if episodes := next(turns):
            finished.put(episodes)
