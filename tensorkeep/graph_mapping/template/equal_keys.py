"""Fill a template by equal keys alone, and tell whether anything speaks against that.

Automatic names shift between models, and positions between library versions, so equal text can
point at the wrong tensor.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, cached_property, lru_cache, partial
from itertools import accumulate

from tensorkeep.graph_mapping import roles, words
from tensorkeep.graph_mapping.match import Equals
from tensorkeep.graph_mapping.table import Item, Recipe, Table
from tensorkeep.origin import Origin
from tensorkeep.regions import Shape
from tensorkeep.text import natural_order

_POSITIONAL = re.compile(r"(\A|/)(layer(_with_weights)?-\d+/|_(operations|layers)\w*/|vars/\d+\Z)")
#: For each numbered block, the sorted sides of its tensors by the rest of their keys.
_Series = dict[str, dict[tuple[str, ...], Shape]]


def equal_recipes(source: Table, template: Table, origin: Origin) -> dict[Item, Recipe]:
    """Return a recipe for each item that has one equal, or is tied to an item that has."""
    equals = Equals.between(source, template)
    settled = equals.settle({item: equals.of(item) for item in template.items})
    recipes = {item: found for item, found in settled if isinstance(found, Recipe)}
    by_key = {item.key: item for item in template.items}
    for tie in ([by_key[key] for key in tie if key in by_key] for tie in origin.ties):
        if first := next(filter(recipes.__contains__, tie), None):
            tied = Recipe(recipes[first].items, f"tied to {first.key!r}")
            recipes |= {item: tied for item in tie if not equals.of(item)}
    return recipes


def is_proof(
    recipes: Mapping[Item, Recipe], tables: tuple[Table, Table], origins: tuple[Origin, Origin]
) -> bool:
    """Tell whether equal keys can be believed. `tables` and `origins` have the source's first.

    A weight's key that a person chose is proof. A key with a position or an automatic number in it
    counts only if both sides number alike, and give their layers the same names in the same order.
    """
    pairs = [(r.items[0], item) for item, r in recipes.items() if r.reason.startswith("equal")]
    names = {
        item: [_name(each, origin) for each, origin in zip((theirs, item), origins, strict=True)]
        for theirs, item in pairs
    }
    places = [{key: n for n, key in enumerate(origin.order)} for origin in origins]
    orders = [sorted(pairs, key=lambda pair: places[s].get(pair[s].key, -1)) for s in (0, 1)]
    is_whole = len(pairs) == sum(bool(item.value) for item in tables[0].items)
    if is_whole and orders[0] == orders[1] and all(a == b for a, b in names.values()):
        return True
    purposes = [roles.classify(table) for table in tables]
    labels, matched = tables[1].labels(), {theirs for theirs, _ in pairs}
    # Optimizers of two kinds may share a slot's name, as Adam and SGD do, but not all their slots.
    slots = {
        i for i, of in purposes[0].items() if of.of_optimizer and i.value and i.value.info.shape
    }
    if slots & matched and slots - matched:
        return False

    def numbering(is_weight: bool) -> Numbering:
        chosen = (
            [i for i, of in p.items() if (of.role == "weight") == is_weight] for p in purposes
        )
        return Numbering(*(partial(_shapes, *each) for each in zip(tables, chosen, strict=True)))

    weights, others = numbering(True), numbering(False)
    of_weights = [both for item, both in names.items() if purposes[1][item].role == "weight"]
    ranked = [_renumbered([both[side] for both in of_weights]) for side in (0, 1)]
    is_alike = ranked[0] == ranked[1] and orders[0] == orders[1]
    is_same = is_alike and is_whole  # The same model, built again with later numbers.
    for item, both in names.items():
        text = item.called if recipes[item].reason == "equal name" else labels[item]
        if purposes[1][item].role != "weight":  # An optimizer must be of the same kind.
            is_one_kind = len({re.sub(r"_\d+", "", name) for name in both}) == 1
            is_sure = is_one_kind and (is_same or others.is_unchanged(text))
        else:
            is_sure = is_same or weights.is_proof(text) or (is_alike and weights.is_unchanged(text))
        if not is_sure:
            return False
    return True


def _name(item: Item, origin: Origin) -> str:
    """Return the name of an item's layer and that of its variable, where they are recorded."""
    scopes = [*accumulate(item.key.split("/"), "{}/{}".format)] if origin.layer_names else []
    layer = next(filter(None, map(origin.layer_names.get, reversed(scopes))), "")
    return f"{layer}/{item.name}"


def _shapes(table: Table, items: list[Item]) -> dict[str, Shape]:
    labels = table.labels()
    return {t: i.value.info.shape for i in items if i.value for t in (labels[i], i.name) if t}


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
        """Tell whether `text` is numbered alike on both sides. A hand-numbered series may grow."""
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


def _renumbered(names: list[str]) -> list[tuple[object, ...]]:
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
