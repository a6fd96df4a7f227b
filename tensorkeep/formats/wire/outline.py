"""Parse a file that is one protobuf message, leaving its large arrays in the file.

The *outline* of a message is a copy in which each large array is replaced by a field that says
where it lies. A schema declares neither kind of field, so protobuf keeps both as they are and in
order, and `runs` gets them back. Anything malformed raises ValueError.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from tensorkeep import protos
from tensorkeep.formats import limits
from tensorkeep.formats.bundle.table import varint
from tensorkeep.formats.singlefile.nested import Window
from tensorkeep.formats.singlefile.sources import PinnedFile
from tensorkeep.formats.storage.local_files import InputFile
from tensorkeep.formats.wire.fields import SIZED, walk

#: By message and field number, the message that leads on to arrays, or `ARRAY`.
Routes = Mapping[str, Mapping[int, str]]
ARRAY = ""
#: One occurrence of a field, in memory or in the file.
Run = bytes | Window

#: A smaller field is copied without a look inside.
_LARGE_BYTES = 1 << 10
_BUFFER_BYTES = 64 << 10
#: Added to the number of a field that was left in the file. Its payload is then a `_PLACE`.
_LEFT = 1 << 28
_PLACE = struct.Struct("<QQ")


def parse_outline(file: PinnedFile, name: str, routes: Routes) -> Any:
    """Parse the outline of the message `name`, which is all of `file`."""
    with file.opened() as opened:
        outline = _Outliner(opened, routes).outline(name, 0, file.size)
    return protos.parse(name, bytes(outline))


def runs(file: PinnedFile, message: Any) -> dict[int, list[Run]]:
    """Return the occurrences of each field of a part of the outline, by number."""
    data, found = message.SerializeToString(), defaultdict[int, list[Run]](list)
    for number, _, start, stop in walk(data, 0, len(data)):
        if number > _LEFT and stop - start == _PLACE.size:
            window = Window(file, *_PLACE.unpack_from(data, start))
            if window.start + window.size > file.size:
                raise ValueError("a field lies outside the file")
            found[number - _LEFT].append(window)
        else:
            found[number].append(data[start:stop])
    return dict(found)


class _Outliner:
    """Reads through a buffer, so that a remote file costs no request for each field."""

    def __init__(self, file: InputFile, routes: Routes) -> None:
        self._file, self._routes = file, routes
        self._start, self._buffer = 0, b""
        self._copied = 0

    def __getitem__(self, part: slice) -> bytes:
        start, stop = part.start, min(part.stop, self._file.size)
        if start < self._start or stop > self._start + len(self._buffer):
            size = min(max(stop - start, _BUFFER_BYTES), self._file.size - start)
            self._start, self._buffer = start, self._file.read(start, size)
        return self._buffer[start - self._start : stop - self._start]

    def outline(self, name: str, position: int, end: int) -> bytearray:
        routes, out = self._routes[name], bytearray()
        for number, wire_type, start, stop in walk(self, position, end):
            if wire_type != SIZED or stop - start < _LARGE_BYTES or number not in routes:
                self._copied += stop - position
                what = "bytes besides its numeric arrays"
                limits.check_limit(self._file.path, what, self._copied, limits.MAX_HEADER_BYTES)
                out += self[position:stop]
            elif routes[number] == ARRAY:
                out += _field(number + _LEFT, _PLACE.pack(start, stop - start))
            else:
                out += _field(number, self.outline(routes[number], start, stop))
            position = stop
        return out


def _field(number: int, payload: bytes | bytearray) -> bytes:
    return varint(number << 3 | SIZED) + varint(len(payload)) + payload
