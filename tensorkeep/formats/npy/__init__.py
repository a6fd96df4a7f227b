"""NumPy's `.npy`: one array, which may be a pickle of objects, or several arrays in a row."""

from __future__ import annotations

from tensorkeep.formats import Reader, Storage
from tensorkeep.formats.singlefile.format import FileFormat
from tensorkeep.formats.singlefile.sources import PinnedFile

__all__: list[str] = []

MAGIC = b"\x93NUMPY"


class _Npy(FileFormat):
    name = "npy"
    can_read_twice = True
    is_last_resort = True

    def recognises(self, storage: Storage, path: str, head: bytes) -> bool:
        return head.startswith(MAGIC)

    def open_file(self, file: PinnedFile) -> Reader:
        from tensorkeep.formats.npy.reader import open_file

        return open_file(file)


NPY = _Npy()
