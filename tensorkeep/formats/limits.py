"""Bounds on what a file may declare, well above real use. docs/formats.md states them."""

from __future__ import annotations

from tensorkeep.errors import UnsupportedFormatError

#: A header, a pickle, a JSON index or a zip directory. The safetensors library stops at 100 MB.
MAX_HEADER_BYTES = 256 << 20
MAX_TENSORS = 2_000_000
#: Above this size, a tensor must have at least one stored byte for each `MAX_EXPANSION` of its own.
TRUSTED_BYTES = 64 << 20
#: Deflate reaches 1,032 to 1, and zstd 32,768.
MAX_EXPANSION = 1 << 15
MAX_ABSENT_CHUNKS = 1 << 16
#: For each stored byte. It is about what deflate would make of the fill value.
_MAX_UNSTORED = 1 << 10


def check_limit(path: str, what: str, amount: int, limit: int) -> None:
    """Raise if the file at `path` declares more than `limit` of `what`."""
    if amount > limit:
        raise UnsupportedFormatError(
            f"it declares {amount:,} {what}, and the limit is {limit:,}. It is probably damaged: "
            "copy it again from its source or a backup."
        ).at(path)


def can_expand(stored_bytes: int, nbytes: int) -> bool:
    """Tell whether so few stored bytes could be the compressed or repeated form of `nbytes`."""
    return nbytes <= max(TRUSTED_BYTES, stored_bytes * MAX_EXPANSION)


def check_unstored(path: str, chunks: int, nbytes: int, stored_bytes: int) -> None:
    """Raise if a checkpoint leaves too many chunks or bytes to be read as the fill value."""
    check_limit(path, "chunks that are not stored", chunks, MAX_ABSENT_CHUNKS)
    limit = max(TRUSTED_BYTES, stored_bytes * _MAX_UNSTORED)
    check_limit(path, "bytes of values that are not stored", nbytes, limit)
