"""Describe each tensor of a checkpoint for `inspect` and `diff`: its role, its path and its ties.

Only the index and the object graph are used.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

from tensorkeep.formats import Index
from tensorkeep.graph_mapping import ObjectGraph, builder, optimizers, roles
from tensorkeep.graph_mapping.names import object_path
from tensorkeep.graph_mapping.table import Item, Table
from tensorkeep.saver.analysis.graph_paths import MAX_PATHS, edges_towards, every_path, object_tree
from tensorkeep.tensors import TensorInfo

if TYPE_CHECKING:
    from tensorkeep.saver.analysis.statistics import Statistics

Role = Literal["weights", "optimizer", "averages", "tied", "other"]
ROLES: tuple[Role, ...] = get_args(Role)
#: Listing a whole group for each of its members would be quadratic.
_MOST_TIES = 64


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
    #: For those too, which state it is, such as "momentum", and its optimizer's object path.
    slot: str | None = None
    optimizer: str | None = None
    #: The other keys or object paths under which the model shares this variable.
    tied_to: tuple[str, ...] = ()
    #: Every other object path to it, which includes a framework's own lists of variables.
    other_paths: tuple[str, ...] = ()
    #: Whether it may have too many paths to list.
    has_more_paths: bool = False
    #: Whether it is a counter or the like, which some frameworks store and others do not.
    is_bookkeeping: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class TensorReport(TensorEntry):
    """A tensor as `inspect` reports it, with its size and any statistics."""

    nbytes: int
    #: How many of those are stored only once, and are counted under another tensor.
    shared_bytes: int = 0
    #: None unless they were asked for, and for strings, variants and damaged tensors.
    stats: Statistics | None = None

    @property
    def own_bytes(self) -> int:
        """The bytes that it adds to a total."""
        return self.nbytes - self.shared_bytes

    def to_json(self) -> dict[str, Any]:
        optional = {
            "tf_dtype": self.info.tf_dtype,
            "object_path": self.path if self.path != self.key else None,
            "slot_of": self.slot_of,
            "slot": self.slot,
            "optimizer": self.optimizer,
            "tied_to": list(self.tied_to),
            "other_paths": list(self.other_paths),
            "has_more_paths": self.has_more_paths,
            "shared_bytes": self.shared_bytes,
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
    paths, ties, repeats = _paths(table, labels), dict[str, tuple[str, ...]](), set[str]()
    for group in index.origin.ties:
        ties |= {key: tuple(other for other in group[:_MOST_TIES] if other != key) for key in group}
        repeats.update([key for key in group if key in index.tensors][1:])
    entries = {
        key: TensorEntry(key=key, info=info, path=key) for key, info in index.tensors.items()
    }
    for item in (item for item in table.items if item.value):
        purpose, found = purposes[item], paths.get(item, {})
        if item.key in ties:
            found["tied_to"] = ties[item.key]
        entries[item.key] = TensorEntry(
            key=item.key,
            info=index.tensors[item.key],
            path=labels[item],
            name=item.name or None,
            role="tied" if item.key in repeats else _shown_role(purpose),
            slot_of=item.owner.key if item.owner else None,
            slot=item.slot or None,
            is_bookkeeping=roles.is_optional(item) or (purpose.of_optimizer and purpose.is_exact),
            **found,
        )
    return entries


def _shown_role(purpose: roles.Purpose) -> Role:
    if purpose.role == "average":
        return "averages"
    if purpose.of_optimizer:
        return "optimizer"
    return "weights" if purpose.role == "weight" else "other"


def _paths(table: Table, labels: Mapping[Item, str]) -> dict[Item, dict[str, Any]]:
    """Return the fields that the object graph gives each tensor's entry."""
    if table.root is None:
        return {}
    items = [item for item in table.items if item.node]
    edges = edges_towards(table.root, (item.node for item in items if item.node))
    every, is_all = every_path(table.root, edges)
    shared = every_path(table.root, object_tree(table.root, edges).edges)[0]
    holders = [path for node in optimizers.optimizer_nodes(table.root) for path in every[node]]

    def others(item: Item, paths: list[str]) -> tuple[str, ...]:
        keys = (builder.attribute_key(path, item.attribute) + item.suffix for path in paths)
        return tuple(path for path in map(object_path, keys) if path != labels[item])

    def optimizer(path: str) -> str | None:
        listed = (holder for holder in holders if path.startswith(f"{holder}/"))
        return path.partition(builder.SLOT)[2].rpartition("/")[0] or next(listed, None)

    return {
        item: {
            "tied_to": others(item, shared[node]) if len(shared[node]) > 1 else (),
            "other_paths": others(item, every[node]),
            "has_more_paths": not is_all or len(every[node]) == MAX_PATHS,
            "optimizer": optimizer(labels[item]) if item.owner else None,
        }
        for item in items
        if (node := item.node)
    }
