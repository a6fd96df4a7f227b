"""How a chunk's bytes are compressed: the codecs that zarr.json can name."""

from __future__ import annotations

from typing import Any


class Zstd:
    """One zstd frame for each chunk."""

    level = 3
    #: A block of 4 bytes gives at most 128 KiB.
    max_ratio = 1 << 15

    def metadata(self) -> dict[str, Any]:
        return {"name": "zstd", "configuration": {"level": self.level, "checksum": False}}

    def encode(self, data: bytes) -> bytes:
        import cramjam

        return bytes(cramjam.zstd.compress(data, level=self.level))

    def decode(self, data: memoryview, out: memoryview) -> None:
        """Fill `out`, or raise ValueError if `data` is not the encoded form of so many bytes."""
        import cramjam

        try:
            count = cramjam.zstd.decompress_into(data, out)
        except cramjam.DecompressionError as error:
            raise ValueError(error) from error
        if count != len(out):
            raise ValueError(f"it gives {count} bytes, not {len(out)}")


CODECS = {"zstd": Zstd()}
