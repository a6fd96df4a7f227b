"""NumPy's npz: a zip archive of `.npy` files. Pickled members go through the inert unpickler."""

from __future__ import annotations

from tensorkeep.formats import Index, Reader, Storage, WriteOptions, Writer
from tensorkeep.formats.singlefile.format import FileFormat
from tensorkeep.formats.singlefile.sources import PinnedFile, first_zip_member

__all__: list[str] = []


class _Npz(FileFormat):
    name = "npz"
    writable = True
    endings = (".npz",)
    run_file = "model.npz"

    def recognises(self, storage: Storage, path: str, head: bytes) -> bool:
        if (first := first_zip_member(head)) is not None:  # A cut file still has its first member.
            return first.endswith(b".npy")
        return head.startswith(b"PK\x05\x06")

    def open_file(self, file: PinnedFile) -> Reader:
        from tensorkeep.formats.npz.reader import open_file

        return open_file(file)

    def check(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
        from tensorkeep.formats.npz.writer import check

        check(storage, path, index, options)

    def create(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> Writer:
        from tensorkeep.formats.npz.writer import NpzWriter

        self.check(storage, path, index, options)
        return NpzWriter(storage, path, index, options).begin()


NPZ = _Npz()
