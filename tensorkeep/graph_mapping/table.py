"""The editable list of a checkpoint's tensors, which rules change. No values are read.

Where there is an object graph, the graph is what changes, and the keys follow from it, so the two
cannot disagree. A change that cannot be made raises ValueError.
"""

from __future__ import annotations

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from tensorkeep.graph_mapping import builder, optimizers
from tensorkeep.graph_mapping.builder import VARIABLE, DraftNode
from tensorkeep.graph_mapping.graph import ObjectGraph
from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.graph_mapping.names import object_path
from tensorkeep.graph_mapping.patterns import Pattern
from tensorkeep.graph_mapping.values import Stored, Value
from tensorkeep.origin import Origin
from tensorkeep.tensors import GRAPH_KEY, TensorInfo
from tensorkeep.text import natural_order, nearest_hint, quoted
from tensorkeep.tree import Skeleton

#: Stands for an optimizer's slots, as if they hung from one more edge.
_SLOTS = "\0slots"
#: Joins the texts that a tensor has in different files, in a `fill` rule.
EITHER = " or "
_NO_ORIGIN = Origin()


@dataclass(eq=False, slots=True)
class Item:
    """One entry of a table: a tensor or, if `value` is None, a tree's `leaf` that is no tensor."""

    key: str
    value: Value | None
    leaf: Skeleton = None
    node: DraftNode | None = None
    attribute: str = VARIABLE
    #: What the key has after its attribute's key, such as the "-keys" of a lookup table.
    suffix: str = ""
    #: For a slot: its variable, and which state it is. These outlast any renaming of either.
    owner: Item | None = None
    slot: str = ""
    #: What the tensor was when its side was described, before any rule.
    stored: TensorInfo | None = None
    #: Whether it is a tensor of a pickled module that the module's state_dict would leave out.
    is_transient: bool = False

    @property
    def name(self) -> str:
        """The variable's name in the graph, which may be empty."""
        return self.node.attributes[self.attribute] if self.node and not self.suffix else ""

    @property
    def called(self) -> str:
        """The variable's name if it is in an object graph, and otherwise its key."""
        return self.name if self.node else self.key

    def has_shape_of(self, other: Item | None) -> bool:
        """Tell whether both are tensors, and have one shape."""
        theirs = other and other.value
        return bool(self.value and theirs and self.value.info.shape == theirs.info.shape)


@dataclass(frozen=True, slots=True)
class Getter:
    """Supplies the input values of a `Recipe`. Call it with one of the source's items."""

    source: Callable[[Item], Value]
    #: Gives the template's own value for a key.
    template: Callable[[str], Value]
    #: Whether it gives each tensor's optimizer slot in place of the tensor.
    of_slots: bool = False

    def __call__(self, item: Item) -> Value:
        return self.source(item)

    def with_source(self, source: Callable[[Item], Value]) -> Getter:
        return Getter(source, self.template, self.of_slots)


class Values(Getter):
    """Gives the source's values as they are, and the template's as they were when it was made."""

    def __init__(self, template: Table | None = None) -> None:
        names = template.names if template else Names({}, {})
        own = {item: item.value for item in names.by_key.values()}

        def from_source(item: Item) -> Value:
            if item.value is None:
                raise ValueError(f"{item.key!r} is not a tensor")
            return item.value

        def from_template(key: str) -> Value:
            value = own[names.named(key)]
            if not isinstance(value, Stored):
                raise ValueError(f"{key!r} is not a tensor")
            return replace(value, side="template")

        super().__init__(from_source, from_template)


@dataclass(slots=True, unsafe_hash=True)  # Not frozen, which would treble the cost of making one.
class Recipe:
    """How a template's tensor is made from `items`, so that its slots can be made in the same way.

    With no `build` it is a copy of the one item or, if there is none, keeps the template's value.
    """

    items: tuple[Item, ...]
    reason: str
    build: Callable[[Getter], Value] | None = None

    @property
    def keeps(self) -> bool:
        return not self.items and self.build is None

    def value(self, get: Getter) -> Value:
        return get(self.items[0]) if self.build is None else self.build(get)


