"""How a chunk's bytes are compressed: the codecs that zarr.json can name."""

from __future__ import annotations

import math
import struct
from abc import ABC, abstractmethod
from functools import cache
from typing import Any

from tensorkeep.lazy import np


class Codec(ABC):
    """Compresses a chunk whose elements have `itemsize` bytes."""

    #: The first version of the format that has it.
    version = 1
    #: A zstd block of 4 bytes gives at most 128 KiB.
    max_ratio = 1 << 15

    @abstractmethod
    def metadata(self, itemsize: int) -> dict[str, Any]:
        """Return its entry in the codecs of zarr.json."""

    @abstractmethod
    def encode(self, data: bytes, itemsize: int) -> bytes: ...

    @abstractmethod
    def decode(self, data: memoryview, out: memoryview) -> None:
        """Fill `out`, or raise ValueError if `data` is not the encoded form of so many bytes."""


class Zstd(Codec):
    """One zstd frame for each chunk."""

    level = 3

    def metadata(self, itemsize: int) -> dict[str, Any]:
        return {"name": "zstd", "configuration": {"level": self.level, "checksum": False}}

    def encode(self, data: bytes, itemsize: int) -> bytes:
        import cramjam

        return bytes(cramjam.zstd.compress(data, level=self.level))

    def decode(self, data: memoryview, out: memoryview) -> None:
        import cramjam

        try:
            count = cramjam.zstd.decompress_into(data, out)
        except cramjam.DecompressionError as error:
            raise ValueError(error) from error
        if count != len(out):
            raise ValueError(f"it gives {count} bytes, not {len(out)}")


class Blosc(Codec):
    """One Blosc frame for each chunk: the numbers' bytes are grouped by position, then zstd.

    In weights only the bytes with the exponents compress, and only by entropy coding. Higher levels
    find more chance matches there, and give larger files. Smaller blocks mix the positions.
    """

    version = 2
    level, block_bytes = 1, 1 << 20
    #: The decoded and the stored size, in a frame's header.
    _sizes = struct.Struct("<4xI4xI")

    def metadata(self, itemsize: int) -> dict[str, Any]:
        how = {"cname": "zstd", "clevel": self.level, "shuffle": "shuffle"}
        sizes = {"typesize": self._typesize(itemsize), "blocksize": self.block_bytes}
        return {"name": "blosc", "configuration": how | sizes}

    def _typesize(self, itemsize: int) -> int:
        # A pack is an array of bytes, but mostly holds numbers of two or four.
        return itemsize if itemsize > 1 else 4

    def encode(self, data: bytes, itemsize: int) -> bytes:
        # numcodecs takes the size of an element from the buffer. Only its newest has an argument.
        blosc, size = _blosc(), math.gcd(self._typesize(itemsize), len(data))
        numbers = np.frombuffer(data, "c16" if size == 16 else f"u{size}")
        frame: bytes = blosc.compress(numbers, b"zstd", self.level, blosc.SHUFFLE, self.block_bytes)
        return frame

    def decode(self, data: memoryview, out: memoryview) -> None:
        # The library believes the header, and would read past the end of `data`.
        if len(data) < self._sizes.size or self._sizes.unpack_from(data) != (len(out), len(data)):
            raise ValueError("its header gives other sizes")
        try:
            _blosc().decompress(data, out)
        except RuntimeError as error:
            raise ValueError(error) from error


@cache
def _blosc() -> Any:
    from numcodecs import blosc

    # As zarr-python does. The library's own threads would ignore our limits, and its settings would
    # come from BLOSC_* variables.
    blosc.use_threads = False
    return blosc


CODECS: dict[str, Codec] = {"zstd": Zstd(), "blosc": Blosc()}
