"""Read and write the sorted table (LevelDB's format) of a bundle's index, or of a V1 file.

    file    data blocks | meta-index block | index block | footer
    footer  handle of the meta-index | handle of the index | zeros up to 40 bytes | magic
    handle  varint offset | varint size
    block   contents | u8 compression (0 none, 1 snappy) | u32 masked crc(contents, compression)
    entry   varint bytes shared with the last key | varint new bytes | varint value size | both

A block's contents are its entries, then u32 restart offsets, then their count. The values of the
index block are the handles of the data blocks. Anything malformed raises ValueError.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensorkeep.executor import batches
from tensorkeep.formats.checksums import Bytes, crc32c, masked
from tensorkeep.formats.storage.local_files import InputFile

MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48
_TRAILER_BYTES = 5
_BLOCK_BYTES = 256 << 10
#: A snappy copy of 3 bytes gives at most 64.
MAX_SNAPPY_RATIO = 22
#: Keys are prefix-compressed, so a small file could otherwise spell out any amount of text.
_MAX_KEY_BYTES = 1 << 30


def read_varint(data: Bytes, position: int) -> tuple[int, int]:
    """Return the number at `position` and the position after it."""
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, position + count + 1
    raise ValueError("a number is cut short")


def has_magic(file: InputFile) -> bool:
    """Tell whether a file ends with a table's magic number."""
    return file.size >= _FOOTER_BYTES and file.read(file.size - len(MAGIC), len(MAGIC)) == MAGIC


@dataclass(frozen=True, slots=True)
class BlockHandle:
    """Where a block's contents lie."""

    offset: int
    size: int


def read_table(file: InputFile) -> Iterator[tuple[bytes, bytes]]:
    """Give every key and value in order, with every byte of the file checked."""
    previous, key_bytes = None, 0
    for _, handle in list_blocks(file):
        for key, value in read_block(file, handle):
            key_bytes += len(key)
            if key_bytes > _MAX_KEY_BYTES:
                raise ValueError("its keys take more than 1 GiB")
            if previous is not None and key <= previous:
                raise ValueError("its keys are out of order")
            previous = key
            yield key, bytes(value)


def list_blocks(file: InputFile) -> list[tuple[bytes, BlockHandle]]:
    """Check the footer and the index block, and return each data block with its index key.

    That key is at least the block's last key, and less than the next block's first.
    """
    if not has_magic(file):
        raise ValueError("it does not end as an index does, so it is cut short or not an index")
    footer = file.read(file.size - _FOOTER_BYTES, _FOOTER_BYTES - len(MAGIC))
    meta_index, position = _handle(file, footer, 0)
    index, position = _handle(file, footer, position)
    _contents(file, meta_index)
    if gap := file.size - _FOOTER_BYTES - index.offset - index.size - _TRAILER_BYTES:
        raise ValueError(f"{gap:,} bytes lie before its footer, as if several files were joined")
    if any(footer[position:]):
        raise ValueError("its footer is damaged")
    blocks = [(key, _handle(file, value, 0)[0]) for key, value in read_block(file, index)]
    for (key, block), (next_key, next_block) in itertools.pairwise(blocks):
        if key >= next_key or block.offset + block.size > next_block.offset:
            raise ValueError("its blocks are out of order")
    return blocks


def read_block(file: InputFile, handle: BlockHandle) -> Iterator[tuple[bytes, memoryview]]:
    """Check a block, and give its keys and values. A value can be a whole tensor: it is a view."""
    return _entries(_contents(file, handle))


def _handle(file: InputFile, data: Bytes, position: int) -> tuple[BlockHandle, int]:
    """Return the handle at `position`, and the position after it."""
    offset, position = read_varint(data, position)
    size, position = read_varint(data, position)
    if offset + size + _TRAILER_BYTES > file.size - _FOOTER_BYTES:
        raise ValueError(f"the block at byte {offset} runs past the end of the file")
    return BlockHandle(offset, size), position


def _contents(file: InputFile, handle: BlockHandle) -> memoryview:
    """Read a block, check its checksum and decompress it."""
    offset, size = handle.offset, handle.size
    raw = memoryview(bytearray(size + _TRAILER_BYTES))
    file.read_into(offset, raw)
    if masked(crc32c(raw[:-4])) != int.from_bytes(raw[-4:], "little"):
        raise ValueError(f"the block at byte {offset} fails its checksum")
    contents, compression = raw[:size], raw[size]
    if compression > 1:
        raise ValueError(f"the block at byte {offset} has unknown compression {compression}")
    return _decompress_snappy(contents) if compression else contents


def _decompress_snappy(data: memoryview) -> memoryview:
    import cramjam

    if read_varint(data, 0)[0] > MAX_SNAPPY_RATIO * len(data):
        raise ValueError("a compressed block declares an impossible size")
    try:
        return memoryview(cramjam.snappy.decompress_raw(data))
    except cramjam.DecompressionError as error:
        raise ValueError("a compressed block is malformed") from error


def _entries(block: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    end = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")
    if end < 0:
        raise ValueError("a block is too short")
    key, position, key_bytes = b"", 0, 0
    while position < end:
        shared, fresh, size = block[position : position + 3]
        if shared | fresh | size < 0x80:
            position += 3
        else:
            shared, position = read_varint(block, position)
            fresh, position = read_varint(block, position)
            size, position = read_varint(block, position)
        value_at = position + fresh
        if shared > len(key) or value_at + size > end:
            raise ValueError("an entry runs past the end of its block")
        key = key[:shared] + block[position:value_at]
        key_bytes += len(key)
        if key_bytes > _MAX_KEY_BYTES:
            raise ValueError("its keys take more than 1 GiB")
        position = value_at + size
        yield key, block[value_at:position]


def varint(number: int) -> bytes:
    """Encode a number as a varint."""
    data = bytearray()
    while number >= 0x80:
        data.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*data, number])


def build_table(records: Mapping[bytes, bytes]) -> bytes:
    """Return an uncompressed table in which every entry is a restart, sharing no key bytes."""
    data = bytearray()

    def add_block(items: Sequence[tuple[bytes, bytes]]) -> bytes:
        parts = [
            b"\0" + varint(len(key)) + varint(len(value)) + key + value for key, value in items
        ]
        restarts = list(itertools.accumulate(map(len, parts[:-1]), initial=0))
        block = b"".join([*parts, struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))])
        handle = varint(len(data)) + varint(len(block))
        data.extend(block + b"\0" + struct.pack("<I", masked(crc32c(block + b"\0"))))
        return handle

    groups = batches(sorted(records.items()), lambda item: sum(map(len, item)), _BLOCK_BYTES)
    index = [(group[-1][0], add_block(group)) for group, _ in groups]
    footer = add_block([]) + add_block(index)
    return bytes(data) + footer.ljust(_FOOTER_BYTES - len(MAGIC), b"\0") + MAGIC
