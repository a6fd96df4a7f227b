"""Walk protobuf's wire format, where protobuf itself would make a Python object of each element.

    field  varint tag (number << 3 | wire type) | payload

By wire type the payload is 0: a varint, 1: eight bytes, 2: a varint size and so many bytes, or
5: four bytes. Anything malformed raises ValueError.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.formats.bundle.table import read_varint
from tensorkeep.lazy import np

#: The wire type of text, bytes, messages and packed numbers.
SIZED = 2
#: Stands for the end of a message of which only the start is at hand.
ENDLESS = 1 << 63
#: Varints are decoded this many bytes at a time, which keeps the scratch arrays in cache.
RUN_BYTES = 1 << 17


def walk(data: Any, position: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
    """Give the number, the wire type, and the start and end of the payload of each field.

    `data` is anything whose slices are bytes. No payload is looked at.
    """
    while position < stop:
        tag, start = read_varint(data, position)
        match tag & 7 if tag >> 3 else None:
            case 0:
                position = read_varint(data, start)[1]
            case 1:
                position = start + 8
            case 2:
                size, start = read_varint(data, start)
                position = start + size
            case 5:
                position = start + 4
            case _:
                raise ValueError("a field is not valid")
        if position > stop:
            raise ValueError("a field runs past the end of its message")
        yield tag >> 3, tag & 7, start, position


def payloads(message: memoryview, number: int) -> Iterator[memoryview]:
    """Give the bytes of each occurrence of a field. A lone number is a packed run of one."""
    for found, _, start, stop in walk(message, 0, len(message)):
        if found == number:
            yield message[start:stop]


def varints(data: Array, dtype: str) -> Array:
    """Decode packed varints as an array of `dtype`.

    A negative number is stored as 64 bits, so an element is always the low bits of its varint.
    """
    bits = np.dtype(f"u{dtypes.ITEM_SIZES[dtype]}")
    parts, position = [np.empty(0, bits)], 0
    while position < len(data):
        run = data[position : position + RUN_BYTES]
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
