"""GGUF, the format of llama.cpp: one file, or parts called NAME-00001-of-00003.gguf.

"GGUF" | u32 version | the rest of the header | padding | each tensor's bytes, padded
"""

from __future__ import annotations

import re

from tensorkeep.formats import Reader, Storage
from tensorkeep.formats.singlefile.format import FileFormat, require_extra
from tensorkeep.formats.singlefile.sources import PinnedFile

__all__: list[str] = []


class _GGUF(FileFormat):
    name = "gguf"
    is_last_resort = True

    def recognises(self, storage: Storage, path: str, head: bytes) -> bool:
        # The version, in either byte order, tells it from a text that begins with the word.
        return re.match(rb"(?s)GGUF(.\0\0\0|\0\0\0.|.{,3}\Z)", head) is not None

    def locate(self, storage: Storage, path: str) -> list[str]:
        if not super().locate(storage, path):
            return []
        from tensorkeep.formats.gguf.splits import first_part

        return [first_part(storage, path)]

    def open_file(self, file: PinnedFile) -> Reader:
        require_extra(self.name, file.path)
        from tensorkeep.formats.gguf.reader import open_file

        return open_file(file)


GGUF = _GGUF()
