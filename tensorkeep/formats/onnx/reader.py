"""Read the weights of an ONNX model, and tell the mapper which operations use them."""

from __future__ import annotations

import itertools
import math
import re
import struct
from collections import ChainMap, Counter, deque
from collections.abc import Iterator
from typing import Any

from tensorkeep import dtypes, tree
from tensorkeep.formats import Index, Reader, limits
from tensorkeep.formats.onnx import messages
from tensorkeep.formats.onnx.schemes import find_quantized
from tensorkeep.formats.operations.graph import Operation
from tensorkeep.formats.operations.uses import graph_origin
from tensorkeep.formats.singlefile.sources import PinnedFile
from tensorkeep.formats.wire.constants import SHORT, GraphConstant, GraphReader, parsing_graph
from tensorkeep.formats.wire.encodings import joined
from tensorkeep.formats.wire.outline import parse_outline
from tensorkeep.protos import to_text
from tensorkeep.tensors import TensorInfo
from tensorkeep.text import quoted

#: By AttributeProto.AttributeType, the field that holds a setting.
_SETTINGS = {1: "f", 2: "i", 3: "s", 6: "floats", 7: "ints", 8: "strings"}
_SCOPES = b"pkg.torch.onnx.name_scopes"


def open_file(format: str, file: PinnedFile) -> Reader:
    """Read the nodes of a model, but not its large values."""
    with parsing_graph(file.path):
        model = parse_outline(file, "OnnxModel", messages.ROUTES)
        # The operator sets follow the graph, and are required from version 3 on.
        if not model.HasField("graph") or (model.ir_version >= 3 and not model.opsets):
            raise ValueError("it lacks its graph or its operator sets")
    graph = _FlatGraph(file, model)
    quantized = find_quantized(graph.operations, graph.constants, graph.weights, graph.custom)
    kept = {*graph.weights, *quantized}
    for scheme in quantized.values():
        kept.update(each for each in (scheme.scale, scheme.zero_point) if isinstance(each, str))
    constants = {key: each for key, each in graph.constants.items() if key in kept}
    tensors = {key: each.info for key, each in constants.items()}
    pairs = {to_text(each.key): to_text(each.value) for each in model.metadata}
    metadata = tree.flatten_values(pairs, where="this metadata") if pairs else None
    origin = graph_origin(format, graph.operations, tensors, quantized, graph.shared_zeros(kept))
    reader = GraphReader(format, file, Index(tensors, (), metadata, origin), constants)
    reader.notices = list(graph.notices(kept))
    reader.stored_paths = graph.files.paths
    return reader


