"""One zarr v3 array: its grid of chunks, their file names and its zarr.json."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import Any

from tensorkeep.dtypes import ITEM_SIZES
from tensorkeep.formats.native.codec import CODECS
from tensorkeep.regions import Region, Shape, flat_index, grid_shape
from tensorkeep.text import printable

METADATA_FILE = "zarr.json"
COMPRESSIONS = (None, *CODECS)
#: tensorstore's limit.
MAX_RANK = 32
#: A chunk is read whole, so this bounds what a manifest can make us allocate.
MAX_CHUNK_BYTES = 256 << 20

#: tensorstore has no zarr type for these (or, for the last, no zero), so their bits go as uint8.
_AS_BYTES = ("uint2", "uint4", "float6_e2m3fn", "float6_e3m2fn", "float8_e4m3", "float8_e8m0fnu")


def zarr_dtype(dtype: str) -> str:
    """Return the zarr data type in which `dtype` is stored."""
    return "uint8" if dtype in _AS_BYTES else dtype


@dataclass(frozen=True, slots=True)
class ZarrArray:
    """The layout of one stored array. `name` is its folder."""

    name: str
    dtype: str
    shape: Shape
    chunk_shape: Shape
    compression: str | None

    @property
    def itemsize(self) -> int:
        return ITEM_SIZES[self.dtype]

    @property
    def chunk_bytes(self) -> int:
        """The decoded size of every chunk, padding included."""
        return math.prod(self.chunk_shape) * self.itemsize

    @property
    def grid(self) -> Shape:
        return grid_shape(self.shape, self.chunk_shape)

    def cell(self, chunk: Region, piece: Region) -> Shape:
        """Return the grid position of a tensor's `chunk`, given the `piece` that this holds."""
        places = zip(chunk.start, piece.start, self.chunk_shape, strict=True)
        return tuple((start - origin) // side for start, origin, side in places)

    def number(self, cell: Shape) -> int:
        """Return the position of `cell` in C order, which is the order of the checksums."""
        return flat_index(cell, self.grid)

    def chunk_file(self, cell: Shape) -> str:
        return ".".join(["c", *map(str, cell)])

    def metadata(self) -> dict[str, Any]:
        codecs: list[Any] = [{"name": "bytes", "configuration": {"endian": "little"}}]
        if self.compression:
            codecs.append(CODECS[self.compression].metadata(self.itemsize))
        zero: Any = {"bool": False, "complex64": [0, 0], "complex128": [0, 0]}.get(self.dtype, 0)
        return {
            "zarr_format": 3,
            "node_type": "array",
            "data_type": self.dtype,
            "shape": list(self.shape),
            "chunk_grid": {
                "name": "regular",
                "configuration": {"chunk_shape": list(self.chunk_shape)},
            },
            # With "." the chunks need no folders of their own, each of which would cost a sync.
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": zero,
            "codecs": [*codecs, {"name": "crc32c"}],
        }

    def metadata_bytes(self, key: str | None) -> bytes:
        """Return the zarr.json. `key` is a label for people; only the manifest is relied on."""
        attributes = {} if key is None else {"key": printable(key)}
        return json.dumps({**self.metadata(), "attributes": attributes}).encode()
