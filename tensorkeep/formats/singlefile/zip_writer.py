"""Write a zip archive of uncompressed members, whose bytes may arrive in any order.

    for each member: local header | padding | its bytes;  trailer | directory | comment

Every member has its place before its bytes are known, so nothing is spooled. The headers, which
hold the CRC-32s, are written last.
"""

from __future__ import annotations

import bisect
import io
import struct
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from tensorkeep import regions
from tensorkeep.formats.checksums import Bytes
from tensorkeep.formats.storage.local_files import InputFile, OutputFile
from tensorkeep.formats.storage.staging import Stage

#: A local header with its ZIP64 field, which every member has, as in NumPy's archives.
_HEADER_BYTES = 30 + 20
#: The id and length of the extra field with which torch aligns a member.
_PADDING = struct.Struct("<2sH")
#: Small enough to stay in a core's cache from the copy to the write.
_COPY_BYTES = 512 << 10
#: As CRC-32 writes polynomials, with the lowest power in the highest bit.
_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31


@dataclass(slots=True)
class PlannedMember:
    """A member that is `head`, and then the `size` bytes of the file from `start`."""

    name: str
    #: It may be replaced by as many other bytes.
    head: bytes
    start: int
    #: That of the last member may change.
    size: int
    header_offset: int
    padding: bytes


class ZipBuilder:
    """Makes an archive in the staged file 0. Each member begins at a multiple of `alignment`."""

    def __init__(self, stage: Stage, alignment: int = 1) -> None:
        self._local, self._path = stage.local, stage.file(0)
        self._alignment = alignment
        self._members: list[PlannedMember] = []
        #: The length and CRC-32 of what `write` put at each offset.
        self._runs: dict[int, tuple[int, int]] = {}

    @property
    def end(self) -> int:
        """Where the members end, and the trailer will begin."""
        return self._members[-1].start + self._members[-1].size if self._members else 0

    def add(self, name: str, head: bytes = b"", size: int = 0) -> PlannedMember:
        """Add a member that begins with `head`, and leave room for `size` more bytes."""
        start, padding = self.end + _HEADER_BYTES + len(name.encode()), b""
        if start % self._alignment:
            count = -(start + _PADDING.size) % self._alignment
            padding = _PADDING.pack(b"FB", count) + bytes(count)
        start += len(padding) + len(head)
        self._members.append(PlannedMember(name, head, start, size, self.end, padding))
        return self._members[-1]

    def write(self, file: OutputFile, offset: int, data: Bytes) -> int:
        """Put part of a member at `offset` in the file, and return its CRC-32C. Thread-safe."""
        view, crc32, crc32c = memoryview(data), 0, 0
        file.seek(offset)
        for at in range(0, len(view), _COPY_BYTES):
            part = bytes(view[at : at + _COPY_BYTES])  # Another thread may be changing `data`.
            crc32, crc32c = zlib.crc32(part, crc32), file.write(part, crc32c)
        if view:
            self._runs[offset] = len(view), crc32
        return crc32c

    def finish(self, order: Iterable[str] = (), trailer: bytes = b"", comment: bytes = b"") -> None:
        """Write the headers, and a directory that lists the members in `order`, if one is given."""
        offsets, entries = sorted(self._runs), {}
        with self._local.open(self._path) as written, self._local.edit(self._path) as file:
            for member in self._members:
                entry = entries[member.name] = zipfile.ZipInfo(member.name)
                entry.header_offset, entry.external_attr = member.header_offset, 0o600 << 16
                entry.file_size = entry.compress_size = len(member.head) + member.size
                entry.CRC, entry.extra = self._crc32(member, offsets, written), member.padding
                file.seek(member.header_offset)
                file.write(entry.FileHeader(zip64=True) + member.head)
                entry.extra = b""
            directory = _DirectoryBuffer(self.end + len(trailer))
            with zipfile.ZipFile(directory, "w") as archive:
                archive.filelist += [entries[name] for name in order] or entries.values()
                archive.comment = comment
            file.seek(self.end)
            file.write(trailer + directory.getvalue())

    def _crc32(self, member: PlannedMember, offsets: list[int], file: InputFile) -> int:
        """Return a member's checksum. What did not come through `write` is read back."""
        at, stop, checksum = member.start, member.start + member.size, zlib.crc32(member.head)
        while at < stop:
            if at in self._runs:
                size, own = self._runs[at]
                checksum = _multiply(checksum, _shift(size)) ^ own
            else:
                following = bisect.bisect(offsets, at)
                size = min(stop, at + regions.BLOCK_BYTES, *offsets[following : following + 1]) - at
                checksum = zlib.crc32(file.read(at, size), checksum)
            at += size
        return checksum


class _DirectoryBuffer(io.BytesIO):
    """Collects what zipfile writes, as if at `start` in a file."""

    def __init__(self, start: int) -> None:
        super().__init__()
        self._start = start

    def tell(self) -> int:
        return self._start + super().tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._start + super().seek(offset - self._start)


def _multiply(first: int, second: int) -> int:
    """Multiply two polynomials modulo that of CRC-32."""
    product = 0
    while first:
        if first & _ONE:
            product ^= second
        first = first << 1 & 0xFFFFFFFF
        second = second >> 1 ^ (_POLYNOMIAL if second & 1 else 0)
    return product


@lru_cache(maxsize=4096)
def _shift(nbytes: int) -> int:
    """Return x ** (8 * nbytes). Then crc(a + b) is crc(a) * _shift(len(b)) ^ crc(b)."""
    if nbytes < 2:
        return _ONE >> 8 * nbytes
    return _multiply(_shift(nbytes // 2), _shift(nbytes - nbytes // 2))