class _FlatGraph:
    """The operations and constants of a model's graph and its subgraphs, under unique names."""

    def __init__(self, file: PinnedFile, model: Any) -> None:
        self._path, self.files = file.path, messages.ModelFiles(file)
        self.operations: list[Operation] = []
        self.constants: dict[str, GraphConstant] = {}
        #: The initializers, and the Constant nodes that look like weights.
        self.weights: set[str] = set()
        #: The kinds of operation that are functions of the model's, or of a vendor's domain.
        self.custom: set[str] = set()
        self._taken: dict[str, int] = {}
        self._renamed: list[str] = []
        self._unread: list[str] = ["training_info"] * bool(model.training)
        # Outer graphs come first, so that theirs are the names that stay as they are.
        self._waiting = deque([(model.graph, ChainMap[bytes, str](), "")])
        self._waiting += ((f, ChainMap(), f"{to_text(f.name)}/") for f in model.functions)
        while self._waiting:
            self._add(*self._waiting.popleft())

    def shared_zeros(self, keys: set[str]) -> list[str]:
        """Return the vectors of zeros that serve several nodes: torch stores equal ones once."""
        counts = Counter(name for each in self.operations for name in each.inputs)
        shared = (
            (key, each) for key, each in self.constants.items() if key in keys and counts[key] > 1
        )
        small = ((k, x) for k, x in shared if len(x.info.shape) == 1 and x.info.size <= 1 << 16)
        return [k for k, x in small if dtypes.is_floating(x.info.dtype) and not x.values().any()]

    def notices(self, keys: set[str]) -> Iterator[str]:
        if renamed := [key for key in self._renamed if key in keys]:
            yield (
                f"{self._path!r} has several tensors of one name, so these have a number added: "
                f"{quoted(renamed, 5)}."
            )
        if self._unread:
            yield (
                f"{self._path!r} has sparse tensors, or values that are not constants of its "
                f"graph, which were not read: {quoted(self._unread, 5)}. Read them with the onnx "
                "package."
            )

    def _unique(self, name: str) -> str:
        key = name
        while key in self._taken:
            self._taken[name] += 1
            key = f"{name}~{self._taken[name]}"
        self._taken[key] = 1
        if key != name:
            self._renamed.append(key)
        return key

    def _add(self, graph: Any, outer: ChainMap[bytes, str], prefix: str) -> None:
        """Take in a graph, or a function, which has only nodes."""
        initializers = getattr(graph, "initializers", ())
        count = len(self._taken) + len(initializers) + len(graph.nodes)
        limits.check_limit(self._path, "tensors and nodes", count, limits.MAX_TENSORS)
        own: dict[bytes, str] = {b"": ""}
        # Of two initializers with one name, the operations use the last.
        keys = [self._unique(prefix + to_text(each.name)) for each in reversed(initializers)]
        for tensor, key in zip(initializers, reversed(keys), strict=True):
            own[tensor.name] = key
            self.constants[key] = self._constant(tensor, key)
        self.weights.update(keys)
        self._unread += (to_text(each.values.name) for each in getattr(graph, "sparse", ()))
        inputs = (each.name for each in getattr(graph, "inputs", ()))
        for name in itertools.chain(inputs, *(node.outputs for node in graph.nodes)):
            if name not in own:
                own[name] = self._unique(prefix + to_text(name))
        names = outer.new_child(own)
        for node in graph.nodes:
            self._add_node(node, names, prefix)

    def _add_node(self, node: Any, names: ChainMap[bytes, str], prefix: str) -> None:
        kind, name = to_text(node.op), to_text(node.name)
        inputs = tuple(names.get(each, prefix + to_text(each)) for each in node.inputs)
        outputs = tuple(names[each] for each in node.outputs)
        attributes = {}
        for each in node.attributes:
            if kind == "Constant" and outputs and self._add_constant(each, outputs[0]):
                continue
            subgraphs = [each.g] if each.HasField("g") else each.graphs
            self._waiting += ((subgraph, names, prefix) for subgraph in subgraphs)
            if (setting := _setting(each)) is not None:
                attributes[to_text(each.name)] = setting
            if _holds_values(each):
                self._unread.append(f"{name or next(iter(outputs), kind)}: {to_text(each.name)}")
        if kind == "Transpose" and inputs and inputs[0] in self.constants:
            rank = len(self.constants[inputs[0]].info.shape)
            attributes.setdefault("perm", tuple(reversed(range(rank))))
        if node.domain not in (b"", b"ai.onnx"):
            self.custom.add(kind)
            attributes["domain"] = to_text(node.domain)
        for each in (pair for pair in node.metadata if pair.key == _SCOPES):
            # The modules from the outside in, and then the operation: ['', 'mlp.up', 'linear'].
            if len(scopes := re.findall(r"'([^']*)'", to_text(each.value))) > 2:
                name = f"/{scopes[-2]}/{kind}"
        if kind != "Constant":
            self.operations.append(Operation(kind, name, inputs, outputs, attributes))

    def _add_constant(self, attribute: Any, key: str) -> bool:
        """Take in the value of a Constant node, and tell whether it is of a kind that is read."""
        if key in self.constants:
            return False
        if attribute.HasField("t"):
            found = self._constant(attribute.t, key)
        elif attribute.name in (b"value_float", b"value_floats"):
            is_list = attribute.name.endswith(b"s")
            floats = attribute.floats if is_list else [attribute.f]
            data = joined(self._path, [struct.pack(f"<{len(floats)}f", *floats)])
            found = GraphConstant(TensorInfo("float32", (len(floats),) * is_list), data)
        else:
            return False
        self.constants[key] = found
        if found.info.size > 1 and dtypes.is_floating(found.info.dtype):
            self.weights.add(key)
        return True

    def _constant(self, tensor: Any, key: str) -> GraphConstant:
        with parsing_graph(self._path, keys=[key]):
            return self.files.constant(tensor, key)


def _setting(attribute: Any) -> object:
    """Return an attribute as a number, a text or a short tuple, or else None."""
    # The first models state no type, and proto3 writers leave out a value of zero.
    present = (field.name for field, _ in attribute.ListFields())
    field = _SETTINGS.get(attribute.type) or next(
        (each for each in present if each in _SETTINGS.values()), None
    )
    value = getattr(attribute, field) if field else None
    if value is None or isinstance(value, int | float):
        return value
    if len(value) > SHORT:
        return None
    if isinstance(value, bytes):
        return to_text(value)
    return tuple(to_text(item) if isinstance(item, bytes) else item for item in value)


def _holds_values(attribute: Any) -> bool:
    """Tell whether an attribute may be weights, as are those of the classical ML operators."""
    sizes = (math.prod(each.dims[:SHORT]) for each in (attribute.t, *attribute.tensors))
    is_fitted = attribute.name in (b"coefficients", b"nodes_values")
    return is_fitted or attribute.HasField("sparse") or max(len(attribute.floats), *sizes) > SHORT
