"""Orbax's checkpoints of a tree: a folder of zarr arrays, loose or in an OCDBT database."""

from __future__ import annotations

from tensorkeep.formats import Format, Index, Reader, Storage, WriteOptions, Writer
from tensorkeep.formats.orbax import files, locate

__all__: list[str] = []


class _Orbax(Format):
    name = "orbax"
    writable = True
    needs_tree = True
    compressions = ()
    unfinished_mark = locate.TEMPORARY

    def locate(self, storage: Storage, path: str) -> list[str]:
        return locate.trees(storage, path)

    def own_entries(self, storage: Storage, folder: str) -> list[str]:
        return storage.names(folder) if locate.is_tree(storage, folder) else []

    def unchecked(self, storage: Storage, path: str, *, is_inside: bool) -> list[str]:
        return ["Orbax's JSON items and the step's own metadata were not checked."] * is_inside

    def saved_at(self, storage: Storage, path: str) -> float:
        return max(storage.modified(storage.join(path, name)) for name in locate.TREE_FILES)

    def open(self, storage: Storage, path: str) -> Reader:
        from tensorkeep.formats.orbax.notes import with_notes
        from tensorkeep.formats.orbax.reader import open_folder

        reader = open_folder(self.name, storage, path)
        reader.index = with_notes(storage, path, reader.index)
        reader.checksummed = locate.has_file(storage, path, files.NOTES_FILE)
        return reader

    def why_one_writer(self, storage: Storage) -> str | None:
        return "an Orbax tree is written by one process"

    def check(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
        from tensorkeep.formats.orbax.layout import lay_out

        files.check_target(storage, path, overwrite=options.overwrite)
        lay_out(index, path)

    def create(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> Writer:
        from tensorkeep.formats.orbax.writer import OrbaxWriter

        files.check_target(storage, path, overwrite=options.overwrite)
        return OrbaxWriter(storage, path, index, options).begin()

    def announce(self, storage: Storage, path: str) -> None:
        files.mark_step(storage, path)

    def delete(self, storage: Storage, path: str) -> None:
        files.delete(storage, path)


ORBAX = _Orbax()
