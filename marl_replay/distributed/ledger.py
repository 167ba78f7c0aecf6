"""What a shard knows of its collectors. It is kept in a file beside the store."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from marl_replay.files import atomic_write, damaged

NAME = "ledger.json"
_MOST_NBYTES_PER_SEAT = 10_000


@dataclass
class Seat:
    """One collector's lanes."""

    epoch: int = 0
    next_chunk: int = 0
    steps_before: int = 0
    """Steps that the seat's earlier collectors sent."""
    steps: int = 0
    """Steps that its present collector has sent."""
    rows: int = 0
    """The lanes' write counts after the last chunk, or -1 while one is being stored."""


@dataclass
class Ledger:
    """It may be ahead of the store. Only the death of a node can leave it behind."""

    seats: list[Seat]
    restarts: int = 0
    takeovers: int = 0
    repeats: int = 0

    @classmethod
    def read(cls, directory: Path, seats: int) -> Self:
        """Raises `CheckpointError` if the file is not a ledger of so many seats."""
        file = directory / NAME
        try:
            with file.open("rb") as stream:
                saved = json.loads(stream.read(seats * _MOST_NBYTES_PER_SEAT))
            ledger = cls(**{**saved, "seats": [Seat(**seat) for seat in saved["seats"]]})
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise damaged(file, f"is damaged ({error!r})") from None
        numbers = [ledger.restarts, ledger.takeovers, ledger.repeats]
        numbers += [number for seat in ledger.seats for number in asdict(seat).values()]
        if len(ledger.seats) != seats or not all(type(number) is int and number >= -1 for number in numbers):
            raise damaged(file, "is damaged: it holds impossible counts")
        return ledger

    def write(self, directory: Path, *, durable: bool) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        with atomic_write(directory / NAME, durable=durable) as draft:
            draft.write_text(json.dumps(asdict(self)))
