"""Unpack a gzip or zlib file to a temporary one, which can be read at any offset."""

from __future__ import annotations

import tempfile
import threading
import weakref
import zlib
from collections.abc import Iterator

from tensorkeep.errors import CheckpointError, StorageError
from tensorkeep.formats.pickle import ANY_HEADER
from tensorkeep.formats.reader import damage
from tensorkeep.formats.singlefile.sources import PinnedFile, as_file, parsing

#: Deflate expands these to 16 MiB at most.
_STEP_BYTES = 16 << 10


class InflatedFile:
    """A `ByteSource` for what a compressed file holds. Making it checks the file's checksum."""

    in_one_pass = False

    def __init__(self, file: PinnedFile) -> None:
        self.path = file.path
        self._lock = threading.Lock()
        try:
            self._copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._copy.close)
            with open(self._copy.fileno(), "wb", closefd=False) as copy:
                self.size = sum(map(copy.write, _inflated(file)))
        except CheckpointError:
            raise
        except OSError as error:
            raise StorageError(
                f"{self.path}: could not unpack it to a temporary file: {error}. Set TMPDIR to a "
                "folder with room for it.",
                path=self.path,
                errno=error.errno,
            ) from error

    def read_into(self, offset: int, out: memoryview) -> None:
        with self._lock:
            self._copy.seek(offset)
            while len(out):
                if not (count := self._copy.readinto(out)):
                    raise damage(self.path, "its data ends too early")
                out = out[count:]


def _inflated(file: PinnedFile) -> Iterator[bytes]:
    """Give the contents of each compressed stream in turn: appending to a gzip file adds one."""
    stream, inflater = as_file(file), zlib.decompressobj(ANY_HEADER)
    with parsing(file.path, lambda error: f"it cannot be unpacked ({error})", (zlib.error,)):
        while data := inflater.unused_data or stream.read(_STEP_BYTES):
            if inflater.eof:
                inflater = zlib.decompressobj(ANY_HEADER)
            yield inflater.decompress(data)
    if not inflater.eof:
        raise damage(file.path, "its compressed data is cut short")
