"""Sort one checkpoint's items into layers of weights, optimizer state, and the rest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tensorkeep import dtypes
from tensorkeep.graph_mapping import slot_links
from tensorkeep.graph_mapping.graph import VARIABLE_SUFFIX
from tensorkeep.graph_mapping.inference import layers, training_state
from tensorkeep.graph_mapping.inference.evidence import Evidence
from tensorkeep.graph_mapping.roles import is_optional
from tensorkeep.graph_mapping.table import Item, Recipe, Table
from tensorkeep.graph_mapping.values import weights_info

#: How the keys of a norm's mean and of its count end, and what is counted.
_COUNTS = (
    ("running_mean", "num_batches_tracked", "batches"),
    ("/mean:0", "/count:0", "samples"),
    (f"/mean{VARIABLE_SUFFIX}", f"/count{VARIABLE_SUFFIX}", "samples"),
    ("vars/0", "vars/2", "samples"),
)


def counters(
    source: Side, template: Side, recipes: Mapping[Item, Recipe]
) -> Iterator[tuple[Item, Item]]:
    """Pair each norm's count of batches or samples with that of the norm that gives its mean."""
    theirs = source.counts_by_mean()
    for mean, (unit, count) in template.counts_by_mean().items():
        for each in recipes[mean].items[:1] if mean in recipes else ():
            if each in theirs and theirs[each][0] == unit:
                yield count, theirs[each][1]


@dataclass(frozen=True, slots=True)
class Description:
    """All that the inference of weights knows of one checkpoint."""

    layers: Sequence[layers.Layer]
    evidence: Evidence
    ties: Sequence[Sequence[Item]]
    #: The key or object path of each tensor that may be part of a layer.
    labels: Mapping[Item, str]


@dataclass(eq=False)
class Side:
    """One checkpoint of a mapping: the source or the template."""

    table: Table
    evidence: Evidence
    optimizers: list[training_state.Optimizer]
    #: All the items of the optimizers.
    state: set[Item]
    ties: list[list[Item]]
    present: set[Item] = field(default_factory=set)
    renamed: set[Item] = field(default_factory=set)
    #: Whether rules have renamed or dropped any weight.
    is_edited: bool = False
    _optional: set[Item] = field(default_factory=set)
    _weights: set[Item] = field(default_factory=set)
    _stored: list[layers.Layer] = field(default_factory=list)
    _now: list[layers.Layer] = field(default_factory=list)
    _before: dict[Item, dict[str, str]] = field(default_factory=dict)

    @classmethod
    def of(cls, table: Table, evidence: Evidence) -> Side:
        """Sort a table before any rule applies. A rule changes names, but not what a layer is."""
        slot_links.link_slots(table)
        optimizers = training_state.optimizers_of(table, evidence)
        state = {item for optimizer in optimizers for item in optimizer.items}
        by_key = {item.key: item for item in table.items}
        ties = [[by_key[key] for key in tie if key in by_key] for tie in evidence.ties]
        self = cls(table, evidence, optimizers, state, ties, set(table.items))
        self._stored = self._now = self._added(self.table.items)
        self._before = self._spellings()
        return self

    def _added(self, items: Sequence[Item]) -> list[layers.Layer]:
        """Sort items that are new to this side, and return the layers that they make."""
        self._optional.update(filter(is_optional, items))
        self._optional.update(i for i in items if i.is_transient and self.evidence.uses)
        self._weights.update(filter(self._is_weight, items))
        return self._described(items)

    def _spellings(self) -> dict[Item, dict[str, str]]:
        return {i: {"path": label, "name": i.name} for i, label in self.table.labels().items()}

    def _described(self, items: Sequence[Item]) -> list[layers.Layer]:
        weights = list(filter(self._weights.__contains__, items))
        for item in weights:
            item.stored = weights_info(item.value) if item.value else None
        return layers.layers_of(weights, self.table, self.evidence)

    def is_weight(self, item: Item) -> bool:
        return item in self._weights

    def _is_weight(self, item: Item) -> bool:
        if item.value is None or item.owner or item in self.state or item in self._optional:
            return False
        info = weights_info(item.value)
        return dtypes.is_floating(info.dtype) and bool(info.shape)

    def refresh(self) -> None:
        """Update the layers after rules have renamed, dropped or added items."""
        now = self._spellings()
        self.present = set(now)
        self.renamed = {item for item in now if now[item] != self._before.get(item)}
        fresh, kept = [item for item in now if item not in self._before], []
        made = self._added(fresh) if fresh else []
        bare = []
        for layer in self._stored:
            tensors = {role: item for role, item in layer.tensors.items() if item in now}
            if tensors.get("") in self.renamed:
                bare.append(tensors[""])
                continue
            for item in [i for i in tensors.values() if i in self.renamed][:1]:
                for ordering, text in now[item].items():
                    if text != self._before[item][ordering]:
                        layer = layers.renamed(layer, ordering, text)
            if tensors:
                kept.append(layer if tensors == layer.tensors else replace(layer, tensors=tensors))
        kept += self._described(bare) if bare else []
        self.is_edited = kept != self._stored
        self._stored, self._now = self._stored + made, kept + made

    def description(self, *, as_stored: bool = False) -> Description:
        """Describe the weights as the rules left them, or with their stored names and places."""
        labels = {
            item: label
            for item, label in self.table.labels().items()
            if self.could_be_in_a_layer(item)
        }
        return Description(
            self._stored if as_stored else self._now, self.evidence, self.ties, labels
        )

    def could_be_in_a_layer(self, item: Item) -> bool:
        """Tell whether an item is a weight, or a single float or integer table such as a scale."""
        info = item.value and item.value.info
        is_number = info and info.itemsize and (info.shape or dtypes.is_floating(info.dtype))
        return bool(is_number) and not (item.owner or item in self.state or item in self._optional)

    def counts_by_mean(self) -> dict[Item, tuple[str, Item]]:
        """Return, for each norm's mean, what the norm counts and its counter."""
        by_key = {item.key: item for item in self.table.items}
        found = {}
        for key, item in by_key.items():
            info = item.value and item.value.info
            for mean, count, unit in _COUNTS if info and not info.shape else ():
                sibling = key.endswith(count) and by_key.get(key.removesuffix(count) + mean)
                if sibling and item not in self.state:
                    found[sibling] = unit, item
        return found
