"""Present encoded elements as plain little-endian bytes, of which any range can be read.

Each class is a `ByteSource`, so the tensors of a graph are read by region like those of any file.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tensorkeep import dtypes
from tensorkeep.formats import limits
from tensorkeep.formats.reader import damage
from tensorkeep.formats.singlefile.sources import ByteSource, MemorySource, parsing, read_all
from tensorkeep.formats.wire import fields
from tensorkeep.formats.wire.outline import Run
from tensorkeep.lazy import np

#: The bits of the types that are narrower than a byte.
NARROW_BITS = {
    **dict.fromkeys(("int2", "uint2"), 2),
    **dict.fromkeys(("int4", "uint4", "float4_e2m1fn"), 4),
    **dict.fromkeys(("float6_e2m3fn", "float6_e3m2fn"), 6),
}


def joined(path: str, runs: Sequence[Run]) -> ByteSource:
    """Return the occurrences of a repeated field as one. Writers put a large array in a single."""
    if len(runs) == 1 and not isinstance(runs[0], bytes):
        return runs[0]
    size = sum(len(run) if isinstance(run, bytes) else run.size for run in runs)
    limits.check_limit(path, "bytes of an array in several parts", size, limits.MAX_HEADER_BYTES)
    parts = (run if isinstance(run, bytes) else read_all(run, 0, run.size) for run in runs)
    return MemorySource(path, b"".join(parts))


@dataclass(frozen=True, eq=False)
class _Decoded:
    source: ByteSource
    in_one_pass = False

    @property
    def path(self) -> str:
        return self.source.path


@dataclass(frozen=True, eq=False)
class Varints(_Decoded):
    """Packed varints, as elements of `dtype`. The first use takes a pass to count them."""

    dtype: str

    @cached_property
    def _marks(self) -> tuple[list[int], list[int]]:
        """Return offsets at which a varint begins, in the stored bytes and in the decoded."""
        stored, decoded = [0], [0]
        while left := self.source.size - stored[-1]:
            data = read_all(self.source, stored[-1], stored[-1] + min(left, fields.RUN_BYTES))
            ends = np.flatnonzero(np.frombuffer(data, np.uint8) < 0x80)
            if not len(ends):
                raise damage(self.path, "a number is cut short or too long")
            stored.append(stored[-1] + int(ends[-1]) + 1)
            decoded.append(decoded[-1] + len(ends) * dtypes.ITEM_SIZES[self.dtype])
        return stored, decoded

    @property
    def size(self) -> int:
        return self._marks[1][-1]

    def read_into(self, offset: int, out: memoryview) -> None:
        stored, decoded = self._marks
        while len(out):
            at = bisect.bisect_right(decoded, offset) - 1
            data = read_all(self.source, stored[at], stored[at + 1])
            with parsing(self.path, str):
                values = fields.varints(np.frombuffer(data, np.uint8), self.dtype).view(np.uint8)
            part = values[offset - decoded[at] :][: len(out)]
            # ml_dtypes keeps the spare bits clear, and a negative varint has them set.
            out[: len(part)] = (part & (1 << NARROW_BITS.get(self.dtype, 8)) - 1).data
            offset, out = offset + len(part), out[len(part) :]


@dataclass(frozen=True, eq=False)
class Unpacked(_Decoded):
    """A stream of elements of `bits` bits, the lowest bit first, as one element a byte."""

    bits: int

    @property
    def size(self) -> int:
        return self.source.size * 8 // self.bits

    def read_into(self, offset: int, out: memoryview) -> None:
        # Every fourth element begins a byte, whatever the width.
        skipped, width = offset % 4, self.bits // 2
        start, groups = offset // 4 * width, -(-(skipped + len(out)) // 4)
        packed = np.zeros((groups, width), np.uint8)
        self.source.read_into(start, dtypes.byte_view(packed)[: self.source.size - start])
        values = np.empty((groups, 4), np.uint8)
        for place in range(4):
            byte, shift = divmod(place * self.bits, 8)
            values[:, place] = packed[:, byte] >> shift
            if shift + self.bits > 8:
                values[:, place] |= packed[:, byte + 1] << 8 - shift
        values &= (1 << self.bits) - 1
        out[:] = dtypes.byte_view(values)[skipped : skipped + len(out)]


@dataclass(frozen=True, eq=False)
class Repeated(_Decoded):
    """Elements whose last is repeated to make up `size` bytes. With none, they are all zero."""

    itemsize: int
    size: int

    def read_into(self, offset: int, out: memoryview) -> None:
        stored = self.source.size
        if count := max(min(stored - offset, len(out)), 0):
            self.source.read_into(offset, out[:count])
        if count < len(out):
            last = read_all(self.source, stored - self.itemsize, stored) if stored else b""
            rest = np.frombuffer(out[count:], np.uint8).reshape(-1, self.itemsize)
            rest[...] = np.frombuffer(last or b"\0", np.uint8)
