"""Interleaved timing, and the rows that it produces."""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

OURS = "marl-replay"


def race(contenders: dict[str, Callable[[], object]], rounds: int = 31, seconds: float = 0.04) -> dict[str, float]:
    """Microseconds per call: the median of `rounds` turns of about `seconds`, taken in rotation."""
    calls, times = {}, {name: [] for name in contenders}
    for name, work in contenders.items():
        work()  # Compiles, and fills caches.
        started = time.perf_counter()
        work()
        calls[name] = max(int(seconds / (time.perf_counter() - started)), 1)
    gc.collect()
    gc.disable()
    try:
        for _ in range(rounds):
            for name, work in contenders.items():
                started = time.perf_counter()
                for _ in range(calls[name]):
                    work()
                times[name].append((time.perf_counter() - started) / calls[name] * 1e6)
    finally:
        gc.enable()
    return {name: statistics.median(values) for name, values in times.items()}


@dataclass
class Row:
    """One figure. `value` must be at least `at_least` or at most `at_most`, where a target is given."""

    work: str
    value: float
    meaning: str
    at_least: float | None = None
    at_most: float | None = None
    measured: dict[str, float] = field(default_factory=dict)
    unit: str = "µs"

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return bool(self.value >= self.at_least)
        return None if self.at_most is None else bool(self.value <= self.at_most)

    def cells(self) -> list[str]:
        target = (
            f"≥ {self.at_least:g}"
            if self.at_least is not None
            else ""
            if self.at_most is None
            else f"≤ {self.at_most:g}"
        )
        figures = ", ".join(
            f"{name} {value:,.{0 if value >= 100 else 1 if value >= 1 else 2}f}"
            for name, value in self.measured.items()
        )
        verdict = {True: "yes", False: "**no**", None: ""}[self.met]
        decimals = 0 if self.value >= 100 else 1 if self.value >= 10 else 2 if self.value >= 0.1 else 3
        return [
            self.work,
            f"**{self.value:,.{decimals}f}** {self.meaning}",
            target,
            verdict,
            f"{figures} {self.unit}" if figures else "",
        ]


def against_peers(
    work: str, contenders: dict, at_least: float, among: tuple[str, ...] | None = None, times=None
) -> Row:
    """How many times as fast we are as the fastest peer. A contender named "floor" is no peer."""
    times = times or race(contenders)
    peer = min(among or times.keys() - {OURS, "floor"}, key=times.get)
    return Row(work, times[peer] / times[OURS], f"times as fast as {peer}", at_least=at_least, measured=times)


def against_own(work: str, contenders: dict, at_most: float | None, **options) -> Row:
    """The first contender's time over the second's."""
    times = race(contenders, **options)
    first, second, *_ = times
    return Row(work, times[first] / times[second], f"times the time of {second}", at_most=at_most, measured=times)
