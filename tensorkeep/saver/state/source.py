"""An open checkpoint after its rules, as a restore of live objects sees it."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tensorkeep import tree
from tensorkeep.formats import Reader
from tensorkeep.formats.limits import MAX_HEADER_BYTES
from tensorkeep.formats.reader import stored_tree
from tensorkeep.graph_mapping import roles
from tensorkeep.graph_mapping.graph import VARIABLE_SUFFIX
from tensorkeep.graph_mapping.rules.apply import apply_rules
from tensorkeep.graph_mapping.rules.operations import Rule
from tensorkeep.graph_mapping.table import Item, Table
from tensorkeep.graph_mapping.values import Value, stored_in
from tensorkeep.runtime.frameworks.stored import ABSENT, StoredTree, has_only_values
from tensorkeep.saver.distributed.stages import without_parameters
from tensorkeep.saver.engine.computed import table_of
from tensorkeep.skeletons import edited, other_leaves, tensor_keys, without
from tensorkeep.tensors import TensorInfo
from tensorkeep.tree import Ref


@dataclass(kw_only=True)
class Source(StoredTree):
    """A stored tree, with its reader and the table that the rules have edited."""

    reader: Reader
    rules: Sequence[Rule]
    table: Table
    #: How each tensor is made from the stored ones.
    made: Mapping[str, Value]
    #: The tensors that are left out of the fields above, since they are other ranks' to restore.
    elsewhere: Set[str] = frozenset()

    @staticmethod
    def of(reader: Reader, rules: Sequence[Rule]) -> Source:
        table = table_of(reader)
        before = {item: item.key for item in table.items}
        apply_rules(table, rules, reader.path)
        made = {item.key: item.value for item in table.items if item.value}
        skeletons = reader.index.tree if all(before.get(i) == i.key for i in table.items) else ()
        if skeletons and len(before) > len(table.items):
            leaves = {item.key: item.leaf for item in table.items if item.value is None}
            skeletons = edited(skeletons[0], made, leaves)
        return Source(
            path=reader.path,
            origin=reader.index.origin,
            tensors={key: value.info for key, value in made.items()},
            values={i.key: tree.unflatten(i.leaf, {}) for i in table.items if i.value is None},
            stored_keys={item.key: before[item] for item in table.items if item in before},
            skeletons=skeletons,
            reader=reader,
            rules=rules,
            table=table,
            made=made,
        )

    def without(self, elsewhere: Set[str]) -> Source:
        """Return the part for one stage of a pipeline: no other's weights, nor their slots."""
        skeletons, values, trained = self.skeletons, self.values, dict(self.origin.trained)
        for skeleton in skeletons:
            for prefix, keys in self.origin.trained.items():
                if not elsewhere.isdisjoint(keys):
                    skeleton, trained[prefix] = without_parameters(
                        skeleton, prefix, keys, elsewhere
                    )
            slots = set(tensor_keys(skeletons[0])) - set(tensor_keys(skeleton))
            skeletons, elsewhere = (without(skeleton, elsewhere),), elsewhere | slots
            values = {key: tree.unflatten(x, {}) for key, x in other_leaves(skeleton).items()}
        return replace(
            self,
            origin=replace(self.origin, trained=trained),
            tensors={key: info for key, info in self.tensors.items() if key not in elsewhere},
            made={key: value for key, value in self.made.items() if key not in elsewhere},
            table=replace(
                self.table, items=[i for i in self.table.items if i.key not in elsewhere]
            ),
            values=values,
            skeletons=skeletons,
            elsewhere=elsewhere,
        )

    def file_beside(self, name: str) -> bytes | None:
        if (at := self.reader.location) is None:
            return None
        file = at.storage.join(os.path.dirname(at.path), name)
        return at.storage.read(file, MAX_HEADER_BYTES) if at.storage.kind(file) == "file" else None

    @cached_property
    def outline(self) -> Any:
        return stored_tree(self.path, self.skeletons[0], None) if self.skeletons else ABSENT

    @cached_property
    def _purposes(self) -> dict[Item, roles.Purpose]:
        return roles.classify(self.table)

    @cached_property
    def optimizer_keys(self) -> frozenset[str]:
        return frozenset(i.key for i, of in self._purposes.items() if of.of_optimizer or i.owner)

    @cached_property
    def dispensable(self) -> frozenset[str]:
        return frozenset(i.key for i, purpose in self._purposes.items() if purpose.role == "buffer")

    @cached_property
    def by_top_name(self) -> dict[str, set[str]]:
        """The stored keys under each first step of a path."""
        found: dict[str, set[str]] = defaultdict(set)
        for item, label in self.table.labels().items():
            if item.value and "/" in label:
                found[label.partition("/")[0]].update(s.key for s in stored_in(item.value))
        return found

    def made_only_of(self, stored: Set[str]) -> list[str]:
        """Return the tensors that the rules made from none but these stored keys."""
        return [k for k, value in self.made.items() if {s.key for s in stored_in(value)} <= stored]

    def scalar(self, key: str) -> TensorInfo | None:
        """Describe the tensor of one number that is at `key`, if there is one."""
        info = self.tensors.get(key) or self.tensors.get(key + VARIABLE_SUFFIX)
        return info if info and info.itemsize and not info.shape else None

    def is_record(self, node: Any, depth: int = 0) -> bool:
        """Tell whether a stored tree holds only values, scalars, and lists of anything."""
        if isinstance(node, Ref):
            return self.scalar(node.key) is not None
        if not isinstance(node, dict):
            return isinstance(node, list) or has_only_values(node)
        return depth < tree.MAX_DEPTH and all(self.is_record(x, depth + 1) for x in node.values())
