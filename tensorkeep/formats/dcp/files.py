"""Check DCP's data files against its metadata, and open the torch.save files inside them."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tensorkeep.errors import CorruptCheckpointError, UnsupportedFormatError
from tensorkeep.formats import Reader, diagnosis
from tensorkeep.formats.dcp.metadata import StoredItem
from tensorkeep.formats.pytorch import TORCH
from tensorkeep.formats.reader import damage, unread_bytes
from tensorkeep.formats.singlefile.nested import Window, as_pinned
from tensorkeep.formats.singlefile.shards import leads_outside
from tensorkeep.formats.singlefile.sources import ByteSource, PinnedFile

#: An item of up to this size is fetched whole, and of any other this much from either end.
_WHOLE_BYTES, _EDGE_BYTES = 64 << 10, 4 << 10


class DataFiles:
    """The data files of one checkpoint, each known to be long enough for its items."""

    def __init__(self, files: dict[str, PinnedFile], notices: list[str]) -> None:
        self._files = files
        self.paths = [file.path for file in files.values()]
        self.notices = notices

    @classmethod
    def open(cls, metadata: PinnedFile, items: Iterable[tuple[StoredItem, str]]) -> DataFiles:
        """Find the files beside `metadata` that hold `items`, each given with its key."""
        by_file = defaultdict(list)
        for item, key in sorted(items):
            by_file[item.file].append((item, key))
        files, notices = {}, []
        for name, held in by_file.items():
            files[name] = file = _pin(metadata, name, [key for _, key in held])
            end = 0
            for item, key in held:
                if item.offset < end:
                    raise damage(metadata.path, f"it gives two items one place in {name}", [key])
                end = item.offset + item.length
            if end > file.size:
                lost = {key: None for item, key in held if item.offset + item.length > file.size}
                problem = f"it has {file.size:,} of {end:,} bytes, so it is cut short"
                raise damage(file.path, problem, lost)
            notices += unread_bytes(file.path, end, file.size, "after its last item")
        return cls(files, notices[:3])

    def open_item(self, item: StoredItem) -> Reader:
        """Read the index of one item."""
        window = Window(self._files[item.file], item.offset, item.length)
        return TORCH.open_file(as_pinned(_CachedEdges(window)))


def _pin(metadata: PinnedFile, name: str, keys: list[str]) -> PinnedFile:
    if leads_outside(name, metadata.path):
        raise UnsupportedFormatError(
            f"it names the data file {name!r:.200}, which is outside its folder and was not read. "
            "Check where the checkpoint came from."
        ).at(metadata.path)
    storage, path = metadata.storage, metadata.storage.join(os.path.dirname(metadata.path), name)
    if storage.kind(path) != "file":
        raise diagnosis.missing(storage, path, "this data file is missing", *dict.fromkeys(keys))
    return PinnedFile.open(storage, path)


@contextmanager
def blaming_instead(key: str) -> Iterator[None]:
    """Name `key` in the damage that an item's reader reports, which has only keys of its own."""
    try:
        yield
    except CorruptCheckpointError as error:
        raise damage(error.path or "", error.problem, [key]) from error


class _CachedEdges:
    """A `ByteSource` that holds the two ends of another.

    All of a zip archive but its one large member lies there, and parsing that takes many reads.
    """

    in_one_pass = False

    def __init__(self, source: ByteSource) -> None:
        self.path, self.size, self._source = source.path, source.size, source
        ends = [(0, _EDGE_BYTES), (self.size - _EDGE_BYTES, _EDGE_BYTES)]
        self._held = {
            start: memoryview(bytearray(size))
            for start, size in (ends if self.size > _WHOLE_BYTES else [(0, self.size)])
        }
        for start, data in self._held.items():
            source.read_into(start, data)

    def read_into(self, offset: int, out: memoryview) -> None:
        for start, data in self._held.items():
            if start <= offset <= start + len(data) - len(out):
                out[:] = data[offset - start :][: len(out)]
                return
        self._source.read_into(offset, out)
