"""Read the members of a zip archive at any offset, but only once their CRC-32 has passed.

The checksum covers a whole member, so the first read of any part takes a pass over all of it.
Later reads go straight to the archive or, for a compressed member, to a temporary copy.
"""

from __future__ import annotations

import struct
import sys
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import IO

from tensorkeep.errors import CheckpointError, UnsupportedFormatError
from tensorkeep.formats import limits
from tensorkeep.formats.reader import damage, unread_bytes
from tensorkeep.formats.singlefile.sources import PinnedFile, TemporaryCopy, as_file

_MEMBER_MAGIC, _END_MAGIC = b"PK\x03\x04", b"PK\x05\x06"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END_BYTES, _DESCRIPTOR_BYTES = 22, 24
#: Room for a ZIP64 field, a descriptor and torch's alignment to 64 bytes, but for no array.
_USUAL_PADDING = 128
_STEP_BYTES = 4 << 20
_MAX_DEFLATE_RATIO = 1040
_MALFORMED = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, ValueError, OSError)


def member_names(file: PinnedFile) -> list[str]:
    """Return the names of an archive's members."""
    return list(Archive.open(file).members)


@dataclass(frozen=True, slots=True)
class Archive:
    """A zip archive whose directory has been read and checked."""

    file: PinnedFile
    directory: zipfile.ZipFile
    members: dict[str, Member]
    #: Where the archive begins and ends. The file may have other bytes around it.
    start: int
    end: int

    @classmethod
    def open(cls, file: PinnedFile) -> Archive:
        with _unzipping(file.path, "this zip archive is cut short or damaged"):
            directory = zipfile.ZipFile(as_file(file))
        entries = [entry for entry in directory.infolist() if not entry.filename.endswith("/")]
        limits.check_limit(file.path, "members", len(entries), limits.MAX_TENSORS)
        members = {entry.filename: Member(file, directory, entry) for entry in entries}
        if len(members) < len(entries):
            raise damage(file.path, "this zip archive has two members of one name")
        if sum(entry.compress_size for entry in entries) > file.size:
            raise damage(file.path, "its members declare more bytes than this zip archive has")
        start = min([directory.start_dir, *(e.header_offset for e in directory.infolist())])
        end, declared = _read_end_record(file, len(directory.comment))
        # A damaged directory can swallow members, which only the declared count shows.
        if start < 0 or declared not in (len(directory.infolist()), 0xFFFF):
            raise damage(file.path, "the directory of this zip archive is damaged")
        return cls(file, directory, members, start, end)

    def notices(self, own_bytes: int = 0) -> list[str]:
        """Return notices of bytes in no member, except `own_bytes` just before the directory."""
        path, found = self.file.path, []
        entries = sorted(self.directory.infolist(), key=lambda entry: entry.header_offset)
        stops = [*(e.header_offset for e in entries[1:]), self.directory.start_dir - own_bytes]
        for entry, stop in zip(entries, stops, strict=False):
            member = self.members.get(entry.filename)
            # Only a member's own header says how it is padded, and most leave no room to ask.
            least = entry.header_offset + _LOCAL_HEADER.size + len(entry.filename)
            if member and stop - least - entry.compress_size > _USUAL_PADDING:
                end = member.start + entry.compress_size
                if stop - end > _DESCRIPTOR_BYTES:
                    found += unread_bytes(path, end, stop, f"after its member {member.name!r}")
        return [
            *unread_bytes(path, 0, self.start, "before the zip archive at its end"),
            *found[:3],
            *unread_bytes(path, self.end, self.file.size, "after its zip archive"),
        ]


def _read_end_record(file: PinnedFile, comment_bytes: int) -> tuple[int, int]:
    """Return where the archive's last record ends, and the number of members that it declares."""
    length = _END_BYTES + comment_bytes
    at = max(file.size - length, 0)
    if not file.read(at, min(length, file.size)).startswith(_END_MAGIC):
        start = max(file.size - _END_BYTES - (1 << 16), 0)
        at = start + file.read(start, file.size - start).rfind(_END_MAGIC)
    return at + length, int.from_bytes(file.read(at + 10, 2), "little")


