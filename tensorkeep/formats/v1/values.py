"""Decode the record of one slice in a V1 file.

    record  2: slice        slice  1: name, 2: extents, 3: tensor

The tensor is a TensorProto with its values in the field for their type: floats packed as they are
in memory, integers and the bits of a float16 as packed varints. The wire format is walked here
because protobuf would make a Python object of each element. Damage raises ValueError.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.formats.bundle.table import read_varint

_FIXED = {"float32": 5, "float64": 6, "complex64": 9, "complex128": 12}
_VARINTS = {
    **dict.fromkeys(("int8", "int16", "int32", "uint8", "uint16"), 7),
    "int64": 10,
    "bool": 11,
    "float16": 13,
    "bfloat16": 13,
    "uint32": 16,
    "uint64": 17,
}
#: The field of a TensorProto that holds each dtype.
FIELDS = {**_FIXED, **_VARINTS, dtypes.STRING: 8}

#: Varints are decoded this many bytes at a time, which keeps the scratch arrays in cache.
_RUN_BYTES = 1 << 17


def decode(record: memoryview, dtype: str, count: int) -> Array:
    """Return the `count` elements as a flat array, which may be a view of `record`."""
    runs = [
        run
        for saved in _fields(record, 2)
        for tensor in _fields(saved, 3)
        for run in _fields(tensor, FIELDS[dtype])
    ]
    if dtype == dtypes.STRING:
        values = np.array(list(map(bytes, runs)), object)
    else:
        data = np.frombuffer(runs[0] if len(runs) == 1 else b"".join(runs), np.uint8)
        values = data.view(dtype) if dtype in _FIXED else _varints(data, dtype)
    if len(values) != count:
        raise ValueError(f"a slice of {count:,} elements holds {len(values):,}")
    return values


def _fields(message: memoryview, number: int) -> Iterator[memoryview]:
    """Give the bytes of each occurrence of a field. A lone number is a packed run of one."""
    position = 0
    while position < len(message):
        tag, start = read_varint(message, position)
        match tag & 7:
            case 0:
                position = read_varint(message, start)[1]
            case 1:
                position = start + 8
            case 2:
                size, start = read_varint(message, start)
                position = start + size
            case 5:
                position = start + 4
            case _:
                raise ValueError("a slice is not a valid message")
        if position > len(message):
            raise ValueError("a slice runs past the end of its record")
        if tag >> 3 == number:
            yield message[start:position]


def _varints(data: Array, dtype: str) -> Array:
    """Decode packed varints as an array of `dtype`.

    A negative number is stored as 64 bits, so an element is always the low bits of its varint.
    """
    bits = np.dtype(f"u{dtypes.ITEM_SIZES[dtype]}")
    parts, position = [np.empty(0, bits)], 0
    while position < len(data):
        run = data[position : position + _RUN_BYTES]
        ends = np.flatnonzero(run < 0x80)
        lengths = np.diff(ends, prepend=-1)
        if not len(ends) or (longest := int(lengths.max())) > 10:
            raise ValueError("a number is cut short or too long")
        starts = ends + 1 - lengths
        values = (run[starts] & 0x7F).astype(bits)
        for place in range(1, min(longest, -(-8 * bits.itemsize // 7))):
            digits = (run.take(starts + place, mode="clip") & 0x7F) * (lengths > place)
            values |= digits.astype(bits) << bits.type(7 * place)
        parts.append(values)
        position += int(ends[-1]) + 1
    joined: Array = np.concatenate(parts)
    return joined.astype(bool) if dtype == "bool" else joined.view(dtypes.numpy_dtype(dtype))
