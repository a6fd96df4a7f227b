"""Measure a checkpoint's files, count the bytes that tensors share, and explain the difference."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress

from tensorkeep.errors import CheckpointError
from tensorkeep.formats import Reader, Storage
from tensorkeep.formats.reader import Extent
from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.text import byte_size, counted, quoted

#: At a URL each file's size takes a request, and a listing should stay quick.
_MAX_REMOTE_FILES = 1000


def stored_bytes(reader: Reader) -> int | None:
    """Return the size of a checkpoint's files, or None if its storage cannot readily tell."""
    if reader.location is None:
        return None
    storage, total = reader.location.storage, 0
    waiting, seen = list(reader.stored_paths or [reader.path]), set[str]()
    with suppress(CheckpointError, OSError):
        while waiting and not (storage.remote and len(seen) + len(waiting) > _MAX_REMOTE_FILES):
            stats = storage.each(storage.stat, waiting) if storage.remote else None
            found = dict(zip(waiting, stats or map(storage.stat, waiting), strict=True))
            total += sum(stat.size for stat in found.values() if stat and stat.kind == "file")
            seen.update(waiting)
            folders = [path for path, stat in found.items() if stat and stat.kind == "directory"]
            if not all(map(storage.can_list, folders)):
                return None
            waiting = [path for each in folders for path in _children(storage, each)]
        return None if waiting else total
    return None


def _children(storage: Storage, folder: str) -> Iterator[str]:
    """Give what is in a folder. A link to a file counts, as in the Hub's cache, but no other."""
    paths = (storage.join(folder, name) for name in storage.names(folder))
    return (path for path in paths if not storage.is_link(path) or storage.kind(path) == "file")


def shared_bytes(reader: Reader, keys: Sequence[str]) -> dict[str, int]:
    """Return, for each of `keys` that has any, the bytes that are counted under another of them."""
    chosen, shared = set(keys), {}
    for key, leader in reader.index.origin.tie_leaders(chosen).items():
        extent = reader.stored_extent(key)
        is_same = (
            extent == reader.stored_extent(leader) if extent else reader.is_stored_once(key, leader)
        )
        if key != leader and is_same:
            shared[key] = reader.nbytes(key)
    for room, group in _overlapping(_extents(reader, [k for k in keys if k not in shared])):
        for key in sorted(group, key=reader.nbytes, reverse=True):
            own = min(room, reader.nbytes(key))
            room, shared[key] = room - own, reader.nbytes(key) - own
    return {key: nbytes for key, nbytes in shared.items() if nbytes}


def _extents(reader: Reader, keys: Sequence[str]) -> dict[str, Extent]:
    return {key: extent for key in keys if (extent := reader.stored_extent(key))}


def _overlapping(extents: dict[str, Extent]) -> Iterator[tuple[int, list[str]]]:
    """Give each group of keys whose extents overlap, with the bytes that they cover together."""
    order = dict(zip(extents, itertools.count()))
    for keys in grouped((extent.block, key) for key, extent in extents.items()).values():
        start, stop, group = 0, 0, list[str]()
        for key in sorted(keys, key=lambda key: extents[key].start):
            if extents[key].start >= stop:
                yield stop - start, sorted(group, key=order.__getitem__)
                start, group = extents[key].start, []
            stop = max(stop, extents[key].stop)
            group.append(key)
        yield stop - start, sorted(group, key=order.__getitem__)


def size_notes(reader: Reader, shared: dict[str, int], stored: int | None) -> Iterator[str]:
    """Say why the files' size is not the sum of the tensors'. `shared` is for all the keys."""
    own = {key: reader.nbytes(key) - shared.get(key, 0) for key in reader.tensors}
    if shared:
        yield (
            f"{byte_size(sum(shared.values()))} of tied tensors and views are stored once and "
            f"counted once: {quoted(shared, 4)}."
        )
    blocks = _extents(reader, list(own)).items()
    unused = {
        tuple(keys): size - used
        for (_, size), keys in grouped(((e.block, e.block_bytes), k) for k, e in blocks).items()
        if size > (used := sum(map(own.__getitem__, keys)))
    }
    if unused:
        keys = [key for group in sorted(unused, key=unused.__getitem__)[::-1] for key in group]
        yield (
            f"{byte_size(sum(unused.values()))} on disk belong to no key, since torch saves the "
            f"whole tensor behind a slice ({counted(len(keys), 'slice')}: {quoted(keys, 4)}). "
            "`tensorkeep convert` drops those bytes, and so does .clone() before saving."
        )
    if stored is None:
        yield f"Its files cannot be listed, or there are over {_MAX_REMOTE_FILES:,} at a URL."
        return
    rest = stored - sum(own.values()) - sum(unused.values())
    if abs(rest) > stored // 20:
        yield (
            f"{byte_size(rest)} on disk are not tensors: the index, padding, metadata and the like."
            if rest > 0
            else f"The files are {byte_size(-rest)} smaller than the tensors, which are compressed "
            "or packed, unless a file is missing or cut short. `tensorkeep verify` tells."
        )
