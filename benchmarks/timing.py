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
    """One figure. Its target, if any, is `at_least` or `at_most`. An `aim` lies beyond that, and may be missed."""

    work: str
    value: float
    meaning: str
    at_least: float | None = None
    at_most: float | None = None
    measured: dict[str, float] = field(default_factory=dict)
    unit: str = "µs"
    aim: float | None = None

    @property
    def target(self) -> float | None:
        return self.at_most if self.at_least is None else self.at_least

    @property
    def more_is_better(self) -> bool:
        return self.at_least is not None or self.meaning.startswith("times as fast")

    def reaches(self, bound: float) -> bool:
        return bool(self.value >= bound if self.more_is_better else self.value <= bound)

    @property
    def met(self) -> bool | None:
        return None if self.target is None else self.reaches(self.target)

    def verdict(self) -> str:
        sign = "≥" if self.more_is_better else "≤"
        bounds = {"target": self.target, "aim": self.aim}
        return ", ".join(
            f"{name} {sign} {bound:g} {'met' if self.reaches(bound) else 'MISSED'}"
            for name, bound in bounds.items()
            if bound is not None
        )

    def cells(self) -> list[str]:
        figures = ", ".join(
            f"{name} {value:,.{0 if value >= 100 else 1 if value >= 1 else 2}f}"
            for name, value in self.measured.items()
        )
        decimals = 0 if self.value >= 100 else 1 if self.value >= 10 else 2 if self.value >= 0.1 else 3
        result = f"**{self.value:,.{decimals}f}** {self.meaning}"
        return [self.work, result, f"{figures} {self.unit}" if figures else ""]


def against_peers(
    work: str,
    contenders: dict,
    at_least: float | None,
    among: tuple[str, ...] | None = None,
    times: dict[str, float] | None = None,
    aim: float | None = None,
) -> Row:
    """How many times as fast we are as the fastest peer. A contender named "floor" is no peer."""
    times = times or race(contenders)
    peer = min(among or times.keys() - {OURS, "floor"}, key=times.get)
    return Row(work, times[peer] / times[OURS], f"times as fast as {peer}", at_least, measured=times, aim=aim)


def against_own(work: str, contenders: dict, at_most: float | None, aim: float | None = None, **options) -> Row:
    """The first contender's time over the second's."""
    times = race(contenders, **options)
    first, second, *_ = times
    meaning = f"times the time of {second}"
    return Row(work, times[first] / times[second], meaning, at_most=at_most, measured=times, aim=aim)
