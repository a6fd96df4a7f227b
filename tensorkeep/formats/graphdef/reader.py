"""Read the Const nodes of a GraphDef, and tell the mapper which operations use them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from tensorkeep import dtypes
from tensorkeep.formats import Index, Reader, limits
from tensorkeep.formats.bundle.entries import DTYPES
from tensorkeep.formats.graphdef import messages
from tensorkeep.formats.graphdef.schemes import find_quantized
from tensorkeep.formats.operations.graph import Operation
from tensorkeep.formats.operations.uses import graph_origin
from tensorkeep.formats.singlefile.sources import PinnedFile, blaming
from tensorkeep.formats.wire.constants import (
    SHORT,
    GraphConstant,
    GraphReader,
    is_small_integer,
    parsing_graph,
)
from tensorkeep.formats.wire.encodings import Repeated
from tensorkeep.formats.wire.outline import parse_outline
from tensorkeep.protos import to_text
from tensorkeep.text import counted, quoted

_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
#: The DataType numbers of a resource handle and a variant, which hold no array.
_OPAQUE = (20, 21)


def open_file(format: str, file: PinnedFile) -> Reader:
    """Read the nodes of a graph, but not its large values."""
    with parsing_graph(file.path):
        graph = parse_outline(file, "GraphDef", messages.ROUTES)
        limits.check_limit(file.path, "nodes", len(graph.nodes), limits.MAX_TENSORS)
    constants, opaque = dict[str, GraphConstant](), []
    for key, node, in_function in _const_nodes(graph):
        with parsing_graph(file.path, keys=[key]):
            values = [each.value for each in node.attributes if each.name == b"value"]
            if not values or not values[-1].HasField("tensor"):
                raise ValueError("a constant has no value")
            if values[-1].tensor.dtype in _OPAQUE:
                opaque += [] if in_function else [key]
                continue
            found = messages.constant(file, values[-1].tensor, key)
            if in_function and not _is_weight(found):
                continue
            if key in constants:
                raise ValueError("two of its constants have the same name")
            constants[key] = found
    nodes = (node for node in graph.nodes if node.op != b"Const")
    operations = [_operation(node, constants) for node in nodes]
    tensors = {key: each.info for key, each in constants.items()}
    origin = graph_origin(format, operations, tensors, find_quantized(operations, constants))
    reader = GraphReader(format, file, Index(tensors, origin=origin), constants)
    names = {to_text(node.name) for node in graph.nodes}
    reader.notices = list(_notices(file.path, operations, names, opaque))
    return reader


def _const_nodes(graph: Any) -> Iterator[tuple[str, Any, bool]]:
    """Give each Const node with its key, and whether it is inside a function."""
    scopes = [(f"{to_text(each.signature.name)}/", each) for each in graph.library.functions]
    for prefix, scope in [("", graph), *scopes]:
        for node in scope.nodes:
            if node.op == b"Const":
                yield prefix + to_text(node.name), node, bool(prefix)


def _is_weight(constant: GraphConstant) -> bool:
    """Tell weights from the shapes, factors and blocks of zeros that every function has."""
    info = constant.info
    if not (dtypes.is_floating(info.dtype) or is_small_integer(info) or info.tf_dtype):
        return False
    stored = constant.source.source if isinstance(constant.source, Repeated) else constant.source
    return stored is not None and stored.size > (info.itemsize or 0)


def _operation(node: Any, constants: Mapping[str, GraphConstant]) -> Operation:
    name, kind = to_text(node.name), to_text(node.op)
    inputs = tuple(to_text(each).removesuffix(":0") for each in node.inputs if each[:1] != b"^")
    settings = ((to_text(each.name), _setting(each.value)) for each in node.attributes)
    attributes = {key: value for key, value in settings if value is not None and key[:1] != "_"}
    perm = constants.get(inputs[1]) if kind == "Transpose" and len(inputs) == 2 else None
    if perm and perm.info.dtype in ("int32", "int64") and 0 < perm.info.size <= SHORT:
        with blaming(inputs[1]):
            attributes["perm"] = tuple(perm.values().ravel().tolist())
    return Operation(kind, name, inputs, (name,), attributes)


def _setting(value: Any) -> object:
    """Return an attribute as a number, a text or a short tuple, or else None."""
    match [(field.name, found) for field, found in value.ListFields()]:
        case [("i" | "f" | "b", number)]:
            return number
        case [("s", text)] if len(text) <= SHORT:
            return to_text(text)
        case [("type", number)]:
            return DTYPES.get(number)
        case [("shape", shape)] if not shape.unknown_rank and len(shape.dim) <= SHORT:
            return tuple(dim.size for dim in shape.dim)
        case [("list", each)] if len(items := [*each.i, *each.f, *each.b, *each.s]) <= SHORT:
            return tuple(to_text(item) if isinstance(item, bytes) else item for item in items)
    return None


def _notices(
    path: str, operations: list[Operation], names: set[str], opaque: list[str]
) -> Iterator[str]:
    if variables := [each.name for each in operations if each.kind in _VARIABLES]:
        yield (
            f"{path!r} is not frozen: it holds no values for {counted(len(variables), 'variable')} "
            f"({quoted(variables, 5)}), and its constants are at most their initial values. Open "
            "the checkpoint that was saved with it."
        )
    used = {name.partition(":")[0] for each in operations for name in each.inputs}
    if lacking := sorted(used - names):
        yield (
            f"{path!r} uses nodes that it does not have ({quoted(lacking, 5)}), so it may be cut "
            "short. Copy it again from its source."
        )
    if opaque:
        yield f"{path!r} has variants or handles, which were not read: {quoted(opaque)}."
