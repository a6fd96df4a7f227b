"""Write one Orbax tree: zarr 3 arrays in an OCDBT database, and the files that describe them.

In the database no key becomes a file's name, and small arrays share files. A chunk is its values
and their CRC-32C, which Orbax checks too. Chunks are put as plain bytes, so none is left out for
holding only the fill value.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

import numpy as np

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.formats import Block, Index, Storage, WriteOptions, Writer
from tensorkeep.formats.checksums import crc32c
from tensorkeep.formats.native.arrays import METADATA_FILE, ZarrArray
from tensorkeep.formats.orbax import files, locate, notes
from tensorkeep.formats.orbax.layout import lay_out
from tensorkeep.formats.orbax.stores import NewDatabase
from tensorkeep.formats.storage.folders import FolderStage
from tensorkeep.formats.writer import already_exists
from tensorkeep.regions import Region, Shape, slab_shape


class OrbaxWriter(Writer):
    """Stores each region that it asks for as one chunk."""

    def __init__(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
        super().__init__(path, index, options)
        self._storage = storage
        self._layout = lay_out(index, path)
        self._arrays = {
            key: _array(self._layout.names[key], info.dtype, info.shape)
            for key, info in index.tensors.items()
        }
        self._stage = FolderStage(storage, path, like=locate.METADATA_FILE)

    def _create_files(self) -> None:
        self._stage.begin()
        self._database = NewDatabase(self._stage.local, self._stage.folder, self.path)

    def pieces(self, key: str) -> Sequence[Region]:
        return [Region.whole(self.index.tensors[key].shape)]

    def _write(self, blocks: Sequence[Block]) -> None:
        filled = (block for block in blocks if block.values.size)
        self._database.put(_chunk(self._arrays[b.key], b.region, b.values) for b in filled)

    def _commit(self) -> None:
        self._database.put(self._last_values())
        for name, data in self._descriptions().items():
            self._stage.write(name, data)
        # The target may have changed during a long save.
        files.check_target(self._storage, self.path, overwrite=self.options.overwrite)
        is_free = self.options.overwrite or files.is_abandoned(self._storage, self.path)
        if self._storage.remote and is_free:  # Only a killed upload can be there.
            files.remove_files(self._storage, self.path)
        try:
            self._stage.commit(files.NOTES_FILE, files.COMMIT_FILES, replace=self.options.overwrite)
        except FileExistsError as error:
            raise already_exists(self.path) from error

    def _last_values(self) -> Iterator[tuple[str, bytes]]:
        """Give the tree's numbers, and the metadata of every array."""
        arrays = list(self._arrays.values())
        for name, number in self._layout.numbers.items():
            arrays.append(_array(name, number.dtype.name, ()))
            yield _chunk(arrays[-1], Region.whole(()), number)
        for array in arrays:
            yield _key(array, METADATA_FILE), json.dumps(array.metadata()).encode()

    def _descriptions(self) -> dict[str, bytes]:
        """Return the files that lie beside the database, by name."""
        layout, random_keys, shardings = self._layout, [], {}
        for key, array in self._arrays.items():
            impl, sharding = notes.random_key(self.index, key)
            if impl:
                random_keys.append(notes.array_metadata(array.name, array.chunk_shape, impl))
            if sharding:
                shardings[notes.sharding_label(array.name)] = sharding
        contents = {
            files.NOTES_FILE: self.index.notes(),
            files.STRINGS_FILE: layout.texts,
            files.SHARDING_FILE: shardings,
            files.ARRAYS_FILE: random_keys and {"array_metadatas": random_keys},
            locate.METADATA_FILE: {
                "tree_metadata": layout.entries,
                "use_ocdbt": True,
                "use_zarr3": True,
                "store_array_data_equal_to_fill_value": True,
                "custom_metadata": layout.custom_metadata,
            },
        }
        return {
            **{name: json.dumps(found).encode() for name, found in contents.items() if found},
            locate.STEP_FILE: files.step_file(custom_metadata=layout.custom_metadata),
            locate.COMMIT_FILE: b"",
        }

    def _abort(self) -> None:
        self._stage.close()


def _array(name: str, dtype: str, shape: Shape) -> ZarrArray:
    chunk_shape = tuple(side or 1 for side in slab_shape(shape, dtypes.ITEM_SIZES[dtype]))
    return ZarrArray(name, dtype, shape, chunk_shape, None)


def _key(array: ZarrArray, file: str) -> str:
    return f"{array.name.removesuffix('/')}/{file}"


def _chunk(array: ZarrArray, region: Region, values: Array) -> tuple[str, bytes]:
    """Return the key and the bytes of the chunk that holds `region`."""
    if array.dtype == "bool":  # tensorstore reads no byte but 0 and 1, where NumPy takes any.
        values = np.asarray(values.view(np.uint8) != 0)
    # A copy, since another thread may be changing the values. Only a slab's end can need padding.
    data = bytes(dtypes.stored_bytes(values)).ljust(array.chunk_bytes, b"\0")
    file = array.chunk_file(array.cell(region, Region.whole(array.shape)))
    return _key(array, file), data + crc32c(data).to_bytes(4, "little")
