"""Turn a model's tables into records. Whatever is malformed raises ValueError or LookupError."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tflite

from tensorkeep import dtypes
from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.formats.operations.graph import Operation
from tensorkeep.formats.singlefile.nested import Window
from tensorkeep.formats.singlefile.sources import PinnedFile
from tensorkeep.formats.tflite import flatbuffer
from tensorkeep.formats.tflite.encodings import CompressedAxis, SparseLayout
from tensorkeep.formats.tflite.flatbuffer import child, children, numbers, union
from tensorkeep.lazy import np
from tensorkeep.quantization import Quantization
from tensorkeep.tensors import MAX_RANK, TensorInfo, shared_info

_SCHEMA_VERSION = 3
#: The numbers written out here and below are later additions to the schema than the package has.
_TYPES = {19: "int2", 20: "uint4", 21: "float8_e4m3fn", 22: "float8_e5m2"} | {
    code: name.lower() for name, code in vars(tflite.TensorType).items() if name.isupper()
}
_SCHEMES = {1: "tflite:custom", 2: "tflite:blockwise", 3: "tflite:multi-axis"}
_EXTERNAL_BUFFER_FIELD = 10
_BUILTIN_CODE_FIELD = 3
_INDEX_VECTORS = {
    tflite.SparseIndexVector.Int32Vector: (tflite.Int32Vector, "int32"),
    tflite.SparseIndexVector.Uint16Vector: (tflite.Uint16Vector, "uint16"),
    tflite.SparseIndexVector.Uint8Vector: (tflite.Uint8Vector, "uint8"),
}
#: A custom operator with more than this holds data, such as a network compiled for an accelerator.
_MAX_OPTION_BYTES = 16 << 10


@dataclass(frozen=True, slots=True)
class TFLiteConstant:
    info: TensorInfo
    buffer: Window
    sparsity: SparseLayout | None


@dataclass(slots=True)
class TFLiteModel:
    """What all the subgraphs hold."""

    constants: dict[str, TFLiteConstant] = field(default_factory=dict)
    quantized: dict[str, Quantization] = field(default_factory=dict)
    operations: list[Operation] = field(default_factory=list)
    #: The biases that are all zeros. The converter gives one to each convolution that has none.
    zeros: list[str] = field(default_factory=list)
    #: The names of what cannot be read, under a phrase that says what it is.
    passed_over: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))


def read_model(file: PinnedFile) -> TFLiteModel:
    pages = flatbuffer.Pages(file)
    root = flatbuffer.root(tflite.Model, pages)
    _check_supported(root, file.path)
    kinds = [_kind(code) for code in children(root.OperatorCodes, root.OperatorCodesLength())]
    buffers = [_buffer(each, pages) for each in children(root.Buffers, root.BuffersLength())]
    graphs = list(children(root.Subgraphs, root.SubgraphsLength()))
    if not graphs:
        raise ValueError("it has no subgraph")
    tensors = [list(children(graph.Tensors, graph.TensorsLength())) for graph in graphs]
    # Buffer 0 stands for none, whatever it holds.
    stored = [[buffers[n] if (n := t.Buffer()) else None for t in each] for each in tensors]
    names, model, floats = _unique_names(tensors, stored), TFLiteModel(), set[str]()
    for place in zip(tensors, names, stored, strict=True):
        for tensor, name, buffer in zip(*place, strict=True):
            _add_tensor(model, tensor, name, buffer)
            if tensor.Type() == tflite.TensorType.FLOAT32:
                floats.add(name)
    for graph, its_names in zip(graphs, names, strict=True):
        values = {-1: "", **dict(enumerate(its_names))}
        for operator in children(graph.Operators, graph.OperatorsLength()):
            operation = _operation(model, operator, kinds[operator.OpcodeIndex()], values, pages)
            model.operations.append(operation)
            if operation.name in floats:
                _mark_signed_weights(model, operation)
    given = {x for op in model.operations if "CONV" in op.kind for x in op.inputs[2:]}
    given |= {x for op in model.operations if given & {*op.outputs} for x in op.inputs[:1]}
    for key, each in model.constants.items():
        is_vector = key in given and len(each.info.shape) == 1 and each.buffer.size <= 1 << 18
        if is_vector and not any(pages.read(each.buffer.start, each.buffer.size)):
            model.zeros.append(key)
    return model


def _check_supported(root: Any, path: str) -> None:
    entries = {each.Name() for each in children(root.Metadata, root.MetadataLength())}
    if root.Version() != _SCHEMA_VERSION:
        problem = f"it has version {root.Version()} of the TFLite schema, and only 3 is read"
    elif b"COMPRESSION_METADATA" in entries:
        problem = (
            "its weights are compressed into TFLite Micro's look-up tables, which are not read"
        )
    else:
        return
    raise UnsupportedFormatError(f"{problem}. Use the model from which it was made.").at(path)


def _kind(code: Any) -> str:
    # Writers fill either field or both. The package's BuiltinCode ignores the newer below 127.
    number = max(code.DeprecatedBuiltinCode(), flatbuffer.int_field(code, _BUILTIN_CODE_FIELD))
    return str(tflite.BUILTIN_OPCODE2NAME.get(number, f"BUILTIN_{number}"))


def _buffer(buffer: Any, pages: flatbuffer.Pages) -> Window | None:
    # An offset counts from the start of the file, and 1 is a writer's placeholder.
    offset = buffer.Offset()
    window = pages.window(offset, buffer.Size()) if offset > 1 else flatbuffer.first_vector(buffer)
    return window if window.size else None


def _unique_names(
    tensors: Sequence[Sequence[Any]], stored: Sequence[Sequence[Window | None]]
) -> list[list[str]]:
    """Name each subgraph's tensors. Of those with one name, the first constant keeps it."""
    names = [[(t.Name() or b"").decode(errors="backslashreplace") for t in ts] for ts in tensors]
    taken, given = set(itertools.chain(*names)), {""}
    places = [(graph, n) for graph, each in enumerate(names) for n in range(len(each))]
    for graph, n in sorted(places, key=lambda place: stored[place[0]][place[1]] is None):
        if (name := names[graph][n]) in given:
            name = f"{name or 'tensor'}#{graph}.{n}"
            while name in taken:
                name += "#"
        names[graph][n] = name
        given.add(name)
    return names


