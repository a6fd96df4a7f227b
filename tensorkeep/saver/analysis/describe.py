"""Describe each tensor of a checkpoint for `inspect` and `diff`: its role, its path and its ties.

Only the index and the object graph are used.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

from tensorkeep.formats import Index
from tensorkeep.graph_mapping import ObjectGraph, builder, optimizers, roles
from tensorkeep.graph_mapping.table import Item, Table
from tensorkeep.tensors import TensorInfo

if TYPE_CHECKING:
    from tensorkeep.saver.analysis.statistics import Statistics

Role = Literal["weights", "optimizer", "averages", "tied", "other"]
ROLES: tuple[Role, ...] = get_args(Role)
#: Listing a whole group for each of its members would be quadratic.
_MOST_TIES = 64

#: Keras lists every layer and variable again under edges like these, which tie nothing.
_LISTING = re.compile(r"(\A|/)(_[^/]*|[^/]*(variables|weights|losses)|layers|metrics)(/\d+)*\Z")


@dataclass(frozen=True, slots=True, kw_only=True)
class TensorEntry:
    """A tensor and its place in the model."""

    key: str
    info: TensorInfo
    #: Its object path, which for a weight never leads through an optimizer, or else its key.
    path: str
    #: Its variable's name in the object graph.
    name: str | None = None
    role: Role = "other"
    #: For a slot or an average, the key of its variable, where that is known.
    slot_of: str | None = None
    #: The other keys or object paths that are the same variable.
    tied_to: tuple[str, ...] = ()
    #: Whether it is a counter or the like, which some frameworks store and others do not.
    is_bookkeeping: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class TensorReport(TensorEntry):
    """A tensor as `inspect` reports it, with its size and any statistics."""

    nbytes: int
    #: None unless they were asked for, and for strings, variants and damaged tensors.
    stats: Statistics | None = None

    def to_json(self) -> dict[str, Any]:
        optional = {
            "tf_dtype": self.info.tf_dtype,
            "object_path": self.path if self.path != self.key else None,
            "slot_of": self.slot_of,
            "tied_to": list(self.tied_to),
            "stats": self.stats and self.stats.to_json(),
        }
        return {
            "name": self.name,
            "dtype": self.info.dtype,
            "shape": list(self.info.shape),
            "bytes": self.nbytes,
            "role": self.role,
            **{name: value for name, value in optional.items() if value},
        }


def describe(index: Index, graph: ObjectGraph | None) -> dict[str, TensorEntry]:
    """Return every tensor's entry, in stored order."""
    table = Table.of(index.tensors, graph, index.other_leaves(), index.origin)
    purposes, labels = roles.classify(table), table.labels()
    ties = _graph_ties(table, labels)
    repeats = set[str]()
    for group in index.origin.ties:
        ties |= {key: tuple(other for other in group[:_MOST_TIES] if other != key) for key in group}
        repeats.update([key for key in group if key in index.tensors][1:])
    entries = {
        key: TensorEntry(key=key, info=info, path=key) for key, info in index.tensors.items()
    }
    for item in (item for item in table.items if item.value):
        purpose = purposes[item]
        entries[item.key] = TensorEntry(
            key=item.key,
            info=index.tensors[item.key],
            path=labels[item],
            name=item.name or None,
            role="tied" if item.key in repeats else _shown_role(purpose),
            slot_of=item.owner.key if item.owner else None,
            tied_to=ties.get(item.key, ()),
            is_bookkeeping=roles.is_optional(item) or (purpose.of_optimizer and purpose.is_exact),
        )
    return entries


def _shown_role(purpose: roles.Purpose) -> Role:
    if purpose.role == "average":
        return "averages"
    if purpose.of_optimizer:
        return "optimizer"
    return "weights" if purpose.role == "weight" else "other"


def _graph_ties(table: Table, labels: Mapping[Item, str]) -> dict[str, tuple[str, ...]]:
    """Map each variable's key to its other paths, where it or its layer has several parents."""
    if table.root is None:
        return {}
    paths = builder.edge_paths(table.root, optimizers.optimizer_nodes(table.root))
    parents: dict[str, dict[str, str]] = defaultdict(dict)
    for parent, at in paths.items():
        is_list = all(map(str.isdigit, parent.children))
        if at.endswith("keras_api") or (is_list and _LISTING.search(at)):
            continue
        for edge, child in parent.children.items():
            leads_back = child is table.root or f"{at}/".startswith(f"{paths.get(child)}/")
            if child in paths and not leads_back and not edge.startswith("capture_"):
                alias = builder.join_path(None if parent is table.root else at, edge)
                parents[paths[child]].setdefault(at, alias)
    shared = {path: list(found.values()) for path, found in parents.items() if len(found) > 1}

    def aliases(label: str) -> Iterator[str]:
        for scope in itertools.accumulate(label.split("/"), "{}/{}".format):
            yield from (o + label[len(scope) :] for o in shared.get(scope, ()) if o != scope)

    variables = (item for item in table.items if shared and item.node in paths)
    return {item.key: tuple(aliases(labels[item])) for item in variables}