class Member:
    """A `ByteSource` for one member of an archive.

    Its `path` is the archive's, since that is the file which a user can replace.
    """

    def __init__(self, file: PinnedFile, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
        self.path = file.path
        self.name = entry.filename
        self.size = entry.file_size
        self.checksum = entry.CRC
        self.is_stored = entry.compress_type == zipfile.ZIP_STORED
        self._file = file
        self._archive = archive
        self._entry = entry
        self._lock = threading.Lock()
        self._checked = self._is_waived = False
        self._copy: TemporaryCopy | None = None
        if entry.flag_bits & 1 or not (self.is_stored or entry.compress_type == zlib.DEFLATED):
            raise UnsupportedFormatError(
                f"its member {self.name!r} is encrypted, or compressed with something other than "
                "deflate. Unpack the archive and zip it again."
            ).at(self.path)
        if self.size > entry.compress_size * (1 if self.is_stored else _MAX_DEFLATE_RATIO):
            problem = f"{entry.compress_size:,} bytes cannot hold the {self.size:,} declared"
            raise damage(self.path, f"{problem} for its member {self.name!r}")

    @property
    def in_one_pass(self) -> bool:
        return not self._checked or self._is_checked_again

    @property
    def _is_checked_again(self) -> bool:
        """Whether every read of the whole member checks it, as a restore's second pass needs."""
        return self.is_stored and not self._is_waived and self._file.storage.is_holding

    @cached_property
    def start(self) -> int:
        """Where the member's bytes begin in the archive."""
        offset = self._entry.header_offset
        magic, name, extra = _LOCAL_HEADER.unpack(self._file.read(offset, _LOCAL_HEADER.size))
        # No checksum covers a name, but it is stored twice.
        own = self._entry.orig_filename.encode(
            "utf-8" if self._entry.flag_bits & 0x800 else "cp437"
        )
        if magic != _MEMBER_MAGIC or self._file.read(offset + _LOCAL_HEADER.size, name) != own:
            raise damage(self.path, f"the header of its member {self.name!r} is damaged")
        return int(offset + _LOCAL_HEADER.size + name + extra)

    def peek(self, size: int) -> bytes:
        """Return the first `size` bytes, which are checksummed only if they are all there is."""
        with self._reading() as stream:
            return stream.read(size)

    def read(self) -> bytes:
        """Return the whole of a member that holds no tensors."""
        limits.check_limit(self.path, f"bytes in {self.name!r}", self.size, limits.MAX_HEADER_BYTES)
        data = bytearray(self.size)
        self.read_into(0, memoryview(data))
        return bytes(data)

    def check(self) -> None:
        """Verify the member's checksum, unless a read already has."""
        self.read_into(0, memoryview(bytearray()))

    def waive_checksum(self) -> None:
        """Skip the checksum of an uncompressed member, whose writer may have left it out."""
        self._checked, self._is_waived = self._checked or self.is_stored, True

    def read_into(self, offset: int, out: memoryview) -> None:
        if offset + len(out) > self.size:
            raise damage(self.path, f"its member {self.name!r} is too short")
        with self._lock:
            if not self._checked or (self._is_checked_again and 0 < len(out) == self.size):
                (self._read_stored if self.is_stored else self._inflate)(offset, out)
                return
        if self._copy is not None:
            self._copy.read_into(offset, out)
        else:
            self._file.read_into(self.start + offset, out)

    def _read_stored(self, offset: int, out: memoryview) -> None:
        """Read straight into `out`, and the rest of the member only for the checksum."""
        start, stop, checksum = self.start, offset + len(out), 0
        spare = memoryview(bytearray(min(self.size - len(out), _STEP_BYTES)))
        with self._file.opened() as file:
            for low, high in ((0, offset), (offset, stop), (stop, self.size)):
                for at in range(low, high, _STEP_BYTES):
                    size = min(high - at, _STEP_BYTES)
                    part = out[at - offset :][:size] if offset <= at < stop else spare[:size]
                    file.read_into(start + at, part, None)
                    checksum = zlib.crc32(part, checksum)
        if checksum != self.checksum:
            raise damage(self.path, f"its member {self.name!r} fails its checksum")
        self._checked = True

    def _inflate(self, offset: int, out: memoryview) -> None:
        """Decompress the whole member, and put the part at `offset` into `out`."""
        # A copy is worth its disk space only if more reads are to be expected.
        copy = None if self.size - len(out) <= _STEP_BYTES else TemporaryCopy(self.path)
        position = 0
        with self._reading() as stream:
            while data := stream.read(_STEP_BYTES):
                low, high = max(offset, position), min(offset + len(out), position + len(data))
                if low < high:
                    wanted = memoryview(data)[low - position : high - position]
                    out[low - offset : high - offset] = wanted
                position += len(data)
                if copy is not None:
                    copy.append(data)
        if position != self.size:
            raise damage(self.path, f"its member {self.name!r} is too short")
        self._copy, self._checked = copy, copy is not None

    @contextmanager
    def _reading(self) -> Iterator[IO[bytes]]:
        problem = f"its member {self.name!r} fails its checksum or cannot be unpacked"
        with _unzipping(self.path, problem), self._archive.open(self._entry) as stream:
            yield stream


@contextmanager
def _unzipping(path: str, problem: str) -> Iterator[None]:
    """Turn zipfile's errors into damage, but let out any error of ours that it has hidden."""
    handled = sys.exception()  # The caller may be handling an error that has nothing to do with it.
    try:
        yield
    except CheckpointError:
        raise
    except (*_MALFORMED, NotImplementedError, OverflowError) as error:
        if isinstance(error.__context__, CheckpointError) and error.__context__ is not handled:
            raise error.__context__ from None
        raise damage(path, f"{problem} ({error})") from error