def _add_tensor(model: TFLiteModel, tensor: Any, key: str, buffer: Window | None) -> None:
    if flatbuffer.int_field(tensor, _EXTERNAL_BUFFER_FIELD):
        model.passed_over["tensors whose values are in another file"].append(key)
        return
    if buffer is None:
        return
    dtype = _TYPES.get(tensor.Type(), str(tensor.Type()))
    if dtype not in dtypes.ITEM_SIZES and dtype != dtypes.STRING:
        model.passed_over[f"tensors of the type {dtype}"].append(key)
        return
    info = shared_info(dtype, numbers(tensor.ShapeAsNumpy()))
    model.constants[key] = TFLiteConstant(info, buffer, _sparsity(child(tensor.Sparsity())))
    if quantization := _quantization(child(tensor.Quantization()), info):
        model.quantized[key] = quantization


def _quantization(table: Any, info: TensorInfo) -> Quantization | None:
    if table is None or not ("int" in info.dtype or info.dtype.startswith("float8")):
        return None
    if details := table.DetailsType():
        return Quantization(scheme=_SCHEMES.get(details, f"tflite:details-{details}"))
    scale, zero_point = numbers(table.ScaleAsNumpy()), numbers(table.ZeroPointAsNumpy()) or (0,)
    if scale in ((), (0,)):
        return None
    if len(zero_point) == 1:
        zero_point *= len(scale)
    # Some converters gave a depthwise convolution's bias the axis of its kernel.
    axis = table.QuantizedDimension() if len(scale) > 1 and len(info.shape) > 1 else 0
    fits = len(scale) == 1 or (0 <= axis < len(info.shape) and info.shape[axis] == len(scale))
    if not fits or len(zero_point) != len(scale) or not all(map(math.isfinite, scale)):
        return Quantization(scheme="tflite:malformed")
    return Quantization(scale=scale, zero_point=zero_point, axis=axis)


def _sparsity(table: Any) -> SparseLayout | None:
    if table is None:
        return None
    levels = tuple(
        level.DenseSize()
        if level.Format() == tflite.DimensionType.DENSE
        else CompressedAxis(
            _index_vector(level.ArraySegmentsType(), level.ArraySegments()),
            _index_vector(level.ArrayIndicesType(), level.ArrayIndices()),
        )
        for level in children(table.DimMetadata, table.DimMetadataLength())
    )
    order, block_map = numbers(table.TraversalOrderAsNumpy()), numbers(table.BlockMapAsNumpy())
    return SparseLayout(order, block_map, levels)


def _index_vector(code: int, table: Any) -> tuple[Window, str]:
    kind, dtype = _INDEX_VECTORS[code]
    return flatbuffer.first_vector(union(kind, table), dtypes.ITEM_SIZES[dtype]), dtype


def _operation(
    model: TFLiteModel, operator: Any, kind: str, values: Mapping[int, str], pages: flatbuffer.Pages
) -> Operation:
    inputs = tuple(values[n] for n in numbers(operator.InputsAsNumpy()))
    outputs = tuple(values[n] for n in numbers(operator.OutputsAsNumpy()))
    name, attributes = outputs[0] if outputs else "", dict[str, object]()
    if kind == "TRANSPOSE" and (perm := model.constants.get(inputs[1])):
        if perm.info.dtype in ("int32", "int64") and perm.info.size <= MAX_RANK:
            data = pages.read(perm.buffer.start, perm.buffer.size)
            axes = np.frombuffer(data, perm.info.dtype).tolist()
            attributes["perm"] = tuple(axis + len(axes) * (axis < 0) for axis in axes)
    elif kind == "BATCH_MATMUL":
        table = operator.BuiltinOptions()
        options = table and union(tflite.BatchMatMulOptions, table)
        attributes["adj_x"] = bool(options and options.AdjX())
        attributes["adj_y"] = bool(options and options.AdjY())
    if max(operator.CustomOptionsLength(), operator.LargeCustomOptionsSize()) > _MAX_OPTION_BYTES:
        model.passed_over["data, perhaps weights, inside the custom operators"].append(name)
    return Operation(kind, name, inputs, outputs, attributes)


def _mark_signed_weights(model: TFLiteModel, operation: Operation) -> None:
    """Keep the uint8 weights of an operation with a float result from being dequantized.

    Early dynamic-range models call their weights uint8, and the kernels read them as int8.
    """
    for key in operation.inputs if operation.kind not in ("DEQUANTIZE", "CUSTOM") else ():
        if key in model.quantized and model.constants[key].info.dtype == "uint8":
            model.quantized[key] = replace(model.quantized[key], scheme="tflite:int8-as-uint8")
