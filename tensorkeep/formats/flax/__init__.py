"""The msgpack files of flax.serialization, which Hugging Face and flax.training also write."""

from __future__ import annotations

import os
import re

from tensorkeep.formats import Reader, Storage
from tensorkeep.formats.registry import get_format
from tensorkeep.formats.singlefile.format import FileFormat
from tensorkeep.formats.singlefile.sources import PinnedFile

__all__: list[str] = []

#: A map whose first key is text. Or, perhaps after a list's header or a map's with an integer
#: key, a container or an extension.
_START = re.compile(
    rb"(?s)([\x81-\x8f]|\xde..|\xdf....)"
    rb"(([\xa1-\xbf]|\xd9.)[^\0-\x1f]|[\0-\x7f][\x81-\x9f\xc7-\xc9\xd8\xde])"
    rb"|([\x91-\x9f]|\xdc..)[\x81-\x9f\xc7-\xc9\xd8\xde]"
    rb"|(\xc7.|\xc8..|\xc9....|\xd8)\x01\x93"
)
#: An array or a scalar up to its bytes: the extension's type, the shape and the dtype's name.
_ARRAY = re.compile(
    rb"(?s)[\x01\x03]\x93[\x90-\x9f]([\0-\x7f]|\xcc.|\xcd..|\xce....){0,15}"
    rb"[\xa4-\xb2][a-z][a-z0-9_]{3,17}[\xc4-\xc6]"
)
#: Only an array tells Flax's files from other msgpack. Settings or a history may come before it.
_SEARCHED_BYTES = 4 << 20


class _Flax(FileFormat):
    name = "flax-msgpack"
    can_read_twice = True
    is_last_resort = True

    def recognises(self, storage: Storage, path: str, head: bytes) -> bool:
        if not _START.match(head):
            return False
        # Early Orbax kept its tree in such a file, which may be all that its folder holds.
        if os.path.basename(path) == "checkpoint" and get_format("orbax").locate(storage, path):
            return False
        return bool(_ARRAY.search(head) or _ARRAY.search(storage.read(path, _SEARCHED_BYTES)))

    def open_file(self, file: PinnedFile) -> Reader:
        from tensorkeep.formats.flax.reader import open_file

        return open_file(self.name, file)


FLAX = _Flax()
