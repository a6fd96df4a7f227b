"""The graph of objects that an object-based TensorFlow checkpoint was saved from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

from tensorkeep import protos
from tensorkeep.protos import from_text, to_text

#: What follows a variable's object path in its key.
VARIABLE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"


@dataclass(frozen=True, slots=True)
class Attribute:
    """A value of an object. `full_name` is its variable's name, which may be empty or shared.

    `key` need not be in the checkpoint: a lookup table's `table` is stored as `table-keys` and
    `table-values`.
    """

    name: str
    full_name: str
    key: str


@dataclass(frozen=True, slots=True)
class Slot:
    """A slot on an optimizer's node: node `node` holds the state `name` of node `variable`."""

    variable: int
    name: str
    node: int


@dataclass(frozen=True, slots=True)
class Node:
    """An object. `children` goes from each edge's name to a node's number."""

    children: Mapping[str, int] = field(default_factory=dict)
    attributes: tuple[Attribute, ...] = ()
    slots: tuple[Slot, ...] = ()
    #: TensorFlow's message for an object with a saver of its own, carried as it is.
    registered_saver: bytes = b""

    def __post_init__(self) -> None:
        object.__setattr__(self, "children", MappingProxyType(dict(self.children)))


@dataclass(frozen=True, slots=True, repr=False)
class ObjectGraph:
    """The objects of a checkpoint, and the named edges between them.

    Node 0 is the root. A tied variable is one node with several edges, and cycles can occur.
    """

    nodes: tuple[Node, ...]

    @classmethod
    def from_bytes(cls, data: bytes) -> ObjectGraph:
        """Parse TensorFlow's TrackableObjectGraph message. Raises ValueError if it is malformed."""
        nodes = tuple(
            Node(
                {to_text(edge.local_name): edge.node_id for edge in node.children},
                tuple(
                    Attribute(to_text(a.name), to_text(a.full_name), to_text(a.checkpoint_key))
                    for a in node.attributes
                ),
                tuple(
                    Slot(s.original_node_id, to_text(s.slot_name), s.slot_node_id)
                    for s in node.slot_variables
                ),
                node.registered_saver,
            )
            for node in protos.parse("ObjectGraph", data).nodes
        )
        for number, node in enumerate(nodes):
            linked = [
                *node.children.values(),
                *(n for s in node.slots for n in (s.variable, s.node)),
            ]
            if not all(0 <= other < len(nodes) for other in linked):
                raise ValueError(f"node {number} refers to a node that does not exist")
        return cls(nodes)

    def to_bytes(self) -> bytes:
        """Serialize the graph as TensorFlow's TrackableObjectGraph message.

        `has_checkpoint_values` stays unset, which TensorFlow takes as true.
        """
        message = protos.message_class("ObjectGraph")()
        for node in self.nodes:
            stored = message.nodes.add(registered_saver=node.registered_saver or None)
            for name, number in node.children.items():
                stored.children.add(node_id=number, local_name=from_text(name))
            for a in node.attributes:
                name, full_name, key = a.name, from_text(a.full_name), from_text(a.key)
                stored.attributes.add(name=from_text(name), full_name=full_name, checkpoint_key=key)
            for s in node.slots:
                stored.slot_variables.add(
                    original_node_id=s.variable, slot_name=from_text(s.name), slot_node_id=s.node
                )
        return bytes(message.SerializeToString())

    def attributes(self) -> Iterator[Attribute]:
        """Give every attribute, in node order."""
        return (attribute for node in self.nodes for attribute in node.attributes)

    def __repr__(self) -> str:
        return f"<ObjectGraph of {len(self.nodes)} nodes>"
