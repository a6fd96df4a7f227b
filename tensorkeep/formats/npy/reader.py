"""Read a `.npy` file.

An array has the file's stem as its key, and a pickled object has its own keys. Arrays that were
saved one after another are a list under the stem.
"""

from __future__ import annotations

import os
from typing import IO, Any

from tensorkeep import dtypes
from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.formats import Index, Origin, limits
from tensorkeep.formats.npy import MAGIC
from tensorkeep.formats.npy.arrays import DTYPE_ADVICE, NpyArray, NpyReader
from tensorkeep.formats.pickle.objects import PickleLoader
from tensorkeep.formats.pytorch.arrays import ARRAY
from tensorkeep.formats.pytorch.layouts import Contents
from tensorkeep.formats.pytorch.pickles import DICT, Budget, Record, resolved
from tensorkeep.formats.pytorch.reader import open_pickled
from tensorkeep.formats.pytorch.views import StorageBlock, StorageView
from tensorkeep.formats.reader import Reader, damage, unread_bytes
from tensorkeep.formats.singlefile.sources import PinnedFile, as_file
from tensorkeep.tensors import TensorInfo

_AFTER = "after its last array"


def open_file(file: PinnedFile) -> Reader:
    stream, key = as_file(file), _stem(file)
    array = _array_at(file, stream, 0)
    end = array.offset + array.nbytes
    if array.dtype.hasobject or _peek(stream, end, len(MAGIC)) == MAGIC:
        return open_pickled("npy", file, _read_all, plain_objects=True)
    if (dtype := dtypes.dtype_name(array.dtype)) is None:
        raise _unsupported(file, array)
    index = Index({key: TensorInfo(dtype, array.shape)}, origin=Origin(format="npy", order=(key,)))
    reader = NpyReader("npy", file.path, index, {key: array}, {})
    reader.checksummed, reader.notices = False, unread_bytes(file.path, end, file.size, _AFTER)
    return reader


def _stem(file: PinnedFile) -> str:
    return os.path.splitext(os.path.basename(file.path))[0]


def _peek(stream: IO[bytes], position: int, size: int) -> bytes:
    stream.seek(position)
    return stream.read(size)


def _array_at(file: PinnedFile, stream: IO[bytes], position: int) -> NpyArray:
    what = f"what begins at byte {position:,}" if position else "it"
    array = NpyArray.parse(file, lambda size: _peek(stream, position, size), what, position)
    if not array.dtype.hasobject:
        if (end := array.offset + array.nbytes) > file.size:
            raise damage(file.path, f"it has {file.size:,} of {end:,} bytes, so it is cut short")
        array.check_size(array.nbytes)
    return array


def _read_all(file: PinnedFile, budget: Budget) -> Contents:
    stream, loader, end = as_file(file), PickleLoader(file, budget), 0
    roots: list[Any] = []
    while _peek(stream, end, len(MAGIC)) == MAGIC:
        limits.check_limit(file.path, "arrays", len(roots) + 1, limits.MAX_TENSORS)
        array = _array_at(file, stream, end)
        budget.count(array.offset - end)
        if array.dtype.hasobject:
            roots.append(loader.load(array.offset))
            end = loader.position
        else:
            roots.append(_view(array))
            end = array.offset + array.nbytes
    root = roots if len(roots) > 1 else roots[0]
    if len(roots) > 1 or isinstance(resolved(root), StorageView):
        root = Record(DICT, pairs=[(_stem(file), root)])
    return loader.contents(root, unread_bytes(file.path, end, file.size, _AFTER))


def _view(array: NpyArray) -> StorageView | Record:
    """Return an array of numbers as a view, and any other as what becomes a placeholder."""
    if (dtype := dtypes.dtype_name(array.dtype)) not in dtypes.ITEM_SIZES:
        return Record(ARRAY)
    block = StorageBlock(array.nbytes, array.source, array.offset, array.big_endian)
    return StorageView(block, dtype, array.shape, array.strides)


def _unsupported(file: PinnedFile, array: NpyArray) -> UnsupportedFormatError:
    message = f"its dtype is {array.dtype}, which cannot be read. {DTYPE_ADVICE}"
    return UnsupportedFormatError(message).at(file.path, [_stem(file)])
