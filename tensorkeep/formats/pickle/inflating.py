"""Unpack a gzip or zlib file to a temporary one, which can be read at any offset."""

from __future__ import annotations

import zlib

from tensorkeep.formats.pickle import ANY_HEADER
from tensorkeep.formats.reader import damage
from tensorkeep.formats.singlefile.sources import PinnedFile, TemporaryCopy, as_file, parsing

#: Deflate expands these to 16 MiB at most.
_STEP_BYTES = 16 << 10


def inflated(file: PinnedFile) -> TemporaryCopy:
    """Unpack and check each compressed stream in turn: appending to a gzip file adds one."""
    copy = TemporaryCopy(file.path)
    stream, inflater = as_file(file), zlib.decompressobj(ANY_HEADER)
    with parsing(file.path, lambda error: f"it cannot be unpacked ({error})", (zlib.error,)):
        while data := inflater.unused_data or stream.read(_STEP_BYTES):
            if inflater.eof:
                inflater = zlib.decompressobj(ANY_HEADER)
            copy.append(inflater.decompress(data))
    if not inflater.eof:
        raise damage(file.path, "its compressed data is cut short")
    return copy
