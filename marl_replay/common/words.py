"""Sizes and lists of names, as messages show them."""

from collections.abc import Iterable


def size_in_words(nbytes: float) -> str:
    if nbytes >= 1e24:
        return "more than a billion PB"
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 1000:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} PB"


def names_in_words(names: Iterable[object], most: int = 6) -> str:
    listed = list(names)
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(map(repr, listed[:most])) + more
