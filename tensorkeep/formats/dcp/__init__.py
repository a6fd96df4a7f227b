"""Read the folders of torch.distributed.checkpoint (DCP), without torch.

    .metadata       a pickle, written last: each tensor's chunks, and where every item lies
    __R_N.distcp    the items that rank R wrote, one torch.save file after another

An item is a chunk of a tensor, or a whole value of any other type.
"""

from __future__ import annotations

import errno
import os
import re

from tensorkeep.errors import StorageError, UnsupportedFormatError
from tensorkeep.formats import Format, Reader, Storage
from tensorkeep.formats.reader import damage
from tensorkeep.formats.storage import paths

__all__: list[str] = []

_METADATA = ".metadata"
_OWN_FILE = re.compile(r"(?s).*\.distcp|(__\d+)?\.metadata(\.tmp)?")
_RANK_METADATA = re.compile(r"__\d+\.metadata")
_METADATA_START = re.compile(rb"(?s)\x80.{1,16}torch\.distributed\.(_shard\.)?checkpoint\.")


class _Dcp(Format):
    name = "torch-dcp"
    can_read_twice = True
    is_last_resort = True

    def locate(self, storage: Storage, path: str) -> list[str]:
        folder, name = os.path.split(path)
        is_file = storage.kind(path) == "file"
        if is_file and not _OWN_FILE.fullmatch(name):
            return []
        folder = (folder or os.curdir) if is_file or not name else path
        # A web server may list nothing, or leave out hidden files.
        names = [name] * is_file + _own_names(storage, folder)
        if not self._are_ours(storage, folder, names):
            return []
        if storage.kind(self.commit_file(folder)) == "file":
            return [folder]
        if any(map(_RANK_METADATA.fullmatch, names)):
            raise UnsupportedFormatError(
                "each rank of this torch.distributed.checkpoint (DCP) save wrote its own metadata "
                "(use_collectives=False), and nothing records whether all of them finished. Load "
                "it with torch on as many ranks, and save it with use_collectives=True."
            ).at(folder)
        raise damage(
            self.commit_file(folder),
            "this file is missing, so the save by torch.distributed.checkpoint (DCP) has not "
            "finished, or a copy left out this hidden file",
        )

    def own_entries(self, storage: Storage, folder: str) -> list[str]:
        names = _own_names(storage, folder)
        return names if self._are_ours(storage, folder, names) else []

    def _are_ours(self, storage: Storage, folder: str, names: list[str]) -> bool:
        if any(name.endswith(".distcp") for name in names):
            return True
        file = self.commit_file(folder)  # Other programs have a .metadata too.
        is_there = _METADATA in names and storage.kind(file) == "file"
        return is_there and bool(_METADATA_START.match(storage.read(file, 64)))

    def unchecked(self, storage: Storage, path: str, *, is_inside: bool) -> list[str]:
        return ["DCP's .metadata has no checksum, so damage to a key could go unnoticed."]

    def commit_file(self, path: str) -> str:
        return paths.join(path, _METADATA)

    def open(self, storage: Storage, path: str) -> Reader:
        from tensorkeep.formats.dcp.reader import open_folder

        return open_folder(self.name, storage, path, self.commit_file(path))


def _own_names(storage: Storage, folder: str) -> list[str]:
    try:
        return list(filter(_OWN_FILE.fullmatch, storage.names(folder)))
    except StorageError as error:
        if error.errno != errno.EACCES:  # Other formats open in a folder that cannot be listed.
            raise
        return []


DCP = _Dcp()
