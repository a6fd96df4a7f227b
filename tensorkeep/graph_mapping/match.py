"""Find the tensors that have equal keys, object paths or names, and tell how far that is proof.

Automatic names shift between models, and positions between library versions, so equal text can
point at the wrong tensor.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import cache, cached_property, lru_cache

from tensorkeep.graph_mapping import optimizers, slot_links, words
from tensorkeep.graph_mapping.builder import DraftNode
from tensorkeep.graph_mapping.table import Item, Table
from tensorkeep.regions import Shape

_POSITIONAL = re.compile(r"(\A|/)(layer(_with_weights)?-\d+/|_(operations|layers)\w*/|vars/\d+\Z)")
#: For each numbered block, the sorted sides of its tensors by the rest of their keys.
_Series = dict[str, dict[tuple[str, ...], Shape]]


def by_path(source: Table, template: Table) -> dict[Item, list[Item]]:
    found: dict[Item, list[Item]] = defaultdict(list)
    if source.root is not None and template.root is not None:
        roots, at = (template.root, source.root), defaultdict(list)
        for item in source.items:
            at[item.node, item.attribute, item.suffix].append(item)

        def matches(skip: Container[DraftNode]) -> Iterator[tuple[Item, Item]]:
            counterparts = _walk_together(*roots, skip)
            for item in template.items:
                for node in counterparts.get(item.node, []) if item.node else []:
                    yield from ((item, each) for each in at[node, item.attribute, item.suffix])

        # A place in an optimizer's list depends on which layers were frozen, and on its version.
        holders = optimizers.optimizer_nodes(template.root)
        lists = {
            n for each in holders for e, n in each.children.items() if e[:1] == "_" and n.children
        }
        for item, each in matches(lists):
            found[item].append(each)
        for table in (source, template):
            slot_links.link_slots(table)
        for item, each in matches(()):
            same_slot = item.owner and item.slot == each.slot and each.owner in found[item.owner]
            if each not in found[item] and (
                same_slot or (item.name == each.name and not item.owner)
            ):
                found[item].append(each)
    # Without two graphs to walk, a key is compared with a key or a path as text.
    texts = defaultdict(list)
    for item, label in source.labels().items():
        for text in {label, item.key}:
            texts[text].append(item)
    for item, label in template.labels().items():
        others = (each for text in (label, item.key) for each in texts.get(text, []))
        found[item] += dict.fromkeys(each for each in others if not (each.node and item.node))
    return found


def _walk_together(
    ours: DraftNode, theirs: DraftNode, skip: Container[DraftNode]
) -> dict[DraftNode, list[DraftNode]]:
    """Return, for each of our nodes, their nodes that the same edges and slots lead to."""
    pairs = [(ours, theirs)]
    seen = set(pairs)
    for left, right in pairs:
        for edge, child in left.children.items():
            if (
                child not in skip
                and edge in right.children
                and (pair := (child, right.children[edge])) not in seen
            ):
                seen.add(pair)
                pairs.append(pair)
    found = defaultdict(list)
    for left, right in pairs:
        found[left].append(right)
    for left, right in pairs:
        for (variable, name), slot in left.slots.items():
            others = (right.slots.get((each, name)) for each in found.get(variable, []))
            found[slot] += filter(None, others)
    return found


def by_name(source: Table, template: Table) -> dict[Item, list[Item]]:
    def name_of(item: Item) -> str:
        if item.node is None:
            return item.key
        # Every unnamed variable is called Variable.
        return (
            "" if re.fullmatch(r"(.*/)?Variable(_\d+)?", item.name) and both_graphs else item.name
        )

    both_graphs = source.root is not None and template.root is not None
    holders = defaultdict(list)
    for item in source.items:
        holders[name_of(item)].append(item)
    counts = Counter(map(name_of, template.items))
    return {
        item: holders[name]
        for item in template.items
        if (name := name_of(item)) and not (both_graphs and counts[name] > 1)
    }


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
