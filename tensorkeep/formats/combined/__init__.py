"""Read several checkpoints as one, each under its name: a zip's members, or `FOLDER/*`."""

from __future__ import annotations

import os
import re

from tensorkeep.formats import Format, Reader, Storage
from tensorkeep.formats.registry import format_of_ending, get_format
from tensorkeep.formats.singlefile.format import FileFormat
from tensorkeep.formats.singlefile.sources import PinnedFile, first_zip_member

__all__: list[str] = []

#: The formats whose own file is a zip.
_ZIPPED = ("npz", "keras-zip", "torch", "torchscript", "torch-dcp")
_LIKELY = re.compile(r"\.(index|npy|pkl|msgpack|onnx|tflite|gguf|pb|distcp)\Z|tensorkeep\.json\Z")


class _Zip(FileFormat):
    name = "zip"
    is_last_resort = True

    def recognises(self, storage: Storage, path: str, head: bytes) -> bool:
        if first_zip_member(head) is None:
            return False
        from tensorkeep.formats.singlefile.nested import NestedStorage
        from tensorkeep.formats.singlefile.zips import member_names

        # A zip can be made to hold itself.
        if isinstance(storage, NestedStorage):
            return False
        if any(get_format(name).locate(storage, path) for name in _ZIPPED):
            return False
        names = member_names(PinnedFile.open(storage, path))
        return any(_LIKELY.search(name) or format_of_ending(name) for name in names)

    def open_file(self, file: PinnedFile) -> Reader:
        from tensorkeep.formats.combined.reader import open_zip

        return open_zip(self.name, file)


class _Folder(Format):
    name = "folder"

    def locate(self, storage: Storage, path: str) -> list[str]:
        folder, name = os.path.split(path)
        is_asked = name == "*" and storage.kind(folder or os.curdir) == "directory"
        return [path] if is_asked and not storage.kind(path) else []

    def open(self, storage: Storage, path: str) -> Reader:
        from tensorkeep.formats.combined.reader import open_folder

        return open_folder(self.name, storage, os.path.dirname(path) or os.curdir, path)


ZIP, FOLDER = _Zip(), _Folder()
