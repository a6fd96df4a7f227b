"""safetensors: one file, or shards under `model.safetensors.index.json`.

u64 length of the header | the header, a JSON object | every tensor's elements, with no gaps
"""

from __future__ import annotations

import re

from tensorkeep.formats import Index, Reader, Storage, WriteOptions, Writer
from tensorkeep.formats.singlefile.format import FileFormat
from tensorkeep.formats.singlefile.shards import INDEX_SUFFIX
from tensorkeep.formats.singlefile.sources import PinnedFile

__all__: list[str] = []


class _Safetensors(FileFormat):
    name = "safetensors"
    can_read_twice = True
    writable = True
    endings = (".safetensors", f".safetensors{INDEX_SUFFIX}")
    run_file = "model.safetensors"
    has_shards = True

    def recognises(self, storage: Storage, path: str, head: bytes) -> bool:
        # By the header's first entry, so that a file with a false length is still known.
        return bool(re.match(rb'(?s)(?!GGUF).{5}\0{3}\s*\{|.{8}\{"[^"]*": ?\{ ?"', head))

    def locate(self, storage: Storage, path: str) -> list[str]:
        if storage.kind(path) is None:
            path += INDEX_SUFFIX  # The path that a sharded save was given.
        return super().locate(storage, path)

    def open_file(self, file: PinnedFile) -> Reader:
        from tensorkeep.formats.safetensors.reader import open_file

        return open_file(file)

    def check(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
        from tensorkeep.formats.safetensors.writer import check

        check(storage, path, index, options)

    def create(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> Writer:
        from tensorkeep.formats.safetensors.writer import SafetensorsWriter

        self.check(storage, path, index, options)
        return SafetensorsWriter(storage, path, index, options).begin()


SAFETENSORS = _Safetensors()
