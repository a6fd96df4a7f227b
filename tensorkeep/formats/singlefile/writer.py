"""The base of the single-file writers, which write values at their offsets in a staged file."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from tensorkeep import regions
from tensorkeep.dtypes import Array, stored_bytes
from tensorkeep.errors import CheckpointError, CheckpointExistsError, InvalidArgumentError
from tensorkeep.formats import Index, Storage
from tensorkeep.formats.checksums import crc32c
from tensorkeep.formats.packing import to_span
from tensorkeep.formats.singlefile.seal import Tiles
from tensorkeep.formats.singlefile.shards import INDEX_SUFFIX
from tensorkeep.formats.storage.local_files import OutputFile
from tensorkeep.formats.storage.staging import Stage
from tensorkeep.formats.writer import Block, WriteOptions, Writer, already_exists, refuse_contents
from tensorkeep.regions import Region, flat_index

#: A file of such a name stands for the bundle, SavedModel or Orbax tree around it.
_RESERVED = re.compile(
    r"(?s).*\.data-\d{5,}-of-\d{5,}|saved_model\.pb(txt)?|(_CHECKPOINT)?_METADATA|manifest\.ocdbt"
)


def check_file(
    storage: Storage, path: str, format: str, options: WriteOptions, problems: Mapping[str, str]
) -> None:
    """Raise if any key has one of `problems`, or `path` or `options` cannot be used."""
    if _RESERVED.fullmatch(os.path.basename(path)):
        raise InvalidArgumentError(
            "this name belongs to another format, so the file could not be opened again. Nothing "
            "was written. Choose another name."
        ).at(path)
    refuse_contents(path, format, problems)
    storage.check_writable(path)
    kind = storage.kind(path)
    if kind not in (None, "file") or not os.path.basename(path):
        problem = "is a directory or a device" if kind else "ends with a slash"
        raise CheckpointExistsError(
            f"{path} {problem}, and {format} is a file. Nothing was changed. "
            "Give the file's own path.",
            path=path,
        )
    if kind and not options.overwrite:
        raise already_exists(path)


class FileWriter(Writer):
    """Writes and checksums each fixed-size tensor at the offset that a subclass gives it.

    Strings wait in memory for the commit.
    """

    def __init__(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
        super().__init__(path, index, options)
        self._storage = storage
        #: The staged file and the offset in it.
        self._places: dict[str, tuple[int | str, int]] = {}
        self._strings: dict[str, Array] = {}
        self._tiles = {}
        for key in index.tensors:
            slabs = self.regions(key)
            self._tiles[key] = Tiles(slabs[0].shape, [0] * len(slabs))
        self._single = path.removesuffix(INDEX_SUFFIX)
        self._stage = Stage(storage, self._single)

    def _create_files(self) -> None:
        self._stage.open(like=(self._single, self._single + INDEX_SUFFIX))

    def pieces(self, key: str) -> Sequence[Region]:
        return [Region.whole(self.index.tensors[key].shape)]

    def _place(self, name: int | str, keys: Iterable[str], offset: int = 0) -> None:
        """Create a staged file, and assign `keys` consecutive offsets in it from `offset`."""
        self._stage.local.create(self._stage.file(name)).close()
        for key in keys:
            self._places[key] = name, offset
            offset += self.index.tensors[key].nbytes or 0

    def _write(self, blocks: Sequence[Block]) -> None:
        fixed = []
        for block in blocks:
            if block.values.dtype == object:
                values = self._strings[block.key] = block.values.copy()
                self._tiles[block.key].checksums[0] = crc32c(to_span(values))
            elif block.values.size:
                fixed.append(block)
        for name, group in itertools.groupby(fixed, lambda block: self._places[block.key][0]):
            with self._stage.local.edit(self._stage.file(name)) as file:
                for block in group:
                    shape, tiles = self.index.tensors[block.key].shape, self._tiles[block.key]
                    offset, number = self._places[block.key][1], 0
                    if len(tiles.checksums) > 1:
                        offset += flat_index(block.region.start, shape) * block.values.itemsize
                        number = tiles.number(block.region, shape)
                    data = stored_bytes(block.values)
                    tiles.checksums[number] = self._store(block.key, file, offset, data)

    def _store(self, key: str, file: OutputFile, offset: int, data: memoryview) -> int:
        """Write a slab of the tensor `key`, and return the CRC-32C of what was written."""
        file.seek(offset)
        return file.write(data)

    def _spooled(self, offset: int, nbytes: int) -> Iterator[bytes]:
        """Read back bytes of the staged file "spool", a block at a time."""
        with self._stage.local.open(self._stage.file("spool")) as file:
            for start in range(offset, offset + nbytes, regions.BLOCK_BYTES):
                yield file.read(start, min(regions.BLOCK_BYTES, offset + nbytes - start))

    def _publish(self, name: int | str, path: str) -> None:
        try:
            self._stage.publish(name, path, replace=self.options.overwrite, commits=True)
        except FileExistsError as error:
            raise already_exists(path) from error

    def _finish(self) -> None:
        with suppress(CheckpointError):
            self._stage.sweep()
        self._stage.close()

    def _abort(self) -> None:
        self._stage.close()
