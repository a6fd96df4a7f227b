"""The parts of onnx.proto that are read, and the values of its TensorProto."""

from __future__ import annotations

import os
import posixpath
from typing import Any

from tensorkeep import protos
from tensorkeep.errors import LaterReleaseError, UnsupportedFormatError
from tensorkeep.formats import diagnosis
from tensorkeep.formats.reader import damage
from tensorkeep.formats.singlefile.nested import Window
from tensorkeep.formats.singlefile.shards import leads_outside
from tensorkeep.formats.singlefile.sources import ByteSource, PinnedFile
from tensorkeep.formats.wire.constants import GraphConstant
from tensorkeep.formats.wire.encodings import NARROW_BITS, Unpacked, Varints, joined
from tensorkeep.formats.wire.outline import ARRAY, Routes, runs
from tensorkeep.protos import to_text
from tensorkeep.tensors import TensorInfo

protos.declare(
    {
        "OnnxModel": [
            *("1 int64 ir_version", "7 OnnxGraph graph", "8 repeated bytes opsets"),
            *("14 repeated OnnxPair metadata", "20 repeated OnnxTraining training"),
            "25 repeated OnnxFunction functions",
        ],
        "OnnxPair": ["1 bytes key", "2 bytes value"],
        "OnnxTraining": ["1 OnnxGraph initialization", "2 OnnxGraph algorithm"],
        "OnnxFunction": ["1 bytes name", "7 repeated OnnxNode nodes"],
        "OnnxGraph": [
            *("1 repeated OnnxNode nodes", "5 repeated OnnxTensor initializers"),
            *("11 repeated OnnxValue inputs", "15 repeated OnnxSparse sparse"),
        ],
        "OnnxValue": ["1 bytes name"],
        "OnnxNode": [
            *("1 repeated bytes inputs", "2 repeated bytes outputs", "3 bytes name", "4 bytes op"),
            *("5 repeated OnnxAttribute attributes", "7 bytes domain"),
            "9 repeated OnnxPair metadata",
        ],
        "OnnxAttribute": [
            *("1 bytes name", "2 float f", "3 int64 i", "4 bytes s", "5 OnnxTensor t"),
            *("6 OnnxGraph g", "7 repeated float floats", "8 repeated int64 ints"),
            *("9 repeated bytes strings", "10 repeated OnnxTensor tensors"),
            *("11 repeated OnnxGraph graphs", "20 int32 type", "22 OnnxSparse sparse"),
        ],
        "OnnxSparse": ["1 OnnxTensor values"],
        "OnnxTensor": [
            *("1 repeated int64 dims", "2 int32 dtype", "3 bytes segment", "8 bytes name"),
            *("13 repeated OnnxPair external", "14 int32 is_external"),
        ],
    }
)

