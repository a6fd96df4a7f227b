"""The parts of TensorFlow's graph.proto that are read, and the values of its TensorProto."""

from __future__ import annotations

import itertools
from typing import Any

from tensorkeep import protos
from tensorkeep.formats.bundle import entries
from tensorkeep.formats.bundle.table import read_varint
from tensorkeep.formats.packing import LENGTH_BYTES
from tensorkeep.formats.singlefile.sources import ByteSource, PinnedFile, read_all
from tensorkeep.formats.v1.reader import FIELDS, FIXED
from tensorkeep.formats.wire.constants import GraphConstant
from tensorkeep.formats.wire.encodings import Repeated, Varints, joined
from tensorkeep.formats.wire.outline import ARRAY, Routes, runs
from tensorkeep.tensors import TensorInfo

protos.declare(
    {
        "GraphDef": ["1 repeated NodeDef nodes", "2 FunctionLibrary library"],
        "FunctionLibrary": ["1 repeated FunctionDef functions"],
        "FunctionDef": ["1 OpDef signature", "3 repeated NodeDef nodes"],
        "OpDef": ["1 bytes name"],
        "NodeDef": [
            *("1 bytes name", "2 bytes op", "3 repeated bytes inputs"),
            "5 repeated AttrEntry attributes",
        ],
        "AttrEntry": ["1 bytes name", "2 AttrValue value"],
        "AttrValue": [
            *("1 AttrList list", "2 bytes s", "3 int64 i", "4 float f", "5 bool b"),
            *("6 int32 type", "7 ConstShape shape", "8 ConstTensor tensor"),
        ],
        "AttrList": [
            *("2 repeated bytes s", "3 repeated int64 i"),
            *("4 repeated float f", "5 repeated bool b"),
        ],
        "ConstTensor": ["1 int32 dtype", "2 ConstShape shape"],
        "ConstShape": ["2 repeated ConstDim dim", "3 bool unknown_rank"],
        "ConstDim": ["1 int64 size"],
    }
)

#: The fields of a TensorProto: all of the elements as they are in memory, and those by type.
_CONTENT, _FLOAT8 = 4, 18
_FIELDS = {
    **{name: _FLOAT8 for name in entries.DTYPE_NUMBERS if name.startswith(("float8", "float4"))},
    **dict.fromkeys(("int4", "uint4", "int2", "uint2"), FIELDS["int32"]),
    **FIELDS,
}
ROUTES: Routes = {
    "GraphDef": {1: "NodeDef", 2: "FunctionLibrary"},
    "FunctionLibrary": {1: "FunctionDef"},
    "FunctionDef": {3: "NodeDef"},
    "NodeDef": {5: "AttrEntry"},
    "AttrEntry": {2: "AttrValue"},
    "AttrValue": {8: "ConstTensor"},
    "ConstTensor": dict.fromkeys({_CONTENT, *_FIELDS.values()} - {FIELDS["string"]}, ARRAY),
}


def constant(file: PinnedFile, tensor: Any, key: str) -> GraphConstant:
    """Describe the values of a TensorProto. Raises ValueError if they do not fit its shape."""
    info, found = entries.tensor_info(tensor, key, file.path), runs(file, tensor)
    content, number = joined(file.path, found.get(_CONTENT, [])[-1:]), _FIELDS[info.dtype]
    # TensorFlow would give zeros here.
    if not content.size and number not in found and not found.keys().isdisjoint(_FIELDS.values()):
        raise ValueError(f"its values are not of the type {info.dtype}")
    if info.nbytes is None or info.itemsize is None:
        listed = [run for run in found.get(number, ()) if isinstance(run, bytes)]
        return _strings(info, _split(content, info.size) if content.size else listed)
    if content.size:
        if content.size != info.nbytes:
            raise ValueError(f"{content.size:,} bytes cannot be {info.dtype} of shape {info.shape}")
        return GraphConstant(info, content)
    source = joined(file.path, found.get(number, [])[-1 if number == _FLOAT8 else 0 :])
    unstored = max(info.nbytes - source.size, 0)
    if info.dtype not in FIXED and number != _FLOAT8:
        unstored = max(info.size - source.size, 0) * info.itemsize
        source = Varints(source, info.dtype)
    elif source.size % info.itemsize or source.size > info.nbytes:
        raise ValueError(f"{source.size:,} bytes cannot be {info.dtype} of shape {info.shape}")
    elif not unstored:
        return GraphConstant(info, source)
    return GraphConstant(info, Repeated(source, info.itemsize, info.nbytes), unstored=unstored)


def _strings(info: TensorInfo, strings: list[bytes]) -> GraphConstant:
    if len(strings) > info.size:
        raise ValueError(f"{len(strings):,} strings cannot have the shape {info.shape}")
    each = LENGTH_BYTES + sum(map(len, strings[-1:]))
    return GraphConstant(info, strings=strings, unstored=(info.size - len(strings)) * each)


def _split(content: ByteSource, count: int) -> list[bytes]:
    """Decode strings as TensorFlow's C++ packs them: a varint length for each, then their bytes."""
    data, lengths, position = read_all(content, 0, content.size), [], 0
    for _ in range(count):
        length, position = read_varint(data, position)
        lengths.append(length)
    bounds = list(itertools.accumulate(lengths, initial=position))
    if bounds[-1] != len(data):
        raise ValueError("the lengths of its strings do not add up")
    return [data[start:stop] for start, stop in itertools.pairwise(bounds)]
