"""Write the zip layout of torch.save, without torch.

    archive/data.pkl | archive/byteorder | archive/data/N for each storage | archive/version

There is no `.format_version`, with which torch may compute offsets from how its own zip library
lays out a file. `.tensorkeep` has the user's metadata and the origin as JSON, and torch ignores it.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Sequence
from typing import Any

from tensorkeep.errors import CheckpointWarning, FailedPreconditionError
from tensorkeep.formats import Block, Index, Storage, WriteOptions
from tensorkeep.formats.checksums import crc32c
from tensorkeep.formats.pytorch.pickler import DTYPES, TreePickler
from tensorkeep.formats.singlefile.writer import FileWriter, check_file
from tensorkeep.formats.singlefile.zip_writer import ZipBuilder
from tensorkeep.formats.storage.local_files import OutputFile
from tensorkeep.tensors import GRAPH_KEY
from tensorkeep.text import quoted

#: torch's own, which makes the tensors of a mapped file as aligned as those that it allocates.
_ALIGNMENT = 64


def check(storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
    """Raise if `index` cannot be written to `path` as a torch file."""
    pickler = TreePickler(index, {})
    pickler.dump()
    problems = pickler.problems
    for key, info in index.tensors.items():
        if key == GRAPH_KEY:
            problems[key] = "it is TensorFlow's object graph. Convert with --keys names."
        elif info.dtype not in DTYPES:
            advice = "Cast it, or leave it out" if info.itemsize else "Leave it out"
            problems[key] = f"torch has no {info.dtype} tensors. {advice}."
    check_file(storage, path, "torch", options, problems)


class TorchWriter(FileWriter):
    """Writes each tensor straight into its storage, which tied keys share."""

    def __init__(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
        super().__init__(storage, path, index, options)
        self._archive = ZipBuilder(self._stage, _ALIGNMENT)
        self._scalars: dict[str, Any] = {}
        self._pickler = TreePickler(index, {})
        self._pickle = self._archive.add("archive/data.pkl", self._pickler.dump())

    def _create_files(self) -> None:
        super()._create_files()
        self._place(0, ())
        self._archive.add("archive/byteorder", b"little")
        starts = {}
        for key, number in self._pickler.storages.items():
            size = self.index.tensors[key].nbytes or 0
            starts[key] = self._archive.add(f"archive/data/{number}", size=size).start
        self._places |= {key: (0, starts[owner]) for key, owner in self._pickler.owners.items()}
        self._archive.add("archive/version", b"3\n")
        self._archive.add("archive/.tensorkeep", json.dumps(self.index.notes()).encode())

    def _write(self, blocks: Sequence[Block]) -> None:
        numbers = self._pickler.numbers
        self._scalars.update({b.key: b.values.item() for b in blocks if b.key in numbers})
        super()._write([block for block in blocks if block.key in self._places])

    def _store(self, key: str, file: OutputFile, offset: int, data: memoryview) -> int:
        is_owner = self._pickler.owners[key] == key
        return self._archive.write(file, offset, data) if is_owner else crc32c(data)

    def _commit(self) -> None:
        for key, owner in self._pickler.owners.items():
            if self._tiles[key] != self._tiles[owner]:
                raise FailedPreconditionError(
                    f"{key!r} is tied to {owner!r}, but their values differ. Nothing was written. "
                    "Let nothing change them during the save, or use the native format."
                ).at(self.path, [key, owner])
        if self._scalars:
            self._pickle.head = TreePickler(self.index, self._scalars).dump()
        self._archive.finish()
        self._publish(0, self.path)
        self._finish()
        if stand_ins := dict.fromkeys(self._pickler.stand_ins):
            warnings.warn(
                f"{self.path!r}: torch.load will give text, a number or a dict of parts in place "
                f"of the objects at {quoted(stand_ins)}, which cannot be rebuilt. If your program "
                "needs them, set them after loading; otherwise leave them out.",
                CheckpointWarning,
                stacklevel=2,
            )
