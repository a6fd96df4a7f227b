"""Encode and decode the tensors of a bundle whose elements vary in length.

    string   varint length of each | u32 masked crc(lengths) | the bytes of each
    variant  for each: varint length | bytes | u32 masked crc(everything so far)

Their checksums are not over what is stored: a length enters as a fixed-size little-endian number,
u32 for a string that fits and u64 otherwise. Damage raises ValueError.
"""

from __future__ import annotations

import itertools

from tensorkeep import dtypes
from tensorkeep.formats.bundle.table import read_varint, varint
from tensorkeep.formats.checksums import crc32c, masked


def decode(dtype: str, data: bytes, count: int) -> tuple[list[bytes], int]:
    """Return the elements, and the checksum that the entry should have (unmasked)."""
    if not data and not count:
        return [], 0
    return (_strings if dtype == dtypes.STRING else _variants)(data, count)


def _lengths_checksum(lengths: list[int]) -> int:
    return crc32c(b"".join(n.to_bytes(4 if n < 1 << 32 else 8, "little") for n in lengths))


def _strings(data: bytes, count: int) -> tuple[list[bytes], int]:
    lengths, position = [], 0
    for _ in range(count):
        length, position = read_varint(data, position)
        lengths.append(length)
    if position + 4 + sum(lengths) != len(data):
        raise ValueError("the lengths of its strings do not add up")
    checksum = _lengths_checksum(lengths)
    if masked(checksum) != int.from_bytes(data[position : position + 4], "little"):
        raise ValueError("the lengths of its strings fail their checksum")
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=position + 4))
    return [data[a:b] for a, b in bounds], crc32c(memoryview(data)[position:], checksum)


def _variants(data: bytes, count: int) -> tuple[list[bytes], int]:
    elements, position, checksum = [], 0, 0
    for _ in range(count):
        length, start = read_varint(data, position)
        position = start + length + 4
        if position > len(data):
            raise ValueError("an element runs past its end")
        element, stored = data[start : position - 4], data[position - 4 : position]
        checksum = _after_variant(element, checksum)
        if masked(checksum) != int.from_bytes(stored, "little"):
            raise ValueError("an element fails its checksum")
        checksum = crc32c(stored, checksum)
        elements.append(element)
    if position != len(data):
        raise ValueError("the lengths of its elements do not add up")
    return elements, checksum


def encode(dtype: str, values: list[bytes]) -> tuple[bytes, int]:
    """Return what is stored, and the checksum for the entry (unmasked)."""
    if dtype == dtypes.STRING:
        lengths = list(map(len, values))
        checksum = _lengths_checksum(lengths)
        rest = b"".join([masked(checksum).to_bytes(4, "little"), *values])
        return b"".join([*map(varint, lengths), rest]), crc32c(rest, checksum)
    parts, checksum = [], 0
    for element in values:
        checksum = _after_variant(element, checksum)
        stored = masked(checksum).to_bytes(4, "little")
        checksum = crc32c(stored, checksum)
        parts += [varint(len(element)), element, stored]
    return b"".join(parts), checksum


def _after_variant(element: bytes, checksum: int) -> int:
    return crc32c(element, crc32c(len(element).to_bytes(8, "little"), checksum))
