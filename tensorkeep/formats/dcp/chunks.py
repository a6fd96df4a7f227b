"""Read parts of DCP's chunks, opening and checksumming each chunk once however it is cut up."""

from __future__ import annotations

import math
import operator
import threading
from dataclasses import dataclass, field

from tensorkeep.dtypes import Array
from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.formats import Reader
from tensorkeep.formats.dcp.files import DataFiles, blaming_instead
from tensorkeep.formats.dcp.metadata import DcpChunk, DcpTensor, StoredItem
from tensorkeep.formats.reader import damage
from tensorkeep.regions import Region

#: One slab meets every chunk of a tensor that was cut by columns. Each open one takes some 50 KB.
_MAX_OPEN = 2048


@dataclass(slots=True)
class _OpenChunk:
    #: How many elements are yet to be asked for.
    unread: int
    reader: Reader | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class ChunkCache:
    """Keeps the reader of a chunk, which knows that its checksum has passed, until all is read."""

    def __init__(self, files: DataFiles) -> None:
        self._files = files
        self._lock = threading.Lock()
        self._open: dict[StoredItem, _OpenChunk] = {}
        #: Whether all the chunks that were opened so far have checksums.
        self.checksummed = True

    def read(self, key: str, tensor: DcpTensor, chunk: DcpChunk, part: Region, out: Array) -> None:
        """Fill `out` with `part` of the tensor, which lies within `chunk`."""
        with self._lock:
            held = self._open.pop(chunk.item, None) or _OpenChunk(math.prod(chunk.shape))
            held.unread -= part.size
            if held.unread > 0:
                self._open[chunk.item] = held
            if len(self._open) > _MAX_OPEN:
                del self._open[next(iter(self._open))]
        with held.lock:
            reader = held.reader = held.reader or self.open(key, tensor, chunk)
        inside = Region(tuple(map(operator.sub, part.start, chunk.start)), part.shape)
        with blaming_instead(key):
            reader.read(next(iter(reader.tensors)), inside, out)

    def open(self, key: str, tensor: DcpTensor, chunk: DcpChunk) -> Reader:
        """Open a chunk, and check that it is the one tensor that the metadata describes."""
        with blaming_instead(key):
            reader = self._files.open_item(chunk.item)
        if list(reader.tensors) != ["bits" if tensor.bits_of else ""]:
            raise UnsupportedFormatError(
                f"a chunk of {key!r} is not a plain tensor, as when it is sparse or of a subclass. "
                "Load it with torch, and save it as a plain tensor."
            ).at(reader.path, [key])
        (found,) = reader.tensors.values()
        if (found.dtype, found.shape) != (tensor.info.dtype, chunk.shape):
            problem = (
                f"the chunk at byte {chunk.item.offset:,} is {found.dtype} of shape {found.shape} "
                f"where .metadata has {tensor.info.dtype} of shape {chunk.shape}, so they may be "
                "of two saves"
            )
            raise damage(reader.path, problem, [key])
        if reader.notices:  # The item's place is wrong, and takes in some of its neighbour.
            problem = f"the chunk at byte {chunk.item.offset:,} holds more than its tensor"
            raise damage(reader.path, problem, [key])
        if not reader.checksummed:
            self.checksummed = False
        return reader
