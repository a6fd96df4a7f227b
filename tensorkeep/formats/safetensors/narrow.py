"""Read the types of under 8 bits, whose elements are packed with no gaps.

F4 has its first element in a byte's low bits, as torch's float4_e2m1fn_x2 does. The safetensors
library gives F6 to no framework, so nothing shows the order of its bits, and it is only listed.
"""

from __future__ import annotations

from dataclasses import dataclass

from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.formats.singlefile.nested import Window
from tensorkeep.formats.singlefile.sources import ByteSource, PinnedFile
from tensorkeep.formats.wire.encodings import Unpacked


@dataclass(frozen=True, eq=False)
class _Unreadable(Unpacked):
    key: str

    def read_into(self, offset: int, out: memoryview) -> None:
        raise UnsupportedFormatError(
            f"{self.key!r} has 6-bit floats, for which safetensors defines no order of bits. Read "
            "the other tensors by key, or leave it out of a conversion with --exclude."
        ).at(self.path, [self.key])


def unpacked(file: PinnedFile, start: int, stop: int, bits: int, key: str) -> ByteSource:
    """Return the tensor in these bytes of the file, as one element a byte."""
    packed = Window(file, start, stop - start)
    return Unpacked(packed, bits) if bits == 4 else _Unreadable(packed, bits, key)
