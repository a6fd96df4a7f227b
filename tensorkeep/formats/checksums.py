"""CRC-32C, plain and with the mask that TensorFlow and LevelDB put on stored checksums."""

from __future__ import annotations

from collections.abc import Callable

import google_crc32c

Bytes = bytes | bytearray | memoryview
_extend: Callable[[int, Bytes], int] = google_crc32c.extend


def crc32c(data: Bytes, running: int = 0) -> int:
    """Return the checksum of `data`, carrying on from the checksum of what came before it."""
    if not (size := len(data)):
        return running
    # The library releases the GIL only for memory that is read-only, which small runs do not repay.
    return _extend(running, data if size < 1 << 16 else memoryview(data).toreadonly())


def masked(checksum: int) -> int:
    return (((checksum >> 15) | (checksum << 17)) + 0xA282EAD8) & 0xFFFFFFFF
