"""Write small models table by table, with the builders of the `tflite` package."""

import importlib
from dataclasses import dataclass

import flatbuffers
import numpy as np
import tflite


@dataclass
class Table:
    kind: str
    fields: dict


def table(kind, **fields):
    return Table(kind, fields)


def ints(*values):
    return np.array(values, np.int32)


def _add(builder, value, done):
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, bytes):
        return builder.CreateByteVector(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        offsets = [_add(builder, each, done) for each in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    if not isinstance(value, Table):
        return value
    if id(value) not in done:
        module = importlib.import_module(f"tflite.{value.kind}")
        fields = {name: _add(builder, each, done) for name, each in value.fields.items()}
        builder.StartObject(16)
        for name, each in fields.items():
            if name == "ExternalBuffer":  # The package's schema is older than this field.
                builder.PrependUint32Slot(10, each, 0)
            else:
                getattr(module, f"Add{name}")(builder, each)
        done[id(value)] = builder.EndObject()
    return done[id(value)]


def tensor(name, kind="FLOAT32", shape=(), buffer=0, **fields):
    code = getattr(tflite.TensorType, kind) if isinstance(kind, str) else kind
    return table("Tensor", Name=name, Type=code, Shape=ints(*shape), Buffer=buffer, **fields)


def scales(scale, zero_point=(), axis=0, **fields):
    return table(
        "QuantizationParameters",
        Scale=np.array(scale, np.float32),
        ZeroPoint=np.array(zero_point, np.int64),
        QuantizedDimension=axis,
        **fields,
    )


def operator(code, inputs, outputs, **fields):
    return table(
        "Operator", OpcodeIndex=code, Inputs=ints(*inputs), Outputs=ints(*outputs), **fields
    )


def model(tensors, buffers, operators=(), codes=(), inputs=(), outputs=(), **fields):
    """Return a model's bytes. The first of `buffers` has the number 1."""
    graph = table(
        "SubGraph",
        Tensors=tensors,
        Operators=list(operators),
        Inputs=ints(*inputs),
        Outputs=ints(*outputs),
    )
    usual = {
        "OperatorCodes": [
            table("OperatorCode", DeprecatedBuiltinCode=getattr(tflite.BuiltinOperator, each))
            if isinstance(each, str)
            else each
            for each in codes
        ],
        "Version": 3,
        "Subgraphs": [graph],
        "Buffers": [
            each if isinstance(each, Table) else table("Buffer", Data=bytes(each))
            for each in (table("Buffer"), *buffers)
        ],
    }
    builder = flatbuffers.Builder()
    builder.Finish(_add(builder, table("Model", **usual | fields), {}), b"TFL3")
    return bytes(builder.Output())


def sparsity(order, block_map, *levels):
    """A level is a dense axis's length, or a pair of segments and indices."""

    def level_table(level):
        if isinstance(level, int):
            return table("DimensionMetadata", DenseSize=level)
        return table(
            "DimensionMetadata",
            Format=tflite.DimensionType.SPARSE_CSR,
            ArraySegmentsType=tflite.SparseIndexVector.Int32Vector,
            ArraySegments=table("Int32Vector", Values=ints(*level[0])),
            ArrayIndicesType=tflite.SparseIndexVector.Uint16Vector,
            ArrayIndices=table("Uint16Vector", Values=np.array(level[1], np.uint16)),
        )

    return table(
        "SparsityParameters",
        TraversalOrder=ints(*order),
        BlockMap=ints(*block_map),
        DimMetadata=list(map(level_table, levels)),
    )