@dataclass(frozen=True)
class Names:
    """An index of a table's items by their keys, object paths and names."""

    spellings: Mapping[str, list[Item]]
    by_key: Mapping[str, Item]
    _matches: dict[str, dict[Item, str]] = field(default_factory=dict)

    def matching(self, pattern: Pattern) -> Mapping[Item, str]:
        """Return the items that match, each with the text that does, in natural order."""
        if pattern.text not in self._matches:
            found = self._matches[pattern.text] = {}
            for text in sorted(filter(pattern.matches, self.spellings), key=natural_order):
                for item in self.spellings[text]:
                    found.setdefault(item, text)
        return self._matches[pattern.text]

    @cached_property
    def _by_weight_name(self) -> Mapping[str, list[Item]]:
        """The items of a Keras 2 HDF5 file, whose keys are a layer's group and a weight's name."""
        keys = (
            (re.fullmatch("(?:model_weights/)?[^/]*/(.*):0", k), x) for k, x in self.by_key.items()
        )
        return grouped((match[1], item) for match, item in keys if match)

    def named(self, text: str) -> Item:
        """Return the one item that has this key, object path or name.

        Of "a or b" the first that there is counts, and Keras 2's name for a weight is one too.
        """
        found = [self.by_key[text]] if text in self.by_key else self.spellings.get(text, [])
        for each in text.split(EITHER) if EITHER in text else ():
            found = found or self.spellings.get(each) or self._by_weight_name[each]
        if len(found) > 1:
            raise ValueError(f"{text!r} could be any of {quoted(item.key for item in found)}")
        if not found:
            raise ValueError(f"there is no {text!r}{nearest_hint(text, self.spellings)}")
        return found[0]


@dataclass(frozen=True, slots=True)
class Filling:
    """A `fill` rule, with the source's names as they were when the rule was applied."""

    target: str
    value: str
    place: str
    source: Names


def name_collision(name: str, items: Iterable[Item]) -> ValueError:
    return ValueError(f"{quoted(sorted(i.key for i in items))} collide at the name {name!r}")


