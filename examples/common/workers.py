"""Stepping the copies in other processes, which share the store and act with the learner's newest weights."""

import contextlib
import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import marl_replay as mr
from marl_replay.examples.common.agents import BaseAgents
from marl_replay.examples.common.arguments import RunArgs
from marl_replay.examples.common.copies import Copies
from marl_replay.examples.common.run import use_one_core
from marl_replay.examples.common.signals import handled_by

LEAD = 128
"""Workers may be so many steps ahead of the learner's last look. This keeps the replay ratio."""


class _Orders:
    """What the learner and its workers tell each other."""

    def __init__(self, context: Any, agents: BaseAgents) -> None:
        self.weights = parameters_to_vector(agents.weights.parameters()).detach().cpu().share_memory_()
        self.explore = context.RawValue("d", 1)
        self.limit = context.RawValue("q", 0)
        """They step until the store has so many steps."""
        self.finished = context.SimpleQueue()
        """Points for the curve."""


@contextlib.contextmanager
def collecting(
    args: RunArgs, agents: BaseAgents, copies: Copies, workers: int, steps: int
) -> Iterator[Callable[[float], None]]:
    """Gives a function that collects some more steps, and takes how much to explore.

    Without workers, it steps each copy once. With them, `copies` must have a shared store, and each worker builds its
    own agents from `args`. They stop at about `steps`.
    """
    store = copies.store
    if not workers:
        player = agents.player(copies)
        copies.reset()
        yield lambda explore: copies.step(player(explore))
        return

    def collect(explore: float) -> None:
        orders.weights.copy_(parameters_to_vector(agents.weights.parameters()).detach())
        orders.explore.value = explore
        before = store.total_steps
        orders.limit.value = min(before + LEAD, steps)
        while store.total_steps == before < steps or not orders.finished.empty():
            if not all(process.is_alive() for process in processes):
                raise SystemExit("A worker has failed. Its error is above.")
            copies.curve += [] if orders.finished.empty() else orders.finished.get()
            time.sleep(0.0002)

    context = multiprocessing.get_context("spawn")
    orders = _Orders(context, agents)
    shares = [range(first, store.lanes, workers) for first in range(workers)]
    processes = [context.Process(target=_work, args=(args, type(agents), store, lanes, orders)) for lanes in shares]
    try:
        with handled_by(signal.SIG_IGN):  # The workers inherit this: a signal is the learner's to act on.
            for process in processes:
                process.start()
        yield collect
    finally:
        for process in processes:
            if process.pid:
                process.kill()  # Even in the middle of an add, that does the store no harm.
                process.join()


def _work(args: RunArgs, kind: Callable[..., BaseAgents], store: mr.Store, lanes: range, orders: _Orders) -> None:
    use_one_core(int(np.random.SeedSequence([args.seed, lanes.start, store.total_steps]).generate_state(1)[0]))
    copies = Copies.into(args, store, lanes)
    agents = kind(args, copies)
    player = agents.player(copies)
    copies.reset()
    learner: Any = multiprocessing.parent_process()
    while learner.is_alive():
        if store.total_steps >= orders.limit.value:
            time.sleep(0.001)
            continue
        vector_to_parameters(orders.weights.clone(), agents.weights.parameters())
        copies.step(player(orders.explore.value))
        if copies.curve:
            orders.finished.put(copies.curve)
            copies.curve = []
