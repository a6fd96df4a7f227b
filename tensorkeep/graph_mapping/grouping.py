"""Sort things into lists by a key. Keys and values stay in the order in which they come."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

_K = TypeVar("_K")
_T = TypeVar("_T")


def grouped(entries: Iterable[tuple[_K, _T]]) -> defaultdict[_K, list[_T]]:
    """Collect the values of equal keys. Looking up any other key gives an empty list."""
    found = defaultdict(list)
    for key, value in entries:
        found[key].append(value)
    return found


def grouped_sides(
    sides: Iterable[Iterable[_T]], key: Callable[[_T], _K]
) -> dict[_K, tuple[list[_T], list[_T]]]:
    """Group two collections by one key. Each key has a list for each, which may be empty."""
    found: dict[_K, tuple[list[_T], list[_T]]] = defaultdict(lambda: ([], []))
    for side, things in enumerate(sides):
        for thing in things:
            found[key(thing)][side].append(thing)
    return found
