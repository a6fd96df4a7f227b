"""Apply a rule to the few items that it can concern, so that one rule for each key is linear.

A rule is not changed for this. It gets a table of the items whose keys, paths or names begin as its
patterns do, with their slots, and what it makes of those is merged back.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator, Sequence
from itertools import count

from tensorkeep.graph_mapping import builder, slot_links
from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.graph_mapping.table import Item, Table, name_collision
from tensorkeep.tensors import GRAPH_KEY


class Narrowing:
    """An index of a table whose slots are linked. The table's items lag behind it until `flush`."""

    def __init__(self, table: Table) -> None:
        self._table, self._numbers = table, count()
        self._labels = {item: text for item, text in table.labels().items() if item.node}
        self._places = dict(zip(table.items, self._numbers, strict=False))
        self._items = grouped((text, item) for item in table.items for text in self._texts(item))
        self._sorted = sorted(self._items)
        self._slots = grouped((item.owner, item) for item in table.items if item.owner)
        paths, root = table.paths(), table.root
        self._edges = sorted(
            builder.join_path(None if node is root else path, edge)
            for node, path in paths.items()
            for edge in node.children
        )
        #: Whether a change may give some slot its variable, which only the whole table shows.
        self.has_orphans = slot_links.has_orphans(table)

    def _texts(self, item: Item) -> set[str]:
        return {item.key, self._labels.get(item, item.key), item.name or item.key}

    def meets_edges(self, prefixes: Sequence[str]) -> bool:
        """Tell whether any path in the object graph begins with one of `prefixes`."""
        return any(text is not None for p in prefixes for text in _beginning(self._edges, p))

    def apply(self, change: Callable[[Table], None], prefixes: Sequence[str]) -> None:
        """Let `change` edit the items that have a text which begins with one of `prefixes`."""
        found = {i for p in prefixes for t in _beginning(self._sorted, p) for i in self._items[t]}
        found.update([slot for i in found for slot in self._slots[i] if slot in self._places])
        before = {item: (self._texts(item), item.name) for item in found}
        part = Table(sorted(found, key=self._places.__getitem__), known_labels=self._labels)
        change(part)
        self._table.rewired |= part.rewired
        for item, (texts, _) in before.items():
            for text in texts:
                self._items[text].remove(item)
        for item in found - set(part.items):
            del self._places[item]
        for item in part.items:
            self._places.setdefault(item, next(self._numbers))
            for text in self._texts(item):
                if text not in self._items:
                    insort(self._sorted, text)
                self._items[text].append(item)
        for item in part.items:
            if item.key == GRAPH_KEY or sum(i.key == item.key for i in self._items[item.key]) > 1:
                self.flush()  # This raises for the collision.
            if item.name and item.name != before[item][1]:
                holders = [each for each in self._items[item.name] if each.name == item.name]
                if not found.issuperset(holders):
                    raise name_collision(item.name, holders)
        self.has_orphans |= slot_links.has_orphans(part)

    def is_empty(self) -> bool:
        return not self._places

    def flush(self) -> None:
        self._table.items = list(self._places)
        self._table.check_keys()


def _beginning(texts: Sequence[str], prefix: str) -> Iterator[str]:
    """Give those of the sorted `texts` that begin with `prefix`."""
    for at in range(bisect_left(texts, prefix), len(texts)):
        if not texts[at].startswith(prefix):
            return
        yield texts[at]
