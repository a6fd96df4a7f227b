"""Send and receive the messages between a reader and the HDF5 worker, over unbuffered pipes.

u64 length of the JSON | u64 length of the payload | a JSON object | raw bytes    (little-endian)
"""

from __future__ import annotations

import json
import struct
from typing import IO, Any

#: The worker's first message, a plain line. Python and its start-up hooks may print before it.
READY = b"\0ready\n"

Message = dict[str, Any]

_LENGTHS = struct.Struct("<QQ")


def send(pipe: IO[bytes], message: Message, payload: bytes | memoryview = b"") -> None:
    text = json.dumps(message).encode()
    write(pipe, _LENGTHS.pack(len(text), len(payload)) + text)
    write(pipe, payload)


def receive(pipe: IO[bytes]) -> tuple[Message, memoryview]:
    """Return the next message and its payload. Raises BrokenPipeError if the sender has ended."""
    length, nbytes = _LENGTHS.unpack(_read(pipe, _LENGTHS.size))
    return json.loads(_read(pipe, length)), memoryview(_read(pipe, nbytes))


def write(pipe: IO[bytes], data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[pipe.write(rest) :]


def read_into(pipe: IO[bytes], out: memoryview) -> None:
    while out:
        if not (count := pipe.readinto(out)):  # type: ignore[attr-defined]
            raise BrokenPipeError
        out = out[count:]


def _read(pipe: IO[bytes], nbytes: int) -> bytearray:
    read_into(pipe, memoryview(data := bytearray(nbytes)))
    return data
