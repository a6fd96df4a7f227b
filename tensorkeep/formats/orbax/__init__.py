"""Orbax's checkpoints of a tree: a folder of zarr arrays, loose or in an OCDBT database."""

from __future__ import annotations

import os

from tensorkeep.formats import Format, Reader, Storage
from tensorkeep.formats.orbax import locate

__all__: list[str] = []


class _Orbax(Format):
    name = "orbax"
    unfinished_mark = locate.TEMPORARY

    def locate(self, storage: Storage, path: str) -> list[str]:
        return locate.trees(storage, path)

    def own_entries(self, storage: Storage, folder: str) -> list[str]:
        return storage.names(folder) if locate.is_tree(storage, folder) else []

    def unchecked(self, storage: Storage, path: str, *, is_inside: bool) -> list[str]:
        return ["Orbax's JSON items and the step's own metadata were not checked."] * is_inside

    def saved_at(self, storage: Storage, path: str) -> float:
        return max(storage.modified(os.path.join(path, name)) for name in locate.TREE_FILES)

    def open(self, storage: Storage, path: str) -> Reader:
        from tensorkeep.formats.orbax.reader import open_folder

        return open_folder(self.name, storage, path)


ORBAX = _Orbax()
