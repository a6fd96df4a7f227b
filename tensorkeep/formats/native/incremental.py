"""Take the chunks that have not changed from an earlier checkpoint, in place of writing them.

A chunk's checksum only finds a candidate. On a disk the candidate is linked, and then compared with
the new values byte for byte, so what was compared is the very file that the new checkpoint has. On
an object store the SHA-256 in the earlier manifest decides, and the service makes the copy.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product, zip_longest

from tensorkeep.errors import CheckpointError, StorageError
from tensorkeep.formats import Storage
from tensorkeep.formats.native import folders, manifest
from tensorkeep.formats.native.chunks import BadChunkError, Chunks, chunk_path
from tensorkeep.regions import Shape
from tensorkeep.text import counted, quoted


@dataclass(slots=True)
class Sharing:
    """What became of the files that one process tried to take from the base."""

    shared: list[str] = field(default_factory=list)
    #: The storage would not link or copy these.
    refused: list[str] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)


class BaseCheckpoint:
    """The chunks of the checkpoint at `path`. Whatever is wrong with it, a save goes on."""

    def __init__(self, storage: Storage, path: str) -> None:
        self.sharing = Sharing()
        self._storage = storage
        #: Each chunk's file and its digest if that is known, by checksum, size and compression.
        self._chunks: dict[tuple[int, int, str | None], tuple[str, str | None]] = {}
        try:
            found = manifest.read(storage, folders.manifest_path(path))
        except CheckpointError:
            self.sharing.damaged.append(folders.manifest_path(path))
            return
        folder = storage.join(path, found.folder)
        for stored in found.arrays.values():
            array, digests = stored.array, stored.chunk_digests
            cells = product(*map(range, array.grid))
            for cell, checksum, digest in zip_longest(cells, stored.chunk_checksums, digests):
                file = chunk_path(folder, array, cell)
                self._chunks[checksum, array.chunk_bytes, array.compression] = file, digest

    def share(
        self, chunks: Chunks, cell: Shape, data: memoryview, checksum: int, digest: str | None
    ) -> bool:
        """Give `cell` the base's file for `data`, and return whether it has a sound one."""
        array, storage = chunks.array, self._storage
        found = self._chunks.get((checksum, array.chunk_bytes, array.compression))
        if found is None:
            return False
        (source, known), target = found, chunk_path(chunks.folder, array, cell)
        is_proved = bool(digest and known)
        if is_proved and digest != known:
            return False
        if not storage.share(source, target):
            with suppress(StorageError):
                is_there = storage.kind(source)
                (self.sharing.refused if is_there else self.sharing.damaged).append(source)
            return False
        is_sound = False
        with suppress(BadChunkError, StorageError):
            if is_proved or chunks.holds(cell, data, checksum):
                self.sharing.shared.append(source)
                return True
            is_sound = chunks.scan(cell) == checksum  # Then it has other values with this checksum.
        self.sharing.damaged += [] if is_sound else [source]
        storage.remove(target)
        return False


def notices(path: str, base: str, found: Sequence[Sharing]) -> Iterator[str]:
    """Give the warnings for a save to `path`, from what each of its processes found."""
    if damaged := sorted({os.path.relpath(f, base) for each in found for f in each.damaged}):
        yield (
            f"{path} is whole, but its base {base} has {counted(len(damaged), 'file')} that could "
            f"not be read back: {quoted(damaged, 3)}. Verify that checkpoint and those before it."
        )
    if any(each.refused for each in found) and not any(each.shared for each in found):
        yield (
            f"{path} was written in full, since files of its base {base} could not be linked or "
            "copied there. Keep both on one file system that has hard links, or in one bucket."
        )


def added_bytes(storage: Storage, paths: Sequence[str]) -> list[int | None]:
    """Return what each checkpoint adds to those before it, or None where that cannot be told.

    On a disk that is the size of the files which none of them shares. An object store keeps a copy
    for each, so there it is the size of the chunks that were uploaded.
    """
    seen: set[object] = set()

    def on_disk(path: str) -> int:
        folder = storage.join(path, folders.live_folder(storage, path) or "")
        files = [folders.manifest_path(path), *folders.array_files(storage, folder)[1]]
        sizes = {stat.inode or object(): stat.size for stat in map(storage.stat, files) if stat}
        new = sizes.keys() - seen
        seen.update(new)
        return sum(map(sizes.__getitem__, new))

    def uploaded(path: str) -> int | None:
        arrays = manifest.read(storage, folders.manifest_path(path)).arrays.values()
        sizes = [each.uploaded_bytes for each in arrays if each.uploaded_bytes is not None]
        return sum(sizes) if len(sizes) == len(arrays) else None

    def measure(path: str) -> int | None:
        with suppress(CheckpointError):
            return uploaded(path) if storage.remote else on_disk(path)
        return None

    return storage.each(measure, paths) if storage.remote else list(map(measure, paths))
