"""The object graph, and the mapping between names and keys. Pure: nothing here opens a file."""

from tensorkeep.graph_mapping.graph import Attribute, Node, ObjectGraph, Slot
from tensorkeep.graph_mapping.names import KeyMapping

__all__ = ["Attribute", "KeyMapping", "Node", "ObjectGraph", "Slot"]
