"""Tell how far an equal key is proof that two tensors are the same.

Automatic names shift between models, and positions between library versions, so equal text can
point at the wrong tensor.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, cached_property, lru_cache

from tensorkeep.graph_mapping import words
from tensorkeep.regions import Shape
from tensorkeep.text import natural_order

_POSITIONAL = re.compile(r"(\A|/)(layer(_with_weights)?-\d+/|_(operations|layers)\w*/|vars/\d+\Z)")
#: For each numbered block, the sorted sides of its tensors by the rest of their keys.
_Series = dict[str, dict[tuple[str, ...], Shape]]


class Numbering:
    """The names that each side has in each scope, from its tensors' shapes by their keys."""

    def __init__(self, *sides: Callable[[], Mapping[str, Shape]]) -> None:
        self._shapes = [cache(side) for side in sides]
        self._are_alike = cache(self._compare)

    def _compare(self, scope: tuple[str, ...], stem: str) -> bool:
        ours, theirs = (side.get(scope, {}).get(stem) for side in self._sides)
        return ours == theirs and (scope, stem) not in self._reordered

    @cached_property
    def _sides(self) -> list[dict[tuple[str, ...], dict[str, set[str]]]]:
        return [_scopes(shapes()) for shapes in self._shapes]

    @cached_property
    def _reordered(self) -> set[tuple[tuple[str, ...], str]]:
        """The series in which blocks of one number have other shapes, and fit other blocks."""
        ours, theirs = (_blocks(shapes()) for shapes in self._shapes)
        return {each for each in ours.keys() & theirs if _is_reordered(ours[each], theirs[each])}

    def is_proof(self, text: str) -> bool:
        """Tell whether a person chose all of `text`, and its numbers count alike on both sides."""
        if _POSITIONAL.search(text):
            return False
        is_torch = "." in text.rpartition("/")[2]  # There people type every name.
        for scope, part in _steps(text):
            ours = self._sides[0].get(scope, {}).get(_stem(part))
            is_leaf = text.endswith(part) and not part.startswith("Variable")
            if (ours and not self._are_alike(scope, _stem(part))) or (
                words.is_automatic(part) and not (is_leaf or is_torch)
            ):
                return False
        return True

    def is_unchanged(self, text: str) -> bool:
        """A weaker test, for models that differ: a series that a person numbered may be longer."""
        is_torch = "." in text.rpartition("/")[2]
        for scope, part in _steps(text):
            ours, theirs = self._siblings(scope, part)
            is_automatic = words.is_automatic(part) and not (is_torch and ours == theirs)
            if is_automatic or _POSITIONAL.search(f"{'/'.join(scope[-1:])}/{part}/"):
                if self._sides[0].get(scope) != self._sides[1].get(scope):
                    return False
            elif not (ours <= theirs or theirs <= ours) or (scope, _stem(part)) in self._reordered:
                return False
        return True

    def _siblings(self, scope: tuple[str, ...], part: str) -> list[set[str]]:
        return [side.get(scope, {}).get(_stem(part), set()) for side in self._sides]


def renumbered(names: list[str]) -> list[tuple[object, ...]]:
    """Return names with each automatic number replaced by its rank, among those of its stem."""
    split = {name: words.components(name) for name in names}
    series = defaultdict(list)
    for part in sorted({part for parts in split.values() for part in parts}, key=natural_order):
        if words.is_automatic(part):
            series[_stem(part)].append(part)
    ranks = {part: (stem, n) for stem, parts in series.items() for n, part in enumerate(parts)}
    return [tuple(ranks.get(part, part) for part in split[name]) for name in names]


@lru_cache(maxsize=1 << 14)
def _stem(part: str) -> str:
    return re.sub(r"[_-]?[0-9]+\Z", "", part)


def _steps(text: str) -> Iterator[tuple[tuple[str, ...], str]]:
    parts = words.components(re.sub(r":[0-9]+\Z", "", text))
    return ((tuple(parts[:depth]), part) for depth, part in enumerate(parts))


def _scopes(texts: Iterable[str]) -> dict[tuple[str, ...], dict[str, set[str]]]:
    found: dict[tuple[str, ...], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for text in texts:
        for scope, part in _steps(text):
            found[scope][_stem(part)].add(part)
    return found


def _blocks(shapes: Mapping[str, Shape]) -> dict[tuple[tuple[str, ...], str], _Series]:
    found: dict[tuple[tuple[str, ...], str], _Series] = defaultdict(dict)
    for text, shape in shapes.items():
        parts = tuple(words.components(text))
        for depth, part in enumerate(parts[:-1]):
            if part != _stem(part):
                block = found[parts[:depth], _stem(part)].setdefault(part, {})
                block[parts[depth + 1 :]] = tuple(sorted(shape))
    return found


def _is_reordered(ours: _Series, theirs: _Series) -> bool:
    left, right = ({n: frozenset(x.items()) for n, x in side.items()} for side in (ours, theirs))
    both = set(left.values()) & set(right.values())
    return any(
        theirs[name].get(key, shape) != shape
        for name in ours.keys() & theirs
        if {left[name], right[name]} <= both
        for key, shape in ours[name].items()
    )
