"""The native format: zarr v3 arrays and one manifest. docs/format.md specifies it."""

from __future__ import annotations

import os
from collections.abc import Sequence

from tensorkeep.formats import Format, Index, Storage, WriteOptions, Writer
from tensorkeep.formats.native import folders, manifest
from tensorkeep.formats.native.codec import CODECS
from tensorkeep.formats.reader import Reader, damage

__all__: list[str] = []


class _Native(Format):
    name = "native"
    can_read_twice = True
    writable = True
    run_file = ""
    compressions = tuple(CODECS)
    is_incremental = True

    def locate(self, storage: Storage, path: str) -> list[str]:
        folder, name = os.path.split(path)
        if name == folders.MANIFEST and storage.kind(path) == "file":
            path = folder or os.curdir
        if folders.has_manifest(storage, path):
            return [path]
        if folders.data_folders(storage, path):
            problem = "the manifest is missing: it was lost, or the first save here never finished"
            raise damage(folders.manifest_path(path), problem)
        return []

    def unmistakable(self, storage: Storage, path: str) -> str:
        return folders.manifest_path(path)

    def commit_file(self, path: str) -> str:
        return folders.manifest_path(path)

    def own_entries(self, storage: Storage, folder: str) -> list[str]:
        data = folders.data_folders(storage, folder)
        return [*data, folders.MANIFEST] if data or folders.has_manifest(storage, folder) else []

    def why_one_writer(self, storage: Storage) -> str | None:
        return None

    def saved_at(self, storage: Storage, path: str) -> float:
        return storage.modified(folders.manifest_path(path) if storage.remote else path)

    def open(self, storage: Storage, path: str) -> Reader:
        from tensorkeep.formats.native.reader import NativeReader

        return NativeReader(storage, path, manifest.read(storage, folders.manifest_path(path)))

    def check(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
        storage.check_writable(path)
        folders.check_target(storage, path, overwrite=options.overwrite)

    def create(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> Writer:
        from tensorkeep.formats.native.writer import NativeWriter

        self.check(storage, path, index, options)
        return NativeWriter(storage, path, index, options).begin()

    def added_bytes(self, storage: Storage, paths: Sequence[str]) -> list[int | None]:
        from tensorkeep.formats.native.incremental import added_bytes

        return added_bytes(storage, paths)

    def delete(self, storage: Storage, path: str) -> None:
        folders.delete_checkpoint(storage, path)

    def discard(self, storage: Storage, path: str) -> None:
        folders.discard(storage, path)

    def sweep(self, storage: Storage, path: str) -> None:
        if folders.has_manifest(storage, path):
            folders.sweep(storage, path)

    def clear_unfinished(self, storage: Storage, path: str) -> None:
        folders.clear_unfinished(storage, path)


NATIVE = _Native()