#: By TensorProto.DataType.
DTYPES = dict(
    enumerate(
        (
            *("float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool"),
            *("float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
            *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4"),
            *("int4", "float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2", "float6_e2m3fn"),
            "float6_e3m2fn",
        ),
        start=1,
    )
)
#: The fields of a TensorProto. Any type that is not listed has its bits as varints in `_INT32`.
_INT32, _STRINGS, _RAW = 5, 6, 9
_FIXED = {"float32": 4, "complex64": 4, "float64": 10, "complex128": 10}
_WIDE = {"int64": 7, "uint32": 11, "uint64": 11}
ROUTES: Routes = {
    "OnnxModel": {7: "OnnxGraph", 20: "OnnxTraining", 25: "OnnxFunction"},
    "OnnxTraining": {1: "OnnxGraph", 2: "OnnxGraph"},
    "OnnxFunction": {7: "OnnxNode"},
    "OnnxGraph": {1: "OnnxNode", 5: "OnnxTensor", 15: "OnnxSparse"},
    "OnnxNode": {5: "OnnxAttribute"},
    "OnnxAttribute": {5: "OnnxTensor", 6: "OnnxGraph", 10: "OnnxTensor", 22: "OnnxSparse"},
    "OnnxSparse": {1: "OnnxTensor", 2: "OnnxTensor"},
    "OnnxTensor": dict.fromkeys((_INT32, _RAW, *_FIXED.values(), *_WIDE.values()), ARRAY),
}


class ModelFiles:
    """A model's own file, and the files of external data that its tensors have named so far."""

    def __init__(self, file: PinnedFile) -> None:
        self._file = file
        self._data: dict[str, PinnedFile] = {}

    @property
    def paths(self) -> list[str]:
        return [file.path for file in (self._file, *self._data.values())]

    def constant(self, tensor: Any, key: str) -> GraphConstant:
        """Describe the values of a TensorProto. Raises ValueError if they do not fit its shape."""
        path, found = self._file.path, runs(self._file, tensor)
        info = self._info(tensor, key)
        if info.nbytes is None:
            strings = [run for run in found.get(_STRINGS, ()) if isinstance(run, bytes)]
            if len(strings) != info.size:
                raise ValueError(f"{len(strings):,} strings cannot have the shape {info.shape}")
            return GraphConstant(info, strings=strings)
        bits = NARROW_BITS.get(info.dtype)
        nbytes = -(-info.size * bits // 8) if bits else info.nbytes
        if tensor.is_external:
            source = self._external(tensor, key, nbytes)
        else:
            source = joined(path, found.get(_RAW, [])[-1:])
        if not source.size and not tensor.is_external:
            source = joined(path, found.get((_FIXED | _WIDE).get(info.dtype, _INT32), ()))
            if info.dtype not in _FIXED:
                if bits in (2, 4):  # A varint is a byte of these, but one element of six bits.
                    return GraphConstant(info, Unpacked(Varints(source, "uint8"), bits))
                return GraphConstant(info, Varints(source, info.dtype))
        if source.size != nbytes:
            raise ValueError(f"{source.size:,} bytes cannot be {info.dtype} of shape {info.shape}")
        return GraphConstant(info, Unpacked(source, bits) if bits else source)

    def _info(self, tensor: Any, key: str) -> TensorInfo:
        if tensor.HasField("segment"):
            raise UnsupportedFormatError(
                f"{key!r} is stored in segments, which the onnx package does not read either. "
                "Export the model again."
            ).at(self._file.path, [key])
        if tensor.dtype < 1:
            raise ValueError("a tensor has no type")
        if tensor.dtype not in DTYPES:
            raise LaterReleaseError(
                f"{key!r} has ONNX data type number {tensor.dtype}, which this release does not "
                "know. Upgrade tensorkeep."
            ).at(self._file.path, [key])
        return TensorInfo(DTYPES[tensor.dtype], tuple(tensor.dims))

    def _external(self, tensor: Any, key: str, nbytes: int) -> ByteSource:
        entries = {each.key: each.value for each in tensor.external}
        offset, size = int(entries.get(b"offset", 0)), int(entries.get(b"length", nbytes))
        if offset < 0 or not entries.get(b"location"):
            raise ValueError("a tensor's external data has no valid place")
        data = self._data_file(to_text(entries[b"location"]), key)
        if offset + nbytes > data.size:
            problem = f"it has {data.size:,} bytes and should have at least {offset + nbytes:,}"
            raise damage(data.path, f"{problem}, so it is cut short or of another model", [key])
        return Window(data, offset, size)

    def _data_file(self, name: str, key: str) -> PinnedFile:
        if name not in self._data:
            storage, model = self._file.storage, self._file.path
            if leads_outside(name, model):
                raise UnsupportedFormatError(
                    f"the values of {key!r} are in {name!r}, which is outside its folder and was "
                    "not read. Put the data beside the model, and name it so in it."
                ).at(model, [key])
            path = storage.join(os.path.dirname(model), posixpath.normpath(name))
            if storage.kind(path) != "file":
                problem = f"this file, the external data of {os.path.basename(model)}, is missing"
                raise diagnosis.missing(storage, path, problem, key)
            self._data[name] = PinnedFile.open(storage, path)
        return self._data[name]