@dataclass(eq=False)
class Table:
    """A checkpoint's items and, if it has an object graph, the `root` of a draft of that."""

    items: list[Item]
    root: DraftNode | None = None
    #: Whether the graph is no longer the stored one.
    rewired: bool = False
    #: What `fill` rules have said of a template's keys.
    fills: list[Filling] = field(default_factory=list)
    #: The counters and settings found so far, remembered because a rule may rename them.
    exact: set[Item] = field(default_factory=set)
    #: For those of them that a cast of every float has skipped, the dtype of that cast.
    uncast: dict[Item, str] = field(default_factory=dict)
    #: The groups of stored keys that are one variable.
    ties: Sequence[Sequence[str]] = ()
    #: If it has only some of a table's items and none of its graph, their object paths.
    known_labels: Mapping[Item, str] | None = None
    _names: Names | None = None

    @staticmethod
    def of(
        tensors: Mapping[str, TensorInfo],
        graph: ObjectGraph | None,
        others: Mapping[str, Skeleton],
        origin: Origin = _NO_ORIGIN,
    ) -> Table:
        """List a checkpoint's tensors, each with its node, and then its `others` leaves."""
        keys = [key for key in tensors if graph is None or key != GRAPH_KEY]
        unsaved = set(origin.transient)
        items = [Item(k, Stored(tensors[k], k), is_transient=k in unsaved) for k in keys]
        for item in (i for i in items if i.key in origin.quantized) if origin.quantized else ():
            how = origin.quantized[item.key]
            scales = {key: tensors[key] for key in how.keys if key in tensors}
            item.value = Stored(tensors[item.key], item.key, quantized=(how, scales))
        root = None if graph is None else Table._attach_graph(items, graph)
        leaves = (Item(key, None, leaf) for key, leaf in others.items())
        return Table([*items, *leaves], root, ties=origin.ties)

    @staticmethod
    def _attach_graph(items: list[Item], graph: ObjectGraph) -> DraftNode:
        """Give each tensor its node. Some attributes are stored under extensions of their key."""
        by_key, nodes = {item.key: item for item in items}, builder.draft_of(graph)
        ordered, exact = sorted(by_key), {attribute.key for attribute in graph.attributes()}
        for node, draft in zip(graph.nodes, nodes, strict=False):
            for each in node.attributes:
                found = [each.key] if each.key in by_key else []
                if not found and each.name != VARIABLE:
                    later = ordered[bisect.bisect(ordered, each.key) :]
                    extending = itertools.takewhile(lambda key: key.startswith(each.key), later)  # noqa: B023
                    found = [key for key in extending if key not in exact]
                for item in (by_key[key] for key in found if by_key[key].node is None):
                    item.node, item.attribute = draft, each.name
                    item.suffix = item.key.removeprefix(each.key)
        return nodes[0]

    def paths(self) -> dict[DraftNode, str]:
        """Return each node's path, which for a model's weights never leads through an optimizer.

        Keras 3 stores them at `optimizer/_trainable_variables/N`, where a rule about the optimizer
        would hit them and a rule about the model would not.
        """
        if self.root is None:
            return {}
        paths = builder.paths_from(self.root)
        return paths | builder.edge_paths(self.root, optimizers.optimizer_nodes(self.root))

    def labels(self) -> dict[Item, str]:
        """Return each item's object path or, if it is outside the graph, its key."""
        if self.known_labels is not None:
            return {item: self.known_labels.get(item, item.key) for item in self.items}
        paths = self.paths()
        return {
            item: item.key
            if item.node not in paths
            else object_path(builder.attribute_key(paths[item.node], item.attribute) + item.suffix)
            for item in self.items
        }

    @property
    def names(self) -> Names:
        """The items by every text that a rule may know them by, as they are now."""
        if self._names is None:
            spellings = defaultdict(list)
            for item, label in self.labels().items():
                for spelling in dict.fromkeys((item.key, label, item.name or item.key)):
                    spellings[spelling].append(item)
            self._names = Names(dict(spellings), {item.key: item for item in self.items})
        return self._names

    def matching(self, pattern: Pattern) -> list[Item]:
        """Return the items that `pattern` selects or, if none, those whose keys it matches."""
        labels = self.labels()
        found = [item for item in self.items if pattern.selects(item.key, labels[item], item.name)]
        return found or [item for item in self.items if pattern.matches(item.key)]

    def remove(self, items: Iterable[Item]) -> None:
        """Drop `items`. Slots in the graph cannot outlive their variables, and go too."""
        gone = set(items)
        self.items = [item for item in self.items if item not in gone]
        if any(item.node for item in gone):
            self.rewire()

    def rewire(self) -> ObjectGraph:
        """Derive the keys from the graph again, and drop the items that it no longer reaches."""
        assert self.root is not None
        self.rewired = True
        held = {(item.node, item.attribute) for item in self.items}
        for node in builder.paths_from(self.root):
            node.attributes = {a: name for a, name in node.attributes.items() if (node, a) in held}
        graph, keys = builder.finish(self.root)
        self.items = [i for i in self.items if i.node is None or (i.node, i.attribute) in keys]
        for item in self.items:
            if item.node is not None:
                item.key = keys[item.node, item.attribute] + item.suffix
        return graph

    def check_keys(self) -> None:
        """Raise ValueError if two items have one key, and reset `names`. Call it after a change."""
        self._names = None
        for key, items in grouped((item.key, item) for item in self.items).items():
            if len(items) > 1 or (key == GRAPH_KEY and self.root is not None):
                sources = " and ".join(str(item.value or "a leaf") for item in items)
                raise ValueError(f"{sources} collide at the key {key!r}")

    def rename(self, pattern: Pattern, to: str) -> bool:
        """Rename keys, paths and names, all at once. Return whether anything matched."""
        matched = False
        names_before = self._shared_names()
        before = {item: item.called for item in self.items}
        for item in self.items:
            if item.node is None and pattern.matches(item.key):
                item.key, matched = pattern.replace(item.key, to), True
            elif item.node is not None and item.name and pattern.matches(item.name):
                item.node.attributes[item.attribute] = pattern.replace(item.name, to)
                matched = self.rewired = True
        self._rename_slots(before)
        for name, items in self._shared_names().items():
            if not any(items <= group for group in names_before.values()):
                raise name_collision(name, items)
        if self.root is not None and self._move_edges(self.root, pattern, to):
            self.rewire()
            return True
        return matched

    def _rename_slots(self, before: Mapping[Item, str]) -> None:
        """Rename the slots of renamed variables, since a name such as Adam/V/m contains V's."""
        after = {item: item.called for item in self.items}
        for item in self.items:
            if item.owner not in before or after[item] != before[item] or item.owner is None:
                continue
            old, new = before[item.owner], after[item.owner]
            if old not in after[item]:  # Keras 3 writes it with underscores.
                old, new = old.replace("/", "_"), new.replace("/", "_")
            found = list(re.finditer(rf"(?<![^/]){re.escape(old)}(?![^/_])", after[item]))
            if old and old != new and found:
                text = after[item][: found[-1].start()] + new + after[item][found[-1].end() :]
                if item.node is None:
                    item.key = text
                else:
                    item.node.attributes[item.attribute] = text

    def _shared_names(self) -> dict[str, set[Item]]:
        holders = defaultdict(set)
        for item in self.items:
            holders[item.name].add(item)
        return {name: items for name, items in holders.items() if name and len(items) > 1}

    def _move_edges(self, root: DraftNode, pattern: Pattern, to: str) -> bool:
        """Move each edge whose new path does not already follow from its parent's."""
        paths, linked = self.paths(), builder.edge_paths(root)
        new_paths: dict[DraftNode, str | None] = {root: None}
        moves: list[tuple[list[str], DraftNode]] = []
        matched = False
        for node in sorted(linked, key=lambda each: (each is not root, paths[each].count("/"))):
            old_parent = None if node is root else paths[node]
            new_parent = new_paths.get(node, old_parent)
            edges = {
                **node.children,
                **({_SLOTS: DraftNode(slots=node.slots)} if node.slots else {}),
            }
            for edge, child in edges.items():
                old, new = builder.join_path(old_parent, edge), builder.join_path(new_parent, edge)
                if pattern.matches(old):
                    matched |= edge != _SLOTS
                    wanted = pattern.replace(old, to)
                    if wanted != new and (edge != _SLOTS or wanted.endswith(_SLOTS)):
                        new = wanted
                        target = builder.split_path(wanted) if wanted else []
                        if edge == _SLOTS:
                            node.slots, target = {}, target[:-1]
                        else:
                            del node.children[edge]
                        moves.append((target, child))
                if paths.get(child) == old:
                    new_paths[child] = new or None
        for target, child in sorted(moves, key=lambda move: len(move[0])):
            self.attach(target, child)
        return matched

    def attach(self, edges: list[str], node: DraftNode) -> None:
        """Put `node` at a path. If an object is already there, merge `node`'s contents into it."""
        assert self.root is not None
        there = self.root
        if edges:
            there = self.root.descend(edges[:-1]).children.setdefault(edges[-1], node)
        if there is node:
            return
        if edges and not there.attributes and not there.slots and not there.children:
            self.root.descend(edges[:-1]).children[edges[-1]] = node
            return
        if node.attributes or there.slots.keys() & node.slots.keys() or len(edges) > 200:
            keys = [item.key for item in self.items if item.node in (node, there)]
            raise ValueError(f"{quoted(keys)} and what is at {'/'.join(edges)!r} collide")
        there.slots.update(node.slots)
        for edge, child in node.children.items():
            self.attach([*edges, edge], there if child is node else child)
