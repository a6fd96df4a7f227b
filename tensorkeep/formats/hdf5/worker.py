"""Parse and decode HDF5 in a child process, since damage can crash or hang the HDF5 library.

A request has the file's "path" and "size", and the "idle" seconds to wait for another. With
"boxes", each [key, start, shape, decoded bytes], it asks for their values, and otherwise for a
scan. The worker sends these messages in return:

    {"read": [offset, size]}    the parent answers with just those bytes
    {"box": number} + values    or the result of the scan
    {"outcome": ...}            the last: "done", "damaged", "unsupported" or "memory"
"""

from __future__ import annotations

import importlib
import os
import re
import select
from contextlib import suppress
from typing import IO, Any

import h5py
import numpy as np

from tensorkeep import dtypes, regions
from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.formats.hdf5 import frames, resource_limits
from tensorkeep.formats.hdf5.frames import Message
from tensorkeep.formats.hdf5.scanner import Scanner
from tensorkeep.formats.packing import to_span
from tensorkeep.formats.singlefile.sources import as_file

_PAGE_BYTES = 4096
#: A request may take this much memory, and more for each byte of the file and of its largest box.
_BASE_BYTES, _PER_FILE_BYTE, _PER_BOX_BYTE = 256 << 20, 32, 6


class _WorkerRequest:
    """Answers one request, and is the `ByteSource` by which h5py reads the parent's file."""

    in_one_pass = False

    def __init__(self, request: Message, requests: IO[bytes], replies: IO[bytes]) -> None:
        self.path: str = request["path"]
        self.size: int = request["size"]
        self._boxes = request.get("boxes", ())
        self._requests = requests
        self._replies = replies
        self._deadline = resource_limits.Deadline()
        self._pages_read: set[int] = set()

    def read_into(self, offset: int, out: memoryview) -> None:
        try:
            with self._deadline.waiting():
                for at in range(0, len(out), regions.BLOCK_BYTES):
                    part = out[at : at + regions.BLOCK_BYTES]
                    frames.send(self._replies, {"read": [offset + at, len(part)]})
                    frames.read_into(self._requests, part)
        except BaseException:
            os._exit(2)  # The library would carry on, with the pipes out of step.
        # Reading the same pages again and again is no progress.
        if (page := offset // _PAGE_BYTES) not in self._pages_read:
            self._pages_read.add(page)
            self._deadline.renew(len(out))

    def answer(self) -> Message:
        """Send the results, and return the last message."""
        largest = max((nbytes for *_, nbytes in self._boxes), default=0)
        allowance = _BASE_BYTES + _PER_FILE_BYTE * self.size + _PER_BOX_BYTE * largest
        with resource_limits.memory_allowance(allowance) as granted:
            try:
                self._deadline.renew()
                with h5py.File(as_file(self), "r") as file:
                    if self._boxes:
                        self._decode(file)
                    else:
                        self._send(Scanner(self, self._deadline.renew).scan(file))
            except UnsupportedFormatError as error:
                return {"outcome": "unsupported", "text": str(error), "keys": error.keys}
            except Exception as error:  # h5py gives HDF5's failures as many kinds of exception.
                text = str(error)[:200] or type(error).__name__
                starved = not granted and re.search("(?i)memory|allocat", text)
                return {"outcome": "memory" if starved else "damaged", "text": text}
            finally:
                self._deadline.stop()
        return {"outcome": "done"}

    def _decode(self, file: Any) -> None:
        current, dataset = None, file
        for number, (key, start, shape, nbytes) in enumerate(self._boxes):
            self._deadline.renew(nbytes)
            if key != current:
                current, dataset = key, file[key]
            box = tuple(slice(low, low + side) for low, side in zip(start, shape, strict=True))
            values = np.asarray(dataset[box or ...])
            values = dtypes.as_strings(values) if values.dtype.kind in "OS" else values
            self._send({"box": number}, to_span(values))

    def _send(self, message: Message, payload: bytes | memoryview = b"") -> None:
        self._deadline.stop()
        frames.send(self._replies, message, payload)
        self._deadline.renew()


def main(plugins: list[str]) -> None:
    """Answer requests until the pipe closes or none arrives in time."""
    for name in plugins:
        importlib.import_module(name)
    resource_limits.forbid_core_files()
    with open(os.dup(0), "rb", 0) as requests, open(os.dup(1), "wb", 0) as replies:
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):  # Libraries print, and nobody would read it.
            os.dup2(null, descriptor)
        with suppress(BrokenPipeError):
            frames.write(replies, frames.READY)
            while True:
                request = frames.receive(requests)[0]
                frames.send(replies, _WorkerRequest(request, requests, replies).answer())
                if os.name == "posix" and not select.select([requests], [], [], request["idle"])[0]:
                    return
