"""HDF5 files, through h5py: plain ones, the two layouts of Keras, and `.keras` archives."""

from __future__ import annotations

from typing import cast

from tensorkeep import keras_layout
from tensorkeep.formats import Index, Reader, Storage, WriteOptions, Writer
from tensorkeep.formats.registry import get_format
from tensorkeep.formats.singlefile.format import FileFormat
from tensorkeep.formats.singlefile.sources import PinnedFile, first_zip_member

__all__: list[str] = []

_MAGIC = b"\x89HDF\r\n\x1a\n"
_CONTAINERS = ("safetensors", "npz", "keras-zip", "torch")


class _Hdf5(FileFormat):
    name = keras_layout.PLAIN
    writable = True
    endings: tuple[str, ...] = (".h5", ".hdf5")
    run_file: str | None = "model.h5"
    key_style = "hdf5"

    def recognises(self, storage: Storage, path: str, head: bytes) -> bool:
        if not any(head.startswith(_MAGIC, at) for at in (512, 1024, 2048)):
            return head.startswith(_MAGIC)
        # What comes first is a user block, unless it begins a file that merely holds these bytes.
        others = (cast(FileFormat, get_format(name)) for name in _CONTAINERS)
        return not any(each.recognises(storage, path, head) for each in others)

    def name_for(self, index: Index) -> str:
        return keras_layout.layout_of(index.tensors, index.origin.attributes)

    def open_file(self, file: PinnedFile) -> Reader:
        from tensorkeep.formats.hdf5.reader import open_file

        return open_file(file)

    def check(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
        from tensorkeep.formats.hdf5.writer import check

        check(storage, path, self.name, index, options)

    def create(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> Writer:
        from tensorkeep.formats.hdf5.writer import Hdf5Writer

        self.check(storage, path, index, options)
        return Hdf5Writer(storage, path, index, options).begin()


class _KerasHdf5(_Hdf5):
    """One of Keras's layouts. Only h5py can tell them, so the plain format finds their files."""

    def __init__(self, name: str, *endings: str) -> None:
        self.name, self.endings = name, endings
        self.run_file = f"model{endings[0]}" if endings else None

    def locate(self, storage: Storage, path: str) -> list[str]:
        return []

    def delete(self, storage: Storage, path: str) -> None:
        HDF5.delete(storage, path)


class _KerasZip(FileFormat):
    name = keras_layout.KERAS_ZIP
    writable = True
    endings = (".keras",)
    key_style = "hdf5"

    def recognises(self, storage: Storage, path: str, head: bytes) -> bool:
        if (first := first_zip_member(head)) is None or first.endswith(b".npy"):
            return False
        from tensorkeep.formats.singlefile.zips import member_names

        return "model.weights.h5" in member_names(PinnedFile.open(storage, path))

    def open_file(self, file: PinnedFile) -> Reader:
        from tensorkeep.formats.hdf5.reader import open_archive

        return open_archive(file)

    def plan(self, reader: Reader, path: str, options: WriteOptions) -> WriteOptions:
        from tensorkeep.formats.hdf5.keras_archive import warn_of_assets

        if options.model is not None:
            warn_of_assets(options.model, reader.location)
        return options

    def check(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
        from tensorkeep.formats.hdf5.keras_archive import model_for

        model_for(storage, path, index, options)

    def create(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> Writer:
        from tensorkeep.formats.hdf5.keras_archive import KerasZipWriter

        return KerasZipWriter(storage, path, index, options).begin()


HDF5 = _Hdf5()
KERAS_H5 = _KerasHdf5(keras_layout.KERAS_2)
KERAS_WEIGHTS_H5 = _KerasHdf5(keras_layout.KERAS_3, ".weights.h5")
KERAS_ZIP = _KerasZip()
